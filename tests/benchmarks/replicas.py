"""What comparing replicas costs under 2 x 2 HSDP, on real gloo ranks.

The model has 400 MB, so each rank holds 200 MB and writes half of that. CPU time is the sum over all ranks.
"""

import functools
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import fmesh
from fmesh._save import duties

from checkpoints import LARGE, over_ranks, saving
from measure import best, duration, heading, row

# isort: split
from harness import bound_run

MESH = fmesh.make_mesh((2, 2), ("replicate", "shard"))


def model(backend):
    wholes = {f"w{n}": torch.full(shape, float(n)) for n, shape in enumerate(LARGE)}
    return fmesh.device_put(wholes, fmesh.NamedSharding(MESH, fmesh.P("shard")), backend)


def saves(backend, folder):
    save = functools.partial(fmesh.save, tree=model(backend), backend=backend)

    def without_comparing(path):
        with mock.patch.object(duties, "has_copies", return_value=False):
            save(path)

    return best([saving(each, folder / "saved") for each in (save, without_comparing)], 15)


def stalls(backend, folder):
    """On the calling thread's clock, since four ranks share the cores with each other's writers."""
    tree = model(backend)
    shards = [tensor.to_local() for tensor in tree.values()]
    buffers = [torch.zeros_like(shard) for shard in shards]

    def stall():
        seconds, future = over_ranks(
            lambda: fmesh.save_async(folder / "later", tree, backend, overwrite=True), time.thread_time
        )
        future.result()
        return seconds

    def plain_copy():
        return over_ranks(lambda: torch._foreach_copy_(buffers, shards), time.thread_time)[0]

    return best([stall, plain_copy], 15)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        heading("Work", "fmesh", "Beside", "Ratio")
        for work, job, peer in [
            ("a save, CPU time", saves, "without comparing"),
            ("the stall of `save_async`, on the slowest rank", stalls, "for a plain copy of the rank's shards"),
        ]:
            ours, theirs = bound_run(4, functools.partial(job, folder=Path(name)), limit=900)[0]
            row(work, duration(ours), f"{duration(theirs)} {peer}", f"{ours / theirs:.2f}")
