"""An NCCL group between two jobs, which torch's registry does not know.

`_new_process_group_helper` would split it from the default group. So it is made from the backend's own class, and
connected eagerly, so that no later batch needs all ranks.
"""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import Store

from fmesh._torch.groups import with_variable

ID_KEYS = ("0",)
"""What the group leaves in its store: the unique id of its one communicator."""
_NO_WATCHDOG = "TORCH_NCCL_BLOCKING_WAIT"
"""When a peer dies, torch's watchdog ends the whole process, or asks for a dump that does. With this there is none."""
_BEYOND_OUR_DEADLINE = timedelta(days=1)
_POLL = 0.0002


class PrivateNccl:
    def __init__(self, store: Store, index: int, size: int, device: torch.device, timeout: timedelta) -> None:
        """Blocks until all ranks have come."""
        module: Any = dist
        options = module.ProcessGroupNCCL.Options()
        options._timeout = timeout + _BEYOND_OUR_DEADLINE
        with with_variable(_NO_WATCHDOG, "1"):
            backend = module.ProcessGroupNCCL(store, index, size, options)
        if set_sequence_number := getattr(backend, "_set_sequence_number_for_group", None):
            set_sequence_number()
        backend.eager_connect_single_device(device)
        kind = module.ProcessGroup.BackendType.NCCL
        self._group, self._device, self._timeout = module.ProcessGroup(store, index, size), device, timeout
        self._group._set_default_backend(kind)
        self._group._register_backend(device, kind, backend)

    def post(
        self, receives: Sequence[tuple[torch.Tensor, int]], sends: Sequence[tuple[torch.Tensor, int]]
    ) -> Callable[[], None]:
        """Starts one batch. Its wait is on the host, since a stream that waited for a dead peer would never go on."""
        group = self._group
        group._start_coalescing(self._device)
        for data, peer in receives:
            group.recv([data], peer, 0)
        for data, peer in sends:
            group.send([data], peer, 0)
        work, deadline = group._end_coalescing(self._device), time.monotonic() + self._timeout.total_seconds()

        def wait() -> None:
            while not work.is_completed():
                if time.monotonic() > deadline:
                    raise RuntimeError("Timed out waiting for NCCL.")
                time.sleep(_POLL)
            work.wait()  # Work that has failed counts as completed too, and this raises its error.

        return wait

    def close(self) -> None:
        """A shutdown would wait for peers that may be dead."""
        self._group.abort()
