"""Pure functions that turn a step's ballots into a verdict when something is wrong."""

import posixpath
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Generic, NamedTuple, TypeVar

import attrs

from fmesh._core.text import name_ranks, sentence, some
from fmesh._job.failures import Failure, combined, ranks_by
from fmesh._job.messages import message
from fmesh._mesh.rank_order import RankOrder, listed

M = TypeVar("M")

NO_WAY_ON = (
    "A rank may have left out a collective call or made an extra one. Later calls would pair wrongly, so this Backend "
    "refuses them. Make a new Backend on every rank."
)


class Vote(NamedTuple, Generic[M]):
    """One distinct message, and the ranks that sent it. A step's votes are ordered by lowest rank."""

    ranks: Sequence[int]
    message: M


@message
@attrs.frozen
class CallName:
    """What tells one collective call from another."""

    verb: str
    location: str | None = None

    def may_be(self, other: "CallName") -> bool:
        locations = self.location, other.location
        return self.verb == other.verb and (None in locations or self.location == other.location)

    def __str__(self) -> str:
        return self.verb if self.location is None else f"{self.verb} at {self.location}"


@message
@attrs.frozen
class Ballot:
    call: CallName
    content: Any
    """What the rank prepared, or its Failure."""


@message
@attrs.frozen
class Announcement:
    """The content of a ballot in a step that only some ranks know of."""

    content: Any


@message
@attrs.frozen
class Announced:
    """The verdict of such a step: each distinct announcement, with its ranks. The other ranks then vote again."""

    votes: Sequence[tuple[RankOrder, Any]]


def find_announced(votes: Sequence[Vote[Ballot]]) -> Announced | None:
    made = [(ranks, sent.content) for ranks, sent in votes if isinstance(sent.content, Announcement)]
    return Announced([(listed(ranks), each.content) for ranks, each in made]) if made else None


@message
@attrs.frozen
class GivenUp:
    """The verdict of a step that not all ranks finished. A rank that arrives later compares its call with `calls`."""

    failure: Failure
    calls: Sequence[CallName]
    is_timeout: bool


def find_failure(votes: Sequence[Vote[Ballot]], *, is_one_process: bool) -> Failure | None:
    verb = votes[0].message.call.verb
    if any(ballot.call.verb != verb for _, ballot in votes):
        verbs = ranks_by((ranks, ballot.call.verb) for ranks, ballot in votes)
        calls = sentence("; ".join(f"{name_ranks(ranks)} called {each}" for each, ranks in verbs.items()))
        others = [rank for each, ranks in verbs.items() if each != verb for rank in ranks]
        text = f"every rank must make the same collective call. {calls}. {NO_WAY_ON}"
        return Failure(text, ranks=others, is_out_of_step=True)
    failures = [(ranks, ballot.content) for ranks, ballot in votes if isinstance(ballot.content, Failure)]
    if not failures:
        return None
    return failures[0][1] if is_one_process else combined(verb, failures)


def with_locations_checked(failure: Failure, votes: Sequence[Vote[Ballot]]) -> Failure:
    """Marks a failure as out of step if the ranks named different locations, since they may be at different calls.

    Only the last part of each path is compared, because hosts may mount the same folder in different places.
    """
    places = {posixpath.basename(location) for _, ballot in votes if (location := ballot.call.location) is not None}
    if failure.is_out_of_step or len(places) < 2:
        return failure
    text = f"{failure.text} The ranks also named different places: {some(sorted(places), 3)}. {NO_WAY_ON}"
    return attrs.evolve(failure, text=text, is_out_of_step=True)


def timed_out(
    call: CallName, absent: list[int], votes: Sequence[Vote[Ballot]], timeout: timedelta, leader: int
) -> GivenUp:
    who = f"{name_ranks(absent)} did not arrive" if absent else f"rank {leader} did not answer"
    advice = "Look there for a crash or a skipped call, or raise Backend(timeout=...)."
    for ranks, ballot in votes:
        if isinstance(ballot.content, Failure):
            advice = f"The cause may be that it failed on {name_ranks(ranks)}: {ballot.content.text}"
    text = f"every rank must call {call.verb}, but {who} within {timeout.total_seconds():g} s. {advice}"
    calls = list(dict.fromkeys([call, *(ballot.call for _, ballot in votes)]))
    return GivenUp(Failure(text, ranks=absent or [leader]), calls, is_timeout=True)


def died(call: CallName, dead: list[int]) -> GivenUp:
    text = f"{call} was given up, since the job is failing and there is no sign of life from {name_ranks(dead)}."
    return GivenUp(Failure(text, ranks=dead), [call], is_timeout=True)


def came_to_another_call(rank: int, own: CallName, others: Sequence[CallName]) -> Failure:
    return Failure(
        f"the ranks are out of step: rank {rank} called {own} where the others had called "
        f"{some(list(map(str, others)), 2)}. {NO_WAY_ON}",
        ranks=[rank],
        is_out_of_step=True,
    )
