"""The commands that read checkpoints: `fmesh inspect`, `list` and `export`."""

import json
import math
from collections.abc import Callable
from typing import Any

from fmesh._checkpoint import series_root
from fmesh._checkpoint.exported_tensors import Exported
from fmesh._checkpoint.series_root import Step
from fmesh._core.errors import CheckpointNotFound
from fmesh._core.progress import Progress, progress_bar
from fmesh._core.text import brief, byte_size, counted, dotted, printable, some
from fmesh._display import table
from fmesh._display.describe import sharding_text
from fmesh._formats.opening import open_source
from fmesh._formats.source import opened_ends
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._outline import values
from fmesh._outline.nodes import ArrayNode, ContainerNode, PerRankNode, ValueNode, savers_text
from fmesh._sharding.spec import written
from fmesh._storage import locations
from fmesh._storage.interface import Storage, names_in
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
    return value_record(node)


def plain_path(keys: Path) -> list[object]:
    return [key if type(key) in (str, int) else brief(key) for key in keys]


def value_record(node: ValueNode) -> tuple[Record, str]:
    value = values.decode(node.encoded)
    text = f"{value.mesh}, bound" if isinstance(value, values.ToBind) else brief(value)
    try:
        plain = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return {"kind": "value", "repr": text}, f"= {text}"
    return {"kind": "value", "value": plain}, f"= {text}"


def inspect(path: str, *, as_json: bool) -> str:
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
        records.append({"path": plain_path(keys), "name": dotted(keys)} | record)
        rows.append([dotted(keys) or "(root)", *cells])
    location, world_size = source.location, len(source.savers) if source.keeps.ranks else None
    if as_json:
        head = {"directory": location, "format": source.format.name, "world_size": world_size}
        return json.dumps(head | {"bytes": total, "leaves": records}, indent=2)
    origin = f"saved by {savers_text(source.savers)}" if source.keeps.ranks else source.format.title
    title = printable(f"{location}: {origin}, {counted(tensors, 'tensor')}, {byte_size(total)}")
    return f"{title}\n{table.as_text(rows)}"


def _size(root: Storage, step: Step) -> int | None:
    if not step.is_torchs:
        return step.size
    storage = root.below(step.folder)
    return sum(storage.size(name) for name in storage.list() if name.endswith(".distcp"))


def _record(root: Storage, step: Step) -> dict[str, Any]:
    saved = step.as_saved(root)
    return {
        "step": saved.step,
        "path": saved.path,
        "time": saved.time and saved.time.isoformat(timespec="seconds"),
        "bytes": _size(root, step),
        # JSON has no NaN and no infinity.
        "metrics": {
            name: value if isinstance(value, int) or math.isfinite(value) else str(value)
            for name, value in saved.metrics.items()
        },
        "format": "torch" if step.is_torchs else "fmesh",
        "damaged": saved.damaged,
        "incomplete": series_root.lack_in(root, step) is not None,
    }


def _cells(record: dict[str, Any]) -> list[str]:
    metrics = [f"{name}={v:.6g}" if type(v) is float else f"{name}={v}" for name, v in record["metrics"].items()]
    note = "DAMAGED" if record["damaged"] else "(torch's format)" if record["format"] == "torch" else ""
    note = "INCOMPLETE" if record["incomplete"] else note
    size = "-" if record["bytes"] is None else byte_size(record["bytes"])
    return [str(record["step"]), record["time"] or "-", size, note or " ".join(metrics)]


def list_steps(path: str, *, as_json: bool) -> str:
    root = locations.storage_at(path)
    steps = series_root.newest_steps(root, only_latest=False)[::-1]
    records = series_root.side_by_side(root, lambda step: _record(root, step), steps)
    parent, name = root.split()
    if not (records or parent.exists(name) or (root.is_object_store and (not name or names_in(root)))):
        raise CheckpointNotFound(f"{root.location} is not a series: it does not exist.")
    if as_json:
        return json.dumps({"root": root.location, "steps": records}, indent=2)
    title = printable(f"{root.location}: {counted(len(records), 'step')}")
    rows = [["step", "time", "size", "metrics"], *map(_cells, records)]
    return f"{title}\n{table.as_text(rows)}" if records else title


def export(write: Callable[[Progress], Exported], out: str) -> None:
    with progress_bar("exporting") as progress:
        done = write(progress)
    left = f" Left out, since they are not tensors: {some(done.left_out)}." if done.left_out else ""
    print(printable(f"Wrote {counted(len(done.names), 'tensor')} to {out}.{left}"))
