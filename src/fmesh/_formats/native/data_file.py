"""A rank's data file, written and read. It is a safetensors file: a header, the arrays, then their checksums."""

import functools
import hashlib
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from xxhash import xxh3_64_intdigest

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._formats.file_names import MANIFEST, data_file
from fmesh._formats.native import generations
from fmesh._formats.native.manifest import TABLE_ITEM, FileRecord, FileRecordV1, Manifest, read_head
from fmesh._formats.raw_arrays import BLOCK, RawArray
from fmesh._formats.safetensors import LENGTH, MAX_HEADER, encode_header
from fmesh._outline import document
from fmesh._outline.nodes import DICT, ContainerNode, Node, SavedParts
from fmesh._sharding.boxes import Shape
from fmesh._storage import json_text
from fmesh._storage.batch import read_spans
from fmesh._storage.interface import Output, Storage, where
from fmesh._storage.json_text import require
from fmesh._storage.spans import File, Range
from fmesh._tensors.dtypes import Element
from fmesh._tensors.memory import Data, bytes_of, host_buffer

_TABLE = "@checksums"
"""The name of the table of checksums, which from version 2 on is the last entry of a data file."""
_WORDS, _ROW, _FOLD_FROM = 512, 4096, 32 << 10
_WORD = np.dtype("<u8")
_BUFFER, _LONG_WRITE = 1 << 20, 32 << 20


def _header_checksum(header: bytes) -> str:
    return hashlib.sha256(header).hexdigest()[:32]


def _file_seed(header: bytes) -> int:
    return xxh3_64_intdigest(header)


def _block_checksum(block: memoryview, seed: int, offset: int) -> int:
    """Ties a block to its file and its place, so that it fails even if its checksum has moved along with it."""
    return xxh3_64_intdigest(block, seed ^ offset)


def _encode_table(checksums: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(checksums)}Q", *checksums)


class Streamed(NamedTuple):
    """An array that is never in memory whole. Its bytes come in runs of any lengths, and only once."""

    shape: Shape
    runs: Iterable[memoryview]


class Item(NamedTuple):
    """An array, or a rank's shard of one, to be written."""

    name: str
    element: Element
    data: Data | Streamed
    observe: Callable[[memoryview], None] | None = None
    """A callback that is given each block in turn, while that is in the processor's cache."""

    @property
    def shape(self) -> Shape:
        return (len(self.data),) if isinstance(self.data, bytes) else self.data.shape


def place_in_file(element: Element) -> int:
    """The widest elements come first, so that each array is aligned without gaps, which safetensors forbids."""
    return -element.alignment


def write(
    storage: Storage,
    generation: str,
    rank: int,
    items: Sequence[Item],
    per_rank: dict[str, Node],
    is_snapshot: bool,
    replacing: Sequence[str],
) -> FileRecord:
    """Writes a rank's file from front to back. Arrays that are not dense in host memory are copied one at a time.

    Args:
        per_rank: this rank's value of each PerRank.
        is_snapshot: whether the items are copies that no other thread changes.
        replacing: the files whose permissions the new one gets, so that private data stays private.
    """
    shaped = [(item, shape) for item in items if 0 not in (shape := item.shape)]
    if len({item.element.size for item in items}) > 1:
        shaped.sort(key=lambda pair: place_in_file(pair[0].element))
    sizes = [math.prod(shape) * item.element.size for item, shape in shaped]
    entries = [
        (item.name, item.element.code, (*shape, *item.element.last_dim), size)
        for (item, shape), size in zip(shaped, sizes, strict=True)
    ]
    table_length = TABLE_ITEM * sum([-(-size // BLOCK) for size in sizes])
    if table_length:
        entries.append((_TABLE, "U8", (table_length,), table_length))
    metadata, version = {"generation": generation, "rank": str(rank)}, document.USUAL_VERSION
    if per_rank:
        own_values = document.encode(ContainerNode(DICT, per_rank))
        metadata["per_rank"], version = json_text.dumps(own_values), document.version_needed(own_values)
    header = encode_header(metadata, entries)
    file_size = len(header) + sum(sizes) + table_length
    with storage.create(data_file(generation, rank), file_size, replacing) as output:
        output.write(header)
        blocks = _Blocks(output, header)
        add = blocks.add_unchanging if is_snapshot else blocks.add
        for (item, _), size in zip(shaped, sizes, strict=True):
            if isinstance(item.data, Streamed):
                for run in _in_whole_blocks(item.data.runs):
                    add(run, item.observe)
            else:
                add(_bytes_of(item.name, item.data, size), item.observe)
        blocks.flush()
        output.write(_encode_table(blocks.table))
    return FileRecord(file_size, _header_checksum(header), len(header), table_length, version)


def _in_whole_blocks(runs: Iterable[memoryview]) -> Iterator[memoryview]:
    """Yields the same bytes in runs that end where a block does, or where the array does."""
    begun = b""
    for run in runs:
        lacking = -len(begun) % BLOCK
        begun, rest = begun + run[:lacking], run[lacking:]
        if rest:
            whole = len(rest) - len(rest) % BLOCK
            yield from (memoryview(begun), rest[:whole])
            begun = bytes(rest[whole:])
    yield memoryview(begun)


def _bytes_of(name: str, array: Data, size: int) -> memoryview:
    data = bytes_of(array)
    if len(data) != size:
        raise CheckpointError(f"{name!r} was resized while it was being saved.")
    return data


class _Blocks:
    """Copies each block to a buffer, and checksums and writes that copy.

    Another thread may be changing the tensor, and what is checksummed must be what is written. The copy costs
    little, since it leaves the block in the processor's cache for the other two steps.
    """

    def __init__(self, output: Output, header: bytes) -> None:
        self._output, self._seed, self._offset = output, _file_seed(header), len(header)
        self._buffer, self._used = host_buffer(_BUFFER), 0
        self.table: list[int] = []

    def add(self, data: memoryview, observe: Callable[[memoryview], None] | None) -> None:
        for start in range(0, len(data), BLOCK):
            block = data if len(data) <= BLOCK else data[start : start + BLOCK]
            if self._used + len(block) > _BUFFER:
                self.flush()
            copy = self._buffer[self._used : self._used + len(block)]
            copy[:] = block
            self.table.append(_block_checksum(copy, self._seed, self._offset + self._used))
            self._used += len(block)
            if observe is not None:
                observe(copy)

    def add_unchanging(self, data: memoryview, observe: Callable[[memoryview], None] | None) -> None:
        """Adds a snapshot's data uncopied, in few writes: after each, its thread may wait 5 ms for the GIL."""
        if len(data) < _BUFFER:
            self.add(data, observe)
            return
        self.flush()
        for first in range(0, len(data), _LONG_WRITE):
            run = data[first : first + _LONG_WRITE]
            for start in range(0, len(run), BLOCK):
                block = run[start : start + BLOCK]
                self.table.append(_block_checksum(block, self._seed, self._offset + start))
                if observe is not None:
                    observe(block)
            self._output.write(run)
            self._offset += len(run)

    def flush(self) -> None:
        self._output.write(self._buffer[: self._used])
        self._offset, self._used = self._offset + self._used, 0


@attrs.frozen
class _Xxh3Checksums:
    """The checksums of version 2 and later."""

    seed: int
    table: Sequence[int]

    def matches(self, number: int, offset: int, block: memoryview) -> bool:
        return _block_checksum(block, self.seed, offset) == self.table[number]


@attrs.frozen
class _FoldedChecksums:
    """The checksums of version 1: CRC-32 of a short block, or of a long one's column sums, row sums and remainder.

    Regular damage to regular data can cancel in the sums, as when two pages of an identity matrix are swapped.
    """

    table: Sequence[int]

    def matches(self, number: int, offset: int, block: memoryview) -> bool:
        if len(block) < _FOLD_FROM:
            return zlib.crc32(block) == self.table[number]
        rows = len(block) // _ROW
        words = np.ndarray((rows, _WORDS), _WORD, block)
        columns, across = (np.add.reduce(words, axis).astype(_WORD, copy=False) for axis in (0, 1))
        return zlib.crc32(block[rows * _ROW :], zlib.crc32(across, zlib.crc32(columns))) == self.table[number]


class _DataFile:
    """The header and the checksums of one data file, decoded and checked against the manifest."""

    def __init__(self, file: File, manifest: Manifest, rank: int, header: bytes, table: bytes) -> None:
        """`header` is the start of the file up to its data, and `table` its end, which in version 1 is empty."""
        self.file, self._world_size, record = file, manifest.head.world_size, manifest.files[rank]
        if _header_checksum(header) != record.header_checksum:
            raise CheckpointDamaged(f"{file} {_why_foreign(header, manifest.head.generation, rank)}.")
        with json_text.reading(file):
            self._members: dict[str, Any] = json_text.loads(header[LENGTH.size :])
            self._metadata = self._members.pop("__metadata__")
            checksums: _FoldedChecksums | _Xxh3Checksums
            if isinstance(record, FileRecordV1):
                checksums = _FoldedChecksums(np.frombuffer(bytes.fromhex(self._metadata["checksums"]), ">u4").tolist())
            else:
                checksums = _Xxh3Checksums(_file_seed(header), np.frombuffer(table, _WORD).tolist())
                self._members.pop(_TABLE, None)
            self.arrays = self._find_arrays(len(header), file.size - len(table), checksums)

    def _find_arrays(self, start: int, stop: int, checksums: _FoldedChecksums | _Xxh3Checksums) -> dict[str, RawArray]:
        arrays, position, blocks = {}, 0, 0
        for name, member in self._members.items():
            begin, end = member["data_offsets"]
            # Arrays follow one another, so no file can describe more data than it has.
            if begin != position or type(end) is not int or end <= begin:
                raise ValueError(f"the offsets of {name!r} overlap or leave a gap")
            arrays[name] = RawArray(self.file, name, start + position, end - position, checksums, blocks)
            blocks += -((position - end) // BLOCK)
            position = end
        require(start + position == stop, "its offsets do not match its size")
        require(len(checksums.table) == blocks, "it lacks checksums")
        return arrays

    def array(self, name: str, code: str, shape: list[int], size: int) -> RawArray:
        """Returns the array of this name. Raises unless it has this safetensors dtype, this shape and so many bytes."""
        array, member = self.arrays.get(name), self._members.get(name, {})
        if array is None or array.size != size or member.get("shape") != shape or member.get("dtype") != code:
            found = (
                "nothing" if array is None else f"{member.get('dtype')} {member.get('shape')} in {array.size:,} bytes"
            )
            raise CheckpointDamaged(f"{self.file} should hold {code} {shape} of tensor {name!r}, but holds {found}.")
        return array

    @functools.cached_property
    def _per_rank_values(self) -> Mapping[Any, Node]:
        text = self._metadata["per_rank"].encode()
        root = document.decode(json_text.loads(text), self._world_size, is_per_rank=True)
        return root.children if isinstance(root, ContainerNode) else {}

    def per_rank_value(self, name: str) -> Node:
        with json_text.reading(self.file):
            return self._per_rank_values[name]

    def saved_parts(self, name: str) -> SavedParts | None:
        with json_text.reading(self.file):
            node = self._per_rank_values.get(name) if "per_rank" in self._metadata else None
            return None if node is None else SavedParts.of_node(node)


def _why_foreign(header: bytes, generation: str, rank: int) -> str:
    """Returns the end of a sentence that says why a header does not match the manifest."""
    try:
        metadata = json_text.loads(header[LENGTH.size :])["__metadata__"]
        if metadata["generation"] != generation:
            return "belongs to another checkpoint, or its header is damaged"
        if metadata["rank"] != str(rank):
            return f"says that it is rank {metadata['rank'][:9]}'s file: it was swapped, or its header is damaged"
    except json_text.DAMAGE:
        pass
    return "is damaged: its header fails its checksum"


class DataFiles:
    """The data files of a checkpoint, which are opened when they are first needed, many at once."""

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self._storage, self._manifest = storage, manifest
        self._opened: dict[int, _DataFile | CheckpointError] = {}

    def get(self, rank: int) -> _DataFile:
        """Returns a rank's file. One that cannot be opened raises the very same error each time."""
        if rank not in self._opened:
            self.open([rank])
        found = self._opened[rank]
        if isinstance(found, CheckpointError):
            raise found.with_traceback(None)
        return found

    def open(self, ranks: Iterable[int]) -> None:
        """Reads the headers and checksums of these ranks' files, unless they are open. Failures are kept for `get`."""
        ranges: dict[int, list[Range]] = {}
        old_starts: dict[int, list[Range]] = {}
        for rank in sorted(set(ranks) - self._opened.keys()):
            if (record := self._manifest.files.get(rank)) is None:
                manifest = where(self._storage, MANIFEST)
                self._opened[rank] = CheckpointDamaged(f"{manifest} is damaged: it lists no file for rank {rank}.")
                continue
            file = File(self._storage, data_file(self._manifest.head.generation, rank), record.size)
            if isinstance(record, FileRecordV1):
                old_starts[rank] = [Range(file, 0, LENGTH.size)]
            else:
                table = Range(file, file.size - record.table_length, record.table_length)
                ranges[rank] = [Range(file, 0, record.header_length), table]
        # Version 1 does not record the length of a header, and has its checksums in it.
        for rank, (start,) in self._read(old_starts).items():
            (length,), file = LENGTH.unpack(start), old_starts[rank][0].file
            if length > min(MAX_HEADER, file.size - LENGTH.size):
                self._opened[rank] = CheckpointDamaged(f"{file} is damaged: its header claims {length:,} bytes.")
            else:
                ranges[rank] = [Range(file, 0, LENGTH.size + length), Range(file, file.size, 0)]
        for rank, (header, checksums) in self._read(ranges).items():
            try:
                self._opened[rank] = _DataFile(ranges[rank][0].file, self._manifest, rank, header, checksums)
            except CheckpointError as error:
                self._opened[rank] = error

    def _read(self, ranges: Mapping[int, list[Range]]) -> dict[int, list[bytes]]:
        """Returns the bytes of each rank's ranges, for the ranks where nothing failed."""
        places = [(rank, n) for rank, each in ranges.items() for n, span in enumerate(each) if span.length]
        found = {rank: [b""] * len(each) for rank, each in ranges.items()}

        def arrived(index: int, data: memoryview) -> None:
            rank, number = places[index]
            found[rank][number] = bytes(data)

        def failed(index: int, error: CheckpointError) -> None:
            self._opened[places[index][0]] = error

        read_spans([ranges[rank][number] for rank, number in places], self._storage.limits, arrived, failed)
        return {rank: data for rank, data in found.items() if rank not in self._opened}


def lack_in(storage: Storage) -> str | None:
    """Returns a sentence on the first data file that is missing or short, if there is one. It reads no data."""
    head, sizes = read_head(storage)
    listed = generations.files_in(storage, head.generation)
    for rank, size in sizes.items():
        name = data_file(head.generation, rank)
        if name in listed and storage.is_object_store:  # In a bucket a file appears whole or not at all.
            continue
        try:
            if (found := storage.size(name)) < size:
                return f"{where(storage, name)} has {found:,} bytes, but {size:,} were written."
        except FileNotFoundError:
            return f"{where(storage, name)} is missing."
    return None
