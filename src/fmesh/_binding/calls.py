"""What other packages need of a Backend to make a collective call on it."""

import collections
import functools
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import attrs
import torch

from fmesh._binding.backend import IN_CALLBACK, Agree, Backend, Closes
from fmesh._binding.bound import BoundMesh
from fmesh._binding.claims import Claim
from fmesh._binding.pool import OWN_AXIS
from fmesh._core.errors import BindError, CheckpointError, FmeshError
from fmesh._core.text import brief
from fmesh._job import background
from fmesh._job.background import BackgroundQueue
from fmesh._job.channel import Channel
from fmesh._job.messages import digest
from fmesh._job.peers import OneProcess, Peers
from fmesh._job.sequence import CallSequence
from fmesh._job.session import Session
from fmesh._mesh import rank_order
from fmesh._mesh.mesh import Mesh, make_mesh
from fmesh._mesh.queries import holds, mesh_text, ranks_of
from fmesh._tensors.staging import BufferPool

T = TypeVar("T")

_LOCAL = "-local"

Callers: TypeAlias = Backend | BoundMesh[Any]
"""The ranks that make a checkpoint call: the whole job, or the ranks of a mesh."""


def bind_meshes(
    backend: Backend, session: Session, collect: Callable[[], Iterable[Claim]], agree: Agree | None = None
) -> None:
    """Agrees on the claims that `collect` returns, then makes the groups that any rank lacks, as steps of `session`."""
    backend._bind(session, collect, agree or session.step)


def begin_call(backend: Backend, verb: str) -> Session:
    """Starts a collective call of the whole job, whose failures are raised as BindError."""
    backend._check_may_call(verb, BindError)
    return Session(backend._sequence, verb, BindError)


def call_to_bind(backend: Backend, verb: str, collect: Callable[[], Iterable[Claim]]) -> None:
    """Makes a complete collective call that does nothing but bind meshes."""
    session = begin_call(backend, verb)
    session.carry_out(lambda: bind_meshes(backend, session, collect))


def own_mesh(backend: Backend) -> Mesh[Any]:
    """Returns the mesh of all ranks along the axis whose group is reserved for fmesh's own transfers."""
    return make_mesh((backend.world_size,), (OWN_AXIS,))


def close_with(backend: Backend, dependent: Closes) -> None:
    backend._dependents.add(dependent)


def kept_by(backend: Backend, cls: type[T]) -> T:
    """Returns the Backend's one instance of `cls`, which is made on first use and dropped when the Backend closes."""
    if cls not in backend._kept:
        backend._kept.setdefault(cls, cls())
    kept: T = backend._kept[cls]
    return kept


class _LaneCounts(collections.Counter[tuple[rank_order.RankOrder, str]]):
    """How many lanes of each name a set of ranks has made."""


@attrs.frozen
class Team:
    """The ranks that make a checkpoint call together: a job, a part of one, or a process without a Backend."""

    backend: Backend | None
    _sequence: CallSequence
    queue: BackgroundQueue
    may_bind: bool
    _lane: str = ""

    def local_lane(self) -> "Team":
        """Returns the same ranks with a sequence and a queue of their own, so that neither tier waits for the other."""
        if self.backend is None:
            return Team(None, CallSequence(OneProcess()), background.local_without_backend, may_bind=False)
        return Team(self.backend, *self.backend._team(self.peers.ranks, _LOCAL), False, _LOCAL)

    def new_lane(self, name: str, timeout: timedelta) -> "Team":
        """Returns the same ranks with a sequence of their own. The ranks pair lanes by counting those of each name."""
        if self.backend is None:
            raise TypeError("a process without a Backend has no other ranks to talk to.")
        counts = kept_by(self.backend, _LaneCounts)
        counts[self.peers.ranks, name] += 1
        lane = f"-lane-{digest(name)}-{counts[self.peers.ranks, name]}"
        return Team(self.backend, *self.backend._team(self.peers.ranks, lane, timeout), self.may_bind, lane)

    def close_lane(self) -> None:
        if self.backend is not None:
            self.backend._teams.pop((self.peers.ranks, self._lane), None)
            self.peers.close()

    @property
    def has_waited_in_vain(self) -> bool:
        return self._sequence.vain_waits > 0

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.backend is None else self.backend.device

    @property
    def peers(self) -> Peers:
        return self._sequence.peers

    @property
    def size(self) -> int:
        return len(self._sequence.peers.ranks)

    @property
    def is_in_forked_child(self) -> bool:
        return self._sequence.is_inherited

    @property
    def timeout(self) -> timedelta | None:
        return None if self.backend is None else self.backend._timeout

    @property
    def job_id(self) -> str | None:
        return None if self.backend is None else self.backend._job.id

    @property
    def buffers(self) -> BufferPool:
        return BufferPool(0) if self.backend is None else self.backend._buffers

    @property
    def bound_axes(self) -> frozenset[str]:
        return frozenset() if self.backend is None else self.backend._axes

    @property
    def first_axes(self) -> frozenset[str] | None:
        return None if self.backend is None else self.backend._first_axes

    def note_meshes(self, meshes: Iterable[Mesh[Any]]) -> None:
        """Counts the meshes of a call's tensors among the job's, since torch's own are never bound."""
        if self.backend is not None:
            self.backend._note_axes(meshes)

    def note_running(self) -> None:
        """A job that has saved, or has taken up its place in the data, may later roll back with more axes."""
        if self.backend is not None and self.backend._first_axes is None:
            self.backend._first_axes = self.backend._axes

    def has_bound(self, mesh: Mesh[Any]) -> bool:
        return self.backend is not None and self.backend._has_bound(mesh)

    def begin(self, verb: str, error: type[FmeshError] = CheckpointError) -> Session:
        """Takes the next place in the team's sequence of collective calls, which is the same on all its ranks."""
        if self.backend is not None:
            self.backend._check_may_call(verb, error)
        return Session(self._sequence, verb, error)

    def before(self, verb: str, action: Callable[[], T]) -> T:
        """Runs `action`, which may make collective calls. If it raises, the call `verb` fails on every rank."""
        try:
            return action()
        except Exception as error:
            session = self.begin(verb)
            return session.carry_out(functools.partial(session.fail, error))
        except BaseException as error:
            self.begin(verb).withdraw(error)
            raise

    def together(self, verb: str, action: Callable[[], None]) -> None:
        """Runs `action`, then makes a call that only tells every rank whether it succeeded on all."""
        self.before(verb, action)
        session = self.begin(verb)
        session.carry_out(lambda: session.run(lambda: None))

    def new_channel(self, session: Session) -> Channel:
        """Makes this rank's end of a channel, in a step of `session`. The ranks may connect in any later step."""
        if self.backend is None:
            raise TypeError("a process without a Backend has no other ranks to talk to.")
        channel = self.backend._job.channel(session.ranks, self._lane + session.step_name, self.backend._timeout)
        close_with(self.backend, channel)
        return channel

    def wait_for_background(self, session: Session) -> None:
        if self.backend is None:
            return
        if self.queue.is_own_thread:
            session.refuse_for_good(IN_CALLBACK)
        self.queue.drain()


def team_of(callers: object, *, may_be_none: bool = True) -> Team:
    if callers is None and may_be_none:
        return Team(None, CallSequence(OneProcess()), background.without_backend, may_bind=False)
    if isinstance(callers, Backend):
        return Team(callers, callers._sequence, callers._background, may_bind=True)
    if not isinstance(callers, BoundMesh):
        hint = " For the ranks of a mesh, pass what fmesh.bind makes of it." if isinstance(callers, Mesh) else ""
        raise TypeError(f"expected an fmesh.Backend, such as fmesh.Backend('cuda'), but got {brief(callers)}.{hint}")
    mesh, backend = callers.mesh, callers.backend
    if mesh.num_copies != 1:
        raise CheckpointError(
            f"a checkpoint call over a mesh needs one with a single copy, but {mesh_text(mesh)} has {mesh.num_copies}, "
            "which would overwrite each other. Bind the part that you mean, as from mesh.root.select(axis, index)."
        )
    if not holds(mesh, backend.rank):
        raise CheckpointError(
            f"only the ranks of mesh {mesh_text(mesh)} make this call, but rank {backend.rank} is outside it. "
            "Check `coordinate is not None` first.",
            ranks=[backend.rank],
        )
    return Team(backend, *backend._team(rank_order.listed(sorted(ranks_of(mesh).expand()))), may_bind=False)
