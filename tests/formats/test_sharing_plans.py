"""The pure plans of who reads for whom and who copies for whom, against a simulation, and at 16,384 ranks."""

import collections
import itertools
import random
import sys

import pytest

from fmesh._checkpoint.local.partners import copiers_of, partners_of
from fmesh._checkpoint.local.supplier import holdings_of
from fmesh._checkpoint.local.survey import LocalStep
from fmesh._formats.once import plan
from fmesh._formats.once.plan import Everyone, FileWants, HoldersOnly, cells_for, plan_sharing
from fmesh._job.verdicts import Vote


def cells_of(rank, planned, reach):
    sharing, handouts = planned
    return cells_for(rank, sharing, [each for key in sharing.keys_of(rank) for each in handouts[key]], reach)


def unequal_hosts(world_size):
    """An odd number of hosts, of 1 to 8 ranks."""
    edges = itertools.accumulate([8, 8, 1, 4, 8, 3] * (world_size // 32), initial=0)
    hosts = [list(range(*pair)) for pair in itertools.pairwise(edges)]
    return [hosts[0][:3], hosts[0][3:], *hosts[1:]]


@pytest.mark.parametrize("seed", range(40))
def test_every_rank_gets_what_it_wants_and_no_byte_is_read_twice(seed, monkeypatch):
    for name, value in {"CELL": 16, "_GRID": 4, "_MOST_READERS": 3, "_WORTHWHILE": 0}.items():
        monkeypatch.setattr(plan, name, value)
    draw, is_remote = random.Random(seed), bool(seed % 2)
    ranks = range(draw.randint(2, 24))
    hosts, kinds = (
        [[r for r in ranks if labels[r] == n] for n in sorted(set(labels))]
        for labels in ([draw.randrange(7) for _ in ranks], [draw.randrange(5) for _ in ranks])
    )

    def wants():
        ranges = plan.joined(tuple(sorted(draw.sample(range(200), 2))) for _ in range(2))
        return [FileWants(file, is_remote, ranges) for file in sorted(draw.sample("abcd", 2))]

    votes, host_of = [Vote(kind, wants()) for kind in kinds], plan.host_numbers(hosts)
    having = {file: draw.sample(range(len(hosts)), min(2, len(hosts))) for file in "abcd"}
    holdings = {file: plan.Holding(each, draw.choice(hosts[each[0]])) for file, each in having.items()}
    reach = HoldersOnly(holdings) if seed % 4 == 2 else Everyone()
    planned = plan_sharing(votes, hosts, reach)
    cells = {rank: cells_of(rank, planned, reach) if planned else [] for rank in ranks}

    sent, received, readers = collections.defaultdict(list), collections.defaultdict(list), collections.defaultdict(set)
    for kind, files in votes:
        for rank in kind:
            own = {(each.file, at) for each in files for start, stop in each.ranges for at in range(start, stop)}
            own -= {(cell.file, at) for cell in cells[rank] for at in range(cell.start, cell.stop)}
            for cell in cells[rank]:
                for receiver in cell.receivers:
                    sent[rank, receiver].append(cell[:4])
                if cell.sender is None:
                    own |= {(cell.file, at) for at in range(cell.start, cell.stop)}
                else:
                    received[cell.sender, rank].append(cell[:4])
            for place in own:
                readers[place].add(rank if is_remote else host_of[rank])
    assert sent == received
    for (file, _), found in readers.items():
        assert found <= set(having[file]) if reach.is_limited else len(found) == 1
    senders = {(rank, cell[:4]): cell.sender for rank in ranks for cell in cells[rank]}
    for rank, cell in senders:
        for _ in ranks:
            rank = rank if senders[rank, cell] is None else senders[rank, cell]
        assert senders[rank, cell] is None


def test_plain_shards_are_not_shared_for_the_sake_of_a_few_bytes():
    votes = [Vote([n], [FileWants(f"{n}", True, [(0, 1 << 30)]), FileWants("z", True, [(0, 999)])]) for n in range(8)]
    assert plan_sharing(votes, [list(range(8))], Everyone()) is None


def plans_at(world_size):
    """One rank's plans for HSDP from a bucket, for a local save, and for a resume on which the ranks have moved."""
    hosts, last = unequal_hosts(world_size), world_size - 1
    host_of, shards = plan.host_numbers(hosts), world_size // 16
    small = FileWants("0", True, [(0, 5000)])
    hsdp = [
        Vote(range(n, world_size, shards), [small, FileWants(f"{n + 1}", True, [(0, 1 << 28)])]) for n in range(shards)
    ]
    from_bucket = cells_of(last, plan_sharing(hsdp, hosts, Everyone()), Everyone())
    copies = [(rank, [host_of[rank], host_of[copier]]) for rank, copier in sorted(copiers_of(hosts).items())]
    holdings = holdings_of(LocalStep(1, "", None, [0], copies), hosts)
    reach = HoldersOnly({f"{file}": each for file, each in holdings.items()})
    moved = [Vote([n], [small, FileWants(f"{1 + (n + 99) % last}", True, [(0, 1 << 28)])]) for n in range(world_size)]
    from_hosts = cells_of(last, plan_sharing(moved, hosts, reach), reach)
    return hosts, partners_of(last, hosts), holdings, from_bucket, from_hosts


def test_at_16384_ranks_on_unequal_hosts_each_file_has_a_copy_elsewhere_and_no_rank_is_busy():
    hosts, partners, holdings, from_bucket, from_hosts = plans_at(16_384)
    host_of, copiers = plan.host_numbers(hosts), copiers_of(hosts)
    assert len(hosts) % 2 and sorted(copiers) == sorted(host_of) == list(range(16_384))
    pairs = {(host_of[rank], host_of[copier]) for rank, copier in copiers.items()}
    assert all(own != other for own, other in pairs) and len({other for _, other in pairs}) == len(pairs) == len(hosts)
    assert max(collections.Counter(copiers.values()).values()) <= 8 and len(partners.peers()) <= 20
    assert max(collections.Counter(each.reader for each in holdings.values()).values()) <= 2
    for cells in (from_bucket, from_hosts):
        assert len(cells) > 64 and len({peer for cell in cells for peer in (cell.sender, *cell.receivers)}) <= 16


def test_the_plans_are_linear_in_the_ranks():
    def lines_run(world_size):
        def trace(frame, event, argument):
            next(count)
            return trace

        count, before = itertools.count(), sys.gettrace()
        sys.settrace(trace)
        try:
            plans_at(world_size)
        finally:
            sys.settrace(before)
        return next(count)

    assert lines_run(2048) < 9 * lines_run(256)
