"""Heartbeats, by which a background save tells a dead rank from a slow one, and a Link a dead job from a live one."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torch.distributed import DistError

from fmesh._core.errors import with_causes

BEAT = 1.5
"""The seconds between the heartbeats that go to the store."""
SILENCE = 6.0
"""The seconds without a heartbeat after which a rank counts as dead."""


@contextlib.contextmanager
def beating(beat: Callable[[], None]) -> Iterator[None]:
    """Calls `beat` periodically on a thread of its own. A short save ends before the first beat."""
    ended = threading.Event()

    def run() -> None:
        while not ended.wait(BEAT):
            beat()

    thread = threading.Thread(target=run, name="fmesh-beat", daemon=True)
    with contextlib.suppress(RuntimeError):  # The process may have no more threads, or is exiting.
        thread.start()
    try:
        yield
    finally:
        ended.set()
        if thread.is_alive():
            thread.join()


def tells_of_a_lost_rank(error: BaseException) -> bool:
    """Returns whether this error or a cause of it comes from a collective. gloo's errors have no class of their own."""
    return any(isinstance(each, DistError) or "gloo" in str(each).lower() for each in with_causes(error))
