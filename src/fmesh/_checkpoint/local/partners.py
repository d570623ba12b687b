"""Which host keeps the copy of which rank's file, as a pure plan, and the copying itself."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmesh._formats.file_names import data_file
from fmesh._formats.once.plan import CELL, Hosts
from fmesh._job.channel import Channel, Neighbours, neighbours_of
from fmesh._mesh import rank_order
from fmesh._storage.batch import read_into
from fmesh._storage.local_folder import LocalFolder
from fmesh._storage.spans import File
from fmesh._tensors.memory import as_tensor, memory_of


def copiers_of(hosts: Hosts) -> dict[int, int]:
    """Returns the rank that writes the copy of each rank's file. On one host there is none.

    The hosts form a ring, so any number of them will do. It is ordered by size, so that most partners are alike.
    """
    ring = sorted(hosts, key=len) if len(hosts) > 1 else []
    pairs = itertools.pairwise([*ring, *ring[:1]])
    return {rank: copier for own, other in pairs for rank, copier in zip(own, itertools.cycle(other))}


class Partners(NamedTuple):
    """One rank's part in the plan."""

    send_to: Sequence[int]
    receive_from: Sequence[int]
    tidies: bool
    """Whether this is its host's first rank, which prepares the folder and writes the manifest."""
    files_on_host: Sequence[int]
    tree: Neighbours
    """The ranks that pass the manifest on, from the leader to the first rank of each host."""

    def peers(self) -> set[int]:
        return {*self.send_to, *self.receive_from, *self.tree.parents, *self.tree.children}


def partners_of(rank: int, hosts: Hosts) -> Partners:
    copiers, own = copiers_of(hosts), set(next(ranks for ranks in hosts if rank in ranks))
    return Partners(
        send_to=[copiers[rank]] if copiers else [],
        receive_from=[each for each, copier in copiers.items() if copier == rank],
        tidies=rank == min(own),
        files_on_host=[*own, *(each for each, copier in copiers.items() if copier in own)],
        tree=neighbours_of(rank, rank_order.listed([ranks[0] for ranks in hosts])),
    )


def _swap_sizes(channel: Channel, size: int, send_to: Sequence[int], receive_from: Sequence[int]) -> list[int]:
    own, *theirs = torch.tensor([size] * (1 + len(receive_from)), device="cpu").unbind()
    for posted in [*map(channel.receive, theirs, receive_from), *(channel.send(own, peer) for peer in send_to)]:
        channel.wait(posted)
    return list(map(int, theirs))


def swap_files(
    channel: Channel, partners: Partners, folder: LocalFolder, generation: str, rank: int, size: int
) -> None:
    """Sends this rank's file of `size` bytes, and writes those that it receives, byte for byte. 0 means no file.

    In each round a rank posts all its messages before it waits for any, so no ranks can wait in a circle.
    """
    own = File(folder, data_file(generation, rank), size)
    sizes = _swap_sizes(channel, size, partners.send_to, partners.receive_from)
    outbox, *inboxes = torch.empty(1 + len(sizes), min(CELL, max([size, *sizes])), dtype=torch.uint8, device="cpu")
    with contextlib.ExitStack() as stack:
        incoming = []
        for peer, length, inbox in zip(partners.receive_from, sizes, inboxes, strict=True):
            if length:
                incoming.append((peer, length, inbox, stack.enter_context(folder.create(data_file(generation, peer)))))
            else:
                folder.delete(data_file(generation, peer))
        for start in range(0, max([size, *sizes]), CELL):
            arriving = [(peer, box[: length - start], out) for peer, length, box, out in incoming if length > start]
            posted = [channel.receive(data, peer) for peer, data, _ in arriving]
            for peer in partners.send_to if size > start else ():
                read_into(own, start, [memory_of(data := outbox[: size - start])])
                posted.append(channel.send(data, peer))
            for each in posted:
                channel.wait(each)
            for _, data, output in arriving:
                output.write(memory_of(data))


def pass_down(channel: Channel, tree: Neighbours, text: bytes) -> bytes:
    """Returns the text of the first rank of the tree, on each of its ranks."""
    for parent in tree.parents:
        data = torch.empty(_swap_sizes(channel, 0, (), [parent])[0], dtype=torch.uint8, device="cpu")
        channel.wait(channel.receive(data, parent))
        text = bytes(memory_of(data))
    _swap_sizes(channel, len(text), tree.children, ())
    for posted in [channel.send(data, child) for data in [as_tensor(text)] for child in tree.children]:
        channel.wait(posted)
    return text
