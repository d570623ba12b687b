"""Work in the background, kept in order: one thread's calls on one location take effect in the order they were made."""

import concurrent.futures
import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence

from fmesh._core.errors import CheckpointError
from fmesh._job.helpers import SLICE

_log = logging.getLogger("fmesh")


class _Flag:
    """Like an Event, but a signal handler may wait for it while the code that it interrupted is waiting too."""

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
    """It cannot be cancelled, since that would leave the other ranks waiting."""

    def __init__(self, locations: Sequence[str], on_interrupt: Callable[[], None]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.locations, self._on_interrupt, self._pid = locations, on_interrupt, os.getpid()
        self.ended = _Flag()
        self.called_back = _Flag()
        self.failure: BaseException | None = None
        self.is_seen = False
        """Whether the program has been told how it ended."""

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


class _Started(threading.local):
    """For each thread: a future's callback runs on the worker, and must not wait for what is queued behind it."""

    def __init__(self) -> None:
        self.work: list[_Work] = []

    def unfinished_at(self, locations: Sequence[str]) -> list[_Work]:
        self.work = [work for work in self.work if not work.ended.is_set]
        return [work for work in self.work if any(location in locations for location in work.locations)]


_started = _Started()
_queues: weakref.WeakSet["BackgroundQueue"] = weakref.WeakSet()


def _wait_until_ended(all_work: Iterable[_Work]) -> None:
    for work in all_work:
        work.wait_for(work.ended)


def wait_for(location: str) -> None:
    """Waits for what this thread has started there, in any queue."""
    _wait_until_ended(_started.unfinished_at([location]))


class BackgroundQueue:
    """Runs one piece of work at a time, in order. Each Team has one, and `without_backend` serves the rest."""

    def __init__(self, on_interrupt: Callable[[], None] = lambda: None) -> None:
        """`on_interrupt` is called when Ctrl-C ends a wait for the work."""
        self._on_interrupt = on_interrupt
        self.forget()
        _queues.add(self)

    def forget(self) -> None:
        self._executor: concurrent.futures.ThreadPoolExecutor | None = None
        self._worker: threading.Thread | None = None
        self._queued: list[_Work] = []
        self._watched: dict[str, _Work] = {}

    @property
    def unfinished(self) -> int:
        return sum(not work.ended.is_set for work in self._queued)

    @property
    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._worker

    def start(
        self, locations: Sequence[str], run: Callable[[], None], *, watch: str | None = None
    ) -> concurrent.futures.Future[None]:
        """Work that is watched under a name reports its failure to `take_failure`, or else to `close`."""
        work, earlier = _Work(locations, self._on_interrupt), _started.unfinished_at(locations)

        def finish() -> None:
            self._worker, failure = threading.current_thread(), None
            try:
                _wait_until_ended(earlier)
                run()
            except BaseException as error:
                failure = work.failure = error
                _log.error("save_async failed: %s", error)  # In case nobody looks at the future.
            work.ended.set()
            try:
                if failure is None:
                    work.set_result(None)
                else:
                    work.set_exception(failure)
            finally:
                work.called_back.set()

        self._executor = self._executor or concurrent.futures.ThreadPoolExecutor(1, "fmesh-save")
        self._executor.submit(finish)
        self._queued.append(work)
        for each in [each for each in self._queued if each.called_back.is_set]:
            with contextlib.suppress(ValueError):  # Another thread may be doing the same.
                self._queued.remove(each)
        _started.work.append(work)
        if watch is not None:
            self._watched[watch] = work
        return work

    def take_failure(self, name: str) -> BaseException | None:
        """Waits for the work that is watched under this name. Not for the queue's own thread."""
        if (work := self._watched.get(name)) is None:
            return None
        work.wait_for(work.ended)
        self._watched.pop(name, None)
        return work.failure

    def keep_failure(self, name: str, failure: BaseException) -> None:
        """For the next `take_failure`. The program has seen it."""
        work = self._watched[name] = _Work([], self._on_interrupt)
        work.failure, work.is_seen = failure, True
        work.ended.set()

    def drain(self) -> None:
        """Waits for all the work, and for its callbacks. Not for the queue's own thread."""
        while waiting := [work for work in self._queued if not work.called_back.is_set]:
            waiting[-1].wait_for(waiting[-1].called_back)

    def close(self) -> list[BaseException]:
        """Returns the failures of watched work that nobody has seen."""
        self.drain()
        executor = self._executor
        unseen = [work.failure for work in self._watched.values() if work.failure and not work.is_seen]
        self.forget()
        if executor is not None:
            executor.shutdown()
        return unseen


without_backend = BackgroundQueue()


def _forget_in_child() -> None:
    for queue in list(_queues):
        queue.forget()
    _started.work.clear()


os.register_at_fork(after_in_child=_forget_in_child)
