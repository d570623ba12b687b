"""The generations at a location: which can still be committed, and how they and whole checkpoints are removed.

While a writer can still commit, its *mark* lies beside its generation. A deletion leaves marks too, so that what
remains after a kill can be told from a checkpoint whose manifest is lost.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable

from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._formats.file_names import DATA_FILE, MANIFEST, generation_of, mark_file
from fmesh._formats.native import manifest
from fmesh._storage import writers
from fmesh._storage.batch import read_whole
from fmesh._storage.interface import Incomplete, Storage, names_in

ABANDONED_AFTER = 24 * 60 * 60
"""The seconds after which a writer is taken for dead. One on another host cannot be asked whether it lives."""
_MAX_MARK = 4096
_COPY = b"\n"
"""The mark of a copy ends with this. It is still the JSON that earlier releases read."""
_familiar: set[str] = set()
"""The generations that this process has written, restored, or found damaged. A Series saves over no other unasked."""
os.register_at_fork(after_in_child=_familiar.clear)  # A child may be the start of another job.


def note_familiar(generation: str) -> None:
    _familiar.add(generation)


def is_familiar(generation: str) -> bool:
    return generation in _familiar


def files_in(storage: Storage, generation: str) -> set[str]:
    return {f"{generation}/{name}" for name in names_in(storage, generation)}


def found_in(storage: Storage) -> set[str]:
    return {found for name in names_in(storage) if (found := generation_of(name))}


def marked_among(names: Iterable[str]) -> set[str]:
    return {found for name in names if (found := generation_of(name)) and name == mark_file(found)}


def mark(storage: Storage, generation: str, *, is_copy: bool = False) -> None:
    """Records that this process is at work on the generation, until `writers.end`."""
    text = writers.begin(generation) + (_COPY if is_copy else b"")
    with storage.create(mark_file(generation)) as output:
        output.write(text)


def has_unfinished_copy(storage: Storage) -> bool:
    """Returns whether a step is on its way here. Unlike a save that was killed, it must not be overlooked."""
    for generation in marked_among(names_in(storage)):
        with contextlib.suppress(CheckpointDamaged, Incomplete):  # Its writer has just finished.
            if read_whole(storage, mark_file(generation), _MAX_MARK).endswith(_COPY):
                return True
    return False


def is_marked(storage: Storage, generation: str) -> bool:
    """Returns whether a look or a listing shows the mark. Files are deleted if not, so one look is not enough."""
    return storage.exists(mark_file(generation)) or mark_file(generation) in names_in(storage)


def lacks_manifest(storage: Storage) -> bool:
    """Returns whether a look and a listing both lack the manifest. The listing must show a generation to count."""
    names = names_in(storage)
    return any(map(generation_of, names)) and MANIFEST not in names and not storage.exists(MANIFEST)


def without_manifest(storage: Storage) -> str | None:
    """Returns a committed generation of a location that has no manifest: one with data files and no mark.

    A save marks its generation before it writes, and a deletion before it removes the manifest.
    """
    for generation in sorted(found_in(storage)):
        if not is_marked(storage, generation) and any(map(DATA_FILE.fullmatch, names_in(storage, generation))):
            return None if storage.exists(MANIFEST) else generation  # It may have been committed just now.
    return None


def left_by_dead_writers(storage: Storage) -> set[str]:
    """Returns the generations that dead writers marked. The manifest's is one, if its writer died after the commit."""
    return {each for each in marked_among(names_in(storage)) if is_given_up(storage, each)}


def cannot_commit(storage: Storage, generation: str) -> bool:
    return not is_marked(storage, generation) or is_given_up(storage, generation)


def is_given_up(storage: Storage, generation: str) -> bool:
    """Returns whether the generation's writer died on this host, or long ago."""
    # The folder counts too, since it changes when the generation is committed.
    return _writer_has_died(storage, generation) or is_abandoned(storage, [mark_file(generation), generation])


def _writer_has_died(storage: Storage, generation: str) -> bool:
    try:
        text = read_whole(storage, mark_file(generation), _MAX_MARK)
        # A mark is written before its generation is made, so an empty one beside nothing guards no data.
        return writers.has_ended(text, generation) if text else not names_in(storage, generation)
    except CheckpointError:
        return False


def is_abandoned(storage: Storage, files: Iterable[str], after: float = ABANDONED_AFTER) -> bool:
    """Returns whether the files of a save or an export have lain untouched for so many seconds."""
    times = []
    for name in files:
        with contextlib.suppress(FileNotFoundError):
            times.append(storage.modified(name))
    return bool(times) and time.time() - max(times) > after


def remove(storage: Storage, generation: str) -> None:
    """Deletes the files that fmesh writes for a generation, and their folder if it is then empty."""
    # Data that outlived its mark would pass for a checkpoint whose manifest is lost, so an empty listing is repeated.
    listed = names_in(storage, generation) or names_in(storage, generation)
    names = [name for name in listed if name == MANIFEST or DATA_FILE.fullmatch(name)]
    storage.delete_all([f"{generation}/{name}" for name in names])
    storage.delete_folder(generation)
    storage.delete(mark_file(generation))


def delete_checkpoint(storage: Storage) -> None:
    """Marks the generations, then deletes the manifest and then the data, so a kill leaves it whole or gone."""
    doomed: set[str] = set()

    def delete() -> None:
        doomed.update(each for each in found_in(storage) if cannot_commit(storage, each))
        with contextlib.suppress(CheckpointDamaged, Incomplete):
            doomed.add(manifest.read_head(storage)[0].generation)
        for generation in doomed:
            # This fails if there is a mark already, or if the disk is full, which deleting cures.
            with contextlib.suppress(CheckpointError):
                mark(storage, generation)
        storage.delete(MANIFEST, durably=True)
        for generation in doomed:
            remove(storage, generation)

    def end_marks() -> None:
        for generation in doomed:
            writers.end(generation)

    with_cleanup(lambda: _holding(storage, delete), end_marks)


def sweep(storage: Storage) -> None:
    """Removes what a killed save or deletion left in a folder without a manifest.

    Data without a mark stays: it was committed, and its manifest may only be mislaid.
    """

    def remove_dead() -> None:
        dead = left_by_dead_writers(storage)
        for generation in dead if dead and lacks_manifest(storage) else ():
            remove(storage, generation)
        for generation in found_in(storage) if storage.is_object_store else ():
            storage.delete_folder(generation)

    try:
        names = storage.list()
    except (FileNotFoundError, NotADirectoryError):
        _delete_if_empty(storage)  # Azure lists an empty folder of its own as one that is not there.
        return
    if any(map(generation_of, names)) or all(name.startswith(".fmesh-") for name in names):
        _holding(storage, remove_dead)


def _holding(storage: Storage, action: Callable[[], None]) -> None:
    """Runs the action with a hold on the location, and then removes the folder unless it has other files."""
    hold = storage.hold()

    def run() -> None:
        hold.take()
        action()

    with_cleanup(run, hold.release)
    _delete_if_empty(storage)


def _delete_if_empty(storage: Storage) -> None:
    parent, name = storage.split()
    parent.delete_folder(name)
