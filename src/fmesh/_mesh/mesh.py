"""Meshes: named axes over a universe of ranks."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, final

import attrs
from typing_extensions import TypeVar

from fmesh._core.errors import AxisError, LayoutError
from fmesh._core.inputs import Ints, as_int, as_name, as_names, as_sizes, plain_str
from fmesh._core.text import brief, did_you_mean
from fmesh._core.value import Value
from fmesh._mesh import factors as algebra
from fmesh._mesh import rank_order
from fmesh._mesh.layout import Layout, check_layout, trusted_layout
from fmesh._mesh.rank_order import RankOrder, Strided
from fmesh._mesh.universe import Ranks, Universe, axes_text

if TYPE_CHECKING:
    from fmesh._sharding.spec import NamedSharding

A = TypeVar("A", bound=str, default=Any)


@final
@attrs.frozen(init=False, repr=False, getstate_setstate=False, match_args=False)
class Mesh(Value, Generic[A]):
    """Named axes over a universe of ranks: the same value on every rank, with no group or device in it.

    All its methods are local.

    A slice stands for all its parallel copies. Make a mesh with `make_mesh`.

    >>> mesh = fmesh.make_mesh((2, 3), ("dp", "tp"))
    >>> mesh["dp"].copies()
    ((0, 3), (1, 4), (2, 5))
    >>> mesh["dp"].root == mesh
    True
    """

    layout: Layout
    axis_names: tuple[A, ...]
    universe: Universe

    def __init__(self, layout: Layout, axis_names: tuple[A, ...] | list[A], universe: Universe) -> None:
        self._assign(layout, axis_names, universe)

    def _assign(self, layout: Layout, axis_names: object, universe: Universe) -> None:
        check_layout(layout)
        if not isinstance(universe, Universe):
            raise TypeError(f"expected a Universe, but got {brief(universe)}. Make a mesh with make_mesh.")
        names = as_names(axis_names)
        if len(names) != len(layout.sizes):
            raise LayoutError(f"each axis needs one name, but got {len(names)} names for {layout}.")
        if len(universe._order) % layout._extent:
            raise LayoutError(f"copies of a mesh must tile its universe, but {layout} does not tile {universe}.")
        self._set(layout=layout, axis_names=names, universe=universe)

    # A bind uses meshes as dict keys throughout. attrs' `__hash__` and `__eq__` would take three Python calls, not one.
    def __hash__(self) -> int:
        return hash((self.layout.sizes, self.layout.strides, self.axis_names, self.universe.id))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mesh):
            return NotImplemented
        return (
            self.axis_names == other.axis_names
            and self.layout.sizes == other.layout.sizes
            and self.layout.strides == other.layout.strides
            and self.universe.id == other.universe.id
        )

    def _fields(self) -> tuple[Any, ...]:
        return *self.layout._fields(), self._plain_names, self.universe._fields()

    def _load(self, *fields: Any) -> None:
        if len(fields) != 4:
            raise TypeError(f"expected sizes, strides, names and a universe, but got {brief(fields)}.")
        universe = object.__new__(Universe)
        universe._load(*fields[3])
        self._assign(Layout(fields[0], fields[1]), fields[2], universe)

    @staticmethod
    def _root_of(universe: Universe) -> "Mesh[Any]":
        return assemble(universe._layout, universe._names, universe)

    @property
    def root(self) -> "Mesh[A]":
        """The mesh that `make_mesh` or `select` returned, from which this one derives."""
        return Mesh._root_of(self.universe)

    @property
    def axis_sizes(self) -> tuple[int, ...]:
        """In the order of `axis_names`."""
        return self.layout._axis_sizes

    @property
    def shape(self) -> Mapping[A, int]:
        """The size of each axis, by name."""
        return dict(zip(self.axis_names, self.axis_sizes, strict=True))

    @property
    def size(self) -> int:
        """The number of ranks in one copy."""
        return self.layout._size

    @property
    def num_copies(self) -> int:
        """How many parallel copies fill the universe. A root has one."""
        return len(self.universe._order) // self.size

    def __getitem__(self, axes: A | tuple[A, ...] | list[A]) -> "Mesh[A]":
        """The mesh of these axes, in the order given."""
        # A subset of valid axes is valid, so this hot path checks only the names.
        old, own = self.layout, self.axis_names
        if isinstance(axes, str) and axes in own:
            index = own.index(axes)
            return assemble(trusted_layout((old.sizes[index],), (old.strides[index],)), (own[index],), self.universe)
        indices = self._indices(axes if isinstance(axes, tuple | list) else (axes,))
        sizes, strides = [old.sizes[index] for index in indices], [old.strides[index] for index in indices]
        names = tuple([own[index] for index in indices])
        return assemble(trusted_layout(tuple(sizes), tuple(strides)), names, self.universe)

    def __contains__(self, axis: str) -> bool:
        """Whether it has an axis of this name. For a rank, ask `coordinate`."""
        return as_name(axis) in self.axis_names

    # Without this, `for x in mesh` would call `mesh[0]`.
    __iter__ = None

    def flatten(self, axes: tuple[A, ...] | list[A] | None = None, name: A | None = None) -> "Mesh[A]":
        """Merges `axes` (all by default) in the order given. The new axis takes the place of the earliest.

        >>> fmesh.make_mesh((2, 2, 2), ("a", "b", "c")).flatten(("a", "c"))["a_c"].copies()
        ((0, 1, 4, 5), (2, 3, 6, 7))
        """
        merged = self._indices(self.axis_names if axes is None else axes)
        names: list[Any] = list(self.axis_names)
        factors = self.layout._axes
        first = min(merged)
        names[first] = "_".join([names[index] for index in merged]) if name is None else name
        factors[first] = tuple([factor for index in merged for factor in factors[index]])
        kept = [index for index in range(len(names)) if index == first or index not in merged]
        layout = Layout._of([factors[index] for index in kept])
        return assemble(layout, as_names([names[index] for index in kept]), self.universe)

    def unflatten(self, axis: A, sizes: Ints, names: tuple[A, ...] | list[A]) -> "Mesh[A]":
        """Splits `axis` into axes of these sizes, major first. One size may be -1.

        >>> fmesh.make_mesh((8,), ("world",)).unflatten("world", (-1, 2), ("dp", "tp")).shape
        {'dp': 4, 'tp': 2}
        """
        index = self._index(axis)
        new_names = as_names(names)
        all_names = as_names(self.axis_names[:index] + new_names + self.axis_names[index + 1 :])
        new_sizes = as_sizes(sizes, len(new_names), self.axis_sizes[index])
        axes = self.layout._axes
        split = [
            part for new in algebra.row_major(new_sizes) if (part := algebra.compose(axes[index], new)) is not None
        ]
        if len(split) < len(new_sizes):
            raise LayoutError(
                f"axis {plain_str(axis)!r} of mesh {self._text()} is not evenly spaced, and no strided layout "
                f"splits it into {new_sizes}. Sizes {self.layout.sizes[index]} work, and so does any finer split of "
                "those. For other sizes make a new root: make_mesh(sizes, names, ranks=...)."
            )
        return assemble(Layout._of([*axes[:index], *split, *axes[index + 1 :]]), all_names, self.universe)

    def select(self, axis: A, index: SupportsIndex | slice) -> "Mesh[A]":
        """A new root over the ranks at `index` of `axis`. An int drops the axis; a slice keeps it.

        >>> fmesh.make_mesh((2, 3), ("pp", "dp")).select("pp", 1)
        Mesh(dp=3, ranks=[3-5])
        """
        at = self._index(axis)
        if self.num_copies != 1:
            raise LayoutError(
                f"select needs a mesh with one copy, but {self._text()} has {self.num_copies}. "
                "Select from its root, then slice."
            )
        names, sizes = list(self.axis_names), list(self.axis_sizes)
        chosen = _choose(range(sizes[at]), index, f"axis {plain_str(axis)!r} of mesh {self._text()}")
        if isinstance(index, slice):
            sizes[at] = len(chosen)
        elif len(names) == 1:
            raise LayoutError(
                f"a mesh needs at least one axis, but selecting {index} would drop the only one of "
                f"{self._text()}. Use slice({chosen[0]}, {chosen[0] + 1}) to keep it."
            )
        else:
            del names[at], sizes[at]
        order = self._selected_ranks(at, chosen)
        return Mesh._root_of(Universe._of(tuple(sizes), tuple(names), order, self.universe.name))

    def _selected_ranks(self, at: int, chosen: range) -> RankOrder:
        axes, order = self.layout._axes, self.universe._order
        in_ranks = [factors for axis in axes if (factors := self._in_ranks(axis)) is not None]
        if len(in_ranks) == len(axes) and (len(chosen) == 1 or len(in_ranks[at]) == 1):
            start = order[0] + algebra.offset_at(in_ranks[at], chosen[0])
            in_ranks[at] = ((len(chosen), chosen.step * in_ranks[at][0][1]),) if len(chosen) > 1 else ()
            return rank_order.strided(start, itertools.chain.from_iterable(in_ranks))
        steps = [algebra.offsets(axis) for axis in axes]
        steps[at] = [steps[at][index] for index in chosen]
        return rank_order.listed(order.take(map(sum, itertools.product(*steps))))

    def sharding(self, *partitions: A | tuple[A, ...] | tuple[int, A] | list[A] | None) -> "NamedSharding[A]":
        """`NamedSharding(self, P(*partitions))`, with axis names that a type checker can check.

        >>> fmesh.make_mesh((2, 2), ("dp", "tp")).sharding(None, "tp")
        NamedSharding(Mesh(dp=2, tp=2), P(None, 'tp'))
        """
        # A sharding holds its mesh, so its module imports this one, and can be imported here only at the call.
        from fmesh._sharding.spec import NamedSharding, P

        given: tuple[Any, ...] = partitions
        return NamedSharding(self, P(*given))

    def copies(self) -> tuple[tuple[int, ...], ...]:
        """The ranks of every parallel copy, each row-major."""
        order, steps = self.universe._order, algebra.offsets(self.layout._flat)
        starts = algebra.offsets(algebra.complement(self.layout._flat, len(order)))
        ranks = order.expand()
        return tuple([tuple([ranks[start + step] for step in steps]) for start in starts])

    def ranks(self, rank: SupportsIndex) -> tuple[int, ...]:
        """The ranks of the copy that holds `rank`, row-major."""
        flat = self.layout._flat
        start = algebra.origin(flat, self._position(rank))
        return tuple(self.universe._order.take(algebra.offsets(flat, start)))

    def coordinate(self, rank: SupportsIndex) -> Mapping[A, int] | None:
        """Where `rank` lies along each axis, or None for a rank outside the universe."""
        position = self.universe._order.position(as_int(rank, "rank"))
        if position is None:
            return None
        places = [algebra.index_of(axis, position) for axis in self.layout._axes]
        return dict(zip(self.axis_names, places, strict=True))

    def rank_at(self, coordinate: Mapping[A, int]) -> int:
        """The inverse of `coordinate`, for a mesh with one copy. A negative place counts from the end.

        >>> fmesh.make_mesh((2, 3), ("pp", "dp")).rank_at({"pp": -1, "dp": 1})
        4
        """
        if not isinstance(coordinate, Mapping):
            raise TypeError(f"a coordinate maps axis names to places, as in {{'dp': 0}}, but got {brief(coordinate)}.")
        if self.num_copies != 1:
            raise LayoutError(
                f"rank_at needs a mesh with one copy, but {self._text()} has {self.num_copies}. Ask its root, or "
                "index `ranks(rank)` for the copy that holds a rank."
            )
        places = {self._index(axis): as_int(place, "each place in a coordinate") for axis, place in coordinate.items()}
        position = 0
        for at, (name, size) in enumerate(zip(self._plain_names, self.axis_sizes, strict=True)):
            if at not in places:
                raise AxisError(f"a coordinate in mesh {self._text()} needs every axis, but {name!r} is missing.")
            place = _choose(range(size), places[at], f"axis {name!r} of mesh {self._text()}")[0]
            position += algebra.offset_at(self.layout._axes[at], place)
        return self.universe._order[position]

    def _position(self, rank: SupportsIndex) -> int:
        position = self.universe._order.position(as_int(rank, "rank"))
        if position is None:
            raise LayoutError(
                f"rank {rank} is not in mesh {self._text()}, whose ranks are {self.universe._ranks_text()}."
            )
        return position

    def _in_ranks(self, factors: algebra.Factors) -> algebra.Factors | None:
        """Converts factors over positions to factors over ranks, or returns None if the universe is too irregular."""
        order = self.universe._order
        return algebra.compose(order.factors, factors) if isinstance(order, Strided) else None

    @property
    def _plain_names(self) -> tuple[str, ...]:
        return tuple(map(plain_str, self.axis_names))

    def _index(self, axis: object) -> int:
        name = as_name(axis)
        if name in self.axis_names:
            return self.axis_names.index(name)
        hint = did_you_mean(plain_str(name), self._plain_names)
        if name in self.universe._names:
            hint = " Its root has: use `.root`."
        raise AxisError(f"mesh {self._text()} has no axis {plain_str(name)!r}.{hint}")

    def _indices(self, axes: object) -> list[int]:
        if type(axes) is tuple:
            own = self.axis_names
            found = [own.index(axis) for axis in axes if type(axis) is str and axis in own]
            if 0 < len(axes) == len(set(found)):
                return found
        return [self._index(name) for name in as_names(axes)]

    def _text(self) -> str:
        """Formats the mesh as `(dp=2, tp=4)`, with whatever else tells it from others of that shape."""
        universe, root = self.universe, self.root
        own = axes_text(self.axis_names, self.axis_sizes)
        if self == root:
            return f"({own}{universe._details()})"
        known = set(zip(root.axis_names, root.layout._axes, strict=True))
        labels = [
            size if (name, axis) in known or not axis else f"{size}[{' '.join(f'{n}:{s}' for n, s in axis)}]"
            for name, size, axis in zip(self.axis_names, self.axis_sizes, self.layout._axes, strict=True)
        ]
        whole = axes_text(universe._names, universe._sizes)
        return f"({axes_text(self.axis_names, labels)} of {whole}{universe._details()})"

    def __repr__(self) -> str:
        return f"Mesh{self._text()}"


def assemble(layout: Layout, names: tuple[Any, ...], universe: Universe) -> Mesh[Any]:
    """Builds a mesh from parts that are known to fit, without checking them."""
    mesh: Mesh[Any] = object.__new__(Mesh)
    object.__setattr__(mesh, "layout", layout)
    object.__setattr__(mesh, "axis_names", names)
    object.__setattr__(mesh, "universe", universe)
    return mesh


def _choose(along: range, index: object, what: str) -> range:
    if isinstance(index, slice):
        parts = (index.start, index.stop, index.step)
        start, stop, step = (None if part is None else as_int(part, "each part of a slice") for part in parts)
        chosen = range(0) if step == 0 else along[start:stop:step]
    else:
        at = as_int(index, "the index")
        chosen = along[at:][:1] if -len(along) <= at < len(along) else range(0)
    if not chosen:
        raise LayoutError(f"{index} selects nothing from {what}, which has size {len(along)}.")
    return chosen


class HasMesh:
    """Marks a value that stands for its `mesh` where only the ranks matter. A BoundMesh is one."""

    __slots__ = ()
    mesh: Mesh[Any]


def check_mesh(value: object, what: str) -> None:
    if not isinstance(value, Mesh):
        hint = " Pass its `.mesh`." if isinstance(getattr(value, "mesh", None), Mesh) else ""
        if type(value).__name__ == "DeviceMesh":
            hint = " Pass fmesh.unbind(device_mesh)."
        raise TypeError(f"{what} must be an fmesh.Mesh, but got a {type(value).__name__}.{hint}")


def make_mesh(
    axis_sizes: Ints, axis_names: tuple[A, ...] | list[A], *, ranks: Ranks | None = None, universe: str = ""
) -> Mesh[A]:
    """A root mesh. It needs no running job, and equal calls give equal meshes everywhere. Local.

    Args:
        axis_sizes: one size for each axis, major first. With `ranks`, one may be -1.
        axis_names: one name for each axis.
        ranks: the global ranks, flat or in the mesh's shape. By default 0, 1, 2 and so on.
        universe: a name that keeps this world apart from another of the same shape and ranks.

    >>> fmesh.make_mesh((-1, 2), ("dp", "tp"), ranks=range(4, 12), universe="learner")
    Mesh(dp=4, tp=2, ranks=[4-11], universe='learner')
    """
    return Mesh._root_of(Universe(axis_sizes, axis_names, ranks=ranks, name=universe))


def concatenate(*meshes: Mesh[A]) -> Mesh[A]:
    """One mesh with the axes of all these, which must share a universe and must not overlap. Local.

    >>> mesh = fmesh.make_mesh((2, 3), ("dp", "tp"))
    >>> fmesh.concatenate(mesh["dp"], mesh["tp"]) == mesh
    True
    """
    if not meshes:
        raise LayoutError("concatenate needs at least one mesh, but got none.")
    for mesh in meshes:
        check_mesh(mesh, "each argument of concatenate")
        if mesh.universe != meshes[0].universe:
            raise LayoutError(
                f"only meshes of one universe concatenate, but got {meshes[0].universe} and {mesh.universe}. "
                "Derive them all from one make_mesh call."
            )
    names = as_names([name for mesh in meshes for name in mesh.axis_names])
    try:
        layout = Layout._of([axis for mesh in meshes for axis in mesh.layout._axes])
    except LayoutError:
        raise LayoutError(
            f"axes must not overlap or interleave, but those of {' and '.join(m._text() for m in meshes)} do. "
            "Take them all from one view of the root."
        ) from None
    return assemble(layout, names, meshes[0].universe)
