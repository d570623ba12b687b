"""Which positions of a universe each axis of a mesh addresses."""

import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any, Self, SupportsIndex, final

import attrs

from fmesh._core.errors import LayoutError
from fmesh._core.inputs import Ints, as_int, as_items, check_world_size
from fmesh._core.text import brief
from fmesh._core.value import Value
from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors

_EXAMPLE = "((2,), (3, 4))"


def _as_rows(value: object, what: str) -> list[tuple[int, ...]]:
    """Checks that `value` has exactly two levels of nesting, with ints at the bottom."""
    rows = [as_items(row, f"each axis in {what}", "(3, 4)") for row in as_items(value, what, _EXAMPLE)]
    return [tuple(as_int(item, f"each factor in {what} (a tuple of tuples)") for item in row) for row in rows]


@final
@attrs.frozen(init=False, getstate_setstate=False)
class Layout(Value):
    """One tuple of sizes and one of strides for each axis, major factor first. All its methods are local.

    The form is canonical: neighbouring factors that continue each other are merged and factors of size 1
    are dropped, so layouts that address the same positions in the same order are equal.

    >>> fmesh.Layout(((2, 2), (1,)), ((2, 1), (4,)))
    Layout(sizes=((4,), ()), strides=((1,), ()))
    """

    sizes: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]

    def __init__(self, sizes: Iterable[Ints], strides: Iterable[Ints]) -> None:
        self._load(sizes, strides)

    def _fields(self) -> tuple[Any, ...]:
        return self.sizes, self.strides

    def _load(self, *fields: Any) -> None:
        if len(fields) != 2:
            raise TypeError(f"expected sizes and strides, but got {brief(fields)}.")
        sizes, strides = _as_rows(fields[0], "sizes"), _as_rows(fields[1], "strides")
        got = f"sizes {brief(tuple(sizes))} and strides {brief(tuple(strides))}"
        if list(map(len, sizes)) != list(map(len, strides)):
            raise LayoutError(f"each size needs one stride, but got {got}.")
        axes = [tuple(zip(*axis, strict=True)) for axis in zip(sizes, strides, strict=True)]
        for size, stride in itertools.chain.from_iterable(axes):
            if size < 1 or stride < (0 if size == 1 else 1):
                raise LayoutError(f"sizes and strides must be positive, but got {got}.")
        self._assign(axes)

    @classmethod
    def _of(cls, axes: Iterable[Iterable[tuple[int, int]]]) -> Self:
        layout = object.__new__(cls)
        layout._assign(axes)
        return layout

    def _assign(self, axes: Iterable[Iterable[tuple[int, int]]]) -> None:
        merged = [algebra.merge(axis) for axis in axes]
        object.__setattr__(self, "sizes", tuple([tuple([size for size, _ in axis]) for axis in merged]))
        object.__setattr__(self, "strides", tuple([tuple([stride for _, stride in axis]) for axis in merged]))
        extent = 1
        for stride, size in sorted([(stride, size) for axis in merged for size, stride in axis]):
            if stride % extent:
                raise LayoutError(
                    f"axes must not overlap or interleave, but in sizes {brief(self.sizes)} and strides "
                    f"{brief(self.strides)} the stride {stride} is not a multiple of {extent}, the span of "
                    "the finer factors."
                )
            extent = size * stride
            check_world_size(extent)

    @property
    def _axes(self) -> list[Factors]:
        return list(map(tuple, map(zip, self.sizes, self.strides)))

    @property
    def _flat(self) -> Factors:
        """The factors of all axes, merged into one axis."""
        return algebra.merge(itertools.chain.from_iterable(map(zip, self.sizes, self.strides)))

    @property
    def _axis_sizes(self) -> tuple[int, ...]:
        # `torch.compile` takes an int that has changed between calls for a symbol. `index` makes it a number again.
        return tuple(map(operator.index, map(math.prod, self.sizes)))

    @property
    def _size(self) -> int:
        return math.prod(self._axis_sizes)

    @property
    def _extent(self) -> int:
        """The size of the smallest space that copies of this layout tile."""
        return max([size * stride for size, stride in self._flat], default=1)

    def compose(self, inner: "Layout") -> "Layout":
        """The layout with the axes of `inner`, whose positions count row-major through this one.

        >>> fmesh.Layout([[4]], [[2]]).compose(fmesh.Layout([[2], [2]], [[2], [1]]))
        Layout(sizes=((2,), (2,)), strides=((4,), (2,)))
        """
        check_layout(inner)
        if (left := inner._extent) > self._size:
            raise LayoutError(f"{inner} spans {left} positions, but {self} has only {self._size}.")
        # Only the factors that `inner` reaches count, and the last of them may be used in part.
        reached: list[tuple[int, int]] = []
        for size, stride in reversed(self._flat):
            reached.insert(0, (min(size, left), stride))
            left = -(-left // size)
        axes, outer = [], algebra.merge(reached)
        for axis in inner._axes:
            composed = algebra.compose(outer, axis)
            if composed is None:
                raise LayoutError(f"no strided layout expresses {self} composed with {inner}.")
            axes.append(composed)
        return Layout._of(axes)

    def splice(self, start: SupportsIndex, stop: SupportsIndex, other: "Layout") -> "Layout":
        """This layout with the axes `start` up to `stop` replaced by those of `other`."""
        check_layout(other)
        first, last = as_int(start, "start"), as_int(stop, "stop")
        axes = self._axes
        if not 0 <= first <= last <= len(axes):
            raise LayoutError(f"splice needs 0 <= start <= stop <= {len(axes)}, but got {first} and {last}.")
        return Layout._of(axes[:first] + other._axes + axes[last:])

    def complement(self, size: SupportsIndex) -> "Layout":
        """One axis over the first position of each copy of this layout in a space of `size`, ascending.

        >>> fmesh.Layout([[2]], [[2]]).complement(8)
        Layout(sizes=((2, 2),), strides=((4, 1),))
        """
        span = as_int(size, "size")
        if span < 1 or span % self._extent:
            raise LayoutError(f"copies of {self} fill only multiples of {self._extent} positions, but got {span}.")
        return Layout._of([algebra.complement(self._flat, span)])


def trusted_layout(sizes: tuple[tuple[int, ...], ...], strides: tuple[tuple[int, ...], ...]) -> Layout:
    """Builds a layout from parts that are known to be canonical, without checking them."""
    layout = object.__new__(Layout)
    object.__setattr__(layout, "sizes", sizes)
    object.__setattr__(layout, "strides", strides)
    return layout


def check_layout(value: object) -> None:
    if not isinstance(value, Layout):
        raise TypeError(f"expected a Layout, but got {brief(value)} ({type(value).__name__}).")
