"""Who sends each piece of the receivers' pulls, and in which round. A rank works out only its own part.

Each pair of ranks has an equal share of a round, so that its two ends number their messages alike without knowing what
other pairs send.
"""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import torch

from fmesh._formats.lazy.moves import Cut, as_cut, bounds_of, cut_out, cut_shape, places_within, shifted
from fmesh._formats.streaming import cut_into_slabs
from fmesh._job.verdicts import Vote
from fmesh._sharding.boxes import Region, as_region, box_shape, boxes_in, whole
from fmesh._sharding.grid import Grid
from fmesh._tensors.dtypes import DTYPE_NAMES, TORCH_DTYPES
from fmesh._transfer.mover import Tensors
from fmesh._transfer.pulls import Pull, Spot
from fmesh._transfer.routes import HeldArray, Piece, ShardTable
from fmesh._transfer.schedule import Block, Copy, Limits, Round, Schedule, messages_of


@attrs.frozen
class PullSchedule:
    """A Schedule in which each numbered array is one piece: a view of a shard, or of a receiver's tensor, or both."""

    schedule: Schedule
    sources: Mapping[int, tuple[int, Cut]]
    """The array that each piece comes from, and the cut of this rank's shard."""
    targets: Mapping[int, Spot]

    def views(self, shards: Mapping[int, torch.Tensor], tensors: Mapping[int, torch.Tensor]) -> Tensors:
        return Tensors(
            {number: cut_out(cut, shards[array]) for number, (array, cut) in self.sources.items()},
            {number: [spot.among(tensors)] for number, spot in self.targets.items()},
        )


class _PullPiece(NamedTuple):
    in_shard: Cut
    in_pull: Cut


def _pieces(cut: Cut, shard: Region) -> Iterator[_PullPiece]:
    for box, place in boxes_in(shard):
        spans = tuple([places_within(indices, *span) for indices, span in zip(cut, box, strict=True)])
        if 0 not in box_shape(spans):
            dims = zip(cut, spans, box, place, strict=True)
            inside = [shifted(indices[low:high], at - start) for indices, (low, high), (start, _), (at, _) in dims]
            yield _PullPiece(tuple(inside), as_cut(spans))


def _sender(table: ShardTable, shard: int, receiver: int, turn: int) -> int:
    """A holder asks its own replica, and other receivers take turns among the replicas."""
    if table.shard_of.get(receiver) == shard:
        return receiver
    return table.ranks_at[shard][table.replica_of.get(receiver, receiver + turn) % table.replicas]


class _Lanes:
    """The blocks that a rank sends, or those that it receives, by round and peer."""

    def __init__(self, share: int) -> None:
        self._share = share
        self._latest: dict[int, tuple[int, int]] = {}
        """Each peer's last round, and the bytes in it."""
        self.rounds: dict[int, dict[int, list[Block]]] = collections.defaultdict(dict)

    def add(self, peer: int, number: int, piece: _PullPiece, dtype: torch.dtype) -> None:
        at, used = self._latest.get(peer, (0, 0))
        for box in cut_into_slabs(whole(cut_shape(piece.in_pull)), max(self._share // dtype.itemsize, 1)):
            size = math.prod(box_shape(box)) * dtype.itemsize
            at, used = (at + 1, size) if used + size > self._share else (at, used + size)
            self.rounds[at].setdefault(peer, []).append(Block([number], 0, box, DTYPE_NAMES[dtype], size))
        self._latest[peer] = at, used


class PullRouter:
    """Routes pulls from the arrays of one union, for one rank."""

    def __init__(self, arrays: Sequence[HeldArray], rank: int) -> None:
        self._arrays, self.rank = arrays, rank
        self._table, self._grid = functools.cache(ShardTable), functools.cache(Grid)

    def _holders(self, pull: Pull) -> tuple[ShardTable, Grid]:
        shape, _, holders = self._arrays[pull.array]
        table = self._table(holders)
        return table, self._grid(shape, table.sharding)

    def _sent_as(self, pull: Pull) -> torch.dtype:
        """A cast that narrows is done before sending, and one that widens afterwards."""
        return min(pull.spot.dtype, TORCH_DTYPES[self._arrays[pull.array].dtype], key=lambda dtype: dtype.itemsize)

    def schedule(self, votes: Sequence[Vote[Sequence[Pull]]], limits: Limits) -> PullSchedule:
        """`votes` has the pulls of one wave, for each set of ranks that want the same."""
        rank, holders = self.rank, {self._arrays[pull.array].holders for _, pulls in votes for pull in pulls}
        senders = {each for found in holders for each in self._table(found).shard_of}
        share = limits.round // max(len(senders), sum([len(ranks) for ranks, pulls in votes if pulls]), 1)
        sent, received, copies = _Lanes(share), _Lanes(share), list[Copy]()
        sources: dict[int, tuple[int, Cut]] = {}
        targets: dict[int, Spot] = {}
        for ranks, pulls in votes:
            for pull, piece, peers in self._to_send(ranks, pulls):
                sources[number := len(sources)] = pull.array, piece.in_shard
                for peer in peers:
                    sent.add(peer, number, piece, self._sent_as(pull))
        own_pulls = next((pulls for ranks, pulls in votes if rank in ranks), ())
        for number, (pull, piece, peer) in enumerate(self._to_receive(own_pulls), start=len(sources)):
            targets[number] = pull.spot.then(functools.partial(cut_out, piece.in_pull))
            if peer == rank:
                sources[number], box = (pull.array, piece.in_shard), whole(cut_shape(piece.in_pull))
                copies.append(Copy([number], 0, Piece(box, box)))
            else:
                received.add(peer, number, piece, self._sent_as(pull))
        rounds = []
        for at in sorted({0, *sent.rounds, *received.rounds}):
            sends, receives = (list(messages_of(lanes.rounds[at], limits)) for lanes in (sent, received))
            rounds.append(Round(at, () if at else copies, sends, receives))
        return PullSchedule(Schedule(rounds, ()), sources, targets)

    def _to_send(self, ranks: Sequence[int], pulls: Sequence[Pull]) -> Iterator[tuple[Pull, _PullPiece, list[int]]]:
        for turn, pull in enumerate(pulls):
            table, grid = self._holders(pull)
            if (shard := table.shard_of.get(self.rank)) is not None:
                for piece in _pieces(pull.cut, grid.region(shard)):
                    if peers := [each for each in ranks if each != self.rank == _sender(table, shard, each, turn)]:
                        yield pull, piece, peers

    def _to_receive(self, pulls: Sequence[Pull]) -> Iterator[tuple[Pull, _PullPiece, int]]:
        for turn, pull in enumerate(pulls):
            table, grid = self._holders(pull)
            for shard in grid.shards_meeting(as_region(bounds_of(pull.cut))):
                for piece in _pieces(pull.cut, grid.region(shard)):
                    yield pull, piece, _sender(table, shard, self.rank, turn)
