"""A BoundMesh as a string, which a compiled graph can hold and guard on, and what that string stands for.

A *handle* names the Backend and the mesh, so a graph that was traced with one is never reused for other groups.
"""

import ast
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from fmesh._binding.backend import open_backend
from fmesh._binding.bound import BoundMesh
from fmesh._binding.calls import kept_by
from fmesh._core.inputs import plain_str
from fmesh._mesh.layout import Layout
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axis_number, plain_names
from fmesh._torch.compiling import with_real_tensors


class LiveAxis(NamedTuple):
    """One axis of a bound mesh, as this rank sees it."""

    name: str
    size: int
    place: int
    """This rank's coordinate."""
    group: str
    """The name of this rank's group."""


class LiveMesh:
    """All that computing on a bound mesh needs of it. It is looked up once for each handle."""

    def __init__(self, bound: BoundMesh[Any]) -> None:
        self.mesh, self.backend, self.device_mesh = bound.mesh, bound.backend, bound.device_mesh
        self.axes = [
            LiveAxis(name, size, bound.axis_index(name), bound.group(name).group_name)
            for name, size in zip(plain_names(bound.mesh), bound.mesh.axis_sizes, strict=True)
        ]
        self.is_fake = any(dist.get_backend(bound.group(axis.name)) == "fake" for axis in self.axes if axis.size > 1)
        """Whether its groups move no data."""

    def along(self, names: Sequence[object]) -> list[LiveAxis]:
        return [self.axes[axis_number(self.mesh, name)] for name in names]


class _LiveMeshes(dict[str, LiveMesh]):
    """The handles of one Backend that have been looked up."""


def mesh_key(mesh: Mesh[Any]) -> str:
    """Returns a string that is equal for equal meshes. Dynamo can trace this, and guards on all that it reads."""
    names = [plain_str(name) for name in mesh.axis_names]
    # Dynamo takes an int that has changed between calls for a symbol. `index` makes it a number again.
    sizes = tuple([tuple(map(operator.index, axis)) for axis in mesh.layout.sizes])
    strides = tuple([tuple(map(operator.index, axis)) for axis in mesh.layout.strides])
    return f"'{mesh.universe.id}', {sizes}, {strides}, {names}"


def handle_of(bound: BoundMesh[Any]) -> str:
    return f"{bound.backend._name} {bound._adopted}, {mesh_key(bound.mesh)}"


def live_mesh(handle: str) -> LiveMesh:
    """Raises a BindError if the Backend is closed, or this rank is outside the mesh."""
    name, _, rest = handle.partition(" ")
    backend = open_backend(name)
    known = kept_by(backend, _LiveMeshes)
    if handle not in known:
        is_adopted, universe_id, sizes, strides, names = ast.literal_eval(rest)
        (universe,) = [each for each in backend._bound if each.id == universe_id]
        bound = BoundMesh(Mesh(Layout(sizes, strides), names, universe), backend, _adopted=is_adopted)
        known[handle] = with_real_tensors(lambda: LiveMesh(bound))
    return known[handle]
