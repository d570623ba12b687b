"""Which ranks hold and which want each array, as a value that the leader works out and sends to every rank.

Arrays are named by number. Those with the same shape, dtype, holders and demands share one *route*, so that the value
grows with arrays plus ranks, and not with their product.
"""

import bisect
import collections
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from fmesh._job.messages import message
from fmesh._job.verdicts import Vote
from fmesh._mesh import rank_order
from fmesh._mesh.factors import digits
from fmesh._mesh.queries import holds
from fmesh._mesh.rank_order import RankOrder
from fmesh._sharding.boxes import Box, Region, Shape, boxes_in, moved_into, outside_of, overlap, region_shape, relative
from fmesh._sharding.grid import Grid
from fmesh._sharding.holders import shard_index
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import TORCH_DTYPES
from fmesh._union.copies import cutting_of


@message
@attrs.frozen(cache_hash=True)
class RankShards:
    """Ranks that each hold or want their shard, if they lie in the mesh. Without a sharding, it is the whole array."""

    ranks: RankOrder
    sharding: NamedSharding | None


Distribution: TypeAlias = Sequence[RankShards]
"""All the holders of an array, or all its receivers. Their shardings may lie on different meshes, but cut it alike."""


@message
@attrs.frozen
class Demand:
    """One way in which some ranks want the arrays of a route."""

    receivers: int
    """An index into `Traffic.distributions`."""
    dtype: str
    slot: int
    """A rank may want one array several times. This says which of its targets is meant, counted from 0."""


@message
@attrs.frozen
class Route:
    arrays: Sequence[int]
    shape: Sequence[int]
    dtype: str
    holders: int
    """An index into `Traffic.distributions`."""
    demands: Sequence[Demand]
    """The demands that need no cast come first, since a rank can fill its later targets from theirs."""


@message
@attrs.frozen
class Traffic:
    distributions: Sequence[Distribution]
    routes: Sequence[Route]


class HeldArray(NamedTuple):
    """An array that some ranks have."""

    shape: Shape
    dtype: str
    holders: tuple[RankShards, ...]


@message
@attrs.frozen
class WantedShards:
    """What one rank wants. `arrays`, `dtypes` and `places` each have one item for each target."""

    arrays: Sequence[int]
    dtypes: Sequence[str]
    places: Sequence[int]
    """The index of each target's sharding in `shardings`."""
    shardings: Sequence[NamedSharding | None]


def _alike_but_for_meshes(votes: Sequence[Vote[WantedShards]]) -> list[list[Vote[WantedShards]]]:
    """Groups the votes that differ only in their meshes, as those of hundreds of inference engines may."""
    groups: dict[Hashable, list[Vote[WantedShards]]] = {}
    for vote in votes:
        wanted = vote.message
        key = tuple(wanted.arrays), tuple(wanted.dtypes), tuple(wanted.places), tuple(map(cutting_of, wanted.shardings))
        groups.setdefault(key, []).append(vote)
    return list(groups.values())


def plan_traffic(held_arrays: Sequence[HeldArray], votes: Sequence[Vote[WantedShards]]) -> Traffic:
    groups = _alike_but_for_meshes(votes)
    # This lists, for each array and each way to want it, the groups that do so, each with the index of its sharding.
    asked: dict[int, dict[tuple[int, str, Hashable], list[tuple[int, int]]]] = {}
    for number, (first, *_) in enumerate(groups):
        wanted, slots = first.message, collections.Counter[int]()
        cuttings = list(map(cutting_of, wanted.shardings))
        for array, dtype, place in zip(wanted.arrays, wanted.dtypes, wanted.places, strict=True):
            asked.setdefault(array, {}).setdefault((slots[array], dtype, cuttings[place]), []).append((number, place))
            slots[array] += 1

    distributions: dict[tuple[RankShards, ...], int] = {}
    receivers: dict[tuple[tuple[int, int], ...], int] = {}

    def distribution_of(askers: tuple[tuple[int, int], ...]) -> int:
        if askers not in receivers:
            shards = [
                RankShards(rank_order.listed(ranks), wanted.shardings[place])
                for number, place in askers
                for ranks, wanted in groups[number]
            ]
            receivers[askers] = distributions.setdefault(tuple(shards), len(distributions))
        return receivers[askers]

    routes: dict[tuple[Shape, str, int, tuple[Demand, ...]], list[int]] = {}
    for array in sorted(asked):
        shape, held_as, holders = held_arrays[array]
        demands = [
            Demand(distribution_of(tuple(askers)), dtype, slot) for (slot, dtype, _), askers in asked[array].items()
        ]
        ordered = tuple(sorted(demands, key=lambda each: each.dtype != held_as))
        held_by = distributions.setdefault(holders, len(distributions))
        routes.setdefault((shape, held_as, held_by, ordered), []).append(array)
    return Traffic(list(distributions), [Route(arrays, *key) for key, arrays in routes.items()])


class ShardTable:
    """The shard and the replica of each rank in a Distribution, and the ranks that have each shard."""

    def __init__(self, distribution: Distribution) -> None:
        self.sharding = distribution[0].sharding
        self.shard_of: dict[int, int] = {}
        for shards in distribution:
            sharding = shards.sharding
            for rank in shards.ranks.expand():
                if sharding is None or holds(sharding.mesh, rank):
                    self.shard_of.setdefault(rank, 0 if sharding is None else shard_index(sharding, rank))
        self.ranks_at: dict[int, list[int]] = {}
        for rank in sorted(self.shard_of):
            self.ranks_at.setdefault(self.shard_of[rank], []).append(rank)
        self.replicas = min(map(len, self.ranks_at.values()), default=0)
        self.replica_of = {rank: number for ranks in self.ranks_at.values() for number, rank in enumerate(ranks)}


class Pairing:
    """Sorts receivers into *insiders*, which are holders too, and *outsiders*. Arrays of any shape can share it."""

    def __init__(self, holders: ShardTable, receivers: ShardTable) -> None:
        self.holders, self.receivers = holders, receivers
        self.insiders: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
        """The key is the shard that they want and the replica that they ask, which is their own if that is complete."""
        self.outsiders: dict[int, list[int]] = collections.defaultdict(list)
        for shard, ranks in receivers.ranks_at.items():
            for rank in ranks:
                if rank in holders.shard_of:
                    self.insiders[shard, holders.replica_of[rank] % holders.replicas].append(rank)
                else:
                    self.outsiders[shard].append(rank)
        self.most_insiders = max(map(len, self.insiders.values()), default=0)
        self.most_outsiders = max(map(len, self.outsiders.values()), default=0)


class Piece(NamedTuple):
    """The same elements, counted within the tensor that has them and within the one that gets them."""

    source: Box
    target: Box


class Flow:
    """Works out who sends what to whom for one demand of one route.

    The outsiders that ask for a shard are numbered, and number n asks replica `(n + turn) % replicas`.
    """

    def __init__(self, route: Route, demand: Demand, pairing: Pairing, before: Sequence["Flow"]) -> None:
        self.demand, self._pairing = demand, pairing
        self._holders, self._receivers = pairing.holders, pairing.receivers
        self._have, self._want = (Grid(tuple(route.shape), each.sharding) for each in (self._holders, self._receivers))
        self._before = [flow for flow in before if flow.demand.dtype in (route.dtype, demand.dtype)]
        self.dtype = min(demand.dtype, route.dtype, key=lambda name: TORCH_DTYPES[name].itemsize)
        """The dtype that is sent. A cast that narrows is done before sending, and one that widens afterwards."""
        self._pieces: dict[tuple[int, int], list[Piece]] = {}

    @functools.cached_property
    def largest_piece(self) -> int:
        """An upper bound on the bytes of one piece."""
        sizes = map(min, region_shape(self._have.region(0)), region_shape(self._want.region(0)))
        return math.prod(sizes) * TORCH_DTYPES[self.dtype].itemsize

    @property
    def load(self) -> int:
        """No rank sends or receives more bytes of one array than this.

        A sender serves each wanted shard at most once for every insider of its replica, and once in every `replicas`
        outsiders. The wanted shards together take at most what it holds.
        """
        held, wanted = (math.prod(region_shape(grid.region(0))) for grid in (self._have, self._want))
        outsiders, replicas = self._pairing.most_outsiders, self._holders.replicas
        turns = -(-outsiders * math.prod(self._want.counts) // replicas)
        to_outsiders = min(held * -(-outsiders // replicas), wanted * turns)
        to_insiders = held * self._pairing.most_insiders if math.prod(self._have.counts) > 1 else 0
        return max(wanted, to_outsiders + to_insiders) * TORCH_DTYPES[self.dtype].itemsize

    @functools.cached_property
    def turns_taken(self) -> int:
        """How many outsiders ask for the first shard."""
        if self._holders.replicas == 1 or not self._pairing.most_outsiders:
            return 0
        return math.prod(map(len, self._want.chunks_meeting(self._have.region(0)))) * self._pairing.most_outsiders

    def wanted_by(self, rank: int) -> Region | None:
        shard = self._receivers.shard_of.get(rank)
        return None if shard is None else self._want.region(shard)

    def own_pieces(self, rank: int) -> list[Piece]:
        """Returns the pieces that a rank wants and already holds."""
        held, wanted = self._holders.shard_of.get(rank), self.wanted_by(rank)
        return [] if held is None or wanted is None else _common(self._have.region(held), wanted, [])

    def sends(self, rank: int, turn: int) -> Iterator[tuple[int, list[Piece]]]:
        """Yields each receiver with the pieces that this rank sends it."""
        holders, pairing = self._holders, self._pairing
        if (shard := holders.shard_of.get(rank)) is None or (replica := holders.replica_of[rank]) >= holders.replicas:
            return
        region, receivers = self._have.region(shard), []
        if pairing.most_insiders and len(holders.ranks_at) > 1:
            for wanted in self._want.shards_meeting(region):
                receivers += [
                    peer for peer in pairing.insiders.get((wanted, replica), ()) if holders.shard_of[peer] != shard
                ]
        if pairing.most_outsiders:
            along = self._want.chunks_meeting(region)
            askers = math.prod(map(len, along)) * pairing.most_outsiders
            for asker in range((replica - turn) % holders.replicas, askers, holders.replicas):
                place, number = divmod(asker, pairing.most_outsiders)
                receivers += pairing.outsiders.get(self._want.shard_of(_pick(along, place)), [])[number : number + 1]
        for peer in receivers:
            yield peer, self._missing(shard, peer)

    def receives(self, rank: int, turn: int) -> Iterator[tuple[int, list[Piece]]]:
        """Yields each sender with the pieces that it sends this rank."""
        holders = self._holders
        for shard in self._shards_of_others(rank):
            replica = holders.replica_of[rank] if rank in holders.shard_of else self._asker(shard, rank) + turn
            yield holders.ranks_at[shard][replica % holders.replicas], self._missing(shard, rank)

    def refills(self, rank: int) -> Iterator[tuple[Demand, Piece]]:
        """Yields the pieces that the rank copies from the targets of its earlier demands, and so need not receive."""
        if (wanted := self.wanted_by(rank)) is not None:
            covered: list[Region] = []
            if (held := self._holders.shard_of.get(rank)) is not None:
                covered.append(self._have.region(held))
            for flow in self._before:
                if (earlier := flow.wanted_by(rank)) is not None:
                    yield from [(flow.demand, piece) for piece in _common(earlier, wanted, covered)]
                    covered.append(earlier)

    def _shards_of_others(self, rank: int) -> list[int]:
        wanted, own = self.wanted_by(rank), self._holders.shard_of.get(rank)
        return [] if wanted is None else [shard for shard in self._have.shards_meeting(wanted) if shard != own]

    def _asker(self, shard: int, rank: int) -> int:
        """Numbers the outsiders that want some of this shard, so that its replicas take turns to send it."""
        if self._holders.replicas == 1:
            return 0
        wanted, place = self._receivers.shard_of[rank], 0
        along = self._want.chunks_meeting(self._have.region(shard))
        for chunks, own in zip(along, self._want.chunks_of(wanted), strict=True):
            place = place * len(chunks) + bisect.bisect_left(chunks, own)
        return place * self._pairing.most_outsiders + bisect.bisect_left(self._pairing.outsiders[wanted], rank)

    def _missing(self, shard: int, rank: int) -> list[Piece]:
        if (shard, rank) not in self._pieces:
            earlier = [region for flow in self._before if (region := flow.wanted_by(rank)) is not None]
            wanted = self._want.region(self._receivers.shard_of[rank])
            self._pieces[shard, rank] = _common(self._have.region(shard), wanted, earlier)
        return self._pieces[shard, rank]


def _pick(lists: Sequence[Sequence[int]], place: int) -> list[int]:
    """Returns item number `place` of the lists' Cartesian product."""
    return [items[digit] for items, digit in zip(lists, digits(place, list(map(len, lists))), strict=True)]


def _common(source: Region, target: Region, left_out: Sequence[Region]) -> list[Piece]:
    """Returns the pieces that lie in both `source` and `target`, but in none of the regions `left_out`."""
    holes, pieces = [box for region in left_out for box, _ in boxes_in(region)], []
    for source_box, source_place in boxes_in(source):
        for target_box, target_place in boxes_in(target):
            boxes = [] if (both := overlap(source_box, target_box)) is None else [both]
            for hole in holes:
                boxes = [rest for box in boxes for rest in _without(box, hole)]
            pieces += [
                Piece(
                    moved_into(relative(box, source_box), source_place),
                    moved_into(relative(box, target_box), target_place),
                )
                for box in boxes
            ]
    return pieces


def _without(box: Box, hole: Box) -> list[Box]:
    return [box] if (both := overlap(box, hole)) is None else outside_of(box, both)
