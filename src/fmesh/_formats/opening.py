"""Opens whichever format a location holds, or says what is there instead."""

import base64
import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import attrs
import torch

from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointDamaged, CheckpointError, CheckpointNotFound
from fmesh._core.text import some
from fmesh._formats.dcp import MAX_METADATA, TorchSource
from fmesh._formats.file_names import (
    GENERATION,
    MANIFEST,
    TORCH_MARKERS,
    TORCH_METADATA,
    generation_of,
    torch_metadata_in,
)
from fmesh._formats.lazy.source import LazySource
from fmesh._formats.native import generations, manifest
from fmesh._formats.native.source import NativeSource
from fmesh._formats.safetensors import SUFFIX, USUAL_NAMES, SafetensorsSource, Weights, find_weights, looks_like_one
from fmesh._formats.source import Source
from fmesh._job import background
from fmesh._job.messages import message
from fmesh._storage import locations
from fmesh._storage.batch import find_file, read_range, read_whole
from fmesh._storage.interface import Denied, Incomplete, Storage, incomplete, is_step, names_in, where
from fmesh._storage.locations import PathLike
from fmesh._tree.containers import saved_kind_of

_MOST_SEARCHED = 10_000


SourceLike: TypeAlias = PathLike | Mapping[Any, Any] | Sequence[Any] | torch.Tensor
"""A path, or a lazy tree."""


def is_tree(given: object) -> bool:
    return isinstance(given, torch.Tensor) or (saved_kind_of(given) is not None and not hasattr(given, "__fspath__"))


@message
@attrs.frozen
class Fetched:
    """The file that describes a checkpoint, from the one rank that asks an object store for it."""

    location: str
    name: str | None = None
    """The file's name, or None if there is no one such file. Each rank then looks for itself."""
    packed: str = ""


def _present(storage: Storage, names: Sequence[str]) -> list[str]:
    """Returns the files that are there. A bucket denies a missing file to credentials that may not list."""
    found, denial = [], None
    for name in names:
        try:
            found += [name] if storage.exists(name) else []
        except Denied as error:
            denial = denial or error
    if denial is not None:
        try:
            names_in(storage)
        except Denied:
            return found
        raise denial
    return found


def fetch(storage: Storage) -> Fetched:
    found = _present(storage, [MANIFEST, TORCH_METADATA])
    if len(found) != 1:
        return Fetched(storage.location)
    raw = read_whole(storage, found[0], manifest.MAX_BYTES if found == [MANIFEST] else MAX_METADATA)
    return Fetched(storage.location, found[0], base64.b64encode(zlib.compress(raw, 1)).decode())


def as_storage(given: object, timeout: timedelta | None = None) -> Storage:
    if isinstance(given, torch.nn.Module):
        raise TypeError(
            "a source is a path or a tree, but got a module. Pass its state_dict(), or use fmesh.reshard_into."
        )
    return locations.storage_at(given, timeout)


def open_source(given: object) -> Source:
    return without_collector(LazySource, given) if is_tree(given) else open_storage(as_storage(given))


def open_storage(storage: Storage, fetched: Fetched | None = None) -> Source:
    background.wait_for(storage.location)
    if fetched is None or fetched.name is None or fetched.location != storage.location:
        return without_collector(_open, storage)
    raw = zlib.decompress(base64.b64decode(fetched.packed))
    return _open_native(storage, raw) if fetched.name == MANIFEST else TorchSource(storage, TORCH_METADATA, raw)


@contextlib.contextmanager
def unless_replaced(source: Source, *, is_last: bool = True) -> Iterator[None]:
    """An overwrite deletes or changes the old files under a reader. That is no damage, and no success either.

    Args:
        is_last: whether no further block follows before the result is used. Only the last must check a success.
    """
    try:
        yield
    except (CheckpointDamaged, Incomplete) as damage:
        source.check_unchanged()
        if isinstance(source, NativeSource | TorchSource):
            _check_still_there(source, damage)
        if isinstance(damage, CheckpointDamaged):
            note_familiar(source)
        raise
    if is_last:
        source.check_unchanged()


def note_familiar(source: Source) -> None:
    """Records that this process has restored the source, or found it damaged, so that a save may replace it."""
    for each in source.origins if isinstance(source, LazySource) else [source]:
        if isinstance(each, NativeSource):
            generations.note_familiar(each.head.generation)


def _which_files(source: Source) -> str:
    """A copy has the identity of its original, but other files."""
    return source.head.generation if isinstance(source, NativeSource) else source.identity


def _check_still_there(source: NativeSource | TorchSource, damage: CheckpointError) -> None:
    if not _present(source.storage, [MANIFEST, *TORCH_MARKERS]):
        raise CheckpointNotFound(
            f"the checkpoint at {source.location} was deleted while it was being read."
        ) from damage
    try:
        is_replaced = _which_files(_open(source.storage)) != _which_files(source)
    except CheckpointError:
        return
    if is_replaced:
        text = f"the checkpoint at {source.location} was replaced while it was being read. Read it again."
        raise CheckpointError(text) from damage


def _open_native(storage: Storage, raw: bytes | None = None) -> NativeSource:
    try:
        return NativeSource(storage, raw)
    except (CheckpointDamaged, Incomplete) as damage:
        if not storage.exists(MANIFEST):
            raise CheckpointNotFound(f"the checkpoint at {storage.location} has just been deleted.") from damage
        if is_step(storage) and manifest.is_cut_short(storage):
            raise incomplete(f"{where(storage, MANIFEST)} is cut short.") from damage
        raise


def _open(storage: Storage) -> Source:
    present = _present(storage, [MANIFEST, *TORCH_MARKERS])
    ours, torchs = MANIFEST in present, next((name for name in present if name != MANIFEST), None)
    if ours and torchs:
        raise CheckpointError(
            f"{storage.location} holds both an fmesh checkpoint and torch's, and either may be the newer. "
            f"Move {MANIFEST} or {torchs} away."
        )
    if ours:
        return _open_native(storage)
    if torchs:
        return TorchSource(storage, torchs)
    if (found := _open_safetensors(storage)) is None:
        if is_step(storage) and generations.without_manifest(storage):
            raise incomplete(f"{storage.location} has committed data, but no {MANIFEST}.")
        raise not_found(storage)
    return found


def _open_safetensors(storage: Storage) -> Source | None:
    parent, name = storage.split()
    try:
        names = storage.list()
    except FileNotFoundError:
        return None
    except NotADirectoryError:
        return _open_file(storage) if parent.exists(name) else None
    except Denied as denial:
        with contextlib.suppress(Denied):
            if parent.exists(name):
                return _open_file(storage)
        if not (names := _present(storage, USUAL_NAMES)):
            raise Denied(
                f"{denial} Nor is there a checkpoint, or weights of a usual name, that they may get without a listing."
            ) from None
    # Beside an unfinished checkpoint, weights would pass for that checkpoint.
    if GENERATION.fullmatch(name) or any(generation_of(each) or each.endswith(".distcp") for each in names):
        return None
    weights = find_weights(storage, names)
    return None if weights is None else SafetensorsSource(storage, weights, storage.location)


def _open_file(storage: Storage) -> Source | None:
    parent, name = storage.split()
    file = find_file(parent, name)
    is_one = name.endswith(SUFFIX) or looks_like_one(read_range(file, 0, min(file.size, 64)))
    return SafetensorsSource(parent, Weights([name]), storage.location) if is_one else None


def not_found(storage: Storage) -> CheckpointNotFound:
    return CheckpointNotFound(f"{storage.location} is not a checkpoint: {_what_is_there(storage)}")


def holds_checkpoint(storage: Storage, prefix: str = "") -> bool:
    try:
        return storage.exists(prefix + MANIFEST) or torch_metadata_in(storage, prefix) is not None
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
        if own_name.endswith(".index.json"):
            return f"it is the index of some weights. Pass its directory, {parent.location}."
        return "it is a file, but no safetensors. Open a torch.save file with torch.load, then bind or restore that."
    # Some object stores go on listing a folder for a while after its last file has gone.
    names = [name for name in names if not GENERATION.fullmatch(name) or names_in(storage, name)]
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
    if pickled := [name for name in names if name.endswith((".bin", ".pt", ".pth"))]:
        return (
            f"it has no safetensors, only {some(pickled)}, which are pickles. Open one with torch.load and pass that "
            "dict, or save the model again with save_pretrained."
        )
    missing = MANIFEST if any(name.endswith(SUFFIX) for name in names) else f"{MANIFEST} and no safetensors"
    return f"it has no {missing}, only {some(names)}."
