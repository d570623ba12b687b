"""The order of one Backend's collective calls. The ranks pair their calls by counting them."""

import enum
import itertools
import os
import threading

from fmesh._job.failures import Failure
from fmesh._job.peers import Peers


class Patience(enum.IntEnum):
    """What Ctrl-C has left of the will to wait for other ranks in the background."""

    FULL = 0
    FOR_STARTED_CALLS = 1
    """A call that all ranks have entered goes on."""
    NONE = 2


class CallSequence:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._numbers = itertools.count()
        self._pid = os.getpid()
        self.timeouts = 0
        """How many calls have waited in vain."""
        self.out_of_step: Failure | None = None
        """Once it is set, every call is refused."""
        self.patience = Patience.FULL
        self.running: dict[threading.Thread, object] = {}
        """The call that each thread is in."""

    def next_number(self) -> int:
        return next(self._numbers)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has none of the parent's threads and must leave its sockets alone."""
        return os.getpid() != self._pid

    def lose_patience(self) -> None:
        self.patience = Patience(min(self.patience + 1, Patience.NONE))
