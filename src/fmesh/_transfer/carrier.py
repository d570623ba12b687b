"""The process group that carries bytes between the ranks of one job, with the buffers that they pass through."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from fmesh._binding.backend import Backend
from fmesh._binding.bound import bound_mesh
from fmesh._binding.calls import bind_meshes, own_mesh
from fmesh._binding.claims import Binds
from fmesh._core.errors import CheckpointError
from fmesh._job.session import Session
from fmesh._transfer.mover import Addressed, Mover, Tensors
from fmesh._transfer.schedule import Schedule


class Carrier:
    """A Backend has one, from `kept_by`."""

    def __init__(self) -> None:
        self._mover: Mover | None = None
        self._was_cut_short = self._has_met = False

    def check_is_sound(self) -> None:
        if self._was_cut_short:
            raise CheckpointError(
                "an earlier reshard failed while data was on its way, so its messages could pass for this one's. "
                "Make a new Backend on every rank."
            )

    def connect(self, backend: Backend, session: Session) -> None:
        """Takes the collective steps that make the group, unless it is there."""
        bind_meshes(backend, session, lambda: [Binds(own_mesh(backend))] if session.world_size > 1 else [])

    def make_room(self, backend: Backend, schedule: Schedule) -> None:
        self._mover_for(backend).make_room(schedule)

    def _mover_for(self, backend: Backend) -> Mover:
        self._mover = self._mover or Mover(backend.device)
        return self._mover

    def carry(self, backend: Backend, schedule: Schedule, tensors: Tensors) -> int:
        """Runs a schedule for which `make_room` was called, and returns the bytes that this rank received."""
        group = bound_mesh(own_mesh(backend), backend).group() if backend.world_size > 1 else None
        self._was_cut_short = True
        if group is not None and not self._has_met:  # NCCL wants all ranks in a group's first call.
            dist.all_reduce(torch.zeros(1, device=backend.device), group=group)
            self._has_met = True
        self._mover_for(backend).run(schedule, tensors, functools.partial(_post, group))
        self._was_cut_short = False
        return schedule.bytes_received


def _post(group: ProcessGroup | None, receives: Sequence[Addressed], sends: Sequence[Addressed]) -> Callable[[], None]:
    batch = [dist.P2POp(dist.irecv, data, peer, group) for data, peer in receives]
    requests = dist.batch_isend_irecv(batch + [dist.P2POp(dist.isend, data, peer, group) for data, peer in sends])

    def wait() -> None:
        for request in requests:
            request.wait()

    return wait
