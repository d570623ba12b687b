"""Lets only one of two savers commit, where the storage has no conditional write, and perhaps no links or locks.

Each first makes its *claim*, a file in its generation, and only then looks for the claims of others. So of two that
overlap, at least one sees the other. Whoever gets past this checks that the manifest is still the one it first saw.

On a disk the claim is the manifest's draft. A saver deletes its rivals' drafts, so their renames either have happened
or fail. Nobody waits, and a killed saver is in nobody's way. In a bucket nothing can stop another's put, so a saver
gives way to a claim until that has expired.
"""

import contextlib
from collections.abc import Sequence

from fmesh._core.errors import CheckpointError
from fmesh._formats.file_names import MANIFEST, mark_file
from fmesh._formats.native import generations
from fmesh._storage.interface import Storage, where

_CLAIM_LASTS = 10 * 60
"""In seconds. That is well beyond the time for which a put is repeated."""


class Contended(CheckpointError):
    """Nothing was committed, and another try may succeed."""


def claim_of(generation: str) -> str:
    return f"{generation}/{MANIFEST}"


def shut_out(storage: Storage, generation: str, committed: str | None) -> Sequence[str]:
    """Call it once the draft is written. Returns the names in the location.

    Args:
        committed: the generation that this save replaces. Its writer may not have tidied up, but is no rival.
    """
    if storage.is_object_store:
        with storage.create(claim_of(generation)) as output:
            output.write(b"claim")
    listed = list(generations.names_in(storage))
    if mark_file(generation) not in listed:
        raise Contended(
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
        if storage.exists(claim_of(rival)):
            storage.delete(claim_of(rival))
    except CheckpointError as error:
        if not generations.is_given_up(storage, rival):
            raise _in_the_way(storage, where(storage, mark_file(rival))) from error


def _give_way(storage: Storage, generation: str, rival: str) -> None:
    if not (storage.exists(claim_of(rival)) or MANIFEST in generations.names_in(storage, rival)):
        return
    if generations.is_given_up(storage, rival):
        return
    with contextlib.suppress(FileNotFoundError):
        # Both times are the server's, so the hosts' clocks do not matter.
        if storage.modified(claim_of(generation)) - storage.modified(claim_of(rival)) > _CLAIM_LASTS:
            with contextlib.suppress(CheckpointError):  # If its writer was only frozen, this tells it that it has lost.
                storage.delete(claim_of(rival))
            return
    raise _in_the_way(storage, f"{where(storage, claim_of(rival))}, or wait for {_CLAIM_LASTS // 60} minutes")


def _in_the_way(storage: Storage, what: str) -> Contended:
    return Contended(
        f"another job is saving to {storage.location} now. Nothing was replaced. Choose another path. If that job was "
        f"killed, remove {what}."
    )


def withdraw(storage: Storage, generation: str) -> None:
    """On a disk the draft is gone by itself."""
    if storage.is_object_store:
        with contextlib.suppress(CheckpointError):
            storage.delete(claim_of(generation))
