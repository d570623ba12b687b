"""Builds torch DeviceMeshes over groups that already exist."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fmesh._mesh.factors import Factors
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axis_factors, plain_names
from fmesh._torch import layouts
from fmesh._torch.rank_map import allow_any_order

if TYPE_CHECKING:
    from fmesh_torch_protocols import MeshFields

_UNIT_AXIS = ((1, 1),)
"""An axis of size 1, with the stride that `_flatten` gives it on torch 2.11."""


def fields_of(device_mesh: Any) -> "MeshFields":
    fields: MeshFields = device_mesh
    return fields


def root_of(device_mesh: Any) -> Any:
    root = fields_of(device_mesh)._root_mesh
    return device_mesh if root is None else root


class Bridge:
    """The DeviceMeshes of one universe. They share one root and one rank map, which FSDP2 needs.

    `DeviceMesh.__init__` visits every rank of the world several times. Each mesh here instead starts as a
    copy of the root's fields. The root itself is left as it is.
    """

    def __init__(self, root: Any, rank: int) -> None:
        self._root, self._rank = root, rank
        self._made: dict[Mesh[Any], Any] = {}
        # 2.11 compares the strides of size-1 axes, so those of the root are kept as torch has them.
        names = root._mesh_dim_names or [f"dim_{dim}" for dim in range(root.ndim)]
        self._root_axes = dict(zip(names, layouts.from_torch(root._layout), strict=True))
        self._unit_axes = {name: axis for name, axis in self._root_axes.items() if all(size == 1 for size, _ in axis)}

    def made(self, mesh: Mesh[Any]) -> DeviceMesh | None:
        return self._made.get(mesh)

    def reuse(self, mesh: Mesh[Any], device_mesh: DeviceMesh) -> None:
        self._made.setdefault(mesh, device_mesh)

    def make(self, mesh: Mesh[Any], groups: Sequence[ProcessGroup]) -> DeviceMesh:
        """Returns the DeviceMesh over these groups: one for each axis, or none for a rank outside the mesh."""
        made = self._root if mesh == mesh.root else self._derive(mesh, groups)
        device_mesh: DeviceMesh = self._made.setdefault(mesh, made)
        return device_mesh

    def _derive(self, mesh: Mesh[Any], groups: Sequence[ProcessGroup]) -> Any:
        made = self._copy_of(self._root, _dim_group_names=[group.group_name for group in groups])
        pairs = zip(mesh.axis_names, axis_factors(mesh), strict=True)
        reshape(made, mesh, [axis or self._unit_axes.get(name, _UNIT_AXIS) for name, axis in pairs], self._rank)
        return made

    def _copy_of(self, device_mesh: Any, **changes: object) -> Any:
        made = object.__new__(DeviceMesh)
        vars(made).update(vars(device_mesh), _root_mesh=self._root, _flatten_mapping={}, _pg_registry={}, **changes)
        vars(made).pop("_get_slice_mesh_layout", None)
        return made


def reshape(device_mesh: Any, mesh: Mesh[Any], axes: Sequence[Factors], rank: int) -> None:
    coordinate = mesh.coordinate(rank)
    device_mesh._layout = layouts.to_torch(axes)
    device_mesh._mesh_dim_names = plain_names(mesh)
    device_mesh._coordinate_on_dim = None if coordinate is None else tuple(coordinate.values())
    device_mesh._hash = None
    allow_any_order(device_mesh, axes)
