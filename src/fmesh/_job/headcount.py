"""How the leader learns from the store that all ranks have reached a point. The methods run on a connection's thread.

The store's server has one thread, and a request that it must answer costs it about three times as much as one that it
need not. A counter answers each rank, and wakes the leader at once. A tally answers none, but the leader has to look
at it again and again, which pays only in a large team.
"""

import abc
import os
import time

from fmesh._core import threads
from fmesh._job.connections import Client

LARGE_TEAM = 512
_FIRST_PAUSE = 0.002
_WAIT_AT_EXIT = 1.0

_watched: set["_Tally"] = set()
os.register_at_fork(after_in_child=_watched.clear)


class Headcount(abc.ABC):
    keys: tuple[str, ...]
    """What it leaves in the store, for the leader to delete."""

    @abc.abstractmethod
    def count_in(self, client: Client, rank: int) -> None:
        """Counts this rank, which must not have been counted before."""

    @abc.abstractmethod
    def wait(self, client: Client, seconds: float) -> bool:
        """Returns True once all ranks are counted or one has cut the wait short. The caller must have counted in."""

    @abc.abstractmethod
    def cut_short(self, client: Client) -> None:
        """Ends the leader's wait, also one that has not begun."""


def headcount(key: str, size: int) -> Headcount:
    return _Tally(key, size) if size >= LARGE_TEAM else _Counter(key, size)


class _Counter(Headcount):
    """A number, and a key that the last rank sets."""

    def __init__(self, key: str, size: int) -> None:
        self._size = size
        self.keys = self._number, self._full = key, f"{key}/full"

    def count_in(self, client: Client, rank: int) -> None:
        if client.store.add(self._number, 1) == self._size:
            self.cut_short(client)

    def wait(self, client: Client, seconds: float) -> bool:
        return client.get(self._full, seconds) is not None

    def cut_short(self, client: Client) -> None:
        client.store.set(self._full, "1")


class _Tally(Headcount):
    """A text to which each rank appends its number and a space."""

    def __init__(self, key: str, size: int) -> None:
        self._key, self._size, self.keys = key, size, (key,)
        self.deadline = 0.0

    def count_in(self, client: Client, rank: int) -> None:
        # The marks must differ, because a FileStore can take two equal appends for one (torch 2.11 to 2.16).
        client.store.append(self._key, f"{rank} ")

    def wait(self, client: Client, seconds: float) -> bool:
        start = time.monotonic()
        self.deadline = start + seconds
        _watched.add(self)
        try:
            while (marks := client.store.get(self._key)).count(b" ") < self._size and b"!" not in marks:
                if (now := time.monotonic()) >= self.deadline:
                    return False
                # The pauses grow with the wait, so that they lengthen it by a twentieth or so.
                time.sleep(min(max((now - start) / 20, _FIRST_PAUSE), threads.SLICE))
            return True
        finally:
            _watched.discard(self)

    def cut_short(self, client: Client) -> None:
        client.store.append(self._key, "!")


@threads.before_exit
def _stop_watching() -> None:
    """Ends the waits before the interpreter does, since a thread that then comes back from torch aborts the process."""
    for tally in list(_watched):
        tally.deadline = min(tally.deadline, time.monotonic() + _WAIT_AT_EXIT)
