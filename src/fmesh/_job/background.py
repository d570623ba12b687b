"""Work in the background, kept in order: one thread's calls on one location take effect in the order they were made."""

import concurrent.futures
import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence

import attrs

from fmesh._core.errors import CheckpointError
from fmesh._core.threads import SLICE
from fmesh._job import exit_code, liveness
from fmesh._job.failures import Failure
from fmesh._job.messages import message
from fmesh._job.sequence import CallSequence

_log = logging.getLogger("fmesh")
_NO_CALL = -1


@message
@attrs.frozen
class FailedWork:
    call: int
    """The number of the collective call that started it."""
    failure: Failure
    is_seen: bool


class _Flag:
    """An Event that a signal handler may wait for while the code that it interrupted is waiting too."""

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        self._gate.release()

    def wait(self, seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            self._gate.acquire(timeout=min(left, SLICE))


class _Work(concurrent.futures.Future[None]):
    """The future of one piece of work. It cannot be cancelled, since that would leave the other ranks waiting."""

    def __init__(self, call: int, locations: Sequence[str], on_interrupt: Callable[[], None]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.call, self.locations, self._on_interrupt, self._pid = call, locations, on_interrupt, os.getpid()
        self.ended = _Flag()
        self.called_back = _Flag()
        self.failure: BaseException | None = None
        self.is_seen = False
        """Whether the program has been told how the work ended."""
        self.is_settled = False
        """Whether the ranks have agreed that the program on some rank was told of the failure."""

    def wait_for(self, flag: _Flag, seconds: float | None = None) -> None:
        if os.getpid() != self._pid and not self.done():
            raise CheckpointError("this save runs in the process that started it. A forked child cannot wait for it.")
        try:
            flag.wait(float("inf") if seconds is None else seconds)
        except KeyboardInterrupt:
            self._on_interrupt()
            raise

    def result(self, timeout: float | None = None) -> None:
        self.wait_for(self.ended, timeout)
        self.is_seen |= self.ended.is_set
        return super().result(None if self.ended.is_set else 0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait_for(self.ended, timeout)
        self.is_seen |= self.ended.is_set
        return super().exception(None if self.ended.is_set else 0)


class _ThreadWork(threading.local):
    """The work that one thread has started. A callback on the worker must not wait for what is queued behind it."""

    def __init__(self) -> None:
        self.work: list[_Work] = []

    def unfinished_at(self, locations: Sequence[str]) -> list[_Work]:
        self.work = [work for work in self.work if not work.ended.is_set]
        return [work for work in self.work if any(location in locations for location in work.locations)]


_started = _ThreadWork()
_queues: weakref.WeakSet["BackgroundQueue"] = weakref.WeakSet()
_with_failures: set["BackgroundQueue"] = set()
"""This set keeps failed queues alive, so that failures are still reported at exit if their Backend is dropped."""


def _wait_until_ended(all_work: Iterable[_Work]) -> None:
    for work in all_work:
        work.wait_for(work.ended)


def wait_for(location: str) -> None:
    """Waits for the work that this thread has started at `location`, in any queue."""
    _wait_until_ended(_started.unfinished_at([location]))


class BackgroundQueue:
    """Runs one piece of work at a time, in order. Each Team has one, and `without_backend` serves the rest."""

    def __init__(self, sequence: CallSequence | None = None) -> None:
        self._on_interrupt = (lambda: None) if sequence is None else sequence.note_interrupt
        self._peers = None if sequence is None or sequence.peers.is_one_process else sequence.peers
        self.forget()
        _queues.add(self)

    def forget(self) -> None:
        self._executor: concurrent.futures.ThreadPoolExecutor | None = None
        self._worker: threading.Thread | None = None
        self._queued: list[_Work] = []
        self._failed: list[_Work] = []
        _with_failures.discard(self)

    @property
    def unfinished(self) -> int:
        return sum(not work.ended.is_set for work in self._queued)

    @property
    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._worker

    def start(
        self, locations: Sequence[str], run: Callable[[], None], call: int = _NO_CALL
    ) -> concurrent.futures.Future[None]:
        """Queues `run`. `call` is the number of the collective call that the work finishes."""
        work, earlier = _Work(call, locations, self._on_interrupt), _started.unfinished_at(locations)

        def finish() -> None:
            self._worker, failure = threading.current_thread(), None
            try:
                with contextlib.nullcontext() if self._peers is None else liveness.beating(self._peers.beat):
                    _wait_until_ended(earlier)
                    run()
            except BaseException as error:
                failure = work.failure = error
                self._failed.append(work)
                _with_failures.add(self)
                _log.error("save_async failed: %s", error)  # The program may not look at the future for a long time.
            work.ended.set()
            try:
                if failure is None:
                    work.set_result(None)
                else:
                    work.set_exception(failure)
            finally:
                work.called_back.set()

        exit_code.check_at_exit(_unseen_at_exit)
        self._executor = self._executor or concurrent.futures.ThreadPoolExecutor(1, "fmesh-save")
        self._executor.submit(finish)
        self._queued.append(work)
        for each in [each for each in self._queued if each.called_back.is_set]:
            with contextlib.suppress(ValueError):  # Another thread may be doing the same.
                self._queued.remove(each)
        _started.work.append(work)
        return work

    def wait_for(self, location: str) -> None:
        """Waits for this queue's work at `location`, from any thread. The queue's own thread must not call it."""
        wait_for(location)
        _wait_until_ended([work for work in self._queued if location in work.locations])

    def failures(self, location: str | None = None) -> list[FailedWork]:
        """Returns the failures that the ranks have not settled, at `location` or, if that is None, anywhere."""
        self._failed = [work for work in self._failed if not work.is_settled]
        found = [work for work in self._failed if location is None or location in work.locations]
        for work in () if self.is_own_thread else found:
            work.wait_for(work.called_back)  # A callback may be about to see the failure.
        return [FailedWork(work.call, Failure.of(work.failure), work.is_seen) for work in found if work.failure]

    def settle(self, calls: Sequence[int]) -> None:
        """Marks these calls as reported, including work that has failed on other ranks and is about to fail here."""
        for work in (*self._queued, *self._failed):
            work.is_settled |= work.call in calls

    def note_failure(self, location: str | None, failure: BaseException) -> None:
        """Records work that this rank failed to start. It fails on the other ranks too, and all must settle it."""
        work = _Work(_NO_CALL, [] if location is None else [location], self._on_interrupt)
        work.failure, work.is_seen = CheckpointError(str(failure)), True
        work.called_back.set()
        self._failed.append(work)

    def fail_at_once(self, call: int, failure: Exception) -> concurrent.futures.Future[None]:
        """Returns the future of work that has failed without being queued."""
        work = _Work(call, [], self._on_interrupt)
        work.failure = failure
        work.ended.set()
        work.set_exception(failure)
        work.called_back.set()
        self._failed.append(work)
        _with_failures.add(self)
        exit_code.check_at_exit(_unseen_at_exit)
        return work

    def take_unseen(self) -> list[BaseException]:
        """Returns the failures that this rank's program has not seen. The caller must raise them."""
        unseen = [work for work in self._failed if not (work.is_seen or work.is_settled)]
        for work in unseen:
            work.is_seen = True
        return [work.failure for work in unseen if work.failure]

    def drain(self) -> None:
        """Waits for all the work and its callbacks. The queue's own thread must not call it."""
        while waiting := [work for work in self._queued if not work.called_back.is_set]:
            waiting[-1].wait_for(waiting[-1].called_back)

    def stop(self) -> None:
        """Waits for all the work, and ends its thread. The failures remain to be taken."""
        self.drain()
        executor, self._executor, self._peers = self._executor, None, None
        if executor is not None:
            executor.shutdown()
        if all(work.is_seen or work.is_settled for work in self._failed):
            self.forget()


without_backend, local_without_backend = BackgroundQueue(), BackgroundQueue()


def _unseen_at_exit() -> list[BaseException]:
    for queue in list(_queues):
        queue.drain()
    return [failure for queue in list(_queues) for failure in queue.take_unseen()]


def _forget_in_child() -> None:
    for queue in list(_queues):
        queue.forget()
    _started.work.clear()


os.register_at_fork(after_in_child=_forget_in_child)
