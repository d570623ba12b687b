"""`save` and `save_async`: their arguments, and where their steps run."""

import concurrent.futures
import functools
import traceback

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.calls import background_of, begin_call
from fmesh._checkpoint.saving.messages import OnMismatch, SaveOptions
from fmesh._checkpoint.saving.snapshot import take_snapshot
from fmesh._checkpoint.saving.steps import Request, run_save
from fmesh._core.collector import collector_paused
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief
from fmesh._job import background
from fmesh._job.peers import OneProcess
from fmesh._job.session import Session
from fmesh._state.scan import scan_tree
from fmesh._storage import locations
from fmesh._storage.locations import PathLike


def _begin(backend: Backend | None, *, background: bool) -> Session:
    if backend is None:
        return Session("save", CheckpointError, OneProcess())
    check_backend_argument(backend)
    if not background:
        background_of(backend).drain()
    return begin_call(backend, "save", CheckpointError, background=background)


def _request(session: Session, path: object, tree: object, options: SaveOptions) -> Request:
    storage = locations.storage_at(path)
    if options.on_mismatch not in ("error", "first"):
        raise CheckpointError(f"on_mismatch must be 'error' or 'first', but got {brief(options.on_mismatch)}.")
    if not isinstance(options.overwrite, bool):
        raise TypeError(f"overwrite must be True or False, but got {brief(options.overwrite)}.")
    if session.peers.is_one_process and session.world_size > 1:
        raise CheckpointError("save needs every rank's shards, but the fake backend runs only one rank.")
    return Request(storage, options, scan_tree(tree, session.rank, session.world_size))


@collector_paused()
def save(
    path: PathLike,
    tree: object,
    backend: Backend | None = None,
    *,
    overwrite: bool = False,
    on_mismatch: OnMismatch = "error",
) -> None:
    """Writes `tree` as a checkpoint directory, whole or not at all. No tensor is gathered.

    Collective: every rank calls it, and it returns once the checkpoint is on disk. Ranks may pass different
    trees; the checkpoint is their union. Without a backend, this one process saves.

    Args:
        overwrite: replace a checkpoint that is already there. Other files are left alone.
        on_mismatch: what to do where ranks save different things under one path: raise, or with "first" keep
            the lowest rank's.

    Raises:
        CheckpointError: on every rank, if anything fails on any.
    """
    session = _begin(backend, background=False)
    try:
        request = _request(session, path, tree, SaveOptions(overwrite, on_mismatch))
    except Exception as error:
        session.fail(error)
    background.wait_for(request.storage.location)
    run_save(session, request)


@collector_paused()
def save_async(
    path: PathLike,
    tree: object,
    backend: Backend | None = None,
    *,
    overwrite: bool = False,
    on_mismatch: OnMismatch = "error",
) -> concurrent.futures.Future[None]:
    """Like `save`, but returns once `tree` is copied to host memory, without waiting for other ranks.

    Training may then change the tensors and run collectives. Errors arrive through the future, which cannot
    be cancelled. `Backend.close` waits for it, and so do this thread's later calls on the same path.
    """
    session = _begin(backend, background=True)
    queue = background.without_backend if backend is None else background_of(backend)
    try:
        request = _request(session, path, tree, SaveOptions(overwrite, on_mismatch))
        waiting = [Request(request.storage, request.options, take_snapshot(request.scan))]
    except Exception as error:
        return queue.start([], functools.partial(session.fail, error))

    def run() -> None:
        try:
            run_save(session, waiting.pop())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # The future must not keep the snapshot alive.
            raise

    return queue.start([request.storage.location], run)
