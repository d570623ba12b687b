"""What other packages need of a Backend to make a collective call on it."""

from collections.abc import Callable, Iterable

from fmesh._binding.backend import IN_CALLBACK, Backend
from fmesh._binding.claims import Claim
from fmesh._core.errors import BindError, FmeshError
from fmesh._job.background import BackgroundQueue
from fmesh._job.session import Session
from fmesh._tensors.staging import BufferPool


def begin_call(backend: Backend, verb: str, error: type[FmeshError] = BindError) -> Session:
    """Takes the next place in the Backend's sequence of collective calls, which is the same on every rank."""
    return backend._session(verb, error)


def bind_meshes(backend: Backend, session: Session, collect: Callable[[], Iterable[Claim]]) -> None:
    """Steps that agree on the claims that `collect` gives, then make the groups that any rank lacks."""
    backend._bind(session, collect)


def call_to_bind(backend: Backend, verb: str, collect: Callable[[], Iterable[Claim]]) -> None:
    """A whole collective call that does only that."""
    session = begin_call(backend, verb)
    session.carry_out(lambda: bind_meshes(backend, session, collect))


def background_of(backend: Backend) -> BackgroundQueue:
    return backend._background


def buffers_of(backend: Backend) -> BufferPool:
    return backend._buffers


def wait_for_background(backend: Backend, session: Session) -> None:
    if backend._background.is_own_thread:
        session.refuse_for_good(IN_CALLBACK)
    backend._background.drain()
