"""The checksum of one block of array data."""

import zlib

import numpy as np

BLOCK = 256 << 10
"""Each array's bytes are checksummed in blocks of this size, so that reading a part verifies that part."""

_WORDS, _ROW = 512, 4096
_FOLD_FROM = 32 << 10
_WORD = np.dtype("<u8")
_add = np.add.reduce


def block_checksum(block: memoryview) -> int:
    """CRC-32 of a short block. Of a longer one, CRC-32 of its column sums, its row sums and its last partial row.

    zlib's CRC alone costs more than the write or the read itself; the sums take a quarter of its time. Damage
    escapes them only if it cancels in every row and every column, which takes at least four words, in rectangles.
    """
    if len(block) < _FOLD_FROM:
        return zlib.crc32(block)
    rows = len(block) // _ROW
    table = np.ndarray((rows, _WORDS), _WORD, block)
    columns, across = _add(table, 0).astype(_WORD, copy=False), _add(table, 1).astype(_WORD, copy=False)
    return zlib.crc32(block[rows * _ROW :], zlib.crc32(across, zlib.crc32(columns)))
