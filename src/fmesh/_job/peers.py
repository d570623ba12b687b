"""The other ranks, as a Session sees them. Ballots and verdicts are ASCII without line breaks."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Protocol, TypeAlias

import attrs

from fmesh._mesh.rank_order import RankOrder, first_ranks

Ballots: TypeAlias = list[tuple[Sequence[int], str]]
"""Each distinct text with the ranks that sent it, ordered by lowest rank."""


class StoreLost(Exception):
    """The job's store cannot be reached. The text says why that may be."""

    def __init__(self, text: str, *, is_timeout: bool = False) -> None:
        super().__init__(text)
        self.is_timeout = is_timeout


@attrs.frozen
class Poll:
    """One step of one call, on one rank."""

    call: int
    step: int
    ballot: str
    judge: Callable[[Ballots], str]
    """Gives the verdict, on the leader."""
    give_up: Callable[[list[int], Ballots], str]
    """Gives the verdict after the timeout, from the absent ranks and the ballots of the others."""
    check: Callable[[], None]
    """Is called now and then during the wait, and may raise."""
    suspects_a_death: Callable[[], bool]
    """Whether to give up on absent ranks that show no sign of life."""
    give_up_on_dead: Callable[[list[int]], str]
    """Gives the verdict then."""


class Peers(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def ranks(self) -> RankOrder:
        """Those that make the calls, ascending: all of the job, or a part. The first is the *leader*."""

    @property
    def timeout(self) -> timedelta: ...
    @property
    def is_one_process(self) -> bool: ...

    def exchange(self, poll: Poll) -> str:
        """The verdict. It is written once, so a rank that arrives late reads the same as the others."""

    def withdraw(self, call: int, step: int, verdict: str) -> None:
        """Ends a call for all ranks with this verdict, at this step or the next. It does not wait."""

    def halt(self, call: int, verdict: str) -> None:
        """Gives this verdict to the first call from this one on that has none. It does not wait."""

    def leave(self, call: int, *, all_came: bool) -> None:
        """Says that this rank has the last verdict of a call."""

    def beat(self) -> None:
        """Says that this rank lives."""

    def close(self) -> None: ...


@attrs.frozen
class OneProcess:
    """A world of one, or the fake backend, whose other ranks are imagined and agree with this one."""

    rank: int = 0
    world_size: int = 1
    timeout: timedelta = timedelta.max
    ranks: RankOrder = attrs.Factory(lambda self: first_ranks(self.world_size), takes_self=True)
    is_one_process = True

    def exchange(self, poll: Poll) -> str:
        ranks = range(self.world_size) if len(self.ranks) == self.world_size else self.ranks.expand()
        return poll.judge([(ranks, poll.ballot)])

    def withdraw(self, call: int, step: int, verdict: str) -> None:
        """Nobody is waiting."""

    def halt(self, call: int, verdict: str) -> None:
        """Nobody is waiting."""

    def leave(self, call: int, *, all_came: bool) -> None:
        """Nobody is waiting."""

    def beat(self) -> None:
        """Nobody is waiting."""

    def close(self) -> None:
        """It holds nothing."""
