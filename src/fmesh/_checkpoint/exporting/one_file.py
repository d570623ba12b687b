"""`export`."""

from fmesh._checkpoint.exporting.destination import CONFIG, check_no_other_weights, check_same_model
from fmesh._checkpoint.exporting.drafts import Drafts
from fmesh._checkpoint.exporting.model_weights import check_one_model
from fmesh._checkpoint.exporting.tensors import Exported, Key, as_entries, leaves_under, write_file
from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import CheckpointError
from fmesh._formats.file_names import GENERATION, MANIFEST, TORCH_METADATA
from fmesh._formats.native.generations import names_in
from fmesh._formats.opening import SourceLike, open_source, unless_replaced
from fmesh._formats.safetensors.file import looks_like_one
from fmesh._formats.safetensors.folder import MODEL, SUFFIX
from fmesh._formats.source import Progress
from fmesh._storage import locations
from fmesh._storage.batch import find_file, read_range
from fmesh._storage.interface import Storage, until_written, where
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
    if not name.endswith(SUFFIX) and folder.exists(name) and _is_another_kind(folder, name):
        raise CheckpointError(f"{where(folder, name)} is no safetensors file, so an export does not replace it.")
    return folder, name


def _is_another_kind(folder: Storage, name: str) -> bool:
    """An empty file, as `mktemp` makes, is of no kind. What cannot be read is refused later, by its own cause."""
    try:
        file = find_file(folder, name)
        return file.size > 0 and not looks_like_one(read_range(file, 0, min(file.size, 64)))
    except CheckpointError:
        return False


def write_export(path: SourceLike, out: PathLike, key: Key, progress: Progress) -> Exported:
    folder, name = _output_place(out)
    source = open_source(path)
    source.watch()
    # There, loaders take the file for the model's weights, whatever is in it.
    is_in_model_folder = name == MODEL and folder.exists(CONFIG)
    with unless_replaced(source):
        leaves = leaves_under(source, key)
        if is_in_model_folder:
            check_one_model(source, leaves, has_key=bool(key))
    entries = as_entries(leaves)
    if is_in_model_folder:
        check_no_other_weights(folder, [each for each in folder.list() if each != name], entries)
        check_same_model(folder, [name], entries)
    drafts, size = Drafts(folder), sum(entry.size for entry in entries.values())

    def write() -> None:
        if not folder.is_object_store:  # There, an upload needs no draft.
            drafts.begin()
        draft = drafts.name_of("file")
        with folder.publish(name, draft=draft, replace=True, size=size) as output, unless_replaced(source):
            write_file(output, source, entries, progress, size, _PAGE)

    with_cleanup(lambda: until_written(write), drafts.end)
    return Exported(list(entries), [leaf.name for leaf in leaves if not leaf.is_tensor])


def export(path: SourceLike, out: PathLike, *, key: Key = None) -> None:
    """Writes the tensors of any source, whole and under dotted names, to the safetensors file `out`.

    Local. One tensor is in memory at a time, and `out` is replaced atomically. Leaves that are not tensors, and
    PerRank values, are left out. Tied tensors are written under each of their names, which are free of wrappers.
    As `model.safetensors` beside a `config.json`, it refuses what `export_pretrained` refuses.

    Args:
        key: export only this subtree, such as "model", and leave it out of the names.
    """
    write_export(path, out, key, lambda done, total: None)
