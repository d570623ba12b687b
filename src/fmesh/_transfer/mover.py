"""Carries out a Schedule. Everything travels as bytes, through two buffers on the device or straight from its place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from fmesh._sharding.boxes import Box, box_shape
from fmesh._tensors.dtypes import TORCH_DTYPES
from fmesh._torch import cuda, foreach
from fmesh._transfer.schedule import Block, Copy, Message, Round, Schedule

_ALIGNMENT = 16


class Tensors(NamedTuple):
    """This rank's shards and its targets, by array number."""

    sources: Mapping[int, torch.Tensor]
    targets: Mapping[int, Sequence[torch.Tensor]]


Addressed: TypeAlias = tuple[torch.Tensor, int]
"""The bytes of a message, and the peer at its other end."""
Post: TypeAlias = Callable[[Sequence[Addressed], Sequence[Addressed]], Callable[[], None]]
"""A function that starts some receives and some sends as one batch, and returns a function that waits for them."""


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _most_bytes(rounds: Sequence[Sequence[Message]]) -> int:
    return max([sum([_padded(message.nbytes) for message in messages]) for messages in rounds], default=0)


def _cut(tensors: list[torch.Tensor], box: Box) -> list[torch.Tensor]:
    """Returns a view of the same box of each tensor. The tensors must have the same shape."""
    for dim, ((start, stop), size) in enumerate(zip(box, tensors[0].shape, strict=True)):
        if stop - start < size:
            tensors = [tensor.narrow(dim, start, stop - start) for tensor in tensors]
    return tensors


def _places(message: Message, buffer: torch.Tensor) -> Iterator[tuple[Block, Sequence[torch.Tensor]]]:
    """Yields each block, with a view of the message's buffer for each of the block's arrays."""
    start = 0
    for block in message.blocks:
        elements = buffer[start : start + block.nbytes].view(TORCH_DTYPES[block.dtype])
        yield block, elements.view(len(block.arrays), *box_shape(block.box)).unbind()
        start += block.nbytes


class Mover:
    """Runs schedules. It keeps its buffers between calls, since fresh pages cost more than the copy into them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._outbox = self._inbox = self._buffer(0)

    def make_room(self, schedule: Schedule) -> None:
        if (size := _most_bytes([each.sends for each in schedule.rounds])) > len(self._outbox):
            self._outbox = self._buffer(size)
        if (size := _most_bytes([each.receives for each in schedule.rounds])) > len(self._inbox):
            self._inbox = self._buffer(size)

    def _buffer(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def run(self, schedule: Schedule, tensors: Tensors, post: Post) -> None:
        # Inference engines make their weights in inference mode, and only there may they be written to.
        with torch.inference_mode():
            for each in schedule.rounds:
                self._round(each, tensors, post)
            _copy(schedule.refills, tensors)
        if self._device.type == "cuda":
            cuda.wait_for_copies(self._device)

    def _round(self, work: Round, tensors: Tensors, post: Post) -> None:
        receives, sends, to_unpack = [], [], []
        for message, buffer in _with_buffers(work.receives, self._inbox):
            blocks = [_cut([tensors.targets[n][b.slot] for n in b.arrays], b.box) for b in message.blocks]
            if (in_place := self._as_bytes(message, blocks)) is None:
                to_unpack.append((message, buffer, blocks))
            receives.append((buffer if in_place is None else in_place, message.peer))
        for message, buffer in _with_buffers(work.sends, self._outbox):
            blocks = [_cut([tensors.sources[n] for n in block.arrays], block.box) for block in message.blocks]
            if (in_place := self._as_bytes(message, blocks)) is None:
                for (_, places), boxes in zip(_places(message, buffer), blocks, strict=True):
                    foreach.copy_all(places, boxes)
            sends.append((buffer if in_place is None else in_place, message.peer))
        wait = post(receives, sends) if receives or sends else lambda: None
        _copy(work.copies, tensors)
        wait()
        for message, buffer, blocks in to_unpack:
            for (_, places), boxes in zip(_places(message, buffer), blocks, strict=True):
                foreach.copy_all(boxes, places)

    def _as_bytes(self, message: Message, blocks: Sequence[Sequence[torch.Tensor]]) -> torch.Tensor | None:
        """Returns the memory of a message that needs no buffer: a single box that is laid out just as it travels."""
        if len(blocks) > 1 or len(blocks[0]) > 1:
            return None
        box = blocks[0][0]
        is_plain = box.is_contiguous() and not (box.is_conj() or box.is_neg())
        fits = is_plain and box.device == self._device and box.dtype == TORCH_DTYPES[message.blocks[0].dtype]
        return box.as_strided((box.numel(),), (1,)).view(torch.uint8) if fits else None


def _with_buffers(messages: Sequence[Message], buffer: torch.Tensor) -> Iterator[tuple[Message, torch.Tensor]]:
    start = 0
    for message in messages:
        yield message, buffer[start : start + message.nbytes]
        start += _padded(message.nbytes)


def _copy(copies: Sequence[Copy], tensors: Tensors) -> None:
    for arrays, slot, piece, from_slot in copies:
        sources = [tensors.sources[n] if from_slot is None else tensors.targets[n][from_slot] for n in arrays]
        targets = [tensors.targets[number][slot] for number in arrays]
        foreach.copy_all(_cut(targets, piece.target), _cut(sources, piece.source))
