"""The files of one `export_pretrained` until they are put in place, and how two exports keep out of each other's way.

Buckets have no locks, and those of a file system may be local to a host. So an export leaves a *mark* that says who it
is. Before it touches the weights it announces its *turn*, and only then looks for another's: of two that overlap, at
least one sees the other.
"""

import contextlib
import re
import secrets
import time
from collections.abc import Iterable

from fmesh._checkpoint.formats.native.generations import names_in
from fmesh._core.errors import CheckpointError
from fmesh._storage import writers
from fmesh._storage.batch import read_whole
from fmesh._storage.interface import Storage, where

_PREFIX = re.compile(r"\.fmesh-export-[0-9a-f]{16}-")
_MARK, _TURN = "writer", "turn"
_MAX_MARK = 4096
_DRAFTS_LAST, _TURN_LASTS = 24 * 60 * 60, 60 * 60
"""In seconds. A writer on another host cannot be asked whether it lives."""


class Drafts:
    """`begin`, then `take_turn` once all drafts are written, and always `end`."""

    def __init__(self, folder: Storage) -> None:
        self._folder, self._hold = folder, folder.hold()
        self._prefix = f".fmesh-export-{secrets.token_hex(8)}-"

    def name_of(self, final_name: str) -> str:
        return f"{self._prefix}{final_name}.tmp"

    def begin(self) -> None:
        self._hold.take()
        for prefix in {found[0] for name in names_in(self._folder) if (found := _PREFIX.match(name))}:
            if self._is_over(prefix, _MARK, _DRAFTS_LAST):
                self._remove(prefix)
        self._write(_MARK, writers.begin(self._prefix))

    def take_turn(self, final_names: Iterable[str]) -> None:
        self._write(_TURN, b"turn")
        folder, names = self._folder, set(self._folder.list())
        for prefix in {name.removesuffix(_TURN) for name in names} - {self._prefix}:
            if _PREFIX.fullmatch(prefix) and not self._is_over(prefix, _TURN, _TURN_LASTS):
                raise CheckpointError(
                    f"another export is replacing the weights in {folder.location}. Export from one rank only. If that "
                    f"export was killed, remove {where(folder, prefix + _TURN)}."
                )
        if not names.issuperset(map(self.name_of, final_names)):
            raise CheckpointError(
                f"something removed this export's drafts from {folder.location}. Nothing was replaced."
            )

    def end(self) -> None:
        self._remove(self._prefix)
        writers.end(self._prefix)
        self._hold.release()

    def _write(self, suffix: str, text: bytes) -> None:
        with self._folder.create(self._prefix + suffix) as output:
            output.write(text)

    def _is_over(self, prefix: str, suffix: str, lasts: float) -> bool:
        """Whether that export has ended for certain, or wrote this file long ago."""
        try:
            if time.time() - self._folder.modified(prefix + suffix) > lasts:
                return True
        except FileNotFoundError:
            return True
        with contextlib.suppress(CheckpointError):
            mark = read_whole(self._folder, prefix + _MARK, _MAX_MARK)
            return not mark or writers.has_ended(mark, prefix)
        return False

    def _remove(self, prefix: str) -> None:
        """The mark goes last, so that after a kill the rest can still be judged."""
        with contextlib.suppress(CheckpointError):
            names = [name for name in names_in(self._folder) if name.startswith(prefix)]
            for name in sorted(names, key=lambda name: name == prefix + _MARK):
                self._folder.delete(name)
