"""Which parts of which ranks' shards make up a wanted box."""

import itertools
from collections.abc import Iterable, Iterator

import attrs

from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._mesh.queries import position_of, ranks_of
from fmesh._sharding.boxes import Box, Shape, box_shape, chunk, overlap, relative, whole
from fmesh._sharding.spec import NamedSharding


@attrs.frozen
class Piece:
    rank: int
    shape: Shape
    """The shape of the shard that `rank` holds."""
    source: Box
    """The part of that shard to take."""
    target: Box
    """Where it goes in the wanted box."""


def pieces_of(shape: Shape, sharding: NamedSharding | None, holder: int, wanted: Box) -> Iterator[Piece]:
    """Pieces that tile `wanted` exactly, from the replica of `holder`. Without a sharding it has the whole tensor."""
    for rank, held in [(holder, whole(shape))] if sharding is None else _shards_in(sharding, shape, wanted, holder):
        if (part := overlap(held, wanted)) is not None:
            yield Piece(rank, box_shape(held), relative(part, held), relative(part, wanted))


def _shards_in(sharding: NamedSharding, shape: Shape, wanted: Box, holder: int) -> Iterator[tuple[int, Box]]:
    """The shards that overlap `wanted`, with their ranks. The cost follows their number, not the size of the mesh."""
    if not all(start < stop for start, stop in wanted):
        return
    order = ranks_of(sharding.mesh)
    base = algebra.origin(sharding._split_factors, position_of(sharding.mesh, holder))
    splits = sharding._splits + ((),) * (len(shape) - len(sharding._splits))
    along = [_overlapping_chunks(size, *wanted[dim], splits[dim]) for dim, size in enumerate(shape)]
    for choice in itertools.product(*along):
        yield order[base + sum([offset for offset, _ in choice])], tuple([span for _, span in choice])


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
                finer.append((offset + algebra.offset_at(factors, index), chunk(start, stop, count, index)))
        found = finer
    return found
