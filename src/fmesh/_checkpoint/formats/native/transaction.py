"""The leader's hold on a location during a save: a fresh generation, the commit, and the removal of what it replaces.

Nothing here rests on a lock, since locks may be local to a host. Publishing the manifest is the commit. A generation
is deleted only when it can never again be the manifest's: its writer could no longer commit, and a manifest has been
published since. Where a publish can be made conditional on the manifest that the writer first saw, a commit ends the
chances of all other writers for as long as it is not deleted.
"""

import contextlib
import logging
from collections.abc import Iterable, Sequence

from fmesh._checkpoint.formats import file_names
from fmesh._checkpoint.formats.file_names import MANIFEST, mark_file, torch_metadata_in
from fmesh._checkpoint.formats.native import generations, manifest
from fmesh._checkpoint.formats.native.manifest import Head
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_ranks
from fmesh._storage import writers
from fmesh._storage.interface import CannotDelete, CannotPublish, Storage, where

_log = logging.getLogger("fmesh")


def check_same_part(earlier: Head, now: Head, location: str) -> None:
    if earlier.is_of_another_part(now.job, now.savers, now.world_size):
        raise CheckpointError(
            f"one part of a job may not replace what another saved, but {name_ranks(earlier.savers.expand())} saved "
            f"{location}, and this call is by {name_ranks(now.savers.expand())}. Give each part a path of its own."
        )


class Transaction:
    """`begin`, then `commit` once the data files are durable, and always `end`."""

    def __init__(self, storage: Storage, head: Head, patience: float) -> None:
        """`patience` is how many seconds a cache may hide another host's file."""
        self._storage, self._patience, self._overwrite = storage, patience, False
        self._head, self.generation = head, head.generation
        self._hold = storage.hold()
        self._first_seen: str | None = None
        """On an object store, the stamp of the manifest that this save may replace."""
        self._is_marked = self._may_be_committed = False

    def begin(self, *, overwrite: bool) -> None:
        storage, self._overwrite = self._storage, overwrite
        self._hold.take()
        if torch_metadata_in(storage):
            raise CheckpointError(
                f"{storage.location} holds torch's distributed checkpoint, which fmesh never deletes and torch would "
                "go on reading. Choose another path, or remove it first."
            )
        if storage.is_object_store:
            with contextlib.suppress(FileNotFoundError):
                self._first_seen = storage.stamp(MANIFEST)
        if not self._overwrite and (self._first_seen or storage.exists(MANIFEST)):
            raise CheckpointError(f"{storage.location} already holds a checkpoint. To replace it, pass overwrite=True.")
        if not self._overwrite and (orphan := generations.without_manifest(storage)) is not None:
            raise CheckpointError(
                f"{where(storage, orphan)} holds the data of a checkpoint whose {MANIFEST} is not there, perhaps "
                "because it is still being copied. To replace it, pass overwrite=True."
            )
        if self._is_by_a_part:
            self._replaced_generation()
        self._free_space()
        self._is_marked = True
        generations.mark(storage, self.generation)

    @property
    def _is_by_a_part(self) -> bool:
        return len(self._head.savers) < self._head.world_size

    def _replaced_generation(self) -> str | None:
        """That of the checkpoint which is there now, if it can be told. It refuses another part's."""
        try:
            earlier = manifest.read_head(self._storage)[0] if self._storage.exists(MANIFEST) else None
        except CheckpointError:
            return None
        if earlier is None:
            return None
        check_same_part(earlier, self._head, self._storage.location)
        return earlier.generation

    def _free_space(self) -> None:
        """Removes what writers left that died on this host, or long ago. Then no cache can hide a commit of theirs."""
        dead = [each for each in self._other_generations() if generations.is_given_up(self._storage, each)]
        if dead:
            with contextlib.suppress(CheckpointError):  # Beside a damaged manifest they may be all that remains.
                current = manifest.read_head(self._storage)[0].generation if self._storage.exists(MANIFEST) else None
                self._remove(generation for generation in dead if generation != current)

    def commit(self, text: bytes, ranks_with_files: Sequence[int]) -> None:
        storage = self._storage
        # Judged before the commit: afterwards, a writer that has finished may have finished later than this one.
        obsolete = self._other_generations()
        if not storage.excludes_writers():
            obsolete = {each for each in obsolete if generations.cannot_commit(storage, each)}
        if storage.is_object_store:
            replace = self._first_seen is not None
        else:  # Two parts of a job may come to a new path at once. Then only the first wins.
            replace = self._overwrite and (not self._is_by_a_part or storage.exists(MANIFEST))
        if (replaced := self._replaced_generation()) is not None:
            obsolete.add(replaced)
        self._check_files(ranks_with_files)
        try:
            draft = f"{self.generation}/{MANIFEST}"
            with storage.publish(MANIFEST, draft=draft, replace=replace, over=self._first_seen) as output:
                output.write(text)
                self._may_be_committed = True
        except FileExistsError:
            self._may_be_committed = False
            raise CheckpointError(
                f"another job{', or part of this one,' if self._is_by_a_part else ''} saved a checkpoint to "
                f"{storage.location} meanwhile. Choose another path."
            ) from None
        except CannotPublish:
            self._may_be_committed = False
            raise
        if storage.is_object_store:
            self._check_still_there(ranks_with_files)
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
        listed = {f"{self.generation}/{name}" for name in generations.names_in(storage, self.generation)}
        for name in (mark_file(self.generation), *names):
            if name not in listed and not storage.appears(name, self._patience):
                raise CheckpointError(
                    f"{where(storage, name)} was written, but is not there for rank {self._head.savers[0]}. Something "
                    "has removed it, such as another job that saved there first, or the ranks share no file system. "
                    "Nothing was replaced."
                )

    def _check_still_there(self, ranks: Sequence[int]) -> None:
        """While a put is being repeated, another job can save, which removes these files, and then delete its own."""
        storage = self._storage
        names = set(generations.names_in(storage, self.generation))
        has_files = all(file_names.data_file(self.generation, rank).partition("/")[2] in names for rank in ranks)
        if not has_files and self._replaced_generation() == self.generation:
            storage.delete(MANIFEST)
            raise CheckpointError(
                f"another job saved to {storage.location} during this commit, and removed its files. Save elsewhere."
            )

    def _other_generations(self) -> set[str]:
        return generations.found_in(self._storage) - {self.generation}

    def _remove(self, obsolete: Iterable[str]) -> None:
        """Failures are left to a later save."""
        for generation in obsolete:
            try:
                generations.remove(self._storage, generation)
            except CannotDelete:
                continue
            except CheckpointError as error:
                _log.warning(
                    "could not remove %s, which is no longer needed: %s", where(self._storage, generation), error
                )
