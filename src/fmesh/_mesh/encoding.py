"""A mesh as JSON, for manifests and for messages between ranks. Pickles have a form and a version of their own."""

from typing import Any

from fmesh._core.inputs import as_names, as_sizes
from fmesh._mesh import rank_order
from fmesh._mesh.layout import Layout
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.universe import Universe

_VERSION = 1


def mesh_to_json(mesh: Mesh[Any]) -> list[Any]:
    universe = mesh.universe
    root = [universe._sizes, mesh.root._plain_names, universe._order.state(), universe.name]
    return [_VERSION, mesh.layout.sizes, mesh.layout.strides, mesh._plain_names, root]


def mesh_from_json(data: Any) -> Mesh[Any]:
    """Checks everything. Bad data raises a ValueError, a TypeError or an FmeshError."""
    version, sizes, strides, names, (root_sizes, root_names, ranks, name) = data
    if type(version) is not int or version != _VERSION:
        raise ValueError(f"a mesh has the unknown version {version!r}")
    order, axes = rank_order.from_state(ranks), as_names(root_names)
    universe = Universe._of(as_sizes(root_sizes, len(axes), len(order)), axes, order, name)
    return Mesh(Layout(sizes, strides), names, universe)
