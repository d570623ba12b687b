"""`Series.resume`: tries the steps of both tiers from the newest down, and goes past only those that prove damaged."""

import functools
import logging
from collections.abc import Callable

import attrs

from fmesh._binding.calls import Team
from fmesh._checkpoint import series_root
from fmesh._checkpoint.local.record import RECORD, Attempt, read_record
from fmesh._checkpoint.local.saving import wait_for_lane
from fmesh._checkpoint.local.sink import LocalTier
from fmesh._checkpoint.local.supplier import LocalSupplier
from fmesh._checkpoint.local.survey import LocalStep, Survey, find_hosts, take_survey
from fmesh._checkpoint.one_view import seen_by_all
from fmesh._checkpoint.retention import note_damaged
from fmesh._checkpoint.series_root import Saved, Step
from fmesh._core.errors import CheckpointDamaged, CheckpointError, CheckpointNotFound
from fmesh._core.text import some
from fmesh._formats.native.generations import note_familiar
from fmesh._formats.suppliers import FileSupplier, SourceSupplier
from fmesh._job import background
from fmesh._job.messages import message
from fmesh._plan.plan import FillOptions
from fmesh._restore.driver import Driver
from fmesh._storage.interface import Storage, where

_log = logging.getLogger("fmesh")
_MOST_VANISHED = 10
"""How many steps may be pruned while they are read, as happens to a slow evaluator beside a fast trainer."""


@message
@attrs.frozen
class Candidate:
    """The newest step in the root that has not proved damaged, if there is one."""

    step: Step | None
    stamp: str | None
    """What `stamp_of` gives for the last step that has."""
    has_only_local_steps: bool


def _next_candidate(root: Storage, damaged: Step | None) -> Candidate:
    steps = series_root.newest_steps(root, only_latest=True, below=None if damaged is None else damaged.number)
    stamp = None if damaged is None else series_root.stamp_of(root, damaged.folder)
    record = None if steps or damaged else read_record(root)
    return Candidate(steps[0] if steps else None, stamp, record is not None and record.holds_beside(None))


class Resumption:
    """One rank's part in one `resume`, which is several collective calls."""

    def __init__(self, team: Team, root: Storage, target: object, options: FillOptions) -> None:
        self._team, self._root, self._target, self._options = team, root, target, options
        self._driver: Driver | None = None
        self._damages: list[CheckpointDamaged] = []
        self._setbacks: list[str] = []
        """A sentence on each thing that was passed over."""
        self._last_damaged: Step | None = None
        self._stamps: dict[str, str] = {}
        self._vanished = 0
        self._has_only_local_steps = False

    def from_root(self) -> Saved | None:
        return self._conclude(self._try_root(lambda step: True))

    def from_both_tiers(self, tier: LocalTier) -> Saved | None:
        survey, attempt = self._survey(tier), Attempt()
        saved = self._try_local_steps(tier, survey, attempt)
        # Beside a running trainer, a step that failed may only have made room for a newer one.
        while saved is None and survey.steps and (later := self._survey(tier)).steps[:1] != survey.steps[:1]:
            self._damages, self._setbacks, self._vanished, survey = [], [], self._vanished + 1, later
            if self._vanished == _MOST_VANISHED:
                self._setbacks.append("The local steps were replaced faster than they could be read.")
                break
            saved = self._try_local_steps(tier, survey, attempt)
        saved = self._conclude(saved or self._try_root(lambda step: True))
        attempt.has_surveyed = attempt.may_save_durably = True
        if saved is not None:
            attempt.go_on_to(saved.step, self._root)
            attempt.metrics[saved.step] = list(saved.metrics.items())
        tier.attempt = attempt
        return saved

    def _try_local_steps(self, tier: LocalTier, survey: Survey, attempt: Attempt) -> Saved | None:
        """Tries each, after those of the root that are newer."""
        if survey.record is not None:
            self._stamps |= {self._root.below(name).location: each for name, each in survey.record.damaged.items()}
        if survey.outdated:
            self._setbacks.append(
                f"The local step {survey.outdated[0]} is not used, since the root's newest step is no longer the one "
                "that its run left there."
            )
        elif survey.record is not None and not survey.steps:
            self._setbacks.append("None of these hosts has a local step of the run.")
        newest = survey.newest_in_root
        for step in survey.steps:
            is_newer = functools.partial(survey.is_newer, local=step)
            if is_newer(newest) and (saved := self._try_root(is_newer)):
                return saved
            if saved := self._try_hosts(tier, survey, step):
                attempt.kept, attempt.inherited = step.name, step.generation
                if newest is not None and newest.head is not None and newest.number == step.number:
                    note_familiar(newest.head.generation)  # The step may be saved again, in the root too.
                return saved
        return None

    def _survey(self, tier: LocalTier) -> Survey:
        team, root = self._team, self._root
        team.before("resume", lambda: wait_for_lane(team, tier))
        session = team.begin("resume")

        def steps() -> Survey:
            session.set_location(root.location)
            team.wait_for_background(session)
            background.wait_for(root.location)
            return take_survey(session, root, tier.folder, find_hosts(session, tier.folder))

        return session.carry_out(steps)

    def _fill_from(self, supplier: SourceSupplier) -> CheckpointDamaged | None:
        """Returns the damage that it has found, if any."""
        driver = self._driver = self._driver or Driver(self._team, "resume", supplier, self._options)
        driver.switch_to(supplier)
        try:
            with supplier.allowing_replacement():
                driver.fill_target(self._target)
        except CheckpointError as error:
            driver.wipe()
            if not isinstance(error, CheckpointDamaged):
                raise
            self._damages.append(error)
            self._setbacks.append(str(error))
            return error
        driver.log("restore", supplier.location)
        return None

    def _try_root(self, is_due: Callable[[Step], bool]) -> Saved | None:
        """Tries the root's steps for as long as they are due."""
        team, root = self._team, self._root
        while True:
            damaged = self._last_damaged
            found = seen_by_all(team, "resume", root, functools.partial(_next_candidate, root, damaged))
            if damaged is not None and found.stamp is not None:
                self._stamps.setdefault(root.below(damaged.folder).location, found.stamp)
            self._has_only_local_steps = found.has_only_local_steps
            if found.step is None or not is_due(found.step):
                return None
            storage = root.below(found.step.folder)
            self._stamps.pop(storage.location, None)  # The record may have it, but it is now judged anew.
            try:
                if self._fill_from(FileSupplier(team, storage)) is None:
                    return found.step.as_saved(root)
                self._last_damaged = found.step
            except CheckpointNotFound:
                self._vanished += 1
                if self._vanished == _MOST_VANISHED:
                    raise

    def _try_hosts(self, tier: LocalTier, survey: Survey, step: LocalStep) -> Saved | None:
        """After damage it finds out which copies are bad, and tries again with the others."""
        while step.is_whole:
            supplier = LocalSupplier(self._team, tier.folder, survey.hosts, step)
            if self._fill_from(supplier) is None:
                supplier.spread_manifest()
                saved = Step(step.number, step.name, step.manifest.head).as_saved(self._root)
                return attrs.evolve(saved, path=supplier.location)
            if (sound := supplier.without_damaged_copies()) == step:
                return None
            step = sound
        self._setbacks.append(f"No host has a sound copy of some file of the local step {step.number}.")
        return None

    def _conclude(self, saved: Saved | None) -> Saved | None:
        root, setbacks = self._root, some(self._setbacks, 4, " ")
        if saved is None and self._damages:
            raise CheckpointDamaged(
                f"no step of {root.location} is whole. {setbacks} To start afresh, use another root, and make the "
                "target anew.",
                path=self._damages[0].path,
                ranks=self._damages[0].ranks,
            )
        if saved is None and self._has_only_local_steps and self._vanished < _MOST_VANISHED:
            raise CheckpointError(
                f"{root.location} is no fresh start: its run has saved steps, though only to the hosts' local folders. "
                f"{setbacks or 'This Series has no `local`.'} Resume on those hosts, with the same `local`. To start "
                f"afresh, remove {where(root, RECORD)}."
            )
        if saved is None and self._vanished:
            raise CheckpointError(f"the steps in {root.location} were deleted while they were being read. Try again.")
        note_damaged(self._stamps)
        if setbacks and self._team.peers.rank == self._team.peers.ranks[0]:
            _log.warning("%s. %s", "starting afresh" if saved is None else f"resumed from step {saved.step}", setbacks)
        return saved
