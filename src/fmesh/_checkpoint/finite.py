"""Finds the arrays of a source that hold a NaN or an infinity."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fmesh._checkpoint.stored_leaves import StoredLeaf, all_leaves, as_numbers, stored_leaves
from fmesh._checkpoint.verify import find_damage
from fmesh._core.errors import CheckpointError
from fmesh._core.progress import Progress
from fmesh._formats.source import Source
from fmesh._formats.streaming import bytes_in, read_in_turn, slab_size, slabs_of
from fmesh._outline.nodes import ArrayNode
from fmesh._plan.plan import Wanted


class NotFinite(NamedTuple):
    leaf: StoredLeaf
    nans: int
    infinities: int


def find_damage_and_not_finite(source: Source, progress: Progress) -> tuple[list[CheckpointError], list[NotFinite]]:
    """Reads an intact source only once, since reading an array checks it. A damaged one is read again."""
    try:
        return [], _count(source, all_leaves(source, source.root), progress)
    except CheckpointError as error:
        damage, found = find_damage(source, progress) or [error], []
    for leaf in stored_leaves(source, source.root):
        with contextlib.suppress(CheckpointError):  # What cannot be read is among the damage.
            found += _count(source, [leaf], lambda done, total: None) if isinstance(leaf, StoredLeaf) else []
    return damage, found


def _slabs(source: Source, leaf: StoredLeaf) -> list[Wanted]:
    if not isinstance(node := leaf.node, ArrayNode):
        return []
    boxes = [leaf.box] if node.in_parts else source.stored_boxes(node)
    most = slab_size(source, node)
    return [slab for box in boxes for slab in slabs_of(node, box, leaf.path, most)]


def _count(source: Source, leaves: Sequence[StoredLeaf], progress: Progress) -> list[NotFinite]:
    slabs = [_slabs(source, leaf) for leaf in leaves]
    wanted = [slab for own in slabs for slab in own]
    tensors, total, found = read_in_turn(source, wanted), sum(map(bytes_in, wanted)), []
    for leaf, own in zip(leaves, slabs, strict=True):
        nans = infinities = 0
        for slab in own:
            for run in as_numbers(slab.array, next(tensors)):
                if run.dtype.kind in "fc" and len(odd := run[~np.isfinite(run)]):
                    count = int(np.isnan(odd).sum())
                    nans, infinities = nans + count, infinities + len(odd) - count
            progress(bytes_in(slab), total)
        if nans or infinities:
            found.append(NotFinite(leaf, nans, infinities))
    return found
