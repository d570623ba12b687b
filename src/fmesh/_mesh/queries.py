"""Queries on meshes for fmesh's other packages. They are not methods, since a public method must be kept for good."""

from collections.abc import Iterable
from typing import Any

from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._mesh.layout import Layout
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.rank_order import RankOrder
from fmesh._mesh.universe import Universe


def ranks_of(mesh: Mesh[Any]) -> RankOrder:
    """Returns the ranks of all copies of the mesh, in the universe's order."""
    return mesh.universe._order


def holds(mesh: Mesh[Any], rank: int) -> bool:
    """Returns whether `rank` lies in any copy of the mesh."""
    return rank in mesh.universe._order


def position_of(mesh: Mesh[Any], rank: int) -> int:
    """Returns the place of `rank` in the universe. A rank outside it raises a LayoutError."""
    return mesh._position(rank)


def flat_index(mesh: Mesh[Any], rank: int) -> int:
    """Returns the row-major place of `rank` in its copy of the mesh."""
    return algebra.index_of(mesh.layout._flat, mesh._position(rank))


def rank_in_copy(mesh: Mesh[Any], peer: int, index: int) -> int:
    """Returns `mesh.ranks(peer)[index]`, at a cost that does not grow with the mesh."""
    flat = mesh.layout._flat
    return mesh.universe._order[algebra.origin(flat, mesh._position(peer)) + algebra.offset_at(flat, index)]


def axis_number(mesh: Mesh[Any], axis: object) -> int:
    """Returns the place of an axis among `axis_names`. An unknown name raises an AxisError."""
    return mesh._index(axis)


def plain_names(mesh: Mesh[Any]) -> tuple[str, ...]:
    """Returns the axis names as plain strings, whereas `axis_names` may hold enum members."""
    return mesh._plain_names


def sort_key(mesh: Mesh[Any]) -> tuple[Any, ...]:
    """Puts meshes in an order that is the same in every process."""
    return mesh.layout.sizes, mesh.layout.strides, mesh._plain_names, mesh.universe.id


def mesh_text(mesh: Mesh[Any]) -> str:
    """Formats a mesh for a message, as in `(dp=2, tp=4)`."""
    return mesh._text()


def axes_of(mesh: Mesh[Any]) -> list[Mesh[Any]]:
    """Returns each axis as a one-axis mesh."""
    return list(map(mesh.__getitem__, mesh.axis_names))


def axis_texts(mesh: Mesh[Any]) -> set[str]:
    """Names the axes of a mesh and of its universe that have several ranks, as in `dp=2 (stride 4)`.

    Manifests hold these texts, so they must never change.
    """
    found = set()
    for each in (mesh, root_mesh(mesh.universe)):
        for name, factors in zip(each._plain_names, map(algebra.merge, each.layout._axes), strict=True):
            if factors:
                sizes, strides = ("x".join(map(str, column)) for column in zip(*factors, strict=True))
                found.add(f"{name}={sizes}" if strides == "1" else f"{name}={sizes} (stride {strides})")
    return found


def axis_factors(mesh: Mesh[Any]) -> list[Factors]:
    return mesh.layout._axes


def flat_factors(layout: Layout) -> Factors:
    """Returns the factors of all axes, merged into one axis."""
    return layout._flat


def copy_factors(mesh: Mesh[Any]) -> Factors:
    """Returns factors that step through the first position of each copy of the mesh."""
    return algebra.complement(mesh.layout._flat, len(mesh.universe._order))


def in_ranks(mesh: Mesh[Any], factors: Factors) -> Factors | None:
    """Converts factors over positions to factors over ranks, or returns None if the universe is too irregular."""
    return mesh._in_ranks(factors)


def layout_of(axes: Iterable[Factors]) -> Layout:
    return Layout._of(axes)


def root_mesh(universe: Universe) -> Mesh[Any]:
    return Mesh._root_of(universe)
