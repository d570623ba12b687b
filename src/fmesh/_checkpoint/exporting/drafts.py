"""The hidden files of one export, and how two exports to a folder keep out of each other's way.

Their names say who writes them, so that the next export can remove those of one that was killed.

Buckets have no locks, and those of a file system may be local to a host. So an export first announces itself with a
file, and only then looks for another's: of two that overlap, at least one sees the other.
"""

import collections
import contextlib
import re
import time
from collections.abc import Iterable, Sequence

from fmesh._core.errors import CheckpointError
from fmesh._formats.native.generations import names_in
from fmesh._storage import writers
from fmesh._storage.interface import CannotDelete, Storage, where

_HIDDEN = re.compile(r"\.fmesh-export-(?P<export>[0-9a-f]+)-.+")
_MARK, _TURN = "writer", "turn"
_DRAFTS_LAST, _TURN_LASTS = 24 * 60 * 60, 60 * 60
"""In seconds. A writer on another host cannot be asked whether it lives."""


class Drafts:
    """`begin`, and always `end`."""

    def __init__(self, folder: Storage) -> None:
        self._folder, self.id = folder, writers.new_name()
        self._prefix = f".fmesh-export-{self.id}-"
        self._made: set[str] = set()

    def name_of(self, purpose: str) -> str:
        name = f"{self._prefix}{purpose}.tmp"
        if not self._folder.is_object_store:  # An upload needs no draft.
            self._made.add(name)
        return name

    def begin(self) -> None:
        writers.begin(self.id)
        with contextlib.suppress(CheckpointError):  # One may have the right to write to a folder, but not to list it.
            for export, names in self._of_others(names_in(self._folder)).items():
                if self._is_over(export, names, _DRAFTS_LAST):
                    self._folder.delete_all(names)

    def mark(self) -> bool:
        """Says that this export writes under final names, until `end`. Returns whether no other does."""
        return not self._others_with(_MARK, self._announce(_MARK), _DRAFTS_LAST)

    def is_marked(self) -> bool:
        """Another export removes the mark after a day, and may then use the same names."""
        return self._folder.exists(self._prefix + _MARK)

    def take_turn(self) -> Sequence[str]:
        """Only the export whose turn it is may change what a loader reads. Returns the names in the folder."""
        listed = self._announce(_TURN)
        if others := self._others_with(_TURN, listed, _TURN_LASTS):
            raise CheckpointError(
                f"another export is replacing the weights in {self._folder.location}. Export from one rank only. If "
                f"that export was killed, remove {where(self._folder, others[0])}, or wait for an hour."
            )
        return listed

    def end_turn(self) -> None:
        with contextlib.suppress(CannotDelete):  # The turn then lasts until this export is known to have ended.
            self._folder.delete(self._prefix + _TURN)

    def end(self) -> None:
        while self._made:
            with contextlib.suppress(CheckpointError):
                self._folder.delete(name := min(self._made))
            self._made.remove(name)
        writers.end(self.id)

    def _announce(self, role: str) -> Sequence[str]:
        """Writes a file, and then lists the folder. A listing without that file may lack others' files too."""
        self._made.add(name := self._prefix + role)
        with self._folder.create(name) as output:
            output.write(role.encode())
        for _ in range(2):
            if name in (listed := list(names_in(self._folder))):
                return listed
        raise CheckpointError(
            f"the listing of {self._folder.location} lacks a file that was just written there, so it cannot tell "
            "which weights are there. Nothing was replaced. Try again."
        )

    def _of_others(self, listed: Iterable[str]) -> dict[str, list[str]]:
        by_export = collections.defaultdict(list)
        for name in listed:
            if (found := _HIDDEN.fullmatch(name)) and found["export"] != self.id:
                by_export[found["export"]].append(name)
        return by_export

    def _others_with(self, role: str, listed: Iterable[str], lasts: float) -> list[str]:
        """The files by which other exports, which may be running, have announced that role."""
        others = self._of_others(name for name in listed if name.endswith(f"-{role}"))
        return [names[0] for export, names in others.items() if not self._is_over(export, names, lasts)]

    def _is_over(self, export: str, names: Sequence[str], lasts: float) -> bool:
        """Whether that export has ended for certain, or wrote the last of these files long ago."""
        if writers.name_has_ended(export):
            return True
        try:
            return time.time() - max(map(self._folder.modified, names)) > lasts
        except FileNotFoundError:  # It was at work a moment ago.
            return False
