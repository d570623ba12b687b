"""Which tensors of a source are exported, and how they are written."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, did_you_mean, dotted, some
from fmesh._formats.filling import fill, whole_array
from fmesh._formats.safetensors_header import encode_header
from fmesh._formats.source import Progress, Source, opened_ends
from fmesh._objects.members import OWN_MODULE, without_wrappers
from fmesh._outline.nodes import ATTRIBUTES, ArrayNode, ContainerNode, Node, ends
from fmesh._plan.plan import Wanted, allocate
from fmesh._sharding.boxes import Shape
from fmesh._storage.interface import Output
from fmesh._tensors.dtypes import CASTABLE, DTYPE_NAMES, FILE_CODES, Element
from fmesh._tensors.memory import memory_of
from fmesh._tree.traversal import Path

Key: TypeAlias = str | Sequence[Any] | None


@attrs.frozen
class Exported:
    names: Sequence[str]
    left_out: Sequence[str]
    """The leaves that are not tensors."""


@attrs.frozen
class Leaf:
    name: str
    """As it is exported: dotted, without the key, and free of wrappers."""
    path: Path
    keys: Path
    """The end of the path, below the key."""
    node: Node
    versions: Node | None
    """The `_metadata` of the container that it lies in, if that is a module's state dict."""

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.node, ArrayNode) and self.node.form.is_tensor


def _parts_under(node: Node, key: str, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """A dotted key may cross levels whose own keys hold dots, and may end at a dot within one."""
    text = dotted(path)
    if path and f"{text}.".startswith(f"{key}."):
        yield path, node
    elif isinstance(node, ContainerNode) and (not path or key.startswith(f"{text}.")):
        for each, child in node.without_attributes().items():
            yield from _parts_under(child, key, (*path, each))


def _no_such_key(root: Node, key: str) -> CheckpointError:
    paths = [dotted(path).split(".") for path, _ in ends(root)]
    wanted = key.split(".")
    depth = max(n for n in range(len(wanted)) if not n or any(path[:n] == wanted[:n] for path in paths))
    choices = list(
        {dotted(path[: depth + 1]): None for path in paths if path[:depth] == wanted[:depth] and path[depth:]}
    )
    return CheckpointError(
        f"the checkpoint has no {key!r}, only {some(choices) or 'leaves'}.{did_you_mean(key, choices)}"
    )


def node_at(node: Node | None, path: Path) -> Node | None:
    for key in path:
        node = node.children.get(key) if isinstance(node, ContainerNode) else None
    return node


def _name_below(key: str, path: Path) -> str:
    """A tensor that is itself the whole export is called by its key."""
    if not path:
        return "tensor"
    return without_wrappers(dotted(path).removeprefix(f"{key}.") if key else dotted(path))


def _without_ddp(leaves: list[Leaf]) -> list[Leaf]:
    """A `module.` before every name is taken for DDP's, unless the module itself was saved and marked it as its own."""
    tensors = [leaf for leaf in leaves if leaf.is_tensor]
    if all(leaf.name.startswith("module.") and node_at(leaf.versions, ("", OWN_MODULE)) is None for leaf in tensors):
        return [attrs.evolve(leaf, name=leaf.name.removeprefix("module.")) for leaf in leaves]
    return leaves


def leaves_under(source: Source, key: Key) -> list[Leaf]:
    """In the tree's order. At least one is a tensor."""
    if not isinstance(key, str | tuple | list | None):
        raise TypeError(f"key must be a dotted string or a tuple of keys, but got {brief(key)}.")
    text = key if isinstance(key, str) else dotted(key or ())
    parts = list(_parts_under(source.root, text)) if text else [((), source.root)]
    if not parts:
        raise _no_such_key(source.root, text)
    leaves = []
    # Where there are both "model" and "model.ema", the key "model" means only the first.
    for prefix, root in [part for part in parts if dotted(part[0]) == text][:1] or parts:
        for path, node in opened_ends(source, root, prefix):
            if isinstance(node, CheckpointError):
                raise node
            versions = node_at(source.root, (*path[:-1], ATTRIBUTES, "_metadata"))
            leaves.append(Leaf(_name_below(text, path), path, path[len(prefix) :], node, versions))
    if not any(leaf.is_tensor for leaf in leaves):
        raise CheckpointError(f"there are no tensors to export in {source.location}{f' under {key!r}' if key else ''}.")
    return _without_ddp(leaves)


class Entry(NamedTuple):
    wanted: Wanted
    element: Element
    shape: Shape
    """As safetensors counts it."""
    size: int


def as_entries(leaves: Sequence[Leaf], cast_to: torch.dtype | None = None) -> dict[str, Entry]:
    """For the tensors among the leaves. The floating ones are converted to `cast_to`."""
    entries: dict[str, Entry] = {}
    for leaf in leaves:
        name, node = leaf.name, leaf.node
        if not (isinstance(node, ArrayNode) and node.form.is_tensor):
            continue
        wanted = whole_array(node, leaf.path, cast_to if node.form.read_as in CASTABLE else None)
        dtype, shape = wanted.cast_to or node.form.read_as, wanted.shape
        code = FILE_CODES.get(DTYPE_NAMES[dtype])
        if name in entries or name == "__metadata__":
            text = f"cannot export: the name {name!r} would occur twice. Pass a narrower key."
            raise CheckpointError(text, path=wanted.path)
        if code is None or (code == "F4" and not shape):
            text = f"cannot export {name!r}: safetensors has no dtype {DTYPE_NAMES[dtype]} of shape {shape}."
            raise CheckpointError(text, path=wanted.path)
        size = math.prod(shape) * dtype.itemsize
        entries[name] = Entry(
            wanted, Element(dtype.itemsize, code), (*shape[:-1], 2 * shape[-1]) if code == "F4" else shape, size
        )
    return entries


def write_file(
    output: Output, source: Source, entries: Mapping[str, Entry], progress: Progress, total: int, alignment: int
) -> None:
    """One tensor is in memory at a time. The widest elements come first, so that all are aligned."""
    ordered = sorted(entries.items(), key=lambda item: -item[1].element.size)
    located = source.locate([entry.wanted for _, entry in ordered])
    described = [(name, entry.element, entry.shape) for name, entry in ordered]
    output.write(encode_header({"format": "pt"}, described, alignment))  # Hugging Face's loaders look for this entry.
    for (_, entry), parts in zip(ordered, located, strict=True):
        tensor = allocate(entry.wanted)
        fill(source, [entry.wanted], [parts], [tensor])
        output.write(memory_of(tensor))
        del tensor
        progress(entry.size, total)
