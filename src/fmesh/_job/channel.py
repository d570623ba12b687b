"""`Channel`: a gloo group of fmesh's own, which carries host memory from one rank to another.

torch's registry does not know it, and no other code uses it. So any thread may use it beside training's collectives,
and a part of a job can have one. A pair of ranks is connected only when it is first used, so it scales to any world.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch.distributed import Store

from fmesh._core import threads
from fmesh._core.errors import FmeshError
from fmesh._job.connections import SLACK
from fmesh._job.messages import digest
from fmesh._mesh.rank_order import RankOrder
from fmesh._torch import groups

T = TypeVar("T")

CONNECTING = timedelta(seconds=60)
"""The longest wait for a connection. Ranks connect only after they have met, so a longer wait would be in vain."""
_FAN_OUT = 8
_UNUSED_TAG = 1 << 30

_open: weakref.WeakSet["Channel"] = weakref.WeakSet()
os.register_at_fork(after_in_child=_open.clear)


class ChannelBroken(FmeshError):
    """A peer has died, frozen or given up. `ranks` has that peer, which may only have passed on another's failure."""


class Posted(NamedTuple):
    """A send or a receive that is under way."""

    work: Any
    peer: int


class Neighbours(NamedTuple):
    """A rank's place in a shallow tree of ranks. The first rank has no parent."""

    parents: Sequence[int]
    children: Sequence[int]


def neighbours_of(rank: int, ranks: RankOrder) -> Neighbours:
    """A rank that is not among `ranks` has none."""
    if (place := ranks.position(rank)) is None:
        return Neighbours((), ())
    below = range(place * _FAN_OUT + 1, min((place + 1) * _FAN_OUT + 1, len(ranks)))
    return Neighbours([ranks[(place - 1) // _FAN_OUT]] if place else [], [ranks[each] for each in below])


def _one_byte() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


class Channel:
    """Messages between two ranks arrive in order. A failure closes the channel, and so spreads to all who wait."""

    _group: Any

    def __init__(self, store: Store, ranks: RankOrder, rank: int, timeout: timedelta) -> None:
        self._store, self._ranks, self._rank, self._timeout = store, ranks, rank, timeout
        self._connected: set[int] = set()
        self._connecting, self._group = min(timeout, CONNECTING), None
        place, size = self._place_of(rank), len(ranks)
        try:
            self._group = self._using_store(lambda: groups.private_gloo(store, place, size, self._connecting))
        except RuntimeError as error:
            raise ChannelBroken(f"gloo cannot make a group: {str(error).splitlines()[0].rstrip('.')}.") from error
        _open.add(self)

    @property
    def is_open(self) -> bool:
        return self._group is not None

    def _place_of(self, rank: int) -> int:
        if (place := self._ranks.position(rank)) is None:
            raise ValueError(f"rank {rank} is not one of this channel's.")
        return place

    def connect(self, peers: Iterable[int], *, is_last: bool = True) -> None:
        """Connects to all the ranks that this one will talk to. Each of them must name this rank too.

        All ranks take their pairs in one order, so that none waits in a circle. It is random, so that queues are short.
        After the last call, this rank's address leaves the store.
        """
        for peer in sorted(set(peers) - self._connected, key=lambda peer: digest(sorted([self._rank, peer]))):
            greetings = self._using_store(functools.partial(self._greet, peer))
            self._connected.add(peer)
            for posted in greetings:
                self.wait(posted, self._connecting)
        with contextlib.suppress(RuntimeError):  # A store that is written in Python may be unable to delete.
            if is_last:
                self._using_store(lambda: self._store.delete_key(groups.gloo_address_key(self._place_of(self._rank))))

    def _greet(self, peer: int) -> tuple[Posted, Posted]:
        """The first message to a peer looks up its address in the store."""
        return self.receive(_one_byte(), peer), self.send(_one_byte(), peer)

    def _using_store(self, action: Callable[[], T]) -> T:
        """gloo would wait for ever for a store whose host is frozen."""
        try:
            return threads.call_within(self._connecting.total_seconds() + SLACK, action)
        except threads.Unanswered:
            self.close()
            raise ChannelBroken("the store or a peer did not answer in time, so the ranks cannot connect.") from None

    def send(self, data: torch.Tensor, peer: int, tag: int = 0) -> Posted:
        with self._talking_to(peer) as group:
            return Posted(group.send([data], self._place_of(peer), tag), peer)

    def receive(self, into: torch.Tensor, peer: int, tag: int = 0) -> Posted:
        with self._talking_to(peer) as group:
            return Posted(group.recv([into], self._place_of(peer), tag), peer)

    def wait(self, posted: Posted, timeout: timedelta | None = None) -> None:
        """gloo's wait ignores signals, so the main thread calls this only through `run`."""
        with self._talking_to(posted.peer):
            posted.work.wait(timeout or self._timeout)

    def run(self, action: Callable[[], T]) -> T:
        """Runs `action` on a thread of its own. If it fails, or Ctrl-C ends the wait for it, the channel is closed."""
        helper = threads.Helper("fmesh-channel")
        try:
            return helper.start(action).result()
        except BaseException:
            self.close()
            raise
        finally:
            helper.stop()
            helper.join()

    @contextlib.contextmanager
    def _talking_to(self, peer: int) -> Iterator[Any]:
        if (group := self._group) is None:
            raise ChannelBroken(f"the connection to rank {peer} has been closed.", ranks=[peer])
        try:
            yield group
        except RuntimeError as error:
            self.close()
            if "Timed out" in str(error):
                raise ChannelBroken(f"rank {peer} did not answer in time.", ranks=[peer]) from error
            raise ChannelBroken(f"the connection to rank {peer} has failed or closed.", ranks=[peer]) from error

    def close(self) -> None:
        """Ends every wait on this channel, here and on the peers. What is still on its way is lost."""
        group, self._group = self._group, None
        _open.discard(self)
        # gloo has no call for this, but it closes all of a group's connections when one wait times out.
        for peer in list(self._connected) if group is not None else ():
            with contextlib.suppress(RuntimeError):
                group.recv([_one_byte()], self._place_of(peer), _UNUSED_TAG).wait(timedelta(milliseconds=1))


@threads.before_exit
def _close_all() -> None:
    for channel in list(_open):
        channel.close()
