"""The other ranks, as a Session sees them. Ballots and verdicts are ASCII without line breaks."""

import abc
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import TypeAlias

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
    """The leader calls this to turn the ballots into the verdict."""
    give_up: Callable[[list[int], Ballots], str]
    """This makes the verdict after a timeout, from the absent ranks and the ballots of the others."""
    check: Callable[[], None]
    """This is called periodically during the wait, and may raise to end it."""
    suspects_a_death: Callable[[], bool]
    """This says whether to give up on absent ranks that send no heartbeat."""
    give_up_on_dead: Callable[[list[int]], str]
    """This makes the verdict from the ranks that were found dead."""


class Peers(abc.ABC):
    """The methods other than `exchange` do nothing by default, which is right where no other process takes part."""

    rank: int
    world_size: int
    ranks: RankOrder
    """The ranks that make the calls, ascending: all of the job, or a part. The first is the *leader*."""
    timeout: timedelta
    is_one_process: bool

    @abc.abstractmethod
    def exchange(self, poll: Poll) -> str:
        """Sends this rank's ballot and returns the verdict. That is written once, so a late rank reads the same."""

    def hand_out(self, call: int, step: int, texts: Mapping[str, str]) -> None:
        """Stores texts under their keys until the call ends. Only the leader calls it, before that step's verdict."""
        raise NotImplementedError

    def pick_up(self, call: int, step: int, key: str) -> str:
        raise NotImplementedError

    def withdraw(self, call: int, step: int, verdict: str) -> None:  # noqa: B027
        """Ends a call for all ranks with this verdict, at this step or the next. It does not wait."""

    def halt(self, call: int, verdict: str) -> None:  # noqa: B027
        """Gives this verdict to the first call from this one on that has none. It does not wait."""

    def leave(self, call: int, *, all_came: bool) -> None:  # noqa: B027
        """Tells the other ranks that this one has received the last verdict of a call."""

    def first_claim(self, key: str, text: str) -> str:
        """Returns the text of the first rank to claim this key, which may be this one. It waits for no rank."""
        return text

    def beat(self) -> None:  # noqa: B027
        """Sends a heartbeat, which shows that this rank is alive."""

    def close(self) -> None:  # noqa: B027
        """Closes the connections to the other ranks."""


@attrs.frozen
class OneProcess(Peers):
    """A world of one, or the fake backend, whose other ranks are imagined and agree with this one."""

    rank: int = 0
    world_size: int = 1
    timeout: timedelta = timedelta.max
    ranks: RankOrder = attrs.Factory(lambda self: first_ranks(self.world_size), takes_self=True)
    is_one_process = True

    def exchange(self, poll: Poll) -> str:
        ranks = range(self.world_size) if len(self.ranks) == self.world_size else self.ranks.expand()
        return poll.judge([(ranks, poll.ballot)])
