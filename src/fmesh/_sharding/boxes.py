"""Shapes, and boxes within them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from fmesh._core.errors import LayoutError
from fmesh._core.inputs import as_ints

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]
"""A part of a tensor: (start, stop) for each dim."""
Region: TypeAlias = tuple[tuple[tuple[int, int], ...], ...]
"""What a rank holds of a tensor: for each dim its runs, laid end to end. Only a packed dim has more than one."""


def whole(shape: Iterable[int]) -> Box:
    return tuple([(0, size) for size in shape])


def box_shape(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def as_region(box: Box) -> Region:
    return tuple([(run,) for run in box])


def region_shape(region: Region) -> Shape:
    return tuple([sum([stop - start for start, stop in runs]) for runs in region])


def boxes_in(region: Region) -> list[tuple[Box, Box]]:
    """Each box of a region, and where it lies among them all."""
    places = []
    for runs in region:
        stops = itertools.accumulate([stop - start for start, stop in runs], initial=0)
        places.append(list(itertools.pairwise(stops)))
    return list(zip(itertools.product(*region), itertools.product(*places), strict=True))


def slices(box: Box) -> tuple[slice, ...]:
    return tuple([slice(start, stop) for start, stop in box])


def overlap(first: Box, second: Box) -> Box | None:
    """The elements in both boxes, or None if there are none."""
    both = tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True)])
    return both if all(start < stop for start, stop in both) else None


def outside_of(box: Box, hole: Box) -> list[Box]:
    """Boxes that tile what is left of `box` without `hole`, which lies within it."""
    found = []
    for dim, ((start, stop), (low, high)) in enumerate(zip(box, hole, strict=True)):
        found += [(*hole[:dim], run, *box[dim + 1 :]) for run in ((start, low), (high, stop)) if run[0] < run[1]]
    return found


def row_major_range(box: Box, first: int, last: int) -> list[Box]:
    """Boxes that tile the elements of `box` from number `first` up to `last`, counted row-major."""
    if first >= last or not box:
        return [box] if first < last else []
    (start, _), rest = box[0], box[1:]
    row = math.prod(box_shape(rest))
    low, high = -(-first // row), last // row

    def within_row(number: int) -> list[Box]:
        inner = row_major_range(rest, max(first - number * row, 0), min(last - number * row, row))
        return [((start + number, start + number + 1), *each) for each in inner]

    whole_rows = [((start + low, start + high), *rest)] if low < high else []
    head = within_row(low - 1) if first % row else []
    return head + whole_rows + (within_row(high) if last % row and high >= low else [])


def relative(box: Box, within: Box) -> Box:
    """`box` counted from the corner of `within`."""
    return tuple([(start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, within, strict=True)])


def moved_into(box: Box, place: Box) -> Box:
    """The inverse of `relative`."""
    return tuple([(start + origin, stop + origin) for (start, stop), (origin, _) in zip(box, place, strict=True)])


def row_major_stride(shape: Sequence[int]) -> Shape:
    return tuple([math.prod([max(size, 1) for size in shape[dim + 1 :]]) for dim in range(len(shape))])


def as_shape(shape: object) -> Shape:
    sizes = as_ints(shape, "the tensor's shape")
    if any(size < 0 for size in sizes):
        raise LayoutError(f"a tensor's shape must not be negative, but got {sizes}.")
    return sizes


def chunk(start: int, stop: int, count: int, index: int) -> tuple[int, int]:
    """`torch.chunk`'s piece number `index` of `count`. The last pieces may be short or empty."""
    step = -((start - stop) // count)
    return min(start + index * step, stop), min(start + (index + 1) * step, stop)
