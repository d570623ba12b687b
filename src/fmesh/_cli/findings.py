"""The commands that look for something: `fmesh verify` and `fmesh diff`. Each returns whether it found nothing."""

import json
import math
from typing import Any

from fmesh._checkpoint.diff import Discrepancy, ElementCounts, find_differences
from fmesh._checkpoint.finite import NotFinite, find_damage_and_not_finite
from fmesh._checkpoint.stored_leaves import StoredLeaf
from fmesh._checkpoint.verify import find_damage
from fmesh._cli.checkpoints import Record, plain_path, value_record
from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.progress import progress_bar
from fmesh._core.text import brief, counted, dotted, printable
from fmesh._formats.opening import open_source
from fmesh._outline import values
from fmesh._outline.nodes import ArrayNode, ContainerNode
from fmesh._storage import locations


def _place(leaf: StoredLeaf) -> Record:
    return {"path": plain_path(leaf.path), "name": dotted(leaf.path), "index": leaf.index}


def verify(path: str, *, finite: bool, as_json: bool) -> bool:
    damage: list[CheckpointError]
    not_finite: list[NotFinite] = []
    try:
        source = open_source(path)
    except CheckpointDamaged as error:
        if not (finite or as_json):
            raise
        location, caveat, damage = locations.storage_at(path).location, "", [error]
    else:
        location, caveat = source.location, source.format.caveat
        source.watch()
        with progress_bar("verifying") as progress:
            if finite:
                damage, not_finite = find_damage_and_not_finite(source, progress)
            else:
                damage = find_damage(source, progress)
        source.check_unchanged()  # Files that were pruned or replaced meanwhile are not damaged.
    problems = len(damage) + len(not_finite)
    if as_json:
        listed = [_place(leaf) | {"nan": nans, "infinite": infinities} for leaf, nans, infinities in not_finite]
        report = {"damage": list(map(str, damage)), "not_finite": listed if finite else None, "caveat": caveat or None}
        print(json.dumps({"directory": location} | report, indent=2))
    else:
        is_well = f"is intact{', and its tensors are finite' if finite else ''}. {caveat}".strip()
        verdict = f"has {counted(problems, 'problem')}." if problems else is_well
        lines = [f"{leaf.name}: {nans:,} NaN, {infinities:,} infinite" for leaf, nans, infinities in not_finite]
        for line in (*map(str, damage), *lines, f"{location} {verdict}"):
            print(printable(line))
    return not problems


def diff(first: str, second: str, *, as_json: bool) -> bool:
    a, b = open_source(first), open_source(second)
    with progress_bar("comparing") as progress:
        found = find_differences(a, b, progress)
    if as_json:
        print(json.dumps({"a": a.location, "b": b.location, "differences": list(map(_record, found))}, indent=2))
    else:
        verdict = f"have {counted(len(found), 'difference')}" if found else "are equal"
        for line in (*map(_line, found), f"{a.location} and {b.location} {verdict}."):
            print(printable(line))
    return not found


def _leaf_of(finding: Discrepancy) -> StoredLeaf:
    return next(leaf for leaf in (finding.a, finding.b) if leaf is not None)


def _side_record(leaf: StoredLeaf | None) -> Record | None:
    if leaf is None:
        return None
    if isinstance(node := leaf.node, ArrayNode):
        return {"kind": node.form.kind, "shape": node.form.shape, "dtype": node.form.dtype}
    return {"kind": "empty", "type": node.form.kind} if isinstance(node, ContainerNode) else value_record(node)[0]


def _record(finding: Discrepancy) -> Record:
    record: dict[str, Any] = {"kind": finding.kind, "a": _side_record(finding.a), "b": _side_record(finding.b)}
    if (counts := finding.elements) is not None:
        largest = "inf" if counts.largest == math.inf else counts.largest  # JSON has no infinity.
        record |= {"elements": counts.total, "differing": counts.differing}
        record |= {"nan_in_one": counts.nan_in_one, "largest": largest}
    return _place(_leaf_of(finding)) | record


def _side_text(leaf: StoredLeaf) -> str:
    if isinstance(node := leaf.node, ArrayNode):
        form = node.form
        cursor = f" at position {form.position}" if form.kind == "BytesIO" else ""
        return f"{form.dtype} {'tensor' if form.is_tensor else form.kind} {form.shape}{cursor}"
    return f"empty {node.form.kind}" if isinstance(node, ContainerNode) else brief(values.decode(node.encoded))


def _elements_text(counts: ElementCounts) -> str:
    largest = "" if counts.largest is None else f", by up to {counts.largest:.6g}"
    nans = f"; {counts.nan_in_one:,} NaN on one side only" if counts.nan_in_one else ""
    return f"differs in {counts.differing:,} of {counted(counts.total, 'element')}{largest}{nans}"


def _line(finding: Discrepancy) -> str:
    leaf = _leaf_of(finding)
    if finding.a is None or finding.b is None:
        return f"{leaf.name}: only in {'B' if finding.a is None else 'A'}, {_side_text(leaf)}"
    if finding.elements is not None:
        return f"{leaf.name}: {_elements_text(finding.elements)}"
    return f"{leaf.name}: another {finding.kind}, {_side_text(finding.a)} in A and {_side_text(finding.b)} in B"
