"""The bytes of tensors and arrays, without a copy wherever they already lie in order in host memory."""

import ctypes
from typing import Any, TypeAlias

import numpy as np
import torch

Data: TypeAlias = torch.Tensor | np.ndarray[Any, Any] | bytes


class _AnyLength(ctypes.Array[ctypes.c_ubyte]):
    _type_ = ctypes.c_ubyte
    _length_ = 1 << 48
    owner: object


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is its elements, row-major, on the host."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def has_storage(tensor: torch.Tensor) -> bool:
    """False for a tensor whose memory was freed by resizing, as FSDP does to unsharded parameters."""
    return tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0


def memory_of(tensor: torch.Tensor) -> memoryview:
    """A writable view of a dense tensor. `numpy()` would forbid resizing its storage for good."""
    array = _AnyLength.from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")[: tensor.nbytes]


def host_copy(data: Data) -> Data:
    if isinstance(data, torch.Tensor):
        return torch.empty(data.shape, dtype=data.dtype, device="cpu").copy_(data.detach())
    return data if isinstance(data, bytes) else np.array(data, order="C")


def bytes_of(data: Data) -> memoryview:
    if isinstance(data, torch.Tensor):
        return memory_of(data) if is_dense(data) else bytes_of(host_copy(data))
    return memoryview(data) if isinstance(data, bytes) else np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
