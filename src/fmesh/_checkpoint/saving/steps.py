"""The steps of a save: propose, write, commit. Rank 0 also leads."""

import functools
from collections.abc import Sequence

import attrs

from fmesh._checkpoint.formats.file_names import mark_file
from fmesh._checkpoint.formats.native import writer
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
from fmesh._job.verdicts import NO_WAY_ON, Vote
from fmesh._state.scan import Scan
from fmesh._storage.interface import Storage, cache_patience


@attrs.frozen
class Order:
    """What a rank was asked to save, once its arguments have been checked."""

    storage: Storage
    options: SaveOptions
    scan: Scan
    is_snapshot: bool = False


class _Leader:
    """What rank 0 decides. On the other ranks it stays idle."""

    _plan: SavePlan

    def __init__(self, order: Order, session: Session) -> None:
        self._location, self._must_agree = order.storage.location, order.options.must_agree
        self._world_size = session.world_size
        self._inbox = OutlineInbox(session.world_size)
        self.transaction = Transaction(
            order.storage, cache_patience(session.peers.timeout), overwrite=order.options.overwrite
        )

    def collect(self, proposals: Sequence[Vote[Proposal]]) -> SendOutlines | SplitOff | Go:
        offers = self._inbox.take(proposals)
        if not isinstance(offers, dict):
            return offers
        self._plan = SavePlan(offers, self._world_size, must_agree=self._must_agree)
        self.transaction.begin()
        return Go(self._location, self.transaction.generation, self._plan.instructions())

    def commit(self, reports: Sequence[Vote[Report]]) -> list[Difference]:
        differences = comparing.find_differences(reports)
        if not comparing.forbids_commit(differences):
            text = without_collector(self._plan.manifest, reports, self.transaction.generation)
            self.transaction.commit(text, [ranks[0] for ranks, report in reports if report.file is not None])
        self.transaction.end()
        return differences


class _Member:
    """What every rank does."""

    proposer: Proposer
    duties: Duties

    def __init__(self, order: Order, session: Session) -> None:
        self._order, self._rank = order, session.rank
        self._patience = cache_patience(session.peers.timeout)

    def propose(self) -> Proposal:
        self.proposer = Proposer(self._order.scan, self._order.options, self._rank)
        return self.proposer.first()

    def write(self, go: Go) -> Report:
        storage, must_agree = self._order.storage, self._order.options.must_agree
        _check_shared(storage, go, self._patience)
        duties = self.duties = without_collector(
            Duties, self.proposer.parts, go.instructions, self._rank, must_agree=must_agree
        )
        digests = duties.comparisons.digests()
        if not (duties.items or duties.per_rank):
            return duties.report(None, digests)
        try:
            return duties.report(
                writer.write(
                    storage, go.generation, self._rank, duties.items, duties.per_rank, self._order.is_snapshot
                ),
                digests,
            )
        except CheckpointError as error:
            raise CheckpointError(f"{error} Nothing was replaced.") from error


def _check_shared(storage: Storage, go: Go, patience: float) -> None:
    """The generation's name is new and random, so seeing its mark proves that this is rank 0's location."""
    location = storage.location
    if storage.appears(mark_file(go.generation), patience):
        return
    if location == go.location:
        raise CheckpointError(
            f"the ranks share no file system: what rank 0 made in {location} is not there for this one. "
            "Save to a directory that every host mounts."
        )
    raise OutOfStep(
        f"the ranks were given different paths: {location} here and {go.location} on rank 0. Pass one path on all of "
        f"them. {NO_WAY_ON}"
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
