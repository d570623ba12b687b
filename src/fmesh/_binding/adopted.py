"""A DeviceMesh that torch made and a Backend serves meshes from."""

from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fmesh._core.errors import BindError
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axes_of, holds, mesh_text
from fmesh._torch import adopted_root, meshes
from fmesh._torch.bridge import Bridge, root_of


def groups_by_axis(device_mesh: DeviceMesh, device_type: str, rank: int) -> dict[Mesh[Any], ProcessGroup]:
    """Checks and returns the group of each axis of this mesh, of its root and of the root's flattened meshes."""
    if meshes.is_ours(device_mesh):
        raise BindError("adopt takes a DeviceMesh that torch made, but this one is fmesh's. Pass it to bind.")
    if device_mesh.device_type != device_type:
        raise BindError(f"Backend({device_type!r}) cannot adopt a DeviceMesh on {device_mesh.device_type!r}.")
    reader, root = meshes.MeshReader(), root_of(device_mesh)
    found: dict[Mesh[Any], ProcessGroup] = {}
    for each in (root, device_mesh, *meshes.flattened_meshes(root)):
        mesh, _ = reader.read(each)
        if not holds(mesh, rank):
            break
        live = [group for group in meshes.live_groups(each) if group is not None]
        if len(live) != len(mesh.axis_names):
            raise BindError(
                f"adopt takes a DeviceMesh with live groups, but those of {mesh_text(mesh)} do not exist in this job. "
                "Pass a loaded DeviceMesh to bind instead."
            )
        for name, group in zip(mesh.axis_names, live, strict=True):
            axis = mesh[name]
            if dist.get_process_group_ranks(group) != list(axis.ranks(rank)):
                raise meshes.out_of_order(axis, axis.ranks(rank))
            found.setdefault(axis, group)
    return found


class AdoptedMesh:
    def __init__(self, root: DeviceMesh, rank: int) -> None:
        adopted_root.protect(root)
        self.root = root
        self.bridge = Bridge(root, rank)
        self.groups: dict[Mesh[Any], ProcessGroup] = {}

    def add(self, groups: dict[Mesh[Any], ProcessGroup]) -> None:
        self.groups = groups | self.groups
        # torch 2.11 spells the layout of a flattened mesh its own way, so one that we built would be unequal.
        for flattened in meshes.flattened_meshes(self.root):
            self.bridge.reuse(meshes.MeshReader().read(flattened)[0], flattened)

    def serves(self, mesh: Mesh[Any]) -> bool:
        return all(axis in self.groups for axis in axes_of(mesh))
