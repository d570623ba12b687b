"""The checksums of a data file's header and blocks, in each version of the format."""

import hashlib
import struct
import zlib
from collections.abc import Sequence

import attrs
import numpy as np
from xxhash import xxh3_64_intdigest

TABLE = "@checksums"
"""In version 2, the last entry of a data file."""
TABLE_ITEM = 8

_WORDS, _ROW, _FOLD_FROM = 512, 4096, 32 << 10
_WORD = np.dtype("<u8")


def header_checksum(header: bytes) -> str:
    return hashlib.sha256(header).hexdigest()[:32]


def file_seed(header: bytes) -> int:
    return xxh3_64_intdigest(header)


def block_checksum(block: memoryview, seed: int, offset: int) -> int:
    """The seed ties a block to its file and its place, so it fails even if its checksum has moved along with it."""
    return xxh3_64_intdigest(block, seed ^ offset)


def encode_table(checksums: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(checksums)}Q", *checksums)


@attrs.frozen
class Xxh3Checksums:
    """Version 2."""

    seed: int
    table: Sequence[int]

    @classmethod
    def decode(cls, header: bytes, table: bytes) -> "Xxh3Checksums":
        return cls(file_seed(header), struct.unpack(f"<{len(table) // TABLE_ITEM}Q", table))

    def matches(self, number: int, offset: int, block: memoryview) -> bool:
        return block_checksum(block, self.seed, offset) == self.table[number]


@attrs.frozen
class FoldedChecksums:
    """Version 1: CRC-32 of a short block, and of a longer one's column sums, row sums and last partial row.

    Regular damage to regular data can cancel in the sums, as when two pages of an identity matrix are swapped.
    """

    table: Sequence[int]

    @classmethod
    def decode(cls, text: str) -> "FoldedChecksums":
        return cls(np.frombuffer(bytes.fromhex(text), ">u4").tolist())

    def matches(self, number: int, offset: int, block: memoryview) -> bool:
        if len(block) < _FOLD_FROM:
            return zlib.crc32(block) == self.table[number]
        rows = len(block) // _ROW
        words = np.ndarray((rows, _WORDS), _WORD, block)
        columns, across = (np.add.reduce(words, axis).astype(_WORD, copy=False) for axis in (0, 1))
        return zlib.crc32(block[rows * _ROW :], zlib.crc32(across, zlib.crc32(columns))) == self.table[number]
