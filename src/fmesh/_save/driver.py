"""The steps of a save: the ranks exchange outlines, each writes its data file, and the leader commits the manifest."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from fmesh._core.cleanup import with_cleanup
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_ranks, some
from fmesh._formats.native import data_file
from fmesh._formats.native.manifest import FileRecord, Head
from fmesh._job.failures import ranks_by
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch, milliseconds_since
from fmesh._job.verdicts import Vote
from fmesh._outline.nodes import STORED, ArrayNode
from fmesh._outline.scan import Scan
from fmesh._save import recent_plans
from fmesh._save.duties import Duties, Instructions, Metrics, Report, SavePlan
from fmesh._save.sink import Begun, SaveSink
from fmesh._storage.interface import Storage, until_written
from fmesh._union.copies import Difference, Fingerprint, MismatchPolicy, find_difference, mismatch_error
from fmesh._union.exchange import TreePart, exchange_outlines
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
    durable: bool = True
    keep: str | None = None
    """The series' rule as text, if it has one."""

    def __str__(self) -> str:
        own = f"overwrite={self.overwrite}" if self.step is None else f"step {self.step}, rewind={self.rewind}"
        own += "" if self.keep is None else f", keep={self.keep}"
        return f"{own}{'' if self.durable else ', durable=False'}, on_mismatch={self.on_mismatch!r}"


@message
@attrs.frozen
class StartWriting:
    """The leader's message once its sink has begun: where to write, and who writes what."""

    begun: Begun
    instructions: Instructions


@attrs.frozen
class SaveRequest:
    """The checked arguments of a save."""

    sink: SaveSink
    policy: MismatchPolicy
    options: SaveOptions
    metrics: Metrics = ()


@attrs.frozen
class RankSave:
    """What a rank was asked to save."""

    request: SaveRequest
    scan: Scan
    job_id: str | None
    stopwatch: Stopwatch
    device: torch.device
    sample_orders: Sequence[str]
    bound_axes: Sequence[str]
    is_snapshot: bool = False
    fingerprints: Mapping[ArrayNode, Fingerprint] = attrs.Factory(dict)
    """The fingerprints that a snapshot took before the live arrays could change."""


class _Committer:
    """The leader's part of a save. On the other ranks it stays idle."""

    _plan: SavePlan

    def __init__(self, save: RankSave, session: Session) -> None:
        self._request, self._stopwatch, self._session = save.request, save.stopwatch, session
        self._head = Head(save.request.sink.generation, session.world_size, session.ranks, job=save.job_id)
        self._size, self._times = 0, list[tuple[Sequence[int], int]]()

    def begin(self, offers: Mapping[str, Offer]) -> StartWriting:
        self._plan = recent_plans.plan_for(offers, self._head.world_size, self._head.savers, self._request.policy)
        begun = self._request.sink.begin(self._session, self._head)
        self._stopwatch.lap("agree")
        return StartWriting(begun, self._plan.instructions)

    def commit(self, reports: Sequence[Vote[Report]]) -> Difference | None:
        sink = self._request.sink
        self._stopwatch.lap("write")
        if (difference := find_difference(Vote(ranks, report.digests) for ranks, report in reports)) is not None:
            sink.end()
            return difference
        metrics = sink.agreed_metrics([Vote(ranks, report.metrics) for ranks, report in reports])
        orders = sorted({order for _, report in reports for order in report.sample_orders})
        axes = sorted({axis for _, report in reports for axis in report.bound_axes})
        now = time.time_ns() // 1000
        head = attrs.evolve(self._head, time=now, metrics=metrics, sample_orders=orders, bound_axes=axes)
        text = without_collector(self._plan.manifest, reports, head)
        ranks_with_files = [ranks[0] for ranks, report in reports if report.file is not None]
        sink.commit(self._session, text, ranks_with_files, self._stopwatch)
        self._size = len(text) + sum(report.file.size for _, report in reports if report.file is not None)
        self._times = [(ranks, report.milliseconds) for ranks, report in reports]
        return None

    def log(self) -> None:
        if self._times:
            self._stopwatch.log("save", self._request.sink.location, self._size, self._times)


class _RankWriter:
    """The part of a save that every rank does: it writes its data file, and fingerprints its copies."""

    duties: Duties

    def __init__(self, save: RankSave, session: Session) -> None:
        self._save, self._session = save, session

    def write(self, start: StartWriting, parts: Sequence[TreePart]) -> Report:
        save, request, began = self._save, self._save.request, time.monotonic()
        file = request.sink.write(self._session, start.begun, functools.partial(self._write_file, start, parts))
        report = self.duties.report(file, self.duties.copies.digests(save.device))
        return attrs.evolve(
            report,
            metrics=request.metrics,
            milliseconds=milliseconds_since(began) if file else 0,
            sample_orders=save.sample_orders,
            bound_axes=save.bound_axes,
        )

    def _write_file(self, start: StartWriting, parts: Sequence[TreePart], storage: Storage) -> FileRecord | None:
        save, rank, begun = self._save, self._session.rank, start.begun
        duties = self.duties = without_collector(
            Duties, parts, start.instructions, rank, save.request.policy, save.fingerprints
        )
        if not (duties.arrays or duties.inner_outlines):
            return None
        feeders = duties.copies.feeders((array.data for array in duties.arrays), save.device)
        items = [
            data_file.Item(name, form.element, data, feeders.pop(id(data), None))
            for name, form, data, _ in duties.arrays
        ]

        def write() -> FileRecord:
            duties.copies.restart_feeders()
            outlines = duties.inner_outlines
            return data_file.write(storage, begun.generation, rank, items, outlines, save.is_snapshot, begun.replacing)

        try:
            return until_written(write)
        except CheckpointError as error:
            raise CheckpointError(f"{error} Nothing was replaced.") from error


def check_one_kind(votes: Sequence[Vote[Any]]) -> None:
    """Raises if the ranks sent messages of different classes, as `save` and `save_async` do in their first step."""
    if odd := [rank for ranks, sent in votes if type(sent) is not type(votes[0].message) for rank in ranks]:
        raise CheckpointError("all ranks must make the same call, but some called save and some save_async.", ranks=odd)


def check_same_call(options: SaveOptions, votes: Sequence[Vote[Any]]) -> None:
    """Raises unless every rank has called the same function with the leader's `options`, which each vote has."""
    check_one_kind(votes)
    if odd := [rank for ranks, sent in votes if sent.options != options for rank in ranks]:
        by_text = ranks_by((ranks, str(sent.options)) for ranks, sent in votes)
        found = some([f"{name_ranks(ranks)} passed {text}" for text, ranks in by_text.items()], 4, "; ")
        what = "overwrite" if options.step is None else "step, rewind, keep, durable"
        raise CheckpointError(f"all ranks must pass the same {what} and on_mismatch, but {found}.", ranks=odd)


def run_save(session: Session, save: RankSave) -> None:
    """Takes the steps of a save: the exchange of outlines, then one in which all write and the leader commits."""
    writer, committer = _RankWriter(save, session), _Committer(save, session)
    sink, options = save.request.sink, save.request.options

    def write_and_commit() -> Difference | None:
        sink.open(session)
        check = functools.partial(check_same_call, options)
        known = recent_plans.known_offers(session.world_size) if session.rank == session.leader else {}
        start, parts = exchange_outlines(session, save.scan, committer.begin, options, check, known)
        if (difference := session.step(functools.partial(writer.write, start, parts), committer.commit)) is None:
            sink.finish(session)
            committer.log()
        return difference

    if (difference := with_cleanup(write_and_commit, sink.end)) is not None:
        writer.duties.copies.refuse(session, difference, functools.partial(mismatch_error, STORED))
