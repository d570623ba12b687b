"""Process groups under names of our own, with their ranks in mesh order.

torch's public routes do not serve: `new_group` needs one call per parallel copy and sorts ranks on 2.11, and
with `use_local_synchronization` (like `split_group`) it derives names from a per-process counter, which hangs
once ranks have made different numbers of groups.
"""

import contextlib
import copy
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from fmesh._core.errors import BindError
from fmesh._torch.version import TORCH

if TYPE_CHECKING:
    from fmesh_torch_protocols import C10d

_module: Any = sys.modules["torch.distributed.distributed_c10d"]
# `_world` is looked up at each use, because torch's threaded test backend replaces it.
_c10d: "C10d" = _module
_LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"
_making_a_private_group = threading.Lock()
"""Threads share the environment. Making a lazy group waits for no rank, so they can take turns."""


def default_group() -> ProcessGroup:
    return _c10d._get_default_group()


def default_store() -> Store:
    return _c10d._get_default_store()


def parse_backend(backend: str) -> dict[str, str]:
    """Returns the backend for each device type that a string such as "nccl" or "cpu:gloo,cuda:nccl" names."""
    pairs = [part.strip().rpartition(":") for part in backend.lower().split(",")]
    if pairs[0][0]:
        return {device: name for device, _, name in pairs}
    return dict.fromkeys(dist.Backend.backend_capability.get(backend.lower(), ()), backend.lower())


def backends_of(group: ProcessGroup) -> dict[str, str]:
    return parse_backend(dist.get_backend_config(group))


def job_timeout() -> timedelta:
    """Returns the default group's timeout, which torch does not pass on to new groups."""
    group: Any = default_group()
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if isinstance(timeout := getattr(options, "_timeout", None), timedelta):
            return timeout
    return dist.default_pg_timeout


def check_route(*, wants_nccl: bool) -> None:
    """Refuses a job whose groups must be made by code that `make_group` would bypass."""
    group = default_group()
    if "mpi" in backends_of(group).values():
        reason = "runs on MPI, which makes its groups itself"
    elif getattr(_module, "_use_torchcomms_enabled", bool)():
        reason = "has TorchComms enabled"
    elif wants_nccl and TORCH < (2, 16) and eager_device() and backends_of(group).get("cuda") == "gloo":
        raise BindError(
            "this torch cannot make NCCL groups in a job that was started on gloo with a device_id: it tries to split "
            "them from the gloo group. Leave device_id out, or start the job on 'cpu:gloo,cuda:nccl'."
        )
    elif callable(getattr(group, "new_group", None)):
        reason = f"has a default group ({type(group).__name__}) with a `new_group` of its own"
    else:
        return
    raise BindError(
        f"fmesh cannot make process groups in this job, which {reason}. Make the groups or the DeviceMesh "
        "with torch, and pass them to `backend.adopt` before `bind`."
    )


def eager_device() -> torch.device | None:
    """Returns the `device_id` that the job was started with, if any. NCCL groups then split the default group."""
    device: torch.device | None = default_group().bound_device_id
    return device


def device_to_name(device: torch.device) -> torch.device | None:
    """Returns the `device_id` for a new NCCL group. Without one, torch 2.16 always takes the GPU of LOCAL_RANK."""
    return device if device.type == "cuda" and hasattr(_module, "_nccl2_device") else None


@contextlib.contextmanager
def gloo_connecting(*, lazily: bool) -> Iterator[None]:
    """Makes gloo groups connect on first use, if `lazily`. Connecting all pairs at once fails at ten thousand ranks."""
    with with_variable(_LAZY_GLOO, "1") if lazily and _LAZY_GLOO not in os.environ else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def with_variable(name: str, value: str) -> Iterator[None]:
    """Some settings of a group can be had only through the environment, which torch reads as it makes the group."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def private_gloo(store: Store, index: int, size: int, timeout: timedelta) -> object:
    """Makes a gloo group that torch's registry does not know, and that connects each pair on its first use."""
    new_group: Any = dist.ProcessGroupGloo
    with _making_a_private_group, with_variable(_LAZY_GLOO, "1"):
        return new_group(store, index, size, timeout)


def gloo_address_key(index: int) -> str:
    """Returns the one key that gloo stores for a rank of a private group."""
    return f"0/{index}"


def make_group(
    ranks: Sequence[int],
    index: int | None,
    *,
    name: str,
    store: Store,
    backend: str,
    timeout: timedelta,
    options: object,
    device: torch.device | None,
    description: str,
) -> ProcessGroup | None:
    """Makes a group with one c10d call. If `index` is None, this rank is no member and only takes part in the split."""
    # NCCL writes ranks, name and timeout into its options, so each group gets its own. Gloo's cannot be copied.
    if options is not None:
        with contextlib.suppress(TypeError):
            options = copy.copy(options)
    group, _ = _c10d._new_process_group_helper(
        len(ranks),
        index,
        list(ranks),
        dist.Backend(backend),
        store,
        name,
        backend_options=options,
        timeout=timeout,
        device_id=device,
        group_desc=description,
    )
    if index is None:
        return None
    _c10d._world.pg_group_ranks[group] = dict(zip(ranks, range(len(ranks)), strict=True))
    return group


def count_as_made(name: str) -> ProcessGroup:
    """Counts a group that other ranks have made without this one. `forget` takes the result off the count.

    Before 2.16, torch names a group with `use_local_synchronization` after the number of groups that a rank has. So
    ranks with different numbers would wait for each other under different names.
    """
    new_group: Any = ProcessGroup
    empty: ProcessGroup = new_group(0, 1)
    _c10d._world.pg_names[empty] = name
    return empty


def forget(counted: ProcessGroup) -> None:
    _c10d._world.pg_names.pop(counted, None)


def set_label(group: Any, label: str) -> None:
    """Sets the name under which the profiler and the flight recorder show the group."""
    group._set_group_desc(label)


def is_alive(group: ProcessGroup) -> bool:
    return group in _c10d._world.pg_map


def destroy_group(group: ProcessGroup) -> None:
    if not is_alive(group):
        return
    name = group.group_name
    try:
        dist.destroy_process_group(group)
    except KeyError:
        # The threaded backend looks up its own name in a table that torch has just removed it from.
        _c10d._unregister_process_group(name)


def find_group(name: str) -> ProcessGroup | None:
    try:
        return _c10d._resolve_process_group(name)
    except RuntimeError:
        return None


def has_cuda_context(index: int) -> bool:
    """Returns whether this process has selected or used that GPU, rather than only asked about it."""
    bindings: Any = torch._C
    return bool(bindings._cuda_hasPrimaryContext(index))
