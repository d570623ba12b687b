"""`delete`, which removes a checkpoint or what a killed save left."""

from fmesh._core.errors import CheckpointError
from fmesh._formats.file_names import MANIFEST, torch_metadata_in
from fmesh._formats.native import generations
from fmesh._formats.native.generations import delete_checkpoint, sweep
from fmesh._formats.opening import not_found
from fmesh._job import background
from fmesh._storage import locations
from fmesh._storage.locations import PathLike


def delete(path: PathLike) -> None:
    """Deletes a checkpoint's own files, and its folder if that is then empty. Local: call it on one rank.

    A kill leaves the checkpoint whole or gone, and calling it again removes the rest.

    Raises:
        CheckpointNotFound: if there is none.
        CheckpointError: for one in torch's format, which fmesh never deletes.
    """
    storage = locations.storage_at(path)
    background.wait_for(storage.location)
    if torch_metadata_in(storage):
        raise CheckpointError(f"{storage.location} holds torch's distributed checkpoint, which fmesh never deletes.")
    if storage.exists(MANIFEST):
        delete_checkpoint(storage)
        return
    if leftovers := generations.found_in(storage):
        sweep(storage)
    if not leftovers or generations.found_in(storage):
        raise not_found(storage)
