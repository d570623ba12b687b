"""`batches`, which says which samples each rank gets at each step, from the step's number alone."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeAlias

import attrs
import numpy as np
from xxhash import xxh3_64_intdigest

from fmesh._binding.bound import BoundMesh, index_along
from fmesh._binding.calls import kept_by, team_of
from fmesh._core.errors import BindError, CheckpointError, LayoutError
from fmesh._core.inputs import as_flag, as_int
from fmesh._core.text import brief, some
from fmesh._job import sample_orders
from fmesh._job.messages import digest
from fmesh._mesh.queries import mesh_text

Uint64s: TypeAlias = np.ndarray[Any, np.dtype[np.uint64]]

# A run that resumes must get the same order, so nothing in the shuffle may ever change.
_ROUNDS = 8
_LEAST_HALF = 4
"""The fewest bits in half a number. With fewer, some orders of a tiny data set would be far likelier than others."""
_MOST_SAMPLES = 1 << 62


def _mixed(words: Uint64s) -> Uint64s:
    """The last steps of SplitMix64, after which each bit depends on all the others."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _shuffled(places: range, size: int, seed: int, epoch: int) -> list[int]:
    """Returns what stands at these places in one epoch's order of `range(size)`, without making the rest of that order.

    A Feistel network permutes the numbers of an even count of bits. It is applied again to any that land beyond `size`.
    """
    half = np.uint64(max(_LEAST_HALF, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(xxh3_64_intdigest(f"{seed} {epoch} {number}".encode())) for number in range(_ROUNDS)]
    found, is_open = np.arange(places.start, places.stop, dtype=np.uint64), np.ones(len(places), bool)
    while is_open.any():
        left, right = found[is_open] >> half, found[is_open] & mask
        for key in keys:
            left, right = right, left ^ (_mixed(right ^ key) & mask)
        found[is_open] = left << half | right
        is_open = found >= np.uint64(size)
    return list(map(int, found))


@attrs.frozen
class _Batches:
    size: int
    batch_size: int
    share: range
    """The places in each global batch that are this rank's."""
    start: int
    seed: int | None
    may_change: bool

    @property
    def order(self) -> str:
        return sample_orders.order_text(self.size, self.batch_size, self.seed)

    def check_goes_on_with(self, saved_orders: Sequence[str]) -> None:
        if saved_orders and self.order not in saved_orders and not self.may_change:
            raise CheckpointError(
                f"the run that was restored had its batches with {some(saved_orders, 3, ' and with ')}, but this call "
                f"has {self.order}. The number of a batch then stands for other samples, so some would repeat or be "
                "missed. Pass what the run had: batch_size is that of the global batch, on any number of ranks. If the "
                "change is meant, count `start` from the step at which it begins, or pass may_change=True."
            )

    def batch(self, number: int) -> list[int]:
        epoch, batch = divmod(number, self.size // self.batch_size)
        places = range(batch * self.batch_size + self.share.start, batch * self.batch_size + self.share.stop)
        return list(places) if self.seed is None else _shuffled(places, self.size, self.seed, epoch)

    def __iter__(self) -> Iterator[list[int]]:
        return _NextBatch(self, self.start)


@attrs.define
class _NextBatch(Iterator[list[int]]):
    """It has a state only for torchdata's loaders, which would otherwise add the batches that they gave to `start`."""

    _batches: _Batches
    _number: int

    def __next__(self) -> list[int]:
        self._number += 1
        return self._batches.batch(self._number - 1)

    def state_dict(self) -> dict[str, Any]:
        return {"number": self._number, "order": self._batches.order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches.check_goes_on_with([state["order"]])
        self._number = state["number"]


class _CallCounts(collections.Counter[str]):
    """How often this rank has asked for batches of one size on one mesh."""


def _check_ranks_agree(bound: BoundMesh[Any], made: _Batches) -> None:
    """Ranks with different orders would repeat and skip samples. The check waits for no rank, so `batches` is local."""
    team, counts = team_of(bound.backend), kept_by(bound.backend, _CallCounts)
    if bound.mesh.size == 1 or team.is_in_forked_child:
        return
    rank, own = bound.backend.rank, f"size={made.size}, start={made.start}, seed={made.seed}"
    key = digest([bound.mesh, bound.mesh.ranks(rank)[0], made.batch_size])
    counts[key] += 1
    first, theirs = team.peers.first_claim(f"{key}/{counts[key]}", f"{rank} {own}").split(" ", 1)
    if theirs != own:
        raise BindError(
            f"the ranks of mesh {mesh_text(bound.mesh)} split one order of samples between them, so all must make the "
            f"same calls of batches, but rank {first} passed {theirs} where rank {rank} passed {own}.",
            ranks=[int(first), rank],
        )


def batches(
    size: SupportsIndex,
    batch_size: SupportsIndex,
    bound: BoundMesh[Any],
    *,
    start: SupportsIndex = 0,
    seed: SupportsIndex | None = None,
    may_change: bool = False,
) -> Iterable[list[int]]:
    """An endless batch sampler with no state: the indices of this rank's share of each global batch. Local.

    The global batches do not depend on the mesh, so a run resumes on any number of ranks from its step alone. An
    epoch's incomplete last batch is dropped. Neither memory nor the cost of starting late grows with `size`.
    Each iteration begins at `start` and runs through all epochs, so iterate once.

    Args:
        size: the number of samples in the data set.
        batch_size: the number in a global batch.
        bound: the data-parallel mesh, such as `bound["dp"]`. Its ranks split each batch in order.
        start: the number of the first batch, counted from 0 over all epochs.
        seed: gives each epoch a shuffle of its own. It must be the same on all those ranks. Without it, samples
            come in order.
        may_change: allow another size, batch size or seed than the restored run had, as where the data grows.

    Raises:
        CheckpointError: if it starts late in another order of samples than the restored run had.
    """
    if not isinstance(bound, BoundMesh):
        raise TypeError(f"batches takes the data-parallel BoundMesh, such as bound['dp'], but got {brief(bound)}.")
    samples, count, first = as_int(size, "size"), as_int(batch_size, "batch_size"), as_int(start, "start")
    shuffle = None if seed is None else as_int(seed, "seed")
    if not 0 < count <= samples <= _MOST_SAMPLES:
        raise ValueError(f"batch_size must be from 1 to size, and size at most 2**62, but got {count} and {samples}.")
    if first < 0:
        raise ValueError(f"start counts the batches that have been used, so it cannot be {first}.")
    each, left = divmod(count, bound.mesh.size)
    if left:
        raise LayoutError(
            f"the ranks of mesh {mesh_text(bound.mesh)} must get equal shares of a batch, but batch_size {count} does "
            f"not divide by {bound.mesh.size}. It is the size of the global batch. A run that resumes must keep it, or "
            "samples repeat or are missed, so there choose a number of ranks that divides it."
        )
    index = index_along(bound, bound.mesh.axis_names)
    share = range(index * each, (index + 1) * each)
    made = _Batches(samples, count, share, first, shuffle, as_flag(may_change, "may_change"))
    _check_ranks_agree(bound, made)
    if first:
        made.check_goes_on_with(sample_orders.at_odds_with(made.order))
    sample_orders.note_used(made.order, starts_late=first > 0)
    return made
