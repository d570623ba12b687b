"""Rank 0's hold on a location during a save: a fresh generation, the commit, and the removal of what it replaces.

Nothing here rests on a lock, since locks may be local to a host. Publishing the manifest is the commit. A generation
is deleted only when it can never again be the manifest's: its writer could no longer commit, and a manifest has been
published since. While a writer can still commit, its *mark* lies beside its generation.
"""

import contextlib
import time
from collections.abc import Iterable

from fmesh._checkpoint.formats import file_names
from fmesh._checkpoint.formats.file_names import DATA_FILE, MANIFEST, TORCH_METADATA, generation_of, mark_file
from fmesh._checkpoint.formats.native import manifest
from fmesh._core.errors import CheckpointError
from fmesh._storage import writers
from fmesh._storage.batch import read_whole
from fmesh._storage.interface import CannotPublish, Storage, where

_ABANDONED_AFTER = 24 * 60 * 60
"""In seconds. A writer on another host cannot be asked whether it lives."""
_MAX_MARK = 4096


class Transaction:
    """`begin`, then `commit` once the data files are durable, and always `end`."""

    def __init__(self, storage: Storage, patience: float, *, overwrite: bool) -> None:
        """`patience` is how many seconds a cache may hide another host's file."""
        self._storage, self._patience, self._overwrite = storage, patience, overwrite
        self.generation = file_names.new_generation()
        self._hold = storage.hold()
        self._is_marked = self._may_be_committed = False

    def begin(self) -> None:
        storage = self._storage
        self._hold.take()
        if storage.exists(TORCH_METADATA):
            raise CheckpointError(
                f"{storage.location} holds torch's distributed checkpoint, which fmesh never deletes and torch would "
                "go on reading. Choose another path, or remove it first."
            )
        if not self._overwrite and storage.exists(MANIFEST):
            raise CheckpointError(f"{storage.location} already holds a checkpoint. To replace it, pass overwrite=True.")
        self._free_space()
        mark = writers.begin(self.generation)
        self._is_marked = True
        with storage.create(mark_file(self.generation)) as output:
            output.write(mark)

    def _free_space(self) -> None:
        """Removes what writers left that died on this host, or long ago. Then no cache can hide a commit of theirs."""
        dead = [each for each in self._other_generations() if self._writer_has_died(each) or self._is_abandoned(each)]
        if dead:
            with contextlib.suppress(CheckpointError):  # Beside a damaged manifest they may be all that remains.
                current = manifest.read_generation(self._storage) if self._storage.exists(MANIFEST) else None
                self._remove(generation for generation in dead if generation != current)

    def commit(self, text: bytes, ranks_with_files: Iterable[int]) -> None:
        storage = self._storage
        # Judged before the commit: afterwards, a writer that has finished may have finished later than this one.
        obsolete = {generation for generation in self._other_generations() if self._cannot_commit(generation)}
        with contextlib.suppress(CheckpointError):
            obsolete |= {manifest.read_generation(storage)} if storage.exists(MANIFEST) else set()
        self._check_files(ranks_with_files)
        try:
            with storage.publish(MANIFEST, draft=f"{self.generation}/{MANIFEST}", replace=self._overwrite) as output:
                output.write(text)
                self._may_be_committed = True
        except FileExistsError:
            self._may_be_committed = False
            raise CheckpointError(
                f"another job saved a checkpoint to {storage.location} meanwhile. Choose another path."
            ) from None
        except CannotPublish:
            self._may_be_committed = False
            raise
        with contextlib.suppress(CheckpointError):
            storage.delete(mark_file(self.generation))
        self._remove(obsolete)

    def end(self) -> None:
        """Undoes a save that was not committed, and lets go of the location. It may be called repeatedly."""
        if self._is_marked and not self._may_be_committed:
            self._remove([self.generation])
        self._is_marked = False
        writers.end(self.generation)
        self._hold.release()

    def _check_files(self, ranks: Iterable[int]) -> None:
        storage, names = self._storage, [file_names.data_file(self.generation, rank) for rank in ranks]
        listed = {f"{self.generation}/{name}" for name in self._list(self.generation)}
        for name in (mark_file(self.generation), *names):
            if name not in listed and not storage.appears(name, self._patience):
                raise CheckpointError(
                    f"{where(storage, name)} was written, but is not there for rank 0. Something has removed it, or "
                    "the ranks share no file system. Nothing was replaced."
                )

    def _list(self, folder: str = "") -> Iterable[str]:
        try:
            return self._storage.list(folder)
        except (FileNotFoundError, NotADirectoryError):
            return ()

    def _other_generations(self) -> set[str]:
        return {found for name in self._list() if (found := generation_of(name))} - {self.generation}

    def _writer_has_died(self, generation: str) -> bool:
        try:
            mark = read_whole(self._storage, mark_file(generation), _MAX_MARK)
            # A mark is written before its generation is made, so an empty one beside nothing guards no data.
            return writers.has_ended(mark, generation) if mark else not self._list(generation)
        except CheckpointError:
            return False

    def _cannot_commit(self, generation: str) -> bool:
        has_finished = not self._storage.exists(mark_file(generation))
        return has_finished or self._writer_has_died(generation) or self._is_abandoned(generation)

    def _is_abandoned(self, generation: str) -> bool:
        """Whether it has lain untouched for a day. Its folder changes when it is committed."""
        times = []
        for name in (mark_file(generation), generation):
            with contextlib.suppress(FileNotFoundError):
                times.append(self._storage.modified(name))
        return bool(times) and time.time() - max(times) > _ABANDONED_AFTER

    def _remove(self, generations: Iterable[str]) -> None:
        """Only the files that fmesh writes, and their folder if it is then empty. Failures are left to a later save."""
        for generation in generations:
            with contextlib.suppress(CheckpointError):
                for name in self._list(generation):
                    if name == MANIFEST or DATA_FILE.fullmatch(name):
                        self._storage.delete(f"{generation}/{name}")
                self._storage.delete(mark_file(generation))
                self._storage.delete(generation)
