"""`export`."""

import secrets

from fmesh._checkpoint.exporting.tensors import Exported, Key, as_entries, leaves_under, write_file
from fmesh._checkpoint.formats.file_names import GENERATION, MANIFEST, TORCH_METADATA
from fmesh._checkpoint.formats.native.generations import names_in
from fmesh._checkpoint.formats.opening import SourceLike, open_source, unless_replaced
from fmesh._checkpoint.formats.source import Progress
from fmesh._core.errors import CheckpointError
from fmesh._storage import locations
from fmesh._storage.interface import Storage, where
from fmesh._storage.locations import PathLike

_PAGE = 4096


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
    return folder, name


def write_export(path: SourceLike, out: PathLike, key: Key, progress: Progress) -> Exported:
    folder, name = _output_place(out)
    source = open_source(path)
    source.watch()
    with unless_replaced(source):
        leaves = leaves_under(source, key)
    entries = as_entries(leaves)
    draft = f".fmesh-{secrets.token_hex(8)}.tmp"
    size = sum(entry.size for entry in entries.values())
    with folder.publish(name, draft=draft, replace=True, size=size) as output, unless_replaced(source):
        write_file(output, source, entries, progress, size, _PAGE)
    return Exported(list(entries), [leaf.name for leaf in leaves if not leaf.is_tensor])


def export(path: SourceLike, out: PathLike, *, key: Key = None) -> None:
    """Writes the tensors of any source, whole and under dotted names, to the safetensors file `out`.

    Local. One tensor is in memory at a time, and `out` is replaced atomically. Leaves that are not tensors, and
    PerRank values, are left out. Tied tensors are written under each of their names, which are free of wrappers.

    Args:
        key: export only this subtree, such as "model", and leave it out of the names.
    """
    write_export(path, out, key, lambda done, total: None)
