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
"""The part of a tensor that a rank holds: each dim's runs, laid end to end. Only a packed dim has several runs."""


def whole(shape: Iterable[int]) -> Box:
    return tuple([(0, size) for size in shape])


def box_shape(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def as_region(box: Box) -> Region:
    return tuple([(run,) for run in box])


def region_shape(region: Region) -> Shape:
    return tuple([sum([stop - start for start, stop in runs]) for runs in region])


def boxes_in(region: Region) -> list[tuple[Box, Box]]:
    """Returns each box of a region, paired with its place in the shard that lays them end to end."""
    places = []
    for runs in region:
        stops = itertools.accumulate([stop - start for start, stop in runs], initial=0)
        places.append(list(itertools.pairwise(stops)))
    return list(zip(itertools.product(*region), itertools.product(*places), strict=True))


def slices(box: Box) -> tuple[slice, ...]:
    return tuple([slice(start, stop) for start, stop in box])


def overlap(first: Box, second: Box) -> Box | None:
    """Returns the box of the elements that are in both boxes, or None if there are none."""
    both = tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True)])
    return both if all(start < stop for start, stop in both) else None


def outside_of(box: Box, hole: Box) -> list[Box]:
    """Returns boxes that tile what is left of `box` without `hole`, which must lie within it."""
    found = []
    for dim, ((start, stop), (low, high)) in enumerate(zip(box, hole, strict=True)):
        found += [(*hole[:dim], run, *box[dim + 1 :]) for run in ((start, low), (high, stop)) if run[0] < run[1]]
    return found


def row_major_range(box: Box, first: int, last: int) -> list[Box]:
    """Returns boxes that tile the elements of `box` from number `first` up to `last`, counted row-major."""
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
    """Returns `box` in coordinates that start at the corner of `within`."""
    return tuple([(start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, within, strict=True)])


def moved_into(box: Box, place: Box) -> Box:
    """Undoes `relative`: returns `box`, which is counted from the corner of `place`, in the outer coordinates."""
    return tuple([(start + origin, stop + origin) for (start, stop), (origin, _) in zip(box, place, strict=True)])


def row_major_stride(shape: Sequence[int]) -> Shape:
    return tuple([math.prod([max(size, 1) for size in shape[dim + 1 :]]) for dim in range(len(shape))])


def as_shape(shape: object) -> Shape:
    sizes = as_ints(shape, "the tensor's shape")
    if any(size < 0 for size in sizes):
        raise LayoutError(f"a tensor's shape must not be negative, but got {sizes}.")
    return sizes


def chunk(start: int, stop: int, count: int, index: int) -> tuple[int, int]:
    """Returns piece `index` of `count`, as `torch.chunk` cuts them. The last pieces may be short or empty."""
    step = -((start - stop) // count)
    return min(start + index * step, stop), min(start + (index + 1) * step, stop)
