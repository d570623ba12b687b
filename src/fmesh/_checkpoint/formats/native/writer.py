"""Writes one rank's safetensors file."""

import contextlib
import hashlib
import math
import os
import struct
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any, NamedTuple

from fmesh._checkpoint.formats import json_text
from fmesh._checkpoint.formats.native.checksums import BLOCK, block_checksum
from fmesh._checkpoint.formats.native.manifest import FileRecord
from fmesh._core.errors import CheckpointError
from fmesh._sharding.boxes import Shape
from fmesh._tensors.dtypes import Element
from fmesh._tensors.memory import Data, bytes_of

MAX_HEADER = 100_000_000
"""safetensors' own limit."""

_BATCH_BYTES, _BATCH_COUNT = 1 << 20, 512
_WRITEBACK = 4 << 20


class Item(NamedTuple):
    name: str
    element: Element
    data: Data


def header_checksum(header: bytes) -> str:
    return hashlib.sha256(header).hexdigest()[:32]


def table(tensors: Iterable[tuple[str, Element, Shape]]) -> tuple[str, list[int]]:
    """The members of a safetensors header for tensors stored in this order, and the size of each."""
    kinds: dict[tuple[Any, ...], tuple[str, int]] = {}
    members, sizes, offset = [], [], 0
    for name, element, shape in tensors:
        key = element.code, element.last_dim, shape
        if key not in kinds:
            dims = ",".join(map(str, (*shape, *element.last_dim)))
            kinds[key] = (
                f':{{"dtype":"{element.code}","shape":[{dims}],"data_offsets":[',
                math.prod(shape) * element.size,
            )
        text, size = kinds[key]
        members.append(f",{encode_basestring_ascii(name)}{text}{offset},{offset + size}]}}")
        sizes.append(size)
        offset += size
    return "".join(members), sizes


def header(metadata: dict[str, str], members: str) -> bytes:
    """The length and the JSON. Data starts on a page boundary, so whole pages are written."""
    text = f'{{"__metadata__":{json_text.dumps(metadata)}{members}}}'.encode()
    text += b" " * (-(len(text) + 8) % 4096)
    if len(text) > MAX_HEADER:
        raise CheckpointError(
            f"a safetensors header may have {MAX_HEADER:,} bytes, but this one needs {len(text):,}. "
            "Store long lists inside a PerRank as tensors or numpy arrays."
        )
    return struct.pack("<Q", len(text)) + text


class Output:
    """Writes buffers in order, in few system calls, and keeps the disk busy while the caller works on."""

    def __init__(self, descriptor: int, offset: int = 0) -> None:
        self._descriptor, self._offset, self._started = descriptor, offset, offset
        self._batch: list[memoryview] = []
        self._waiting = 0

    def add(self, buffer: memoryview) -> None:
        self._batch.append(buffer)
        self._waiting += len(buffer)
        if self._waiting >= _BATCH_BYTES or len(self._batch) >= _BATCH_COUNT:
            self.flush()

    def flush(self) -> None:
        batch = self._batch
        while self._waiting:
            done = os.pwritev(self._descriptor, batch, self._offset)
            self._offset += done
            self._waiting -= done
            while self._waiting and done >= len(batch[0]):
                done -= len(batch.pop(0))
            batch[0] = batch[0][done:]
        batch.clear()
        if self._offset - self._started >= _WRITEBACK and hasattr(os, "posix_fadvise"):
            # On Linux this starts writing the pages out without waiting, so the final fsync has little left to do.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._descriptor, self._started, self._offset - self._started, os.POSIX_FADV_DONTNEED)
            self._started = self._offset


def _shape(data: Data) -> Shape:
    return (len(data),) if isinstance(data, bytes) else data.shape


def write(file: Path, items: list[Item], metadata: dict[str, str]) -> FileRecord:
    """Writes and syncs the file. Arrays that are not dense in host memory are staged one at a time."""
    # The widest elements come first, so that each array is aligned without gaps, which safetensors forbids.
    shaped = [(item, shape) for item in items if 0 not in (shape := _shape(item.data))]
    if len({item.element.size for item in items}) > 1:
        shaped.sort(key=lambda pair: -pair[0].element.alignment)
    members, sizes = table([(item.name, item.element, shape) for item, shape in shaped])
    blocks = sum([-(-size // BLOCK) for size in sizes])
    start = len(header(metadata | {"checksums": "0" * 8 * blocks}, members))
    checksums: list[int] = []
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        output = Output(descriptor, start)
        for (item, _), size in zip(shaped, sizes, strict=True):
            buffer = bytes_of(item.data)
            for offset in range(0, size, BLOCK):
                block = buffer if size <= BLOCK else buffer[offset : offset + BLOCK]
                checksums.append(block_checksum(block))
                output.add(block)
            if size > _BATCH_BYTES:
                output.flush()
                del buffer, block  # A staged copy is freed before the next is made.
        output.flush()
        head = header(metadata | {"checksums": struct.pack(f">{blocks}I", *checksums).hex()}, members)
        output = Output(descriptor)
        output.add(memoryview(head))
        output.flush()
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return FileRecord(start + sum(sizes), header_checksum(head))
