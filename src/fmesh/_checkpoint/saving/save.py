"""`save` and `save_async`: their arguments, and where their steps run."""

import concurrent.futures
import functools
import warnings

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.calls import background_of, begin_call, buffers_of, wait_for_background
from fmesh._checkpoint.saving.messages import OnMismatch, SaveOptions
from fmesh._checkpoint.saving.snapshot import Snapshot
from fmesh._checkpoint.saving.steps import Order, run_save
from fmesh._core.cleanup import forget_locals
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief
from fmesh._job import background
from fmesh._job.peers import OneProcess
from fmesh._job.sequence import CallSequence
from fmesh._job.session import Session
from fmesh._state.scan import scan_tree
from fmesh._storage import locations
from fmesh._storage.locations import PathLike
from fmesh._tensors.staging import KEPT_SETS, BufferPool


def _begin(backend: Backend | None) -> Session:
    if backend is None:
        return Session(CallSequence(OneProcess()), "save", CheckpointError)
    check_backend_argument(backend)
    return begin_call(backend, "save", CheckpointError)


def _check_and_scan(session: Session, path: object, tree: object, options: SaveOptions) -> Order:
    storage = locations.storage_at(path)
    session.set_location(storage.location)
    if options.on_mismatch not in ("error", "first"):
        raise CheckpointError(f"on_mismatch must be 'error' or 'first', but got {brief(options.on_mismatch)}.")
    if not isinstance(options.overwrite, bool):
        raise TypeError(f"overwrite must be True or False, but got {brief(options.overwrite)}.")
    if session.peers.is_one_process and session.world_size > 1:
        raise CheckpointError("save needs every rank's shards, but the fake backend runs only one rank.")
    return Order(storage, options, without_collector(scan_tree, tree, session.rank, session.world_size))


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
    session = _begin(backend)

    def steps() -> list[str]:
        if backend is not None:
            wait_for_background(backend, session)
        try:
            order = _check_and_scan(session, path, tree, SaveOptions(overwrite, on_mismatch))
        except Exception as error:
            session.fail(error)
        background.wait_for(order.storage.location)
        return run_save(session, order)

    for text in session.carry_out(steps):
        warnings.warn(text, stacklevel=2)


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

    A Backend keeps up to two sets of host buffers for the copies, until it is closed.
    """
    session = _begin(backend)
    queue = background.without_backend if backend is None else background_of(backend)
    pool = BufferPool(0) if backend is None else buffers_of(backend)
    waiting = queue.unfinished
    future = session.within(lambda: _start(session, queue, pool, path, tree, SaveOptions(overwrite, on_mismatch)))
    if waiting >= KEPT_SETS:
        warnings.warn(
            f"{waiting} earlier calls of save_async have not finished, and each holds a copy of its tree in host "
            "memory. Save less often, or wait for the last future first.",
            stacklevel=2,
        )
    return future


def _start(
    session: Session,
    queue: background.BackgroundQueue,
    pool: BufferPool,
    path: object,
    tree: object,
    options: SaveOptions,
) -> concurrent.futures.Future[None]:
    try:
        order = _check_and_scan(session, path, tree, options)
        snapshot = without_collector(Snapshot, order.scan, pool, session.rank, must_agree=options.must_agree)
    except Exception as error:
        return queue.start([], functools.partial(session.carry_out, functools.partial(session.fail, error)))
    storage = order.storage

    def run() -> None:
        try:
            found = session.carry_out(
                lambda: run_save(session, Order(storage, options, snapshot.scan, is_snapshot=True))
            )
        except BaseException as error:
            forget_locals(error)
            raise
        finally:
            snapshot.release()
        for text in found:
            warnings.warn(text, stacklevel=1)

    return queue.start([storage.location], run)
