"""The planning of a save on a large cluster, in one process and without files.

The first rank of each pipeline stage runs the real code. The others are given that rank's messages, which
differ from their own only in a few digits. With keys of their own, every rank runs the real code.
"""

import time

import attrs
import torch

import fmesh
from fmesh._core.collector import without_collector
from fmesh._formats.native.manifest import FileRecord, Head
from fmesh._job import messages
from fmesh._job.verdicts import Vote
from fmesh._mesh.rank_order import first_ranks
from fmesh._outline import document
from fmesh._outline.scan import scan_tree
from fmesh._save.driver import SaveOptions
from fmesh._save.duties import Duties, SavePlan
from fmesh._sharding.boxes import boxes_in
from fmesh._sharding.holders import region_of
from fmesh._sharding.pieces import pieces_of
from fmesh._storage import json_text
from fmesh._union.copies import MismatchPolicy, find_difference
from fmesh._union.exchange import OutlineInbox, Proposer

STAGES, TP, ROWS = 4, 8, 8192


def stage_tree(mesh, rank, tensors):
    """Weights under FSDP2 over TP, norms under FSDP2 alone, and per-rank data state."""
    weight = fmesh.NamedSharding(mesh["dp", "tp"], fmesh.P(("tp", "dp"))), (ROWS, 64)
    norm = fmesh.NamedSharding(mesh["dp"], fmesh.P("dp")), (ROWS,)
    zeros = {
        kind: torch.zeros([cut.stop - cut.start for cut in kind[0].indices(kind[1], rank)]) for kind in (weight, norm)
    }
    model, per_stage = {}, tensors // STAGES
    for number in range(mesh.coordinate(rank)["pp"] * per_stage, (mesh.coordinate(rank)["pp"] + 1) * per_stage):
        kind = weight if number % 5 else norm
        model[f"layers.{number // 5}.weight{number % 5}"] = fmesh.LocalShard(zeros[kind].clone(), *kind, rank)
    return {"model": model, "step": 1000, "data": fmesh.PerRank({"cursor": 5}, over=mesh["dp"])}


def simulate(tensors, world_size, *, own_keys=False):
    return without_collector(_simulate, tensors, world_size, own_keys)


def _simulate(tensors, world_size, own_keys):
    mesh = fmesh.make_mesh((STAGES, -1, TP), ("pp", "dp", "tp"), ranks=range(world_size))
    size = 1 if own_keys else world_size // STAGES
    alike = [range(first, first + size) for first in range(0, world_size, size)]
    trees = [stage_tree(mesh, ranks[0], tensors) for ranks in alike]
    for ranks, tree in zip(alike, trees, strict=True) if own_keys else ():
        tree["model"] = {f"rng {ranks[0]}": torch.zeros(2)} | tree["model"]
        tree[f"dp_rank_{ranks[0]}"] = {"epoch": 3}
    figures = dict.fromkeys(["rank plans", "rank 0 spends", "rank 0 receives", "rank receives", "steps"], 0)

    def clocked(name, call, share=1):
        start = time.perf_counter()
        result = call()
        figures[name] += (time.perf_counter() - start) / share
        return result

    def on_ranks(call, *columns):
        return clocked("rank plans", lambda: list(map(call, *columns)), len(alike))

    def step(ballots, decide):
        """As the exchange does it, equal texts are sent once."""
        senders = {}
        for ranks, text in ballots:
            senders.setdefault(text, []).extend(ranks)
        figures["rank 0 receives"] += sum(map(len, senders))
        figures["steps"] += 1
        return clocked("rank 0 spends", lambda: decide([Vote(r, messages.decode(text)) for text, r in senders.items()]))

    def sent_back(answer):
        text = clocked("rank 0 spends", lambda: messages.encode(answer))
        figures["rank receives"] += len(text)
        return clocked("rank plans", lambda: messages.decode(text))

    def ballots_of(proposals):
        """Only the first rank of each kind is asked for its outline."""
        firsts = zip([ranks[:1] for ranks in alike], on_ranks(messages.encode, proposals), strict=True)
        rest = [
            (ranks[1:], messages.encode(attrs.evolve(p, outlines={})))
            for ranks, p in zip(alike, proposals, strict=True)
        ]
        return sorted([ballot for ballot in (*firsts, *rest) if ballot[0]], key=lambda ballot: ballot[0][0])

    options, collector = SaveOptions(False, "error"), OutlineInbox(world_size)
    proposers = on_ranks(
        lambda tree, ranks: Proposer(scan_tree(tree, ranks[0], world_size), options, ranks[0]), trees, alike
    )
    answer = step(ballots_of(on_ranks(Proposer.first, proposers)), collector.take)
    while not isinstance(answer, dict):
        answer = step(
            ballots_of(on_ranks(Proposer.answer, proposers, [sent_back(answer)] * len(alike))), collector.take
        )
    plan = clocked("rank 0 spends", lambda: SavePlan(answer, first_ranks(world_size), MismatchPolicy()))
    instructions = sent_back(plan.instructions)
    all_duties = on_ranks(
        lambda each, ranks: Duties(each.parts, instructions, ranks[0], MismatchPolicy(), {}), proposers, alike
    )
    reports = [
        duties.report(FileRecord(10**9, "0" * 32, 4096, 8000), duties.copies.digests(torch.device("cpu")))
        for duties in all_duties
    ]
    ballots = []
    for report, ranks in zip(reports, alike, strict=True):
        # Without keys of their own, the first rank stands for all that its stage writes.
        first = report if own_keys else attrs.evolve(report, array_bytes=tensors // STAGES * ROWS * (4 * 256 + 4) // 5)
        for rank in ranks:
            own = first if rank == ranks[0] else attrs.evolve(report, values={}, array_bytes=0)
            file = attrs.evolve(own.file, header_checksum=f"{rank:032}")
            ballots.append(([rank], messages.encode(attrs.evolve(own, file=file))))
    differences, manifest = step(
        ballots,
        lambda votes: (
            find_difference(Vote(ranks, report.digests) for ranks, report in votes),
            plan.manifest(votes, Head("fmesh-data-" + "0" * 16, world_size, first_ranks(world_size))),
        ),
    )
    assert not differences

    start = time.perf_counter()
    saved = document.decode(json_text.loads(manifest)["tree"], world_size).children["model"].children
    for name, shard in trees[0]["model"].items():
        if isinstance(shard, fmesh.LocalShard):
            node, box = saved[name], boxes_in(region_of(shard.sharding, shard.shape, 0))[0][0]
            assert len(list(pieces_of(node.form.shape, node.form.sharding, node.writer, box))) == 1
    assert len(saved) == tensors + own_keys * world_size
    return figures | {"rank plans a restore": time.perf_counter() - start, "manifest bytes": len(manifest)}
