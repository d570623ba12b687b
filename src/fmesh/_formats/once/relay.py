"""Moves one rank's cells: it reads or receives each, sends it on, and yields it, with many under way at once.

All ranks take their cells in one order. So the first cell that is unfinished anywhere has been posted at both ends of
each of its messages, and no ranks can wait for each other in a circle.
"""

import collections
import functools
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import torch

from fmesh._core.threads import Helper, Task
from fmesh._formats.once.plan import Cell
from fmesh._job.channel import Channel, Posted
from fmesh._storage.batch import read_into
from fmesh._storage.spans import File
from fmesh._tensors.memory import memory_of

_MOST_COMING, _MOST_LEAVING = 12, 4
"""With cells of 4 MiB, the buffers take 64 MiB."""
_READS_AT_ONCE = 8


class _Coming(NamedTuple):
    cell: Cell
    buffer: torch.Tensor
    arrival: Task[None] | Posted


def peers_of(cells: Sequence[Cell]) -> set[int]:
    return {peer for cell in cells for peer in (cell.sender, *cell.receivers) if peer is not None}


def relayed(
    channel: Channel, cells: Sequence[Cell], file_at: Callable[[str], File]
) -> Generator[tuple[Cell, memoryview], None, None]:
    """The bytes of a cell are valid until the next is asked for. Ending early closes the channel."""
    room = max([cell.stop - cell.start for cell in cells], default=0)
    waiting, coming, free = collections.deque(cells), collections.deque[_Coming](), list[torch.Tensor]()
    leaving = collections.deque[tuple[torch.Tensor, list[Posted]]]()
    waiter, readers = Helper("fmesh-channel"), collections.deque[Helper]()

    def wait_for(messages: Sequence[Posted]) -> None:
        for posted in messages:
            waiter.start(functools.partial(channel.wait, posted)).result()

    def start(cell: Cell) -> _Coming:
        buffer = free.pop() if free else torch.empty(room, dtype=torch.uint8, device="cpu")
        data = buffer[: cell.stop - cell.start]
        if cell.sender is not None:
            return _Coming(cell, buffer, channel.receive(data, cell.sender))
        readers.append(Helper("fmesh-read") if len(readers) < _READS_AT_ONCE else readers.popleft())
        read = functools.partial(read_into, file_at(cell.file), cell.start, [memory_of(data)])
        return _Coming(cell, buffer, readers[-1].start(read))

    try:
        while waiting or coming:
            while waiting and len(coming) < _MOST_COMING:
                coming.append(start(waiting.popleft()))
            cell, buffer, arrival = coming.popleft()
            if isinstance(arrival, Task):
                arrival.result()
            else:
                wait_for([arrival])
            data = buffer[: cell.stop - cell.start]
            leaving.append((buffer, [channel.send(data, receiver) for receiver in cell.receivers]))
            yield cell, memory_of(data)
            while len(leaving) > (_MOST_LEAVING if waiting or coming else 0):
                buffer, sent = leaving.popleft()
                wait_for(sent)
                free.append(buffer)
    except BaseException:
        channel.close()
        raise
    finally:
        for helper in (waiter, *readers):
            helper.stop()
        for helper in (waiter, *readers):
            helper.join()
