"""`fmesh inspect`."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from fmesh._checkpoint.formats.native.source import Source
from fmesh._checkpoint.formats.opening import open_checkpoint
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, byte_size, counted, dotted, printable
from fmesh._display import table
from fmesh._display.describe import sharding_text
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._state import values
from fmesh._state.outline import Array, Container, Marked, Node, Simple, ends
from fmesh._tree.traversal import Path

Record = dict[str, Any]


def _mesh_record(mesh: Mesh[Any]) -> Record:
    return {"axes": dict(mesh.shape), "copies": mesh.num_copies, "universe": mesh.universe.id}


def _array(form: Array, tied_to: str | None) -> tuple[Record, list[str]]:
    sharding = form.sharding
    record: Record = {"kind": form.kind, "shape": form.shape, "dtype": form.dtype, "bytes": form.nbytes}
    record["sharding"] = sharding and {"mesh": _mesh_record(sharding.mesh), "spec": sharding.spec.partitions}
    split = sharding_text(sharding) if sharding else "in chunks" if form.chunked else "whole"
    detail = split if form.is_tensor else form.kind
    cells = [str(form.shape), form.dtype, byte_size(form.nbytes), f"tied to {tied_to}" if tied_to else detail]
    return record | {"tied_to": tied_to}, cells


def _other(node: Node) -> tuple[Record, str]:
    form = node.form
    if isinstance(form, Marked):
        record = {"kind": "per_rank", "count": len(node.value), "over": form.over and _mesh_record(form.over)}
        along = f" along {mesh_text(form.over)}" if form.over else ""
        return record, f"PerRank, {counted(len(node.value), 'value')}{along}"
    if isinstance(form, Container):
        return {"kind": "empty", "type": form.kind}, f"empty {form.kind}"
    value = values.decode(node.value)
    text = f"= {value.mesh}, bound" if isinstance(value, values.ToBind) else f"= {brief(value)}"
    try:
        plain = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return {"kind": "value", "repr": text[2:]}, text
    return {"kind": "value", "value": plain}, text


def _leaves(source: Source, root: Node, prefix: Path = ()) -> Iterator[tuple[Path, Node | CheckpointError]]:
    """One pickled value that is refused must not hide the rest of the tree."""
    for path, node in ends(root):
        try:
            is_pickle = node.form is Simple.PICKLE
            yield from _leaves(source, source.inside(node), prefix + path) if is_pickle else [(prefix + path, node)]
        except CheckpointError as error:
            yield prefix + path, error


def report(path: str, *, as_json: bool) -> str:
    records, rows = [], [["path", "shape", "dtype", "size", "sharding or value"]]
    firsts: dict[str, Path] = {}
    tensors = total = 0
    with contextlib.closing(open_checkpoint(path)) as source:
        for keys, node in _leaves(source, source.root):
            if isinstance(node, CheckpointError):
                record: Record = {"kind": "unreadable", "error": str(node)}
                cells = ["", "", "", str(node)]
            elif isinstance(node.form, Array):
                first = firsts.setdefault(node.name, keys)
                record, cells = _array(node.form, None if first is keys else dotted(first))
                tensors += node.form.is_tensor
                total += node.form.nbytes if first is keys else 0
            else:
                record, text = _other(node)
                cells = ["", "", "", text]
            plain_keys = [key if type(key) in (str, int) else brief(key) for key in keys]
            records.append({"path": plain_keys, "name": dotted(keys)} | record)
            rows.append([dotted(keys) or "(root)", *cells])
    world_size = source.world_size
    if as_json:
        head = {"directory": str(source.directory), "format": "torch" if world_size is None else "fmesh"}
        return json.dumps(head | {"world_size": world_size, "bytes": total, "leaves": records}, indent=2)
    origin = "torch's distributed checkpoint" if world_size is None else f"saved by {counted(world_size, 'rank')}"
    title = printable(f"{source.directory}: {origin}, {counted(tensors, 'tensor')}, {byte_size(total)}")
    return f"{title}\n{table.as_text(rows)}"
