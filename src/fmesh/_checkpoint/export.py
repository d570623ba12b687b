"""Whole tensors in one safetensors file."""

import secrets
import warnings
from collections.abc import Sequence
from typing import Any

import attrs

from fmesh._checkpoint.formats.file_names import GENERATION, MANIFEST, TORCH_METADATA
from fmesh._checkpoint.formats.filling import fill, whole_array
from fmesh._checkpoint.formats.opening import open_source
from fmesh._checkpoint.formats.safetensors_header import encode_header
from fmesh._checkpoint.formats.source import Progress, Source, opened_ends
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, did_you_mean, dotted, some
from fmesh._state.build import allocate
from fmesh._state.outline import ArrayNode, ContainerNode, Node
from fmesh._state.plan import Wanted
from fmesh._storage import locations
from fmesh._storage.interface import Storage, where
from fmesh._storage.locations import PathLike
from fmesh._tensors.dtypes import SAFETENSORS_CODES, Element
from fmesh._tensors.memory import memory_of
from fmesh._torch.modules import WRAPPER_NAMES
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import Path

_CODES = SAFETENSORS_CODES | {"complex64": "C64", "float8_e8m0fnu": "F8_E8M0"}
_ROOT: Path = ()


@attrs.frozen
class Exported:
    names: Sequence[str]
    left_out: Sequence[str]
    """The leaves that are not tensors."""

    @property
    def warning(self) -> str | None:
        wrapped = [name for name in self.names if any(f".{wrapper}." in f".{name}" for wrapper in WRAPPER_NAMES)]
        if not wrapped:
            return None
        return (
            f"the names {some(list(map(repr, wrapped)), 3)} come from a wrapper such as torch.compile. A model without "
            "it has other names, and `from_pretrained` would keep random weights there. Save the model itself, not "
            "its state_dict(): then the names are free of wrappers."
        )


def _subtree(root: Node, key: str | Sequence[Any]) -> tuple[Path, Node]:
    """A dotted key may cross levels whose own keys hold dots."""
    if not isinstance(key, str | tuple | list):
        raise TypeError(f"key must be a dotted string or a tuple of keys, but got {brief(key)}.")
    text = key if isinstance(key, str) else dotted(key)
    wanted, frontier = Selection([text]), [(_ROOT, root)]
    choices: list[str] = []
    while frontier:
        path, node = frontier.pop()
        if wanted.names_exactly(path):
            return path, node
        children = node.without_attributes() if isinstance(node, ContainerNode) else {}
        below = [((*path, each), child) for each, child in children.items()]
        frontier += [pair for pair in below if wanted.names_exactly(pair[0]) or wanted.reaches_into(pair[0])]
        choices = [dotted(place) for place, _ in below]
    raise CheckpointError(
        f"the checkpoint has no {text!r}, only {some(choices) or 'leaves'}.{did_you_mean(text, choices)}"
    )


def _tensors(source: Source, key: str | Sequence[Any] | None) -> tuple[dict[str, Wanted], list[str]]:
    """By name, with the widest elements first so that all are aligned. And the names of the other leaves."""
    prefix, root = ((), source.root) if key is None else _subtree(source.root, key)
    found: dict[str, Wanted] = {}
    others = []
    for path, node in opened_ends(source, root, prefix):
        name = dotted(path[len(prefix) :]) or dotted(prefix) or "tensor"
        if isinstance(node, CheckpointError):
            raise node
        if not (isinstance(node, ArrayNode) and node.form.is_tensor):
            others.append(name)
        elif name in found or name == "__metadata__":
            raise CheckpointError(
                f"cannot export: the name {name!r} would occur twice. Pass a narrower key.", path=path
            )
        elif node.form.dtype not in _CODES:
            raise CheckpointError(f"cannot export {name!r}: safetensors has no dtype {node.form.dtype}.", path=path)
        else:
            found[name] = whole_array(node, path)
    if not found:
        under = f" under {key!r}" if key else ""
        raise CheckpointError(f"there are no tensors to export in {source.storage.location}{under}.")
    return dict(sorted(found.items(), key=lambda item: -item[1].array.form.element.size)), others


def _output_place(out: PathLike) -> tuple[Storage, str]:
    folder, name = locations.storage_at(out).split()
    if name in (MANIFEST, TORCH_METADATA) or GENERATION.fullmatch(folder.split()[1]):
        raise CheckpointError(f"{where(folder, name)} is part of a checkpoint. Export to another path.")
    return folder, name


def write_export(path: PathLike, out: PathLike, key: str | Sequence[Any] | None, progress: Progress) -> Exported:
    folder, name = _output_place(out)
    source = open_source(path)
    tensors, others = _tensors(source, key)
    located = source.locate(list(tensors.values()))
    forms = {each: wanted.array.form for each, wanted in tensors.items()}
    entries = [(each, Element(form.element.size, _CODES[form.dtype]), form.shape) for each, form in forms.items()]
    total = sum(form.nbytes for form in forms.values())
    with folder.publish(name, draft=f".fmesh-{secrets.token_hex(8)}.tmp", replace=True) as output:
        output.write(encode_header({"format": "pt"}, entries))  # Hugging Face's loaders look for this entry.
        for wanted, parts in zip(tensors.values(), located, strict=True):
            tensor = allocate(wanted)
            fill(source, [wanted], [parts], [tensor])
            output.write(memory_of(tensor))
            del tensor
            progress(wanted.array.form.nbytes, total)
    return Exported(list(tensors), others)


def export(path: PathLike, out: PathLike, *, key: str | Sequence[Any] | None = None) -> None:
    """Writes a checkpoint's tensors, whole and under dotted names, to the safetensors file `out`.

    Local. One tensor is in memory at a time, and `out` is replaced atomically. Leaves that are not tensors, and
    PerRank values, are left out. Tied tensors are written under each of their names.

    Args:
        key: export only this subtree, such as "model", and leave it out of the names.
    """
    if warning := write_export(path, out, key, lambda done, total: None).warning:
        warnings.warn(warning, stacklevel=2)
