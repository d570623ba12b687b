"""Matches an optimizer with what was saved of it, parameter by parameter."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path, some
from fmesh._objects.members import bare
from fmesh._objects.optimizers import OTHER, NamedParameter, OptimizerMember, group_options, stride_for
from fmesh._outline.nodes import DICT, ArrayNode, ContainerNode, Node, leaf_nodes, walk
from fmesh._plan.containers import not_saved, plain_shell
from fmesh._plan.like import Like, LikeTensor, by_key, unusable
from fmesh._plan.match import ANYTHING, Matcher, Placer
from fmesh._plan.optimizer_layouts import children_of, value_of
from fmesh._plan.placement import Place, Placement, is_split
from fmesh._plan.plan import Constant, NewContainer, Result
from fmesh._sharding.spec import NamedSharding, P
from fmesh._tree.traversal import Path


class Loosely(Protocol):
    """Matches a part of an object's state."""

    def __call__(
        self, like: Like, node: Node, path: Path, place: Placer | None, *, may_be_owned: bool = ...
    ) -> Result: ...


def check_same_class(matcher: Matcher, live: Like, node: Node | None, path: Path) -> None:
    """For the settings of an optimizer or a scheduler. A new version of a class only adds some, or only drops some."""
    ours, theirs = by_key(live), children_of(matcher.outline, node).keys() - {"initial_lr"}
    absent = ours.keys() - theirs - {"initial_lr"}
    lacking = [key for key in absent if not (matcher.cannot_be_saved(ours[key]) or path + (key,) in matcher.skips)]
    if lacking and (unknown := theirs - ours.keys()):
        cause = (
            f"it has {some(sorted(map(repr, lacking)))}, but what was saved has {some(sorted(map(repr, unknown)))} "
            "instead, so that was of another class. To start it afresh, name it in `skip`"
        )
        raise unusable(matcher.subject, path, ValueError(cause))


def _entry_of(state: Result, options: Result) -> Result:
    return NewContainer(plain_shell(DICT, ["state", "options"]), [state, options])


class OptimizerMatcher:
    def __init__(
        self, matcher: Matcher, loosely: Loosely, parameters: Mapping[int, LikeTensor], saved: "SavedParameters"
    ) -> None:
        """`parameters` are those of all the optimizers, by id."""
        self._matcher, self._loosely, self._parameters = matcher, loosely, parameters
        self._saved_parameters = saved

    def match(self, member: OptimizerMember, like: Like, node: ContainerNode, path: Path) -> Result:
        matcher, live, saved = self._matcher, by_key(like), node.without_attributes()
        results: dict[str, Result] = {}
        options: dict[str, dict[str, Any]] = {}
        for named in member.named:
            name, place = named.name, path + (named.name,)
            options[name] = {"options": None}
            if place in matcher.skips:  # It takes the options that the rest of its group gets.
                results[name] = _entry_of(matcher.placement.kept(by_key(live[name])["state"]), Constant(None))
            elif name in saved:
                results[name] = self._entry(named, by_key(live[name]), saved[name], place)
                options[name] = {"options": self._plain_options(saved[name], place + ("options",))}
            else:
                raise not_saved(matcher.subject, self._parameters[id(named.parameter)], node, place, live)
        for names in member.groups:
            group_options(options, names)  # To refuse a new grouping before anything is read.
        if OTHER in saved and path + (OTHER,) not in matcher.skips:
            results[OTHER] = self._loosely(live.get(OTHER, ANYTHING), saved[OTHER], path + (OTHER,), None)
        # A parameter without state loses nothing. Options may be shared with the parameters of other ranks.
        for name in saved.keys() - live.keys() - {OTHER}:
            state = children_of(matcher.outline, saved[name]).get("state")
            if state is not None and children_of(matcher.outline, state) and path + (name,) not in matcher.skips:
                matcher.leave(state, path + (name, "state"))
        return NewContainer(plain_shell(DICT, results), list(results.values()))

    def _plain_options(self, entry: Node, path: Path) -> Any:
        outline, skips = self._matcher.outline, self._matcher.skips
        options = {} if path in skips else children_of(outline, children_of(outline, entry).get("options"))
        return {key: value_of(outline, node) for key, node in options.items() if path + (key,) not in skips} or None

    def _entry(self, named: NamedParameter, live: Mapping[Any, Like], node: Node, path: Path) -> Result:
        matcher, parameter = self._matcher, self._parameters[id(named.parameter)]
        saved = children_of(matcher.outline, node)
        state, shape = saved.get("state", ContainerNode(DICT, {})), value_of(matcher.outline, saved.get("shape"))
        if path + ("state",) in matcher.skips:
            new_state = matcher.placement.kept(live["state"])
        elif shape is not None and tuple(shape) != parameter.shape and children_of(matcher.outline, state):
            raise CheckpointError(
                f"{name_path(path)} is the state of a parameter of shape {tuple(shape)}, but this one has "
                f"{parameter.shape}. To start it afresh, name it in `skip`.",
                path=path,
            )
        else:
            is_whole = parameter.sharding is None or not any(parameter.sharding.spec.partitions)
            place = functools.partial(place_state, matcher.placement, self._saved_parameters, named, parameter, state)
            new_state = self._loosely(live["state"], state, path + ("state",), place, may_be_owned=is_whole)
        if (options := saved.get("options")) is None or path + ("options",) in matcher.skips:
            return _entry_of(new_state, Constant(None))
        check_same_class(matcher, live["options"], options, path + ("options",))
        return _entry_of(new_state, self._loosely(live["options"], options, path + ("options",), matcher.unasked))


class SavedParameters:
    """Finds how a parameter was saved, which says how its state relates to it."""

    def __init__(self, root: Node) -> None:
        self._root = root

    @functools.cached_property
    def _by_name(self) -> dict[str, list[tuple[Path, ArrayNode]]]:
        found = collections.defaultdict(list)
        for path, node in walk(self._root):
            if isinstance(node, ArrayNode) and path and isinstance(path[-1], str):
                found[bare(path[-1])].append((path[:-1], node))
        return found

    def find(self, named: NamedParameter) -> Sequence[ArrayNode]:
        """The one at its path, or else all of its name and shape."""
        name = bare(named.path[-1] if named.path else named.name)
        found = [pair for pair in self._by_name.get(name, ()) if pair[1].form.shape == named.parameter.shape]
        return [node for parent, node in found if parent == named.path[:-1]] or [node for _, node in found]


def place_state(
    placement: Placement,
    saved: SavedParameters,
    named: NamedParameter,
    parameter: LikeTensor,
    state: Node,
    node: ArrayNode,
    path: Path,
) -> Result:
    """For `node`, which lies in the parameter's `state`."""
    form, own = node.form, placement.place_of(parameter)
    if not form.is_tensor or not (form.shape or is_split(node)):
        return placement.on_sharding(None, node, path)
    cast_to = None
    if form.read_as != parameter.local.dtype and placement.can_cast(node, parameter.local.dtype):
        was = {each.form.read_as for each in saved.find(named)}
        cast_to = parameter.local.dtype if was == {form.read_as} else None
    if form.shape == parameter.shape and (
        is_split(node) or own.sharding is None or not _was_split(saved, named, state)
    ):
        place = Place(own.sharding, own.device, own.device_mesh, cast_to, stride_for(parameter.given))
    elif not is_split(node) or own.sharding is None:
        place = Place(None, own.device, None, cast_to)
    else:  # Such as the row means of Adafactor.
        sharding = placement.standing_sharding(node)
        if sharding is None or sharding.mesh != own.sharding.mesh:
            sharding = NamedSharding(own.sharding.mesh, P())
        place = Place(sharding, own.device, own.device_mesh, cast_to)
    return placement.at(place, node, path)


def _was_split(saved: SavedParameters, named: NamedParameter, state: Node) -> bool:
    """Whether the parameter was sharded when it was saved."""
    if any(isinstance(each, ArrayNode) and is_split(each) for each in leaf_nodes(state)):
        return True
    found = saved.find(named)
    return bool(found) and all(map(is_split, found))
