"""What a background save costs training, beside torch's `async_save`, on one rank with 400 MB.

The first argument is the device type, "cpu" by default. All figures are wall time.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import fmesh

from measure import best, duration, heading, row, speedup, timed


def synchronized(call):
    def run():
        result = call()
        if backend.device.type == "cuda":
            torch.cuda.synchronize()
        return result

    return run


def stall(start):
    """The time until the call returns. The save is then waited for."""

    def call():
        seconds, future = timed(synchronized(start))
        future and future.result()
        return seconds

    return call


def ours():
    return fmesh.save_async(folder / "fmesh", state, backend, overwrite=True)


def theirs():
    return dcp.async_save(state, checkpoint_id=folder / "dcp")


def stalls():
    is_cuda = backend.device.type == "cuda"
    buffers = [torch.zeros(tensor.shape, pin_memory=is_cuda) for tensor in state.values()]

    def plain_copy():
        for buffer, tensor in zip(buffers, state.values(), strict=True):
            buffer.copy_(tensor, non_blocking=True)

    first = stall(ours)()
    copy, *others = best([stall(plain_copy), stall(ours), stall(theirs)], 7)
    heading("Stall", "Time", "Against the copy")
    names = ["a plain copy into reused buffers", "`save_async`", "`dcp.async_save`", "`save_async`, the first call"]
    for name, seconds in zip(names, [copy, *others, first], strict=True):
        row(name, duration(seconds), f"{seconds / copy:.2f}")


def restores():
    like = {name: torch.zeros_like(tensor) for name, tensor in state.items()}

    def reading(read):
        def call():
            torch._foreach_zero_(list(like.values()))
            seconds = timed(synchronized(read))[0]
            assert all(like[name].equal(tensor) for name, tensor in state.items())
            return seconds

        return call

    reads = [
        lambda: fmesh.restore(folder / "fmesh", backend, like=like, donate=True),
        lambda: dcp.load(like, checkpoint_id=folder / "dcp"),
    ]
    heading("Work", "fmesh", "DCP", "Speed-up")
    speedup("restore in place", *best(list(map(reading, reads)), 5))


def interference():
    """A small model, whose steps are mostly Python and so compete with the writer for the interpreter."""
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
    model, batch = torch.nn.Sequential(*layers).to(backend.device), torch.ones(32, 64, device=backend.device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def mean_step(goes_on):
        start = time.perf_counter()
        for steps in itertools.count(1):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if not goes_on(steps):
                return (time.perf_counter() - start) / steps

    def one_round(start):
        alone = mean_step(lambda steps: steps < 200)
        future, began = start(), time.perf_counter()
        future.result()
        idle = time.perf_counter() - began
        future, began = start(), time.perf_counter()
        beside = mean_step(lambda steps: not future.done())
        return alone, beside, idle, time.perf_counter() - began

    heading("Median of 7", "A step alone", "Beside the save", "The save alone", "Beside the loop")
    for name, start in (("`save_async`", ours), ("`dcp.async_save`", theirs)):
        columns = zip(*[one_round(start) for _ in range(7)], strict=True)
        row(name, *(duration(sorted(column)[3]) for column in columns))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, fmesh.Backend(sys.argv[1] if sys.argv[1:] else "cpu") as backend:
        folder = Path(name)
        state = {f"w{n}": torch.full((1000, 1000), float(n), device=backend.device) for n in range(100)}
        stalls()
        restores()
        interference()
