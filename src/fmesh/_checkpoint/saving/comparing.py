"""Compares what several ranks hold under one path.

Leaves that the same ranks hold in the same way form a group, and a rank reports one digest for each group. So rank 0
receives groups times ranks, never tensors times ranks. Only after a difference are single leaves named.
"""

import collections
from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from fmesh._checkpoint.saving.messages import Difference, Fingerprint, Group, Report, digest
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path, some
from fmesh._job import messages
from fmesh._job.failures import path_from_json, path_to_json
from fmesh._job.verdicts import Vote
from fmesh._state import mismatch, values
from fmesh._tensors.memory import Data, bytes_of
from fmesh._tensors.subclasses import Parts
from fmesh._tree.traversal import Path

_MOST_WARNED = 16


def _checksum(data: Data | Parts) -> object:
    if isinstance(data, Parts):
        return [values.encode(data.recipe), *map(_checksum, data.tensors.values())]
    return xxh3_64_intdigest(bytes_of(data))


class Comparisons:
    """One rank's groups. Adding touches no data; `digests` does."""

    def __init__(self) -> None:
        self._arrays: list[tuple[Group, Path, Data | Parts]] = []
        self._contents: dict[Group, dict[Path, Any]] = {}

    def add_array(self, group: Group, path: Path, data: Data | Parts) -> None:
        self._arrays.append((group, path, data))

    def add_value(self, group: Group, path: Path, value: Any) -> None:
        self._contents.setdefault(group, {})[path] = value

    def digests(self) -> list[tuple[Group, str]]:
        while self._arrays:
            group, path, data = self._arrays.pop()
            self.add_value(group, path, _checksum(data))
        return [(group, digest(self._in_order(group))) for group in self._contents]

    def _in_order(self, group: Group) -> list[tuple[str, Any]]:
        """Ranks may have their keys in different orders."""
        return sorted([(repr(path), value) for path, value in self._contents[group].items()], key=lambda pair: pair[0])

    def fingerprints(self, differences: Sequence[Difference], rank: int) -> list[dict[str, Fingerprint]]:
        """For each difference, this rank's leaves in that group if it is a witness."""
        groups = [self._contents[each.group] if rank in each.witnesses else {} for each in differences]
        return [{repr(path): Fingerprint(path_to_json(path), value) for path, value in g.items()} for g in groups]


def find_differences(reports: Sequence[Vote[Report]]) -> list[Difference]:
    """One that forbids the commit, or else some that are only warned of."""
    firsts: dict[Group, tuple[int, str]] = {}
    counts: collections.Counter[Group] = collections.Counter()
    drifted: dict[Group, Difference] = {}
    for ranks, report in reports:
        for group, found in report.digests:
            rank, expected = firsts.setdefault(group, (ranks[0], found))
            if found != expected and group.rule != "warn":
                return [Difference(group, (rank, ranks[0]))]
            if found != expected:
                drifted.setdefault(group, Difference(group, (rank, ranks[0])))
            if group.size:
                counts[group] += len(ranks)
    for group, count in counts.items():
        if count < group.size:
            return [Difference(group, (firsts[group][0],))]
    return list(drifted.values())[:_MOST_WARNED]


def forbids_commit(differences: Sequence[Difference]) -> bool:
    return any(each.group.rule != "warn" for each in differences)


def _odd_paths(witnesses: list[dict[str, Fingerprint]]) -> list[Path]:
    """The leaves that differ between two witnesses, or all those of one."""
    ours, theirs = witnesses[0], witnesses[-1]
    both = ours | theirs
    odd = [key for key in both if messages.encode(ours.get(key)) != messages.encode(theirs.get(key))]
    return [path_from_json(both[key].path) for key in odd or ours]


def _between(paths: list[Path], ranks: Sequence[int]) -> str:
    verb = "differs" if len(paths) == 1 else "differ"
    return f"{some(list(map(name_path, paths)))} {verb} between rank {ranks[0]} and rank {ranks[-1]}"


def explain(differences: Sequence[Difference], votes: Sequence[Vote[list[dict[str, Fingerprint]]]]) -> str:
    """Raises for a difference that forbids the commit. For the others it gives a warning's text."""
    paths = [
        _odd_paths([next(sent[index] for ranks, sent in votes if rank in ranks) for rank in each.witnesses])
        for index, each in enumerate(differences)
    ]
    if not forbids_commit(differences):
        drifts = {tuple(odd): _between(odd, each.witnesses) for odd, each in zip(paths, differences, strict=True)}
        return (
            f"replicas of a tensor should be equal, but {some(list(drifts.values()), 3, '; ')}. The checkpoint was "
            "saved with the values of one replica. A gradient may not be reduced over the axes that replicate it, or "
            "the ranks initialised it differently."
        )
    group, ranks = differences[0].group, differences[0].witnesses
    text = f"{mismatch.RULE}, but {_between(paths[0], ranks)}. {mismatch.CURES}"
    if group.rule == "complete":
        text = (
            "inside a PerRank, all the ranks in a tensor's mesh must save it with the same path, shape and ties, "
            f"but those with rank {ranks[0]} do not for {some(list(map(name_path, paths[0])))}."
        )
    raise CheckpointError(text, path=paths[0][0], ranks=ranks)
