"""Boxes of arrays that lie in a file as their plain row-major bytes.

Where they are checksummed, a read always covers whole blocks, so that every byte of a tensor has been verified.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.progress import Progress
from fmesh._formats.source import Read
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import Box, Shape, box_shape, boxes_in, moved_into, row_major_stride, slices
from fmesh._sharding.pieces import ShardPiece, pieces_of
from fmesh._storage.batch import read_spans
from fmesh._storage.interface import ReadLimits
from fmesh._storage.spans import File
from fmesh._tensors.memory import copy_elements, is_dense, memory_of

BLOCK = 256 << 10
"""Each array's bytes are checksummed in blocks of this size, counted from its start."""


class Checksums(Protocol):
    def matches(self, number: int, offset: int, block: memoryview) -> bool:
        """Returns whether the file's block of this number, which lies at this offset, is as it was written."""


class RawArray(NamedTuple):
    file: File
    name: str
    offset: int
    size: int
    checksums: Checksums | None = None
    first_block: int = 0

    @property
    def block(self) -> int:
        """The size of a block, at whose multiples reads start and end."""
        return 1 if self.checksums is None else BLOCK

    def verify(self, offset: int, data: memoryview) -> None:
        """Raises if a block fails its checksum. `data` is whole blocks, from this offset in the file on."""
        if self.checksums is None:
            return
        number = self.first_block + (offset - self.offset) // BLOCK
        for start in range(0, len(data), BLOCK):
            block = data if len(data) <= BLOCK else data[start : start + BLOCK]
            if not self.checksums.matches(number + start // BLOCK, offset + start, block):
                raise CheckpointDamaged(
                    f"{self.file} is damaged: tensor {self.name!r} fails its checksum in the block at byte "
                    f"{offset + start:,}."
                )

    def in_runs(self, start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
        """Cuts a range into runs of whole blocks of at most `most` bytes. Yields their file offsets and lengths."""
        step = max(BLOCK, most - most % BLOCK)
        return ((self.offset + at, min(step, stop - at)) for at in range(start, stop, step))


class RawPart(NamedTuple):
    array: RawArray
    dtype: torch.dtype
    """The stored dtype. If `out` has another, the reads convert to that."""
    piece: ShardPiece
    run: tuple[int, int] | None
    """Where in the array all the wanted bytes start, and how many they are, if they are one run of whole blocks."""

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        array, piece, run = self.array, self.piece, self.run
        if run is not None and run[1] <= limits.request and out.dtype == self.dtype and is_dense(out):
            return (_BlockRead(array.file, array.offset + run[0], run[1], memory_of(out), array),)
        return _reads(array, self.dtype, piece.source, row_major_stride(piece.shape), out[slices(piece.target)], limits)


def pieces_for(wanted: Wanted) -> list[ShardPiece]:
    """Returns the pieces of the stored shards that make up what is wanted."""
    form = wanted.array.form
    if 0 in wanted.shape:
        return []
    return [
        ShardPiece(piece.rank, piece.shape, piece.source, moved_into(piece.target, place))
        for box, place in boxes_in(wanted.region)
        for piece in pieces_of(form.shape, form.sharding, wanted.array.writer, box)
    ]


def as_run(piece: ShardPiece, width: int) -> tuple[int, int] | None:
    """Returns the start and the length of a piece's bytes, or None if other bytes lie between them."""
    start, stop = _extent(piece.source, row_major_stride(piece.shape), width)
    return (start, stop - start) if stop - start == math.prod(box_shape(piece.source)) * width else None


def damage_in(arrays: Sequence[RawArray], limits: ReadLimits, progress: Progress, total: int) -> list[CheckpointError]:
    """Reads every byte of the arrays, and returns the first failure of each."""
    reads = [_BlockRead(a.file, *run, None, a) for a in arrays for run in a.in_runs(0, a.size, limits.buffer)]
    damage: dict[str, CheckpointError] = {}

    def failed(index: int, error: CheckpointError) -> None:
        damage.setdefault(reads[index].array.name, error)

    read_spans(reads, limits, lambda index, data: progress(len(data), total), failed)
    return list(damage.values())


class _BlockRead(NamedTuple):
    """A read of whole blocks straight into their place. If they have no place, they are only verified."""

    file: File
    offset: int
    length: int
    into: memoryview | None
    array: RawArray

    def check(self, data: memoryview) -> None:
        self.array.verify(self.offset, data)

    def deliver(self, data: memoryview) -> None:
        """Does nothing: the bytes were read straight into their place."""


class _BufferedRead(NamedTuple):
    """A read of the blocks around some elements, which are then copied out of the buffer."""

    file: File
    offset: int
    length: int
    array: RawArray
    skip: int
    """The number of bytes that are read before the first element."""
    dtype: torch.dtype
    strides: Shape
    target: torch.Tensor
    into: None = None

    def check(self, data: memoryview) -> None:
        self.array.verify(self.offset, data)

    def deliver(self, data: memoryview) -> None:
        copy_elements(data[self.skip :], self.dtype, self.strides, self.target)


def _reads(
    array: RawArray, dtype: torch.dtype, box: Box, strides: Shape, target: torch.Tensor, limits: ReadLimits
) -> Iterator[Read]:
    """Cuts a box until each part either needs no buffer, or fits in one and has no wide gaps."""
    width = dtype.itemsize
    start, stop = _extent(box, strides, width)
    if stop - start == math.prod(box_shape(box)) * width and target.dtype == dtype and is_dense(target):
        yield from _unbroken(array, start, stop, target.view(-1), limits)
        return
    read = _buffered(array, start, stop, dtype, strides, target)
    dim = next((dim for dim, (low, high) in enumerate(box) if high - low > 1), None)
    if dim is None:
        yield read
        return
    (first, last), step = box[dim], max(1, (limits.buffer - 2 * BLOCK) // (strides[dim] * width))
    begin, end = _extent((*box[:dim], (first, first + 1), *box[dim + 1 :]), strides, width)
    if strides[dim] * width - (end - begin) > limits.gap + 2 * array.block:  # The gaps are too wide to read across.
        step = 1
    elif read.length <= max(limits.buffer, 3 * BLOCK):
        yield read
        return
    for low in range(first, last, step):
        high = min(low + step, last)
        part = (*box[:dim], (low, high), *box[dim + 1 :])
        yield from _reads(array, dtype, part, strides, target.narrow(dim, low - first, high - low), limits)


def _unbroken(array: RawArray, start: int, stop: int, flat: torch.Tensor, limits: ReadLimits) -> Iterator[Read]:
    """Yields the reads for one run of bytes. Only the blocks at its ends, which hold other bytes too, need a buffer."""
    width, memory = flat.element_size(), memory_of(flat)
    low = min(start + -start % array.block, stop)
    high = stop if stop == array.size else max(stop - stop % array.block, low)
    for first, last in ((start, low), (high, stop)):
        if first < last:
            end = flat[(first - start) // width : (last - start) // width]
            yield _buffered(array, first, last, flat.dtype, (1,), end)
    for offset, length in array.in_runs(low, high, limits.request):
        at = offset - array.offset - start
        yield _BlockRead(array.file, offset, length, memory[at : at + length], array)


def _buffered(
    array: RawArray, start: int, stop: int, dtype: torch.dtype, strides: Shape, target: torch.Tensor
) -> _BufferedRead:
    low, high = start - start % array.block, min(stop + -stop % array.block, array.size)
    return _BufferedRead(array.file, array.offset + low, high - low, array, start - low, dtype, strides, target)


def _extent(box: Box, strides: Shape, width: int) -> tuple[int, int]:
    """Returns the offsets at which a box's first element starts and its last one ends."""
    first = sum([start * stride for (start, _), stride in zip(box, strides, strict=True)])
    last = sum([(stop - 1) * stride for (_, stop), stride in zip(box, strides, strict=True)])
    return first * width, (last + 1) * width
