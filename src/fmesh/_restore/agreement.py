"""What the ranks tell the leader once they have planned, and what the leader checks. Nothing here acts."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import attrs

from fmesh._core.errors import CheckpointError, CheckpointNotFound
from fmesh._core.text import name_path, name_ranks, sentence, some
from fmesh._job.failures import Failure, combined
from fmesh._job.messages import message
from fmesh._job.verdicts import Vote
from fmesh._outline.nodes import Node, Outline, Words, ends, walk
from fmesh._plan.like import AsNothing, Template
from fmesh._plan.match import uncovered_error
from fmesh._plan.plan import Plan
from fmesh._restore.shards import Digests, differ_within_a_copy
from fmesh._tree.selection import Selection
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
class MustFetch:
    """A rank cannot plan until its supplier has fetched something from another rank."""


@message
@attrs.frozen
class StepsNeeded:
    """The steps that must come before filling. All ranks take those that any rank needs."""

    comparisons: int
    allocates: bool
    """Whether the target has tensors on the meta device."""
    binds: bool
    listers: Sequence[int] = ()
    """The ranks that must list their sharded tensors. Only the leader names any."""


@message
@attrs.frozen
class Planned:
    """What a rank reports of its plan. Sets of leaves go as runs of `_sorted_ends`, each a start and a stop."""

    identity: str
    location: str
    uncovered: Sequence[tuple[int, int]]
    claimed: Sequence[tuple[int, int]]
    declined: Sequence[tuple[int, int]]
    skips_found: Sequence[str]
    skips_not_found: Sequence[str]
    needs: StepsNeeded
    asks_for_nothing: bool
    shards: Digests


Look: TypeAlias = Planned | FoundNothing | Unreadable | MustFetch


def may_be_stale(votes: Sequence[Vote[Look]]) -> bool:
    """Returns whether the ranks see different things at one location, or files that they cannot read."""
    readable = [sent for _, sent in votes if isinstance(sent, Planned | FoundNothing)]
    if len(readable) < len(votes):
        return True
    identities = {sent.identity if isinstance(sent, Planned) else "nothing" for sent in readable}
    return len(identities) > 1 and len({sent.location for sent in readable}) == 1


def _sorted_ends(root: Node) -> list[tuple[Path, Node]]:
    """Returns the leaves in one order on all ranks, whose lazy trees may have their keys in different orders."""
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
    outline: Outline,
    identity: str,
    template: Template,
    plan: Plan,
    skips: Selection,
    needs: StepsNeeded,
    shards: Digests,
) -> Planned:
    uncovered, claimed, declined = (_runs(outline.root, each) for each in (plan.uncovered, plan.claimed, plan.declined))
    found, not_found = (sorted(map(repr, each)) for each in (plan.found_skips, skips.entries - plan.found_skips))
    is_idle = isinstance(template.root, AsNothing)
    return Planned(identity, outline.location, uncovered, claimed, declined, found, not_found, needs, is_idle, shards)


def _counts(size: int, runs: Iterable[tuple[int, int]]) -> list[int]:
    """Returns for each of `size` places how many of the runs have it."""
    changes = [0] * (size + 1)
    for start, stop in runs:
        changes[start] += 1
        changes[stop] -= 1
    return list(itertools.accumulate(changes[:size]))


def _check_owned_state_is_claimed(votes: Sequence[Vote[Planned]], root: Node, words: Words) -> None:
    if not any(sent.declined for _, sent in votes):
        return
    paths = [path for path, _ in _sorted_ends(root)]
    claimed = _counts(len(paths), (run for _, sent in votes for run in sent.claimed))
    declined = _counts(len(paths), (run for _, sent in votes for run in sent.declined))
    if left := [path for path, yes, no in zip(paths, claimed, declined, strict=True) if no and not yes]:
        raise CheckpointError(
            f"{some(list(map(name_path, left)))} is optimizer state that only its owner kept, as in ZeRO-1, and "
            f"nothing shows which rank owns it now. {words.restore.capitalize()} on as many ranks as {words.saved} it. "
            "Or let the optimizer take one step first, so that each rank has state for its own parameters: this call "
            "undoes that step.",
            path=left[0],
        )


def check_all_found(votes: Sequence[Vote[Look]]) -> list[Vote[Planned]]:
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


def check_plans(votes: Sequence[Vote[Planned]], outline: Outline, template: Template) -> StepsNeeded:
    """Checks that all ranks see one outline, that every skip names something, and that together they cover the rest."""
    root, words = outline.root, outline.words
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
            f"skip names {some(sorted(unknown))}, which is neither in {words.source} nor in any rank's "
            f"{template.subject.removeprefix('the ')}. It takes a list of paths, each a dotted string, a tuple of keys "
            "or a compiled pattern."
        )
    _check_owned_state_is_claimed(votes, root, words)
    # The `skip` and `partial` of a rank that asks for nothing must not excuse what the other ranks lack.
    asking = [sent for _, sent in votes if not sent.asks_for_nothing] or [sent for _, sent in votes]
    if all(sent.uncovered for sent in asking):
        leaves = _sorted_ends(root)
        counts = _counts(len(leaves), (run for sent in asking for run in sent.uncovered))
        if left := {path for (path, _), count in zip(leaves, counts, strict=True) if count == len(asking)}:
            raise uncovered_error(template, words, [path for path, _ in ends(root) if path in left])
    needs = [sent.needs for _, sent in votes]
    must_list = differ_within_a_copy([Vote(ranks, sent.shards) for ranks, sent in votes])
    return StepsNeeded(
        comparisons=max(each.comparisons for each in needs),
        allocates=any(each.allocates for each in needs),
        binds=any(each.binds for each in needs),
        listers=[ranks[0] for ranks, _ in votes] if must_list else (),
    )
