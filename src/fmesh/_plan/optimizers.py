"""Pairs an optimizer with what was saved of it, parameter by parameter, and says where each saved state goes."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path, some
from fmesh._objects.capture import about_object
from fmesh._objects.members import bare
from fmesh._objects.optimizers import OTHER, NamedParameter, OptimizerMember, check_rates, group_options, stride_for
from fmesh._objects.zero import ZeroMember
from fmesh._outline.nodes import DICT, ArrayNode, ContainerNode, Node, Outline, leaf_nodes, walk
from fmesh._plan.containers import may_be_dropped, not_saved
from fmesh._plan.like import Like, LikeObject, LikeTensor, Template, by_key, unusable
from fmesh._plan.optimizer_layouts import by_parameter, children_of, value_of
from fmesh._plan.placement import Place, Placement, is_split
from fmesh._plan.plan import Result
from fmesh._sharding.spec import NamedSharding, P
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import Path


class SavedEntry(NamedTuple):
    """What was saved for one parameter. A part that is None stays as it is in the optimizer."""

    state: Node | None
    options: Node | None


def _check_is_current(rates: Sequence[float], groups: Sequence[Mapping[str, Any]]) -> None:
    """An inner optimizer gets a scheduler's rate only at its next step, so the one that it saved may be a step old."""
    for rate, group in zip(rates, groups, strict=False):
        if group.get("lr") not in (None, rate):
            raise ValueError(
                f"it has the rate {rate}, but the inner `optim` of the ZeroRedundancyOptimizer was saved with "
                f"{group['lr']}, which is from the step before. Pass skip=[re.compile(r'options\\.lr$')], and then set "
                "each group's 'lr' from the scheduler's get_last_lr()"
            )


class OptimizerPairing:
    """Looks up what one outline holds of optimizers and schedulers, and refuses what does not fit them."""

    def __init__(self, outline: Outline, template: Template, skips: Selection) -> None:
        self._outline, self._words, self._template, self._skips = outline, outline.words, template, skips
        self._groups: dict[int, list[Mapping[str, Any]]] = {}
        """The options that each optimizer's groups will get, by the optimizer's id."""
        self._from_inner: set[int] = set()
        """The ZeroRedundancyOptimizers, by id, of which an earlier release has saved each rank's inner `optim`."""
        self._schedulers: list[tuple[LRScheduler, dict[str, Any], Path]] = []

    def by_parameter(self, like: LikeObject, node: Node, path: Path) -> Node:
        """Returns `node` with one entry for each parameter, if all the members of `like` are optimizers."""
        optimizers = [member for member in like.members if isinstance(member, OptimizerMember)]
        if not optimizers or len(optimizers) < len(like.members):
            return node
        shapes = {named.name: tuple(named.parameter.shape) for each in optimizers for named in each.named}
        groups = [{name: shapes[name] for name in names} for each in optimizers for names in each.groups]
        try:
            return by_parameter(self._outline, node, groups)
        except ValueError as error:
            raise unusable(self._template.subject, path, error) from None

    def entries(
        self, like: LikeObject, member: OptimizerMember, live: Mapping[Any, Like], node: ContainerNode, path: Path
    ) -> dict[str, SavedEntry]:
        """Returns the entry of each of the member's parameters, by name. `live` is the member's state now."""
        found, options = {}, {}
        for named in member.named:
            name, place, parameter = named.name, path + (named.name,), like.parameters[id(named.parameter)]
            if place in self._skips:  # This parameter takes the options that the rest of its group gets.
                found[name] = SavedEntry(None, None)
            elif name in node.children:
                self._check_has_state(member, named, node.children[name], place)
                found[name] = self._entry(parameter, by_key(live[name])["options"], node.children[name], place)
            elif not member.owns(named):  # Its owner raises, unless each rank has saved only what it owned.
                found[name] = SavedEntry(None, None)
            else:
                raise not_saved(self._template, self._words, parameter, node, place, live)
            options[name] = {"options": self._plain_options(found[name].options, place + ("options",))}
        saved = [node.children.get(named.name) for named in member.named]
        if isinstance(member, ZeroMember) and any(each is None or each.saved_by != node.saved_by for each in saved):
            self._from_inner.add(id(member.given))
        # This refuses a new grouping before anything is read.
        self._groups[id(member.given)] = [group_options(options, names) for names in member.groups]
        return found

    def add_scheduler(self, scheduler: LRScheduler, live: Like, node: Node, path: Path) -> None:
        self.check_same_class(live, node, path)
        if scheduler.load_state_dict.__module__ == LRScheduler.__module__:  # Other code may adapt the rates.
            saved = self._plain_options(node, path) or {}
            self._schedulers.append(
                (scheduler, {"initial_lr": saved.get("base_lrs"), "lr": saved.get("_last_lr")}, path)
            )

    def check_schedulers(self) -> None:
        """Refuses a scheduler whose saved rates do not fit the groups, once all optimizers have been paired."""
        for scheduler, rates, path in self._schedulers:
            if groups := self._groups.get(id(getattr(scheduler, "optimizer", None))):
                about_object(path, scheduler, "cannot resume", functools.partial(check_rates, rates, groups))
                if id(scheduler.optimizer) in self._from_inner:
                    check = functools.partial(_check_is_current, rates["lr"] or (), groups)
                    about_object(path, scheduler, "cannot resume", check)

    def left_over(self, live: Mapping[Any, Like], node: ContainerNode, path: Path) -> Iterator[tuple[Node, Path]]:
        """Yields the saved states of parameters that the optimizer lacks. Their options alone are no loss."""
        for name, entry in node.without_attributes().items():
            if name not in live and name != OTHER and path + (name,) not in self._skips:
                state = children_of(self._outline, entry).get("state")
                if state is not None and children_of(self._outline, state):
                    yield state, path + (name, "state")

    def check_same_class(self, live: Like, node: Node, path: Path) -> None:
        """Compares the settings of an optimizer or a scheduler. A new version only adds some, or only drops some."""
        ours, theirs = by_key(live), children_of(self._outline, node).keys() - {"initial_lr"}
        absent = [key for key in ours.keys() - theirs - {"initial_lr"} if path + (key,) not in self._skips]
        lacking = [key for key in absent if not may_be_dropped(ours[key], self._outline.keeps)]
        if lacking and (unknown := theirs - ours.keys()):
            cause = (
                f"it has {some(sorted(map(repr, lacking)))}, but what was {self._words.saved} has "
                f"{some(sorted(map(repr, unknown)))} instead, so that was of another class. To start it afresh, name "
                "it in `skip`"
            )
            raise unusable(self._template.subject, path, ValueError(cause))

    def _check_has_state(self, member: OptimizerMember, named: NamedParameter, entry: Node, path: Path) -> None:
        """A rank of a ZeroRedundancyOptimizer leaves the key out where it is not the owner. That is no empty state."""
        is_absent = member.owns(named) and "state" not in children_of(self._outline, entry)
        if is_absent and self._outline.keeps.ranks and path + ("state",) not in self._skips:
            cause = (
                f"only a rank that did not own this parameter {self._words.saved} it there. Keep a "
                "ZeroRedundancyOptimizer out of any PerRank, so that its state can go to other ranks"
            )
            raise unusable(self._template.subject, path, ValueError(cause))

    def _plain_options(self, options: Node | None, path: Path) -> Any:
        outline, nodes = self._outline, children_of(self._outline, options)
        return {key: value_of(outline, node) for key, node in nodes.items() if path + (key,) not in self._skips} or None

    def _entry(self, parameter: LikeTensor, live_options: Like, node: Node, path: Path) -> SavedEntry:
        saved = children_of(self._outline, node)
        state = None if path + ("state",) in self._skips else saved.get("state", ContainerNode(DICT, {}))
        options = None if path + ("options",) in self._skips else saved.get("options")
        shape = value_of(self._outline, saved.get("shape"))
        if shape is not None and tuple(shape) != parameter.shape and children_of(self._outline, state):
            raise CheckpointError(
                f"{name_path(path)} is the state of a parameter of shape {tuple(shape)}, but this one has "
                f"{parameter.shape}. To start it afresh, name it in `skip`.",
                path=path,
            )
        if options is not None:
            self.check_same_class(live_options, options, path + ("options",))
        return SavedEntry(state, options)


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
        """Returns the saved array at the parameter's path, or else all that have its name and shape."""
        name = bare(named.path[-1] if named.path else named.name)
        found = [pair for pair in self._by_name.get(name, ()) if pair[1].form.shape == named.parameter.shape]
        return [node for parent, node in found if parent == named.path[:-1]] or [node for _, node in found]

    def tied_names(self, like: LikeObject, saved: ContainerNode) -> dict[str, str]:
        """For each parameter that has no saved entry, maps the names that it was tied to in the saved model to its own.

        A whole model's optimizer has a tied head under the embedding's name, which the last pipeline stage lacks.
        """
        found = {}
        for named in (each for member in like.members if isinstance(member, OptimizerMember) for each in member.named):
            if named.name not in saved.children and named.path:
                model, prefix = named.path[:-1], named.name.removesuffix(named.path[-1])
                own = {node.name for parent, node in self._by_name.get(bare(named.path[-1]), ()) if parent == model}
                for name, arrays in self._by_name.items() if own else ():
                    if any(parent == model and node.name in own for parent, node in arrays):
                        found[prefix + name] = named.name
        return found


def place_state(
    placement: Placement,
    saved: SavedParameters,
    named: NamedParameter,
    parameter: LikeTensor,
    state: Node,
    node: ArrayNode,
    path: Path,
) -> Result:
    """Places `node`, which lies in the saved `state` of a parameter, beside that parameter."""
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
    else:  # This state is sharded but has a shape of its own, as the row means of Adafactor do.
        sharding = placement.standing_sharding(node)
        if sharding is None or sharding.mesh != own.sharding.mesh:
            sharding = NamedSharding(own.sharding.mesh, P())
        place = Place(sharding, own.device, own.device_mesh, cast_to)
    return placement.at(place, node, path)


def _was_split(saved: SavedParameters, named: NamedParameter, state: Node) -> bool:
    """Returns whether the parameter was sharded when it was saved."""
    if any(isinstance(each, ArrayNode) and is_split(each) for each in leaf_nodes(state)):
        return True
    found = saved.find(named)
    return bool(found) and all(map(is_split, found))
