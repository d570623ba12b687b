"""What has its value only on several ranks together: a Partial DTensor, and a ZeroRedundancyOptimizer.

The ranks that hold any first announce it. To reduce a tensor that another rank of its mesh has not passed would hang,
and to save only some ranks' part of an optimizer would lose the rest.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
from torch.distributed.tensor import DTensor

from fmesh._binding.claims import absent_from_copies
from fmesh._core.errors import CheckpointError, FmeshError
from fmesh._core.text import name_path, name_ranks, some
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._mesh import rank_order
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.rank_order import RankOrder
from fmesh._objects.zero import ZeroMember
from fmesh._outline.scan import OwnState, States
from fmesh._tensors.partials import as_replicated, is_partial, reduced
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.views import ShardReader, flagged_like
from fmesh._torch.dtensor import local_of
from fmesh._tree.containers import entries, saved_kind_of
from fmesh._tree.traversal import MAX_DEPTH, Path


@message
@attrs.frozen
class JointValue:
    """What a rank announces of one such value. All the ranks that it spans must announce the same."""

    description: str
    spans: Mesh[Any] | RankOrder
    """The mesh of a tensor, whose copies each have a value of their own, or the ranks of an optimizer."""


class FoundPartial(NamedTuple):
    tensor: DTensor
    paths: Sequence[Path]


def find_partials(tree: object, states: States) -> list[FoundPartial]:
    """Returns the Partial DTensors in an order that all ranks share, so that their reductions pair."""
    found: dict[int, list[tuple[Path, DTensor]]] = collections.defaultdict(list)
    for path, tensor in sorted(_partials_in(tree, states, (), frozenset()), key=lambda pair: repr(pair[0])):
        found[id(tensor)].append((path, tensor))
    return [FoundPartial(places[0][1], [path for path, _ in places]) for places in found.values()]


def _partials_in(given: object, states: States, path: Path, above: frozenset[int]) -> Iterator[tuple[Path, DTensor]]:
    """Stops at cycles and at too great a depth, which the scan reports."""
    if id(given) in above or len(above) > MAX_DEPTH:
        return
    above, given = above | {id(given)}, states.get(id(given), given)
    if is_partial(given):
        yield path, given
    elif isinstance(given, PerRank | OwnState):
        yield from _partials_in(given.value if isinstance(given, PerRank) else given.state, states, path, above)
    elif (kind := saved_kind_of(given)) is not None:
        for key, child in zip(*entries(given, kind), strict=True):
            yield from _partials_in(child, states, path + (key,), above)


def _of_partial(found: FoundPartial, reader: ShardReader) -> JointValue:
    """Checks all that could make the reduction fail on this rank alone."""
    tensor, where = found.tensor, some(list(map(name_path, found.paths)), len(found.paths))
    try:
        local, placed = reader.split(as_replicated(tensor, local_of(tensor)))
        if local.is_meta:
            raise ValueError("a tensor on the meta device has no data")
    except (ValueError, FmeshError) as error:
        raise CheckpointError(f"cannot reduce {where}: {str(error).rstrip('.')}.", path=found.paths[0]) from error
    what = f"a DTensor of {tensor.dtype} {placed.shape} that is placed as {tensor.placements} at {where}"
    return JointValue(what, placed.sharding.mesh)


def _check_all_have_theirs(votes: Sequence[Vote[Sequence[JointValue]]]) -> None:
    """Every announcer checks all votes, so that none goes on to wait for a rank that has stopped over another value."""
    voters = collections.defaultdict[JointValue, tuple[int, ...]](tuple)
    for number, (_, announced) in enumerate(votes):
        for value in announced:
            voters[value] += (number,)
    # Values that the same ranks have on the same mesh stand or fall together, so the first is checked for all.
    cases = {(value.spans, numbers): value for value, numbers in reversed(voters.items())}
    for (spans, numbers), value in cases.items():
        present = {rank for number in numbers for rank in votes[number].ranks}
        if isinstance(spans, Mesh):
            absent = absent_from_copies(spans, present)
            rule = "a Partial DTensor stands for a reduction over its mesh, so all the ranks there must pass it alike"
            cure = "Pass it on those too, or call its full_tensor() on all of them and pass the result."
        else:
            absent = sorted(set(spans.expand()) - present)
            rule = "each rank of a ZeroRedundancyOptimizer has a part of its state, so all of them must pass it"
            cure = "Make the call on all of them, with the Backend. There is no need for consolidate_state_dict."
        if absent:
            found = f"{name_ranks(sorted(present))} passed {value.description}, and {name_ranks(absent)} did not"
            raise CheckpointError(f"{rule}. But {found}. {cure}", ranks=absent)


@attrs.frozen
class TakenStates:
    """The states of a tree's objects, with what they and the tree hold jointly with other ranks."""

    states: States
    partials: Sequence[FoundPartial]
    zeros: Sequence[tuple[Path, ZeroMember]]

    def completed(self, session: Session) -> States:
        """Returns the states, and under the id of each Partial DTensor its value. It may take a step of `session`."""
        if not (self.partials or self.zeros):
            return self.states
        reader = ShardReader()
        announced = [_of_partial(each, reader) for each in self.partials]
        for path, zero in self.zeros:
            announced.append(JointValue(f"one at {name_path(path)}", rank_order.listed(zero.ranks())))
        _check_all_have_theirs(session.announce(announced))
        values: Mapping[int, object] = {id(each): flagged_like(reduced(each), each) for each, _ in self.partials}
        return {**values, **{key: values.get(id(state), state) for key, state in self.states.items()}}
