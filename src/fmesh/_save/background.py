"""Starts a save, on the caller's thread or in the background.

If a background save fails and nobody looks at its future, a later save raises the failure on every rank.
"""

import concurrent.futures
import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, Self

import attrs

from fmesh._binding.calls import Team
from fmesh._core.cleanup import forget_locals
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import sentence, some
from fmesh._job import background, sample_orders
from fmesh._job.background import BackgroundQueue, FailedWork
from fmesh._job.failures import Failure
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch
from fmesh._job.verdicts import Vote
from fmesh._objects.capture import states_or_error
from fmesh._outline.nodes import mesh_of
from fmesh._outline.scan import States, scan_tree
from fmesh._save.driver import RankSave, SaveRequest, check_one_kind, run_save
from fmesh._save.snapshot import Snapshot
from fmesh._tensors.staging import KEPT_SETS

_USERS_FRAME = 3
"""The `stacklevel` of the code that called `save_async`."""


@message
@attrs.frozen
class Arrived:
    """What each rank sends before a save begins: the background saves that it knows to have failed."""

    failures: Sequence[FailedWork]


@message
@attrs.frozen
class Settled:
    """The leader's answer: the failed background saves that every rank may now forget."""

    calls: Sequence[int]
    unseen: Sequence[Failure]
    """The failures among them that no rank's program has looked at."""


def _meet(session: Session, queue: BackgroundQueue, failures: Sequence[FailedWork]) -> Sequence[Failure]:
    """Takes one collective step, and returns the earlier failures that nobody has seen. The caller must raise them."""
    settled = session.step(lambda: Arrived(failures), _settle)
    queue.settle(settled.calls)
    return settled.unseen


def _settle(votes: Sequence[Vote[Arrived]]) -> Settled:
    check_one_kind(votes)
    known = [each for _, arrived in votes for each in arrived.failures]
    seen = {each.call for each in known if each.is_seen}
    failures = {each.call: each.failure for each in reversed(known)}
    return Settled(sorted(failures), [failures[call] for call in sorted(failures.keys() - seen)])


def _earlier_error(unseen: Sequence[Failure], outcome: str) -> CheckpointError:
    """Returns the error for failures that nobody has seen. `outcome` says what became of the save that raises it."""
    which = "an earlier save_async" if len(unseen) == 1 else f"{len(unseen)} earlier calls of save_async"
    text = f"{which} failed, and nobody had looked. {outcome} The failure: {some([f.text for f in unseen], 3, ' ')}"
    found = unseen[0].as_error(CheckpointError)
    return CheckpointError(text, path=found.path, ranks=found.ranks)


def _scanned(
    team: Team,
    session: Session,
    check: Callable[[], SaveRequest],
    tree: object,
    states: Callable[[Session], States],
    stopwatch: Stopwatch,
) -> RankSave:
    request = check()
    session.set_location(request.sink.location)
    if session.peers.is_one_process and session.world_size > 1:
        raise CheckpointError("save needs every rank's shards, but the fake backend runs only one rank.")
    scan = without_collector(scan_tree, tree, session.rank, session.world_size, session.ranks, states(session))
    forms = {leaf.node.form for leaf in scan.leaves}
    team.note_meshes({mesh for form in forms if (mesh := mesh_of(form)) is not None})
    team.note_running()
    stopwatch.lap("scan")
    return RankSave(request, scan, team.job_id, stopwatch, team.device, sample_orders.record(), sorted(team.bound_axes))


def save_now(team: Team, tree: object, check: Callable[[], SaveRequest]) -> None:
    """Saves on this thread. `check` checks the user's arguments, and is called where all ranks hear of a failure."""
    stopwatch, unseen = Stopwatch(), list[Failure]()
    states = team.before("save", lambda: states_or_error(tree))
    session = team.begin("save")

    def steps() -> None:
        team.wait_for_background(session)
        try:
            save = _scanned(team, session, check, tree, states, stopwatch)
        except Exception as error:
            session.fail(error)
        background.wait_for(save.request.sink.location)
        if failures := team.queue.failures():  # Every background save has ended, so all ranks know the same.
            unseen.extend(_meet(session, team.queue, failures))
        run_save(session, save)

    try:
        session.carry_out(steps)
    except BaseException as error:
        if unseen:
            error.add_note(sentence(str(_earlier_error(unseen, "This save has failed too."))))
        raise
    if unseen:
        raise _earlier_error(unseen, "This save has succeeded all the same.")


class Snapshotter:
    """Takes one snapshot for the background saves of one call, when the first of them needs it. A context manager."""

    def __init__(self, team: Team, tree: object) -> None:
        self._team, self._tree, self._stopwatch = team, tree, Stopwatch()
        self._taken: list[Snapshot] = []

    @functools.cached_property
    def states(self) -> Callable[[Session], States]:
        return states_or_error(self._tree)

    def job_for(self, session: Session, check: Callable[[], SaveRequest]) -> "_SaveOfSnapshot":
        if self._taken:
            request = check()
            session.set_location(request.sink.location)
        else:
            save = _scanned(self._team, session, check, self._tree, self.states, self._stopwatch)
            self._taken.append(without_collector(Snapshot, self._team, save))
            request = save.request
        return _SaveOfSnapshot(session, self._taken[0], request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        while self._taken:
            self._taken.pop().release()


class Queued(NamedTuple):
    future: concurrent.futures.Future[None]
    unseen: Sequence[Failure]
    """The earlier failures that nobody has seen, which the caller must raise."""

    def future_or_raise(self) -> concurrent.futures.Future[None]:
        if self.unseen:
            raise _earlier_error(self.unseen, "This save was started all the same.")
        return self.future


def save_later(
    team: Team, tree: object, check: Callable[[], SaveRequest], *, series: str | None = None
) -> concurrent.futures.Future[None]:
    """Starts a save in the background. `series` is the location of the Series that it belongs to, if any."""
    waiting = team.queue.unfinished
    with Snapshotter(team, tree) as snapshotter:
        future = queue_save(team, snapshotter, check, series).future_or_raise()
    if waiting >= KEPT_SETS:
        warnings.warn(
            f"{waiting} earlier calls of save_async have not finished, and each holds a copy of its tree in host "
            "memory. Save less often, or wait for the last future first.",
            stacklevel=_USERS_FRAME,
        )
    return future


def queue_save(
    team: Team,
    snapshotter: Snapshotter,
    check: Callable[[], SaveRequest],
    series: str | None,
    *,
    tells_of_failures: bool = True,
    around: Callable[[int, Callable[[], None]], None] = lambda call, run: run(),
) -> Queued:
    """Makes a collective call that queues a save.

    Args:
        tells_of_failures: whether to settle the series' earlier failures. All its earlier saves must then have ended.
        around: runs the save on the queue's thread. It gets the number of the call too.
    """

    def start(session: Session) -> Queued:
        job: _SaveOfSnapshot | _Refused
        try:
            job = snapshotter.job_for(session, check)
        except Exception as error:
            job = _Refused(session, error)
        locations, run = job.locations + ([] if series is None else [series]), job.run
        failures, unseen = team.queue.failures(series) if tells_of_failures else [], list[Failure]()
        try:
            # A series' path has the step in it. Other saves wait for all ranks, so that none runs training steps ahead.
            if failures or series is None:
                unseen += _meet(session, team.queue, failures)
        except BaseException as error:
            job.release()
            if not isinstance(error, Exception):
                raise
            session.withdraw(error)
            run, unseen = functools.partial(_raise, error), list(map(Failure.of, team.queue.take_unseen()))
        session.move_to_background()
        work = functools.partial(around, session.number, run)
        return Queued(team.queue.start(locations, work, session.number), unseen)

    try:
        team.before("save", lambda: snapshotter.states)
        session = team.begin("save")
        return session.within(lambda: start(session))
    except BaseException as error:
        team.queue.note_failure(series, error)
        raise


def _raise(error: Exception) -> NoReturn:
    raise error


class _Refused:
    """A save that this rank cannot make. The others hear why in their next step."""

    def __init__(self, session: Session, error: Exception) -> None:
        self._session, self._error, self.locations = session, error, list[str]()

    def run(self) -> None:
        self._session.carry_out(functools.partial(self._session.fail, self._error))

    def release(self) -> None:
        """Does nothing, since no buffers were taken."""


class _SaveOfSnapshot:
    """One save of a snapshot."""

    def __init__(self, session: Session, snapshot: Snapshot, request: SaveRequest) -> None:
        self._session, self._snapshot, self.locations = session, snapshot, [request.sink.location]
        self._save = attrs.evolve(snapshot.save, request=request, stopwatch=copy.deepcopy(snapshot.save.stopwatch))
        snapshot.retain()

    def run(self) -> None:
        try:
            self._session.carry_out(lambda: run_save(self._session, self._save))
        except BaseException as error:
            forget_locals(error)
            raise
        finally:
            self.release()

    def release(self) -> None:
        del self._save
        self._snapshot.release()
