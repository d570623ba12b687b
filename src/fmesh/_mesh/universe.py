"""The identity that a root mesh shares with everything derived from it."""

import functools
import hashlib
import json
import math
from collections.abc import Iterable
from typing import Any, Self, TypeAlias, final

import attrs

from fmesh._core.errors import LayoutError
from fmesh._core.inputs import Array, Ints, as_names, as_sizes, plain_str
from fmesh._core.text import brief, rank_list
from fmesh._core.value import Value
from fmesh._mesh import factors as algebra
from fmesh._mesh import rank_order
from fmesh._mesh.layout import Layout
from fmesh._mesh.rank_order import RankOrder, Strided

Ranks: TypeAlias = Iterable[Any] | Array


@final
@attrs.frozen(init=False, repr=False, getstate_setstate=False)
class Universe(Value):
    """The ordered ranks of a root mesh, with its sizes, its axis names and an optional name. Local.

    `id` is a digest of those four, so equal arguments give an equal universe on every rank and in every job.
    `make_mesh` makes the universe; read it from `mesh.universe`.
    """

    id: str
    name: str = attrs.field(eq=False)
    _sizes: tuple[int, ...] = attrs.field(eq=False)
    _names: tuple[Any, ...] = attrs.field(eq=False)
    _order: RankOrder = attrs.field(eq=False)

    def __init__(
        self, axis_sizes: Ints, axis_names: Iterable[str], *, ranks: Ranks | None = None, name: str = ""
    ) -> None:
        names = as_names(axis_names)
        if ranks is None:
            sizes = as_sizes(axis_sizes, len(names), None)
            order = rank_order.first_ranks(math.prod(sizes))
        else:
            order, shape = rank_order.from_user(ranks)
            sizes = as_sizes(axis_sizes, len(names), len(order))
            if len(shape) > 1 and shape != sizes:
                raise LayoutError(f"ranks must be flat or have the mesh's shape {sizes}, but have shape {shape}.")
        self._assign(sizes, names, order, name)

    @classmethod
    def _of(cls, sizes: tuple[int, ...], names: tuple[Any, ...], order: RankOrder, name: str) -> Self:
        universe = object.__new__(cls)
        universe._assign(sizes, names, order, name)
        return universe

    def _assign(self, sizes: tuple[int, ...], names: tuple[Any, ...], order: RankOrder, name: object) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a universe's name must be a str, but got {brief(name)} ({type(name).__name__}).")
        self._set(name=plain_str(name), _sizes=sizes, _names=names, _order=order)
        self._set(id=hashlib.blake2b(self._json.encode(), digest_size=16).hexdigest())

    def _fields(self) -> tuple[Any, ...]:
        return self._sizes, tuple(map(plain_str, self._names)), self._order.state(), self.name

    def _load(self, *fields: Any) -> None:
        if len(fields) != 4:
            raise TypeError(f"expected sizes, names, ranks and a name, but got {brief(fields)}.")
        names, order = as_names(fields[1]), rank_order.from_state(fields[2])
        self._assign(as_sizes(fields[0], len(names), len(order)), names, order, fields[3])

    @functools.cached_property
    def ranks(self) -> tuple[int, ...]:
        """Every rank, row-major. Built on first use, so a large universe stays small until asked."""
        return tuple(self._order.expand())

    @functools.cached_property
    def _json(self) -> str:
        return json.dumps(self._fields())

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout._of(algebra.row_major(self._sizes))

    def _ranks_text(self) -> str:
        order = self._order
        if isinstance(order, Strided) and len(order.factors) == 1 and order.factors[0][1] == 1:
            return f"{order.lowest}-{order.highest}"
        head = rank_list(order.take(range(min(len(order), 8))))
        return head if len(order) <= 8 else f"{head}, ... #{self.id[:6]}"

    def _details(self) -> str:
        """Formats whatever tells this universe from the default one of its shape."""
        is_default = self._order == rank_order.first_ranks(len(self._order))
        ranks = "" if is_default else f", ranks=[{self._ranks_text()}]"
        return ranks + (f", universe={self.name!r}" if self.name else "")

    def __repr__(self) -> str:
        return f"Universe({axes_text(self._names, self._sizes)}{self._details()})"


def axes_text(names: Iterable[str], sizes: Iterable[object]) -> str:
    return ", ".join(f"{plain_str(name)}={size}" for name, size in zip(names, sizes, strict=True))
