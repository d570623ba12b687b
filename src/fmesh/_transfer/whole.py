"""Whole tensors of the ranks' live trees, a few at a time, for `stream` and the exports."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from fmesh._binding.backend import Backend
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_ranks, some
from fmesh._formats.streaming import in_batches
from fmesh._job.messages import digest
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._plan.plan import Wanted, allocate
from fmesh._transfer import supplier
from fmesh._transfer.fetch import Ask, Fetch
from fmesh._transfer.supplier import RanksSupplier


def check_same_arguments(session: Session, verb: str, describe: Callable[[], str]) -> None:
    """Takes a step that raises unless `describe` gives the same words on all ranks."""

    def judge(votes: Sequence[Vote[str]]) -> None:
        if len(votes) > 1:
            found = some([f"{name_ranks(ranks)} passed {text}" for ranks, text in votes], 3, "; ")
            raise CheckpointError(f"all ranks must pass {verb} the same arguments, but {found}.", ranks=votes[1].ranks)

    session.step(describe, judge)


class WholeTensors:
    """Making one is collective, and so is each method. They take steps of `session`."""

    def __init__(self, backend: Backend, session: Session, ranks: RanksSupplier) -> None:
        self._backend, self._session, self._ranks = backend, session, ranks
        ranks.open(session)
        ranks.carrier.connect(backend, session)
        self.outline = ranks.outline()
        self._shards = self.outline.shards()

    def prepare(self, votes: Sequence[Vote[Sequence[Ask]]]) -> Fetch:
        """Returns this rank's part in what all ask for. It is local."""
        fetches, token = self.outline.union.fetches, digest(votes)
        if token not in fetches:
            fetches[token] = self._ranks.plan(votes)
        return fetches[token]

    def run(self, fetch: Fetch, wanted: Sequence[Wanted], outs: Sequence[torch.Tensor]) -> None:
        """Moves the data. Call it only after a step has shown that every rank is ready."""
        carry = functools.partial(self._ranks.carrier.carry, self._backend)
        fetch.run(self._shards, wanted, outs, self._backend.device, carry)

    def read(self, wanted: Sequence[Wanted]) -> Iterator[torch.Tensor]:
        """Yields a new tensor for each box, and keeps none. Other ranks read their own meanwhile, or `serve`."""
        for batch in in_batches(wanted, supplier.LIMITS.round):
            tensors = self._take_turn(batch)[1][::-1]
            while tensors:
                yield tensors.pop()

    def serve(self) -> None:
        """Sends the others what they read, until all have come here."""
        while self._take_turn([])[0]:
            pass

    def _take_turn(self, wanted: Sequence[Wanted]) -> tuple[bool, list[torch.Tensor]]:
        """Returns whether any rank asked for something, and this rank's tensors."""
        session, outs = self._session, list[torch.Tensor]()
        asked = session.step(
            lambda: list(map(Ask.of, wanted)), lambda votes: [(list(ranks), asks) for ranks, asks in votes if asks]
        )
        if not (votes := [Vote[Sequence[Ask]](ranks, asks) for ranks, asks in asked]):
            return False, outs

        def get_ready() -> None:
            self.prepare(votes)
            outs.extend(map(allocate, wanted))

        session.run(get_ready)
        self.run(self.prepare(votes), wanted, outs)
        return True, outs
