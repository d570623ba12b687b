"""Builds torch DeviceMeshes over groups that already exist."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fmesh._mesh.factors import Factors
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axis_factors, plain_names, root_mesh
from fmesh._mesh.universe import Universe
from fmesh._torch import layouts
from fmesh._torch.rank_map import allow_any_order, make_rank_map

if TYPE_CHECKING:
    from fmesh_torch_protocols import MeshFields

# torch quotes a group's name when it cannot find the group, so the name is our message.
_CLOSED = "<a group of a closed fmesh.Backend: use fmesh.bind(value, backend) to move it to an open one>"
_UNBOUND = "<an axis that has no group: use fmesh.bind(mesh.root, backend).device_mesh>"


def fields_of(device_mesh: Any) -> "MeshFields":
    fields: MeshFields = device_mesh
    return fields


def root_of(device_mesh: Any) -> Any:
    root = fields_of(device_mesh)._root_mesh
    return device_mesh if root is None else root


class Bridge:
    """The DeviceMeshes of one universe. They share one root and one rank map, which FSDP2 needs.

    `DeviceMesh.__init__` visits every rank of the world several times. Each mesh here instead starts as a
    copy of the root's fields, and the root as a one-rank mesh, so fields that a torch version adds carry over.
    """

    def __init__(self, root: Any, rank: int, *, owns_root: bool) -> None:
        self._root, self._rank, self._owns_root = root, rank, owns_root
        self._made: dict[Mesh[Any], Any] = {}
        # 2.11 compares the strides of size-1 axes, so those of the root are kept as torch has them.
        names = root._mesh_dim_names or [f"dim_{dim}" for dim in range(root.ndim)]
        axes = zip(names, layouts.from_torch(root._layout), strict=True)
        self._unit_axes = {name: axis for name, axis in axes if all(size == 1 for size, _ in axis)}

    @classmethod
    def create(cls, device_type: str, universe: Universe, owner: str, rank: int) -> "Bridge":
        """A bridge whose meshes equal only those of the same `owner` and universe."""
        one_rank = torch.full((1,), rank, dtype=torch.int, device="cpu")
        root: Any = DeviceMesh(device_type, one_rank, _init_backend=False)
        rank_map = make_rank_map(f"{owner}/{universe.id}", universe)
        rank_map.root = weakref.ref(root)
        root._rank_map, root._flatten_rank_map = rank_map, (rank_map.owner,)
        axes: list[Factors] = []
        mesh = root_mesh(universe)
        stride = mesh.size
        for size in mesh.axis_sizes:
            stride //= size
            axes.append(((size, stride),))
        _reshape(root, mesh, axes, rank)
        root._dim_group_names = [_UNBOUND] * len(axes)
        return cls(root, rank, owns_root=True)

    def made(self, mesh: Mesh[Any]) -> DeviceMesh | None:
        return self._made.get(mesh)

    def reuse(self, mesh: Mesh[Any], device_mesh: DeviceMesh) -> None:
        self._made.setdefault(mesh, device_mesh)

    def make(self, mesh: Mesh[Any], groups: Sequence[ProcessGroup]) -> DeviceMesh:
        """The DeviceMesh over one group for each axis, or over none for a rank outside the mesh."""
        root = self._root
        names = [group.group_name for group in groups]
        if mesh == mesh.root:
            made = root
        else:
            made = object.__new__(DeviceMesh)
            vars(made).update(vars(root), _root_mesh=root, _flatten_mapping={}, _pg_registry={})
            pairs = zip(mesh.axis_names, axis_factors(mesh), strict=True)
            _reshape(made, mesh, [axis or self._unit_axes.get(name, ((1, 0),)) for name, axis in pairs], self._rank)
            made._dim_group_names = names
        if self._owns_root:
            self._tell_root(mesh, groups)
        device_mesh: DeviceMesh = self._made.setdefault(mesh, made)
        return device_mesh

    def _tell_root(self, mesh: Mesh[Any], groups: Sequence[ProcessGroup]) -> None:
        """Compiled code finds groups in the root's registry, and torch's own slices take the root's names."""
        root, whole = fields_of(self._root), mesh.root
        if not groups:
            root._dim_group_names = []
        for axis, group in zip(mesh.axis_names, groups, strict=False):
            root._pg_registry[group.group_name] = group
            if axis in whole.axis_names and mesh[axis] == whole[axis]:
                root._dim_group_names[whole.axis_names.index(axis)] = group.group_name

    def close(self) -> None:
        """Drops the groups, which stay open as long as anything refers to them."""
        if self._owns_root:
            self._root._pg_registry.clear()
            # If one of these is pickled, it must not equal a live mesh in the job that loads it.
            self._root._rank_map.owner = owner = f"closed/{self._root._rank_map.owner}"
            for made in (self._root, *self._made.values()):
                made._flatten_rank_map, made._hash = (owner,), None
                made._dim_group_names = [_CLOSED] * len(made._dim_group_names)
        self._made.clear()


def _reshape(device_mesh: Any, mesh: Mesh[Any], axes: Sequence[Factors], rank: int) -> None:
    coordinate = mesh.coordinate(rank)
    device_mesh._layout = layouts.to_torch(axes)
    device_mesh._mesh_dim_names = plain_names(mesh)
    device_mesh._coordinate_on_dim = None if coordinate is None else tuple(coordinate.values())
    device_mesh._hash = None
    allow_any_order(device_mesh, axes)
