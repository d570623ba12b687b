"""`P` and `NamedSharding`: which box of a tensor each rank holds."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Generic, SupportsIndex, TypeAlias, final

import attrs

from fmesh._core.errors import AxisError, LayoutError
from fmesh._core.inputs import Ints, as_int, as_items, as_name, plain_str
from fmesh._core.text import brief
from fmesh._core.value import Value
from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._mesh.mesh import A, Mesh, check_mesh
from fmesh._mesh.queries import axis_factors, axis_number, position_of
from fmesh._sharding.boxes import Region, as_shape, chunk, region_shape, slices
from fmesh._torch.placements import Placement, placements_for

MAX_PACKED = 1 << 16

Written: TypeAlias = tuple[tuple[str | int, ...], ...]
"""Partitions with their packing factors, as `P` takes them."""


def _is_int(item: object) -> bool:
    return not isinstance(item, str | bool) and (type(item) is int or isinstance(item, SupportsIndex))


def _read_partition(given: object) -> tuple[int, tuple[str, ...]]:
    """Returns the packing factor and the axes of one dim."""
    listed = (given,) if isinstance(given, str) else () if given is None else given
    items = as_items(listed, "each partition that is not an axis name or None", "('tp', 'dp')")
    if not any(map(_is_int, items)):
        return 1, tuple(plain_str(as_name(axis)) for axis in items)
    if len(items) != 2 or _is_int(items[1]):
        raise LayoutError(f"a packed dim takes one leading int and one axis, as in (2, 'tp'), but got {brief(given)}.")
    factor = as_int(items[0], "a packing factor")
    if not 1 <= factor <= MAX_PACKED:
        raise LayoutError(f"a packing factor must be from 1 to {MAX_PACKED:,}, but got {brief(given)}.")
    return factor, (plain_str(as_name(items[1])),)


@final
@attrs.frozen(init=False, repr=False, getstate_setstate=False, match_args=False)
class P(Value):
    """A partition spec: for each tensor dim, the mesh axes that split it, major first, or None. Local.

    An int before an axis *packs* the dim: `(2, "tp")` chunks it in two and splits each half over tp, as fused gate
    and up weights are. A rank then holds a box of each half, laid end to end.

    >>> fmesh.P(("tp", "dp"), None)
    P(('tp', 'dp'))
    >>> fmesh.P((2, "tp")), fmesh.P((2, "tp")).partitions
    (P((2, 'tp')), (('tp',),))
    """

    partitions: tuple[tuple[str, ...], ...]
    """The axes of each dim as a tuple, without trailing empty ones."""
    _packing: tuple[int, ...]
    """The packing factor of each dim in `partitions`, or an empty tuple if none is packed."""

    def __init__(self, *partitions: str | tuple[str | int, ...] | list[str] | list[str | int] | None) -> None:
        self._load(*partitions)

    def _fields(self) -> tuple[Any, ...]:
        if not self._packing:
            return self.partitions
        dims = zip(self._packing, self.partitions, strict=True)
        return tuple(axes if factor == 1 else (factor, *axes) for factor, axes in dims)

    def _load(self, *fields: Any) -> None:
        dims = list(map(_read_partition, fields))
        while dims and not dims[-1][1]:
            dims.pop()
        used = [axis for _, axes in dims for axis in axes]
        if len(set(used)) != len(used):
            raise AxisError(f"an axis may split a tensor only once, but one is repeated in P{brief(fields)}.")
        packing = tuple(factor for factor, _ in dims)
        self._set(partitions=tuple(axes for _, axes in dims), _packing=packing if max(packing, default=1) > 1 else ())

    def __repr__(self) -> str:
        shown = [None if not axes else axes[0] if len(axes) == 1 else axes for axes in self._fields()]
        return f"P({', '.join(map(repr, shown))})"


def written(spec: P) -> Written:
    """Returns the arguments that rebuild `spec`. Store and compare these, since `partitions` omits the packing."""
    return spec._fields()


def packing(spec: P) -> tuple[int, ...]:
    """Returns the packing factor of each dim in `partitions`, or an empty tuple if none is packed."""
    return spec._packing


@final
@attrs.frozen(init=False, repr=False, getstate_setstate=False, match_args=False)
class NamedSharding(Value, Generic[A]):
    """A partition spec on a mesh. Axes that the spec does not name hold replicas. All its methods are local.

    >>> mesh = fmesh.make_mesh((2, 2), ("dp", "tp"))
    >>> fmesh.NamedSharding(mesh, fmesh.P("dp")).indices((5, 3), rank=2)
    (slice(3, 5, None), slice(0, 3, None))
    """

    mesh: Mesh[A]
    spec: P

    def __init__(self, mesh: Mesh[A], spec: P) -> None:
        self._assign(mesh, spec)

    def _assign(self, mesh: Mesh[Any], spec: P) -> None:
        check_mesh(mesh, "a sharding's mesh")
        if not isinstance(spec, P):
            raise TypeError(f"a sharding's spec must be a P, such as P('dp'), but got {brief(spec)}.")
        for axis in itertools.chain.from_iterable(spec.partitions):
            axis_number(mesh, axis)
        self._set(mesh=mesh, spec=spec)

    def _fields(self) -> tuple[Any, ...]:
        return self.mesh, written(self.spec)

    def _load(self, *fields: Any) -> None:
        if len(fields) != 2:
            raise TypeError(f"expected a mesh and partitions, but got {brief(fields)}.")
        self._assign(fields[0], P(*fields[1]))

    def indices(self, shape: Ints, rank: SupportsIndex) -> tuple[slice, ...]:
        """The block that `rank` holds of a tensor of this shape: nested `torch.chunk`, major axis first."""
        if self.spec._packing:
            raise LayoutError(f"under {self.spec} a rank holds several boxes. Ask for them with `boxes`.")
        return self.boxes(shape, rank)[0]

    def boxes(self, shape: Ints, rank: SupportsIndex) -> tuple[tuple[slice, ...], ...]:
        """All that `rank` holds: one box, or under a packed spec several, in the order in which they are laid.

        >>> fmesh.NamedSharding(fmesh.make_mesh((2,), ("tp",)), fmesh.P((2, "tp"))).boxes((8,), rank=1)
        ((slice(2, 4, None),), (slice(6, 8, None),))
        """
        return tuple(map(slices, itertools.product(*self._region(as_shape(shape), as_int(rank, "rank")))))

    def shard_shape(self, shape: Ints, rank: SupportsIndex) -> tuple[int, ...]:
        """The shape of what `rank` holds of a tensor of this shape.

        >>> fmesh.NamedSharding(fmesh.make_mesh((2,), ("dp",)), fmesh.P("dp")).shard_shape((5, 3), rank=1)
        (2, 3)
        """
        return region_shape(self._region(as_shape(shape), as_int(rank, "rank")))

    @property
    def placements(self) -> tuple[Placement, ...]:
        """torch's, one for each axis of the mesh, for `redistribute`, `from_local` and `local_map`.

        >>> fmesh.NamedSharding(fmesh.make_mesh((2, 2), ("dp", "tp")), fmesh.P(None, "tp")).placements
        (Replicate(), Shard(dim=1))
        """
        splits = [[self.mesh.axis_names.index(axis) for axis in axes] for axes in self.spec.partitions]
        return placements_for(self.mesh.axis_sizes, splits, self.spec._packing)

    @functools.cached_property
    def _splits(self) -> tuple[tuple[tuple[int, Factors], ...], ...]:
        """The size and the factors of each axis that splits a dim, for each dim in the spec."""
        mesh = self.mesh
        by_name = dict(zip(mesh.axis_names, zip(mesh.axis_sizes, axis_factors(mesh), strict=True), strict=True))
        return tuple(tuple(by_name[axis] for axis in axes) for axes in self.spec.partitions)

    @functools.cached_property
    def _split_factors(self) -> Factors:
        return tuple(factor for axes in self._splits for _, factors in axes for factor in factors)

    def _check_ndim(self, shape: Sequence[int]) -> None:
        if len(self.spec.partitions) > len(shape):
            raise LayoutError(
                f"{self.spec} splits dim {len(self.spec.partitions) - 1}, but a tensor of shape {tuple(shape)} "
                f"has only {len(shape)} dims."
            )

    def _region(self, shape: Sequence[int], rank: int) -> Region:
        self._check_ndim(shape)
        position = position_of(self.mesh, rank)
        region: list[tuple[tuple[int, int], ...]] = [((0, size),) for size in shape]
        for dim, factor in enumerate(self.spec._packing):
            region[dim] = tuple([chunk(0, shape[dim], factor, part) for part in range(factor)])
        for dim, axes in enumerate(self._splits):
            for count, factors in axes:
                index = algebra.index_of(factors, position)
                region[dim] = tuple([chunk(*span, count, index) for span in region[dim]])
        return tuple(region)

    def __repr__(self) -> str:
        return f"NamedSharding({self.mesh}, {self.spec})"
