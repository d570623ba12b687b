"""All that a source holds as a flat list, for the calls that look at every value."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted
from fmesh._formats.source import Source, about
from fmesh._formats.streaming import slabs_of
from fmesh._outline.nodes import ATTRIBUTES, ArrayNode, ContainerNode, Node, PerRankNode, PickleNode, ValueNode
from fmesh._outline.parts import saved_shards
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import Box, as_region, boxes_in, whole
from fmesh._tensors.dtypes import numpy_dtype
from fmesh._tree.traversal import Path

_AT_ONCE = 1 << 18
"""The number of elements that are widened at a time."""


@attrs.frozen
class StoredLeaf:
    """An array, a plain value or an empty container."""

    path: Path
    node: ArrayNode | ValueNode | ContainerNode
    index: int | None = None
    """Which value of a PerRank it lies in, if it does."""
    box: Box = ()
    """The part of an array that it stands for. That is all of it, unless other shards are stored in parts."""

    @property
    def name(self) -> str:
        return (dotted(self.path) or "(root)") + ("" if self.index is None else f" [{self.index}]")

    def slabs(self, most: int) -> Sequence[Wanted]:
        return slabs_of(self.node, self.box, self.path, most) if isinstance(self.node, ArrayNode) else ()


def stored_leaves(
    source: Source, node: Node, path: Path = (), index: int | None = None
) -> Iterator[StoredLeaf | CheckpointError]:
    """Yields the leaves, also from within pickles, PerRank values and parts, or the error of what does not open."""
    try:
        if isinstance(node, PickleNode):
            yield from stored_leaves(source, source.unpickled(node), path, index)
        elif isinstance(node, PerRankNode):
            for number, value in enumerate(source.per_rank_values(node, range(len(node.writers)), path)):
                yield from stored_leaves(source, value, path, number)
        elif isinstance(node, ArrayNode):
            yield from _array_leaves(source, node, path, index)
        elif isinstance(node, ContainerNode) and (children := _contents(node)):
            for key, child in children.items():
                yield from stored_leaves(source, child, (*path, key), index)
        else:
            yield StoredLeaf(path, node, index)
    except CheckpointError as error:
        yield error if error.path else about(path, error)


def _contents(node: ContainerNode) -> dict[Any, Node]:
    """Returns the children and the attributes. A state dict's `_metadata` only has the versions of its modules."""
    attributes = node.children.get(ATTRIBUTES)
    own = attributes.children if isinstance(attributes, ContainerNode) else {}
    return node.without_attributes() | {name: child for name, child in own.items() if name != "_metadata"}


def _array_leaves(
    source: Source, node: ArrayNode, path: Path, index: int | None
) -> Iterator[StoredLeaf | CheckpointError]:
    if not node.in_parts:
        yield StoredLeaf(path, node, index, whole(node.form.shape))
        return
    for rank, region in saved_shards(node, as_region(whole(node.form.shape))).items():
        boxes = [box for box, _ in boxes_in(region)]
        if (parts := source.saved_parts(node, rank, path)) is not None:
            yield from stored_leaves(source, parts.as_node(), (*path, _box_text(boxes[0])), index)
        else:
            yield from (StoredLeaf((*path, _box_text(box)), node, index, box) for box in boxes)


def _box_text(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def all_leaves(source: Source, root: Node) -> list[StoredLeaf]:
    leaves = []
    for leaf in stored_leaves(source, root):
        if isinstance(leaf, CheckpointError):
            raise leaf
        leaves.append(leaf)
    return leaves


def as_numbers(node: ArrayNode, data: torch.Tensor) -> Iterator[np.ndarray[Any, Any]]:
    """Yields the elements of a slab in short runs, exactly, as a dtype that numpy can compute with.

    torch has no conversion for pairs of float4, so those stay bytes. They can be neither NaN nor infinite.
    """
    flat = data.reshape(-1)
    if node.form.kind == "ndarray":
        elements = flat.numpy().view(numpy_dtype(node.form.dtype))
        yield from (elements[start : start + _AT_ONCE] for start in range(0, len(elements), _AT_ONCE))
        return
    for run in flat.split(_AT_ONCE):
        if run.dtype == torch.float4_e2m1fn_x2:
            yield run.view(torch.uint8).numpy()
        elif run.dtype == torch.complex32:
            yield run.to(torch.complex64).numpy()
        else:
            yield (run.float() if run.is_floating_point() and run.element_size() < 4 else run).numpy()
