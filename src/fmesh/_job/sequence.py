"""The order of one Backend's collective calls. The ranks pair their calls by counting them."""

import itertools
import os
import sys
import threading

from fmesh._job.failures import Failure
from fmesh._job.peers import Peers


class CallSequence:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._numbers = itertools.count()
        self._pid = os.getpid()
        self._out_of_step: dict[int, Failure] = {}
        self._interrupts = 0
        self._unwinding: BaseException | None = None
        self.vain_waits = 0
        """How many calls have waited for another rank until the timeout, or until Ctrl-C."""
        self.running: dict[threading.Thread, object] = {}
        """The call that each thread is in."""

    def next_number(self) -> int:
        self._interrupts = 0  # A new call means that the program has chosen to go on after Ctrl-C.
        return next(self._numbers)

    def stop_after(self, number: int, why: Failure) -> None:
        """Refuses every call after this one, because the ranks are out of step."""
        self._out_of_step[number] = why

    def refusal_of(self, number: int) -> Failure | None:
        return next((why for last, why in list(self._out_of_step.items()) if last < number), None)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has none of the parent's threads and must leave its sockets alone."""
        return os.getpid() != self._pid

    def note_interrupt(self) -> None:
        self._interrupts = self.interrupts + 1

    def note_unwinding(self, error: BaseException | None) -> None:
        """Records the exception that is closing the Backend, without counting a KeyboardInterrupt twice."""
        self._unwinding = error
        self._interrupts = max(self._interrupts, isinstance(error, KeyboardInterrupt))

    @property
    def unwinding(self) -> BaseException | None:
        """The exception that is closing the Backend, or that has ended the script."""
        return self._unwinding or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))

    @property
    def interrupts(self) -> int:
        """How often Ctrl-C has been pressed since the last call began, as far as fmesh has seen."""
        return max(self._interrupts, isinstance(self.unwinding, KeyboardInterrupt))
