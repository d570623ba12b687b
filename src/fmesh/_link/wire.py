"""The process groups between the ranks of two jobs. Both jobs count their ranks from 0, so here they go by *place*.

gloo carries the leaders' messages, and also the tensors unless both jobs have GPUs that NCCL can join.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import PrefixStore, Store

from fmesh._core.errors import CheckpointError
from fmesh._core.threads import Unanswered, call_within
from fmesh._job import messages
from fmesh._job.channel import Channel, ChannelBroken
from fmesh._job.connections import connect
from fmesh._link.door import Pair, store_for
from fmesh._mesh.rank_order import first_ranks
from fmesh._tensors.memory import as_tensor, memory_of
from fmesh._torch.nccl import PrivateNccl
from fmesh._transfer.mover import Addressed, Mover, Tensors
from fmesh._transfer.schedule import Schedule

_MOST_BYTES = 1 << 31
"""The limit on one message of a leader's."""
_LENGTH, _FIRST_PART = struct.Struct("<q"), 4096
"""gloo's receiver must know a size beforehand. So a message starts with a part of fixed size, which has its length."""


class LinkLost(CheckpointError):
    """The other job has died, frozen or closed its end."""


class Wire:
    """One rank's end. After any failure it is closed, which ends the waits of all its peers too."""

    def __init__(self, store: Store, name: str, pair: Pair, is_first: bool, place: int, timeout: timedelta) -> None:
        """`place` is this rank's among those of its own job."""
        self._name, self._timeout, self._size = name, timeout, pair.first.size + pair.second.size
        self._index, self._others_start = (place, pair.first.size) if is_first else (pair.first.size + place, 0)
        self._nccl: PrivateNccl | None = None
        self._mover = Mover(torch.device("cpu"))
        with self._watching():
            # gloo waits for addresses in this store, which must not hold up the program's own use of it.
            client = call_within(timeout.total_seconds(), lambda: connect(store_for(store, name)))
            self._store = PrefixStore(pair.prefix, client.store)
            self._channel = Channel(PrefixStore("gloo", self._store), first_ranks(self._size), self._index, timeout)

    @property
    def is_open(self) -> bool:
        return self._channel.is_open

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (ChannelBroken, RuntimeError, Unanswered) as error:
            self.close()
            is_late = isinstance(error, Unanswered) or "in time" in str(error) or "Timed out" in str(error)
            cause = (
                f"or their store has not answered within {self._timeout.total_seconds():g} s"
                if is_late
                else "has died or closed its end, or cannot be reached"
            )
            raise LinkLost(f"the other job on the link {self._name!r} {cause}. Make a new Link.") from error
        except BaseException:
            self.close()
            raise

    def connect(self, places: Sequence[int]) -> None:
        """Connects to these ranks of the other job, each of which must name this one too."""
        peers = [self._others_start + place for place in places]
        with self._watching():
            self._channel.run(lambda: self._channel.connect(peers, is_last=False))

    def prepare_for(self, places: Sequence[int]) -> None:
        """Makes ready to carry tensors to or from these ranks."""
        if self._nccl is None:
            self.connect(places)

    def use_nccl(self, device: torch.device) -> None:
        """All ranks of both jobs must call it."""

        def make() -> PrivateNccl:
            torch.cuda.set_device(device)  # Each thread has its own current GPU.
            return PrivateNccl(PrefixStore("nccl", self._store), self._index, self._size, device, self._timeout)

        with self._watching():
            self._nccl, self._mover = call_within(self._timeout.total_seconds(), make), Mover(device)

    def swap(self, message: object) -> Any:
        """Sends a message to the other job's leader, and returns the one that it sends. Only leaders call this."""
        data = messages.encode(message).encode()
        sent = (_LENGTH.pack(len(data)) + data).ljust(_FIRST_PART)

        def both_parts() -> bytes:
            first = self._exchange(sent[:_FIRST_PART], _FIRST_PART)
            if not 0 < (size := _LENGTH.unpack_from(first)[0]) < _MOST_BYTES:
                raise RuntimeError(f"a message claims {size} bytes.")
            rest = self._exchange(sent[_FIRST_PART:], max(_LENGTH.size + size - _FIRST_PART, 0))
            return (first + rest)[_LENGTH.size :][:size]

        with self._watching():
            text = self._channel.run(both_parts)
        try:
            return messages.decode(text.decode())
        except (ValueError, TypeError, LookupError) as error:
            self.close()
            raise LinkLost(f"cannot understand the other job: {error!r}. Use one fmesh in both.") from error

    def _exchange(self, data: bytes, expected: int) -> bytes:
        """Sends these bytes to the other leader, and receives so many. Either may be none."""
        channel, peer, into = self._channel, self._others_start, torch.empty(expected, dtype=torch.uint8, device="cpu")
        posted = [channel.receive(into, peer)] if expected else []
        posted += [channel.send(as_tensor(data), peer)] if data else []
        for each in posted:
            channel.wait(each)
        return bytes(memory_of(into)) if expected else b""

    def make_room(self, schedule: Schedule) -> None:
        self._mover.make_room(schedule)

    def carry(self, place_of: Callable[[int], int], schedule: Schedule, tensors: Tensors) -> int:
        """Runs a schedule, whose peers have the places that `place_of` gives. Returns the bytes that were received."""

        def post(receives: Sequence[Addressed], sends: Sequence[Addressed]) -> Callable[[], None]:
            receives, sends = (
                [(data, self._others_start + place_of(peer)) for data, peer in each] for each in (receives, sends)
            )
            with self._watching():
                wait = self._post_on_gloo(receives, sends) if self._nccl is None else self._nccl.post(receives, sends)
            return self._watching()(wait)

        self._mover.run(schedule, tensors, post)
        return schedule.bytes_received

    def _post_on_gloo(self, receives: Sequence[Addressed], sends: Sequence[Addressed]) -> Callable[[], None]:
        channel = self._channel
        posted = [*(channel.receive(*each) for each in receives), *(channel.send(*each) for each in sends)]

        def wait() -> None:
            for each in posted:
                channel.wait(each)

        return lambda: channel.run(wait)

    def close(self) -> None:
        nccl, self._nccl, self._mover = self._nccl, None, Mover(torch.device("cpu"))
        if hasattr(self, "_channel"):
            self._channel.close()
        if nccl is not None:
            nccl.close()
