"""Checkpoints beside torch.distributed.checkpoint (DCP), on real gloo ranks.

CPU time is the sum over all ranks and their threads. Files go to the directory given as the first argument, by
default the temporary one, and are read back from the page cache on both sides.
"""

import functools
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import fmesh

from measure import best, duration, heading, row, speedup, timed

# isort: split
from harness import bound_run

SMALL = [(64, 16), (16, 64), (32,), (8, 8)] * 1000
LARGE = [(1000, 1000)] * 100
ROWS, COLUMNS = fmesh.P("x"), fmesh.P(None, "x")


def state(backend, shapes, spec=ROWS, scale=1):
    sharding = fmesh.NamedSharding(fmesh.make_mesh((backend.world_size,), ("x",)), spec)
    blocks = {
        shape: torch.arange(torch.Size(shape).numel()).view(shape)[sharding.indices(shape, backend.rank)].float()
        for shape in set(shapes)
    }
    shards = {
        f"layers.{n // 8}.weight{n % 8}": fmesh.LocalShard((blocks[shape] + n) * scale, sharding, shape, backend.rank)
        for n, shape in enumerate(shapes)
    }
    return fmesh.bind(shards, backend)


def over_ranks(call, clock=time.process_time):
    seconds, result = timed(call, clock, ready=dist.barrier)
    total = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(total, dist.ReduceOp.SUM if clock is time.process_time else dist.ReduceOp.MAX)
    return total.item(), result


def saving(save, path, clock=time.process_time):
    def call():
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(path, ignore_errors=True)
            os.sync()
        return over_ranks(lambda: save(path), clock)[0]

    return call


def reading(read, like, expected, clock=time.process_time):
    def call():
        for tensor in like.values():
            tensor.to_local().zero_()
        seconds, found = over_ranks(read, clock)
        assert all((found or like)[name].to_local().equal(tensor.to_local()) for name, tensor in expected.items())
        return seconds

    return call


def compare_saves(backend, folder, shapes, rounds):
    tree = state(backend, shapes)
    ours = saving(lambda path: fmesh.save(path, tree, backend), folder / "fmesh")
    return best([ours, saving(lambda path: dcp.save(tree, checkpoint_id=path), folder / "dcp")], rounds)


def compare_reads(backend, folder, shapes, rounds, spec=ROWS, donate=True):
    expected, like = state(backend, shapes, spec), state(backend, shapes, spec, 0)
    options = {"like": like, "donate": True} if donate else {}
    reads = [
        lambda: fmesh.restore(folder / "fmesh", backend, **options),
        lambda: dcp.load(like, checkpoint_id=folder / "dcp"),
    ]
    return best([reading(read, like, expected) for read in reads], rounds)


def compare_with_raw_writes(backend, folder):
    tree = state(backend, LARGE)
    buffers = [tensor.to_local().numpy() for tensor in tree.values()]

    def raw(path):
        path.mkdir(exist_ok=True)
        with open(path / str(backend.rank), "wb") as file:
            file.writelines(buffers)
            file.flush()
            os.fsync(file.fileno())

    ours = saving(lambda path: fmesh.save(path, tree, backend), folder / "fmesh", time.perf_counter)
    return best([ours, saving(raw, folder / "raw", time.perf_counter)], 20)


def compare_with_slow_reads(backend, folder):
    """Wall time of a restore as it is, and with 10 ms added to each read as on a network file system."""
    expected, like, preadv = state(backend, LARGE), state(backend, LARGE, scale=0), os.preadv

    def restore(delay):
        def slow(*args):
            time.sleep(delay)
            return preadv(*args)

        with mock.patch.object(os, "preadv", slow if delay else preadv):
            return fmesh.restore(folder / "slow", backend, like=like, donate=True)

    fmesh.save(folder / "slow", expected, backend, overwrite=True)
    reads = [functools.partial(restore, delay) for delay in (0, 0.01)]
    return best([reading(read, like, expected, time.perf_counter) for read in reads], 9)


def main(folder):
    def on(ranks, job, *args, **options):
        return bound_run(ranks, lambda backend: job(backend, folder, *args, **options), limit=900)[0]

    heading("Work, CPU time", "fmesh", "DCP", "Speed-up")
    speedup("4,000 small DTensors: save", *on(4, compare_saves, SMALL, 4))
    speedup("4,000 small DTensors: restore with `donate`", *on(4, compare_reads, SMALL, 4))
    speedup("4,000 small DTensors: restore without `like`", *on(4, compare_reads, SMALL, 4, donate=False))
    speedup("400 MB: save", *on(4, compare_saves, LARGE, 7))
    speedup("400 MB: restore with `donate`", *on(4, compare_reads, LARGE, 7))
    speedup("400 MB: the same, 4 ranks to 2", *on(2, compare_reads, LARGE, 7))
    speedup("400 MB: the same, rows to columns", *on(4, compare_reads, LARGE, 7, COLUMNS))
    heading("Work, wall time", "fmesh", "Raw write and fsync", "Ratio")
    ours, raw = on(4, compare_with_raw_writes)
    row("400 MB: save", duration(ours), duration(raw), f"{ours / raw:.2f}")
    heading("Work, wall time", "As it is", "With 10 ms for each read", "Ratio")
    for ranks in (4, 1):
        fast, slow = on(ranks, compare_with_slow_reads)
        row(f"400 MB: restore with `donate`, world of {ranks}", duration(fast), duration(slow), f"{slow / fast:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as name:
        main(Path(name))
