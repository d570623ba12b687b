"""Keeps DTensor from merging a gather into wrong data.

DTensor merges the gathers along several axes into one along a flattened axis, which it looks for among the values of
the root's `_flatten_mapping`. torch 2.11 to 2.16 then take nested chunks for flat ones: of 5 rows on 2 x 2, one is lost
and one is zeros.
"""

import enum
import math
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import _are_we_tracing
from torch.distributed.tensor import Shard

from fmesh._core.errors import BindError
from fmesh._torch.frames import locals_of
from fmesh._torch.version import TORCH

_FRAMES_TO_THE_MERGE = 8
_FRAMES_TO_THE_TENSOR = 12


class Merging(enum.Enum):
    ALLOWED = enum.auto()
    FORBIDDEN = enum.auto()
    REQUIRED = enum.auto()


def merging_now() -> Merging:
    """Decides whether torch may merge the collectives for which it is now reading a `_flatten_mapping`'s values."""
    merge = locals_of("try_create_flattened", within=_FRAMES_TO_THE_MERGE)
    if merge is None or merge["comm_type"] != "all_gather":
        return Merging.ALLOWED
    placement, device_mesh, mesh_dims = merge["first_placements"][0], merge["device_mesh"], merge["mesh_dims"]
    if not isinstance(placement, Shard):  # torch cannot run a merged gather of strided shards.
        return Merging.FORBIDDEN
    size = max(info.logical_shape[placement.dim] for info in merge["infos"])
    if size % math.prod(map(device_mesh.size, mesh_dims)) == 0:
        return Merging.ALLOWED
    call = locals_of("redistribute_local_tensor", within=_FRAMES_TO_THE_TENSOR) if TORCH == (2, 12) else None
    if call is None or not _is_first_step_on_dim(call["transform_infos"], max(mesh_dims), placement):
        return Merging.FORBIDDEN
    is_flat = _has_flat_chunks(device_mesh, sorted(mesh_dims), size, call["local_tensor"].size(placement.dim))
    return Merging.REQUIRED if is_flat else Merging.FORBIDDEN


def _has_flat_chunks(device_mesh: Any, mesh_dims: list[int], size: int, local_size: int) -> bool:
    """Returns whether the shards are flat chunks, which FSDP2 on torch 2.12 cuts but labels as nested ones.

    That happens over several `dp_mesh_dims`, and only the merged gather puts uneven ones together again. The two kinds
    differ in nothing but the sizes of some ranks' shards, so the ranks ask each other.
    """
    nested, flat_index = size, 0
    for dim in mesh_dims:
        count, index = device_mesh.size(dim), device_mesh.get_local_rank(dim)
        nested, flat_index = Shard.local_shard_size_and_offset(nested, count, index)[0], flat_index * count + index
    flat = Shard.local_shard_size_and_offset(size, math.prod(map(device_mesh.size, mesh_dims)), flat_index)[0]
    is_flat = bool(local_size == flat != nested)
    if _are_we_tracing():
        if is_flat:
            raise BindError(
                "on torch 2.12, compiled code cannot gather a parameter that FSDP2 has split unevenly over several "
                "`dp_mesh_dims`. Gather it outside that code, or use another torch."
            )
        return False
    any_is_flat = torch.tensor(int(is_flat), device=device_mesh.device_type)
    for dim in mesh_dims:
        dist.all_reduce(any_is_flat, dist.ReduceOp.MAX, device_mesh.get_group(dim))
    return bool(any_is_flat)


def _is_first_step_on_dim(steps: list[Any], mesh_dim: int, placement: Shard) -> bool:
    """Returns whether the local tensor still has its original size along that dim when `mesh_dim` is gathered."""
    first = next(step for step in steps if placement in step.src_dst_placements)
    return bool(first.mesh_dim == mesh_dim and first.src_dst_placements[0] == placement)
