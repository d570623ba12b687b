"""Takes DTensors apart and builds them, without communication.

Offsets never come from torch: for FSDP2 over TP, `distribute_tensor` and the distributed checkpoint disagree
with what FSDP2 holds (7 rows on 3 x 2), and `from_local` drops a custom shard order.
"""

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor, _are_we_tracing
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, _dtensor_spec, _redistribute, debug
from torch.distributed.tensor.placement_types import _StridedShard

from fmesh._core.errors import BindError, LayoutError
from fmesh._mesh.mesh import Mesh
from fmesh._sharding.boxes import Shape, row_major_stride
from fmesh._sharding.spec import NamedSharding, P, packing, written
from fmesh._torch.meshes import MeshReader, check_rank_order
from fmesh._torch.packed import FSDP_ADVICE, dims_splitting, may_be_from_fsdp, split_order

if TYPE_CHECKING:
    from fmesh_torch_protocols import Spec

_specs: Any = _dtensor_spec
_new_dtensor: Any = DTensor

# torch 2.11 forgets to allow this in `weights_only` loads of its own files.
SAFE_GLOBALS: list[Any] = [_StridedShard]


@attrs.frozen(eq=False)
class Placed:
    """How a DTensor is laid out. One reader returns the same object for DTensors that are laid out alike."""

    sharding: NamedSharding
    shape: Shape
    stride: Shape | None
    """The global stride, or None if it is row-major."""
    rank: int


def _divides(size: int, dims: Sequence[int], sizes: Sequence[int]) -> bool:
    return not size % math.prod(sizes[dim] for dim in dims)


def _partitions(spec: "Spec", mesh: Mesh[Any]) -> tuple[list[list[int]], dict[int, int]]:
    """Returns the mesh dims that split each tensor dim, major first, and the factor of each packed dim."""
    shape, sizes, placements = spec.tensor_meta.shape, mesh.axis_sizes, spec.placements
    refusal = f"only shards and replicas have a P, but this DTensor is placed as {tuple(placements)}"
    if any(type(placement) not in (Shard, _StridedShard, Replicate) for placement in placements):
        raise BindError(f"{refusal}. Redistribute it to Shard or Replicate first.")
    split = dims_splitting(spec)
    strided = [at for at, dims in enumerate(split) if any(type(placements[dim]) is _StridedShard for dim in dims)]
    packed = {at: int(placements[split[at][0]].split_factor) for at in strided if len(split[at]) == 1}
    # The strided shard of a view is chunked from left to right, and so is every dim beside a packed one. That matches
    # nested chunks only where the sizes divide evenly.
    is_nested = spec.use_strided_shard_as_shard_order and max(packed.values(), default=1) == 1
    explicit = {entry.tensor_dim: list(entry.mesh_dims) for entry in spec.shard_order or ()}
    for tensor_dim, dims in enumerate(split):
        if tensor_dim not in strided:
            split[tensor_dim] = explicit.get(tensor_dim, dims)
        elif tensor_dim not in packed:
            order = split_order(placements, dims, sizes)
            if order is None or not (is_nested or _divides(shape[tensor_dim], dims, sizes)):
                is_unclear = spec.use_strided_shard_as_shard_order and may_be_from_fsdp(placements, dims, sizes)
                raise BindError(
                    f"{refusal}, which gives a rank several pieces of dim {tensor_dim} and splits them further. "
                    + (FSDP_ADVICE if is_unclear else "Gather it with full_tensor() first.")
                )
            split[tensor_dim] = order
    return split, packed


class DTensorReader(MeshReader):
    def __init__(self) -> None:
        super().__init__()
        self._by_spec: dict[tuple[Any, ...], Placed] = {}
        self._by_value: dict[tuple[Any, ...], Placed] = {}

    def place(self, tensor: DTensor) -> Placed:
        spec = spec_of(tensor)
        key = (id(spec.mesh), spec.placements, spec.tensor_meta, spec.shard_order)
        placed = self._by_spec.get(key)
        if placed is None:
            placed = self._by_spec[key] = self._place(spec)
        return placed

    def _place(self, spec: "Spec") -> Placed:
        mesh, rank = self.read(spec.mesh)
        split, packed = _partitions(spec, mesh)
        check_rank_order(spec.mesh, mesh, list(itertools.chain.from_iterable(split)), rank)
        names = [tuple([mesh.axis_names[dim] for dim in dims]) for dims in split]
        sharding = NamedSharding(mesh, P(*[(packed[at], *n) if at in packed else n for at, n in enumerate(names)]))
        shape, stride = tuple(spec.tensor_meta.shape), tuple(spec.tensor_meta.stride)
        return self.intern(sharding, shape, None if stride == row_major_stride(shape) else stride, rank)

    def intern(self, sharding: NamedSharding, shape: Shape, stride: Shape | None, rank: int) -> Placed:
        return self._by_value.setdefault((sharding, shape, stride, rank), Placed(sharding, shape, stride, rank))


def spec_of(tensor: Any) -> "Spec":
    spec: Spec = tensor._spec
    return spec


def local_of(tensor: Any) -> torch.Tensor:
    """Returns the local tensor itself, outside autograd, after waiting for any pending collective."""
    return waited(tensor._local_tensor)


def with_local(tensor: DTensor, local: torch.Tensor) -> DTensor:
    """Returns a DTensor with the spec of `tensor` and with `local` as its data."""
    made: DTensor = _new_dtensor.__new__(DTensor, local, spec_of(tensor), requires_grad=False)
    return made


def with_placements(tensor: DTensor, local: torch.Tensor, placements: Sequence[Placement]) -> DTensor:
    """Returns a DTensor around `local` with other placements, which must shard it just as those of `tensor` do."""
    spec: Any = copy.copy(spec_of(tensor))
    spec.placements = tuple(placements)
    return _with_own_spec(local, spec)


def _new_spec(
    device_mesh: DeviceMesh, placements: object, shape: Shape, stride: Shape | None, dtype: torch.dtype
) -> Any:
    meta = _specs.TensorMeta(torch.Size(shape), stride or row_major_stride(shape), dtype)
    return _specs.DTensorSpec(device_mesh, placements, tensor_meta=meta)


_recent_spec = functools.lru_cache(maxsize=4096)(_new_spec)


def _with_own_spec(local: torch.Tensor, spec: Any) -> DTensor:
    """Specs are mutable, so each tensor gets its own. Copying the fields skips torch's slow `__setattr__`."""
    own = object.__new__(type(spec))
    vars(own).update(vars(spec))
    tensor: DTensor = _new_dtensor.__new__(DTensor, local, own, requires_grad=False)
    return tensor


def wrapped(local: torch.Tensor, device_mesh: DeviceMesh, placements: tuple[Placement, ...], shape: Shape) -> DTensor:
    """Returns a row-major DTensor around `local`, which must be outside autograd. Its sizes may be symbolic."""
    make = _new_spec if _are_we_tracing() else _recent_spec
    return _with_own_spec(local, make(device_mesh, placements, shape, None, local.dtype))


def waited(tensor: Any) -> torch.Tensor:
    done: torch.Tensor = tensor.wait() if type(tensor) is AsyncCollectiveTensor else tensor
    return done


def check_can_place(sharding: NamedSharding, shape: Shape) -> None:
    """Raises a LayoutError if DTensor would cut a tensor of this shape differently from what the sharding says."""
    if not packing(sharding.spec):
        return
    names, sizes = sharding.mesh.axis_names, sharding.mesh.axis_sizes
    for tensor_dim, axes in enumerate(sharding.spec.partitions):
        dims = [names.index(axis) for axis in axes]
        is_reordered = any(major > minor and sizes[major] > 1 for major, minor in itertools.combinations(dims, 2))
        if is_reordered and not _divides(shape[tensor_dim], dims, sizes):
            raise LayoutError(
                f"beside a packed dim, DTensor splits a dim over axes out of mesh order only if that is even, but "
                f"{sharding.spec} splits dim {tensor_dim} of {shape} unevenly. Reorder the mesh's axes."
            )


class DTensorMaker:
    """Builds the DTensors of one walk over a tree, and works out each distinct spec only once."""

    def __init__(self) -> None:
        self._specs: dict[tuple[Any, ...], Any] = {}

    def make(
        self,
        local: torch.Tensor,
        device_mesh: DeviceMesh,
        sharding: NamedSharding,
        shape: Shape,
        stride: Shape | None = None,
    ) -> DTensor:
        """Returns a DTensor around `local`, which must be outside autograd."""
        key = (id(device_mesh), written(sharding.spec), shape, stride, local.dtype)
        spec = self._specs.get(key)
        if spec is None:
            check_can_place(sharding, shape)
            spec = self._specs[key] = _new_spec(device_mesh, sharding.placements, shape, stride, local.dtype)
        return _with_own_spec(local, spec)


def clear_caches() -> None:
    """Lets go of the meshes that DTensor's caches hold in this thread."""
    _recent_spec.cache_clear()
    modules: Any = debug, _redistribute
    modules[0]._clear_sharding_prop_cache()
    modules[1]._gen_transform_infos.cache_clear()
    modules[1].clear_redistribute_planner_cache()
