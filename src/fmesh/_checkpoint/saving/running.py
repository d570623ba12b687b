"""Where the steps of a save run: on this thread, or on a snapshot in the background."""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable
from typing import NoReturn

from fmesh._binding.calls import Team
from fmesh._checkpoint.saving.snapshot import Snapshot
from fmesh._checkpoint.saving.steps import Order, Request, run_save
from fmesh._core.cleanup import forget_locals
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._job import background
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch
from fmesh._state.objects.capture import states_in
from fmesh._state.scan import States, scan_tree
from fmesh._tensors.staging import KEPT_SETS

_USERS_FRAME = 3


def _states_or_error(tree: object) -> Callable[[], States]:
    """Objects are asked for their state before the call begins, since they may make collective calls of their own.

    A failure is kept for later, so that `save_async` reports it through its future, as it does on the other ranks.
    """
    try:
        states = states_in(tree)
    except Exception as error:
        return functools.partial(_raise, error)
    return lambda: states


def _raise(error: Exception) -> NoReturn:
    raise error


def _order(
    team: Team,
    session: Session,
    check: Callable[[], Request],
    tree: object,
    states: Callable[[], States],
    watch: Stopwatch,
) -> Order:
    request = check()
    session.set_location(request.storage.location)
    if session.peers.is_one_process and session.world_size > 1:
        raise CheckpointError("save needs every rank's shards, but the fake backend runs only one rank.")
    scan = without_collector(scan_tree, tree, session.rank, session.world_size, session.ranks, states())
    watch.lap("scan")
    return Order(request, scan, team.job_id, watch)


def save_now(team: Team, tree: object, check: Callable[[], Request]) -> None:
    """For a public function to call. `check` checks its arguments, at a point where all ranks hear of a failure."""
    stopwatch = Stopwatch()
    states = team.before("save", lambda: _states_or_error(tree))
    session = team.begin("save")

    def steps() -> list[str]:
        team.wait_for_background(session)
        try:
            order = _order(team, session, check, tree, states, stopwatch)
        except Exception as error:
            session.fail(error)
        background.wait_for(order.request.storage.location)
        return run_save(session, order)

    for text in session.carry_out(steps):
        warnings.warn(text, stacklevel=_USERS_FRAME)


def save_later(
    team: Team, tree: object, check: Callable[[], Request], *, series: str | None = None
) -> concurrent.futures.Future[None]:
    """Like `save_now`. `series` is the location of the Series that the save belongs to."""
    stopwatch = Stopwatch()
    states = team.before("save", lambda: _states_or_error(tree))
    session, waiting = team.begin("save"), team.queue.unfinished
    future = session.within(
        lambda: _start(team, session, lambda: _order(team, session, check, tree, states, stopwatch), series)
    )
    if waiting >= KEPT_SETS:
        warnings.warn(
            f"{waiting} earlier calls of save_async have not finished, and each holds a copy of its tree in host "
            "memory. Save less often, or wait for the last future first.",
            stacklevel=_USERS_FRAME,
        )
    return future


def _start(
    team: Team, session: Session, make_order: Callable[[], Order], series: str | None
) -> concurrent.futures.Future[None]:
    try:
        order = make_order()
        snapshot = without_collector(Snapshot, order.scan, team.buffers, session.rank, order.request.policy)
    except Exception as error:
        fail = functools.partial(session.carry_out, functools.partial(session.fail, error))
        return team.queue.start([], fail, watch=series)
    request, stopwatch = order.request, order.stopwatch
    stopwatch.lap("copy")

    def run() -> None:
        try:
            found = session.carry_out(
                lambda: run_save(session, Order(request, snapshot.scan, team.job_id, stopwatch, is_snapshot=True))
            )
        except BaseException as error:
            forget_locals(error)
            raise
        finally:
            snapshot.release()
        for text in found:
            warnings.warn(text, stacklevel=1)

    locations = [request.storage.location] if series is None else [request.storage.location, series]
    return team.queue.start(locations, run, watch=series)
