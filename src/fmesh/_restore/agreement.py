"""What the ranks of a restore tell rank 0 after planning, and what it checks. Nothing here acts."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeAlias

import attrs

from fmesh._core.errors import CheckpointError, CheckpointNotFound
from fmesh._core.text import dotted, name_path, name_ranks, sentence, some
from fmesh._job.failures import Failure, combined
from fmesh._job.messages import message
from fmesh._job.verdicts import Vote
from fmesh._outline.nodes import Node, ends, walk
from fmesh._plan.plan import Plan
from fmesh._tree.selection import Selection, Written
from fmesh._tree.traversal import Path


@message
@attrs.frozen
class FoundNothing:
    location: str
    why: str


@message
@attrs.frozen
class Unreadable:
    failure: Failure


@message
@attrs.frozen
class Planned:
    identity: str
    location: str
    uncovered: Sequence[tuple[int, int]]
    """The runs of the outline's `_sorted_ends` that this rank's `like` leaves out, as starts and stops."""
    skips_found: Sequence[str]
    skips_not_found: Sequence[str]
    binds: bool
    allocates: bool = False
    """Whether its target has tensors on the meta device, which must get memory before anything is read."""
    compares: bool = False
    """Whether it has ties to check by their values, which all ranks must have done before any reads in place."""
    claimed: Sequence[tuple[int, int]] = ()
    declined: Sequence[tuple[int, int]] = ()
    """Like `uncovered`, for the plan's lists of these names."""


@message
@attrs.frozen
class AwaitsManifest:
    """For an object store, which thousands of ranks must not all ask for one file."""


Found: TypeAlias = Planned | FoundNothing | Unreadable


@message
@attrs.frozen
class LookAgain:
    """From rank 0: some host may be answering from a cache that will soon expire."""


@message
@attrs.frozen
class Agreed:
    binds: bool
    """Whether any rank has a mesh to bind."""
    allocates: bool
    compares: bool


def may_be_stale(votes: Sequence[Vote[Found]]) -> bool:
    """Whether the ranks see different things at one location, or files that they cannot read."""
    readable = [sent for _, sent in votes if not isinstance(sent, Unreadable)]
    if len(readable) < len(votes):
        return True
    identities = {sent.identity if isinstance(sent, Planned) else "nothing" for sent in readable}
    return len(identities) > 1 and len({sent.location for sent in readable}) == 1


class Identified(Protocol):
    @property
    def root(self) -> Node: ...
    @property
    def identity(self) -> str: ...
    @property
    def location(self) -> str: ...


def _noun(subject: str) -> str:
    return subject.removeprefix("the ")


def uncovered_error(subject: str, paths: Sequence[Path]) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint holds {some([name_path(path) for path in paths])}, which no rank's {_noun(subject)} covers. "
        f"Add it to {subject}. Only if the rest is right without it, leave it out with "
        f"skip=[{dotted(paths[0])!r}, ...], or pass partial=True.",
        path=paths[0],
    )


def _sorted_ends(root: Node) -> list[tuple[Path, Node]]:
    """In one order on all ranks, whose lazy trees may have their keys in different orders."""
    return sorted(ends(root), key=lambda pair: repr(pair[0]))


def _runs(root: Node, subtrees: Sequence[Node]) -> list[tuple[int, int]]:
    below = {node for top in subtrees for _, node in walk(top)}
    runs, start = [], 0
    for is_below, run in itertools.groupby(node in below for _, node in (_sorted_ends(root) if below else ())):
        stop = start + len(list(run))
        runs += [(start, stop)] if is_below else []
        start = stop
    return runs


def planned(
    source: Identified,
    paths: Iterable[Path],
    uncovered: Sequence[Node],
    skips: Selection,
    *,
    binds: bool,
    allocates: bool,
) -> Planned:
    """`paths` are those that a skip could name. They are listed only until every skip is found."""
    found: set[Written] = set()
    for path in paths if skips else ():
        found |= skips.matching(path)
        if len(found) == len(skips.entries):
            break
    named, unnamed = (sorted(map(repr, entries)) for entries in (found, skips.entries - found))
    runs = _runs(source.root, uncovered)
    return Planned(source.identity, source.location, runs, named, unnamed, binds, allocates)


def with_objects(sent: Planned, root: Node, plan: Plan) -> Planned:
    """Adds what only a restore from a source can need."""
    claimed, declined = _runs(root, plan.claimed), _runs(root, plan.declined)
    return attrs.evolve(sent, compares=bool(plan.equality_checks), claimed=claimed, declined=declined)


def _counts(size: int, runs: Iterable[tuple[int, int]]) -> list[int]:
    """How many of the runs have each of `size` places."""
    changes = [0] * (size + 1)
    for start, stop in runs:
        changes[start] += 1
        changes[stop] -= 1
    return list(itertools.accumulate(changes[:size]))


def _check_owned_state_is_claimed(votes: Sequence[Vote[Planned]], root: Node) -> None:
    if not any(sent.declined for _, sent in votes):
        return
    paths = [path for path, _ in _sorted_ends(root)]
    claimed = _counts(len(paths), (run for _, sent in votes for run in sent.claimed))
    declined = _counts(len(paths), (run for _, sent in votes for run in sent.declined))
    if left := [path for path, yes, no in zip(paths, claimed, declined, strict=True) if no and not yes]:
        raise CheckpointError(
            f"{some(list(map(name_path, left)))} is optimizer state that only its owner kept, as in ZeRO-1, and "
            "nothing shows which rank owns it now. Restore on as many ranks as saved it. Or let the optimizer take "
            "one step first, so that each rank has state for its own parameters: the restore undoes that step.",
            path=left[0],
        )


def check_all_found(votes: Sequence[Vote[Found]]) -> list[Vote[Planned]]:
    if damage := [(ranks, sent.failure) for ranks, sent in votes if isinstance(sent, Unreadable)]:
        raise combined("restore", damage).as_error(CheckpointError)
    missing = [(ranks, sent.why) for ranks, sent in votes if isinstance(sent, FoundNothing)]
    absent = [rank for ranks, _ in missing for rank in ranks]
    if len(missing) == len(votes):
        raise CheckpointNotFound(missing[0][1], ranks=absent)
    if missing:
        raise CheckpointError(
            "the ranks were given different paths, or share no file system. Some found a checkpoint, but on "
            f"{name_ranks(absent)}, {missing[0][1]}",
            ranks=absent,
        )
    return [Vote(ranks, sent) for ranks, sent in votes if isinstance(sent, Planned)]


def check_plans(votes: Sequence[Vote[Planned]], root: Node, subject: str) -> None:
    """That all opened one checkpoint, that every skip names something, and that together they cover the rest."""
    if odd := [rank for ranks, sent in votes if sent.identity != votes[0].message.identity for rank in ranks]:
        found = [f"{name_ranks(ranks)} opened {sent.identity} in {sent.location}" for ranks, sent in votes]
        raise CheckpointError(
            "every rank must restore the same checkpoint, but they were given different paths, or share no file "
            f"system, or it was replaced meanwhile. {sentence(some(found, 4, '; '))}. A lazy tree must be the same on "
            "all ranks too, so seed what is random in it.",
            ranks=odd,
        )
    # A misspelt skip would let through what it was meant to keep out.
    unknown = {entry for _, sent in votes for entry in sent.skips_not_found}
    if unknown := unknown.difference(*(sent.skips_found for _, sent in votes)):
        raise CheckpointError(
            f"skip names {some(sorted(unknown))}, which is neither in the checkpoint nor in any rank's "
            f"{_noun(subject)}. It takes a list of paths, each a dotted string, a tuple of keys or a compiled pattern."
        )
    _check_owned_state_is_claimed(votes, root)
    if all(sent.uncovered for _, sent in votes):
        leaves = _sorted_ends(root)
        counts = _counts(len(leaves), (run for _, sent in votes for run in sent.uncovered))
        if left := {path for (path, _), count in zip(leaves, counts, strict=True) if count == len(votes)}:
            raise uncovered_error(subject, [path for path, _ in ends(root) if path in left])
