"""The planning of a save on a large cluster, in one process and without files.

The first rank of each pipeline stage runs the real code. The others are given that rank's messages, which
differ from their own only in a few digits.
"""

import json
import time

import torch

import fmesh
from fmesh._checkpoint.formats import json_text
from fmesh._checkpoint.formats.native import document
from fmesh._checkpoint.formats.native.manifest import FileRecord
from fmesh._checkpoint.saving.duties import Share
from fmesh._checkpoint.saving.save import Coordinator, proposal, report
from fmesh._core.collector import collector_paused
from fmesh._sharding.pieces import pieces_of
from fmesh._state.scan import Scanner

STAGES, TP, ROWS = 4, 8, 8192


def stage_tree(mesh, rank, tensors):
    """Weights under FSDP2 over TP, norms under FSDP2 alone, and per-rank data state."""
    weight = fmesh.NamedSharding(mesh["dp", "tp"], fmesh.P(("tp", "dp"))), (ROWS, 64)
    norm = fmesh.NamedSharding(mesh["dp"], fmesh.P("dp")), (ROWS,)
    model, per_stage = {}, tensors // STAGES
    for number in range(mesh.coordinate(rank)["pp"] * per_stage, (mesh.coordinate(rank)["pp"] + 1) * per_stage):
        sharding, shape = weight if number % 5 else norm
        data = torch.zeros([part.stop - part.start for part in sharding.indices(shape, rank)])
        model[f"layers.{number // 5}.weight{number % 5}"] = fmesh.LocalShard(data, sharding, shape, rank)
    return {"model": model, "step": 1000, "data": fmesh.PerRank({"cursor": 5}, over=mesh["dp"])}


@collector_paused()
def simulate(tensors, world_size):
    mesh = fmesh.make_mesh((STAGES, -1, TP), ("pp", "dp", "tp"), ranks=range(world_size))
    stages = [range(first, first + world_size // STAGES) for first in range(0, world_size, world_size // STAGES)]
    trees = [stage_tree(mesh, ranks[0], tensors) for ranks in stages]
    figures = dict.fromkeys(["rank plans", "rank 0 spends"], 0.0)

    def clocked(name, call, share=1):
        start = time.perf_counter()
        result = call()
        figures[name] += (time.perf_counter() - start) / share
        return result

    def on_stages(call, *columns):
        return clocked("rank plans", lambda: list(map(call, *columns)), STAGES)

    def received(ballots):
        return [(ranks, json.loads(text)) for ranks, text in ballots]

    scans = on_stages(lambda tree, ranks: Scanner(tree, ranks[0], world_size), trees, stages)
    proposals = on_stages(lambda scan: json_text.dumps(proposal(scan, overwrite=False, on_mismatch="error")), scans)
    coordinator = clocked(
        "rank 0 spends", lambda: Coordinator(received(zip(stages, proposals, strict=True)), world_size)
    )
    plan = clocked("rank 0 spends", lambda: json_text.dumps(coordinator.union.instructions()))
    shares = on_stages(lambda scan, ranks: Share(scan, json.loads(plan), ranks[0], verified=True), scans, stages)
    ballots = []
    for share, ranks in zip(shares, stages, strict=True):
        message = report(share, FileRecord(10**9, "0" * 32), share.fingerprints())
        ballots += [([rank], json_text.dumps(message | ({} if rank == ranks[0] else {"values": []}))) for rank in ranks]
    reports = clocked("rank 0 spends", lambda: received(ballots))
    assert clocked("rank 0 spends", lambda: coordinator.find_mismatch(reports)) is None
    manifest = clocked("rank 0 spends", lambda: coordinator.manifest(reports, "fmesh-data-" + "0" * 16))

    start = time.perf_counter()
    saved = document.decode(json_text.loads(manifest)["tree"], world_size).children["model"].children
    for name, shard in trees[0]["model"].items():
        node, box = saved[name], shard.sharding._box(shard.shape, 0)
        assert len(list(pieces_of(node.form.shape, node.form.sharding, node.anchor, box))) == 1
    assert len(saved) == tensors
    return figures | {
        "rank plans a restore": time.perf_counter() - start,
        "manifest bytes": len(manifest),
        "rank 0 receives": sum(map(len, proposals)) + sum(len(text) for _, text in ballots),
        "rank receives": len(plan),
    }
