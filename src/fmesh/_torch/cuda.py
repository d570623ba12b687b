"""The calls into CUDA that checkpoints and binding need."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from typing import Any

import torch

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


def pin(memory: torch.Tensor) -> Callable[[], None]:
    """Pins whole pages of host memory, and returns a function that unpins them.

    torch's own pinned tensors are rounded up to a power of two and never given back, which would not do for a copy of a
    whole model. If the driver refuses, the memory stays pageable, and copies are slower but right.
    """
    runtime: Any = torch.cuda.cudart()
    address = memory.data_ptr()
    if int(runtime.cudaHostRegister(address, memory.nbytes, _PORTABLE)) == 0:
        return functools.partial(runtime.cudaHostUnregister, address)
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")  # The next kernel launch reports the failure, and that clears it.
    return lambda: None


def pinned_bytes(size: int) -> torch.Tensor:
    """Returns a buffer from torch's cache of pinned memory."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def wait_for_copies(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()


def gpu_identity(device: torch.device) -> str:
    """Returns a name that is equal for processes on one GPU, as NCCL sees it, whatever CUDA_VISIBLE_DEVICES says."""
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return f"GPU {torch.cuda.get_device_properties(device).uuid} of {host}"


def may_share_gpus() -> bool:
    return os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"


def start_copy_to_host(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Returns a function that waits for the copy and gives it. That waits for no work which is queued later."""
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def read() -> torch.Tensor:
        if copied is not None:
            copied.synchronize()
        return copy

    return read
