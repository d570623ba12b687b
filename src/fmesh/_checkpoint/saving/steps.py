"""The steps of a save: propose, write, commit. The first rank also leads."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

import attrs

from fmesh._checkpoint.formats.file_names import mark_file, new_generation
from fmesh._checkpoint.formats.native import writer
from fmesh._checkpoint.formats.native.manifest import Head
from fmesh._checkpoint.formats.native.transaction import Transaction
from fmesh._checkpoint.saving import comparing
from fmesh._checkpoint.saving.assigning import SavePlan
from fmesh._checkpoint.saving.collecting import OutlineInbox
from fmesh._checkpoint.saving.duties import Duties
from fmesh._checkpoint.saving.messages import Difference, Go, Proposal, Report, SaveOptions, SendOutlines, SplitOff
from fmesh._checkpoint.saving.proposing import Proposer
from fmesh._core.cleanup import with_cleanup
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._job.failures import OutOfStep
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch, milliseconds_since
from fmesh._job.verdicts import NO_WAY_ON, Vote
from fmesh._state.mismatch import MismatchPolicy
from fmesh._state.scan import Scan
from fmesh._storage.interface import Storage, cache_patience


class Housekeeper(Protocol):
    """What a Series has the leader do around the save of a step."""

    def check(self, head: Head) -> None:
        """Before anything is written."""

    def tidy(self, seconds: float) -> None:
        """After the commit. The other ranks wait meanwhile, and would give up after so many seconds."""


@attrs.frozen
class Request:
    """The arguments of a save, checked."""

    storage: Storage
    policy: MismatchPolicy
    options: SaveOptions
    metrics: Mapping[str, float] = attrs.Factory(dict)
    housekeeper: Housekeeper | None = None


@attrs.frozen
class Order:
    """What a rank was asked to save."""

    request: Request
    scan: Scan
    job_id: str | None
    stopwatch: Stopwatch
    is_snapshot: bool = False


class _Leader:
    """What the first rank decides. On the other ranks it stays idle."""

    _plan: SavePlan

    def __init__(self, order: Order, session: Session) -> None:
        request = self._request = order.request
        self._stopwatch, self._timeout = order.stopwatch, session.peers.timeout
        self._inbox = OutlineInbox(session.world_size)
        self._head = Head(
            generation=new_generation(),
            world_size=session.world_size,
            savers=session.ranks,
            job=order.job_id,
            metrics=request.metrics,
        )
        self.transaction = Transaction(
            request.storage, self._head, cache_patience(self._timeout), overwrite=request.options.overwrite
        )

    def collect(self, proposals: Sequence[Vote[Proposal]]) -> SendOutlines | SplitOff | Go:
        offers, request = self._inbox.take(proposals), self._request
        if not isinstance(offers, dict):
            return offers
        self._plan = SavePlan(offers, self._head.savers, request.policy)
        if request.housekeeper is not None:
            request.housekeeper.check(self._head)
        self.transaction.begin()
        self._stopwatch.lap("agree")
        return Go(request.storage.location, self._head.generation, self._plan.instructions())

    def commit(self, reports: Sequence[Vote[Report]]) -> list[Difference]:
        self._stopwatch.lap("write")
        differences = comparing.find_differences(reports)
        if comparing.forbids_commit(differences):
            self.transaction.end()
            return differences
        text = without_collector(self._plan.manifest, reports, attrs.evolve(self._head, time=time.time_ns() // 1000))
        self.transaction.commit(text, [ranks[0] for ranks, report in reports if report.file is not None])
        self.transaction.end()
        self._stopwatch.lap("commit")
        if self._request.housekeeper is not None:
            self._request.housekeeper.tidy(self._timeout.total_seconds())
            self._stopwatch.lap("prune")
        size = len(text) + sum(report.file.size for _, report in reports if report.file is not None)
        times = [(ranks, report.milliseconds) for ranks, report in reports]
        self._stopwatch.log(f"saved {self._request.storage.location}", size, "writing", times)
        return differences


class _Member:
    """What every rank does."""

    proposer: Proposer
    duties: Duties

    def __init__(self, order: Order, session: Session) -> None:
        self._order, self._rank, self._leader = order, session.rank, session.leader
        self._patience = cache_patience(session.peers.timeout)

    def propose(self) -> Proposal:
        self.proposer = Proposer(self._order.scan, self._order.request.options, self._rank, self._leader)
        return self.proposer.first()

    def write(self, go: Go) -> Report:
        request, start = self._order.request, time.monotonic()
        _check_shared(request.storage, go, self._leader, self._patience)
        duties = without_collector(Duties, self.proposer.parts, go.instructions, self._rank, request.policy)
        self.duties, digests = duties, duties.comparisons.digests()
        if not (duties.items or duties.per_rank):
            return duties.report(None, digests)
        try:
            file = writer.write(
                request.storage, go.generation, self._rank, duties.items, duties.per_rank, self._order.is_snapshot
            )
        except CheckpointError as error:
            raise CheckpointError(f"{error} Nothing was replaced.") from error
        return attrs.evolve(duties.report(file, digests), milliseconds=milliseconds_since(start))


def _check_shared(storage: Storage, go: Go, leader: int, patience: float) -> None:
    """The generation's name is new and random, so seeing its mark proves that this is the leader's location."""
    location = storage.location
    if storage.appears(mark_file(go.generation), patience):
        return
    if location == go.location and storage.is_object_store:
        raise CheckpointError(
            f"what rank {leader} made in {location} is not there for this one. Another job has saved there meanwhile, "
            "or the ranks use different endpoints."
        )
    if location == go.location:
        raise CheckpointError(
            f"the ranks share no file system: what rank {leader} made in {location} is not there for this one. "
            "Save to a directory that every host mounts."
        )
    raise OutOfStep(
        f"the ranks were given different paths: {location} here and {go.location} on rank {leader}. Pass one path on "
        f"all of them. {NO_WAY_ON}"
    )


def run_save(session: Session, order: Order) -> list[str]:
    """Returns the texts of its warnings."""
    member, leader = _Member(order, session), _Leader(order, session)

    def collect(proposals: Sequence[Vote[Proposal]]) -> SendOutlines | SplitOff | Go:
        return without_collector(leader.collect, proposals)

    def write_and_commit() -> list[Difference]:
        answer = session.step(lambda: without_collector(member.propose), collect)
        while not isinstance(answer, Go):
            answer = session.step(functools.partial(member.proposer.answer, answer), collect)
        return session.step(functools.partial(member.write, answer), leader.commit)

    if not (differences := with_cleanup(write_and_commit, leader.transaction.end)):
        return []
    fingerprints = functools.partial(member.duties.comparisons.fingerprints, differences, session.rank)
    return [session.step(fingerprints, functools.partial(comparing.explain, differences))]
