"""Which parts of which ranks' shards make up a wanted box."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._mesh.queries import position_of, ranks_of
from fmesh._sharding.boxes import Box, Shape, box_shape, chunk, whole
from fmesh._sharding.spec import NamedSharding, packing


@attrs.frozen
class ShardPiece:
    rank: int
    shape: Shape
    """The shape of the shard that `rank` holds."""
    source: Box
    """The part of that shard to take."""
    target: Box
    """The place of that part in the wanted box."""


def pieces_of(shape: Shape, sharding: NamedSharding | None, holder: int, wanted: Box) -> Iterator[ShardPiece]:
    """Yields pieces that tile `wanted` exactly, from the replica that `holder` belongs to.

    Without a sharding, `holder` has the whole tensor. The cost grows with the number of pieces, not with the mesh.
    """
    if not all(start < stop for start, stop in wanted):
        return
    if sharding is None:
        yield ShardPiece(holder, shape, wanted, whole(box_shape(wanted)))
        return
    order = ranks_of(sharding.mesh)
    base = algebra.origin(sharding._split_factors, position_of(sharding.mesh, holder))
    dims = itertools.zip_longest(shape, wanted, sharding._splits, packing(sharding.spec))
    along = [_runs(size, low, high, axes or (), factor or 1) for size, (low, high), axes, factor in dims]
    for runs in itertools.product(*along):
        yield ShardPiece(
            order[base + sum([run.offset for run in runs])],
            tuple([run.size for run in runs]),
            tuple([run.source for run in runs]),
            tuple([run.target for run in runs]),
        )


class _Run(NamedTuple):
    """A piece along one dim."""

    offset: int
    """This run's share of the holder's position in the universe."""
    size: int
    source: tuple[int, int]
    target: tuple[int, int]


def _runs(size: int, low: int, high: int, axes: Sequence[tuple[int, Factors]], factor: int) -> list[_Run]:
    """Returns the runs of one dim that make up the range from `low` to `high`."""
    parts, runs = [chunk(0, size, factor, part) for part in range(factor)], []
    for number, (first, last) in enumerate(parts):
        for offset, (start, stop) in chunks_within(first, last, low, high, axes) if first < high and low < last else ():
            lengths = [stop - start]
            if factor > 1:  # The holder has the same chunk of every part.
                ((count, factors),) = axes
                lengths = list(box_shape(tuple(chunk(*p, count, algebra.index_of(factors, offset)) for p in parts)))
            begin, end, shift = max(start, low), min(stop, high), sum(lengths[:number]) - start
            runs.append(_Run(offset, sum(lengths), (begin + shift, end + shift), (begin - low, end - low)))
    return runs


def chunks_within(
    first: int, last: int, low: int, high: int, axes: Sequence[tuple[int, Factors]]
) -> list[tuple[int, tuple[int, int]]]:
    """Chunks `first:last` by each axis in turn. Returns the position offset and span of chunks that meet `low:high`."""
    found = [(0, (first, last))]
    for count, factors in axes:
        finer = []
        for offset, (start, stop) in found:
            step = -((start - stop) // count)
            for index in range((max(low, start) - start) // step, (min(high, stop) - 1 - start) // step + 1):
                finer.append((offset + algebra.offset_at(factors, index), chunk(start, stop, count, index)))
        found = finer
    return found
