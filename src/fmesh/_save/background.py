"""TODO"""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

import attrs

from fmesh._binding.calls import Team
from fmesh._core.cleanup import forget_locals
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import sentence, some
from fmesh._job import background
from fmesh._job.background import BackgroundQueue, FailedWork
from fmesh._job.failures import Failure
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch
from fmesh._job.verdicts import Vote
from fmesh._objects.capture import states_or_error
from fmesh._outline.scan import States, scan_tree
from fmesh._save.driver import RankSave, SaveRequest, check_one_kind, run_save
from fmesh._save.snapshot import Snapshot
from fmesh._tensors.staging import KEPT_SETS


@message
@attrs.frozen
class Arrived:
    """From each rank, where the ranks meet before they propose: the background saves that it knows to have failed."""

    failures: Sequence[FailedWork]


@message
@attrs.frozen
class Settled:
    """From rank 0: these background saves need no further mention."""

    calls: Sequence[int]
    unseen: Sequence[Failure]
    """The failures among them that no rank's program has looked at."""


def meet(session: Session, queue: BackgroundQueue, failures: Sequence[FailedWork]) -> Sequence[Failure]:
    """Collective. Gives the failures that nobody has seen, which the caller must now raise."""
    settled = session.step(lambda: Arrived(failures), _settle)
    queue.settle(settled.calls)
    return settled.unseen


def _settle(votes: Sequence[Vote[Arrived]]) -> Settled:
    check_one_kind(votes)
    known = [each for _, arrived in votes for each in arrived.failures]
    seen = {each.call for each in known if each.is_seen}
    failures = {each.call: each.failure for each in reversed(known)}
    return Settled(sorted(failures), [failures[call] for call in sorted(failures.keys() - seen)])


def earlier_error(unseen: Sequence[Failure], outcome: str) -> CheckpointError:
    """`outcome` says what became of the save that raises it."""
    which = "an earlier save_async" if len(unseen) == 1 else f"{len(unseen)} earlier calls of save_async"
    text = f"{which} failed, and nobody had looked. {outcome} The failure: {some([f.text for f in unseen], 3, ' ')}"
    found = unseen[0].as_error(CheckpointError)
    return CheckpointError(text, path=found.path, ranks=found.ranks)


_USERS_FRAME = 3


def _raise(error: Exception) -> NoReturn:
    raise error


def _order(
    team: Team,
    session: Session,
    check: Callable[[], SaveRequest],
    tree: object,
    states: Callable[[], States],
    watch: Stopwatch,
) -> RankSave:
    request = check()
    session.set_location(request.storage.location)
    if session.peers.is_one_process and session.world_size > 1:
        raise CheckpointError("save needs every rank's shards, but the fake backend runs only one rank.")
    scan = without_collector(scan_tree, tree, session.rank, session.world_size, session.ranks, states())
    watch.lap("scan")
    return RankSave(request, scan, team.job_id, watch, team.device)


def save_now(team: Team, tree: object, check: Callable[[], SaveRequest]) -> None:
    """For a public function to call. `check` checks its arguments, at a point where all ranks hear of a failure."""
    stopwatch, unseen = Stopwatch(), list[Failure]()
    states = team.before("save", lambda: states_or_error(tree))
    session = team.begin("save")

    def steps() -> None:
        team.wait_for_background(session)
        try:
            order = _order(team, session, check, tree, states, stopwatch)
        except Exception as error:
            session.fail(error)
        background.wait_for(order.request.storage.location)
        if failures := team.queue.failures():  # All have ended, so every rank knows the same.
            unseen.extend(meet(session, team.queue, failures))
        run_save(session, order)

    try:
        session.carry_out(steps)
    except BaseException as error:
        if unseen:
            error.add_note(sentence(str(earlier_error(unseen, "This save has failed too."))))
        raise
    if unseen:
        raise earlier_error(unseen, "This save has succeeded all the same.")


def save_later(
    team: Team, tree: object, check: Callable[[], SaveRequest], *, series: str | None = None
) -> concurrent.futures.Future[None]:
    """Like `save_now`. `series` is the location of the Series that the save belongs to."""
    stopwatch = Stopwatch()
    try:
        states = team.before("save", lambda: states_or_error(tree))
        session, waiting = team.begin("save"), team.queue.unfinished
        future, unseen = session.within(
            lambda: _start(team, session, lambda: _order(team, session, check, tree, states, stopwatch), series)
        )
    except BaseException as error:
        team.queue.note_failure(series, error)
        raise
    if unseen:
        raise earlier_error(unseen, "This save was started all the same.")
    if waiting >= KEPT_SETS:
        warnings.warn(
            f"{waiting} earlier calls of save_async have not finished, and each holds a copy of its tree in host "
            "memory. Save less often, or wait for the last future first.",
            stacklevel=_USERS_FRAME,
        )
    return future


class _Copied:
    """A save that has its snapshot."""

    def __init__(self, team: Team, session: Session, order: RankSave) -> None:
        self._session, self.locations = session, [order.request.storage.location]
        self._snapshot = without_collector(Snapshot, order.scan, team, session.rank, order.request.policy)
        self._order = functools.partial(
            RankSave, order.request, job_id=order.job_id, stopwatch=order.stopwatch, device=order.device
        )
        order.stopwatch.lap("copy")

    def run(self) -> None:
        session, snapshot = self._session, self._snapshot
        try:
            session.carry_out(
                lambda: run_save(
                    session, self._order(snapshot.scan, is_snapshot=True, fingerprints=snapshot.fingerprints)
                )
            )
        except BaseException as error:
            forget_locals(error)
            raise
        finally:
            self.release()

    def release(self) -> None:
        self._snapshot.release()


class _Refused:
    """A save that this rank cannot make. The others hear why in their next step."""

    def __init__(self, session: Session, error: Exception) -> None:
        self._session, self._error, self.locations = session, error, list[str]()

    def run(self) -> None:
        self._session.carry_out(functools.partial(self._session.fail, self._error))

    def release(self) -> None:
        """It holds no snapshot."""


def _start(
    team: Team, session: Session, make_order: Callable[[], RankSave], series: str | None
) -> tuple[concurrent.futures.Future[None], Sequence[Failure]]:
    """Also gives the earlier failures to raise."""
    save: _Copied | _Refused
    try:
        save = _Copied(team, session, make_order())
    except Exception as error:
        save = _Refused(session, error)
    locations, run = save.locations + ([] if series is None else [series]), save.run
    failures, unseen = team.queue.failures(series), list[Failure]()
    try:
        # Only a series has its step in the path. Elsewhere, waiting for all keeps a rank from running steps ahead.
        if failures or series is None:
            unseen += meet(session, team.queue, failures)
    except BaseException as error:
        save.release()
        if not isinstance(error, Exception):
            raise
        session.withdraw(error)
        run, unseen = functools.partial(_raise, error), list(map(Failure.of, team.queue.take_unseen()))
    session.move_to_background()
    return team.queue.start(locations, run, session.number), unseen
