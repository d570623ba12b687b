"""Reads one rank's safetensors file, verifying every block that it touches."""

import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fmesh._checkpoint.formats import json_text
from fmesh._checkpoint.formats.native import document
from fmesh._checkpoint.formats.native.checksums import BLOCK, block_checksum
from fmesh._checkpoint.formats.native.document import require
from fmesh._checkpoint.formats.native.manifest import Manifest
from fmesh._checkpoint.formats.native.writer import MAX_HEADER, header_checksum
from fmesh._core.errors import CheckpointError
from fmesh._sharding.boxes import Box, Shape, box_shape, row_major_stride
from fmesh._state.outline import Node
from fmesh._storage import locations as paths
from fmesh._tensors.memory import is_dense, memory_of

_MOST_OPEN = 64
_SLAB = 1 << 20
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Descriptors:
    """Open files of one directory. A checkpoint may have more files than a process may open."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._open: dict[str, tuple[int, int]] = {}

    def get(self, name: str) -> tuple[int, int]:
        """The descriptor and the file's size."""
        if name not in self._open:
            if len(self._open) >= _MOST_OPEN:
                os.close(self._open.pop(next(iter(self._open)))[0])
            self._open[name] = paths.open_inside(self.directory, name)
        return self._open[name]

    def read_into(self, name: str, buffer: memoryview, offset: int) -> None:
        descriptor = self.get(name)[0]
        try:
            while (count := os.preadv(descriptor, (buffer,), offset)) < len(buffer):
                if not count:
                    raise CheckpointError(f"{self.directory / name} is cut short.")
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise CheckpointError(f"{self.directory / name} cannot be read: {error.strerror}.") from error

    def read(self, name: str, offset: int, count: int) -> bytearray:
        buffer = bytearray(count)
        self.read_into(name, memoryview(buffer), offset)
        return buffer

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1][0])


class Entry(NamedTuple):
    name: str
    offset: int
    size: int
    first_block: int
    code: str
    shape: list[int]


class Scratch:
    """Bounded buffers that all the files of one load share."""

    def __init__(self) -> None:
        self.block = memoryview(bytearray(BLOCK))
        self.holds: tuple[str, int] | None = None
        self.slab = torch.empty(_SLAB, dtype=torch.uint8, device="cpu")


class DataFile:
    def __init__(self, descriptors: Descriptors, scratch: Scratch, manifest: Manifest, rank: int) -> None:
        self._descriptors, self._scratch, self._world_size = descriptors, scratch, manifest.world_size
        self._name = paths.data_file(manifest.generation, rank)
        self.path = descriptors.directory / self._name
        self._per_rank: Node | None = None
        record = manifest.files.get(rank)
        if record is None:
            raise CheckpointError(
                f"{descriptors.directory / paths.MANIFEST} is damaged: it lists no file for rank {rank}."
            )
        size = descriptors.get(self._name)[1]
        if size != record.size:
            cause = "cut short or" if size < record.size else "extended or"
            raise CheckpointError(
                f"{self.path} has {size:,} bytes, but {record.size:,} were written: it is {cause} replaced."
            )
        (length,) = struct.unpack("<Q", descriptors.read(self._name, 0, 8))
        with json_text.reading(self.path):
            require(length <= min(MAX_HEADER, size - 8), f"its header claims {length:,} bytes")
        head = bytes(descriptors.read(self._name, 0, 8 + length))
        if header_checksum(head) != record.header_checksum:
            raise CheckpointError(f"{self.path} {_whose(head[8:], manifest.generation, rank)}.")
        with json_text.reading(self.path):
            self._parse(json_text.loads(head[8:]), len(head), size)

    def _parse(self, header: dict[str, Any], start: int, file_size: int) -> None:
        self._metadata = header.pop("__metadata__")
        self.entries: dict[str, Entry] = {}
        position = blocks = 0
        for name, member in header.items():
            begin, end = member["data_offsets"]
            # Arrays follow one another, so no file can describe more data than it has.
            if begin != position or type(end) is not int or end <= begin:
                raise ValueError(f"the offsets of {name!r} overlap or leave a gap")
            self.entries[name] = Entry(name, start + position, end - position, blocks, member["dtype"], member["shape"])
            blocks += -((position - end) // BLOCK)
            position = end
        require(start + position == file_size, "its offsets do not match its size")
        checksums = bytes.fromhex(self._metadata["checksums"])
        require(len(checksums) == 4 * blocks, "it lacks checksums")
        self._checksums = struct.unpack(f">{blocks}I", checksums)

    def entry(self, name: str, code: str, shape: list[int], size: int) -> Entry:
        entry = self.entries.get(name)
        if entry is None or entry.size != size or entry.shape != shape or entry.code != code:
            found = "nothing" if entry is None else f"{entry.code} {entry.shape} in {entry.size:,} bytes"
            raise CheckpointError(f"{self.path} should hold {code} {shape} of tensor {name!r}, but holds {found}.")
        return entry

    def per_rank_value(self, name: str) -> Node:
        with json_text.reading(self.path):
            if self._per_rank is None:
                text = self._metadata["per_rank"].encode()
                self._per_rank = document.decode(json_text.loads(text), self._world_size, marked=False)
            return (self._per_rank.children or {})[name]

    def _read_block(self, entry: Entry, number: int, buffer: memoryview) -> None:
        self._descriptors.read_into(self._name, buffer, entry.offset + number * BLOCK)
        if block_checksum(buffer) != self._checksums[entry.first_block + number]:
            raise CheckpointError(
                f"{self.path} is damaged: tensor {entry.name!r} fails its checksum in the block at byte "
                f"{entry.offset + number * BLOCK:,}."
            )

    def read_range(self, entry: Entry, start: int, out: memoryview) -> None:
        """Fills `out` from byte `start` of an array. Whole blocks go straight to their place."""
        stop, scratch = start + len(out), self._scratch
        if stop - start == entry.size <= BLOCK:
            self._read_block(entry, 0, out)
            return
        for number in range(start // BLOCK, -(-stop // BLOCK)):
            low, high = number * BLOCK, min((number + 1) * BLOCK, entry.size)
            if start <= low and high <= stop:
                self._read_block(entry, number, out[low - start : high - start])
                continue
            if scratch.holds != (self._name, entry.first_block + number):
                scratch.holds = None
                self._read_block(entry, number, scratch.block[: high - low])
                scratch.holds = self._name, entry.first_block + number
            first, last = max(low, start), min(high, stop)
            out[first - start : last - start] = scratch.block[first - low : last - low]

    def read_box(self, entry: Entry, shape: Shape, box: Box, out: torch.Tensor) -> None:
        """Copies `box` of an array of this shape into `out`, which may have any strides and device."""
        width, strides = out.element_size(), row_major_stride(shape)
        for part, target in _slabs(box, strides, out, width):
            first, span = _span(part, strides)
            if span == target.numel() and is_dense(target):
                self.read_range(entry, first * width, memory_of(target))
            else:
                slab = self._scratch.slab[: span * width]
                self.read_range(entry, first * width, memory_of(slab))
                # Some dtypes have no copy kernel, so the bits move as integers.
                bits = _SAME_WIDTH[width] if not (target.is_conj() or target.is_neg()) else target.dtype
                (target if target.dtype == bits else target.view(bits)).copy_(
                    slab.view(bits).as_strided(box_shape(part), strides)
                )

    def verify(self, entry: Entry) -> None:
        self._scratch.holds = None
        for number, low in enumerate(range(0, entry.size, BLOCK)):
            self._read_block(entry, number, self._scratch.block[: entry.size - low])


def _span(box: Box, strides: Shape) -> tuple[int, int]:
    """The first element of a box, and the count from there to its last."""
    first = sum([start * stride for (start, _), stride in zip(box, strides, strict=True)])
    return first, sum([(stop - 1) * stride for (_, stop), stride in zip(box, strides, strict=True)]) + 1 - first


def _slabs(box: Box, strides: Shape, out: torch.Tensor, width: int) -> Iterator[tuple[Box, torch.Tensor]]:
    """Splits a copy into parts that need no buffer, or fit in the slab."""
    span = _span(box, strides)[1]
    if span * width <= _SLAB or (span == math.prod(out.shape) and is_dense(out)):
        yield box, out
        return
    dim = next(dim for dim, (start, stop) in enumerate(box) if stop - start > 1)
    (start, stop), step = box[dim], max(1, _SLAB // (strides[dim] * width))
    for low in range(start, stop, step):
        high = min(low + step, stop)
        yield from _slabs(
            (*box[:dim], (low, high), *box[dim + 1 :]), strides, out.narrow(dim, low - start, high - low), width
        )


def _whose(header: bytes, generation: str, rank: int) -> str:
    """Why a header does not match the manifest."""
    try:
        metadata = json_text.loads(header)["__metadata__"]
        if metadata["generation"] != generation:
            return "belongs to another checkpoint, or its header is damaged"
        if metadata["rank"] != str(rank):
            return f"says that it is rank {int(metadata['rank'])}'s file: it was swapped, or its header is damaged"
    except json_text.DAMAGE:
        pass
    return "is damaged: its header fails its checksum"
