"""One collective call, as steps in which a failure on any rank raises on all."""

import contextlib
import itertools
import json
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

from torch.distributed import Store

from fmesh._core.errors import BindError, FmeshError
from fmesh._core.text import name_ranks, sentence, some
from fmesh._job.exchange import Ballots, Exchange

Votes: TypeAlias = list[tuple[Sequence[int], Any]]
"""Each distinct message with the ranks that sent it, ordered by lowest rank."""


def _dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _explain(error: Exception) -> str:
    text = str(error) if isinstance(error, FmeshError) else f"{type(error).__name__}: {error}"
    return " ".join([text, *(f"({note})" for note in getattr(error, "__notes__", ()))])


class Session:
    """Without a store there are no peers: a world of one, or the fake backend, whose ranks all agree."""

    def __init__(
        self,
        verb: str,
        error: type[FmeshError] = BindError,
        *,
        store: Store | None = None,
        number: int = 0,
        rank: int = 0,
        world_size: int = 1,
        timeout: timedelta = timedelta.max,
    ) -> None:
        self.rank, self.world_size = rank, world_size
        self._verb, self._error, self._store, self._timeout = verb, error, store, timeout
        self._names = (f"{number}.{step}" for step in itertools.count())

    @property
    def is_simulated(self) -> bool:
        return self._store is None and self.world_size > 1

    def step(self, prepare: Callable[[], Any], decide: Callable[[Votes], Any] = lambda _: None) -> Any:
        """Runs `prepare` on every rank and `decide` on rank 0, and returns the decision. Both give JSON."""
        failure: Exception | None = None
        try:
            message = _dump([self._verb, None, prepare()])
        except Exception as error:
            failure = error
            message = _dump([self._verb, _explain(error), None])

        def judge(ballots: Ballots) -> str:
            nonlocal failure
            try:
                return _dump([None, decide(self._votes(ballots))])
            except Exception as error:
                failure = failure or error
                return _dump([_explain(error), None])

        if self._store is None:
            problem, decision = json.loads(judge([(range(self.world_size), message)]))
        else:
            exchange = Exchange(self._store, next(self._names), self.rank, self.world_size, self._timeout)
            try:
                problem, decision = json.loads(exchange.run(message, judge, self._give_up))
            except RuntimeError as error:
                problem = f"{self._verb} lost the job's store, so the process that hosts it has likely ended: {error}"
                failure = failure or error
        if problem is None:
            return decision
        # A caller's own mistake keeps its type on the rank that made it.
        if isinstance(failure, TypeError | FmeshError) and not isinstance(failure, self._error | BindError):
            raise failure
        raise self._error(problem) from failure

    def _votes(self, ballots: Ballots) -> Votes:
        verbs: dict[str, list[Sequence[int]]] = {}
        problems: dict[str, list[Sequence[int]]] = {}
        votes: Votes = []
        for ranks, text in ballots:
            verb, problem, message = json.loads(text)
            verbs.setdefault(verb, []).append(ranks)
            if problem is not None:
                problems.setdefault(problem, []).append(ranks)
            votes.append((ranks, message))
        if len(verbs) > 1:
            calls = [f"{name_ranks(itertools.chain(*ranks))} called {verb}" for verb, ranks in verbs.items()]
            raise self._error(f"every rank must make the same collective call. {sentence('; '.join(calls))}.")
        if problems and self._store is None:
            raise self._error(next(iter(problems)))
        if problems:
            failed = name_ranks(rank for lists in problems.values() for rank in itertools.chain(*lists))
            causes = [f"{sentence(name_ranks(itertools.chain(*r)))}: {text}" for text, r in problems.items()]
            detail = next(iter(problems)) if len(problems) == 1 else "\n" + some(causes, 4, "\n")
            raise self._error(f"{self._verb} failed on {failed}: {detail}")
        return votes

    def _give_up(self, absent: list[int], ballots: Ballots) -> str:
        who = f"{name_ranks(absent)} did not arrive" if absent else "rank 0 did not answer"
        advice = "Look there for a crash or a skipped call, or raise Backend(timeout=...)."
        for ranks, text in ballots:
            with contextlib.suppress(ValueError):
                if (problem := json.loads(text)[1]) is not None:
                    advice = f"The cause may be that it failed on {name_ranks(ranks)}: {problem}"
        seconds = self._timeout.total_seconds()
        return _dump([f"every rank must call {self._verb}, but {who} within {seconds:g} s. {advice}", None])
