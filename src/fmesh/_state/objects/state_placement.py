"""Where a parameter's optimizer state goes, if the optimizer has no tensor for it yet."""

import collections
import functools
from collections.abc import Sequence

from fmesh._sharding.spec import NamedSharding, P
from fmesh._state.like import LikeTensor
from fmesh._state.objects.names import bare
from fmesh._state.objects.optimizers import stride_for
from fmesh._state.objects.parameter_names import Named
from fmesh._state.outline import ArrayNode, Node, leaf_nodes, walk
from fmesh._state.placement import Place, Placement, is_split
from fmesh._state.plan import Result
from fmesh._tree.traversal import Path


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

    def find(self, named: Named) -> Sequence[ArrayNode]:
        """The one at its path, or else all of its name and shape."""
        name = bare(named.path[-1] if named.path else named.name)
        found = [pair for pair in self._by_name.get(name, ()) if pair[1].form.shape == named.parameter.shape]
        return [node for parent, node in found if parent == named.path[:-1]] or [node for _, node in found]


def place_state(
    placement: Placement,
    saved: SavedParameters,
    named: Named,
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


def _was_split(saved: SavedParameters, named: Named, state: Node) -> bool:
    """Whether the parameter was sharded when it was saved."""
    if any(isinstance(each, ArrayNode) and is_split(each) for each in leaf_nodes(state)):
        return True
    found = saved.find(named)
    return bool(found) and all(map(is_split, found))
