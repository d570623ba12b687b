"""Who has and who wants each array, as a value that the leader works out and every rank gets. Nothing here acts.

Arrays go by number. Those with the same shape, dtype, holders and demands share one *route*, so that the value grows
with arrays plus ranks.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from fmesh._job.messages import message
from fmesh._job.verdicts import Vote
from fmesh._mesh import rank_order
from fmesh._mesh.rank_order import RankOrder
from fmesh._sharding.boxes import Shape
from fmesh._sharding.holders import cuts
from fmesh._sharding.spec import NamedSharding, packing


@message
@attrs.frozen(cache_hash=True)
class Seats:
    """Each of these ranks that lies in the mesh has its shard, or wants it: without a sharding, the whole array."""

    ranks: RankOrder
    sharding: NamedSharding | None


Spread: TypeAlias = Sequence[Seats]
"""Its shardings may lie on different meshes, but cut the array alike."""


@message
@attrs.frozen
class Demand:
    wanters: int
    """A place in the Traffic's `spreads`."""
    dtype: str
    slot: int
    """A rank may want one array several times. This counts them, from 0."""


@message
@attrs.frozen
class Route:
    arrays: Sequence[int]
    shape: Sequence[int]
    dtype: str
    holders: int
    """A place in the Traffic's `spreads`."""
    demands: Sequence[Demand]
    """Those that need no cast come first, since a rank can fill its later ones from them."""


@message
@attrs.frozen
class Traffic:
    spreads: Sequence[Spread]
    routes: Sequence[Route]


class Supply(NamedTuple):
    """An array that some ranks have."""

    shape: Shape
    dtype: str
    holders: tuple[Seats, ...]


@message
@attrs.frozen
class Wishes:
    """What a rank wants. The first three lists run side by side."""

    arrays: Sequence[int]
    dtypes: Sequence[str]
    places: Sequence[int]
    """In `shardings`."""
    shardings: Sequence[NamedSharding | None]


def _cutting(sharding: NamedSharding | None) -> Hashable:
    return ((), ()) if sharding is None else (cuts(sharding), packing(sharding.spec))


def _alike_but_for_meshes(votes: Sequence[Vote[Wishes]]) -> list[list[Vote[Wishes]]]:
    """Hundreds of inference engines may want the same, each on a mesh of its own."""
    groups: dict[Hashable, list[Vote[Wishes]]] = {}
    for vote in votes:
        wishes = vote.message
        key = tuple(wishes.arrays), tuple(wishes.dtypes), tuple(wishes.places), tuple(map(_cutting, wishes.shardings))
        groups.setdefault(key, []).append(vote)
    return list(groups.values())


def plan_traffic(supplies: Sequence[Supply], votes: Sequence[Vote[Wishes]]) -> Traffic:
    groups = _alike_but_for_meshes(votes)
    # For each array and each way to want it, the groups that do, each with its place in their shardings.
    asked: dict[int, dict[tuple[int, str, Hashable], list[tuple[int, int]]]] = {}
    for number, (first, *_) in enumerate(groups):
        wishes, slots = first.message, collections.Counter[int]()
        cuttings = list(map(_cutting, wishes.shardings))
        for array, dtype, place in zip(wishes.arrays, wishes.dtypes, wishes.places, strict=True):
            asked.setdefault(array, {}).setdefault((slots[array], dtype, cuttings[place]), []).append((number, place))
            slots[array] += 1

    spreads: dict[tuple[Seats, ...], int] = {}
    wanters: dict[tuple[tuple[int, int], ...], int] = {}

    def spread_of(askers: tuple[tuple[int, int], ...]) -> int:
        if askers not in wanters:
            seats = [
                Seats(rank_order.listed(ranks), wishes.shardings[place])
                for number, place in askers
                for ranks, wishes in groups[number]
            ]
            wanters[askers] = spreads.setdefault(tuple(seats), len(spreads))
        return wanters[askers]

    routes: dict[tuple[Shape, str, int, tuple[Demand, ...]], list[int]] = {}
    for array in sorted(asked):
        shape, held_as, holders = supplies[array]
        demands = [Demand(spread_of(tuple(askers)), dtype, slot) for (slot, dtype, _), askers in asked[array].items()]
        ordered = [each for each in demands if each.dtype == held_as] + [
            each for each in demands if each.dtype != held_as
        ]
        routes.setdefault((shape, held_as, spreads.setdefault(holders, len(spreads)), tuple(ordered)), []).append(array)
    return Traffic(list(spreads), [Route(arrays, *key) for key, arrays in routes.items()])
