"""What the leader does around the save of a step: it checks the order before, and rewinds and prunes after."""

import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterable
from typing import SupportsIndex, TypeAlias, TypeVar

import attrs

from fmesh._checkpoint.formats.native.deleting import delete_checkpoint, sweep
from fmesh._checkpoint.formats.native.manifest import Head
from fmesh._checkpoint.formats.native.transaction import check_same_part
from fmesh._checkpoint.series import listing
from fmesh._checkpoint.series.listing import Saved, Step
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_int
from fmesh._storage.interface import Storage, where

T = TypeVar("T")
KeepRule: TypeAlias = Callable[[tuple[Saved, ...]], Iterable[SupportsIndex | Saved]]

_log = logging.getLogger("fmesh")


@attrs.define
class StepKeeper:
    _root: Storage
    _number: int
    _keep: KeepRule | None
    _rewind: bool
    _later: list[Step] = attrs.Factory(list)

    def check(self, head: Head) -> None:
        root = self._root
        for step in listing.newest_first(root):
            if step.head is not None:
                check_same_part(step.head, head, where(root, step.folder))
            if step.number == self._number and step.folder != listing.folder_of(step.number):
                raise CheckpointError(f"{where(root, step.folder)} is step {step.number} too. Rename it first.")
            if step.number <= self._number:
                break
            if not self._rewind:
                raise CheckpointError(
                    f"steps must not go down, but {root.location} has step {step.number} and this is step "
                    f"{self._number}. To go on from here and delete the later steps, pass rewind=True."
                )
            if step.is_torchs or self._is_link(step.folder):
                raise CheckpointError(
                    f"rewind=True deletes the later steps, but {where(root, step.folder)} is "
                    f"{'in the format of torch' if step.is_torchs else 'a link'}, and fmesh never deletes one. "
                    "Move it away."
                )
            self._later.insert(0, step)

    def _is_link(self, folder: str) -> bool:
        return self._root.below(folder).location != where(self._root, folder)

    def tidy(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds / 2
        # The newest goes last, so after a kill `latest` is what it was before, or else the new step.
        for step in self._later:
            try:
                delete_checkpoint(self._root.below(step.folder))
            except CheckpointError as error:
                raise CheckpointError(
                    f"step {self._number} was saved, but the later step {step.number} could not be deleted: {error}"
                ) from error
        for find in (self._unkept, self._unfinished):
            for action in self._logging(functools.partial(find, deadline)) or ():
                if time.monotonic() > deadline:
                    _log.warning("pruning %s is slow, so the rest is left to the next save.", self._root.location)
                    return
                self._logging(action)

    def _logging(self, action: Callable[[], T]) -> T | None:
        try:
            return action()
        except Exception as error:
            _log.warning("could not prune %s: %s: %s", self._root.location, type(error).__name__, error)
            return None

    def _unkept(self, deadline: float) -> list[Callable[[], None]]:
        if self._keep is None:
            return []
        steps = [step for step in listing.all_steps(self._root, deadline) if step.damage is None]
        chosen = self._keep(tuple(step.as_saved(self._root) for step in steps))
        kept = {each.step if isinstance(each, Saved) else as_int(each, "each step that stays") for each in chosen}
        doomed = [step for step in steps if step.number < self._number and step.number not in kept]
        folders = [step.folder for step in doomed if not (step.is_torchs or self._is_link(step.folder))]
        return [functools.partial(delete_checkpoint, self._root.below(folder)) for folder in folders]

    def _unfinished(self, deadline: float) -> list[Callable[[], None]]:
        """Earlier folders in which a save or a deletion may have been killed."""
        earlier = [folder for number, folder in listing.step_folders(self._root) if number < self._number]
        storages = [self._root.below(folder) for folder in reversed(earlier) if not self._is_link(folder)]

        def is_unfinished(storage: Storage) -> bool:
            return time.monotonic() < deadline and listing.format_in(storage) is None

        found = listing.side_by_side(self._root, is_unfinished, storages)
        return [functools.partial(sweep, storage) for storage in itertools.compress(storages, found)]
