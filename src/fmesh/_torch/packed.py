"""Plans `redistribute` to and from a packed tensor.

torch reads a `_StridedShard` as an order of axes. A packed dim has no such order, and there torch 2.11 raises, while
2.12 to 2.16 fall back on a planner that overlooks strided shards and so scrambles the data.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.distributed.tensor import Replicate, Shard, _redistribute
from torch.distributed.tensor.placement_types import _StridedShard

from fmesh._core.errors import BindError
from fmesh._torch.frames import locals_of
from fmesh._torch.version import TORCH

if TYPE_CHECKING:
    from fmesh_torch_protocols import Spec

_planning: Any = _redistribute
FSDP_ADVICE = "Have fully_shard split a dim that no other axis splits, through its `shard_placement_fn`."


class _Split(NamedTuple):
    """One axis of a mesh splitting a dim of a tensor."""

    mesh_dim: int
    placement: Any


def split_order(placements: Sequence[Any], dims: list[int], sizes: Sequence[int]) -> list[int] | None:
    """Returns the mesh dims that split one tensor dim, major first, or None if the split factors give no order."""
    order: list[int] = []
    for dim in reversed(dims):
        before = [math.prod(sizes[other] for other in order[:count]) for count in range(len(order) + 1)]
        factor = placements[dim].split_factor if type(placements[dim]) is _StridedShard else 1
        if factor not in before:
            return None
        order.insert(before.index(factor), dim)
    return order


def is_in_mesh() -> bool:
    """Stands in for `DeviceMesh._is_current_rank_part_of_mesh` on a rank in the mesh, and installs our planner.

    torch's planner asks this as it is made, which is our only contact with it. A planner serves a single mesh.
    """
    if (caller := locals_of("DTensorRedistributePlanner.__init__", within=1)) is not None:
        caller["self"].generate_graph_based_transform_infos = lambda *specs: _plan(caller["self"], *specs)
    return True


def plan_packed_tensors(device_mesh: Any) -> None:
    """Makes `redistribute` use our plans for packed tensors on this DeviceMesh, which must hold this rank."""
    device_mesh._is_current_rank_part_of_mesh = is_in_mesh


def _plan(planner: Any, source: "Spec", target: "Spec", shape: Sequence[int]) -> Any:
    if not (_is_packed(source) or _is_packed(target)):
        return type(planner).generate_graph_based_transform_infos(planner, source, target, shape)
    return _steps(source, target, shape)


def dims_splitting(spec: "Spec") -> list[list[int]]:
    """Returns the mesh dims that split each tensor dim, in mesh order."""
    split: list[list[int]] = [[] for _ in spec.tensor_meta.shape]
    for mesh_dim, placement in enumerate(spec.placements):
        if isinstance(placement, Shard | _StridedShard):
            split[placement.dim].append(mesh_dim)
    return split


def _is_packed(spec: "Spec") -> bool:
    """Returns whether a dim is packed. The strided shards of a view do not count, since torch plans those correctly."""
    return spec.use_strided_shard_as_shard_order and any(
        split_order(spec.placements, dims, spec.mesh.shape) is None for dims in dims_splitting(spec)
    )


def _cuts(spec: "Spec", shape: Sequence[int]) -> list[list[_Split]]:
    """Returns, for each tensor dim, the cuts that lead from the whole to this rank's shard, in order."""
    placements, sizes, is_packed = spec.placements, spec.mesh.shape, _is_packed(spec)
    explicit = {entry.tensor_dim: list(entry.mesh_dims) for entry in spec.shard_order or ()}
    cuts = []
    for tensor_dim, dims in enumerate(dims_splitting(spec)):
        order = split_order(placements, dims, sizes) if spec.use_strided_shard_as_shard_order else None
        # Beside a packed dim torch cuts from left to right, which gives the nested chunks only where sizes divide.
        if order is not None and (not is_packed or shape[tensor_dim] % math.prod(sizes[dim] for dim in dims) == 0):
            cuts.append([_Split(dim, Shard(tensor_dim)) for dim in order])
            continue
        if is_packed and may_be_from_fsdp(placements, dims, sizes):
            raise BindError(
                f"a DTensor that is placed as {tuple(placements)} cannot be redistributed, because fully_shard and "
                f"distribute_tensor hold different parts of dim {tensor_dim} under these placements. {FSDP_ADVICE}"
            )
        cuts.append([_Split(dim, placements[dim]) for dim in explicit.get(tensor_dim, dims)])
    return cuts


def may_be_from_fsdp(placements: Sequence[Any], dims: list[int], sizes: Sequence[int]) -> bool:
    """Returns whether the first of these mesh dims is placed as FSDP2 places a cut that it makes after the others."""
    first, *later = [dim for dim in dims if sizes[dim] > 1] or [0]
    if not later:
        return False
    counted = [dim for dim in later if TORCH >= (2, 12) or type(placements[dim]) is Shard]
    if type(placements[first]) is _StridedShard:
        return bool(placements[first].split_factor == math.prod(sizes[dim] for dim in counted))
    return not counted


def _size_after(placement: Any, size: int, count: int, index: int) -> int:
    """Returns a dim's size after one cut. `_StridedShard` reads a tensor for this, which a compiled graph cannot."""
    factor: Any = placement.split_factor if type(placement) is _StridedShard else 1
    runs = [Shard.local_shard_size_and_offset(size, factor, run)[0] for run in range(factor)]
    return sum(Shard.local_shard_size_and_offset(run, count, index)[0] for run in runs)


def _steps(source: "Spec", target: "Spec", shape: Sequence[int]) -> list[Any]:
    """Plans the steps: reduce partials, undo the cuts that the target does not start with, then make its others."""
    mesh: Any = source.mesh
    held, wanted, steps = _cuts(source, shape), _cuts(target, shape), []

    def add(mesh_dim: int, before: Any, after: Any) -> None:
        """Adds a step, with the shape that this rank has under the cuts now in `held`."""
        sizes = list(shape)
        for tensor_dim, cuts in enumerate(held):
            for dim, placement in cuts:
                sizes[tensor_dim] = _size_after(
                    placement, sizes[tensor_dim], mesh.size(dim), mesh._sym_get_coordinate(dim)
                )
        steps.append(_planning._TransformInfo(mesh_dim, (before, after), sizes))

    pairs = enumerate(zip(source.placements, target.placements, strict=True))
    changes = [(mesh_dim, before, after) for mesh_dim, (before, after) in pairs if before != after]
    for mesh_dim, before, _ in changes:
        if before.is_partial():
            add(mesh_dim, before, Replicate())
    for cuts, goal in zip(held, wanted, strict=True):
        while cuts != goal[: len(cuts)]:
            add(*cuts.pop(), Replicate())
    for cuts, goal in zip(held, wanted, strict=True):
        for cut in goal[len(cuts) :]:
            add(cut.mesh_dim, Replicate(), cut.placement)
            cuts.append(cut)
    for mesh_dim, _, after in changes:
        if after.is_partial():
            add(mesh_dim, Replicate(), after)
    return steps
