"""Chooses the device of a Backend."""

import os

import torch
import torch.distributed as dist

from fmesh._core.errors import BindError
from fmesh._core.text import brief
from fmesh._torch import groups

_DEVICE_OF_BACKEND = {"nccl": "cuda", "gloo": "cpu", "mpi": "cpu", "ucc": "cpu"}


def check_device_type(device_type: object) -> str:
    if not isinstance(device_type, str | torch.device):
        raise TypeError(f"the device type must be 'cpu' or 'cuda', but got {brief(device_type)}.")
    name = str(device_type)
    kind, colon, index = name.partition(":")
    if name in _DEVICE_OF_BACKEND:
        raise BindError(
            f"{name!r} is a communication backend, not a device type. Use Backend({_DEVICE_OF_BACKEND[name]!r}), "
            "and GroupOptions(backend=...) where an axis needs another."
        )
    if kind == "cuda" and colon:
        raise BindError(
            f"a Backend takes a device type without an index, but got {name!r}. Use Backend('cuda'), which picks "
            f"the GPU from LOCAL_RANK, or call torch.cuda.set_device({index}) first."
        )
    if name not in ("cpu", "cuda"):
        raise BindError(f"the device type must be 'cpu' or 'cuda', but got {name!r}.")
    if name == "cuda" and not torch.cuda.is_available():
        why = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise BindError(f"Backend('cuda') needs CUDA, but torch {torch.__version__} {why}. Use Backend('cpu').")
    return name


def cuda_index(chosen: int | None, local_rank: str | None, count: int, world_size: int) -> int:
    """Returns the GPU that the user chose, or else the local rank. If only one GPU is visible, that one is used."""
    if chosen is not None:
        return chosen
    if count == 1 or (local_rank is None and world_size == 1):
        return 0
    if local_rank is None or not local_rank.isdecimal() or int(local_rank) >= count:
        raise BindError(
            f"each rank needs a GPU of its own, but {count} are visible and LOCAL_RANK is {local_rank or 'not set'}. "
            "Launch with torchrun or srun and at most one process per GPU, or call torch.cuda.set_device first."
        )
    return int(local_rank)


def select_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    running = dist.is_initialized()
    world_size = dist.get_world_size() if running else int(os.environ.get("WORLD_SIZE") or 1)
    local_rank = os.environ.get("LOCAL_RANK") or (os.environ.get("SLURM_LOCALID") if world_size > 1 else None)
    chosen = None
    if running and (bound := groups.eager_device()) is not None:
        chosen = bound.index
        if torch.cuda.is_initialized() and torch.cuda.current_device() not in (0, chosen):
            raise BindError(
                f"the job's NCCL group is on {bound}, but the current GPU is cuda:{torch.cuda.current_device()}. "
                "Pass the GPU that you want as init_process_group(device_id=...)."
            )
    elif torch.cuda.is_initialized():
        # Any CUDA query initialises device 0, so that one counts as a choice only if it was selected or used.
        chosen = torch.cuda.current_device()
        if chosen == 0 and not groups.has_cuda_context(0):
            chosen = None
    index = cuda_index(chosen, local_rank, torch.cuda.device_count(), world_size)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
