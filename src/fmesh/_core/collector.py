"""Keeps Python's cycle collector out of loops that make many objects and no cycles."""

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For stretches that run only our own code.

    Growing the heap by a quarter starts a full collection, which with torch imported takes several times as
    long as a walk over 100,000 leaves. Only the main thread pauses, so that a background save cannot undo a
    `gc.disable()` of the program's own.
    """
    pauses = gc.isenabled() and threading.current_thread() is threading.main_thread()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()
