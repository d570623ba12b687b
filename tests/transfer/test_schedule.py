"""The schedule of a reshard as a pure value, for worlds that no test could start."""

import collections
import cProfile
import math
import pstats

import numpy as np
import pytest

from fmesh import NamedSharding, P, make_mesh
from fmesh._job import messages
from fmesh._job.verdicts import Vote
from fmesh._mesh.rank_order import listed
from fmesh._transfer import schedule
from fmesh._transfer.routes import HeldArray, RankShards, WantedShards, plan_traffic
from fmesh._transfer.schedule import Limits, schedule_for

WORLD, SHAPE = 4096, (260, 24)
LIMITS = Limits(round=4096, alone=256)


def sharded(sizes, ranks, *partitions):
    return NamedSharding(make_mesh(sizes, ("dp", "tp"), ranks=ranks), P(*partitions))


LOW, HIGH, ALL = range(2048), range(2048, WORLD), range(WORLD)
CASES = {
    "HSDP to engines, each on its own mesh": (
        sharded((-1, 16), LOW, "tp"),
        [sharded((1, 8), HIGH[start : start + 8], None, "tp") for start in range(0, 2048, 8)],
    ),
    "DDP over TP to FSDP over TP": (sharded((-1, 8), LOW, None, "tp"), [sharded((-1, 8), HIGH[::-1], "dp", "tp")]),
    "rows to packed columns in place": (sharded((-1, 8), ALL, "tp"), [sharded((-1, 8), ALL, None, (2, "tp"))]),
    "onto overlapping ranks": (sharded((-1, 4), range(3072), "tp"), [sharded((-1, 3), range(1024, WORLD), None, "tp")]),
}


def traffic_of(source, targets, count, shape=SHAPE):
    held_arrays = [
        HeldArray(shape, "float32", (RankShards(listed(sorted(source.mesh.universe.ranks)), source),))
    ] * count
    wanted = [
        Vote(sorted(each.mesh.universe.ranks), WantedShards(range(count), ["bfloat16"] * count, [0] * count, [each]))
        for each in targets
    ]
    return plan_traffic(held_arrays, wanted)


def shard_of(sharding, rank, numbers):
    """The numbers of the elements that a rank holds, laid as it holds them."""
    if sharding is None or sharding.mesh.coordinate(rank) is None:
        return numbers[:0]
    return np.concatenate([numbers[box] for box in sharding.boxes(SHAPE, rank)], axis=1)


def cut(array, box):
    return array[tuple(slice(*run) for run in box)]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_at_4096_ranks(case, monkeypatch):
    (source, targets), count = CASES[case], 2
    traffic = messages.decode(messages.encode(traffic_of(source, targets, count)))
    flows = schedule._flows(traffic)
    monkeypatch.setattr(schedule, "_flows", lambda traffic: flows)  # Each rank would work out these same tables.
    numbers = np.arange(math.prod(SHAPE)).reshape(SHAPE)
    target_of = {rank: each for each in targets for rank in each.mesh.universe.ranks}
    schedules = [schedule_for(traffic, rank, LIMITS) for rank in ALL]
    held = [shard_of(source, rank, numbers) for rank in ALL]

    on_the_way, sent = collections.defaultdict(collections.deque), collections.Counter()
    for rank, own in enumerate(schedules):
        assert [each.number for each in own.rounds] == sorted({each.number for each in own.rounds})
        for work in own.rounds:
            for side in (work.sends, work.receives):
                assert sum(each.nbytes for each in side) <= LIMITS.round + 2 * len(side)
            for message in work.sends:
                on_the_way[work.number, rank, message.peer].append(message)
                sent[rank] += message.nbytes

    for rank, own in enumerate(schedules):
        wanted = shard_of(target_of.get(rank), rank, numbers)
        arrivals, travelled = np.zeros((count, *wanted.shape), dtype=int), 0
        for work in own.rounds:
            for copy in work.copies:
                assert (cut(held[rank], copy.piece.source) == cut(wanted, copy.piece.target)).all()
                for array in copy.arrays:
                    cut(arrivals[array], copy.piece.target)[...] += 1
            for message in work.receives:
                # NCCL pairs the messages of two ranks in order, and a batch may need all of its peers' same batch.
                theirs = on_the_way[work.number, message.peer, rank].popleft()
                assert message.nbytes == theirs.nbytes
                travelled += message.nbytes
                for block, their_block in zip(message.blocks, theirs.blocks, strict=True):
                    assert block.arrays == their_block.arrays
                    assert (cut(held[message.peer], their_block.box) == cut(wanted, block.box)).all()
                    for array in block.arrays:
                        cut(arrivals[array], block.box)[...] += 1
        assert (arrivals == 1).all() and travelled == count * 2 * (~np.isin(wanted, held[rank])).sum()
    assert not any(on_the_way.values())

    by_shard = collections.defaultdict(list)
    for rank in source.mesh.universe.ranks:
        by_shard[held[rank][0, 0]].append(sent[rank])
    if "overlapping" in case:  # The holders that are receivers too also serve their own replica.
        assert all(max(loads) <= 2.5 * np.mean(loads) for loads in by_shard.values())
    else:
        largest = max(message.nbytes for own in schedules for work in own.rounds for message in work.sends)
        assert all(max(loads) - min(loads) <= largest for loads in by_shard.values())


def test_the_replicas_share_one_receivers_tensors():
    traffic = traffic_of(sharded((8, 1), range(8)), [sharded((1, 1), [8])], count=64)
    loads = [
        sum(each.nbytes for work in schedule_for(traffic, rank, LIMITS).rounds for each in work.sends)
        for rank in range(8)
    ]
    assert max(loads) == min(loads) == 8 * 2 * math.prod(SHAPE)


def test_planning_grows_with_tensors_plus_ranks():
    def cost(ranks, tensors):
        half = ranks // 2
        source, target = sharded((-1, 1), range(half), "dp"), sharded((-1, 8), range(half, ranks), None, "tp")
        with cProfile.Profile() as profile:
            traffic = traffic_of(source, [target], tensors, shape=(2048, 8))
            for rank in (0, half):
                assert schedule_for(traffic, rank, Limits()).rounds
        return pstats.Stats(profile).total_calls, len(messages.encode(traffic))

    base, more_ranks, more_tensors, both = (
        np.array(cost(*each)) for each in [(512, 100), (WORLD, 100), (512, 1000), (WORLD, 1000)]
    )
    assert (both <= 1.05 * (more_ranks + more_tensors - base)).all()
