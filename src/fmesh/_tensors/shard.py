"""One rank's part of a sharded tensor, as a plain value."""

from collections.abc import Sequence
from typing import Any, SupportsIndex, final

import attrs
import torch
from torch.distributed.tensor import DTensor

from fmesh._core.errors import LayoutError
from fmesh._core.inputs import Ints, as_int
from fmesh._core.text import brief
from fmesh._core.value import Value
from fmesh._sharding.boxes import Shape, as_shape, region_shape
from fmesh._sharding.holders import held_region
from fmesh._sharding.spec import NamedSharding


def check_local_shape(found: Sequence[int], sharding: NamedSharding, shape: Shape, rank: int) -> None:
    region = held_region(sharding, shape, rank)
    if 0 not in found if region is None else tuple(found) != region_shape(region):
        held = "nothing" if region is None else f"a block of shape {region_shape(region)}"
        raise LayoutError(
            f"rank {rank} holds {held} of a tensor "
            f"of shape {shape} under {sharding}, but its data has shape {tuple(found)}. Uneven splits must follow "
            "NamedSharding.indices; fmesh.device_put makes them so."
        )


@final
@attrs.frozen(init=False, repr=False, eq=False, getstate_setstate=False, match_args=False)
class LocalShard(Value):
    """What `unbind` makes of a DTensor. It holds no group, so `torch.save` can store it. Local.

    Attributes:
        data: the local block. It is a Parameter, or requires grad, if the DTensor was or did.
        sharding: how the whole tensor is split.
        shape: the shape of the whole tensor.
        rank: the global rank that held the block. Only that rank can bind it.
    """

    data: torch.Tensor
    sharding: NamedSharding
    shape: tuple[int, ...]
    rank: int
    _stride: Shape | None

    def __init__(self, data: torch.Tensor, sharding: NamedSharding, shape: Ints, rank: SupportsIndex) -> None:
        self._load(data, sharding, shape, rank, None)

    def _fields(self) -> tuple[Any, ...]:
        return self.data, self.sharding, self.shape, self.rank, self._stride

    def _load(self, *fields: Any) -> None:
        if len(fields) != 5:
            raise TypeError(f"expected data, a sharding, a shape, a rank and a stride, but got {brief(fields)}.")
        data, sharding = fields[:2]
        if not isinstance(data, torch.Tensor) or isinstance(data, DTensor):
            raise TypeError(f"a shard's data must be a local tensor, but got a {type(data).__name__}.")
        if not isinstance(sharding, NamedSharding):
            raise TypeError(f"a shard's sharding must be a NamedSharding, but got {brief(sharding)}.")
        shape, rank = as_shape(fields[2]), as_int(fields[3], "rank")
        stride = None if fields[4] is None else as_shape(fields[4])
        if rank < 0:
            raise LayoutError(f"ranks must not be negative, but got {rank}.")
        if stride is not None and len(stride) != len(shape):
            raise LayoutError(f"a tensor of shape {shape} cannot have the stride {stride}.")
        check_local_shape(data.shape, sharding, shape, rank)
        self._set(data=data, sharding=sharding, shape=shape, rank=rank, _stride=stride)

    def __repr__(self) -> str:
        block = f"{tuple(self.data.shape)} of {self.shape}"
        return f"LocalShard({block}, {self.data.dtype}, {self.sharding}, rank={self.rank})"


def trusted_shard(
    data: torch.Tensor, sharding: NamedSharding, shape: Shape, rank: int, stride: Shape | None = None
) -> LocalShard:
    """Builds a LocalShard from parts that are known to fit, without the constructor's checks."""
    shard = object.__new__(LocalShard)
    shard._set(data=data, sharding=sharding, shape=shape, rank=rank, _stride=stride)
    return shard


def global_stride(shard: LocalShard) -> Shape | None:
    """Returns the stride of the whole tensor, or None if it is row-major."""
    return shard._stride
