"""What other packages need of a Backend to make a collective call on it."""

from collections.abc import Callable, Iterable

from fmesh._binding.backend import Backend
from fmesh._binding.claims import Claim
from fmesh._core.errors import BindError, FmeshError
from fmesh._job.background import BackgroundQueue
from fmesh._job.session import Session


def begin_call(
    backend: Backend, verb: str, error: type[FmeshError] = BindError, *, background: bool = False
) -> Session:
    """Takes the next place in the Backend's sequence of collective calls, which is the same on every rank."""
    return backend._session(verb, error, background=background)


def background_of(backend: Backend) -> BackgroundQueue:
    return backend._background


def bind_meshes(backend: Backend, session: Session, collect: Callable[[], Iterable[Claim]]) -> None:
    """Collective: agrees on the claims that `collect` gives, then makes the groups that any rank lacks."""
    backend._bind(session, collect)
