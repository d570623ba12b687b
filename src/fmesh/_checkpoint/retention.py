"""The checks before each save of a Series, and the pruning after it."""

import functools
import itertools
import logging
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import attrs

from fmesh._checkpoint import series_root
from fmesh._checkpoint.keep import Keep, KeepRule
from fmesh._checkpoint.series_root import Saved, Step
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_int
from fmesh._core.text import brief
from fmesh._formats.file_names import GENERATION
from fmesh._formats.native import generations, manifest
from fmesh._formats.native.generations import delete_checkpoint, sweep
from fmesh._formats.native.manifest import Head
from fmesh._formats.native.transaction import check_same_part
from fmesh._job.verdicts import Vote
from fmesh._save.duties import Metrics
from fmesh._storage.interface import CannotDelete, Storage, where
from fmesh._union.copies import CopyGroup, Digests, find_difference

T = TypeVar("T")

_log = logging.getLogger("fmesh")
_MOST_DENIALS = 3
"""Pruning stops after this many denied deletions. One step may be locked, but more mean that permission is missing."""
_SPOT_CHECKS = 8
"""Each save looks for leftovers in so many of the newest folders, and in as many of the others, drawn by chance."""
_unswept: set[str] = set()
"""The paths of the folders in which this process has found no step. Each save looks at those again."""
_known_damage: dict[str, str] = {}
"""The steps that `resume` has fallen back from in this process: the `stamp_of` each, by its location."""
os.register_at_fork(after_in_child=_known_damage.clear)


def note_damaged(stamps: Mapping[str, str]) -> None:
    _known_damage.update(stamps)


def damaged_in(root: Storage) -> dict[str, str]:
    """Returns what `note_damaged` was told of the steps that are still in this root, by their folders."""
    return _damaged_among(root, series_root.step_folders(root)) if _known_damage else {}


def _damaged_among(root: Storage, folders: Sequence[tuple[int, str]]) -> dict[str, str]:
    links = set(root.links())
    locations = {name: root.below(name).location if name in links else where(root, name) for _, name in folders}
    return {folder: _known_damage[location] for folder, location in locations.items() if location in _known_damage}


def _as_text(value: float) -> str:
    """Returns a text that is equal for equal numbers, such as 1 and 1.0, and for all NaNs."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


@attrs.define
class StepKeeper:
    """The Housekeeper of a Series, for the save of one step. Only the leader uses it."""

    _root: Storage
    _number: int
    _keep: KeepRule | None
    _rewind: bool
    _earlier: list[tuple[int, str]] = attrs.Factory(list)
    """The earlier folders when the save began. Pruning reads a folder anew before it deletes or counts on it."""
    _later: list[tuple[int, str]] = attrs.Factory(list)
    _damaged: list[tuple[int, str]] = attrs.Factory(list)
    """The steps that `resume` has fallen back from, and whose files are as they were then."""
    _earlier_metrics: Metrics = ()
    """The metrics of the step that this save replaces."""
    _pruned: set[str] = attrs.Factory(set)
    _denials: int = 0

    def check(self, head: Head) -> bool:
        """Raises if the step may not be saved. Returns whether it may replace a checkpoint in its folder."""
        root, may_replace = self._root, self._rewind
        folders = series_root.step_folders(root)
        committed = set()
        self._earlier = [pair for pair in folders if pair[0] < self._number]
        noted = _damaged_among(root, folders) if _known_damage else {}
        self._damaged = [pair for pair in folders if pair[1] in noted and self._is_still_damaged(pair[1])]
        for step in series_root.newest_first(root, folders):
            if (step.number, step.folder) in self._damaged:
                committed.add(step.folder)
                may_replace |= step.number == self._number
                self._check_is_the_folder(step)
                continue
            if step.head is not None:
                check_same_part(step.head, head, where(root, step.folder))
            committed.add(step.folder)
            if step.number == self._number:
                self._check_may_replace(step)
                may_replace = True
                self._earlier_metrics = () if self._rewind or step.head is None else step.head.metrics
            if step.number <= self._number:
                break
            self._add_later(step.number, step.folder, "in the format of torch" if step.is_torchs else None)
        for number, folder in folders:
            if number >= self._number and folder not in committed:
                self._check_uncommitted(number, folder)
        self._check_links(folders)
        return may_replace

    def _is_still_damaged(self, folder: str) -> bool:
        stamp = _known_damage.get(self._root.below(folder).location)
        return stamp is not None and stamp == series_root.stamp_of(self._root, folder)

    def _check_is_the_folder(self, step: Step) -> None:
        if step.number == self._number and step.folder != series_root.folder_of(step.number):
            raise CheckpointError(f"{where(self._root, step.folder)} is step {step.number} too. Rename it first.")

    def _check_may_replace(self, step: Step) -> None:
        location = where(self._root, step.folder)
        self._check_is_the_folder(step)
        if self._rewind or step.is_torchs:  # The transaction refuses torch's format in any case.
            return
        if step.head is None:
            is_expendable = not manifest.is_cut_short(self._root.below(step.folder))
        else:
            is_expendable = generations.is_familiar(step.head.generation)
        if not is_expendable:
            raise CheckpointError(
                f"{location} already holds step {step.number}, which this job has neither written nor restored. Resume "
                "from it, or give this run a root of its own. Ranks that save together must all pass the Backend. To "
                "replace the step all the same, pass rewind=True."
            )

    def _check_uncommitted(self, number: int, folder: str) -> None:
        """Checks a folder of this step or a later one that has no manifest, since it may be an unfinished copy."""
        if (trouble := series_root.unfinished_copy(self._root, folder)) is not None:
            if not self._rewind:
                raise CheckpointError(trouble)
            if number > self._number:
                self._add_later(number, folder, None)

    def _add_later(self, number: int, folder: str, why_kept: str | None) -> None:
        root = self._root
        if not self._rewind:
            raise CheckpointError(
                f"steps must not go down, but {root.location} has step {number} and this is step "
                f"{self._number}. Call `resume` first and go on from its step, or give this run a root of its own. "
                "Only if the later steps are to be deleted, pass rewind=True."
            )
        if why_kept is not None or series_root.is_link(root, folder):
            raise CheckpointError(
                f"rewind=True deletes the later steps, but {where(root, folder)} is {why_kept or 'a link'}, and fmesh "
                "never deletes one. Move it away."
            )
        self._later.append((number, folder))

    def _check_links(self, folders: Sequence[tuple[int, str]]) -> None:
        """Raises if this save would change or delete another step through a link."""
        root, own = self._root, series_root.folder_of(self._number)
        if not self._later and (self._number, own) not in folders:
            return
        changed = {root.below(folder).location: folder for folder in (own, *(folder for _, folder in self._later))}
        # Of two names for one folder, each is a link or the folder's real name.
        suspects = {*root.links(), *(location.rpartition("/")[2] for location in changed)}
        for _, folder in folders:
            if folder in suspects and (same := changed.get(root.below(folder).location, folder)) != folder:
                raise CheckpointError(
                    f"{where(root, folder)} and {same} are one folder, through a link, so this save would change both. "
                    "Remove the link, or put a copy in its place."
                )

    def agreed_metrics(self, votes: Sequence[Vote[Metrics]]) -> Metrics:
        """Returns each metric as the lowest rank that has it passed it.

        The metrics of a replaced step stay, so that a last save before pre-emption does not cost it its good loss.
        """
        passed = [Vote(ranks, dict(metrics)) for ranks, metrics in votes]
        compared: list[Vote[Digests]] = [
            Vote(
                ranks,
                [(CopyGroup(name), _as_text(value)) for name, value in metrics.items() if self._may_rank_by(name)],
            )
            for ranks, metrics in passed
        ]
        if (difference := find_difference(compared)) is not None:
            name, witnesses = difference.group.id, difference.witnesses
            found = [f"{brief(sent[name])} on rank {ranks[0]}" for ranks, sent in passed if ranks[0] in witnesses]
            raise CheckpointError(
                f"a metric by which `keep` may choose steps must be equal on the ranks that pass it, but {name!r} is "
                f"{' and '.join(found)}. Reduce it over the ranks, or pass it only on one that has the real value. "
                "Nothing was saved.",
                ranks=witnesses,
            )
        agreed: dict[str, float] = {}
        for _, metrics in passed:
            agreed |= {name: value for name, value in metrics.items() if name not in agreed}
        return list((dict(self._earlier_metrics) | agreed).items())

    def _may_rank_by(self, metric: str) -> bool:
        """Whether `keep` may choose steps by this metric. A function of the user's may look at any."""
        if isinstance(self._keep, Keep):
            return metric in (self._keep.lowest or ()) or metric in (self._keep.highest or ())
        return self._keep is not None

    def tidy(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds / 2  # The other ranks wait for only so many seconds in all.
        # The newest goes last, so after a kill `latest` is what it was before, or else the new step.
        for number, folder in sorted(self._later):
            try:
                delete_checkpoint(self._root.below(folder))
            except CheckpointError as error:
                raise CheckpointError(
                    f"step {self._number} was saved, but the later step {number} could not be deleted: {error}"
                ) from error
        for find in (self._fallen_back_from, self._unkept, self._unfinished):
            for action in self._logging(functools.partial(find, deadline)) or ():
                if self._denials >= _MOST_DENIALS:
                    return
                if time.monotonic() > deadline:
                    _log.warning("pruning %s is slow, so the rest is left to the next save.", self._root.location)
                    return
                self._logging(action)

    def _logging(self, action: Callable[[], T]) -> T | None:
        try:
            return action()
        except CannotDelete:
            self._denials += 1
        except Exception as error:
            _log.warning("could not prune %s: %s: %s", self._root.location, type(error).__name__, error)
        return None

    def _fallen_back_from(self, deadline: float) -> list[Callable[[], None]]:
        """Returns an action to delete each damaged step that the run has left behind, unless it was mended just now."""
        root, own = self._root, series_root.folder_of(self._number)
        folders = [folder for _, folder in self._damaged if folder != own and not series_root.is_link(root, folder)]
        ours = [each for each in folders if series_root.format_in(root.below(each)) == "fmesh"]
        return [functools.partial(delete_checkpoint, root.below(each)) for each in ours if self._is_still_damaged(each)]

    def _unkept(self, deadline: float) -> list[Callable[[], None]]:
        if self._keep is None or not (relevant := self._relevant_to(self._keep)):
            return []
        root = self._root
        damaged = {number for number, _ in self._damaged} - {self._number}
        steps = series_root.steps_among(root, relevant, deadline)
        committed = {step.folder for step in steps}
        _unswept.update(where(root, folder) for _, folder in relevant if folder not in committed)
        steps = [step for step in steps if step.damage is None and step.number not in damaged]
        doomed = self._doomed(self._keep, steps)
        # A step that lacks files must not be kept in the place of one that is whole.
        looked_at = {self._number}
        while doomed and (new := [s for s in self._in_limited_places(steps, doomed) if s.number not in looked_at]):
            looked_at.update(step.number for step in new)
            lacks = series_root.side_by_side(root, functools.partial(series_root.lack_in, root), new)
            if lacking := {step.number for step, lack in zip(new, lacks, strict=True) if lack}:
                steps = [step for step in steps if step.number not in lacking]
                doomed = self._doomed(self._keep, steps)
        linked = self._link_targets(doomed) if doomed else set()
        folders = [step.folder for step in steps if step.number in doomed and not step.is_torchs]
        folders = [folder for folder in folders if not (folder in linked or series_root.is_link(root, folder))]
        return [functools.partial(self._prune, folder) for folder in folders]

    def _prune(self, folder: str) -> None:
        delete_checkpoint(self._root.below(folder))
        self._pruned.add(folder)

    def _relevant_to(self, keep: KeepRule) -> list[tuple[int, str]]:
        """Returns the folders to read: all for a rule that needs metrics, else those that may go and the newest.

        The rest stay by `every`, whatever they hold. Leaving them out can only make `last` keep more.
        """
        if not isinstance(keep, Keep) or keep.lowest or keep.highest:
            return series_root.step_folders(self._root)
        folders, last = [*self._earlier, (self._number, series_root.folder_of(self._number))], keep.last or 1
        if not (keep.last or keep.every) or len(folders) <= last:
            return []
        oldest_of_last = folders[-last][0]
        may_go = [pair for pair in folders if pair[0] < oldest_of_last and (not keep.every or pair[0] % keep.every)]
        return may_go + [pair for pair in folders if pair[0] >= oldest_of_last] if may_go else []

    def _doomed(self, keep: KeepRule, steps: Sequence[Step]) -> set[int]:
        chosen = keep(tuple(step.as_saved(self._root) for step in steps))
        kept = {each.step if isinstance(each, Saved) else as_int(each, "each step that stays") for each in chosen}
        if kept and kept.isdisjoint(step.number for step in steps):
            raise CheckpointError(
                f"`keep` must return steps or their numbers, and not their places in the list, but none of "
                f"{brief(sorted(kept))} is a step here."
            )
        return {step.number for step in steps if step.number < self._number} - kept

    def _in_limited_places(self, steps: Sequence[Step], doomed: set[int]) -> list[Step]:
        """Returns the steps that stay, except those that only `every` keeps, which can be many and displace none."""
        if isinstance(keep := self._keep, Keep):
            doomed = self._doomed(Keep(last=keep.last or 1, lowest=keep.lowest, highest=keep.highest), steps)
        return [step for step in steps if step.number not in doomed]

    def _link_targets(self, doomed: set[int]) -> set[str]:
        """Returns the folders that a link leads into, from the root (as `best` does) or from a step that stays."""
        root = self._root
        if root.is_object_store:
            return set()
        staying = [folder for number, folder in self._earlier if number not in doomed]
        below = [f"{folder}/{name}" for folder in staying for name in root.links(folder) if GENERATION.fullmatch(name)]
        inside = where(root, "")
        targets = [root.below(name).location for name in (*root.links(), *below)]
        return {target.removeprefix(inside).split("/")[0] for target in targets if target.startswith(inside)}

    def _unfinished(self, deadline: float) -> list[Callable[[], None]]:
        """Returns an action to clean up each earlier folder in which a save or a deletion is found to have been killed.

        A killed save lies among the newest folders, and a killed pruning among those that `_unkept` reads. The spot
        checks find any other in time, such as a killed `delete`.
        """
        root, earlier = self._root, [folder for _, folder in reversed(self._earlier) if folder not in self._pruned]
        newest, older = earlier[:_SPOT_CHECKS], earlier[_SPOT_CHECKS:]
        known = [folder for folder in older if where(root, folder) in _unswept] if _unswept else []
        drawn = random.SystemRandom().sample(older, min(len(older), _SPOT_CHECKS))  # This spares the global generator.
        folders = [each for each in dict.fromkeys([*newest, *known, *drawn]) if not series_root.is_link(root, each)]

        def is_unfinished(folder: str) -> bool:
            if time.monotonic() > deadline:
                return False
            is_empty = series_root.format_in(root.below(folder)) is None
            (_unswept.add if is_empty else _unswept.discard)(where(root, folder))
            return is_empty

        found = series_root.side_by_side(root, is_unfinished, folders)
        return [functools.partial(sweep, root.below(folder)) for folder in itertools.compress(folders, found)]
