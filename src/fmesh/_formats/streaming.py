"""Reads any amount from a source in little memory: large boxes are cut into *slabs*, and small ones read together."""

import collections
import math
from collections.abc import Iterator, Sequence

import torch

from fmesh._formats.source import Source, fill, whole_array
from fmesh._outline.nodes import ArrayNode
from fmesh._plan.plan import CPU, Wanted, allocate
from fmesh._sharding.boxes import Box, as_region, box_shape
from fmesh._tree.traversal import Path

SLAB = 16 << 20


def slab_size(source: Source, node: ArrayNode) -> int:
    """Returns how many bytes of an array to read at once."""
    return max(SLAB, source.smallest_read(node))


def slabs_of(node: ArrayNode, box: Box, path: Path, most: int) -> list[Wanted]:
    """Cuts a box into slabs of at most `most` bytes, in row-major order. An array that is no tensor stays whole."""
    if 0 in box_shape(box):
        return []
    if not node.form.is_tensor:
        return [whole_array(node, path)]
    slabs = cut_into_slabs(box, max(most // node.form.element.size, 1))
    return [Wanted(node, as_region(slab), box_shape(slab), CPU, path) for slab in slabs]


def cut_into_slabs(box: Box, most: int) -> list[Box]:
    """Cuts a box into consecutive ones of at most `most` elements."""
    if math.prod(box_shape(box)) <= most:
        return [box]
    (start, stop), rest = box[0], box[1:]
    rows, within_row = max(most // math.prod(box_shape(rest)), 1), cut_into_slabs(rest, most)
    return [((first, min(first + rows, stop)), *each) for first in range(start, stop, rows) for each in within_row]


def bytes_in(wanted: Wanted) -> int:
    return math.prod(wanted.shape) * wanted.array.form.element.size


def read_in_turn(source: Source, wanted: Sequence[Wanted]) -> Iterator[torch.Tensor]:
    """Yields a new tensor for each box, once its checksums have held. It keeps none that it has yielded."""
    located = collections.deque(source.locate(wanted))  # The parts of one call share what a lazy tree computes.
    for batch in in_batches(wanted, max(SLAB, source.limits.budget)):
        tensors = collections.deque(map(allocate, batch))
        fill(source, batch, [located.popleft() for _ in batch], tensors)
        while tensors:
            yield tensors.popleft()


def in_batches(wanted: Sequence[Wanted], most: int) -> Iterator[list[Wanted]]:
    batch: list[Wanted] = []
    used = 0
    for each in wanted:
        if batch and used + bytes_in(each) > most:
            yield batch
            batch, used = [], 0
        batch.append(each)
        used += bytes_in(each)
    if batch:
        yield batch
