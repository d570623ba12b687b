"""Writes one rank's data file, once and from front to back: the header, the arrays, then their checksums."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fmesh._core.errors import CheckpointError
from fmesh._formats.file_names import data_file
from fmesh._formats.native import checksums
from fmesh._formats.native.manifest import FileRecord
from fmesh._formats.raw_arrays import BLOCK
from fmesh._formats.safetensors_header import encode_header
from fmesh._outline import document
from fmesh._outline.nodes import DICT, ContainerNode, Node
from fmesh._sharding.boxes import Shape
from fmesh._storage import json_text
from fmesh._storage.interface import Output, Storage
from fmesh._tensors.dtypes import Element, element
from fmesh._tensors.memory import Data, bytes_of, host_buffer

_BUFFER, _LONG_WRITE = 1 << 20, 32 << 20


class Item(NamedTuple):
    """An array, or a rank's shard of one, to be written."""

    name: str
    element: Element
    data: Data
    observe: Callable[[memoryview], None] | None = None
    """Is given each block in turn, while that is in the processor's cache."""

    @property
    def shape(self) -> Shape:
        return (len(self.data),) if isinstance(self.data, bytes) else self.data.shape


class _Blocks:
    """Copies each block to a buffer, and checksums and writes that copy.

    Another thread may be changing the tensor, and what is checksummed must be what is written. The copy costs
    little, since it leaves the block in the processor's cache for the other two steps.
    """

    def __init__(self, output: Output, header: bytes) -> None:
        self._output, self._seed, self._offset = output, checksums.file_seed(header), len(header)
        self._buffer, self._used = host_buffer(_BUFFER), 0
        self.checksums: list[int] = []

    def add(self, data: memoryview, observe: Callable[[memoryview], None] | None) -> None:
        for start in range(0, len(data), BLOCK):
            block = data if len(data) <= BLOCK else data[start : start + BLOCK]
            if self._used + len(block) > _BUFFER:
                self.flush()
            copy = self._buffer[self._used : self._used + len(block)]
            copy[:] = block
            self.checksums.append(checksums.block_checksum(copy, self._seed, self._offset + self._used))
            self._used += len(block)
            if observe is not None:
                observe(copy)

    def add_unchanging(self, data: memoryview, observe: Callable[[memoryview], None] | None) -> None:
        """Without the copy, and in few writes. After each, a background thread may wait 5 ms for Python's lock."""
        if len(data) < _BUFFER:
            self.add(data, observe)
            return
        self.flush()
        for first in range(0, len(data), _LONG_WRITE):
            run = data[first : first + _LONG_WRITE]
            for start in range(0, len(run), BLOCK):
                block = run[start : start + BLOCK]
                self.checksums.append(checksums.block_checksum(block, self._seed, self._offset + start))
                if observe is not None:
                    observe(block)
            self._output.write(run)
            self._offset += len(run)

    def flush(self) -> None:
        self._output.write(self._buffer[: self._used])
        self._offset, self._used = self._offset + self._used, 0


def write(
    storage: Storage,
    generation: str,
    rank: int,
    items: Sequence[Item],
    per_rank: dict[str, Node],
    is_snapshot: bool,
    replacing: Sequence[str],
) -> FileRecord:
    """`per_rank` has this rank's value of each PerRank. Arrays that are not dense in host memory are copied in turn."""
    shaped = [(item, shape) for item in items if 0 not in (shape := item.shape)]
    if len({item.element.size for item in items}) > 1:
        # The widest elements come first, so that each array is aligned without gaps, which safetensors forbids.
        shaped.sort(key=lambda pair: -pair[0].element.alignment)
    entries = [(item.name, item.element, shape) for item, shape in shaped]
    sizes = [math.prod(shape) * item.element.size for item, shape in shaped]
    table_length = checksums.TABLE_ITEM * sum([-(-size // BLOCK) for size in sizes])
    if table_length:
        entries.append((checksums.TABLE, element("uint8"), (table_length,)))
    metadata, version = {"generation": generation, "rank": str(rank)}, document.USUAL_VERSION
    if per_rank:
        own_values = document.encode(ContainerNode(DICT, per_rank))
        metadata["per_rank"], version = json_text.dumps(own_values), document.version_needed(own_values)
    header = encode_header(metadata, entries)
    file_size = len(header) + sum(sizes) + table_length
    # If an earlier checkpoint in this place was kept private, so is the new data.
    with storage.create(data_file(generation, rank), file_size, replacing) as output:
        output.write(header)
        blocks = _Blocks(output, header)
        for (item, _), size in zip(shaped, sizes, strict=True):
            (blocks.add_unchanging if is_snapshot else blocks.add)(_bytes_of(item, size), item.observe)
        blocks.flush()
        output.write(checksums.encode_table(blocks.checksums))
    return FileRecord(file_size, checksums.header_checksum(header), len(header), table_length, version)


def _bytes_of(item: Item, size: int) -> memoryview:
    data = bytes_of(item.data)
    if len(data) != size:
        raise CheckpointError(f"{item.name!r} was resized while it was being saved.")
    return data
