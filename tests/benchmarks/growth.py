"""How checkpoint costs grow: with leaves and bytes in one process, and with ranks by simulation."""

import cProfile
import functools
import os
import re
import tempfile
import time
from pathlib import Path

import torch

import fmesh

from measure import duration, heading, row, timed

# isort: split
from harness import alone
from simulation import simulate


def resident(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def raw_write(path, tree):
    with open(path, "wb") as file:
        file.writelines(tensor.numpy() for tensor in tree.values())
        file.flush()
        os.fsync(file.fileno())


def cost(verb, folder, leaves, length, count_calls=False):
    """CPU seconds and peak bytes beyond what the process held before, or function calls. It runs in a new process."""
    tree = {} if verb == "load" else {f"layers.{n}.weight": torch.full((length,), float(n)) for n in range(leaves)}
    call = {
        "save": lambda: fmesh.save(folder / "checkpoint", tree, overwrite=count_calls),
        "load": lambda: fmesh.load(folder / "checkpoint"),
        "raw write": lambda: raw_write(folder / "raw", tree),
    }[verb]
    if count_calls:
        with cProfile.Profile() as profile:
            call()
        return sum(entry.callcount for entry in profile.getstats())
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    seconds, found = timed(call, time.process_time)
    peak = resident("VmHWM") - before
    assert tree or [tensor[-1].item() for tensor in found.values()] == list(range(leaves))
    return seconds, peak


def costs(verbs, *size):
    runs = {verb: [] for verb in verbs}
    for _ in range(7):
        with tempfile.TemporaryDirectory() as folder:
            for verb, results in runs.items():
                results.append(alone(functools.partial(cost, verb, Path(folder), *size)))
    with tempfile.TemporaryDirectory() as folder:
        calls = {verb: alone(functools.partial(cost, verb, Path(folder), *size, True)) for verb in verbs}
    return {verb: [*map(min, zip(*results, strict=True)), calls[verb]] for verb, results in runs.items()}


def tenfold():
    heading("Ten times the", "Call", "CPU time", "Factor", "Function calls, factor", "Peak memory")
    for name, verbs, sizes in [
        ("leaves: 10,000 to 100,000", ["save", "load"], [(10_000, 16), (100_000, 16)]),
        ("bytes: 100 MB to 1 GB", ["save", "load", "raw write"], [(100, 250_000), (100, 2_500_000)]),
    ]:
        small, large = (costs(verbs, *size) for size in sizes)
        for verb in verbs:
            (a, low, few), (b, high, many) = small[verb], large[verb]
            memory = f"{low / 1e6:.0f} to {high / 1e6:.0f} MB"
            row(name, verb, f"{duration(a)} to {duration(b)}", f"{b / a:.1f}", f"{many / few:.1f}", memory)


def cluster():
    times, sizes = ["rank plans", "rank plans a restore", "rank 0 spends"], ["rank 0 receives", "manifest bytes"]
    heading("Tensors", "Ranks", "A rank plans a save", "A restore", "Rank 0 spends", "Rank 0 receives", "Manifest")
    sizes_of_jobs = [(100, 16_384, False), (1000, 1024, False), (1000, 16_384, False), (1000, 512, True)]
    for tensors, ranks, own_keys in sizes_of_jobs:
        runs = [simulate(tensors, ranks, own_keys=own_keys) for _ in range(3)]
        seconds = [duration(min(run[name] for run in runs)) for name in times]
        row(
            f"{tensors:,}",
            f"{ranks:,}" + ", with keys of their own" * own_keys,
            *seconds,
            *(f"{runs[0][name] / 1000:,.0f} kB" for name in sizes),
        )


if __name__ == "__main__":
    tenfold()
    cluster()
