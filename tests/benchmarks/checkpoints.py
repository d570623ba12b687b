"""Saves and restores beside the fastest peers and the bare work, in CPU time, summed over all ranks and threads.

In each round every library gets new processes. There it saves and restores one tiny tensor, which loads its code and
makes its connections. Then it saves the tree, saves it again with new values, and restores that from the page cache
into a target, which is checked. The figures are the best of the rounds. savers.py has each library's settings.
"""

import argparse
import gc
import os
import shutil
import tempfile
import time
from pathlib import Path

import attrs
import torch
import torch.distributed as dist

import fmesh

import savers
from measure import duration, heading, row, timed

# isort: split
from harness import alone, bound_run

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


@attrs.frozen
class Table:
    title: str
    shapes: list[tuple[int, ...]]
    ranks: int
    rounds: int
    peers: list[savers.Saver]


PLAIN_PEERS = [savers.SAFETENSORS, savers.ORBAX]
SHARDED_PEERS = [savers.TORCH_CHECKPOINTING, savers.WITHOUT_RESHARDER, savers.DCP]
SHARDS_ONLY = [attrs.evolve(peer, name=f"{peer.name}, bare shards") for peer in PLAIN_PEERS]
TABLES = {
    "large": Table("200 MB in 50 tensors, one process", LARGE[:50], 1, 5, [savers.BARE, *PLAIN_PEERS]),
    "small": Table("4,000 small tensors, one process", SMALL, 1, 3, PLAIN_PEERS),
    "small-dtensors": Table("4,000 small DTensors, 4 ranks", SMALL, 4, 2, SHARDED_PEERS),
    "large-dtensors": Table("400 MB in 100 DTensors, 4 ranks", LARGE, 4, 3, SHARDED_PEERS + SHARDS_ONLY),
}


def one_round(saver, shapes, folder, backend=None):
    """The seconds of a first save, a repeated save and a restore."""

    def make(shapes):
        if backend:
            return state(backend, shapes)
        return {f"layers.{n // 8}.weight{n % 8}": torch.rand(shape) for n, shape in enumerate(shapes)}

    def shards(tree):
        return [tensor.to_local() if backend else tensor for tensor in tree.values()]

    def seconds(call, name, tree):
        os.sync()
        if not backend:
            return timed(lambda: call(folder / name, tree), time.process_time)[0]
        return over_ranks(lambda: call(folder / name, tree))[0]

    save, restore = saver.set_up(backend)
    for call in (save, restore):
        seconds(call, "tiny", make([(4, 4)]))
    gc.freeze()  # A library's own modules would slow each of its collections.
    save, restore = saver.set_up(backend)  # A peer may keep the first tree's plan for good.
    tree, target = make(shapes), make(shapes)
    first = seconds(save, "first", tree)
    for shard in shards(tree):
        shard += 1
    times = first, seconds(save, "second", tree), seconds(restore, "second", target)
    assert all(map(torch.equal, shards(tree), shards(target))), f"{saver.name} restored other values"
    return times


def in_new_processes(saver, table, parent):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        arguments = saver, table.shapes, Path(name).resolve()
        if table.ranks == 1:
            return alone(lambda: one_round(*arguments), limit=900)
        return bound_run(table.ranks, lambda backend: one_round(*arguments, backend), limit=900)[0]


def show(table, options):
    chosen = [savers.FMESH, *(peer for peer in table.peers if not peer.name.startswith(tuple(options.without)))]
    rounds = [
        [in_new_processes(saver, table, options.folder) for saver in chosen]
        for _ in range(options.rounds or table.rounds)
    ]
    least = torch.tensor(rounds).amin(0).tolist()
    heading(table.title, "Checksums", "fsync", "First save", "Repeated save", "Restore", "fmesh's speed-ups")
    for saver, times in zip(chosen, least, strict=True):
        ratios = "; ".join(f"{theirs / ours:.2f}x" for theirs, ours in zip(times, least[0], strict=True))
        promises = ["yes" if promise else "no" for promise in (saver.checksums, saver.fsyncs)]
        row(saver.name, *promises, *map(duration, times), "" if saver is savers.FMESH else ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="leave out these, such as DCP")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--folder", help="where the files go; by default the temporary directory")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"the tables are {', '.join(TABLES)}; got {', '.join(unknown)}")
    for name in options.tables or TABLES:
        show(TABLES[name], options)


if __name__ == "__main__":
    main()
