"""One rank's part of a Traffic, as a value: what it copies, sends and receives, round by round.

All ranks cut the work into the same numbered *rounds*, by a bound on what any rank moves. A message is in the same
round at both its ends, and the messages of a pair are in the same order there. A rank issues a round as one batch, so
no cycle of waits can form, which is what NCCL demands.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from fmesh._sharding.boxes import Box, box_shape, row_major_range
from fmesh._tensors.dtypes import TORCH_DTYPES
from fmesh._transfer.routes import Flow, Pairing, Piece, ShardTable, Traffic


@attrs.frozen
class Limits:
    round: int = 64 << 20
    """The bytes that a rank may send in one round, and may receive."""
    alone: int = 512 << 10
    """From this many bytes on, a piece is a message by itself, and may need no buffer. Smaller ones share a bucket."""


class Block(NamedTuple):
    """The same box of several arrays. It lies in this rank's shard if it is sent, and in its target if received."""

    arrays: Sequence[int]
    slot: int
    """Which of the receiver's targets for these arrays is meant."""
    box: Box
    dtype: str
    nbytes: int


class Message(NamedTuple):
    peer: int
    blocks: Sequence[Block]
    nbytes: int


class Copy(NamedTuple):
    """A piece of several arrays that a rank copies within its own memory."""

    arrays: Sequence[int]
    slot: int
    piece: Piece
    from_slot: int | None = None
    """The earlier target that has the elements, or None for the rank's own shard."""


class Round(NamedTuple):
    number: int
    copies: Sequence[Copy]
    sends: Sequence[Message]
    receives: Sequence[Message]


@attrs.frozen
class Schedule:
    rounds: Sequence[Round]
    """The rounds in which this rank has work."""
    refills: Sequence[Copy]
    """Copies from one target to another, which are made in order after the last round."""

    @property
    def bytes_received(self) -> int:
        return sum([each.nbytes for work in self.rounds for each in work.receives])

    @property
    def bytes_sent(self) -> int:
        return sum([each.nbytes for work in self.rounds for each in work.sends])

    def peers(self) -> set[int]:
        return {each.peer for work in self.rounds for each in (*work.sends, *work.receives)}


class _Batch(NamedTuple):
    """Some arrays of a route. If one is too large for a round, a batch has only one of `parts` parts of each piece."""

    route: int
    arrays: Sequence[int]
    part: int = 0
    parts: int = 1


def schedule_for(traffic: Traffic, rank: int, limits: Limits) -> Schedule:
    flows = _flows(traffic)
    turns = [0] * len(traffic.distributions)
    rounds = []
    for number, batches in enumerate(_in_rounds(traffic, flows, limits)):
        copies: list[Copy] = []
        sent: dict[int, list[Block]] = {}
        received: dict[int, list[Block]] = {}
        for batch in batches:
            holders = traffic.routes[batch.route].holders
            for flow in flows[batch.route]:
                copies += [Copy(batch.arrays, flow.demand.slot, each) for each in _part(flow.own_pieces(rank), batch)]
                for peer, pieces in flow.sends(rank, turns[holders]):
                    sent.setdefault(peer, []).extend(
                        [_block(batch, flow, each.source) for each in _part(pieces, batch)]
                    )
                for peer, pieces in flow.receives(rank, turns[holders]):
                    blocks = [_block(batch, flow, each.target) for each in _part(pieces, batch)]
                    received.setdefault(peer, []).extend(blocks)
                turns[holders] += flow.turns_taken
        sends, receives = (list(messages_of(blocks, limits)) for blocks in (sent, received))
        if copies or sends or receives:
            rounds.append(Round(number, copies, sends, receives))
    refills = [
        Copy(route.arrays, flow.demand.slot, piece, earlier.slot)
        for route, found in zip(traffic.routes, flows, strict=True)
        for flow in found[1:]
        for earlier, piece in flow.refills(rank)
    ]
    return Schedule(rounds, refills)


def _flows(traffic: Traffic) -> list[list[Flow]]:
    """Returns a list for each route, with a Flow for each of its demands."""
    tables = list(map(ShardTable, traffic.distributions))
    pairing = functools.cache(lambda holders, receivers: Pairing(tables[holders], tables[receivers]))
    found: list[list[Flow]] = []
    for route in traffic.routes:
        found.append([])
        for demand in route.demands:
            found[-1].append(Flow(route, demand, pairing(route.holders, demand.receivers), found[-1]))
    return found


def _in_rounds(traffic: Traffic, flows: Sequence[Sequence[Flow]], limits: Limits) -> list[list[_Batch]]:
    rounds: list[list[_Batch]] = [[]]
    used = 0
    for number, (route, found) in enumerate(zip(traffic.routes, flows, strict=True)):
        if not (load := sum(flow.load for flow in found)):
            continue
        parts = -(-load // limits.round)
        # Each batch has a turn of its own, so small batches let the replicas share the work.
        count = max(1, min(limits.round // load, limits.alone // max(flow.largest_piece for flow in found)))
        for start in range(0, len(route.arrays), count):
            arrays = route.arrays[start : start + count]
            size = -(-load * len(arrays) // parts)
            for part in range(parts):
                if used + size > limits.round:
                    rounds.append([])
                    used = 0
                rounds[-1].append(_Batch(number, arrays, part, parts))
                used += size
    return rounds


def _part(pieces: Iterable[Piece], batch: _Batch) -> Iterable[Piece]:
    if batch.parts == 1:
        return pieces
    found: list[Piece] = []
    for piece in pieces:
        count = math.prod(box_shape(piece.source))
        first, last = (count * part // batch.parts for part in (batch.part, batch.part + 1))
        found += map(Piece, row_major_range(piece.source, first, last), row_major_range(piece.target, first, last))
    return found


def _block(batch: _Batch, flow: Flow, box: Box) -> Block:
    nbytes = len(batch.arrays) * math.prod(box_shape(box)) * TORCH_DTYPES[flow.dtype].itemsize
    return Block(batch.arrays, flow.demand.slot, box, flow.dtype, nbytes)


def messages_of(by_peer: dict[int, list[Block]], limits: Limits) -> Iterator[Message]:
    for peer, blocks in by_peer.items():
        bucket = [block for block in blocks if block.nbytes < limits.alone]
        if bucket:
            # With the widest elements first, every block is aligned without padding.
            bucket.sort(key=lambda block: -TORCH_DTYPES[block.dtype].itemsize)
            yield Message(peer, bucket, sum([block.nbytes for block in bucket]))
        yield from [Message(peer, [block], block.nbytes) for block in blocks if block.nbytes >= limits.alone]
