"""Work in the background, kept in order: one thread's calls on one location take effect in the order they were made."""

import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable, Sequence

_log = logging.getLogger("fmesh")


class _Started(threading.local):
    """For each thread: a future's callback runs on the worker, and must not wait for what is queued behind it."""

    def __init__(self) -> None:
        self.work: list[tuple[Sequence[str], concurrent.futures.Future[None]]] = []


_started = _Started()


def _unfinished_at(locations: Sequence[str]) -> list[concurrent.futures.Future[None]]:
    _started.work = [pair for pair in _started.work if not pair[1].done()]
    return [future for places, future in _started.work if any(place in locations for place in places)]


def wait_for(location: str) -> None:
    """Waits for what this thread has started there, in any queue."""
    concurrent.futures.wait(_unfinished_at([location]))


class BackgroundQueue:
    """Runs one piece of work at a time, in order. Each Backend has one, and `without_backend` serves the rest."""

    def __init__(self) -> None:
        self._worker: concurrent.futures.ThreadPoolExecutor | None = None

    def start(self, locations: Sequence[str], run: Callable[[], None]) -> concurrent.futures.Future[None]:
        future: concurrent.futures.Future[None] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()  # A save that one rank cancelled would leave the others waiting.
        earlier = _unfinished_at(locations)

        def finish() -> None:
            try:
                concurrent.futures.wait(earlier)
                run()
            except BaseException as error:
                _log.error("save_async failed: %s", error)  # In case nobody looks at the future.
                future.set_exception(error)
            else:
                future.set_result(None)

        self._worker = self._worker or concurrent.futures.ThreadPoolExecutor(1, "fmesh-save")
        self._worker.submit(finish)
        _started.work.append((locations, future))
        return future

    def drain(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.shutdown()

    def forget(self) -> None:
        self._worker = None


without_backend = BackgroundQueue()


def _forget_in_child() -> None:
    without_backend.forget()
    _started.work.clear()


os.register_at_fork(after_in_child=_forget_in_child)
