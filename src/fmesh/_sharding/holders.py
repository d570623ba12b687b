"""Who holds which box under a sharding.

A *replica* is a set of ranks that holds the whole tensor once: they differ only along the axes that split it.
"""

from collections.abc import Sequence

from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._mesh.queries import holds, position_of
from fmesh._sharding.boxes import Region, as_region, whole
from fmesh._sharding.spec import NamedSharding


def check_ndim(sharding: NamedSharding, shape: Sequence[int]) -> None:
    sharding._check_ndim(shape)


def region_of(sharding: NamedSharding | None, shape: Sequence[int], rank: int) -> Region:
    return as_region(whole(shape)) if sharding is None else sharding._region(shape, rank)


def held_region(sharding: NamedSharding, shape: Sequence[int], rank: int) -> Region | None:
    """Returns the region that `rank` holds, or None if it is outside the mesh."""
    sharding._check_ndim(shape)
    return sharding._region(shape, rank) if holds(sharding.mesh, rank) else None


def cuts(sharding: NamedSharding) -> tuple[tuple[int, ...], ...]:
    """Returns how many chunks each axis cuts each dim into. With equal packing, equal cuts make equal shards."""
    found = [tuple(size for size, _ in axes if size > 1) for axes in sharding._splits]
    while found and not found[-1]:
        found.pop()
    return tuple(found)


def split_factors(sharding: NamedSharding) -> Factors:
    """Returns factors that step through the positions of one replica, in the order of their shards."""
    return sharding._split_factors


def shard_index(sharding: NamedSharding, rank: int) -> int:
    """Returns the number of the shard that `rank` holds, counted row-major over the cuts."""
    return algebra.index_of(sharding._split_factors, position_of(sharding.mesh, rank))


def same_replica(sharding: NamedSharding, other: int, rank: int) -> bool:
    """Returns whether `other` is in the same replica as `rank`, which must be in the mesh."""
    mesh, factors = sharding.mesh, sharding._split_factors
    if not holds(mesh, other):
        return False
    return algebra.origin(factors, position_of(mesh, other)) == algebra.origin(factors, position_of(mesh, rank))
