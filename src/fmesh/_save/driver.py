"""The steps of a save: the ranks exchange outlines, each writes its data file, and the leader commits the manifest."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import attrs
import torch

from fmesh._core.cleanup import with_cleanup
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_ranks, some
from fmesh._formats.file_names import mark_file, new_generation
from fmesh._formats.native import data_file, generations
from fmesh._formats.native.manifest import FileRecord, Head
from fmesh._formats.native.transaction import Transaction
from fmesh._job.failures import OutOfStep, ranks_by
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch, milliseconds_since
from fmesh._job.verdicts import NO_WAY_ON, Vote
from fmesh._outline.nodes import STORED, ArrayNode
from fmesh._outline.scan import Scan
from fmesh._save.duties import Duties, Instructions, Metrics, Report, SavePlan
from fmesh._storage.interface import Storage, cache_patience, until_written
from fmesh._union.copies import Difference, Fingerprint, MismatchPolicy, find_difference, mismatch_error
from fmesh._union.exchange import Proposal, TreePart, exchange_outlines
from fmesh._union.union import Offer


@message
@attrs.frozen
class SaveOptions:
    """The arguments that all ranks must pass alike."""

    overwrite: bool
    on_mismatch: str
    """The MismatchPolicy as text."""
    step: int | None = None
    rewind: bool = False

    def __str__(self) -> str:
        own = f"overwrite={self.overwrite}" if self.step is None else f"step {self.step}, rewind={self.rewind}"
        return f"{own}, on_mismatch={self.on_mismatch!r}"


@message
@attrs.frozen
class StartWriting:
    """The leader's message once the transaction has begun: where to write, and who writes what."""

    location: str
    generation: str
    instructions: Instructions
    replacing: Sequence[str]
    """The files of the checkpoint that is overwritten. The new data files get no wider permissions than these."""


class Housekeeper(Protocol):
    """What a Series has the leader do around the save of a step."""

    def check(self, head: Head) -> bool:
        """Runs before anything is written, and returns whether the save may replace what is in the step's folder."""

    def agreed_metrics(self, votes: Sequence[Vote[Metrics]]) -> Metrics:
        """Returns the metrics to store, given those that the ranks passed."""

    def tidy(self, seconds: float) -> None:
        """Deletes old steps after the commit. The other ranks wait meanwhile, and would give up after `seconds`."""


@attrs.frozen
class SaveRequest:
    """The checked arguments of a save."""

    storage: Storage
    policy: MismatchPolicy
    options: SaveOptions
    metrics: Metrics = ()
    housekeeper: Housekeeper | None = None


@attrs.frozen
class RankSave:
    """What a rank was asked to save."""

    request: SaveRequest
    scan: Scan
    job_id: str | None
    stopwatch: Stopwatch
    device: torch.device
    is_snapshot: bool = False
    fingerprints: Mapping[ArrayNode, Fingerprint] = attrs.Factory(dict)
    """The fingerprints that a snapshot took before the live arrays could change."""


class _Committer:
    """The leader's part of a save. On the other ranks it stays idle."""

    _plan: SavePlan

    def __init__(self, save: RankSave, session: Session) -> None:
        request = self._request = save.request
        self._stopwatch, self._timeout = save.stopwatch, session.peers.timeout
        self._head = Head(new_generation(), session.world_size, session.ranks, job=save.job_id)
        self.transaction = Transaction(request.storage, self._head, cache_patience(self._timeout))

    def begin(self, offers: Mapping[str, Offer]) -> StartWriting:
        request = self._request
        self._plan = SavePlan(offers, self._head.savers, request.policy)
        keeper = request.housekeeper
        self.transaction.begin(overwrite=request.options.overwrite if keeper is None else keeper.check(self._head))
        self._stopwatch.lap("agree")
        replacing = self.transaction.replaced_files()
        return StartWriting(request.storage.location, self._head.generation, self._plan.instructions(), replacing)

    def commit(self, reports: Sequence[Vote[Report]]) -> Difference | None:
        self._stopwatch.lap("write")
        if (difference := find_difference(Vote(ranks, report.digests) for ranks, report in reports)) is not None:
            self.transaction.end()
            return difference
        keeper, passed = self._request.housekeeper, [Vote(ranks, report.metrics) for ranks, report in reports]
        metrics = () if keeper is None else keeper.agreed_metrics(passed)
        head = attrs.evolve(self._head, time=time.time_ns() // 1000, metrics=metrics)
        text = without_collector(self._plan.manifest, reports, head)
        self.transaction.commit(text, [ranks[0] for ranks, report in reports if report.file is not None])
        self.transaction.end()
        self._stopwatch.lap("commit")
        if keeper is not None:
            keeper.tidy(self._timeout.total_seconds())
            self._stopwatch.lap("prune")
        size = len(text) + sum(report.file.size for _, report in reports if report.file is not None)
        times = [(ranks, report.milliseconds) for ranks, report in reports]
        self._stopwatch.log("save", self._request.storage.location, size, times)
        return None


class _RankWriter:
    """The part of a save that every rank does: it writes its data file, and fingerprints its copies."""

    duties: Duties

    def __init__(self, save: RankSave, session: Session) -> None:
        self._save, self._rank, self._leader = save, session.rank, session.leader
        self._patience = cache_patience(session.peers.timeout)

    def write(self, begun: StartWriting, parts: Sequence[TreePart]) -> Report:
        save, request, start = self._save, self._save.request, time.monotonic()
        _check_shared(request.storage, begun, self._leader, self._patience)
        generations.note_familiar(begun.generation)
        duties = self.duties = without_collector(
            Duties, parts, begun.instructions, self._rank, request.policy, save.fingerprints
        )
        file = self._write_file(begun.generation, begun.replacing) if duties.arrays or duties.inner_outlines else None
        report = duties.report(file, duties.copies.digests(save.device))
        return attrs.evolve(report, metrics=request.metrics, milliseconds=milliseconds_since(start) if file else 0)

    def _write_file(self, generation: str, replacing: Sequence[str]) -> FileRecord:
        save, storage, duties = self._save, self._save.request.storage, self.duties
        feeders = duties.copies.feeders((array.data for array in duties.arrays), save.device)
        items = [
            data_file.Item(name, form.element, data, feeders.pop(id(data), None))
            for name, form, data, _ in duties.arrays
        ]

        def write() -> FileRecord:
            duties.copies.restart_feeders()
            outlines = duties.inner_outlines
            return data_file.write(storage, generation, self._rank, items, outlines, save.is_snapshot, replacing)

        try:
            file = until_written(write)
        except CheckpointError as error:
            raise CheckpointError(f"{error} Nothing was replaced.") from error
        if self._rank != self._leader and not generations.is_marked(storage, generation):
            # The leader has tidied up without this file, which would pass for data whose manifest is lost.
            generations.remove(storage, generation)
            raise CheckpointError("the save was given up while this rank was writing. Nothing was replaced.")
        return file


def _check_shared(storage: Storage, begun: StartWriting, leader: int, patience: float) -> None:
    """Raises unless this rank sees the leader's mark, whose new and random name proves that they share a location."""
    location = storage.location
    if storage.appears(mark_file(begun.generation), patience):
        return
    if location == begun.location and storage.is_object_store:
        raise CheckpointError(
            f"what rank {leader} made in {location} is not there for this one. Another job has saved there meanwhile, "
            "or the ranks use different endpoints."
        )
    if location == begun.location:
        raise CheckpointError(
            f"the ranks share no file system: what rank {leader} made in {location} is not there for this one. "
            "Save to a directory that every host mounts."
        )
    raise OutOfStep(
        f"the ranks were given different paths: {location} here and {begun.location} on rank {leader}. Pass one path "
        f"on all of them. {NO_WAY_ON}"
    )


def check_one_kind(votes: Sequence[Vote[Any]]) -> None:
    """Raises if the ranks sent messages of different classes, as `save` and `save_async` do in their first step."""
    if odd := [rank for ranks, sent in votes if type(sent) is not type(votes[0].message) for rank in ranks]:
        raise CheckpointError("all ranks must make the same call, but some called save and some save_async.", ranks=odd)


def _check_same_call(options: SaveOptions, votes: Sequence[Vote[Proposal]]) -> None:
    """Raises unless every rank has called the same function with the leader's `options`."""
    check_one_kind(votes)
    if odd := [rank for ranks, sent in votes if sent.options != options for rank in ranks]:
        by_text = ranks_by((ranks, str(sent.options)) for ranks, sent in votes)
        found = some([f"{name_ranks(ranks)} passed {text}" for text, ranks in by_text.items()], 4, "; ")
        what = "overwrite" if options.step is None else "step, rewind"
        raise CheckpointError(f"all ranks must pass the same {what} and on_mismatch, but {found}.", ranks=odd)


def run_save(session: Session, save: RankSave) -> None:
    """Takes the steps of a save: the exchange of outlines, then one in which all write and the leader commits."""
    writer, committer, options = _RankWriter(save, session), _Committer(save, session), save.request.options

    def write_and_commit() -> Difference | None:
        check = functools.partial(_check_same_call, options)
        begun, parts = exchange_outlines(session, save.scan, committer.begin, options, check)
        return session.step(functools.partial(writer.write, begun, parts), committer.commit)

    if (difference := with_cleanup(write_and_commit, committer.transaction.end)) is not None:
        writer.duties.copies.refuse(session, difference, functools.partial(mismatch_error, STORED))
