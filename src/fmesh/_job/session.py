"""One collective call, as steps in which a failure on any rank raises on all."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import attrs

from fmesh._core.errors import BindError, FmeshError
from fmesh._core.text import name_ranks, sentence
from fmesh._job import messages
from fmesh._job.failures import Failure, combined
from fmesh._job.messages import message
from fmesh._job.peers import Ballots, Peers, StoreLost

M = TypeVar("M")
D = TypeVar("D")


class Vote(NamedTuple, Generic[M]):
    """One distinct message, and the ranks that sent it. A step's votes are ordered by lowest rank."""

    ranks: Sequence[int]
    message: M


@message
@attrs.frozen
class Ballot:
    verb: str
    content: Any
    """What the rank prepared, or its Failure."""


class Session:
    def __init__(self, verb: str, error: type[FmeshError], peers: Peers, number: int = 0) -> None:
        """`number` is the call's place in the sequence that all ranks share."""
        self.peers, self.rank, self.world_size = peers, peers.rank, peers.world_size
        self._verb, self._error = verb, error
        self._names = (f"{number}.{step}" for step in itertools.count())

    def step(self, prepare: Callable[[], M], decide: Callable[[Sequence[Vote[M]]], D]) -> D:
        """Runs `prepare` on every rank and `decide` on rank 0, and returns the decision. Both give messages."""
        cause: Exception | None = None
        try:
            ballot = messages.encode(Ballot(self._verb, prepare()))
        except Exception as error:
            cause = error
            ballot = messages.encode(Ballot(self._verb, Failure.of(error)))

        def judge(ballots: Ballots) -> str:
            nonlocal cause
            votes = [Vote(ranks, messages.decode(text)) for ranks, text in ballots]
            try:
                failure = self._find_failure(votes)
                return messages.encode(failure or decide([Vote(ranks, sent.content) for ranks, sent in votes]))
            except Exception as error:
                cause = cause or error
                return messages.encode(Failure.of(error))

        try:
            verdict: D | Failure = messages.decode(self.peers.exchange(next(self._names), ballot, judge, self._give_up))
        except StoreLost as error:
            verdict = Failure(
                f"{self._verb} lost the job's store, so the process that hosts it has likely ended: {error}"
            )
            cause = cause or error
        if not isinstance(verdict, Failure):
            return verdict
        # A caller's own mistake keeps its type on the rank that made it.
        if isinstance(cause, TypeError | FmeshError) and not isinstance(cause, self._error | BindError):
            raise cause
        raise verdict.as_error(self._error) from cause

    def run(self, action: Callable[[], None]) -> None:
        """A step with nothing to decide."""
        self.step(action, lambda votes: None)

    def fail(self, error: Exception) -> NoReturn:
        """Takes this rank's part in the next step with a failure, so that the other ranks hear of it."""

        def prepare() -> None:
            raise error

        self.run(prepare)
        raise error

    def _find_failure(self, votes: Sequence[Vote[Ballot]]) -> Failure | None:
        verbs: dict[str, list[int]] = {}
        if len({ballot.verb for _, ballot in votes}) > 1:
            for ranks, ballot in votes:
                verbs.setdefault(ballot.verb, []).extend(ranks)
            calls = sentence("; ".join(f"{name_ranks(ranks)} called {verb}" for verb, ranks in verbs.items()))
            others = [rank for verb, ranks in verbs.items() if verb != self._verb for rank in ranks]
            return Failure(f"every rank must make the same collective call. {calls}.", ranks=others)
        failures = [(ranks, ballot.content) for ranks, ballot in votes if isinstance(ballot.content, Failure)]
        if not failures:
            return None
        return failures[0][1] if self.peers.is_one_process else combined(self._verb, failures)

    def _give_up(self, absent: list[int], ballots: Ballots) -> str:
        who = f"{name_ranks(absent)} did not arrive" if absent else "rank 0 did not answer"
        advice = "Look there for a crash or a skipped call, or raise Backend(timeout=...)."
        for ranks, text in ballots:
            if isinstance(content := messages.decode(text).content, Failure):
                advice = f"The cause may be that it failed on {name_ranks(ranks)}: {content.text}"
        text = f"every rank must call {self._verb}, but {who} within {self.peers.timeout.total_seconds():g} s. {advice}"
        return messages.encode(Failure(text, ranks=absent or [0]))
