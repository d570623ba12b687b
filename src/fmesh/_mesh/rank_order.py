"""An ordered list of distinct ranks, stored in O(axes) whenever it follows a strided pattern."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import attrs

from fmesh._core.errors import LayoutError
from fmesh._core.inputs import as_int, as_ints, as_items, check_world_size
from fmesh._core.text import brief
from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors


@attrs.frozen
class Strided:
    """Ranks that are `start` plus the offsets of merged factors. Strides may be negative, and never interleave."""

    start: int
    factors: Factors

    def __len__(self) -> int:
        return math.prod([size for size, _ in self.factors])

    def __getitem__(self, position: int) -> int:
        return self.start + algebra.offset_at(self.factors, position)

    @functools.cached_property
    def lowest(self) -> int:
        return self.start + sum([(size - 1) * stride for size, stride in self.factors if stride < 0])

    @property
    def highest(self) -> int:
        return self.start + sum([(size - 1) * stride for size, stride in self.factors if stride > 0])

    def position(self, rank: int) -> int | None:
        if len(self.factors) == 1:
            size, stride = self.factors[0]
            digit, left = divmod(rank - self.start, stride)
            return digit if not left and 0 <= digit < size else None
        left = rank - self.lowest
        digits = {}
        for size, stride in sorted(self.factors, key=lambda factor: -abs(factor[1])):
            digit, left = divmod(left, abs(stride))
            if not 0 <= digit < size:
                return None
            digits[stride] = digit if stride > 0 else size - 1 - digit
        position = 0
        for size, stride in self.factors:
            position = position * size + digits[stride]
        return None if left else position

    def __contains__(self, rank: int) -> bool:
        return self.position(rank) is not None

    def take(self, positions: Iterable[int]) -> Sequence[int]:
        if len(self.factors) == 1:
            start, stride = self.start, self.factors[0][1]
            return [start + position * stride for position in positions]
        return [self[position] for position in positions]

    def expand(self) -> Sequence[int]:
        return algebra.offsets(self.factors, self.start)

    def state(self) -> tuple[Any, ...]:
        return "strided", self.start, self.factors


@attrs.frozen(cache_hash=True)
class Listed:
    """Ranks that no `Strided` expresses."""

    ranks: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, position: int) -> int:
        return self.ranks[position]

    @functools.cached_property
    def lowest(self) -> int:
        return min(self.ranks)

    @functools.cached_property
    def highest(self) -> int:
        return max(self.ranks)

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.ranks)}

    def position(self, rank: int) -> int | None:
        return self._positions.get(rank)

    def __contains__(self, rank: int) -> bool:
        return rank in self._positions

    def take(self, positions: Iterable[int]) -> Sequence[int]:
        return [self.ranks[position] for position in positions]

    def expand(self) -> Sequence[int]:
        return self.ranks

    def state(self) -> tuple[Any, ...]:
        return "listed", self.ranks


RankOrder: TypeAlias = Strided | Listed


def _nested(factors: Factors) -> bool:
    """Returns whether each stride is larger than everything that the finer factors reach."""
    reach = 0
    for stride, size in sorted([(abs(stride), size) for size, stride in factors]):
        if stride <= reach:
            return False
        reach += (size - 1) * stride
    return True


def strided(start: int, factors: Iterable[tuple[int, int]]) -> RankOrder:
    """Returns the canonical order for distinct ranks that are given as a pattern."""
    merged = algebra.merge(factors)
    return Strided(start, merged) if _nested(merged) else Listed(tuple(algebra.offsets(merged, start)))


def first_ranks(count: int) -> RankOrder:
    """Returns the ranks from 0 to `count - 1`."""
    return strided(0, [(count, 1)])


def listed(ranks: Sequence[int]) -> RankOrder:
    """Returns the canonical order for a list of distinct ranks, so that equal lists give equal values."""
    factors: list[tuple[int, int]] = []
    heads = ranks
    while len(heads) > 1:
        stride = heads[1] - heads[0]
        run = next((i for i in range(2, len(heads)) if heads[i] - heads[i - 1] != stride), len(heads))
        if len(heads) % run:
            return Listed(tuple(ranks))
        factors.insert(0, (run, stride))
        heads = heads[::run]
    pattern = Strided(ranks[0], tuple(factors))
    return pattern if _nested(pattern.factors) and pattern.expand() == list(ranks) else Listed(tuple(ranks))


def _checked(order: RankOrder) -> RankOrder:
    if order.lowest < 0:
        raise LayoutError(f"ranks must not be negative, but got {order.lowest}.")
    check_world_size(order.highest + 1)
    return order


def _from_list(ranks: tuple[int, ...]) -> RankOrder:
    if not ranks:
        raise LayoutError("a mesh needs at least one rank, but `ranks` is empty.")
    if len(set(ranks)) != len(ranks):
        twice = next(rank for rank, count in collections.Counter(ranks).items() if count > 1)
        raise LayoutError(f"a rank may occur only once, but rank {twice} is repeated in {brief(list(ranks))}.")
    return _checked(listed(ranks))


def from_user(ranks: object) -> tuple[RankOrder, tuple[int, ...]]:
    """Returns the order and the shape of ranks given as a range, a flat or nested list, an array or a tensor."""
    if isinstance(ranks, range) and ranks:
        check_world_size(max(abs(ranks[0]), abs(ranks[-1])) + 1)
        return _checked(strided(ranks.start, [(len(ranks), ranks.step)])), (len(ranks),)
    items = as_items(ranks, "ranks", "[0, 1, 2, 3]")
    shape = [len(items)]
    while items and len(shape) <= 64 and _is_row(items[0]):
        rows = [as_items(row, "each row of ranks", "[0, 1]") for row in items]
        if len(set(map(len, rows))) != 1:
            raise LayoutError(f"rows of ranks must have one length, but got {brief(ranks)}.")
        shape.append(len(rows[0]))
        items = tuple(itertools.chain.from_iterable(rows))
        check_world_size(len(items))
    check_world_size(len(items))
    return _from_list(as_ints(items, "the ranks")), tuple(shape)


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def from_state(state: object) -> RankOrder:
    """Rebuilds an order from what `state()` returned, and checks it, since stored data may be damaged."""
    match state:
        case ("listed", ranks):
            return _from_list(as_ints(ranks, "the ranks"))
        case ("strided", start, (*pairs,)):
            factors = [as_ints(pair, "a size and a stride") for pair in pairs]
            if all(len(pair) == 2 and pair[0] > 0 for pair in factors):
                merged = algebra.merge((size, stride) for size, stride in factors)
                if _nested(merged):
                    return _checked(Strided(as_int(start, "the first rank"), merged))
    raise LayoutError(f"stored ranks must be a list or a pattern without repeats, but got {brief(state)}.")
