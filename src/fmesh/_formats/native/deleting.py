"""Deletes a checkpoint so that a kill leaves it whole or gone, and what remains can be told from lost data."""

import contextlib
from collections.abc import Callable

from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._formats.file_names import MANIFEST, generation_of
from fmesh._formats.native import generations, manifest
from fmesh._storage import writers
from fmesh._storage.interface import Incomplete, Storage


def _holding(storage: Storage, action: Callable[[], None]) -> None:
    """Then removes the folder, unless it has other files."""
    hold = storage.hold()

    def run() -> None:
        hold.take()
        action()

    with_cleanup(run, hold.release)
    _delete_if_empty(storage)


def _delete_if_empty(storage: Storage) -> None:
    parent, name = storage.split()
    parent.delete_folder(name)


def delete_checkpoint(storage: Storage) -> None:
    """The manifest goes first. Before that the generations are marked, as those of an unfinished save are."""
    doomed: set[str] = set()

    def delete() -> None:
        doomed.update(each for each in generations.found_in(storage) if generations.cannot_commit(storage, each))
        with contextlib.suppress(CheckpointDamaged, Incomplete):
            doomed.add(manifest.read_head(storage)[0].generation)
        for generation in doomed:
            with contextlib.suppress(CheckpointError):  # It has a mark, or the disk is full, which deleting cures.
                generations.mark(storage, generation)
        storage.delete(MANIFEST, durably=True)
        for generation in doomed:
            generations.remove(storage, generation)

    def end_marks() -> None:
        for generation in doomed:
            writers.end(generation)

    with_cleanup(lambda: _holding(storage, delete), end_marks)


def sweep(storage: Storage) -> None:
    """Removes what a killed save or deletion left in a folder without a manifest.

    Data without a mark stays: it was committed, and its manifest may only be mislaid.
    """

    def remove() -> None:
        dead = generations.left_by_dead_writers(storage)
        for generation in dead if dead and generations.lacks_manifest(storage) else ():
            generations.remove(storage, generation)
        for generation in generations.found_in(storage) if storage.is_object_store else ():
            storage.delete_folder(generation)

    try:
        names = storage.list()
    except (FileNotFoundError, NotADirectoryError):
        _delete_if_empty(storage)  # Azure lists an empty folder of its own as one that is not there.
        return
    if any(map(generation_of, names)) or all(name.startswith(".fmesh-") for name in names):
        _holding(storage, remove)
