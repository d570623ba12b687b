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
from fmesh._checkpoint.local.record import Attempt
from fmesh._checkpoint.local.sink import LocalSink, LocalTier
from fmesh._checkpoint.local.survey import find_hosts, folder_for, take_survey
from fmesh._checkpoint.retention import StepKeeper
from fmesh._core.errors import CheckpointError, LocalTierFailed, LocalTierStuck
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch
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


class _Tiers(dict[tuple[str, str, RankOrder], LocalTier]):
    """The local tiers that some ranks have used, by the text or the location of the root, `local` and those ranks."""


_without_backend = _Tiers()
os.register_at_fork(after_in_child=_without_backend.clear)


def _tiers_of(team: Team) -> _Tiers:
    return _without_backend if team.backend is None else kept_by(team.backend, _Tiers)


def known_tier(team: Team, root: str, local: str) -> LocalTier | None:
    return _tiers_of(team).get((root, local, team.peers.ranks))


def tier_of(team: Team, text: str, root: Storage, local: str) -> LocalTier:
    """`text` is the root as the user wrote it."""
    tiers, ranks = _tiers_of(team), team.peers.ranks
    tier = tiers[text, local, ranks] = tiers.setdefault(
        (root.location, local, ranks), LocalTier(root, folder_for(local, root))
    )
    return tier


def check_has_no_tier(team: Team, root: Storage) -> None:
    """A step that reached the root past the local tier would keep all later local steps from counting."""
    if any(tier.root.location == root.location and tier.attempt.saves for tier in _tiers_of(team).values()):
        raise CheckpointError(f"this job saves {root.location} with `local`, so all its saves there must pass that.")


def wait_for_lane(team: Team, tier: LocalTier) -> None:
    lane = team.local_lane()
    if lane.queue.is_own_thread:
        team.begin("save").refuse_for_good(IN_CALLBACK)
    lane.queue.wait_for(tier.folder.location)
    tier.is_stuck |= lane.has_waited_in_vain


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


class _RootBesideTier(SharedSink):
    """The sink of a durable save in a series that has a local tier."""

    def __init__(self, tier: LocalTier, step: StepRequest, generation: str) -> None:
        super().__init__(step.folder_in(tier.root), step.keeper, generation)
        self._tier, self._attempt, self._number = tier, tier.attempt, step.options.step or 0

    def open(self, session: Session) -> None:
        tier, attempt = self._tier, self._attempt
        if not attempt.may_save_durably:
            survey = take_survey(session, tier.root, tier.folder, find_hosts(session, tier.folder))
            session.step(lambda: None, lambda votes: survey.check_may_save(self._number, tier.root, attempt.name))
            attempt.may_save_durably = True

    def agreed_metrics(self, votes: Sequence[Vote[Metrics]]) -> Metrics:
        return self._attempt.with_earlier_metrics(self._number, super().agreed_metrics(votes))

    def commit(self, session: Session, manifest: bytes, ranks_with_files: Sequence[int], stopwatch: Stopwatch) -> None:
        super().commit(session, manifest, ranks_with_files, stopwatch)
        try:
            self._attempt.record_in(self._tier.root)
        except CheckpointError as error:
            _log.warning("step %d was saved, but the record of the local steps was not: %s", self._number, error)


@attrs.define
class TieredSave:
    """One call of `save` or `save_async` on a Series with a local folder."""

    _team: Team
    _tier: LocalTier
    _check: Callable[[Storage], StepRequest]
    _generation: str = ""

    def start(self, tree: object, *, durable: bool, rewind: bool) -> concurrent.futures.Future[None]:
        """The caller has waited for the last durable save, if this is one. Returns the durable future, or the local."""
        team, tier, lane = self._team, self._tier, self._team.local_lane()
        try:
            if rewind or not durable:
                wait_for_lane(team, tier)
            if rewind and durable:
                tier.attempt = Attempt()
                tier.attempt.may_save_durably = True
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
                queued = queue_save(team, snapshotter, self._to_root, tier.root.location)
            except BaseException as error:
                with contextlib.suppress(Exception):
                    lane.begin("save").withdraw(error)
                raise
            # A rewind goes to the root first, since it is refused for as long as the root has later steps.
            self._queue_beside(lane, snapshotter, [queued.future] if rewind else [])
            return queued.future_or_raise()

    def _checked(self) -> StepRequest:
        step = self._check(self._tier.root)
        self._tier.attempt.go_on_to(step.options.step or 0, self._tier.root)
        return step

    def _to_root(self) -> SaveRequest:
        step = self._checked()
        return SaveRequest(_RootBesideTier(self._tier, step, self._generation), step.policy, step.options, step.metrics)

    def _to_hosts(self) -> SaveRequest:
        step, lane = self._checked(), self._team.local_lane()
        if lane.queue.unfinished >= _MOST_BEHIND:
            raise LocalTierFailed(f"{self._tier.folder.location} has not kept up with the saves before this one.")
        sink = LocalSink(lane, self._tier, self._generation, step.options, step.keeper)
        return SaveRequest(sink, step.policy, step.options, step.metrics)

    def _run_local(self, run: Callable[[], None]) -> None:
        """Runs a local save. Its error is how this rank learns that another's folder has hung."""
        try:
            run()
        except LocalTierStuck:
            self._tier.is_stuck = True
            raise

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
                self._run_local(run)
            except CheckpointError as error:
                if isinstance(error, LocalTierFailed) or lane.has_waited_in_vain or tier.is_stuck:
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
                self._run_local(run)
            except Exception as error:
                if lane.peers.rank == lane.peers.ranks[0]:
                    _log.warning("a durable step has not gone to the local tier too: %s", error)

        if not (self._tier.is_stuck or lane.has_waited_in_vain):
            start = functools.partial(queue_save, tells_of_failures=False, around=run_and_log)
            start(lane, snapshotter, self._to_hosts, self._tier.folder.location)
