"""Which block of a tensor each rank holds."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeAlias, final

import attrs

from fmesh import _factors
from fmesh._errors import AxisError, LayoutError
from fmesh._factors import Factors
from fmesh._inputs import Ints, as_ints, as_items, as_name, plain_str
from fmesh._mesh import Mesh, check_mesh
from fmesh._text import brief
from fmesh._value import Value

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]
"""A block of a tensor: (start, stop) for each dim."""


def whole(shape: Iterable[int]) -> Box:
    return tuple([(0, size) for size in shape])


def box_shape(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def slices(box: Box) -> tuple[slice, ...]:
    return tuple([slice(start, stop) for start, stop in box])


def overlap(first: Box, second: Box) -> Box | None:
    """The elements in both boxes, or None if there are none."""
    both = tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True)])
    return both if all(start < stop for start, stop in both) else None


def as_shape(shape: object) -> Shape:
    sizes = as_ints(shape, "the tensor's shape")
    if any(size < 0 for size in sizes):
        raise LayoutError(f"a tensor's shape must not be negative, but got {sizes}.")
    return sizes


def _chunk(start: int, stop: int, count: int, index: int) -> tuple[int, int]:
    """`torch.chunk`'s piece number `index` of `count`. The last pieces may be short or empty."""
    step = -((start - stop) // count)
    return min(start + index * step, stop), min(start + (index + 1) * step, stop)


@final
@attrs.frozen(init=False, repr=False, getstate_setstate=False)
class P(Value):
    """A partition spec: for each tensor dim, the mesh axes that split it, major first, or None.

    >>> fmesh.P(("tp", "dp"), None)
    P(('tp', 'dp'))
    """

    partitions: tuple[tuple[str, ...], ...]
    """The axes of each dim as a tuple, without trailing empty ones."""

    def __init__(self, *partitions: str | tuple[str, ...] | list[str] | None) -> None:
        self._load(*partitions)

    def _fields(self) -> tuple[Any, ...]:
        return self.partitions

    def _load(self, *fields: Any) -> None:
        dims = []
        for field in fields:
            axes = (field,) if isinstance(field, str) else () if field is None else field
            items = as_items(axes, "each partition that is not an axis name or None", "('tp', 'dp')")
            dims.append(tuple(plain_str(as_name(axis)) for axis in items))
        while dims and not dims[-1]:
            dims.pop()
        used = [axis for dim in dims for axis in dim]
        if len(set(used)) != len(used):
            raise AxisError(f"an axis may split a tensor only once, but one is repeated in P{brief(fields)}.")
        self._set(partitions=tuple(dims))

    def __repr__(self) -> str:
        shown = [None if not axes else axes[0] if len(axes) == 1 else axes for axes in self.partitions]
        return f"P({', '.join(map(repr, shown))})"


@final
@attrs.frozen(init=False, repr=False, getstate_setstate=False)
class NamedSharding(Value):
    """A partition spec on a mesh. Axes that the spec does not name hold replicas.

    >>> mesh = fmesh.make_mesh((2, 2), ("dp", "tp"))
    >>> fmesh.NamedSharding(mesh, fmesh.P("dp")).indices((5, 3), rank=2)
    (slice(3, 5, None), slice(0, 3, None))
    """

    mesh: Mesh[Any]
    spec: P

    def __init__(self, mesh: Mesh[Any], spec: P) -> None:
        self._assign(mesh, spec)

    def _assign(self, mesh: Mesh[Any], spec: P) -> None:
        check_mesh(mesh, "a sharding's mesh")
        if not isinstance(spec, P):
            raise TypeError(f"a sharding's spec must be a P, such as P('dp'), but got {brief(spec)}.")
        for axis in itertools.chain.from_iterable(spec.partitions):
            mesh._index(axis)
        self._set(mesh=mesh, spec=spec)

    def _fields(self) -> tuple[Any, ...]:
        return self.mesh, self.spec.partitions

    def _load(self, *fields: Any) -> None:
        if len(fields) != 2:
            raise TypeError(f"expected a mesh and partitions, but got {brief(fields)}.")
        self._assign(fields[0], P(*fields[1]))

    def indices(self, shape: Ints, rank: SupportsIndex) -> tuple[slice, ...]:
        """The block that `rank` holds of a tensor of this shape: nested `torch.chunk`, major axis first."""
        return slices(self._box(as_shape(shape), rank))

    @functools.cached_property
    def _splits(self) -> tuple[tuple[tuple[int, Factors], ...], ...]:
        """For each dim in the spec, the size and the factors of each axis that splits it."""
        layout, index = self.mesh.layout, self.mesh.axis_names.index
        return tuple(
            tuple((math.prod(layout.sizes[index(axis)]), layout._axis(index(axis))) for axis in axes)
            for axes in self.spec.partitions
        )

    @property
    def _cuts(self) -> tuple[tuple[int, ...], ...]:
        """How each dim is cut. Shardings with equal cuts make equal blocks, whatever their meshes."""
        cuts = [tuple(size for size, _ in axes if size > 1) for axes in self._splits]
        while cuts and not cuts[-1]:
            cuts.pop()
        return tuple(cuts)

    @functools.cached_property
    def _split_factors(self) -> Factors:
        return tuple(factor for axes in self._splits for _, factors in axes for factor in factors)

    @functools.cached_property
    def _replica_factors(self) -> Factors:
        used = set(itertools.chain.from_iterable(self.spec.partitions))
        axes = zip(self.mesh.axis_names, self.mesh.layout._axes, strict=True)
        return tuple(factor for name, factors in axes if name not in used for factor in factors)

    def _check_ndim(self, shape: Sequence[int]) -> None:
        if len(self.spec.partitions) > len(shape):
            raise LayoutError(
                f"{self.spec} splits dim {len(self.spec.partitions) - 1}, but a tensor of shape {tuple(shape)} "
                f"has only {len(shape)} dims."
            )

    def _box(self, shape: Sequence[int], rank: SupportsIndex) -> Box:
        self._check_ndim(shape)
        position = self.mesh._position(rank)
        box = list(whole(shape))
        for dim, axes in enumerate(self._splits):
            for count, factors in axes:
                box[dim] = _chunk(*box[dim], count, _factors.index_of(factors, position))
        return tuple(box)

    def _block_index(self, rank: int) -> int:
        """Which block `rank` holds, counted row-major over the cuts."""
        return _factors.index_of(self._split_factors, self.mesh._position(rank))

    def _same_replica(self, other: int, rank: int) -> bool:
        """Whether the two ranks differ only along the axes that split the tensor."""
        position, factors = self.mesh._position, self._split_factors
        return self.mesh._holds(other) and _factors.origin(factors, position(other)) == _factors.origin(
            factors, position(rank)
        )

    def _holders(self, shape: Shape, wanted: Box, peer: int) -> Iterator[tuple[int, Box]]:
        """The blocks that overlap `wanted`, each with the rank that holds it in the replica of `peer`.

        The cost follows the number of blocks found, not the size of the mesh.
        """
        if not all(start < stop for start, stop in wanted):
            return
        base = _factors.origin(self._split_factors, self.mesh._position(peer))
        splits = self._splits + ((),) * (len(shape) - len(self._splits))
        along = [_overlapping_chunks(size, *wanted[dim], splits[dim]) for dim, size in enumerate(shape)]
        for choice in itertools.product(*along):
            rank = self.mesh.universe._order[base + sum([offset for offset, _ in choice])]
            yield rank, tuple([span for _, span in choice])

    def __repr__(self) -> str:
        return f"NamedSharding({self.mesh}, {self.spec})"


def _overlapping_chunks(
    size: int, low: int, high: int, axes: Iterable[tuple[int, Factors]]
) -> list[tuple[int, tuple[int, int]]]:
    """The (position offset, span) of each nested chunk of one dim that meets `low` up to `high`."""
    found = [(0, (0, size))]
    for count, factors in axes:
        finer = []
        for offset, (start, stop) in found:
            step = -((start - stop) // count)
            for index in range((max(low, start) - start) // step, (min(high, stop) - 1 - start) // step + 1):
                finer.append((offset + _factors.offset_at(factors, index), _chunk(start, stop, count, index)))
        found = finer
    return found
