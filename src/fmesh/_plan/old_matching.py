"""Makes the plan of a `restore_into`.

The target's own containers match as a `like` does. An object's state matches *loosely*: it gets what was saved, and
what it has now only offers shardings, classes and, if it is or wraps a module or an optimizer, memory. The
exception is a module's weights, which must fit.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
from torch.optim.lr_scheduler import LRScheduler

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path, some
from fmesh._objects.capture import FoundObject
from fmesh._objects.members import GeneratorMember, Member, with_names
from fmesh._objects.optimizers import OptimizerMember
from fmesh._outline.nodes import (
    ALL_RANKS,
    ATTRIBUTES,
    ArrayNode,
    ContainerNode,
    Node,
    Outline,
    PerRankNode,
    PickleNode,
    leaf_nodes,
    walk,
)
from fmesh._plan.containers import ClassFinder, in_class_of, saved_keys
from fmesh._plan.like import (
    Like,
    LikeContainer,
    LikeObject,
    LikePerRank,
    LikeTensor,
    Template,
    by_key,
    likes_in,
    unusable,
)
from fmesh._plan.match import ANYTHING, Matcher, Placer, misfit
from fmesh._plan.old_memory import TargetMemory
from fmesh._plan.old_repeats import require_same
from fmesh._plan.optimizer_layouts import by_parameter
from fmesh._plan.optimizers import OptimizerMatcher, SavedParameters, check_same_class
from fmesh._plan.placement import Options, Place, is_split
from fmesh._plan.plan import JobRank, NewStates, Plan, Result
from fmesh._tree.containers import Kind
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import Path


class _Rules(NamedTuple):
    """For a part of an object's state."""

    place: Placer | None = None
    """For the arrays that cannot go into a live tensor. With it, this rank takes the keys that it lacks."""
    is_closed: bool = False
    """Whether the live keys are the ones to restore."""
    may_be_owned: bool = False
    """Whether it is the state of a parameter that several ranks hold whole, so that one may keep it for them all."""


def _share(node: Node, own: Like, others: Sequence[Like]) -> Node:
    """For one of several merged objects: all but what only the others have."""
    if not (others and isinstance(node, ContainerNode) and node.form.is_mapping):
        return node
    ours, theirs, kept = by_key(own), list(map(by_key, others)), {}
    for key, child in node.children.items():
        rivals = [each[key] for each in theirs if key in each]
        if key in ours or not rivals:
            kept[key] = _share(child, ours[key], rivals) if key in ours else child
    return attrs.evolve(node, children=kept)


class TargetMatcher(Matcher):
    def __init__(
        self,
        outline: Outline,
        template: Template,
        skips: Selection,
        objects: Mapping[int, FoundObject],
        parameters: Mapping[int, LikeTensor],
        *,
        cast: bool,
        is_alone: bool,
    ) -> None:
        """`parameters` are those of the optimizers, by id. A process that `is_alone` has no meshes."""
        super().__init__(outline, template, skips, Options(donate=True, cast=cast))
        self._template, self._objects = template, objects
        self._parameters, self._saved_parameters = parameters, SavedParameters(outline.root)
        self._renamed: list[tuple[Path, Node]] = []
        self._classes = ClassFinder()
        self._first_states: dict[int, tuple[Result, Path]] = {}
        """What each object gets where it first occurs, by its id."""
        self._claimed: list[Node] = []
        self._declined: list[Node] = []
        self._is_own = False
        """Whether the walk is within a value that only this rank sees."""
        self._memory = TargetMemory(template.root, objects)
        if is_alone:
            self.unasked = functools.partial(self.placement.on_sharding, None)

    def plan_target(self) -> Plan:
        root = self._template.root
        if isinstance(root, LikeContainer) and _is_mapping(root):
            root = LikeContainer(root.given, root.shell, root.children, is_explicit=True)
        plan = self.plan(self.match(root, self.outline.root, ()))
        if plan.dropped:
            raise CheckpointError(
                f"the target has {some(list(map(name_path, plan.dropped)))}, which is not in the checkpoint. "
                "To keep the value that it has, name it in `skip`.",
                path=plan.dropped[0],
            )
        return attrs.evolve(plan, claimed=self._claimed, declined=self._declined)

    def renamed_paths(self) -> Iterator[Path]:
        return (path for prefix, node in self._renamed for path, _ in walk(node, prefix))

    def match(self, like: Like, node: Node, path: Path) -> Result:
        if isinstance(like, LikeObject) and not isinstance(node, PickleNode):
            return self._object(like, node, path)
        if isinstance(like, LikeTensor) and isinstance(node, ContainerNode):
            raise misfit(self.subject, like, node, path)
        return super().match(like, node, path)

    def tensor(self, like: LikeTensor, node: ArrayNode, path: Path) -> Result:
        if not self._memory.is_in_object(like):
            return super().tensor(like, node, path)
        # A copy in an object's state does no harm, since the object is handed what is read.
        return self.placement.as_tensor(like, node, path, may_donate=self._memory.is_read_in_place(like))

    def like_for_gained(self, container: Like, node: Node) -> Like:
        return self._classes.like_for_gained(container, node)

    def match_inside(self, like: Like, inner: Node, path: Path) -> Result:
        return self._inside(functools.partial(self.match, like), inner, path)

    def _inside(self, match: Callable[[Node, Path], Result], inner: Node, path: Path) -> Result:
        was_own, self._is_own = self._is_own, True
        result = self.as_own(match, inner, path)
        self._is_own = was_own
        return result

    def _object(self, like: LikeObject, node: Node, path: Path) -> Result:
        members = self._objects[id(like.given)].members
        if isinstance(node, PerRankNode) and not any(isinstance(state, LikePerRank) for state in like.states):
            raise misfit(self.subject, like, node, path)
        optimizers = [member for member in members if isinstance(member, OptimizerMember)]
        if optimizers and len(optimizers) == len(members):
            try:
                shapes = {named.name: tuple(named.parameter.shape) for each in optimizers for named in each.named}
                groups = [{name: shapes[name] for name in names} for each in optimizers for names in each.groups]
                node = by_parameter(self.outline, node, groups)
            except ValueError as error:
                raise unusable(self.subject, path, error) from None
        if isinstance(node, ContainerNode):
            aliases = {alias: name for member in members for alias, name in member.aliases().items()}
            node = with_names(node, [key for state in like.states for key in by_key(state)], aliases)
            self._renamed.append((path, node))
        results = []
        for member, state in zip(members, like.states, strict=True):
            share = _share(node, state, [other for other in like.states if other is not state])
            results.append(result := self._member(like, member, state, share, path))
            first, first_path = self._first_states.setdefault(id(member.given), (result, path))
            if first is not result:
                require_same(self.placement, first, first_path, result, path)
        return NewStates(like.given, results, path)

    def _member(self, like: LikeObject, member: Member, state: Like, node: Node, path: Path) -> Result:
        is_mapping = isinstance(node, ContainerNode) and node.form.is_mapping
        if isinstance(member, GeneratorMember):
            if not (isinstance(node, ArrayNode) and node.form.is_tensor and node.form.dtype == "uint8"):
                raise misfit(self.subject, like, node, path)
        elif _is_mapping(state) and by_key(state) and not is_mapping:
            raise misfit(self.subject, like, node, path)
        if isinstance(member, OptimizerMember) and isinstance(node, ContainerNode):
            optimizers = OptimizerMatcher(self, self._loose_at, self._parameters, self._saved_parameters)
            return optimizers.match(member, state, node, path)
        if isinstance(member.given, LRScheduler):
            check_same_class(self, state, node, path)
        return self._loose(state, node, path, _Rules(is_closed=member.is_closed))

    def _loose_at(
        self, like: Like, node: Node, path: Path, place: Placer | None, *, may_be_owned: bool = False
    ) -> Result:
        return self._loose(like, node, path, _Rules(place, may_be_owned=may_be_owned))

    def _loose(self, like: Like, node: Node, path: Path, rules: _Rules) -> Result:
        if isinstance(like, LikeObject) or self._memory.is_weight(like):
            return self.match(like, node, path)
        match like, node:
            case _, PickleNode():
                return self._inside(
                    functools.partial(self._loose, like, rules=rules), self.outline.unpickled(node), path
                )
            case LikeTensor(), ArrayNode() if node.form.is_tensor:
                return self._loose_tensor(like, node, path, rules)
            case LikePerRank(), PerRankNode():
                inner = functools.partial(self._loose, like.inner, rules=rules)
                return self.per_rank(node, path, like.given.over, functools.partial(self._inside, inner))
            case LikeContainer(), ContainerNode():
                return self._loose_container(like, node, path, rules)
        if self._is_required(like):
            raise misfit(self.subject, like, node, path)
        return self.take(node, path, rules.place or self.unasked, like)

    def _loose_tensor(self, like: LikeTensor, node: ArrayNode, path: Path, rules: _Rules) -> Result:
        if not self._memory.is_taken(like) and self.placement.fits(like, node, path):
            return self.tensor(like, node, path)
        if rules.place is not None:
            return rules.place(node, path)
        place = self.placement.place_of(like)
        if place.sharding is not None and len(node.form.shape) == len(like.shape):
            return self.placement.at(place, node, path)
        if is_split(node) and node.form.shape != like.shape:
            return self.unasked(node, path)
        return self.placement.at(Place(None, place.device), node, path)

    def _loose_container(self, like: LikeContainer, node: ContainerNode, path: Path, rules: _Rules) -> Result:
        node = with_names(node, like.shell.keys)
        keys = saved_keys(like.shell, node, self.keeps)
        likes = dict(zip(keys, like.children, strict=True))
        is_closed = rules.is_closed or (_is_mapping(like) and any(map(self._memory.is_weight, like.children)))
        inner, results = _Rules(rules.place, may_be_owned=rules.may_be_owned), {}
        for key, child in node.children.items():
            place = path + (key,)
            if rules.may_be_owned and place not in self.skips and self._declines(node, child, is_live=key in likes):
                continue
            if place in self.skips and (key in likes or not node.form.is_mapping):
                results[key] = self.placement.kept(likes.get(key, ANYTHING))
            elif key in likes:
                results[key] = self._loose(likes[key], child, place, inner)
            elif key is ATTRIBUTES or not (
                node.form.is_mapping and (is_closed or self._is_anothers(like, node, child, rules))
            ):
                if place not in self.skips:
                    results[key] = self._gained(like, child, place, rules)
            else:
                self.leave(child, place)
        for key, child_like in likes.items():
            if key in node.children:
                continue
            if self.all_skipped(child_like, path + (key,)) or self.cannot_be_saved(child_like):
                results[key] = self.placement.kept(child_like)
            elif is_closed or self._is_required(child_like):
                results[key] = self.unsaved(child_like, node, path + (key,), keys)
        attributes = results.pop(ATTRIBUTES, None)
        result = in_class_of(like.shell, node, self.keeps, results, attributes, path)
        return self._classes.checked(like, node, result, path)

    def _declines(self, parent: Node, node: Node, *, is_live: bool) -> bool:
        """For optimizer state that only some of the ranks with the parameter had, as in ZeRO-1 and Muon.

        It goes to the ranks whose optimizer has it now, and to those that saved it, if as many ranks restore.
        """
        reader, savers = self.reader, self.outline.savers
        if node.saved_by == parent.saved_by or not isinstance(reader, JobRank) or len(reader.team) == 1:
            return False
        place = reader.team.position(reader.rank) if len(reader.team) == len(savers) else None
        is_own = is_live or (place is not None and savers[place] in node.saved_by)
        (self._claimed if is_own else self._declined).append(node)
        return not is_own

    def _gained(self, like: LikeContainer, node: Node, path: Path, rules: _Rules) -> Result:
        if not _is_mapping(like) and like.children and all(isinstance(each, LikeObject) for each in like.children):
            raise unusable(self.subject, path, ValueError("an object was saved there, and fmesh cannot make one"))
        return self.take(node, path, rules.place or self.unasked, self.like_for_gained(like, node))

    def take(self, node: Node, path: Path, place: Placer, like: Like, *, only_own: bool = False) -> Result:
        return self._classes.checked(like, node, super().take(node, path, place, like, only_own=only_own), path)

    def _is_required(self, like: Like) -> bool:
        return any(isinstance(each, LikeObject) or self._memory.is_weight(each) for _, each in likes_in(like))

    def _is_anothers(self, like: LikeContainer, parent: Node, node: Node, rules: _Rules) -> bool:
        """Whether a saved key that this rank's state lacks is left to other ranks, one of which must then have it."""
        reader = self.reader
        if self._is_own or rules.place is not None or not isinstance(reader, JobRank) or len(reader.team) == 1:
            return False
        # This rank saved the mapping without the key, as with a loader's "dp_rank_3". Once the job has grown, what
        # a rank had says nothing of what it needs.
        has_grown = len(reader.team) > len(self.outline.savers)
        if reader.rank in parent.saved_by and reader.rank not in node.saved_by and not has_grown:
            return True
        # This rank lists its own tensors, and this is sharded in a way that it cannot place: a pipeline stage's.
        split = [each for each in leaf_nodes(node) if isinstance(each, ArrayNode) and is_split(each)]
        stands = node.saved_by is ALL_RANKS and all(map(self.placement.standing_sharding, split))
        return bool(split) and like.is_explicit and not stands


def _is_mapping(like: Like) -> bool:
    return isinstance(like, LikeContainer) and like.shell.kind in (Kind.MAPPING, Kind.NAMESPACE)
