"""`export` and `export_pretrained`: whole tensors in one safetensors file, or in a Hugging Face folder."""

import functools
import json
import re
from collections.abc import Callable, Mapping

import attrs
import torch

from fmesh._binding.backend import Backend
from fmesh._checkpoint.exported_tensors import (
    HEAD,
    Exported,
    Key,
    OutputFile,
    OutputTensor,
    check_no_scaled_codes,
    check_one_model,
    leaves_under,
    size_of,
    tensors_among,
)
from fmesh._checkpoint.exporters import Exporter, export_alone, export_together
from fmesh._checkpoint.publication import (
    CONFIG,
    Drafts,
    Publication,
    check_no_other_weights,
    check_same_model,
    config_ties_head,
    earlier_weights,
)
from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_int
from fmesh._core.progress import Progress
from fmesh._core.text import brief
from fmesh._formats.file_names import GENERATION, MANIFEST, TORCH_METADATA
from fmesh._formats.safetensors import MODEL, SUFFIX, looks_like_one
from fmesh._storage import locations
from fmesh._storage.batch import find_file, read_range
from fmesh._storage.interface import Storage, names_in, until_written, where
from fmesh._storage.locations import PathLike
from fmesh._tensors.dtypes import CASTABLE, DTYPE_NAMES
from fmesh._union.copies import OnMismatch

_PAGE, _WORD = 4096, 8
"""The alignments of the data in a file from `export`, and in one from `export_pretrained`."""
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([KMGT])(I?))?B?")
_DTYPES = {DTYPE_NAMES[dtype]: dtype for dtype in CASTABLE}
_DTYPES |= {"bf16": torch.bfloat16, "fp16": torch.float16, "half": torch.float16, "fp32": torch.float32}


def export(
    path: object, out: PathLike, backend: Backend | None = None, *, key: Key = None, on_mismatch: OnMismatch = "error"
) -> None:
    """Writes the tensors of any source, whole and under dotted names, to the safetensors file `out`.

    Local without a backend. One tensor is in memory at a time, and `out` is replaced atomically. Leaves that are not
    tensors, and PerRank values, are left out. Tied tensors are written under each of their names, which are free of
    wrappers. As `model.safetensors` beside a `config.json`, it refuses what `export_pretrained` refuses.

    Args:
        path: anything that `load` reads, or a live tree, as for `export_pretrained`.
        backend: makes the call collective, so that a live tree may be sharded. Rank 0 writes the file.
        key: export only this subtree, such as "model", and leave it out of the names.
        on_mismatch: as for `save`.
    """
    if backend is None:
        write_export(path, out, key, _no_progress)
        return

    def prepare() -> tuple[str, Callable[[Exporter], Exported]]:
        folder, name = _output_place(out)
        return f"{where(folder, name)}, key={key!r}", functools.partial(_write_file, folder, name, key, _no_progress)

    export_together("export", path, backend, on_mismatch, prepare)


def _no_progress(done: int, total: int) -> None:
    """Only the commands show their progress."""


def write_export(path: object, out: PathLike, key: Key, progress: Progress) -> Exported:
    """Does what `export` does in one process, and reports its progress and its result."""
    return export_alone(path, functools.partial(_write_file, *_output_place(out), key, progress))


def _write_file(folder: Storage, name: str, key: Key, progress: Progress, exporter: Exporter) -> Exported:
    # Beside a config, loaders take this file for the model's weights, whatever is in it.
    is_in_model_folder = name == MODEL and exporter.on_leader(lambda: folder.exists(CONFIG))
    with exporter.watching():
        leaves = leaves_under(exporter.outline, key)
        if is_in_model_folder:
            check_one_model(exporter.outline, leaves, has_key=bool(key))
    tensors = tensors_among(leaves)
    exporter.check_can_read(tensors.values())
    drafts, file = Drafts(folder), OutputFile(exporter.read, tensors, _PAGE, progress, size_of(tensors))

    def write() -> None:
        if not folder.is_object_store:  # An upload needs no draft.
            drafts.begin()
        with folder.publish(name, draft=drafts.name_of("file"), replace=True, size=file.size) as output:
            file.write(output)

    if exporter.is_leader:
        if is_in_model_folder:
            check_no_other_weights(folder, [each for each in folder.list() if each != name], tensors)
            check_same_model(folder, [name], tensors)
        with_cleanup(lambda: until_written(write), drafts.end)
    return Exported(list(tensors), [leaf.name for leaf in leaves if not leaf.is_tensor])


def _output_place(out: PathLike) -> tuple[Storage, str]:
    folder, name = locations.storage_at(out).split()
    if folder.is_object_store and (not name or locations.as_text(out).endswith("/") or names_in(folder, name)):
        raise CheckpointError(f"{where(folder, name)} is a folder. Name the file, as in .../model.safetensors.")
    if name in (MANIFEST, TORCH_METADATA) or GENERATION.fullmatch(folder.split()[1]):
        raise CheckpointError(f"{where(folder, name)} is part of a checkpoint. Export to another path.")
    if folder.split()[1] == "blobs" and not locations.as_text(out).endswith(name):
        raise CheckpointError(
            f"{out} is a link into the Hugging Face cache, which this would spoil. Choose another path."
        )
    if not name.endswith(SUFFIX) and folder.exists(name) and _is_another_kind(folder, name):
        raise CheckpointError(f"{where(folder, name)} is no safetensors file, so an export does not replace it.")
    return folder, name


def _is_another_kind(folder: Storage, name: str) -> bool:
    """Returns whether a file holds something other than safetensors.

    An empty file, as `mktemp` makes, is of no kind. What cannot be read is refused later, by its own cause.
    """
    try:
        file = find_file(folder, name)
        return file.size > 0 and not looks_like_one(read_range(file, 0, min(file.size, 64)))
    except CheckpointError:
        return False


def export_pretrained(
    source: object,
    folder: PathLike,
    backend: Backend | None = None,
    *,
    key: Key = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = "5GB",
    index_metadata: Mapping[str, object] | None = None,
    on_mismatch: OnMismatch = "error",
) -> None:
    """Writes the weights that Hugging Face's `from_pretrained` reads: `model.safetensors`, or shards and an index.

    Local without a backend. Names are free of wrappers. Earlier weights in the folder are replaced, and other files
    stay. Add the config and the tokenizer yourself. Tied tensors are written under each of their names, except an
    `lm_head` that a config in the folder ties already. After a failure or a kill, the folder loads as the old weights
    or the new. A process holds one whole tensor at a time, or with a backend up to 64 MiB of small ones.

    It refuses, before it changes anything, a tree that is more than one model, names such as PEFT's that a loader
    would not find, and a folder with other weights that a loader would read instead.

    Args:
        source: anything that `load` reads, or a live tree: a module, or a tree of modules, tensors and what `defer`
            gives. With a backend it is what this rank has, as for `reshard`.
        backend: makes the call collective. A live tree may then be sharded, and the ranks share the files.
        key: export only this subtree, such as "model", and leave it out of the names.
        dtype: convert the floating tensors to this.
        max_shard_size: of the tensors in one file: bytes, or a text such as "500MB" or "2GiB".
        index_metadata: JSON values to put beside `total_size` in the index, if there is one.
        on_mismatch: as for `save`.
    """
    request = functools.partial(_Pretrained.of, folder, key, dtype, max_shard_size, index_metadata)
    if backend is None:
        export_alone(source, request().write)
    else:
        export_together("export_pretrained", source, backend, on_mismatch, lambda: (str(r := request()), r.write))


def write_pretrained(
    given: object, out: PathLike, key: Key, dtype: object, max_shard_size: object, progress: Progress
) -> Exported:
    """Does what `export_pretrained` does in one process, and reports its progress and its result."""
    request = _Pretrained.of(out, key, dtype, max_shard_size, None)
    return export_alone(given, functools.partial(request.write, progress=progress))


@attrs.frozen
class _Pretrained:
    """The checked arguments of `export_pretrained`."""

    folder: Storage
    key: Key
    dtype: torch.dtype | None
    max_shard_size: int
    index_metadata: Mapping[str, object]

    @classmethod
    def of(cls, out: PathLike, key: Key, dtype: object, size: object, metadata: object) -> "_Pretrained":
        request = cls(locations.storage_at(out), key, as_dtype(dtype), as_size(size), _as_metadata(metadata))
        if GENERATION.fullmatch(request.folder.split()[1]):
            raise CheckpointError(f"{request.folder.location} is part of a checkpoint. Export to another path.")
        return request

    def __str__(self) -> str:
        """Only the leader's `index_metadata` is written, so the ranks need not agree on that."""
        return f"{self.folder.location}, key={self.key!r}, dtype={self.dtype}, max_shard_size={self.max_shard_size}"

    def write(self, exporter: Exporter, progress: Progress = _no_progress) -> Exported:
        folder, outline = self.folder, exporter.outline
        with exporter.watching():
            leaves = leaves_under(outline, self.key)
            check_one_model(outline, leaves, has_key=bool(self.key))
        if self.dtype is not None:
            check_no_scaled_codes(outline, leaves)
        tensors = tensors_among(leaves, self.dtype)
        exporter.check_can_read(tensors.values())
        earlier, drops_head = exporter.on_leader(lambda: self._look_at_folder(tensors))
        if drops_head:
            del tensors[HEAD]
        files, total = _in_files(tensors, self.max_shard_size), size_of(tensors)
        shards = [OutputFile(exporter.read, each, _WORD, progress, total) for each in files]
        if exporter.is_leader:
            write_shards = functools.partial(exporter.write_shards, folder, shards)
            publication = Publication(folder, shards, earlier, self.index_metadata, write_shards)
            with_cleanup(publication.run, publication.end)
        elif len(shards) > 1:
            exporter.help_with(folder, shards)
        return Exported(list(tensors), [leaf.name for leaf in leaves if not leaf.is_tensor])

    def _look_at_folder(self, tensors: Mapping[str, OutputTensor]) -> tuple[list[str], bool]:
        """Returns the files to replace, and whether the config there makes the head needless."""
        folder, listed = self.folder, names_in(self.folder)
        earlier = earlier_weights(folder, listed)
        check_no_other_weights(folder, sorted(set(listed) - set(earlier)), tensors)
        check_same_model(folder, earlier, tensors)
        return earlier, _is_head_tied(tensors) and config_ties_head(folder)


def _as_metadata(given: object) -> Mapping[str, object]:
    try:
        found = json.loads(json.dumps({} if given is None else given, allow_nan=False))
    except (TypeError, ValueError):
        found = None
    if not isinstance(found, dict):
        raise TypeError(f"index_metadata must be a dict of JSON values, but got {brief(given)}.")
    return found


def as_size(given: object) -> int:
    """Returns the bytes in a size, which is a number or a text such as "5GB" or "500 MiB"."""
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


def _is_head_tied(tensors: Mapping[str, OutputTensor]) -> bool:
    """Returns whether every tensor of the head's shape is tied to the head. The embedding is then among them."""
    if (head := tensors.get(HEAD)) is None:
        return False
    alike = [tensor.wanted.array for tensor in tensors.values() if tensor.shape == head.shape]
    return len(alike) > 1 and len({(array.name, array.writer) for array in alike}) == 1


def _in_files(tensors: Mapping[str, OutputTensor], most: int) -> list[dict[str, OutputTensor]]:
    """Divides the tensors among files of at most `most` bytes, as transformers does.

    A larger tensor has a file to itself, which comes before the file that is being filled.
    """
    files: list[dict[str, OutputTensor]] = []
    filling: dict[str, OutputTensor] = {}
    used = 0
    for name, tensor in tensors.items():
        if tensor.size > most:
            files.append({name: tensor})
            continue
        if used + tensor.size > most:
            files.append(filling)
            filling, used = {}, 0
        filling[name] = tensor
        used += tensor.size
    return [dict(sorted(file.items())) for file in [*files, filling] if file]
