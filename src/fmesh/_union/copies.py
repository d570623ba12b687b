"""Compares what several ranks should hold alike. `save`, `reshard`, `device_put` and a series' metrics use it.

Leaves that the same ranks hold in the same way form a group, and a rank reports one digest for each group. So the
leader receives groups times ranks, never tensors times ranks. Only after a difference are single leaves named.
A `MismatchPolicy` says where the user allows copies to differ.
"""

import collections
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

import attrs
import torch
from xxhash import xxh3_64

from fmesh._core.errors import CheckpointError, FmeshError
from fmesh._core.text import brief, name_path, some
from fmesh._job import messages
from fmesh._job.failures import path_from_json, path_to_json
from fmesh._job.messages import digest, message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._outline import values
from fmesh._outline.nodes import Words
from fmesh._sharding.holders import cuts
from fmesh._sharding.spec import NamedSharding, packing
from fmesh._tensors.fingerprints import fingerprints, start_fingerprint
from fmesh._tensors.memory import Data
from fmesh._tensors.subclasses import Parts, plain_tensors
from fmesh._tree.selection import Selection, as_selection
from fmesh._tree.traversal import Path

M = TypeVar("M")
D = TypeVar("D")


OnMismatch: TypeAlias = Literal["error", "first"] | Mapping[Any, str]

_CURES = (
    "If it is meant to differ, wrap it in fmesh.PerRank(value, over=...) or give each its own key; "
    "to keep the lowest rank's, pass on_mismatch={'the.whole.path': 'first'}, the same with re.compile('a part'), or "
    "on_mismatch='first' for all. Pipeline stages should instead keep the names that their layers have in the whole "
    "model."
)
_OF_A_LOADER = {
    "_snapshot",
    "_num_yielded",
    "_sampler_iter_state",
    "_index_sampler_state",
    "fetcher_state",
    "dataset_state",
}
"""Keys within the state of one of torchdata's loaders."""
DRIFT = (
    "Replicas of a weight differ if the ranks drew them without one seed, as by torch.manual_seed(0), or if their "
    "gradients are not reduced over all of them. BatchNorm's statistics always do."
)


@attrs.frozen
class MismatchPolicy:
    is_strict: bool = True
    exceptions: Selection = attrs.Factory(Selection)
    """The paths at which even a strict policy lets copies differ, and keeps the lowest rank's."""

    def must_agree(self, path: Path) -> bool:
        return self.is_strict and not (self.exceptions.entries and self.exceptions.covers(path))

    def __str__(self) -> str:
        """Returns a text that is equal for equal policies, so that ranks can compare theirs."""
        if not self.exceptions:
            return "error" if self.is_strict else "first"
        texts = [
            f"re.compile({entry.pattern!r}, {entry.flags})" if isinstance(entry, re.Pattern) else repr(entry)
            for entry in self.exceptions.entries
        ]
        return f"first for {', '.join(sorted(texts))}"


def as_policy(on_mismatch: object) -> MismatchPolicy:
    if isinstance(on_mismatch, Mapping) and all(choice == "first" for choice in on_mismatch.values()):
        return MismatchPolicy(True, as_selection(on_mismatch, "the keys of on_mismatch are paths"))
    if on_mismatch not in ("error", "first"):
        raise CheckpointError(
            "on_mismatch must be 'error' or 'first', or a mapping from paths or patterns to 'first', "
            f"but got {brief(on_mismatch)}."
        )
    return MismatchPolicy(on_mismatch == "error")


@message
@attrs.frozen
class CopyGroup:
    """Leaves that several ranks hold alike."""

    id: str
    size: int = 0
    """How many ranks must have the group, or 0 if any number may."""


Digests: TypeAlias = Sequence[tuple[CopyGroup, str]]
"""What a rank reports: one digest for each of its groups."""


@message
@attrs.frozen
class Difference:
    """The leader's message that a group is not the same on all its ranks."""

    group: CopyGroup
    witnesses: Sequence[int]
    """Two ranks whose digests differ, or one that has the group while others lack it."""


@message
@attrs.frozen
class Testimony:
    """What a witness sends for each leaf of the group, so that the error can name the paths that differ."""

    path: Sequence[Any]
    contents: Any


@attrs.frozen
class Finding:
    """The ranks and the paths behind a Difference, which the error names."""

    group: CopyGroup
    ranks: Sequence[int]
    paths: Sequence[Path]

    def __str__(self) -> str:
        verb = "differs" if len(self.paths) == 1 else "differ"
        return f"{some(list(map(name_path, self.paths)))} {verb} between rank {self.ranks[0]} and rank {self.ranks[-1]}"


@attrs.frozen
class Fingerprint:
    """A hash that stands for an array's contents."""

    value: Any


def cutting_of(sharding: NamedSharding | None) -> Hashable:
    """Returns a value that is equal for shardings that cut an array into the same shards, whatever their meshes."""
    return ((), ()) if sharding is None else (cuts(sharding), packing(sharding.spec))


def has_copies(sharding: NamedSharding | None, holders: int) -> bool:
    """Whether some element of an array lies on more than one rank, if `holders` ranks hold the array."""
    return holders > (1 if sharding is None else math.prod(map(math.prod, cuts(sharding))))


def fingerprints_of(arrays: Iterable[Data | Parts], device: torch.device) -> list[Fingerprint]:
    """`device` is the Backend's. An array that occurs several times, as a tied one does, is read once."""
    arrays = list(arrays)
    plain = {id(part): part for each in arrays for part in plain_tensors(each)}
    found = dict(zip(plain, fingerprints(list(plain.values()), device), strict=True))
    return [
        Fingerprint([values.encode(each.recipe), *[found[id(part)] for part in plain_tensors(each)]])
        if isinstance(each, Parts)
        else Fingerprint(found[id(each)])
        for each in arrays
    ]


class Copies:
    """One rank's groups. Adding touches no data; `digests` does."""

    def __init__(self) -> None:
        self._arrays: list[tuple[CopyGroup, Path, Data | Parts]] = []
        self._contents: dict[CopyGroup, dict[Path, Any]] = {}
        self._fed: list[tuple[CopyGroup, Path, xxh3_64]] = []

    def add_array(self, group: CopyGroup, path: Path, data: Data | Parts | Fingerprint) -> None:
        if isinstance(data, Fingerprint):
            self.add_value(group, path, data.value)
        else:
            self._arrays.append((group, path, data))

    def add_value(self, group: CopyGroup, path: Path, value: Any) -> None:
        self._contents.setdefault(group, {})[path] = value

    def feeders(self, read: Iterable[Data], device: torch.device) -> dict[int, Callable[[memoryview], None]]:
        """Returns a function, by id, for each of the arrays in `read` that can be hashed while the caller reads it.

        The caller must give each function its array's bytes before `digests`. That saves a second pass over memory.
        """
        ids = {id(data) for _, _, data in self._arrays}.intersection(map(id, read))
        hashes = {key: started for key in ids if (started := start_fingerprint(device)) is not None}
        self._fed += [(group, path, hashes[id(data)]) for group, path, data in self._arrays if id(data) in hashes]
        self._arrays = [each for each in self._arrays if id(each[2]) not in hashes]
        return {key: started.update for key, started in hashes.items()}

    def restart_feeders(self) -> None:
        """Forgets the bytes that have been fed, so that the caller can start its reading again."""
        for _, _, fed in self._fed:
            fed.reset()

    def digests(self, device: torch.device) -> Digests:
        for group, path, fed in self._fed:
            self.add_value(group, path, fed.intdigest())
        arrays, self._arrays = self._arrays, []
        for (group, path, _), found in zip(arrays, fingerprints_of([each[2] for each in arrays], device), strict=True):
            self.add_array(group, path, found)
        return [(group, digest(self._in_order(group))) for group in self._contents]

    def _in_order(self, group: CopyGroup) -> list[tuple[str, Any]]:
        """Returns a group's contents sorted by path, since ranks may have their keys in different orders."""
        return sorted([(repr(path), value) for path, value in self._contents[group].items()], key=lambda pair: pair[0])

    def check(
        self,
        session: Session,
        device: torch.device,
        error: Callable[[Finding], FmeshError],
        prepare: Callable[[], M],
        decide: Callable[[Sequence[Vote[M]]], D],
    ) -> D:
        """Takes `session.step(prepare, decide)`, and in it compares all that has been added when `prepare` returns."""

        def judge(votes: Sequence[Vote[tuple[M, Digests]]]) -> tuple[D, Difference | None]:
            decision = decide([Vote(ranks, sent[0]) for ranks, sent in votes])
            return decision, find_difference(Vote(ranks, sent[1]) for ranks, sent in votes)

        decision, difference = session.step(lambda: (prepare(), self.digests(device)), judge)
        if difference is not None:
            self.refuse(session, difference, error)
        return decision

    def refuse(self, session: Session, difference: Difference, error: Callable[[Finding], FmeshError]) -> NoReturn:
        """Takes a step in which the witnesses list their leaves, after which every rank raises the leader's error."""

        def testify() -> Mapping[str, Testimony]:
            leaves = self._contents[difference.group] if session.rank in difference.witnesses else {}
            return {repr(path): Testimony(path_to_json(path), value) for path, value in leaves.items()}

        def judge(votes: Sequence[Vote[Mapping[str, Testimony]]]) -> NoReturn:
            heard = [next(sent for ranks, sent in votes if rank in ranks) for rank in difference.witnesses]
            raise error(_finding(difference, heard[0], heard[-1]))

        session.step(testify, judge)


def find_difference(votes: Iterable[Vote[Digests]]) -> Difference | None:
    """Returns the first group whose digests differ between ranks, or else one that too few ranks have."""
    firsts: dict[CopyGroup, tuple[int, str]] = {}
    counts: collections.Counter[CopyGroup] = collections.Counter()
    for ranks, digests in votes:
        for group, found in digests:
            rank, expected = firsts.setdefault(group, (ranks[0], found))
            if found != expected:
                return Difference(group, (rank, ranks[0]))
            if group.size:
                counts[group] += len(ranks)
    return next((Difference(group, (firsts[group][0],)) for group, count in counts.items() if count < group.size), None)


def _finding(difference: Difference, ours: Mapping[str, Testimony], theirs: Mapping[str, Testimony]) -> Finding:
    """Names the leaves that differ between two witnesses, or all the leaves of a single witness."""
    both = {**ours, **theirs}
    odd = [key for key in both if messages.encode(ours.get(key)) != messages.encode(theirs.get(key))] or list(ours)
    return Finding(difference.group, difference.witnesses, [path_from_json(both[key].path) for key in odd])


def same_path_rule(words: Words) -> str:
    return f"ranks that {words.save} one path must {words.save} the same thing"


def cures_for(paths: Iterable[Path], *causes: str) -> str:
    """Returns the ways out where ranks differ. One rank's state of a loader would give the others wrong samples."""
    if any(_OF_A_LOADER.intersection(path) for path in paths):
        return "That is a data loader's state, which is each rank's own. Pass the loader itself, or use fmesh.PerRank."
    return " ".join([*causes, _CURES])


def mismatch_error(words: Words, found: Finding) -> CheckpointError:
    """Returns the error for leaves of a tree whose copies differ."""
    text = f"{same_path_rule(words)}, but {found}. {cures_for(found.paths, DRIFT)}"
    if found.group.size:
        text = (
            f"inside a PerRank, all the ranks in a tensor's mesh must {words.save} it with the same path, shape and "
            f"ties, but those with rank {found.ranks[0]} do not for {some(list(map(name_path, found.paths)))}."
        )
    return CheckpointError(text, path=found.paths[0], ranks=found.ranks)
