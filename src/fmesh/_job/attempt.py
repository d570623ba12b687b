"""Tells one attempt of an elastic job from the earlier ones, whose keys are still in torchrun's store.

No environment variable can: TORCHELASTIC_RESTART_COUNT differs between hosts, and stays the same when hosts join or
leave.
"""

import os
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore, Store

from fmesh._core.errors import BindError
from fmesh._job.connections import connect

_numbers: dict[tuple[int, int], int] = {}
_STARTED, _ABANDONED = "started", "abandoned"


def agree_on_attempt(store: Store, rank: int, world_size: int, timeout: timedelta) -> int:
    """Returns the same number on every rank. No earlier attempt has used it, wherever that attempt was killed."""
    shared: Any = PrefixStore("fmesh/attempts", store)
    if rank == 0:
        number = int(shared.add("count", 1))
        # All earlier attempts are closed, not only the last, since a rank 0 may have been killed in this loop.
        for earlier in range(number):
            shared.compare_set(f"{earlier}/outcome", "", _ABANDONED)
            shared.set(f"{earlier + 1}/open", "1")
        shared.wait([f"{number}/full"], timeout)
        shared.set(f"{number}/outcome", _STARTED)
        return number
    number = int(shared.add("count", 0))
    # Only an outcome that is written after this rank has joined can come from a living rank 0.
    while True:
        if not shared.check([f"{number}/outcome"]):
            if shared.add(f"{number}/joined", 1) == world_size - 1:
                shared.set(f"{number}/full", "1")
            shared.wait([f"{number}/outcome"], timeout)
            if shared.get(f"{number}/outcome").decode() == _STARTED:
                return number
        number += 1
        # Joining an attempt that is not open yet would count this rank in it, even if it is killed first.
        shared.wait([f"{number}/open"], timeout)


def namespace(store: Store, rank: int, world_size: int, timeout: timedelta) -> str:
    """Returns the prefix of fmesh's keys. Under torchrun, a process's first call waits for the other ranks."""
    if world_size == 1 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return "fmesh"
    if (rank, world_size) not in _numbers:
        try:
            _numbers[rank, world_size] = agree_on_attempt(connect(store).store, rank, world_size, timeout)
        except RuntimeError as error:
            raise BindError(
                f"every rank must make its Backend, but not all had within {timeout.total_seconds():g} s. "
                "Look for a rank that crashed or skipped it."
            ) from error
    return f"fmesh-attempt-{_numbers[rank, world_size]}"
