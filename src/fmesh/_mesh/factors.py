"""Arithmetic on factors: (size, stride) pairs, major first, that map an index to an offset."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

Factors: TypeAlias = tuple[tuple[int, int], ...]


def merge(factors: Iterable[tuple[int, int]]) -> Factors:
    """Returns the unique shortest factors that give the same offsets in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in factors:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged)


def row_major(sizes: Sequence[int]) -> list[Factors]:
    """Returns the factors of one axis for each size, major first. An axis of size 1 gets a factor too."""
    return [((size, math.prod(sizes[index + 1 :])),) for index, size in enumerate(sizes)]


def offsets(factors: Iterable[tuple[int, int]], start: int = 0) -> list[int]:
    """Returns every offset that the factors reach from `start`, in row-major order."""
    found = [start]
    for size, stride in factors:
        bases, found = found, []
        for base in bases:
            found += range(base, base + size * stride, stride)
    return found


def offset_at(factors: Sequence[tuple[int, int]], index: int) -> int:
    offset = 0
    for size, stride in reversed(factors):
        index, digit = divmod(index, size)
        offset += digit * stride
    return offset


def digits(index: int, sizes: Sequence[int]) -> list[int]:
    """Returns the place along each size of an index that counts row-major over them."""
    return [index // math.prod(sizes[place + 1 :]) % size for place, size in enumerate(sizes)]


def index_of(factors: Iterable[tuple[int, int]], position: int) -> int:
    """Returns the index along these factors of a position in a space that their copies tile."""
    index = 0
    for size, stride in factors:
        index = index * size + position // stride % size
    return index


def origin(factors: Sequence[tuple[int, int]], position: int) -> int:
    """Returns the first position of the copy of these factors that holds `position`."""
    return position - offset_at(factors, index_of(factors, position))


def complement(factors: Iterable[tuple[int, int]], span: int) -> Factors:
    """Returns factors that step through the first position of each copy of `factors` within `span`, ascending."""
    gaps = []
    for stride, size in sorted([(stride, size) for size, stride in factors], reverse=True):
        gaps.append((span // (size * stride), size * stride))
        span = stride
    return merge([*gaps, (span, 1)])


def compose(outer: Factors, inner: Iterable[tuple[int, int]]) -> Factors | None:
    """Returns the factors of `outer` taken at the offsets of `inner`, or None if `inner` cuts across a factor.

    `outer` must be merged, and each inner factor must stay within it. The result is exact for inner factors that tile,
    because no digit of an outer factor can then carry into the next.
    """
    composed: list[tuple[int, int]] = []
    for size, stride in inner:
        pieces: list[tuple[int, int]] = []
        for outer_size, outer_stride in reversed(outer):
            if size == 1:
                break
            if stride % outer_size == 0:
                stride //= outer_size
                continue
            if outer_size % stride:
                return None
            room = outer_size // stride
            if size % room and room % size:
                return None
            taken = min(size, room)
            pieces.append((taken, stride * outer_stride))
            size //= taken
            stride = 1
        composed.extend(reversed(pieces))
    return merge(composed)
