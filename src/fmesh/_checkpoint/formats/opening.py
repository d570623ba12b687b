"""Opens whichever format a location holds, or says what is there instead."""

import contextlib
from collections.abc import Iterator

from fmesh._checkpoint.formats.file_names import GENERATION, MANIFEST, TORCH_METADATA, generation_of
from fmesh._checkpoint.formats.native.source import NativeSource
from fmesh._checkpoint.formats.source import Source
from fmesh._checkpoint.formats.torch_dcp.source import TorchSource
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointDamaged, CheckpointError, CheckpointNotFound
from fmesh._core.text import some
from fmesh._job import background
from fmesh._storage import locations
from fmesh._storage.interface import Storage

_MOST_SEARCHED = 10_000


def open_source(path: object) -> Source:
    storage = locations.storage_at(path)
    background.wait_for(storage.location)
    return without_collector(_open, storage)


@contextlib.contextmanager
def unless_replaced(source: Source) -> Iterator[None]:
    """An overwrite deletes the old files under a reader. That is no damage, and must not be reported as such."""
    try:
        yield
    except CheckpointDamaged as damage:
        try:
            is_replaced = _open(source.storage).identity != source.identity
        except CheckpointError:
            is_replaced = False
        if is_replaced:
            text = f"the checkpoint at {source.storage.location} was replaced while it was being read. Read it again."
            raise CheckpointError(text) from damage
        raise


def _open(storage: Storage) -> Source:
    ours, torchs = storage.exists(MANIFEST), storage.exists(TORCH_METADATA)
    if ours and torchs:
        raise CheckpointError(
            f"{storage.location} holds both an fmesh checkpoint and torch's, and either may be the newer. "
            f"Move {MANIFEST} or {TORCH_METADATA} away."
        )
    if not (ours or torchs):
        raise not_found(storage)
    return NativeSource(storage) if ours else TorchSource(storage)


def not_found(storage: Storage) -> CheckpointNotFound:
    return CheckpointNotFound(f"{storage.location} is not a checkpoint: {_what_is_there(storage)}")


def holds_checkpoint(storage: Storage, prefix: str = "") -> bool:
    try:
        return storage.exists(prefix + MANIFEST) or storage.exists(prefix + TORCH_METADATA)
    except CheckpointError:
        return False


def _what_is_there(storage: Storage) -> str:
    parent, own_name = storage.split()
    try:
        names = storage.list()
    except FileNotFoundError:
        return "it does not exist."
    except NotADirectoryError:
        if not parent.exists(own_name):
            return "it does not exist."
        if holds_checkpoint(parent):
            return f"it is a file in one. Pass the directory, {parent.location}."
        return "it is a file. Open a torch.save file with torch.load, then fmesh.bind."
    if not names:
        return "it is an empty directory."
    if any(map(generation_of, names)):
        return f"it has data files but no {MANIFEST}, so a save there is unfinished: running, or interrupted."
    if any(name.endswith(".distcp") for name in names):
        return f"it has data files of torch's distributed checkpoint but no {TORCH_METADATA}, which is a hidden file."
    if GENERATION.fullmatch(own_name):
        return f"it is the data directory of one. Pass its parent, {parent.location}."
    if inside := [name for name in names[:_MOST_SEARCHED] if holds_checkpoint(storage, f"{name}/")]:
        return f"it contains the checkpoints {some(inside)}. Pass one of those."
    return f"it has no {MANIFEST}, only {some(names)}."
