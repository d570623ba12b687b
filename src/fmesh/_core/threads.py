"""Threads for blocking calls, so that the caller keeps its deadline and its signal handlers, or waits for many at once.

The calls of torch's store ignore signals, and if its host is frozen they ignore their timeout too, `clone` included.
Python's executor would not do: it refuses work from an `atexit` hook, and at exit it waits for such a call for ever.
"""

import atexit
import contextlib
import functools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

A = TypeVar("A")
T = TypeVar("T")

SLICE = 0.1
"""The longest single wait, in seconds. A signal that lands on another thread does not wake the main one."""
_AT_EXIT = 2.0

_wakers: list[Callable[[], None]] = []
_unfinished: set["Task[Any]"] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


class Unanswered(Exception):
    """A task was still running at its deadline."""


class Task(Generic[T]):
    """One call, whose result another thread may wait for."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._calls = [call]
        self._outcomes: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()

    def run(self) -> None:
        outcome: tuple[T] | BaseException
        try:
            outcome = (self._calls.pop()(),)
        except BaseException as error:
            outcome = error
        _unfinished.discard(self)
        self._outcomes.put(outcome)

    def result(self, deadline: float = math.inf, check: Callable[[], None] = lambda: None) -> T:
        """Waits for the result until `deadline` on the monotonic clock. It calls `check` meanwhile, which may raise."""
        while True:
            try:
                outcome = self._outcomes.get(timeout=SLICE)
                break
            except queue.Empty:
                pass
            if time.monotonic() > deadline:
                raise Unanswered
            check()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]


class Helper:
    """One thread, which runs tasks in order. If the thread cannot start, `start` runs each task itself."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        with contextlib.suppress(RuntimeError):  # The process may have no more threads, or is exiting.
            self._thread.start()

    def start(self, call: Callable[[], T]) -> Task[T]:
        task = Task(call)
        if self._thread.is_alive():
            _unfinished.add(task)
            self._tasks.put(task)
        else:
            task.run()
        return task

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            task.run()

    def stop(self) -> None:
        """Makes the thread end once it has run the tasks that are already queued."""
        self._tasks.put(None)

    def join(self, deadline: float | None = None) -> None:
        if self._thread.is_alive():
            left = None if deadline is None else min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
            self._thread.join(left)


def call_within(seconds: float, call: Callable[[], T]) -> T:
    """Runs `call` on a thread of its own. After Unanswered or an interrupt, that thread is left running."""
    helper = Helper("fmesh-call")
    try:
        result = helper.start(call).result(time.monotonic() + seconds)
    finally:
        helper.stop()
    helper.join(time.monotonic() + seconds)
    return result


def map_in_threads(f: Callable[[A], T], items: Sequence[A], at_once: int) -> list[T]:
    """Maps `f` over the items, so many at a time. After a failure, the items that have not begun are left out."""
    helpers, results = [Helper("fmesh-map") for _ in items[:at_once]], list[T]()
    try:
        for start in range(0, len(items), at_once):
            calls = [functools.partial(f, item) for item in items[start : start + at_once]]
            results += [task.result() for task in list(map(Helper.start, helpers, calls))]
    finally:
        for helper in helpers:
            helper.stop()
    return results


def before_exit(wake: Callable[[], None]) -> Callable[[], None]:
    """Registers a function that is called at exit to make waiting tasks end."""
    _wakers.append(wake)
    return wake


@atexit.register
def _let_tasks_finish() -> None:
    """Waits a moment for all tasks, since a thread that comes back from torch during shutdown aborts the process."""
    for wake in _wakers:
        wake()
    deadline = time.monotonic() + _AT_EXIT
    while _unfinished and time.monotonic() < deadline:
        time.sleep(0.005)
