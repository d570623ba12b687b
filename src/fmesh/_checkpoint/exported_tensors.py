"""Which tensors of a source are exported, under which names, and the safetensors file that they make."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.progress import Progress
from fmesh._core.text import brief, did_you_mean, dotted, some
from fmesh._formats.opening import unless_replaced
from fmesh._formats.safetensors import encode_header
from fmesh._formats.source import Part, Source, fill, opened_ends, whole_array
from fmesh._objects.members import OWN_MODULE, without_wrappers
from fmesh._outline.nodes import ATTRIBUTES, ArrayNode, ContainerNode, Node, Outline, PerRankNode, ends, leaf_nodes
from fmesh._plan.plan import Wanted, allocate
from fmesh._plan.scales import needs_its_scale, saved_scales
from fmesh._sharding.boxes import Shape
from fmesh._storage.interface import Output
from fmesh._tensors.dtypes import CASTABLE, DTYPE_NAMES, FILE_CODES
from fmesh._tensors.memory import memory_of
from fmesh._torch.modules import is_extra_state
from fmesh._tree.traversal import Path

Key: TypeAlias = str | Sequence[Any] | None
_MERGE = (
    "Merge the adapter first, with merge_and_unload or in a lazy tree, or publish it alone with PEFT's save_pretrained"
)
_FOREIGN_NAMES = [
    (r"(^|\.)(base_layer|modules_to_save|lora_A|lora_B)\.", "PEFT", _MERGE),
    (r"^prompt_encoder\.\w+\.embedding\.weight$", "PEFT", _MERGE),
    (r"\.(exp_avg|exp_avg_sq|momentum_buffer)$|(^|\.)state\.(\d+\.)?step$", "an optimizer", "Pass the model's key"),
    (r"(^|\.)n_averaged$", "an AveragedModel", "Pass the key of its child `module`"),
]
"""Patterns for names that are not a model's own, each with the origin of such names and the way out."""
HEAD = "lm_head.weight"
_PEFT_PREFIX = "base_model.model."


@attrs.frozen
class NamedLeaf:
    name: str
    """The exported name: dotted, without the key, and free of wrappers."""
    path: Path
    keys: Path
    """The end of the path, below the key."""
    node: Node
    versions: Node | None
    """The `_metadata` of the leaf's container, if that is a module's state dict."""

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.node, ArrayNode) and self.node.form.is_tensor


def leaves_under(source: Outline, key: Key) -> list[NamedLeaf]:
    """Returns the leaves under a key, in the tree's order. Raises unless at least one is a tensor."""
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
            versions = _node_at(source.root, (*path[:-1], ATTRIBUTES, "_metadata"))
            leaves.append(NamedLeaf(_name_below(text, path), path, path[len(prefix) :], node, versions))
    if not any(leaf.is_tensor for leaf in leaves):
        raise CheckpointError(f"there are no tensors to export in {source.location}{f' under {key!r}' if key else ''}.")
    return _without_ddp(leaves)


def _parts_under(node: Node, key: str, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yields the subtrees under a dotted key, which may cross keys that hold dots, and may end at a dot within one."""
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


def _node_at(node: Node | None, path: Path) -> Node | None:
    for key in path:
        node = node.children.get(key) if isinstance(node, ContainerNode) else None
    return node


def _name_below(key: str, path: Path) -> str:
    """Returns the exported name of a leaf. A tensor that is itself the whole export is called by its key."""
    if not path:
        return "tensor"
    return without_wrappers(dotted(path).removeprefix(f"{key}.") if key else dotted(path))


def _without_ddp(leaves: list[NamedLeaf]) -> list[NamedLeaf]:
    """Drops a `module.` before every name as DDP's, unless the module itself was saved and marked it as its own."""
    tensors = [leaf for leaf in leaves if leaf.is_tensor]
    if all(leaf.name.startswith("module.") and _node_at(leaf.versions, ("", OWN_MODULE)) is None for leaf in tensors):
        return [attrs.evolve(leaf, name=leaf.name.removeprefix("module.")) for leaf in leaves]
    return leaves


def check_one_model(source: Outline, leaves: Sequence[NamedLeaf], *, has_key: bool) -> None:
    """Raises unless these are one model's weights under their own names, without which a loader keeps random ones."""
    # What a module keeps as its extra state may have any structure, and is no weight.
    leaves = [leaf for leaf in leaves if not any(map(is_extra_state, leaf.path))]
    tensors = [leaf for leaf in leaves if leaf.is_tensor]
    nested = [leaf for leaf in tensors if len(leaf.keys) > 1 and (not has_key or _lies_in_state_dict(leaf))]
    if keys := list({dotted(leaf.path[: len(leaf.path) - len(leaf.keys) + 1]): None for leaf in nested}):
        raise CheckpointError(
            f"a model's folder takes one model's weights, but these lie under the keys {some(list(map(repr, keys)))} "
            f"of a larger tree, so a loader would not find them. To export a model, pass its key, such as "
            f"key={keys[0]!r}. If those keys are part of its names, pass fmesh.tree.to_flat of the lazy tree.",
            path=nested[0].path,
        )
    if tensors and _head_left_behind(source, tensors[0]):
        raise CheckpointError(
            f"the key picks a child of the model and leaves out {HEAD!r}, which a loader would keep random. Pass the "
            "key of the whole model, or none if it is the whole tree. To publish the child alone, pick its names from "
            "a lazy tree.",
            path=tensors[0].path,
        )
    if lost := [leaf for leaf in leaves if not leaf.is_tensor and _holds_arrays(source, leaf)]:
        raise CheckpointError(
            f"an export has only tensors that are the same on all ranks, so a loader would lack "
            f"{some([repr(leaf.name) for leaf in lost])}. Each is a PerRank or a numpy array. In a lazy tree, put "
            "a tensor in its place, or delete it.",
            path=lost[0].path,
        )
    _check_names(tensors)


def _head_left_behind(source: Outline, leaf: NamedLeaf) -> bool:
    """Returns whether a key that ends within a module's names, as "model" does in a Llama's, leaves its head out."""
    beside = _node_at(source.root, (*leaf.path[:-1], HEAD)) if leaf.path and not leaf.keys else None
    return beside is not None and leaf.path[-1] != HEAD


def _lies_in_state_dict(leaf: NamedLeaf) -> bool:
    return leaf.versions is not None or "." in str(leaf.keys[-1])


def _holds_arrays(source: Outline, leaf: NamedLeaf) -> bool:
    node = leaf.node
    inside = leaf_nodes(source.per_rank_values(node, [0], leaf.path)[0]) if isinstance(node, PerRankNode) else [node]
    return any(isinstance(each, ArrayNode) and (each.form.is_tensor or each.form.kind == "ndarray") for each in inside)


def _check_names(tensors: Sequence[NamedLeaf]) -> None:
    rules = list(_FOREIGN_NAMES)
    if all(leaf.name.startswith(_PEFT_PREFIX) for leaf in tensors):
        rules.append((re.escape(_PEFT_PREFIX), "PEFT", f"Add {_PEFT_PREFIX[:-1]!r} to the key"))
    if any(leaf.name.endswith("weight_orig") for leaf in tensors):  # A spectral norm has that too, but no mask.
        rules.append((r"weight_mask$", "torch's pruning", "Call torch.nn.utils.prune.remove first"))
    for pattern, origin, way_out in rules:
        if found := [leaf for leaf in tensors if re.search(pattern, leaf.name)]:
            raise CheckpointError(
                f"a model's folder takes the model's own names, but {some([repr(leaf.name) for leaf in found], 3)} "
                f"come from {origin}, so a loader would keep random weights. {way_out}. If the loader does have "
                "these names, write them with fmesh.export before you add the config.",
                path=found[0].path,
            )


def check_no_scaled_codes(source: Outline, leaves: Sequence[NamedLeaf]) -> None:
    """Raises if a leaf to be converted holds quantised codes. Their scale may lie anywhere, also outside the key."""
    scales = saved_scales(source.root)
    for leaf in leaves:
        if found := scales.get(leaf.node):
            cause = needs_its_scale(leaf.path, found[0][0])
            raise CheckpointError(f"dtype cannot convert quantised weights: {cause}", path=leaf.path)


class OutputTensor(NamedTuple):
    wanted: Wanted
    code: str
    """safetensors' name for the dtype."""
    width: int
    """The bytes in one element."""
    shape: Shape
    """The shape as safetensors counts it, with each of a pair of float4 as an element."""
    size: int


def tensors_among(leaves: Sequence[NamedLeaf], cast_to: torch.dtype | None = None) -> dict[str, OutputTensor]:
    """Returns the tensors among the leaves by their names. The floating ones are to be converted to `cast_to`."""
    tensors: dict[str, OutputTensor] = {}
    for leaf in leaves:
        name, node = leaf.name, leaf.node
        if not (isinstance(node, ArrayNode) and node.form.is_tensor):
            continue
        wanted = whole_array(node, leaf.path, cast_to if node.form.read_as in CASTABLE else None)
        dtype, shape = wanted.cast_to or node.form.read_as, wanted.shape
        code = FILE_CODES.get(DTYPE_NAMES[dtype])
        if name in tensors or name == "__metadata__":
            text = f"cannot export: the name {name!r} would occur twice. Pass a narrower key."
            raise CheckpointError(text, path=wanted.path)
        if code is None or (code == "F4" and not shape):
            text = f"cannot export {name!r}: safetensors has no dtype {DTYPE_NAMES[dtype]} of shape {shape}."
            raise CheckpointError(text, path=wanted.path)
        dims = (*shape[:-1], 2 * shape[-1]) if code == "F4" else shape
        tensors[name] = OutputTensor(wanted, code, dtype.itemsize, dims, math.prod(shape) * dtype.itemsize)
    return tensors


def size_of(tensors: Mapping[str, OutputTensor]) -> int:
    return sum(each.size for each in tensors.values())


ReadTensors: TypeAlias = Callable[[Sequence[Wanted]], Iterator[torch.Tensor]]
"""Yields a new tensor for each box, and keeps none of them."""


class SingleReader:
    """Reads the tensors of an export's files from a source, one at a time."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._expected: dict[int, Sequence[Part]] = {}
        """The parts of the tensors that are still to be read, by the id of their `Wanted`."""

    def expect(self, files: Sequence["OutputFile"]) -> None:
        """Announces files that are published only once all are written.

        They then share what a lazy tree computes, and one look at all the source's files, which follows the last read.
        """
        wanted = [each.wanted for file in files for each in file.tensors.values()]
        with unless_replaced(self._source, is_last=False):
            self._expected = dict(zip(map(id, wanted), self._source.locate(wanted), strict=True))

    def read(self, wanted: Sequence[Wanted]) -> Iterator[torch.Tensor]:
        def filled(each: Wanted, parts: Sequence[Part]) -> torch.Tensor:
            fill(self._source, [each], [parts], [tensor := allocate(each)])
            return tensor

        located = [self._expected.pop(id(each)) for each in wanted if id(each) in self._expected]
        with unless_replaced(self._source, is_last=not self._expected):
            yield from map(filled, wanted, located or self._source.locate(wanted))


@attrs.frozen
class OutputFile:
    """One safetensors file that an export is to write."""

    read: ReadTensors
    tensors: Mapping[str, OutputTensor]
    alignment: int
    progress: Progress
    total: int
    """The bytes of tensors in all the export's files."""

    @property
    def size(self) -> int:
        return size_of(self.tensors)

    def write(self, output: Output) -> None:
        """Frees each tensor before it takes the next. The widest elements come first, so that all are aligned."""
        ordered = sorted(self.tensors.items(), key=lambda item: -item[1].width)
        described = [(name, each.code, each.shape, each.size) for name, each in ordered]
        # Hugging Face's loaders look for this metadata.
        output.write(encode_header({"format": "pt"}, described, self.alignment))
        for tensor in self.read([each.wanted for _, each in ordered]):
            output.write(memory_of(tensor))
            size = tensor.nbytes
            del tensor
            self.progress(size, self.total)


@attrs.frozen
class Exported:
    names: Sequence[str]
    left_out: Sequence[str]
    """The names of the leaves that are not tensors."""
