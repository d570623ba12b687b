"""Counts signals in place of their usual handlers, so that a run can save before it stops."""

import os
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from fmesh._core.text import brief
from fmesh._torch.workers import is_forking_a_worker

_active: list["SignalCounter"] = []
_replaced: dict[int, Any] = {}
"""The handler that each signal had before."""


def as_signals(given: object) -> list[int]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise TypeError(f"signals must be a list such as [signal.SIGTERM], but got {brief(given)}.")
    numbers, allowed = list(given), signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    if odd := [each for each in numbers if not isinstance(each, int) or each not in allowed]:
        raise ValueError(f"signals must be ones that a process can catch, as signal.SIGTERM is, but got {brief(odd)}.")
    return sorted(set(map(int, numbers)))


class SignalCounter:
    """Several may be installed at once, and each hears its own signals."""

    def __init__(self) -> None:
        self.count = 0
        self.numbers: Sequence[int] = ()

    def install(self, numbers: Sequence[int]) -> None:
        if numbers and threading.current_thread() is not threading.main_thread():
            raise ValueError("Python handles signals only in the main thread, so make the Trigger there.")
        self.numbers = numbers
        _active.append(self)
        for number in numbers:
            if (handler := signal.getsignal(number)) is None:
                raise ValueError(f"signal {number} has a handler from outside Python, which could not be put back.")
            if handler is not _count:
                _replaced[number] = signal.signal(number, _count)

    def put_back(self) -> None:
        """A handler that the program has installed meanwhile stays."""
        if self in _active:
            _active.remove(self)
        for number in set(self.numbers).difference(*(each.numbers for each in _active)):
            if number in _replaced and signal.getsignal(number) is _count:
                signal.signal(number, _replaced.pop(number))


def _count(number: int, frame: object) -> None:
    for counter in _active:
        counter.count += number in counter.numbers


def _in_forked_child() -> None:
    """A child is no rank, so it gets the old handlers. Otherwise `Process.terminate` would not end it."""
    numbers = {number for counter in _active for number in counter.numbers}
    for counter in list(_active):
        counter.put_back()
    if numbers and is_forking_a_worker():
        _heed_only_the_parent(numbers)


def _heed_only_the_parent(numbers: set[int]) -> None:
    """torchrun and Slurm signal a rank's children too. A worker that died of that would end the run before it saved."""
    if sys.platform != "linux":  # macOS cannot tell who sent a signal.
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def watch() -> None:
        while True:
            info = signal.sigwaitinfo(numbers)
            if (info.si_pid == parent and info.si_signo == signal.SIGTERM) or os.getppid() != parent:
                os._exit(0)

    threading.Thread(target=watch, name="fmesh-signals", daemon=True).start()


os.register_at_fork(after_in_child=_in_forked_child)
