"""Whole tensors in one safetensors file."""

import contextlib
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from fmesh._checkpoint.formats.native import writer
from fmesh._checkpoint.formats.native.source import Source
from fmesh._checkpoint.formats.native.transaction import sync_directory
from fmesh._checkpoint.formats.opening import open_checkpoint, resolved_leaves
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, did_you_mean, dotted, some
from fmesh._sharding.boxes import whole
from fmesh._state.outline import ATTRIBUTES, Array, Node
from fmesh._storage import locations as paths
from fmesh._storage.locations import PathLike
from fmesh._tensors.dtypes import SAFETENSORS_CODES, TORCH_DTYPES, Element
from fmesh._tensors.memory import memory_of
from fmesh._tree.traversal import Path

Progress: TypeAlias = Callable[[int, int], None]
"""Takes the bytes just done and the total."""

_CODES = SAFETENSORS_CODES | {"complex64": "C64", "float8_e8m0fnu": "F8_E8M0"}


def _subtree(root: Node, key: str | Sequence[Any]) -> Node:
    """A dotted key may cross levels whose own keys hold dots."""
    if not isinstance(key, str | tuple | list):
        raise TypeError(f"key must be a dotted string or a tuple of keys, but got {brief(key)}.")
    wanted = key if isinstance(key, str) else dotted(key)
    frontier: list[tuple[Path, Node]] = [((), root)]
    nearest = frontier[0]
    while frontier:
        path, node = nearest = frontier.pop()
        if dotted(path) == wanted:
            return node
        below = [(path + (each,), child) for each, child in (node.children or {}).items()]
        frontier += [pair for pair in below if f"{wanted}.".startswith(f"{dotted(pair[0])}.")]
    choices = [dotted(nearest[0] + (each,)) for each in nearest[1].children or () if each is not ATTRIBUTES]
    raise CheckpointError(
        f"the checkpoint has no {wanted!r}, only {some(choices) or 'leaves'}.{did_you_mean(wanted, choices)}"
    )


def _tensors(source: Source, key: str | Sequence[Any] | None) -> tuple[dict[str, tuple[Node, Array]], list[str]]:
    found: dict[str, tuple[Node, Array]] = {}
    others = []
    for path, node in resolved_leaves(source, source.root if key is None else _subtree(source.root, key)):
        name = dotted(path) or (key if isinstance(key, str) else dotted(key or ["tensor"]))
        if not (isinstance(node.form, Array) and node.form.is_tensor):
            others.append(name)
        elif name in found or name == "__metadata__":
            raise CheckpointError(f"cannot export: the name {name!r} would occur twice. Pass a narrower key.")
        elif node.form.dtype not in _CODES:
            raise CheckpointError(f"cannot export {name!r}: safetensors has no dtype {node.form.dtype}.")
        else:
            found[name] = node, node.form
    if not found:
        raise CheckpointError(
            f"there are no tensors to export in {source.directory}" + (f" under {key!r}." if key else ".")
        )
    return dict(sorted(found.items(), key=lambda item: -item[1][1].element.size)), others


def write_export(
    path: PathLike, out: PathLike, key: str | Sequence[Any] | None, progress: Progress
) -> tuple[int, list[str]]:
    """Returns the number of tensors written, and the names of the leaves that are not tensors."""
    target = paths.resolve(out)
    if target.name in (paths.MANIFEST, paths.TORCH_METADATA) or paths.GENERATION.fullmatch(target.parent.name):
        raise CheckpointError(f"{target} is part of a checkpoint. Export to another path.")
    if target.exists() and not target.is_file():
        raise CheckpointError(f"the output must be a file, but {target} is not. Name one, such as model.safetensors.")
    with contextlib.closing(open_checkpoint(path)) as source:
        tensors, others = _tensors(source, key)
        fills = [source.locate(node, form, whole(form.shape)) for node, form in tensors.values()]
        members, sizes = writer.table(
            [(name, Element(f.element.size, _CODES[f.dtype]), f.shape) for name, (_, f) in tensors.items()]
        )
        draft, total = target.with_name(f".fmesh-{secrets.token_hex(8)}.tmp"), sum(sizes)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(draft, "xb") as file:
                output = writer.Output(file.fileno())
                # Hugging Face's loaders look for this entry.
                output.add(memoryview(writer.header({"format": "pt"}, members)))
                for (_, form), fill in zip(tensors.values(), fills, strict=True):
                    if form.nbytes:
                        tensor = torch.empty(form.shape, dtype=TORCH_DTYPES[form.dtype], device="cpu")
                        fill(tensor)
                        output.add(memory_of(tensor))
                        del tensor
                        progress(form.nbytes, total)
                output.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
            sync_directory(target.parent)
        except OSError as error:
            raise CheckpointError(f"cannot write {target}: {error.strerror}.") from error
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    return len(tensors), others


def export(path: PathLike, out: PathLike, *, key: str | Sequence[Any] | None = None) -> None:
    """Writes a checkpoint's tensors, whole and under dotted names, to the safetensors file `out`.

    Local. One tensor is in memory at a time, and `out` is replaced atomically. Leaves that are not tensors, and
    PerRank values, are left out. Tied tensors are written under each of their names.

    Args:
        key: export only this subtree, such as "model", and leave it out of the names.
    """
    write_export(path, out, key, lambda done, total: None)
