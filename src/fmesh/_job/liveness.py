"""Signs of life during a background save, by which a job that is failing tells a dead rank from a slow one."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torch.distributed import DistError

BEAT = 1.5
"""In seconds: how often a rank with an open background save tells the store that it lives."""
SILENCE = 6.0
"""In seconds: how long it must have missed that to count as dead."""


@contextlib.contextmanager
def beating(beat: Callable[[], None]) -> Iterator[None]:
    """Calls `beat` now and then, on a thread of its own. A short save never gets that far."""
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
    """Whether this error, or one that led to it, comes from a collective. gloo's have no class of their own."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return any(isinstance(each, DistError) or "gloo" in str(each).lower() for each in chain)
