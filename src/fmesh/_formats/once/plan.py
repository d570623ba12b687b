"""Who reads which bytes for whom. Nothing here acts.

Ranks that want the very same ranges are one *kind*, as replicas are. The leader cuts each file into *stretches*, in
each of which the same kinds want something: its *audience*. Each rank cuts its stretches into *cells*, and works out
where each cell comes from and where it goes. The leader's work is linear in the ranks and in the kinds' ranges.
"""

import abc
import bisect
import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from fmesh._job.messages import message
from fmesh._job.verdicts import Vote

Ranges: TypeAlias = Sequence[tuple[int, int]]
Hosts: TypeAlias = Sequence[Sequence[int]]
"""The ranks of each host."""

CELL = 4 << 20
"""The most bytes in one read and one message."""
_GRID = 256 << 10
"""An audience changes only at multiples of this, so that small tensors do not cut a file into countless stretches."""
_MOST_READERS = 8
_FAN_OUT = 2
_WORTHWHILE = 1 / 32
"""Ranks share their reads only if that spares this part of the bytes that they want."""


@message
@attrs.frozen
class FileWants:
    file: str
    is_remote: bool
    """Whether it lies in a bucket, so that no page cache serves the ranks of one host."""
    ranges: Ranges


@message
@attrs.frozen
class Stretches:
    """The stretches of one file that concern some rank."""

    file: str
    is_remote: bool
    turn: int
    """All ranks go through the files in ascending order of this."""
    found: Sequence[tuple[int, int, int]]
    """The start, the stop and the number of the audience of each."""


@message
@attrs.frozen
class Sharing:
    """What all ranks learn of the plan. Each also gets its own Stretches, under the keys that `keys_of` gives."""

    hosts: Hosts
    kinds: Sequence[Sequence[int]]
    audiences: Sequence[Sequence[int]]
    holders: Sequence[int]
    """The ranks that read files which the others cannot reach."""

    def keys_of(self, rank: int) -> list[str]:
        kind = next(number for number, ranks in enumerate(self.kinds) if rank in ranks)
        return [f"kind-{kind}", *([f"holder-{rank}"] if rank in self.holders else [])]

    def wanters(self, audience: int) -> list[int]:
        return sorted(rank for kind in self.audiences[audience] for rank in self.kinds[kind])


class Crew(NamedTuple):
    """The ranks that move a stretch. The readers take turns, and each sends its cells to the other readers."""

    readers: Sequence[int]
    listeners: Sequence[int]
    reads_spared: int


class Reach(abc.ABC):
    """Which ranks can read which files."""

    is_limited: bool
    """Whether some ranks cannot read what they want, and so must be sent it."""

    @abc.abstractmethod
    def class_of(self, file: str, *, is_remote: bool) -> Hashable:
        """Returns a value that is equal for files whose crews are alike."""

    @abc.abstractmethod
    def crew(self, file: str, wanters: Sequence[int], host_of: Mapping[int, int], *, is_remote: bool) -> Crew | None:
        """Returns None if each of the ranks that want a stretch is to read it for itself."""


class Everyone(Reach):
    """A bucket, or a file system that all hosts mount."""

    is_limited = False

    def class_of(self, file: str, *, is_remote: bool) -> Hashable:
        return is_remote

    def crew(self, file: str, wanters: Sequence[int], host_of: Mapping[int, int], *, is_remote: bool) -> Crew | None:
        by_host = collections.defaultdict(list)
        for rank in wanters:
            by_host[host_of[rank]].append(rank)
        if (reads := len(wanters if is_remote else by_host)) == 1:
            return None
        spread = [rank for _, rank in sorted(pair for ranks in by_host.values() for pair in enumerate(ranks))]
        count = min(reads, _MOST_READERS)
        return Crew(spread[:count], spread[count:], reads - 1)


class Holding(NamedTuple):
    hosts: Sequence[int]
    """The hosts that have a copy of the file, whose ranks simply read it."""
    reader: int
    """The rank that reads it for all other hosts."""


@attrs.frozen
class HoldersOnly(Reach):
    """Files that lie in the hosts' own folders."""

    is_limited = True
    holdings: Mapping[str, Holding]

    def class_of(self, file: str, *, is_remote: bool) -> Hashable:
        return file

    def crew(self, file: str, wanters: Sequence[int], host_of: Mapping[int, int], *, is_remote: bool) -> Crew | None:
        hosts, reader = self.holdings[file]
        near = set(hosts)
        listeners = [rank for rank in wanters if host_of[rank] not in near]
        return Crew([reader], listeners, len(listeners)) if listeners else None


def host_numbers(hosts: Hosts) -> dict[int, int]:
    return {rank: number for number, ranks in enumerate(hosts) for rank in ranks}


def joined(ranges: Iterable[tuple[int, int]], gap: int = 0) -> list[tuple[int, int]]:
    """Returns the fewest ranges, in order, that cover these and the gaps of at most `gap` between them."""
    found: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if found and start <= found[-1][1] + gap:
            found[-1] = found[-1][0], max(stop, found[-1][1])
        else:
            found.append((start, stop))
    return found


def within(ranges: Ranges, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yields the parts of some joined ranges that lie between `start` and `stop`."""
    at = bisect.bisect_right(ranges, start, key=lambda each: each[1])
    while at < len(ranges) and ranges[at][0] < stop:
        yield max(start, ranges[at][0]), min(stop, ranges[at][1])
        at += 1


def _stretches(by_kind: Mapping[int, Ranges]) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """Yields the start, the stop and the kinds of each stretch of one file."""
    wanted = joined(itertools.chain(*by_kind.values()), _GRID)
    changes = collections.defaultdict(list)
    for kind, ranges in by_kind.items():
        for edge in itertools.chain(*joined((start - start % _GRID, stop + -stop % _GRID) for start, stop in ranges)):
            changes[edge].append(kind)
    kinds: set[int] = set()
    for low, high in itertools.pairwise(sorted(changes)):
        kinds.symmetric_difference_update(changes[low])
        audience = tuple(sorted(kinds))
        yield from ((start, stop, audience) for start, stop in within(wanted, low, high))


def _turn_of(number: int) -> int:
    """Reverses the bits of a file's number. Ranks want neighbouring files, and in plain order would form a queue."""
    return int(f"{number:032b}"[::-1], 2)


def plan_sharing(
    votes: Sequence[Vote[Sequence[FileWants]]], hosts: Hosts, reach: Reach
) -> tuple[Sharing, dict[str, list[Stretches]]] | None:
    """Returns the plan and the stretches by key, or None if every rank is to read for itself."""
    files: dict[tuple[str, bool], dict[int, Ranges]] = collections.defaultdict(dict)
    for kind, (_, wants) in enumerate(votes):
        for each in wants:
            files[each.file, each.is_remote][kind] = each.ranges
    host_of, audiences, crews = host_numbers(hosts), dict[tuple[int, ...], int](), dict[Hashable, Crew | None]()
    handouts: dict[str, list[Stretches]] = {f"kind-{kind}": [] for kind in range(len(votes))}
    holders, spared = set[int](), 0
    for number, ((file, is_remote), by_kind) in enumerate(sorted(files.items())):
        by_key = collections.defaultdict(list)
        for start, stop, kinds in _stretches(by_kind):
            if (key := (reach.class_of(file, is_remote=is_remote), kinds)) not in crews:
                wanters = sorted(rank for kind in kinds for rank in votes[kind].ranks)
                crews[key] = reach.crew(file, wanters, host_of, is_remote=is_remote)
            if (crew := crews[key]) is None:
                continue
            spared += (stop - start) * crew.reads_spared
            holders.update(outsiders := crew.readers if reach.is_limited else ())
            stretch = start, stop, audiences.setdefault(kinds, len(audiences))
            for name in (*(f"kind-{kind}" for kind in kinds), *(f"holder-{rank}" for rank in outsiders)):
                by_key[name].append(stretch)
        for name, found in by_key.items():
            handouts.setdefault(name, []).append(Stretches(file, is_remote, _turn_of(number), found))
    wanted = sum(len(ranks) * (stop - start) for ranks, wants in votes for each in wants for start, stop in each.ranges)
    if spared <= (0 if reach.is_limited else wanted * _WORTHWHILE):
        return None
    return Sharing(hosts, [ranks for ranks, _ in votes], list(audiences), sorted(holders)), handouts


class Cell(NamedTuple):
    """Some bytes that pass through one rank. Cells sort into the order in which all ranks take them."""

    turn: int
    start: int
    stop: int
    file: str
    sender: int | None = None
    """The rank that it comes from, or None if this rank reads it."""
    receivers: Sequence[int] = ()


class _Role(NamedTuple):
    readers: Sequence[int]
    parent: int | None
    children: Sequence[int]


def _role_in(crew: Crew | None, rank: int, host_of: Mapping[int, int]) -> _Role | None:
    """A host's first listener hangs in a tree below the readers, and the rest in a chain, so a cell enters once."""
    if crew is None or not (rank in crew.readers or rank in crew.listeners):
        return None
    trunk, last_on, parents = list(crew.readers), {host_of[each]: each for each in crew.readers}, {}
    for listener in crew.listeners:
        if (parent := last_on.get(host_of[listener])) is None:
            parent = trunk[(len(trunk) - len(crew.readers)) // _FAN_OUT]
            trunk.append(listener)
        parents[listener], last_on[host_of[listener]] = parent, listener
    return _Role(crew.readers, parents.get(rank), [child for child, parent in parents.items() if parent == rank])


def cut(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return itertools.pairwise([start, *range(start - start % CELL + CELL, stop, CELL), stop])


def cells_for(rank: int, sharing: Sharing, stretches: Iterable[Stretches], reach: Reach) -> list[Cell]:
    """Returns the cells that this rank reads for others or receives, in order."""
    host_of, roles, cells = host_numbers(sharing.hosts), dict[Hashable, _Role | None](), dict[tuple[int, int], Cell]()
    for each in stretches:
        for first, last, audience in each.found:
            if (key := (reach.class_of(each.file, is_remote=each.is_remote), audience)) not in roles:
                crew = reach.crew(each.file, sharing.wanters(audience), host_of, is_remote=each.is_remote)
                roles[key] = _role_in(crew, rank, host_of)
            if (role := roles[key]) is None:
                continue
            for start, stop in cut(first, last):
                reader = role.readers[(_turn_of(each.turn) + start // CELL) % len(role.readers)]
                if reader == rank:
                    sender, receivers = None, [*(other for other in role.readers if other != rank), *role.children]
                else:
                    sender, receivers = reader if role.parent is None else role.parent, list(role.children)
                cells[each.turn, start] = Cell(each.turn, start, stop, each.file, sender, receivers)
    return [cells[key] for key in sorted(cells)]
