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
        self.vain_waits = 0
        """How many calls have waited for another rank until the timeout, or until Ctrl-C."""
        self.running: dict[threading.Thread, object] = {}
        """The call that each thread is in."""

    def next_number(self) -> int:
        self._interrupts = 0  # The program has chosen to go on.
        return next(self._numbers)

    def stop_after(self, number: int, why: Failure) -> None:
        """The ranks are out of step from this call on."""
        self._out_of_step[number] = why

    def refusal_of(self, number: int) -> Failure | None:
        return next((why for last, why in list(self._out_of_step.items()) if last < number), None)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has none of the parent's threads and must leave its sockets alone."""
        return os.getpid() != self._pid

    def note_interrupt(self) -> None:
        self._interrupts = self.interrupts + 1

    def note_unwinding(self) -> None:
        """For a KeyboardInterrupt on its way out, which may have been noted already."""
        self._interrupts = max(self._interrupts, 1)

    @property
    def interrupts(self) -> int:
        """How often Ctrl-C has been pressed since the last call began, as far as fmesh has seen."""
        ends_the_script = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
        return max(self._interrupts, ends_the_script)
