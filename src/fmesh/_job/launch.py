"""Joins the running torch.distributed job, or starts one and ends it with its last user."""

import collections
import functools
import itertools
import os
import secrets
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup, Store

from fmesh._core.errors import BindError
from fmesh._core.threads import Unanswered, call_within
from fmesh._job import loopback
from fmesh._job.attempt import namespace
from fmesh._job.channel import Channel
from fmesh._job.connections import SLACK, Connections
from fmesh._job.exchange import StorePeers
from fmesh._job.messages import digest
from fmesh._job.peers import OneProcess, Peers
from fmesh._mesh.rank_order import RankOrder
from fmesh._torch import groups

T = TypeVar("T")

_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OTHER_SIZES = (
    "SLURM_STEP_NUM_TASKS",  # srun sets this. SLURM_NTASKS is also set for a batch script, which is one process.
    "OMPI_COMM_WORLD_SIZE",  # Open MPI
    "PMI_SIZE",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_SIZE",  # MVAPICH
    "PALS_LOCAL_SIZE",  # Cray's PALS
    "JSM_NAMESPACE_SIZE",  # LSF's jsrun
    "FLUX_JOB_SIZE",
)
_OTHER_RANKS = ("PMI_RANK", "PMIX_RANK", "PALS_RANKID")
"""Some launchers set only a rank. Process 0 then notices nothing, but the errors of the others end the job."""

_lock = threading.RLock()
_fake_serials = itertools.count(1)
# The store outlives each job that we start over it. Reconnecting could reach the server that rank 0 is closing.
_stores: dict[tuple[str | None, ...], tuple[Store, int, int]] = {}
_users: collections.Counter[ProcessGroup] = collections.Counter()
_started_over: dict[ProcessGroup, Store] = {}
_started_for_cuda: set[ProcessGroup] = set()


def _unlock_in_child() -> None:
    """Replaces the lock in a forked child, since another thread may have held it at the fork."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


def _other_launcher() -> str | None:
    """Describes the evidence, if any, that a launcher other than torch's has started several processes."""
    for name in (*_OTHER_SIZES, *_OTHER_RANKS):
        if (value := os.environ.get(name, "")).isdecimal():
            if name in _OTHER_SIZES and int(value) > 1:
                return f"{name} says that this is one of {value} processes"
            if name in _OTHER_RANKS and int(value) > 0:
                return f"{name} says that this is process {value} of several"
    return None


def _connect(timeout: timedelta) -> tuple[Store, int, int]:
    values = tuple(os.environ.get(name) or None for name in _LAUNCH_VARIABLES)
    if values in _stores:
        return _stores[values]
    missing = [name for name, value in zip(_LAUNCH_VARIABLES, values, strict=True) if value is None]
    if not missing:
        try:
            server = loopback.host_store(timeout)
            _stores[values] = next(dist.rendezvous("env://", timeout=timeout))
            del server  # The job's store now keeps the server running.
        except (RuntimeError, ValueError) as error:
            found = ", ".join(f"{name}={value}" for name, value in zip(_LAUNCH_VARIABLES, values, strict=True))
            raise BindError(f"could not join the job that the environment describes ({found}): {error}") from error
    elif values[1] is None and (sign := _other_launcher()) is not None:
        raise BindError(
            f"{sign}, but torch's variables are not set. "
            f"Set {', '.join(_LAUNCH_VARIABLES)}, or WORLD_SIZE=1 if each process is a job of its own."
        )
    elif values[0] in (None, "0") and values[1] in (None, "1"):
        _stores[values] = dist.HashStore(), 0, 1
    else:
        raise BindError(
            f"the environment describes a job of several ranks, but lacks {', '.join(missing)}. "
            "Launch with torchrun, or call torch.distributed.init_process_group first."
        )
    return _stores[values]


def _within(timeout: timedelta, what: str, device: torch.device, call: Callable[[], T]) -> T:
    """Runs `call` on a helper thread, since torch ignores Ctrl-C and a frozen host while it waits on the store."""

    def on_device() -> T:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Each thread has its own current GPU.
        return call()

    try:
        return call_within(timeout.total_seconds() + SLACK, on_device)
    except Unanswered:
        raise BindError(
            f"{what} did not finish within {timeout.total_seconds():g} s. Look for a rank that has crashed or frozen, "
            "first at the one that hosts the job's store."
        ) from None


def _next_serial(store: Store, counter: str, rank: int, world_size: int, timeout: timedelta) -> tuple[Store, int]:
    """Returns fmesh's part of the store, and how many times this rank has now asked for `counter`."""
    own = PrefixStore(namespace(store, rank, world_size, timeout), store)
    return own, own.add(f"{counter}/{rank}", 1)


def _register(store: Store, rank: int, world_size: int, timeout: timedelta) -> tuple[Store, int, str]:
    """Returns fmesh's part of the store, the number of this Backend, and an id that no other job has."""
    own, serial = _next_serial(store, "backends", rank, world_size, timeout)
    return own, serial, own.compare_set("id", "", secrets.token_hex(8)).decode()


def _start(device: torch.device, timeout: timedelta | None) -> None:
    patience = timeout or dist.default_pg_timeout
    store, rank, world_size = _within(patience, "joining the job", device, lambda: _connect(patience))

    def start() -> None:
        # A store prefix is never used twice: gloo would find the addresses of the last job under it.
        own, number = _next_serial(store, "jobs", rank, world_size, patience)
        with groups.gloo_connecting(lazily=device.type == "cuda"):
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                store=PrefixStore(f"job-{number}", own),
                rank=rank,
                world_size=world_size,
                timeout=timeout,
                device_id=groups.device_to_name(device),
            )
        _started_over[groups.default_group()] = store
        if device.type == "cuda":
            _started_for_cuda.add(groups.default_group())

    _within(patience, "starting the job", device, start)


class Job:
    """One Backend's hold on the job."""

    def __init__(self, device: torch.device, timeout: timedelta | None) -> None:
        with _lock:
            if not dist.is_initialized():
                _start(device, timeout)
            group = groups.default_group()
        self.device = device
        self.rank: int = dist.get_rank()
        self.world_size: int = dist.get_world_size()
        self.backends = groups.backends_of(group)
        self.timeout = groups.job_timeout()
        self.is_fake = set(self.backends.values()) == {"fake"}
        self.has_lazy_gloo = group in _started_for_cuda
        self.group_store = groups.default_store()
        if self.is_fake:
            self.serial, self.id = next(_fake_serials), ""
        else:
            # The store counts each rank's Backends, since the ranks of the threaded backend share one process.
            store, patience = _started_over.get(group) or self.group_store, timeout or self.timeout
            register = functools.partial(_register, store, self.rank, self.world_size, patience)
            self.group_store, self.serial, self.id = self.call(patience, "making the Backend", register)
        # Group names leave out the attempt, so that a restarted job finds its compiled graphs in the cache.
        self.prefix = f"fmesh-{self.serial}"
        self._group: ProcessGroup | None = group
        with _lock:
            _users[group] += 1

    def peers(self, ranks: RankOrder, timeout: timedelta, lane: str = "") -> Peers:
        if self.is_fake or self.world_size == 1:
            return OneProcess(self.rank, self.world_size, ranks=ranks)
        connections = Connections(PrefixStore(f"backend-{self.serial}{lane}", self.group_store))
        return StorePeers(connections, self.rank, self.world_size, ranks, timeout)

    def channel(self, ranks: RankOrder, name: str, timeout: timedelta) -> Channel:
        """Makes this rank's end of a channel. These ranks must never use the name again."""
        store = PrefixStore(f"backend-{self.serial}/channel-{digest([ranks, name])}", self.group_store)
        make = functools.partial(Channel, store, ranks, self.rank, timeout)
        return _within(timeout, "making a gloo group", self.device, make)

    def call(self, timeout: timedelta, what: str, call: Callable[[], T]) -> T:
        """Makes a call into torch that may wait for other ranks, so that the timeout or Ctrl-C can end the wait."""
        # The threaded backend keeps each rank's groups in that rank's thread.
        is_local = self.is_fake or self.world_size == 1 or "threaded" in self.backends.values()
        return call() if is_local else _within(timeout, what, self.device, call)

    @property
    def is_running(self) -> bool:
        return self._group is not None and groups.is_alive(self._group)

    def leave(self) -> None:
        group, self._group = self._group, None
        if group is None:
            return
        del self.group_store
        with _lock:
            _users[group] -= 1
            if not _users[group]:
                del _users[group]
                _started_for_cuda.discard(group)
                if _started_over.pop(group, None) is not None and groups.is_alive(group):
                    dist.destroy_process_group()
