"""What two jobs say to each other in one transfer, and how each side's ranks come to hear it.

The leaders only ever *swap*: each sends one message and gets one. So a side that has failed simply sends `Refusal` in
the place of its next message, both have then swapped equally often, and the link goes on.

    sender                receiver
    TreeOffer         <->  Receiving
    UnionText         <->  None           unless the receiver knows that union
    Serving           <->  Requested      twice for a target on the meta device, and each time:
    None              <->  the asks         unless both have that plan,
    True              <->  True             and both have then made it; then the tensors move
    Serving           <->  Received
    None              <->  None           so that each knows that its last message has come
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import torch

from fmesh._binding.calls import Team
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._formats.lazy.deferred import Expression, HeldLeaf
from fmesh._job.failures import Failure
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._link.wire import LinkLost, Wire
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline.document import Document
from fmesh._plan.plan import Wanted
from fmesh._tensors.dtypes import TORCH_DTYPES
from fmesh._transfer.fetch import Ask, Fetch, plan_fetch
from fmesh._transfer.live_outline import InnerOutlines, LiveUnion, Recent, UnitedOutline
from fmesh._transfer.pull_routes import PullRouter
from fmesh._transfer.supplier import LIMITS

T = TypeVar("T")

Asked = Sequence[tuple[Sequence[int], Sequence[Ask]]]
"""What each set of the receiver's ranks asks for."""


@message
@attrs.frozen
class Side:
    """The ranks of one job that take part."""

    ranks: RankOrder
    world_size: int
    gpus: Sequence[str]
    """A name for each rank's GPU, or nothing unless all have one."""


@message
@attrs.frozen
class TreeOffer:
    union: str
    values: Mapping[str, Any]
    inner: Sequence[tuple[Sequence[int], InnerOutlines]]


@message
@attrs.frozen
class Receiving:
    known_unions: Sequence[str]


@message
@attrs.frozen
class UnionText:
    document: Document
    may_differ: Sequence[str]
    """The `ascii` of each path whose replicas `on_mismatch` allows to differ."""


@message
@attrs.frozen
class Serving:
    known_plans: Sequence[str]


@message
@attrs.frozen
class Requested:
    plan: str
    is_known: bool


@message
@attrs.frozen
class Received:
    """The receiver has loaded everything."""


@message
@attrs.frozen
class Refusal:
    failure: Failure


def known_to_all(tokens: Sequence[Sequence[str]]) -> list[str]:
    return sorted(set(tokens[0]).intersection(*tokens[1:]))


def held_name(number: int) -> str:
    """Returns the name by which a receiver asks for an array that the sender holds as it is."""
    return f"\0{number}"


def _expression_in(outline: UnitedOutline, name: str) -> Expression:
    if name in outline.union.expressions:
        return outline.union.expressions[name]
    shape, dtype, _ = outline.held_arrays[number := int(name[1:])]
    return HeldLeaf(torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="meta"), number)


@attrs.define(eq=False)
class Talk:
    """One rank's state of an open link."""

    team: Team
    """A lane of the link's own, so that its calls and its timeouts are nothing to the Backend's."""
    wire: Wire
    other: Side
    is_first: bool
    """Whether this job came first. That tells the two directions apart."""
    unions: Recent[LiveUnion] = attrs.Factory(Recent)
    plans: Recent[Fetch] = attrs.Factory(Recent)
    is_moving: bool = False
    """Whether the other job counts on this rank to move tensors. A failure then cannot be told, and closes the link."""
    _is_under_way: bool = False
    """On the leader: whether the other job expects another message in this transfer."""

    def begin(self) -> None:
        self._is_under_way = True

    def swap(self, own: object, *expected: type[T]) -> T:
        """Runs on the leader. Raises the other job's error, if that is what comes."""
        theirs = self.wire.swap(own)
        if isinstance(theirs, expected):
            return theirs
        self.conclude()
        if isinstance(theirs, Refusal):
            raise theirs.failure.as_error(CheckpointError)
        both = "send" if isinstance(own, TreeOffer) else "receive_into"
        raise CheckpointError(f"one job on a link must send and the other receive, but both have called {both}.")

    def conclude(self) -> None:
        """gloo drops what is on its way when a job closes. So each waits to hear that its last message has come."""
        self._is_under_way = False
        with contextlib.suppress(LinkLost):
            self.wire.swap(None)

    def refuse(self, error: Exception) -> bool:
        """Collective, after a failure that all ranks have. Tells the other job, and returns whether the link lives."""

        def tell(votes: Sequence[Vote[bool]]) -> bool:
            is_sound = all(sent for _, sent in votes)
            if is_sound and self._is_under_way:
                self.wire.swap(Refusal(Failure.of(error)))
                self.conclude()
            return is_sound

        if self.team.has_waited_in_vain:
            return False
        session = self.team.begin("a link's refusal")
        try:
            return session.carry_out(lambda: session.step(lambda: self.wire.is_open and not self.is_moving, tell))
        except CheckpointError:
            return False

    def _place_of(self, is_sender: bool) -> Callable[[int], int]:
        """A plan numbers the sender's ranks as they are, and the receiver's after the sender's whole world."""
        shift, ranks = self.team.peers.world_size if is_sender else 0, self.other.ranks
        return functools.cache(lambda peer: ranks.position(peer - shift) or 0)

    def make_plan(self, session: Session, token: str, outline: UnitedOutline, asked: Asked, *, is_sender: bool) -> None:
        """Takes two steps, on both sides at once: one to plan, and one to connect the ranks that the plan pairs."""
        shift, places, made = (session if is_sender else self.other).world_size, set[int](), list[Fetch]()

        def plan() -> None:
            votes = [Vote([shift + rank for rank in ranks], asks) for ranks, asks in asked]
            router = PullRouter(outline.held_arrays, session.rank + (0 if is_sender else shift))
            made.append(
                without_collector(plan_fetch, votes, functools.partial(_expression_in, outline), router, LIMITS)
            )
            for _, each in made[0].waves:
                self.wire.make_room(each.schedule)
                places.update(map(self._place_of(is_sender), each.schedule.peers()))

        session.step(plan, lambda votes: self.swap(True, bool))
        self.is_moving = True
        session.run(lambda: self.wire.prepare_for(sorted(places)))
        self.plans.add(token, made[0])

    def move(
        self,
        token: str,
        shards: Mapping[int, torch.Tensor],
        wanted: Sequence[Wanted],
        outs: Sequence[torch.Tensor],
        *,
        is_sender: bool,
    ) -> int:
        carry = functools.partial(self.wire.carry, self._place_of(is_sender))
        try:
            size = self.plans.get(token).run(shards, wanted, outs, self.team.device, carry)
        except CheckpointError:  # Either the wire has closed itself, or all tensors have come and computing failed.
            self.is_moving = False
            raise
        except BaseException:
            self.wire.close()
            raise
        self.is_moving = False
        return size
