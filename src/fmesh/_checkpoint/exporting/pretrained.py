"""`export_pretrained`."""

import contextlib
import json
import re
import warnings
from collections.abc import Mapping, Sequence

import torch

from fmesh._checkpoint.exporting.drafts import Drafts
from fmesh._checkpoint.exporting.tensors import Entry, Exported, Key, as_entries, tensors_under, write_file
from fmesh._checkpoint.formats.file_names import GENERATION
from fmesh._checkpoint.formats.lazy.source import LazySource
from fmesh._checkpoint.formats.opening import SourceLike, open_source, unless_replaced
from fmesh._checkpoint.formats.safetensors.folder import INDEX, MODEL, NUMBERED, SUFFIX, read_index
from fmesh._checkpoint.formats.safetensors_header import MAX_HEADER
from fmesh._checkpoint.formats.source import Progress, Source
from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_int
from fmesh._core.text import brief, byte_size, some
from fmesh._state.objects.names import without_wrappers
from fmesh._state.plan import Wanted
from fmesh._storage import locations
from fmesh._storage.interface import Storage
from fmesh._storage.locations import PathLike
from fmesh._tensors.dtypes import CASTABLE, DTYPE_NAMES

_HEAD = "lm_head"
_MOST_COPIED = (5 << 30) - MAX_HEADER
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([KMGT])(I?))?B?")
_DTYPES = {DTYPE_NAMES[dtype]: dtype for dtype in CASTABLE}
_DTYPES |= {"bf16": torch.bfloat16, "fp16": torch.float16, "half": torch.float16, "fp32": torch.float32}


def as_size(given: object) -> int:
    """Bytes, or a text such as "5GB" or "500 MiB"."""
    if not isinstance(given, str):
        size = as_int(int(given) if isinstance(given, float) and given.is_integer() else given, "max_shard_size")
    elif found := _SIZE.fullmatch(given.strip().upper()):
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))
    else:
        size = 0
    if size < 1:
        raise ValueError(f"max_shard_size must be a positive size such as '5GB' or '500MiB', but got {brief(given)}.")
    return size


def as_dtype(given: object) -> torch.dtype | None:
    dtype = _DTYPES.get(given.strip().lower().removeprefix("torch."), given) if isinstance(given, str) else given
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype in CASTABLE):
        return dtype
    raise ValueError(f"dtype must be a floating one such as bfloat16, float16 or float32, but got {brief(given)}.")


def _published(
    tensors: Sequence[tuple[str, Wanted]], dtype: torch.dtype | None
) -> tuple[list[tuple[str, Wanted]], list[str]]:
    """Without wrappers in their names, converted, and each tie under one name. Also gives the names that this drops."""
    names = [without_wrappers(name) for name, _ in tensors]
    if all(name.startswith("module.") for name in names):  # DDP's.
        names = [name.removeprefix("module.") for name in names]
    kept: dict[tuple[str, int], tuple[str, Wanted]] = {}
    # A loader ties the head to the embedding, so it is the embedding that must be there.
    for name, (_, wanted) in sorted(zip(names, tensors, strict=True), key=lambda pair: _HEAD in pair[0]):
        cast_to = dtype if wanted.array.form.read_as in CASTABLE else None
        converted = Wanted(wanted.array, wanted.region, wanted.shape, wanted.device, wanted.path, cast_to)
        kept.setdefault((wanted.array.name, wanted.array.writer), (name, converted))
    written = {name for name, _ in kept.values()}
    return list(kept.values()), [name for name in names if name not in written]


def _warnings(source: Source, tensors: Sequence[tuple[str, Wanted]], key: Key, dropped: Sequence[str]) -> list[str]:
    """Of what `from_pretrained` would likely find missing, and leave random."""
    found = []
    if not key and (nested := list({repr(each.path[0]): None for _, each in tensors if len(each.path) > 1})):
        found.append(f"the names start with the keys {some(nested)} of a larger tree. To export a model, pass its key.")
    if isinstance(source, LazySource) and (repeats := [repr(name) for name in dropped if _HEAD not in name]):
        found.append(
            f"{some(repeats)} is the very tensor that another name has, so it was taken for a tie and not written. "
            "Unless the model ties them, use `.clone()` for each."
        )
    return found


def _in_files(entries: Mapping[str, Entry], most: int) -> dict[str, dict[str, Entry]]:
    """A tensor that is larger than `most` has a file to itself."""
    shards: list[dict[str, Entry]] = [{}]
    used = 0
    for name, entry in entries.items():
        if shards[-1] and used + entry.size > most:
            shards.append({})
            used = 0
        shards[-1][name] = entry
        used += entry.size
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    if len(shards) == 1:
        names = [MODEL]
    return {name: dict(sorted(shard.items())) for name, shard in zip(names, shards, strict=True)}


def _write_drafts(
    folder: Storage, drafts: Drafts, source: Source, files: Mapping[str, Mapping[str, Entry]], progress: Progress
) -> list[str]:
    """Gives the files' final names, with the index last."""
    sizes = {name: sum(entry.size for entry in entries.values()) for name, entries in files.items()}
    total = sum(sizes.values())
    if folder.location.startswith("s3://") and max(sizes.values()) > _MOST_COPIED:
        raise CheckpointError(
            f"S3 can put a file of at most 5 GiB in its place, but one would have {byte_size(max(sizes.values()))}. "
            "Pass a smaller max_shard_size, or export to a disk."
        )
    with unless_replaced(source):
        for name, entries in files.items():
            with folder.create(drafts.name_of(name), sizes[name]) as output:
                write_file(output, source, entries, progress, total, alignment=8)
    if MODEL in files:
        return [MODEL]
    places = {tensor: name for name, entries in files.items() for tensor in entries}
    index = {"metadata": {"total_size": total}, "weight_map": places}
    with folder.create(drafts.name_of(INDEX)) as output:
        output.write(json.dumps(index, indent=2, sort_keys=True).encode() + b"\n")
    return [*files, INDEX]


def _replace_weights(folder: Storage, drafts: Drafts, names: Sequence[str]) -> None:
    """All old shards go before any new one comes, so that no kill leaves a mix, with an index or without.

    A loader prefers the single file to an index, so that one goes last, unless it is simply replaced.
    """
    drafts.take_turn(names)
    listed = folder.list()
    shards = {name for name in listed if (found := NUMBERED.fullmatch(name)) and found[1] == "model"}
    with contextlib.suppress(CheckpointError):  # An index may call its files anything.
        shards.update(name for name in read_index(folder, INDEX).files if name.endswith(SUFFIX) and name != MODEL)
    old = [INDEX, *sorted(shards)] if MODEL in names else [INDEX, *sorted(shards), MODEL]
    for name in filter(listed.__contains__, old):
        folder.delete(name, durably=True)
    for name in names:
        folder.move(drafts.name_of(name), name)


def write_pretrained(
    given: SourceLike, out: PathLike, key: Key, dtype: object, max_shard_size: object, progress: Progress
) -> Exported:
    folder, cast_to, most = locations.storage_at(out), as_dtype(dtype), as_size(max_shard_size)
    if GENERATION.fullmatch(folder.split()[1]):
        raise CheckpointError(f"{folder.location} is part of a checkpoint. Export to another path.")
    source = open_source(given)
    tensors, others = tensors_under(source, key)
    published, dropped = _published(tensors, cast_to)
    entries = as_entries(published)
    drafts = Drafts(folder)

    def write() -> None:
        drafts.begin()
        _replace_weights(folder, drafts, _write_drafts(folder, drafts, source, _in_files(entries, most), progress))

    with_cleanup(write, drafts.end)
    return Exported(list(entries), others, _warnings(source, tensors, key, dropped))


def export_pretrained(
    source: SourceLike,
    folder: PathLike,
    *,
    key: Key = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Writes the weights that Hugging Face's `from_pretrained` reads: `model.safetensors`, or shards and an index.

    Local. One tensor is in memory at a time. Tied tensors are written once, and names are free of wrappers. Earlier
    weights in the folder are replaced, and other files stay. Add the config and the tokenizer yourself.

    Args:
        key: export only this subtree, such as "model", and leave it out of the names.
        dtype: convert the floating tensors to this.
        max_shard_size: of the tensors in one file: bytes, or a text such as "500MB" or "2GiB".
    """
    for text in write_pretrained(source, folder, key, dtype, max_shard_size, lambda done, total: None).warnings:
        warnings.warn(text, stacklevel=2)
