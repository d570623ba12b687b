"""A mesh as JSON, for manifests and for messages between ranks. Pickles have a form and a version of their own."""

import json
import weakref
from typing import Any

from fmesh._core.inputs import as_names, as_sizes
from fmesh._mesh import rank_order
from fmesh._mesh.layout import Layout, trusted_layout
from fmesh._mesh.mesh import Mesh, assemble
from fmesh._mesh.universe import Universe

_VERSION = 1
_universes: weakref.WeakValueDictionary[str, Universe] = weakref.WeakValueDictionary()
"""The universes seen in messages, by their JSON. Many meshes share one, which may list thousands of ranks."""


def mesh_to_json(mesh: Mesh[Any]) -> list[Any]:
    universe = mesh.universe
    root = [universe._sizes, mesh.root._plain_names, universe._order.state(), universe.name]
    return [_VERSION, mesh.layout.sizes, mesh.layout.strides, mesh._plain_names, root]


def mesh_from_json(data: Any) -> Mesh[Any]:
    """Decodes a mesh and checks all of it. Bad data raises a ValueError, a TypeError or an FmeshError."""
    version, sizes, strides, names, (root_sizes, root_names, ranks, name) = data
    if type(version) is not int or version != _VERSION:
        raise ValueError(f"a mesh has the unknown version {version!r}")
    order, axes = rank_order.from_state(ranks), as_names(root_names)
    universe = Universe._of(as_sizes(root_sizes, len(axes), len(order)), axes, order, name)
    return Mesh(Layout(sizes, strides), names, universe)


def mesh_to_message(mesh: Mesh[Any]) -> list[Any]:
    universe = mesh.universe
    # An enum must arrive as text, also at the rank that sent it.
    if universe._json not in _universes and all(type(name) is str for name in universe._names):
        _universes[universe._json] = universe
    return [mesh.layout.sizes, mesh.layout.strides, mesh._plain_names, universe._json]


def mesh_from_message(sizes: list[list[int]], strides: list[list[int]], names: list[str], root: str) -> Mesh[Any]:
    """Decodes what `mesh_to_message` returned in this job. It trusts the axes, and does not check them again."""
    if (universe := _universes.get(root)) is None:
        universe = object.__new__(Universe)
        universe._load(*json.loads(root))
        _universes[root] = universe
    layout = trusted_layout(tuple(map(tuple, sizes)), tuple(map(tuple, strides)))
    return assemble(layout, tuple(names), universe)
