"""Keeps the ranks in step around the work that each does alone."""

from collections.abc import Callable
from typing import TypeVar

import fmesh

T = TypeVar("T")


def check_backend(backend: object) -> None:
    if not isinstance(backend, fmesh.Backend | None):
        raise TypeError(f"backend must be the job's fmesh.Backend, or None, but got a {type(backend).__name__}.")


def is_first(backend: fmesh.Backend | None) -> bool:
    return backend is None or backend.rank == 0


def from_first(value: T, backend: fmesh.Backend | None) -> T:
    """Returns the first rank's plain value on every rank."""
    if backend is None:
        return value
    shared: T = fmesh.reshard({"value": value} if is_first(backend) else {}, backend, like={"value": None})["value"]
    return shared


def together(action: Callable[[], T], backend: fmesh.Backend | None) -> T:
    """Runs a local action on every rank. If it raises on any, all raise, so that none waits in the next call."""
    if backend is None:
        return action()
    try:
        result = action()
    except Exception as error:
        raise _shared_failure(error, backend) or error from error
    if (failure := _shared_failure(None, backend)) is not None:
        raise failure
    return result


def _shared_failure(error: Exception | None, backend: fmesh.Backend) -> Exception | None:
    """Returns the error of the lowest rank that has one. The trees that ranks pass to `reshard` are united."""
    own = {} if error is None else {backend.rank: _described(error)}
    failures = fmesh.reshard({"failures": own}, backend, like={"failures": None})["failures"]
    if not failures:
        return None
    ranks = sorted(failures)
    kind, text, path = failures[ranks[0]]
    if len(ranks) < backend.world_size:
        text = f"{len(ranks)} of {backend.world_size} ranks failed, and rank {ranks[0]} is the first: {text}"
    if kind == "TypeError":
        return TypeError(text)
    shared: Exception = getattr(fmesh, kind)(text, path=path, ranks=ranks)
    return shared


def _described(error: Exception) -> tuple[str, str, tuple[str, ...] | None]:
    """Returns the name of an error's class, its text and its path, as values that can be sent."""
    for kind in (fmesh.CheckpointNotFound, fmesh.CheckpointDamaged, fmesh.CheckpointError, TypeError):
        if isinstance(error, kind):
            return kind.__name__, str(error), getattr(error, "path", None)
    return "CheckpointError", f"{type(error).__name__}: {error}", None
