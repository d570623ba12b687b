"""Makes the process exit with code 1 if a call has failed after it returned, and the program never heard of it."""

import ctypes
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Sequence
from multiprocessing.context import SpawnProcess
from typing import TypeAlias

FindUnseen: TypeAlias = Callable[[], Sequence[BaseException]]

_LAST = -1000


def check_at_exit(find: FindUnseen) -> None:
    _register(find, os.getpid())


@functools.cache
def _register(find: FindUnseen, pid: int) -> None:
    """Registers the check once per process. Unlike `atexit`, this works in a child that `multiprocessing` forked."""
    multiprocessing.util.Finalize(None, _check, (find,), exitpriority=_LAST)


def _check(find: FindUnseen) -> None:
    if not (failures := find()):
        return
    for failure in failures:
        print(f"fmesh: exiting with code 1, since a call failed and nobody looked: {failure}", file=sys.stderr)
    # Python offers an exit hook no way to change the code, so the C library's own exit has to do it.
    libc = ctypes.CDLL(None)
    if not _is_forked_child():
        # This runs once Python has shut down in full, so the program's other hooks and its open files lose nothing.
        libc["__cxa_atexit"](libc["_Exit"], ctypes.c_void_p(1), None)
    else:
        # A forked child ends next in any case, without Python's shutdown or the C library's hooks.
        sys.stdout.flush()
        sys.stderr.flush()
        libc["_Exit"](1)


def _is_forked_child() -> bool:
    process = multiprocessing.current_process()
    if type(process) is multiprocessing.Process:  # The process was started with the default start method.
        return multiprocessing.get_start_method() != "spawn"
    return multiprocessing.parent_process() is not None and not isinstance(process, SpawnProcess)
