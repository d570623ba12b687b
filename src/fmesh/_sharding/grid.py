"""How a sharding cuts a tensor into shards, apart from who holds them."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import attrs

from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._sharding.boxes import Region, Shape, chunk, row_major_stride
from fmesh._sharding.holders import cuts
from fmesh._sharding.pieces import chunks_within
from fmesh._sharding.spec import NamedSharding, packing

Runs: TypeAlias = tuple[tuple[int, int], ...]


@attrs.frozen
class _DimChunks:
    """One dim of a Grid. Its chunks are numbered row-major over `counts`."""

    size: int
    counts: tuple[int, ...]
    packing: int

    def runs(self, number: int) -> Runs:
        runs = [chunk(0, self.size, self.packing, part) for part in range(self.packing)]
        for count, digit in zip(self.counts, algebra.digits(number, self.counts), strict=True):
            runs = [chunk(*run, count, digit) for run in runs]
        return tuple(runs)

    def meeting(self, runs: Runs) -> list[int]:
        """Returns the numbers of the chunks that overlap these runs, ascending."""
        steps = zip(self.counts, row_major_stride(self.counts), strict=True)
        axes = [(count, ((count, stride),)) for count, stride in steps]
        parts = [chunk(0, self.size, self.packing, part) for part in range(self.packing)]
        found: set[int] = set()
        for (first, last), (low, high) in itertools.product(parts, runs):
            if max(first, low) < min(last, high):
                found.update([number for number, _ in chunks_within(first, last, low, high, axes)])
        return sorted(found)


class Grid:
    """The shards of one tensor. They are numbered as in `holders.shard_index`, and none is larger than shard 0."""

    def __init__(self, shape: Shape, sharding: NamedSharding | None) -> None:
        counts, packed = (cuts(sharding), packing(sharding.spec)) if sharding else ((), ())
        dims = itertools.zip_longest(shape, counts, packed)
        self._cuts = [_DimChunks(size, each or (), factor or 1) for size, each, factor in dims]
        self.counts = tuple([math.prod(cut.counts) for cut in self._cuts])
        self._factors: Factors = tuple(zip(self.counts, row_major_stride(self.counts), strict=True))
        self._meeting: dict[tuple[int, Runs], list[int]] = {}

    def chunks_of(self, shard: int) -> list[int]:
        return [algebra.index_of([factor], shard) for factor in self._factors]

    def shard_of(self, chunks: Sequence[int]) -> int:
        return sum([number * stride for number, (_, stride) in zip(chunks, self._factors, strict=True)])

    def region(self, shard: int) -> Region:
        return tuple(map(_DimChunks.runs, self._cuts, self.chunks_of(shard)))

    def chunks_meeting(self, region: Region) -> list[list[int]]:
        """Returns each dim's chunks that overlap the region. Their product is the shards that overlap it."""
        for key in enumerate(region):
            if key not in self._meeting:
                self._meeting[key] = self._cuts[key[0]].meeting(key[1])
        return [self._meeting[key] for key in enumerate(region)]

    def shards_meeting(self, region: Region) -> list[int]:
        return list(map(self.shard_of, itertools.product(*self.chunks_meeting(region))))
