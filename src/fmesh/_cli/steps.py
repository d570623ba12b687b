"""`fmesh list`."""

import json
import math
from typing import Any

from fmesh._checkpoint.series import listing, resuming
from fmesh._checkpoint.series.listing import Step
from fmesh._core.errors import CheckpointNotFound
from fmesh._core.text import byte_size, counted, printable
from fmesh._display import table
from fmesh._formats.native.generations import names_in
from fmesh._storage import locations
from fmesh._storage.interface import Storage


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
        "incomplete": listing.lack_in(root, step) is not None,
    }


def _cells(record: dict[str, Any]) -> list[str]:
    metrics = [f"{name}={v:.6g}" if type(v) is float else f"{name}={v}" for name, v in record["metrics"].items()]
    note = "DAMAGED" if record["damaged"] else "(torch's format)" if record["format"] == "torch" else ""
    note = "INCOMPLETE" if record["incomplete"] else note
    size = "-" if record["bytes"] is None else byte_size(record["bytes"])
    return [str(record["step"]), record["time"] or "-", size, note or " ".join(metrics)]


def report(path: str, *, as_json: bool) -> str:
    root = locations.storage_at(path)
    steps = resuming.newest_steps(root, only_latest=False)[::-1]
    records = listing.side_by_side(root, lambda step: _record(root, step), steps)
    parent, name = root.split()
    if not (records or parent.exists(name) or (root.is_object_store and (not name or names_in(root)))):
        raise CheckpointNotFound(f"{root.location} is not a series: it does not exist.")
    if as_json:
        return json.dumps({"root": root.location, "steps": records}, indent=2)
    title = printable(f"{root.location}: {counted(len(records), 'step')}")
    rows = [["step", "time", "size", "metrics"], *map(_cells, records)]
    return f"{title}\n{table.as_text(rows)}" if records else title
