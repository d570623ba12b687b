"""Finds what differs between two sources, whatever their formats and shardings."""

import collections
import json
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
import numpy as np
import torch

from fmesh._checkpoint.dcp_layout import with_torch_optimizers
from fmesh._checkpoint.stored_leaves import StoredLeaf, all_leaves, as_numbers
from fmesh._core.progress import Progress
from fmesh._core.text import dotted
from fmesh._formats.opening import unless_replaced
from fmesh._formats.source import Source
from fmesh._formats.streaming import bytes_in, read_in_turn, slab_size
from fmesh._outline.nodes import ArrayNode, ContainerNode, ValueNode
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import box_shape

_Numbers: TypeAlias = np.ndarray[Any, Any]
DiscrepancyKind: TypeAlias = Literal["only_in_a", "only_in_b", "type", "shape", "dtype", "elements", "value"]


@attrs.define
class ElementCounts:
    """How the elements of two arrays of one shape compare."""

    total: int = 0
    differing: int = 0
    nan_in_one: int = 0
    largest: float | None = None
    """The largest absolute difference between two numbers, or None if no two numbers differ."""

    def add(self, first: _Numbers, second: _Numbers, *, are_numbers: bool) -> None:
        self.total += len(first)
        if not (differs := first != second).any():
            return
        first, second = first[differs], second[differs]
        first_is_nan, second_is_nan = first != first, second != second
        self.differing += int((~(first_is_nan & second_is_nan)).sum())
        self.nan_in_one += int((first_is_nan ^ second_is_nan).sum())
        if are_numbers and (both := ~(first_is_nan | second_is_nan)).any():
            self.largest = max(self.largest or 0, _largest_difference(first[both], second[both]))


def _largest_difference(first: _Numbers, second: _Numbers) -> float:
    if first.dtype == second.dtype and first.dtype.kind in "iu":
        # A float cannot hold every int64, but the difference of two always fits in a uint64.
        return int((np.maximum(first, second).astype(np.uint64) - np.minimum(first, second).astype(np.uint64)).max())
    wide = np.result_type(first, second, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = np.abs(first.astype(wide) - second.astype(wide))
    return float(np.where(np.isnan(gaps), np.inf, gaps).max())  # Complex numbers may have equal infinite parts.


class Discrepancy(NamedTuple):
    kind: DiscrepancyKind
    a: StoredLeaf | None
    b: StoredLeaf | None
    elements: ElementCounts | None = None


def find_differences(a: Source, b: Source, progress: Progress) -> list[Discrepancy]:
    """Returns the findings in the order of `a`, and then what only `b` has."""
    a.watch()
    b.watch()
    with unless_replaced(a), unless_replaced(b):
        ours, theirs = _by_path(a, b), _by_path(b, a)
        pairs = {key: (leaf, theirs[key]) for key, leaf in ours.items() if key in theirs}
        comparable = {key: pair for key, pair in pairs.items() if _are_comparable(*pair)}
        counts = dict(zip(comparable, _compare(a, b, list(comparable.values()), progress), strict=True))
    found = []
    for key, leaf in ours.items():
        if key not in theirs:
            found.append(Discrepancy("only_in_a", leaf, None))
            continue
        found += [Discrepancy(kind, leaf, theirs[key]) for kind in _outline_differences(leaf, theirs[key])]
        if key in counts and counts[key].differing:
            found.append(Discrepancy("elements", leaf, theirs[key], counts[key]))
    return found + [Discrepancy("only_in_b", None, leaf) for key, leaf in theirs.items() if key not in ours]


def _by_path(source: Source, other: Source) -> dict[Hashable, StoredLeaf]:
    """Returns the leaves by keys that are equal in both sources. What either format cannot keep is left out of it."""
    both = source.keeps, other.keeps
    is_torchs = any(keeps.drops_empty_dicts for keeps in both)
    leaves = all_leaves(source, with_torch_optimizers(source.root) if is_torchs else source.root)
    if not all(keeps.empty_containers for keeps in both):
        leaves = [leaf for leaf in leaves if not isinstance(leaf.node, ContainerNode)]
    if is_torchs:  # An optimizer's "params" have the names already, and only some optimizers have them twice.
        leaves = [leaf for leaf in leaves if leaf.path[-3::2] != ("param_groups", "param_names")]
    spell = ascii if all(keeps.key_types for keeps in both) else dotted
    found: dict[Hashable, StoredLeaf] = {}
    seen: collections.Counter[Hashable] = collections.Counter()
    for leaf in leaves:
        key = spell(leaf.path), leaf.index
        seen[key] += 1  # Two paths may have one dotted name.
        found[key, seen[key]] = leaf
    return found


def _type_of(leaf: StoredLeaf) -> Hashable:
    if isinstance(node := leaf.node, ArrayNode):
        return "tensor" if node.form.is_tensor else node.form.kind
    return node.form.is_mapping if isinstance(node, ContainerNode) else "value"


def _outline_differences(a: StoredLeaf, b: StoredLeaf) -> Iterator[DiscrepancyKind]:
    if _type_of(a) != _type_of(b):
        yield "type"
    elif isinstance(a.node, ArrayNode) and isinstance(b.node, ArrayNode):
        if a.node.form.shape != b.node.form.shape:
            yield "shape"
        if a.node.form.dtype != b.node.form.dtype:
            yield "dtype"
        if a.node.form.position != b.node.form.position:
            yield "value"
    elif isinstance(a.node, ValueNode) and isinstance(b.node, ValueNode) and _as_text(a.node) != _as_text(b.node):
        yield "value"


def _as_text(node: ValueNode) -> str:
    """As text, NaN equals NaN, and True differs from 1."""
    return json.dumps(node.encoded)


def _holds_numbers(node: ArrayNode) -> bool:
    dtype = node.form.live_dtype
    if isinstance(dtype, np.dtype):
        return dtype.kind in "biufc"
    return node.form.is_tensor and dtype != torch.float4_e2m1fn_x2


def _are_comparable(a: StoredLeaf, b: StoredLeaf) -> bool:
    if not (isinstance(a.node, ArrayNode) and isinstance(b.node, ArrayNode)):
        return False
    is_alike = a.node.form.dtype == b.node.form.dtype or (_holds_numbers(a.node) and _holds_numbers(b.node))
    return is_alike and _type_of(a) == _type_of(b) and box_shape(a.box) == box_shape(b.box)


def _slab_pairs(a: Source, b: Source, first: StoredLeaf, second: StoredLeaf) -> list[tuple[Wanted, Wanted]]:
    """Cuts two arrays at the same elements, although those may have different sizes."""
    ours, theirs = first.node, second.node
    if not (isinstance(ours, ArrayNode) and isinstance(theirs, ArrayNode)):
        return []
    widths = ours.form.element.size, theirs.form.element.size
    count = max(slab_size(a, ours) // widths[0], slab_size(b, theirs) // widths[1])
    return list(zip(first.slabs(count * widths[0]), second.slabs(count * widths[1]), strict=True))


def _compare(
    a: Source, b: Source, pairs: Sequence[tuple[StoredLeaf, StoredLeaf]], progress: Progress
) -> Iterator[ElementCounts]:
    slabs = [_slab_pairs(a, b, *pair) for pair in pairs]
    ours, theirs = ([pair[side] for own in slabs for pair in own] for side in (0, 1))
    from_a, from_b, total = read_in_turn(a, ours), read_in_turn(b, theirs), sum(map(bytes_in, ours))
    for own in slabs:
        counts = ElementCounts()
        for first, second in own:
            runs = zip(as_numbers(first.array, next(from_a)), as_numbers(second.array, next(from_b)), strict=True)
            for pair in runs:
                counts.add(*pair, are_numbers=_holds_numbers(first.array))
            progress(bytes_in(first), total)
        yield counts
