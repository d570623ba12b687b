"""Operations on many tensors in few calls, and on a GPU in few kernels. The tensors of a list have one dtype."""

from collections.abc import Sequence
from typing import Any

import torch

_torch: Any = torch
_USUAL = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if len(targets) > 1 and targets[0].dtype in _USUAL and sources[0].dtype in _USUAL:
        _torch._foreach_copy_(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def norms(tensors: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """Returns the norm of each tensor, in at least float32."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack(_torch._foreach_norm(tensors, order, dtype=dtype))


def scale_all(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    device, dtype = tensors[0].device, tensors[0].dtype
    if dtype != torch.float16:
        _torch._foreach_mul_(tensors, factor.to(device, dtype))
        return
    for tensor in tensors:  # A small factor would underflow in float16.
        tensor.copy_(tensor.float() * factor.to(device, torch.float32))
