"""The steps of a save: propose, write, commit. Rank 0 also leads."""

import functools
import warnings
from collections.abc import Sequence

import attrs

from fmesh._checkpoint.formats.file_names import mark_file
from fmesh._checkpoint.formats.native import writer
from fmesh._checkpoint.formats.native.transaction import Transaction
from fmesh._checkpoint.saving import comparing
from fmesh._checkpoint.saving.assigning import SavePlan
from fmesh._checkpoint.saving.collecting import Collector
from fmesh._checkpoint.saving.duties import Duties
from fmesh._checkpoint.saving.messages import Difference, Go, Proposal, Report, SaveOptions, SendOutlines, SplitOff
from fmesh._checkpoint.saving.proposing import Proposer
from fmesh._core.errors import CheckpointError
from fmesh._job.session import Session, Vote
from fmesh._state.scan import Scan
from fmesh._storage.interface import Storage


@attrs.frozen
class Request:
    """What a rank was asked to save, once its arguments have been checked."""

    storage: Storage
    options: SaveOptions
    scan: Scan


class _Leader:
    """What rank 0 decides. On the other ranks it stays idle."""

    _plan: SavePlan

    def __init__(self, request: Request, world_size: int) -> None:
        self._location, self._must_agree = request.storage.location, request.options.must_agree
        self._world_size = world_size
        self._collector = Collector(world_size)
        self.transaction = Transaction(request.storage, overwrite=request.options.overwrite)

    def collect(self, proposals: Sequence[Vote[Proposal]]) -> SendOutlines | SplitOff | Go:
        offers = self._collector.take(proposals)
        if not isinstance(offers, dict):
            return offers
        self._plan = SavePlan(offers, self._world_size, must_agree=self._must_agree)
        self.transaction.begin()
        return Go(self._location, self.transaction.generation, self._plan.instructions())

    def commit(self, reports: Sequence[Vote[Report]]) -> list[Difference]:
        differences = comparing.find_differences(reports)
        if not comparing.forbids_commit(differences):
            text = self._plan.manifest(reports, self.transaction.generation)
            self.transaction.commit(text, [ranks[0] for ranks, report in reports if report.file is not None])
        self.transaction.end()
        return differences


class _Member:
    """What every rank does."""

    proposer: Proposer
    duties: Duties

    def __init__(self, request: Request, rank: int) -> None:
        self._request, self._rank = request, rank

    def propose(self) -> Proposal:
        self.proposer = Proposer(self._request.scan, self._request.options, self._rank)
        return self.proposer.first()

    def write(self, go: Go) -> Report:
        storage, must_agree = self._request.storage, self._request.options.must_agree
        _check_shared(storage, go)
        duties = self.duties = Duties(self.proposer.parts, go.instructions, self._rank, must_agree=must_agree)
        digests = duties.comparisons.digests()
        if not (duties.items or duties.per_rank):
            return duties.report(None, digests)
        try:
            return duties.report(
                writer.write(storage, go.generation, self._rank, duties.items, duties.per_rank), digests
            )
        except CheckpointError as error:
            raise CheckpointError(f"{error} Nothing was replaced.") from error


def _check_shared(storage: Storage, go: Go) -> None:
    """The generation's name is new and random, so seeing its mark proves that this is rank 0's location."""
    if storage.exists(mark_file(go.generation)):
        return
    if storage.location != go.location:
        raise CheckpointError(
            f"the ranks were given different paths: {storage.location} here and {go.location} on rank 0. "
            "Pass one path on all of them."
        )
    raise CheckpointError(
        f"the ranks share no file system: what rank 0 made in {storage.location} is not there for this one. "
        "Save to a directory that every host mounts."
    )


def run_save(session: Session, request: Request) -> None:
    member, leader = _Member(request, session.rank), _Leader(request, session.world_size)
    try:
        answer = session.step(member.propose, leader.collect)
        while not isinstance(answer, Go):
            answer = session.step(functools.partial(member.proposer.answer, answer), leader.collect)
        differences = session.step(functools.partial(member.write, answer), leader.commit)
    finally:
        leader.transaction.end()
    if differences:
        fingerprints = functools.partial(member.duties.comparisons.fingerprints, differences, session.rank)
        warnings.warn(session.step(fingerprints, functools.partial(comparing.explain, differences)), stacklevel=4)
