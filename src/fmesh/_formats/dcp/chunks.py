"""A tensor in torch's format is stored as chunks, each one a whole `torch.save` blob."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._formats.source import Read
from fmesh._outline.nodes import ArrayNode
from fmesh._sharding.boxes import Box, Shape, box_shape, slices, whole
from fmesh._storage.batch import read_spans
from fmesh._storage.interface import ReadLimits
from fmesh._storage.json_text import require
from fmesh._storage.spans import File, Range
from fmesh._tensors.dtypes import TORCH_DTYPES
from fmesh._torch import pickles

_TAIL = 4096
_ENTRY_WITHOUT_CRC = re.compile(rb"PK\x01\x02.{12}\0{4}(?!\0{4})", re.DOTALL)
"""In a zip file's directory: the start of an entry, a CRC of 0, and a size that is not 0."""


@contextlib.contextmanager
def unpickling(what: object) -> Iterator[None]:
    """A damaged pickle can raise nearly anything."""
    try:
        yield
    except pickles.RefusedPickle as error:
        raise CheckpointError(f"{what} is refused: {error}.") from None
    except Exception as error:
        cause = str(error)[:300].rstrip(".") or type(error).__name__
        raise CheckpointDamaged(f"{what} is damaged: {cause}.") from error


def tiles(boxes: list[Box], shape: Shape) -> bool:
    """Whether the boxes cover the shape exactly once.

    Give each box's corners alternating signs: the boxes add up to the whole if and only if only the corners of
    the whole remain. Dims that no box cuts are left out, so the cost is linear in the number of boxes.
    """
    cut = [dim for dim, size in enumerate(shape) if any(box[dim] != (0, size) for box in boxes)]
    require(len(cut) <= 12, "it is cut along too many dims")
    weights: dict[tuple[int, ...], int] = {}
    for box, sign in [*((box, 1) for box in boxes), (whole(shape), -1)]:
        for ends in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple([box[dim][end] for dim, end in zip(cut, ends, strict=True)])
            weights[corner] = weights.get(corner, 0) + sign * (-1) ** sum(ends)
    return not any(weights.values())


def load_blob(name: str, file: File, data: memoryview) -> Any:
    """The tensors in the result share the memory of `data`."""
    with unpickling(f"{name!r} in {file}"):
        return pickles.load_saved(data)


def digests_of(blobs: Sequence[Range], limits: ReadLimits) -> list[bytes]:
    """Equal for blobs with equal contents.

    A zip file ends with its directory, which has the CRC of each member, so the end stands for the whole. A blob is
    read whole only if torch was told to compute no CRCs.
    """
    digests, without_crc = [b""] * len(blobs), []

    def tail_arrived(index: int, data: memoryview) -> None:
        digests[index] = xxh3_64(data).digest()
        if _ENTRY_WITHOUT_CRC.search(data):
            without_crc.append(index)

    def whole_arrived(index: int, data: memoryview) -> None:
        digests[without_crc[index]] = xxh3_64(data).digest()

    tails = [Range(blob.file, blob.offset + max(blob.length - _TAIL, 0), min(blob.length, _TAIL)) for blob in blobs]
    read_spans(tails, limits, tail_arrived)
    read_spans([blobs[index] for index in without_crc], limits, whole_arrived)
    return digests


class ChunkPart(NamedTuple):
    array: ArrayNode
    blob: Range
    chunk: Box
    source: Box
    """The part of the chunk to take."""
    target: Box
    """Where it goes in the wanted box."""

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        return (_ChunkRead(self.blob.file, self.blob.offset, self.blob.length, self, out),)


class _ChunkRead(NamedTuple):
    file: File
    offset: int
    length: int
    part: ChunkPart
    out: torch.Tensor
    into: None = None

    def check(self, data: memoryview) -> None:
        """Unpickling checks the sums in the blob."""

    def deliver(self, data: memoryview) -> None:
        part, name, dtype = self.part, self.part.array.name, self.part.array.form.dtype
        found, shape = load_blob(name, self.file, data), box_shape(part.chunk)
        if not isinstance(found, torch.Tensor) or (found.shape, found.dtype) != (shape, TORCH_DTYPES[dtype]):
            raise CheckpointDamaged(
                f"{name!r} in {self.file} is not the {dtype} {shape} that the metadata promises. "
                "torch writes such files for some uneven shapes under FSDP2 + TP."
            )
        self.out[slices(part.target)].copy_(found.detach()[slices(part.source)])
