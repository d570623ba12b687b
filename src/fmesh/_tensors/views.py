"""Ties between tensors, their autograd flags, and reading DTensors with a check."""

from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

from fmesh._tensors.shard import check_local_shape
from fmesh._torch.dtensor import DTensorReader, Placed, local_of

T = TypeVar("T", bound=torch.Tensor)


def view_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Returns a key that is equal for tied tensors: the same view of the same storage, even an empty or a meta one.

    The key holds the storage, and so keeps its identity from being reused.
    """
    return (
        tensor.untyped_storage(),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.is_conj(),
        tensor.is_neg(),
    )


def laid_over(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """Returns a new plain tensor that views `storage` as `like` views its own."""
    made = torch.empty(0, dtype=like.dtype, device=storage.device)
    made.set_(storage, like.storage_offset(), like.shape, like.stride())
    return made.conj() if like.is_conj() else made


def with_flags(tensor: T, *, parameter: bool, requires_grad: bool) -> T:
    """Returns a leaf with these flags over the storage of `tensor`, which must be outside autograd."""
    flagged: Any = tensor
    if parameter:
        flagged = torch.nn.Parameter(tensor, requires_grad)
    elif requires_grad:
        flagged = tensor.detach().requires_grad_()
    result: T = flagged
    return result


def flagged_like(tensor: T, other: torch.Tensor) -> T:
    return with_flags(tensor, parameter=isinstance(other, torch.nn.Parameter), requires_grad=other.requires_grad)


class ShardReader(DTensorReader):
    """A reader that also checks that a DTensor holds what its placements say, since `from_local` accepts any size."""

    def __init__(self) -> None:
        super().__init__()
        self._checked: set[tuple[Placed, torch.Size]] = set()

    def split(self, tensor: DTensor) -> tuple[torch.Tensor, Placed]:
        local, placed = local_of(tensor), self.place(tensor)
        if (placed, local.shape) not in self._checked:
            check_local_shape(local.shape, placed.sharding, placed.shape, placed.rank)
            self._checked.add((placed, local.shape))
        return local, placed
