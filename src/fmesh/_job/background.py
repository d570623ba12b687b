"""The saves that run in the background, so that one thread's calls on one path take effect in their order."""

import concurrent.futures
import functools
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

_log = logging.getLogger("fmesh")


class _Started(threading.local):
    """For each thread: a future's callback runs on the worker, and must not wait for what is queued behind it."""

    def __init__(self) -> None:
        self.saves: list[tuple[Path | None, concurrent.futures.Future[None]]] = []


_started = _Started()
# Saves without a Backend queue here, as those with one do in their Backend.
local_worker = functools.cache(lambda: concurrent.futures.ThreadPoolExecutor(1, "fmesh-save"))


def _forget() -> None:
    local_worker.cache_clear()
    _started.saves.clear()


os.register_at_fork(after_in_child=_forget)


def _saves_to(directory: Path | None) -> list[concurrent.futures.Future[None]]:
    _started.saves = [pair for pair in _started.saves if not pair[1].done()]
    return [future for place, future in _started.saves if place == directory]


def wait_for(directory: Path | None) -> None:
    concurrent.futures.wait(_saves_to(directory))


def start(
    worker: concurrent.futures.Executor, directory: Path | None, run: Callable[[], None]
) -> concurrent.futures.Future[None]:
    future: concurrent.futures.Future[None] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()  # A save that one rank cancelled would leave the others waiting.
    earlier = _saves_to(directory)

    def finish() -> None:
        try:
            concurrent.futures.wait(earlier)
            run()
        except BaseException as error:
            _log.error("save_async failed: %s", error)  # In case nobody looks at the future.
            future.set_exception(error)
        else:
            future.set_result(None)

    worker.submit(finish)
    _started.saves.append((directory, future))
    return future
