"""Keeps Python's cycle collector out of loops that make many objects and no cycles."""

import gc
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from fmesh._core.cleanup import with_cleanup

P = ParamSpec("P")
T = TypeVar("T")


def without_collector(call: Callable[P, T], /, *args: P.args, **options: P.kwargs) -> T:
    """Runs `call` with the collector paused. `call` must be fmesh's own code, and must wait for no other rank.

    Growing the heap by a quarter starts a full collection, which with torch imported takes several times as long as a
    walk over 100,000 leaves. Only the main thread pauses, so that a background save cannot undo a `gc.disable()` of the
    program's own.
    """
    if not gc.isenabled() or threading.current_thread() is not threading.main_thread():
        return call(*args, **options)

    def paused() -> T:
        gc.disable()
        return call(*args, **options)

    return with_cleanup(paused, gc.enable)
