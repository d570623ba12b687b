"""Cleaning up in a way that Ctrl-C cannot cut short."""

import traceback
from collections.abc import Callable
from typing import TypeVar

from fmesh._core.errors import with_causes

T = TypeVar("T")


def with_cleanup(action: Callable[[], T], cleanup: Callable[[], None]) -> T:
    """Runs `action`, and then `cleanup` whatever happens. Cleaning up twice must be harmless.

    A KeyboardInterrupt can strike inside a `finally` or an `__exit__` too, so an interrupted cleanup runs again.
    """
    try:
        result = action()
        cleanup()
        return result
    except BaseException:
        try:
            cleanup()
        except BaseException:
            cleanup()
            raise
        raise


def forget_locals(error: BaseException) -> None:
    """Keeps an error that is stored, and its causes, from holding on to the variables of frames that have ended."""
    for each in with_causes(error):
        traceback.clear_frames(each.__traceback__)
