"""One collective call, as steps in which a failure on any rank raises on all."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from fmesh._core import threads
from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import BindError, FmeshError
from fmesh._job import liveness, messages, verdicts
from fmesh._job.failures import Failure, OutOfStep
from fmesh._job.peers import Ballots, Poll, StoreLost
from fmesh._job.sequence import CallSequence
from fmesh._job.verdicts import Announced, Announcement, Ballot, CallName, GivenUp, Vote

M = TypeVar("M")
D = TypeVar("D")

_WAIT_AFTER_INTERRUPT = 1.0
"""How many seconds a background call still waits for the other ranks after Ctrl-C."""

_waiting: set["Session"] = set()
os.register_at_fork(after_in_child=_waiting.clear)
_exiting = threading.Event()


class Session:
    """One rank's part in a collective call. Making it takes the call's place in the sequence, so do that first.

    However the call then ends on this rank, `carry_out` and `within` make sure that the other ranks hear of it.
    """

    def __init__(self, sequence: CallSequence, verb: str, error: type[FmeshError]) -> None:
        self.number = sequence.next_number()
        self._sequence, self._error, self._vain_waits_before = sequence, error, sequence.vain_waits
        self.peers, self.rank, self.world_size = sequence.peers, sequence.peers.rank, sequence.peers.world_size
        self.ranks, self.leader = sequence.peers.ranks, sequence.peers.ranks[0]
        self._call = CallName(verb)
        self._steps_done = 0
        self._is_over = False
        self._queued_at = 0
        """The number of the first step that may have been queued behind other calls."""
        self._is_in_background = False
        self._failed_announcement: Exception | None = None

    def set_location(self, location: str) -> None:
        """Names the call's location, so that a rank which arrives after the timeout can tell if it is the same call."""
        self._call = CallName(self._call.verb, location)

    def move_to_background(self) -> None:
        """Notes that the remaining steps will run in the background, queued behind the team's earlier work."""
        self._queued_at, self._is_in_background = self._steps_done, True

    def carry_out(self, body: Callable[[], D]) -> D:
        """Runs `body`, which takes all the steps."""

        def run_and_leave() -> D:
            result = body()
            self._leave(all_came=True)
            return result

        return self.within(run_and_leave)

    def within(self, body: Callable[[], D]) -> D:
        """Runs a part of the call on this thread. If it raises, the other ranks hear of it."""
        thread, running = threading.current_thread(), self._sequence.running

        def run() -> D:
            try:
                if running.setdefault(thread, self) is not self and not self.peers.is_one_process:
                    self.refuse_for_good(
                        f"{self._call.verb} was called while this thread is inside another collective fmesh call, as "
                        "from a signal handler. The other ranks are not there. In a handler, set a flag for the loop."
                    )
                return body()
            except BaseException as error:
                self.withdraw(error)
                raise

        def clean_up() -> None:
            if running.get(thread) is self:
                del running[thread]

        return with_cleanup(run, clean_up)

    def withdraw(self, error: BaseException) -> None:
        """Ends the call on the other ranks too, without waiting for them. It does nothing once the call is over."""
        _waiting.discard(self)
        if not self._is_over:
            self._is_over = True
            cause = Failure.of(error)
            text = f"{self._call.verb} was given up on rank {self.rank}: {cause.text.removesuffix(': ')}"
            failure = Failure(text, ranks=[self.rank], is_out_of_step=cause.is_out_of_step)
            verdict = messages.encode(GivenUp(failure, [self._call], is_timeout=False))
            self.peers.withdraw(self.number, self._steps_done, verdict)

    def refuse(self, reason: str) -> NoReturn:
        """Raises an error on this rank at once, and on the other ranks when they arrive."""
        self.withdraw(error := self._error(reason, ranks=[self.rank]))
        raise error

    def refuse_for_good(self, reason: str) -> NoReturn:
        """Refuses this call and all later ones, since the other ranks may make it at another point, or never."""
        cause = OutOfStep(f"{reason} {verdicts.NO_WAY_ON}", ranks=[self.rank])
        if not self.peers.is_one_process:
            self._sequence.stop_after(self.number, Failure.of(cause))
        self.withdraw(cause)
        raise Failure.of(cause).as_error(self._error)

    def step(self, prepare: Callable[[], M], decide: Callable[[Sequence[Vote[M]]], D]) -> D:
        """Runs `prepare` on every rank and `decide` on the leader, and returns the decision. Both return messages."""
        self._check_may_go_on()
        is_announcing = False
        causes: list[Exception] = []
        try:
            content = prepare()
            ballot = messages.encode(Ballot(self._call, content))
            is_announcing = isinstance(content, Announcement)
        except Exception as error:
            causes.append(error)
            ballot = messages.encode(Ballot(self._call, Failure.of(error)))

        def judge(ballots: Ballots) -> str:
            votes = _decoded(ballots)
            try:
                failure = verdicts.find_failure(votes, is_one_process=self.peers.is_one_process)
                if failure is None and (announced := verdicts.find_announced(votes)) is not None:
                    return messages.encode(announced)
                if failure is None:
                    return messages.encode(decide([Vote(ranks, sent.content) for ranks, sent in votes]))
            except Exception as error:
                causes.append(error)
                failure = Failure.of(error)
            return messages.encode(verdicts.with_locations_checked(failure, votes))

        start = time.monotonic()
        verdict: D | Failure | GivenUp = messages.decode(self._exchange(ballot, judge))
        if isinstance(verdict, Announced) and not is_announcing:
            self._steps_done += 1
            verdict = messages.decode(self._exchange(ballot, judge))
        # A rank that came late has not waited, and may yet be in time for the calls that it has queued.
        long_wait = min(self.peers.timeout.total_seconds(), liveness.SILENCE) / 2
        if isinstance(verdict, GivenUp) and time.monotonic() - start > long_wait:
            self._sequence.vain_waits += verdict.is_timeout
        if isinstance(verdict, Failure | GivenUp):
            self._end_in_failure(verdict, causes[0] if causes else None)
        self._steps_done += 1
        return verdict

    def announce(self, content: M) -> Sequence[Vote[M]]:
        """Takes a step that the other ranks need not know of, and returns what all the ranks that took it have sent.

        Any other rank takes part with the ballot of its next step, which it then sends again. So a call in which no
        rank has anything to announce costs nothing more. A rank may announce only once between two ordinary steps.
        """
        try:
            announced: Announced = self.step(lambda: Announcement(content), lambda votes: Announced(()))
        except Exception as error:
            self._failed_announcement = error
            raise
        return [Vote(ranks.expand(), each) for ranks, each in announced.votes]

    def run(self, action: Callable[[], None]) -> None:
        """Runs `action` on every rank, as a step with nothing to decide."""
        self.step(action, lambda votes: None)

    def hand_out(self, by_key: Mapping[str, object]) -> None:
        """The leader calls this while it decides, with messages that only some ranks need."""
        self.peers.hand_out(self.number, self._steps_done, {key: messages.encode(each) for key, each in by_key.items()})

    def pick_up(self, key: str) -> Any:
        """Returns a message that the leader handed out in the step before this one."""
        return messages.decode(self.peers.pick_up(self.number, self._steps_done - 1, key))

    @property
    def step_name(self) -> str:
        """A name for the current step, which no other step of these ranks has."""
        return f"{self.number}.{self._steps_done}"

    def fail(self, error: Exception) -> NoReturn:
        """Takes this rank's part in the next step with a failure, so that all raise the same error."""

        def prepare() -> None:
            raise error

        self.run(prepare)
        raise error

    def _check_may_go_on(self) -> None:
        if self._failed_announcement is not None:  # That has ended the call on all ranks.
            raise self._failed_announcement
        failure = self._sequence.refusal_of(self.number)
        if _exiting.is_set() and threading.current_thread() is not threading.main_thread():
            failure = Failure(f"{self._call.verb} was given up, because the process is exiting.")
        if failure is not None:
            self._is_over = True
            raise failure.as_error(self._error)
        if self._steps_done == self._queued_at and self._sequence.vain_waits > self._vain_waits_before:
            self.refuse(f"this {self._call.verb} was queued behind a call that waited in vain for another rank.")

    def _exchange(self, ballot: str, judge: Callable[[Ballots], str]) -> str:
        sequence, start = self._sequence, time.monotonic()
        fatal_interrupts = 2 if self._steps_done else 1  # A call that all ranks have entered survives one Ctrl-C.

        def give_up(absent: list[int], ballots: Ballots) -> str:
            votes = _decoded(ballots)
            return messages.encode(verdicts.timed_out(self._call, absent, votes, self.peers.timeout, self.leader))

        def check() -> None:
            if sequence.interrupts >= fatal_interrupts and time.monotonic() > start + _WAIT_AFTER_INTERRUPT:
                sequence.vain_waits += 1
                raise _Impatient

        def suspects_a_death() -> bool:
            # A rank sends no heartbeat before it enters the call, so until then only a broken collective is evidence.
            error = sequence.unwinding
            if not (self._is_in_background and isinstance(error, Exception)):
                return False
            return self._steps_done > 0 or liveness.tells_of_a_lost_rank(error)

        def give_up_on_dead(dead: list[int]) -> str:
            return messages.encode(verdicts.died(self._call, dead))

        _waiting.add(self)
        try:
            return self.peers.exchange(
                Poll(self.number, self._steps_done, ballot, judge, give_up, check, suspects_a_death, give_up_on_dead)
            )
        except _Impatient:
            self.refuse(f"{self._call.verb} was still waiting for other ranks after Ctrl-C.")
        except StoreLost as error:
            sequence.vain_waits += error.is_timeout
            raise self._error(f"{self._call.verb} lost the job's store: {error}.") from error

    def _end_in_failure(self, verdict: Failure | GivenUp, cause: Exception | None) -> NoReturn:
        failure = verdict if isinstance(verdict, Failure) else verdict.failure
        if isinstance(verdict, GivenUp) and not (failure.is_out_of_step or any(map(self._call.may_be, verdict.calls))):
            failure = verdicts.came_to_another_call(self.rank, self._call, verdict.calls)
            self.peers.halt(self.number + 1, messages.encode(GivenUp(failure, [], is_timeout=False)))
        if failure.is_out_of_step:
            self._sequence.stop_after(self.number, failure)
        self._leave(all_came=isinstance(verdict, Failure))
        # A caller's own mistake keeps its type on the rank that made it.
        if isinstance(cause, TypeError | FmeshError) and not isinstance(cause, self._error | BindError | OutOfStep):
            if isinstance(cause, FmeshError):
                cause.ranks = tuple(failure.ranks)
            raise cause
        raise failure.as_error(self._error) from cause

    def _leave(self, *, all_came: bool) -> None:
        self._is_over = True
        _waiting.discard(self)
        self.peers.leave(self.number, all_came=all_came)


class _Impatient(Exception):
    """Ends the wait for other ranks after Ctrl-C."""


def _decoded(ballots: Ballots) -> list[Vote[Ballot]]:
    return [Vote(ranks, messages.decode(text)) for ranks, text in ballots]


@threads.before_exit
def _withdraw_from_all() -> None:
    """Wakes the threads that wait in the store, so that they end before the interpreter does."""
    _exiting.set()
    for session in list(_waiting):
        with contextlib.suppress(Exception):
            session.withdraw(SystemExit("the process is exiting."))
