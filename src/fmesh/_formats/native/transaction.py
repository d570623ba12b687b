"""The leader's hold on a location during a save: a fresh generation, the commit, and the removal of what it replaces.

Nothing here rests on a lock, since locks may be local to a host. Publishing the manifest is the commit, and a save may
replace only the manifest that it first saw. A bucket's conditional put ensures that, or else `_shut_out` does.

A generation is deleted only when it can never again be the manifest's: its writer could no longer commit, and a
manifest has been published since. A conditional put ends the chances of all other writers for as long as the manifest
is not deleted. Elsewhere a cache may hide a rival, so the files of one that may be alive are left to it.
"""

import contextlib
import logging
import random
import time
from collections.abc import Iterable, Sequence

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_ranks
from fmesh._formats import file_names
from fmesh._formats.file_names import DATA_FILE, MANIFEST, mark_file, torch_metadata_in
from fmesh._formats.native import generations, manifest
from fmesh._formats.native.manifest import Head
from fmesh._storage import writers
from fmesh._storage.interface import (
    CannotDelete,
    CannotPublish,
    DraftRemoved,
    MaybeStale,
    Storage,
    names_in,
    stamp_or_none,
    where,
)

_log = logging.getLogger("fmesh")
_TRIES = 7
_UNREADABLE = "unreadable"
"""A stand-in for the generation of a manifest that is there, but does not open."""
_CLAIM_LASTS = 10 * 60
"""The seconds after which a claim in a bucket expires, well beyond the time for which a put is repeated."""


class _Contended(CheckpointError):
    """A rival was in the way. Nothing was committed, and another try may succeed."""


def check_same_part(earlier: Head, now: Head, location: str) -> None:
    if earlier.is_of_another_part(now.job, now.savers, now.world_size):
        raise CheckpointError(
            f"one part of a job may not replace what another saved, but {name_ranks(earlier.savers.expand())} saved "
            f"{location}, and this call is by {name_ranks(now.savers.expand())}. Give each part a path of its own."
        )


class Transaction:
    """One save to one location. Call `begin`, then `commit` once the data files are durable, and always `end`."""

    def __init__(self, storage: Storage, head: Head, patience: float) -> None:
        """`patience` is how many seconds a cache may hide another host's file."""
        self._storage, self._patience = storage, patience
        self._head, self.generation = head, head.generation
        self._hold = storage.hold()
        self._first_seen: str | None = None
        """On an object store, the stamp of the manifest that this save may replace."""
        self._earlier: str | None = None
        """The generation of the manifest that this save may replace."""
        self._is_marked = self._may_be_committed = False

    def begin(self, *, overwrite: bool, is_copy: bool = False) -> None:
        storage = self._storage
        self._hold.take()
        if torch_metadata_in(storage):
            raise CheckpointError(
                f"{storage.location} holds torch's distributed checkpoint, which fmesh never deletes and torch would "
                "go on reading. Choose another path, or remove it first."
            )
        if storage.is_object_store:
            self._first_seen = stamp_or_none(storage, MANIFEST)
        if not overwrite and (self._first_seen or storage.exists(MANIFEST)):
            raise CheckpointError(f"{storage.location} already holds a checkpoint. To replace it, pass overwrite=True.")
        if not overwrite and (orphan := generations.without_manifest(storage)) is not None:
            raise CheckpointError(
                f"{where(storage, orphan)} holds the data of a checkpoint whose {MANIFEST} is not there, perhaps "
                "because it is still being copied. To replace it, pass overwrite=True."
            )
        self._earlier = self._current_generation() if overwrite else None
        self._free_space()
        self._is_marked = True
        generations.mark(storage, self.generation, is_copy=is_copy)

    def replaced_files(self) -> Sequence[str]:
        """Returns the files whose permissions the new data must not exceed. One data file stands for all."""
        if self._earlier is None or self._storage.is_object_store:
            return ()
        if self._earlier == _UNREADABLE:
            return [MANIFEST]
        files: Iterable[str] = ()
        with contextlib.suppress(CheckpointError):
            files = filter(DATA_FILE.fullmatch, names_in(self._storage, self._earlier))
        return [MANIFEST, self._earlier, *[f"{self._earlier}/{name}" for name in files][:1]]

    def _current_generation(self) -> str | None:
        """Returns the generation of the checkpoint that is there now. Raises if another part of this job saved it."""
        for _ in range(2):
            try:
                if not self._storage.exists(MANIFEST):
                    return None
                head = manifest.read_head(self._storage)[0]
            except MaybeStale:
                continue
            except CheckpointError:
                break
            check_same_part(head, self._head, self._storage.location)
            return head.generation
        return _UNREADABLE

    def _free_space(self) -> None:
        """Removes what writers left that died on this host, or long ago. Then no cache can hide a commit of theirs."""
        # The commit needs a listing too, so a storage that gives none fails here, before anything is written.
        dead = generations.left_by_dead_writers(self._storage)
        if not dead or self._storage.is_object_store:  # A bucket has room, and a dead writer's put may be on its way.
            return
        # The manifest is read only now, since one of them may have committed just before it died.
        if (current := self._current_generation()) == _UNREADABLE:
            return
        if current is not None or generations.lacks_manifest(self._storage):
            self._remove(dead - {current})

    def commit(self, text: bytes, ranks_with_files: Sequence[int]) -> None:
        storage = self._storage
        # Judged before the commit: afterwards, a writer that has finished may have finished later than this one.
        obsolete = generations.found_in(storage) - {self.generation}
        if not storage.excludes_writers():
            obsolete = {each for each in obsolete if generations.cannot_commit(storage, each)}
        if self._earlier is not None and self._earlier != _UNREADABLE:
            obsolete.add(self._earlier)
        self._check_files(ranks_with_files)
        self._publish_in_turn(text)
        if storage.is_object_store:
            self._check_still_there(ranks_with_files)
        if not storage.excludes_writers():
            _withdraw(storage, self.generation)
        with contextlib.suppress(CheckpointError):
            storage.delete(mark_file(self.generation))
        self._remove(obsolete)

    def _publish_in_turn(self, text: bytes) -> None:
        """Publishes, with tries after pauses of random lengths, since two savers may each stop the other."""
        for tries_left in reversed(range(_TRIES)):
            try:
                return self._publish(text)
            except _Contended as error:
                _withdraw(self._storage, self.generation)
                self._check_unchanged()
                if not tries_left:
                    raise CheckpointError(str(error)) from error.__cause__
            # The module's own generator is the training run's, whose draws must not change.
            time.sleep(random.SystemRandom().random() * self._patience / 2**tries_left)

    def _publish(self, text: bytes) -> None:
        storage, draft = self._storage, _claim_of(self.generation)
        replace = (self._first_seen if storage.is_object_store else self._earlier) is not None
        try:
            with storage.publish(MANIFEST, draft=draft, replace=replace, over=self._first_seen) as output:
                output.write(text)
                if not storage.excludes_writers():
                    is_listed = MANIFEST in _shut_out(storage, self.generation, self._earlier)
                    if self._check_unchanged() is None and is_listed:
                        raise _Contended(f"{where(storage, MANIFEST)} is listed, but is not there. Try again.")
                self._may_be_committed = True
        except FileExistsError:
            self._may_be_committed = False
            raise self._overtaken() from None
        except CannotPublish:
            self._may_be_committed = False
            raise
        except DraftRemoved:
            # NFS may repeat a rename that has succeeded, which then finds no draft either.
            if (current := self._current_generation()) == self.generation:
                return
            self._may_be_committed = current == _UNREADABLE and current != self._earlier
            raise _Contended(f"another job is saving to {storage.location} now. Choose another path.") from None

    def _check_unchanged(self) -> str | None:
        """Returns the current generation, and raises if it is new. A deletion meanwhile is no obstacle."""
        if (current := self._current_generation()) not in (self._earlier, None):
            self._may_be_committed |= current == self.generation
            raise self._overtaken()
        return current

    def _overtaken(self) -> CheckpointError:
        is_by_a_part = len(self._head.savers) < self._head.world_size
        return CheckpointError(
            f"another job{', or part of this one,' if is_by_a_part else ''} saved a checkpoint to "
            f"{self._storage.location} meanwhile. Choose another path."
        )

    def end(self) -> None:
        """Undoes a save that was not committed, and lets go of the location. It may be called repeatedly."""
        if self._is_marked and not self._may_be_committed:
            self._remove([self.generation])
        self._is_marked = False
        writers.end(self.generation)
        self._hold.release()

    def _check_files(self, ranks: Iterable[int]) -> None:
        storage, names = self._storage, [file_names.data_file(self.generation, rank) for rank in ranks]
        listed = generations.files_in(storage, self.generation)
        for name in (mark_file(self.generation), *names):
            if name not in listed and not storage.appears(name, self._patience):
                raise CheckpointError(
                    f"{where(storage, name)} was written, but is not there for rank {self._head.savers[0]}. Something "
                    "has removed it, such as another job that saved there first, or the ranks share no file system. "
                    "Nothing was replaced."
                )

    def _check_still_there(self, ranks: Sequence[int]) -> None:
        """Raises if this save's files are gone.

        While a put is being repeated, another job can save, which removes these files, and then delete its own.
        """
        storage, names = self._storage, [file_names.data_file(self.generation, rank) for rank in ranks]
        if not storage.excludes_writers():
            names.append(_claim_of(self.generation))
        listed = generations.files_in(storage, self.generation)
        lost = next((name for name in names if name not in listed and not storage.exists(name)), None)
        if lost is None or (current := self._current_generation()) not in (self.generation, _UNREADABLE):
            return
        # The files' removal is proved only by a listing that shows the manifest, but no longer the mark.
        around = names_in(storage)
        if current == self.generation and MANIFEST in around and mark_file(self.generation) not in around:
            storage.delete(MANIFEST)
            raise CheckpointError(
                f"another job saved to {storage.location} during this commit, and removed its files. Save elsewhere."
            )
        raise CheckpointError(
            f"the manifest was put in {storage.location}, but {where(storage, lost)} is not there now. Another job may "
            "have saved there during this commit. Nothing was deleted. Save elsewhere."
        )

    def _remove(self, obsolete: Iterable[str]) -> None:
        """Removes generations, and leaves those that it cannot remove to a later save."""
        for generation in obsolete:
            try:
                generations.remove(self._storage, generation)
            except CannotDelete:
                continue
            except CheckpointError as error:
                _log.warning(
                    "could not remove %s, which is no longer needed: %s", where(self._storage, generation), error
                )


def _claim_of(generation: str) -> str:
    return f"{generation}/{MANIFEST}"


def _shut_out(storage: Storage, generation: str, committed: str | None) -> Sequence[str]:
    """Lets only one of two savers commit, where the storage has no conditional write, and perhaps no links or locks.

    Each first makes its *claim*, a file in its generation, and only then looks for the claims of others. So of two
    that overlap, at least one sees the other. Whoever gets past this checks that the manifest is the one it first saw.

    On a disk the claim is the manifest's draft, which must be written by now. A saver deletes its rivals' drafts, so
    their renames either have happened or fail. Nobody waits, and a killed saver is in nobody's way. In a bucket
    nothing can stop another's put, so a saver gives way to a claim until that has expired.

    Args:
        committed: the generation that this save replaces. Its writer may not have tidied up, but is no rival.

    Returns:
        The names in the location.
    """
    if storage.is_object_store:
        with storage.create(_claim_of(generation)) as output:
            output.write(b"claim")
    listed = names_in(storage)
    if mark_file(generation) not in listed:
        raise _Contended(
            f"the listing of {storage.location} lacks a file that this save wrote there, so it cannot tell whether "
            "another job is saving there too. Nothing was replaced."
        )
    for rival in generations.marked_among(listed) - {generation, committed}:
        if storage.is_object_store:
            _give_way(storage, generation, rival)
        else:
            _disarm(storage, rival)
    return listed


def _disarm(storage: Storage, rival: str) -> None:
    try:
        if storage.exists(_claim_of(rival)):
            storage.delete(_claim_of(rival))
    except CheckpointError as error:
        if not generations.is_given_up(storage, rival):
            raise _in_the_way(storage, where(storage, mark_file(rival))) from error


def _give_way(storage: Storage, generation: str, rival: str) -> None:
    if not (storage.exists(_claim_of(rival)) or MANIFEST in names_in(storage, rival)):
        return
    if generations.is_given_up(storage, rival):
        return
    with contextlib.suppress(FileNotFoundError):
        # Both times are the server's, so the hosts' clocks do not matter.
        if storage.modified(_claim_of(generation)) - storage.modified(_claim_of(rival)) > _CLAIM_LASTS:
            with contextlib.suppress(CheckpointError):  # If its writer was only frozen, this tells it that it has lost.
                storage.delete(_claim_of(rival))
            return
    raise _in_the_way(storage, f"{where(storage, _claim_of(rival))}, or wait for {_CLAIM_LASTS // 60} minutes")


def _in_the_way(storage: Storage, what: str) -> _Contended:
    return _Contended(
        f"another job is saving to {storage.location} now. Nothing was replaced. Choose another path. If that job was "
        f"killed, remove {what}."
    )


def _withdraw(storage: Storage, generation: str) -> None:
    """Deletes this saver's claim in a bucket. On a disk the draft is gone by itself."""
    if storage.is_object_store:
        with contextlib.suppress(CheckpointError):
            storage.delete(_claim_of(generation))
