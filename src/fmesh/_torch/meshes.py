"""Reads torch DeviceMeshes, live or unpickled, as fmesh meshes.

Only stored fields are read. An unpickled mesh carries another job's group names and perhaps another torch's
layout class, so calling its methods may raise or hang.
"""

import math
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fmesh._core.errors import BindError
from fmesh._core.text import rank_list
from fmesh._mesh import factors as algebra
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import flat_factors, holds, layout_of, plain_names
from fmesh._mesh.universe import Universe
from fmesh._torch import groups, layouts
from fmesh._torch.bridge import fields_of, root_of
from fmesh._torch.rank_map import RankMap


def is_ours(device_mesh: DeviceMesh) -> bool:
    return isinstance(fields_of(device_mesh)._rank_map, RankMap)


def _names(device_mesh: DeviceMesh, count: int) -> tuple[str, ...]:
    return fields_of(device_mesh)._mesh_dim_names or tuple(f"dim_{dim}" for dim in range(count))


def _universe_of(root: DeviceMesh) -> Universe:
    rank_map = fields_of(root)._rank_map
    if isinstance(rank_map, RankMap):
        return rank_map.universe
    layout = layout_of(layouts.from_torch(fields_of(root)._layout))
    sizes = tuple(map(math.prod, layout.sizes))
    if flat_factors(layout) != algebra.merge([(math.prod(sizes), 1)]):
        raise BindError(f"a root DeviceMesh must list its ranks row-major, but this one has {layout}.")
    return Universe(sizes, _names(root, len(sizes)), ranks=rank_map.tolist())


class MeshReader:
    """Reads the DeviceMeshes of one walk over a tree, and reads each only once."""

    def __init__(self) -> None:
        # The keys are ids, and the objects are kept alive, since a DeviceMesh hashes in O(world) if it can at all.
        self._universes: dict[int, tuple[DeviceMesh, Universe]] = {}
        self._meshes: dict[int, tuple[DeviceMesh, tuple[Mesh[Any], int]]] = {}
        self._equal: dict[Mesh[Any], Mesh[Any]] = {}

    def read(self, device_mesh: DeviceMesh) -> tuple[Mesh[Any], int]:
        """Returns the Mesh of a DeviceMesh, and the rank that made it."""
        if id(device_mesh) not in self._meshes:
            self._meshes[id(device_mesh)] = device_mesh, self._read(device_mesh)
        return self._meshes[id(device_mesh)][1]

    def _read(self, device_mesh: DeviceMesh) -> tuple[Mesh[Any], int]:
        root, fields = root_of(device_mesh), fields_of(device_mesh)
        if id(root) not in self._universes:
            self._universes[id(root)] = root, _universe_of(root)
        axes = layouts.from_torch(fields._layout)
        mesh: Mesh[Any] = Mesh(layout_of(axes), _names(device_mesh, len(axes)), self._universes[id(root)][1])
        stored, expected = fields._coordinate_on_dim, mesh.coordinate(fields._rank)
        if (None if stored is None else list(stored)) != (None if expected is None else list(expected.values())):
            raise BindError(
                f"a DeviceMesh must agree with itself, but this one puts rank {fields._rank} at {stored}, "
                f"where {mesh} has it at {expected}."
            )
        return self._equal.setdefault(mesh, mesh), fields._rank


def live_groups(device_mesh: DeviceMesh) -> list[ProcessGroup | None]:
    """Returns the group that each of the mesh's group names means in this job, or None where there is none."""
    return [groups.find_group(name) for name in getattr(device_mesh, "_dim_group_names", ())]


def flattened_meshes(root: DeviceMesh) -> list[DeviceMesh]:
    return list(fields_of(root)._flatten_mapping.values())


def out_of_order(axis: Mesh[Any], ranks: tuple[int, ...]) -> BindError:
    return BindError(
        f"a mesh's groups must list their ranks in the mesh's order, but axis {plain_names(axis)[0]!r} of this "
        f"DeviceMesh runs {rank_list(ranks)} and its group does not. torch sorts a group's ranks, so which rank "
        "holds which shard is not defined. Make the mesh with fmesh.make_mesh(..., ranks=...) and bind it."
    )


def check_rank_order(device_mesh: DeviceMesh, mesh: Mesh[Any], dims: list[int], rank: int) -> None:
    """Refuses data split along a permuted axis of torch's own mesh, unless its group is permuted alike."""
    if is_ours(device_mesh) or getattr(device_mesh, "_preserve_rank_order", False) or not holds(mesh, rank):
        return
    for dim in dims:
        axis = mesh[mesh.axis_names[dim]]
        ranks = axis.ranks(rank)
        if list(ranks) != sorted(ranks):
            found = live_groups(device_mesh)
            if not found or found[dim] is None or dist.get_process_group_ranks(found[dim]) != list(ranks):
                raise out_of_order(axis, ranks)
