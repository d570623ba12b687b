"""Starts a save to the local tier, and from the same snapshot one to the root if it is durable.

Each tier has a *lane*: a thread and a sequence of collective calls of its own. So neither waits for the other.
"""

import concurrent.futures
import contextlib
import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from fmesh._binding.backend import IN_CALLBACK
from fmesh._binding.calls import Team, kept_by
from fmesh._checkpoint import series_root
from fmesh._checkpoint.local.record import Attempt, Reached
from fmesh._checkpoint.local.sink import LocalSink, LocalTier
from fmesh._checkpoint.local.survey import folder_for
from fmesh._checkpoint.retention import StepKeeper
from fmesh._core.errors import CheckpointError, LocalTierFailed
from fmesh._formats.native.manifest import Head
from fmesh._job.verdicts import Vote
from fmesh._mesh.rank_order import RankOrder
from fmesh._save.background import Queued, Snapshotter, queue_save
from fmesh._save.driver import SaveOptions, SaveRequest
from fmesh._save.duties import Metrics
from fmesh._save.sink import SharedSink
from fmesh._storage.interface import Storage
from fmesh._union.copies import MismatchPolicy

_log = logging.getLogger("fmesh")
_MOST_BEHIND = 2
"""A durable save does not wait for the local lane. Once this many are queued there, it goes to the root alone."""
_NO_CALL = -2


class _Tiers(dict[tuple[str, RankOrder], LocalTier]):
    """The local tiers that some ranks have used, by the folder and those ranks."""


_without_backend = _Tiers()
os.register_at_fork(after_in_child=_without_backend.clear)


def tier_of(team: Team, root: Storage, local: str) -> LocalTier:
    tiers, folder = _without_backend if team.backend is None else kept_by(team.backend, _Tiers), folder_for(local, root)
    return tiers.setdefault((folder.location, team.peers.ranks), LocalTier(folder))


def wait_for_lane(team: Team, tier: LocalTier) -> None:
    """Waits for the local saves, but not beyond the timeout: a folder that hangs must not stop the run."""
    lane = team.local_lane()
    seconds = float("inf") if team.timeout is None else team.timeout.total_seconds()
    if lane.queue.is_own_thread:
        team.begin("save").refuse_for_good(IN_CALLBACK)
    tier.is_stuck = tier.is_stuck or not lane.queue.is_idle_within(seconds) or lane.has_waited_in_vain


class StepRequest(NamedTuple):
    """The checked arguments of `Series.save`."""

    policy: MismatchPolicy
    options: SaveOptions
    metrics: Metrics
    keeper: StepKeeper

    def to_root(self, root: Storage) -> SaveRequest:
        return SaveRequest(SharedSink(self.folder_in(root), self.keeper), self.policy, self.options, self.metrics)

    def folder_in(self, root: Storage) -> Storage:
        return root.below(series_root.folder_of(self.options.step or 0))


@attrs.frozen
class _RecordingKeeper:
    """The Housekeeper of a durable save beside a local tier."""

    _keeper: StepKeeper
    _root: Storage
    _number: int
    _attempt: Attempt
    _reached: Reached
    """What the attempt had reached when the save was called. Its local saves may have run ahead since."""

    def check(self, head: Head) -> bool:
        self._reached.check_is_not_above(self._number, self._root)
        return self._keeper.check(head)

    def agreed_metrics(self, votes: Sequence[Vote[Metrics]]) -> Metrics:
        return self._keeper.agreed_metrics(votes)

    def tidy(self, seconds: float) -> None:
        self._attempt.reach(self._number)
        self._keeper.tidy(seconds)
        try:
            self._attempt.record_in(self._root)
        except CheckpointError as error:
            _log.warning("step %d was saved, but the record of the local steps was not: %s", self._number, error)


@attrs.define
class TieredSave:
    """One call of `save` or `save_async` on a Series with a local folder."""

    _team: Team
    _tier: LocalTier
    _root: Storage
    _check: Callable[[], StepRequest]
    _generation: str = ""

    def start(self, tree: object, *, durable: bool, rewind: bool) -> concurrent.futures.Future[None]:
        """The caller has waited for the last durable save, if this is one. Returns the durable future, or the local."""
        team, tier, lane = self._team, self._tier, self._team.local_lane()
        try:
            if rewind or not durable:
                wait_for_lane(team, tier)
            tier.attempt = Attempt() if rewind else tier.attempt
            self._generation = tier.attempt.next_generation()
            lane.queue.settle([_NO_CALL, *tier.lost_calls])
            tier.lost_calls.clear()
        except BaseException as error:
            for each in (team, lane) if durable else (lane,):
                each.begin("save").withdraw(error)
            raise
        with Snapshotter(team, tree) as snapshotter:
            if not durable:
                return self._queue_alone(lane, snapshotter).future_or_raise()
            try:
                queued = queue_save(team, snapshotter, self._to_root, self._root.location)
            except BaseException as error:
                with contextlib.suppress(Exception):
                    lane.begin("save").withdraw(error)
                raise
            # A rewind goes to the root first, since it is refused for as long as the root has later steps.
            self._queue_beside(lane, snapshotter, [queued.future] if rewind else [])
            return queued.future_or_raise()

    def _to_root(self) -> SaveRequest:
        step, attempt = self._check(), self._tier.attempt
        keeper = _RecordingKeeper(step.keeper, self._root, step.options.step or 0, attempt, attempt.reached)
        sink = SharedSink(step.folder_in(self._root), keeper, self._generation)
        return SaveRequest(sink, step.policy, step.options, step.metrics)

    def _to_hosts(self) -> SaveRequest:
        step, lane = self._check(), self._team.local_lane()
        if lane.queue.unfinished >= _MOST_BEHIND:
            raise LocalTierFailed(f"{self._tier.folder.location} has not kept up with the saves before this one.")
        sink = LocalSink(lane, self._tier, self._root, self._generation, step.options, step.keeper)
        return SaveRequest(sink, step.policy, step.options, step.metrics)

    def _queue_alone(self, lane: Team, snapshotter: Snapshotter) -> Queued:
        tier, attempt, saves = self._tier, self._tier.attempt, self._tier.attempt.saves
        if tier.is_stuck:
            error = LocalTierFailed(
                f"an earlier save to {tier.folder.location} has outlasted the timeout, so this job makes only durable "
                "saves from now on."
            )
            _log.error("save_async failed: %s", error)
            return Queued(lane.queue.fail_at_once(_NO_CALL, error), ())

        def run_and_note(call: int, run: Callable[[], None]) -> None:
            try:
                run()
            except CheckpointError as error:
                if isinstance(error, LocalTierFailed) or lane.has_waited_in_vain:
                    tier.lost_calls.append(call)
                    lane.queue.settle([call] if attempt.saves > saves else [])
                raise

        return queue_save(lane, snapshotter, self._to_hosts, tier.folder.location, around=run_and_note)

    def _queue_beside(
        self, lane: Team, snapshotter: Snapshotter, earlier: Sequence[concurrent.futures.Future[None]]
    ) -> None:
        """Queues the local part of a durable save, whose failure costs nothing. It starts after `earlier`."""

        def run_and_log(call: int, run: Callable[[], None]) -> None:
            concurrent.futures.wait(earlier)
            try:
                run()
            except Exception as error:
                if lane.peers.rank == lane.peers.ranks[0]:
                    _log.warning("a durable step has not gone to the local tier too: %s", error)

        if not (self._tier.is_stuck or lane.has_waited_in_vain):
            start = functools.partial(queue_save, tells_of_failures=False, around=run_and_log)
            start(lane, snapshotter, self._to_hosts, self._tier.folder.location)
