"""The bytes of tensors and arrays, without a copy wherever they already lie in order in host memory."""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._torch import cuda, sharded_tensor

Data: TypeAlias = torch.Tensor | np.ndarray[Any, Any] | bytes

IS_CHECKPOINTABLE = (
    "is a CheckpointableTensor: its global_shape and global_offsets make it a part of a larger one, but fmesh would "
    "take it for the whole. Make it a DTensor or an fmesh.LocalShard"
)
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class _AnyLength(ctypes.Array[ctypes.c_ubyte]):
    _type_ = ctypes.c_ubyte
    _length_ = 1 << 48
    owner: object


def is_dense(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's memory is exactly its elements, row-major, on the host."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def has_no_memory(tensor: torch.Tensor) -> bool:
    try:
        return not tensor.data_ptr() and not tensor.is_meta and bool(tensor.numel())
    except RuntimeError:
        return True


def is_checkpointable(tensor: torch.Tensor) -> bool:
    """Returns whether a plain tensor has the attributes that, from torch 2.14 on, make it a part of a larger one."""
    return hasattr(tensor, "global_shape") and hasattr(tensor, "global_offsets")


def check_plain(tensor: torch.Tensor) -> None:
    """Raises a ValueError unless the tensor is just its elements."""
    if is_checkpointable(tensor):
        raise ValueError(f"this tensor {IS_CHECKPOINTABLE}")
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        if reason := getattr(type(tensor), "why_not_stored", None):
            raise ValueError(reason)
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("a lazy module's parameter has no shape yet. Run one forward pass first")
        if sharded_tensor.is_sharded_tensor(tensor):
            raise ValueError(sharded_tensor.ADVICE)
        raise ValueError(
            f"fmesh cannot take the tensor subclass {type(tensor).__name__}. It takes those that have "
            "__tensor_flatten__ and plain tensors inside. Pass its parts"
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype not in DTYPE_NAMES:
        raise ValueError(f"fmesh takes dense tensors, not sparse, nested or quantized ones ({tensor.dtype})")
    # FSDP frees unsharded parameters by resizing their storage.
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise ValueError("this tensor's memory has been freed. Under FSDP, use the model's state_dict()")
    if has_no_memory(tensor):
        raise ValueError("this tensor has no memory, as after `parameter.data = deferred`. Use fmesh.restore_into")


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Returns a writable view of a dense tensor's bytes. `numpy()` would forbid resizing its storage for good."""
    array = _AnyLength.from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")[: tensor.nbytes]


def host_buffer(size: int) -> memoryview:
    """Returns a buffer whose pages are not touched until they are used."""
    return memory_of(torch.empty(size, dtype=torch.uint8, device="cpu"))


def pinned_buffer(size: int) -> memoryview:
    return memory_of(cuda.pinned_bytes(size))


def copy_elements(source: memoryview, dtype: torch.dtype, strides: Sequence[int], target: torch.Tensor) -> None:
    """Fills `target`, on any device, from elements that lie in `source` with these strides. It casts as `to` does."""
    if dtype == target.dtype and not (target.is_conj() or target.is_neg()):
        # Some dtypes have no copy kernel, so the bits move as integers.
        dtype = _SAME_WIDTH[dtype.itemsize]
        target = target if target.dtype == dtype else target.view(dtype)
    elements = torch.frombuffer(source, dtype=dtype).as_strided(target.shape, strides)
    if target.is_cuda and not (elements.is_contiguous() and dtype == target.dtype):
        # torch would gather or convert them in pageable memory.
        elements = cuda.pinned_bytes(target.nbytes).view(target.dtype).view(target.shape).copy_(elements)
    target.copy_(elements)


def host_copy(data: Data) -> Data:
    if isinstance(data, torch.Tensor):
        return torch.empty(data.shape, dtype=data.dtype, device="cpu").copy_(data.detach())
    return data if isinstance(data, bytes) else np.array(data, order="C")


def bytes_of(data: Data) -> memoryview:
    if isinstance(data, torch.Tensor):
        return memory_of(data) if is_dense(data) else bytes_of(host_copy(data))
    return memoryview(data) if isinstance(data, bytes) else np.ascontiguousarray(data).reshape(-1).view(np.uint8).data


def as_tensor(data: Data) -> torch.Tensor:
    """Returns a tensor as it is, and any other array as a copy of its bytes."""
    return data if isinstance(data, torch.Tensor) else torch.from_numpy(np.array(bytes_of(data), dtype=np.uint8))
