"""A repeated `send` from a job of 2 FSDP ranks to one of 2 TP ranks, beside what people write today.

CPU time is summed over the ranks of both jobs. The peers use a gloo group of all four ranks.
"""

import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from reshard import SIZES, spread

import fmesh

from measure import duration, heading, row, timed

# isort: split
from jobs import run_jobs


def job(backend, store, is_learner, shapes, folder):
    index, mesh = backend.rank + (0 if is_learner else 2), fmesh.make_mesh((2,), ("x",))
    timeout = timedelta(seconds=60)
    everyone = dist.ProcessGroupGloo(dist.PrefixStore("all", store), index, 4, timeout)
    if index != 1:
        readers = dist.ProcessGroupGloo(dist.PrefixStore("readers", store), max(index - 1, 0), 3, timeout)

    def laid_out(scale):
        """The engine wants every other tensor by rows, and the rest by columns."""
        both = [spread(shapes, mesh, spec, backend, scale) for spec in (fmesh.P("x"), fmesh.P(None, "x"))]
        return fmesh.bind({name: both[0 if is_learner else n % 2][name] for n, name in enumerate(both[0])}, backend)

    expected, tree, link = laid_out(1), laid_out(is_learner), fmesh.Link(store, "engine", backend)
    raw = torch.zeros(sum(rows * columns * 2 for rows, columns in shapes), dtype=torch.uint8)

    def by_broadcast():
        for number, tensor in enumerate(tree.values()):
            whole = tensor.full_tensor() if is_learner else torch.empty(tensor.shape)
            if index != 1:
                readers.broadcast(whole, 0).wait()
            if not is_learner:
                tensor.to_local().copy_(whole.chunk(2, number % 2)[backend.rank])

    def by_files():
        if is_learner:
            fmesh.save(folder / "weights", tree, backend, overwrite=True)
        everyone.barrier().wait()
        if not is_learner:
            fmesh.restore_into(folder / "weights", tree, backend)

    def by_raw_send():
        (everyone.send if is_learner else everyone.recv)([raw], index ^ 2, 0).wait()

    def timing(call):
        for tensor in () if is_learner else tree.values():
            tensor.to_local().zero_()
        seconds = timed(call, time.process_time, ready=lambda: everyone.barrier().wait())[0]
        assert call is by_raw_send or all(tree[name].to_local().equal(x.to_local()) for name, x in expected.items())
        return seconds

    def ours():
        (link.send if is_learner else link.receive_into)(tree)

    found = [[timing(call) for call in (ours, by_broadcast, by_files, by_raw_send)] for _ in range(7)]
    everyone.barrier().wait()
    return found


if __name__ == "__main__":
    heading("CPU time", "The first call", "A repeated call", "Gather and broadcast", "Files on tmpfs", "A raw send")
    for title, shapes in SIZES.items():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
            sides = [(2, lambda *args, side=side, s=shapes: job(*args, side, s, Path(name))) for side in (True, False)]
            seconds = torch.tensor(run_jobs(*sides, limit=600)).sum((0, 1))
        ours, *peers = seconds[1:].amin(0).tolist()
        row(title, duration(seconds[0, 0].item()), duration(ours), *(f"{duration(x)}, {x / ours:.2f}x" for x in peers))
