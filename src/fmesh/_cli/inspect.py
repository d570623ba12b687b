"""`fmesh inspect`."""

import json
from typing import Any

from fmesh._core.text import brief, byte_size, counted, dotted, printable
from fmesh._display import table
from fmesh._display.describe import sharding_text
from fmesh._formats.opening import open_source
from fmesh._formats.source import opened_ends, savers_text
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._outline import values
from fmesh._outline.nodes import ArrayNode, ContainerNode, PerRankNode, ValueNode
from fmesh._sharding.spec import written
from fmesh._tree.traversal import Path

Record = dict[str, Any]


def _mesh_record(mesh: Mesh[Any]) -> Record:
    return {"axes": dict(mesh.shape), "copies": mesh.num_copies, "universe": mesh.universe.id}


def _array(node: ArrayNode, tied_to: str | None) -> tuple[Record, list[str]]:
    form, sharding = node.form, node.form.sharding
    record: Record = {"kind": form.kind, "shape": form.shape, "dtype": form.dtype, "bytes": form.nbytes}
    record["sharding"] = sharding and {"mesh": _mesh_record(sharding.mesh), "spec": written(sharding.spec)}
    split = sharding_text(sharding) if sharding else "in chunks" if form.chunked else "whole"
    if node.in_parts:
        record["in_parts"], split = True, f"{split}, a subclass in parts"
    detail = split if form.is_tensor else form.kind
    cells = [str(form.shape), form.dtype, byte_size(form.nbytes), f"tied to {tied_to}" if tied_to else detail]
    return record | {"tied_to": tied_to}, cells


def _other(node: PerRankNode | ContainerNode | ValueNode) -> tuple[Record, str]:
    if isinstance(node, PerRankNode):
        over, count = node.form.over, len(node.writers)
        along = f" along {mesh_text(over)}" if over else ""
        record = {"kind": "per_rank", "count": count, "over": over and _mesh_record(over)}
        return record, f"PerRank, {counted(count, 'value')}{along}"
    if isinstance(node, ContainerNode):
        return {"kind": "empty", "type": node.form.kind}, f"empty {node.form.kind}"
    value = values.decode(node.encoded)
    text = f"{value.mesh}, bound" if isinstance(value, values.ToBind) else brief(value)
    try:
        plain = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return {"kind": "value", "repr": text}, f"= {text}"
    return {"kind": "value", "value": plain}, f"= {text}"


def report(path: str, *, as_json: bool) -> str:
    source = open_source(path)
    records, rows = [], [["path", "shape", "dtype", "size", "sharding or value"]]
    firsts: dict[str, Path] = {}
    tensors = total = 0
    for keys, node in opened_ends(source, source.root):
        if isinstance(node, ArrayNode):
            first = firsts.setdefault(node.name, keys)
            record, cells = _array(node, None if first is keys else dotted(first))
            tensors += node.form.is_tensor
            total += node.form.nbytes if first is keys else 0
        elif isinstance(node, PerRankNode | ContainerNode | ValueNode):
            record, text = _other(node)
            cells = ["", "", "", text]
        else:
            record, cells = {"kind": "unreadable", "error": str(node)}, ["", "", "", str(node)]
        plain_keys = [key if type(key) in (str, int) else brief(key) for key in keys]
        records.append({"path": plain_keys, "name": dotted(keys)} | record)
        rows.append([dotted(keys) or "(root)", *cells])
    location, world_size = source.location, len(source.savers) if source.keeps.ranks else None
    if as_json:
        head = {"directory": location, "format": source.format.name, "world_size": world_size}
        return json.dumps(head | {"bytes": total, "leaves": records}, indent=2)
    origin = f"saved by {savers_text(source.savers)}" if source.keeps.ranks else source.format.title
    title = printable(f"{location}: {origin}, {counted(tensors, 'tensor')}, {byte_size(total)}")
    return f"{title}\n{table.as_text(rows)}"
