"""`P` and `NamedSharding`: which box of a tensor each rank holds."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, SupportsIndex, final

import attrs

from fmesh._core.errors import AxisError, LayoutError
from fmesh._core.inputs import Ints, as_int, as_items, as_name, plain_str
from fmesh._core.public import Public
from fmesh._core.text import brief
from fmesh._core.value import Value
from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._mesh.mesh import Mesh, check_mesh
from fmesh._mesh.queries import axis_factors, axis_number, position_of
from fmesh._sharding.boxes import Box, as_shape, chunk, slices, whole


@final
@attrs.frozen(init=False, repr=False, getstate_setstate=False)
class P(Value, metaclass=Public):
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
class NamedSharding(Value, metaclass=Public):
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
            axis_number(mesh, axis)
        self._set(mesh=mesh, spec=spec)

    def _fields(self) -> tuple[Any, ...]:
        return self.mesh, self.spec.partitions

    def _load(self, *fields: Any) -> None:
        if len(fields) != 2:
            raise TypeError(f"expected a mesh and partitions, but got {brief(fields)}.")
        self._assign(fields[0], P(*fields[1]))

    def indices(self, shape: Ints, rank: SupportsIndex) -> tuple[slice, ...]:
        """The block that `rank` holds of a tensor of this shape: nested `torch.chunk`, major axis first."""
        return slices(self._box(as_shape(shape), as_int(rank, "rank")))

    @functools.cached_property
    def _splits(self) -> tuple[tuple[tuple[int, Factors], ...], ...]:
        """For each dim in the spec, the size and the factors of each axis that splits it."""
        mesh = self.mesh
        by_name = dict(zip(mesh.axis_names, zip(mesh.axis_sizes, axis_factors(mesh), strict=True), strict=True))
        return tuple(tuple(by_name[axis] for axis in axes) for axes in self.spec.partitions)

    @functools.cached_property
    def _split_factors(self) -> Factors:
        return tuple(factor for axes in self._splits for _, factors in axes for factor in factors)

    @functools.cached_property
    def _replica_factors(self) -> Factors:
        used = set(itertools.chain.from_iterable(self.spec.partitions))
        axes = zip(self.mesh.axis_names, axis_factors(self.mesh), strict=True)
        return tuple(factor for name, factors in axes if name not in used for factor in factors)

    def _check_ndim(self, shape: Sequence[int]) -> None:
        if len(self.spec.partitions) > len(shape):
            raise LayoutError(
                f"{self.spec} splits dim {len(self.spec.partitions) - 1}, but a tensor of shape {tuple(shape)} "
                f"has only {len(shape)} dims."
            )

    def _box(self, shape: Sequence[int], rank: int) -> Box:
        self._check_ndim(shape)
        position = position_of(self.mesh, rank)
        box = list(whole(shape))
        for dim, axes in enumerate(self._splits):
            for count, factors in axes:
                box[dim] = chunk(*box[dim], count, algebra.index_of(factors, position))
        return tuple(box)

    def __repr__(self) -> str:
        return f"NamedSharding({self.mesh}, {self.spec})"
