"""How costs grow: each public call at its usual size and at ten times that, and a cluster's ranks by simulation.

The arguments choose cases, by name or by unit, as in `growth.py Series.save MB cluster`. By default all run.
"""

import ctypes
import logging
import re
import sys
import tempfile
import time
from pathlib import Path

import torch._dynamo  # noqa: F401  Optimizers import it, and here that happens once for all forks.

from measure import duration, heading, row, timed

# isort: split
from growth_cases import CASES

from simulation import simulate

MOST = 20
LEAST_MEMORY = 1e6
"""A peak below this is the allocator's noise, and counts as this much."""
WARM_UP = 2


def resident(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def cost(call):
    """CPU seconds, and the peak of bytes beyond what the process held before."""
    before = []

    def ready():
        ctypes.CDLL(None).malloc_trim(0)  # Memory that the case has freed would hide what the call takes.
        Path("/proc/self/clear_refs").write_text("5")
        before.append(resident("VmRSS"))

    seconds = timed(call, time.process_time, ready)[0]
    return seconds, max(resident("VmHWM") - before[0], LEAST_MEMORY)


def costs(case):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if case.unit != "MB" else None) as folder:
        return case.measure(cost, [WARM_UP, case.usual, 10 * case.usual], folder)[1:]


def factors(small, large):
    return [high / low for low, high in zip(small, large, strict=True)]


def tenfold(cases):
    """Returns the cases that grow too fast. Such a case is first measured twice more, and its best figures count."""
    heading("Call", "Usual size", "CPU time", "Factor", "Peak memory", "Factor")
    too_fast = []
    for case in cases:
        runs = [costs(case)]
        runs += [costs(case), costs(case)] if max(factors(*runs[0])) > MOST else []
        small, large = ([min(each) for each in zip(*size, strict=True)] for size in zip(*runs, strict=True))
        in_time, in_memory = factors(small, large)
        times, memory = f"{duration(small[0])} to {duration(large[0])}", f"{small[1] / 1e6:.0f} to {large[1] / 1e6:.0f}"
        row(case.name, f"{case.usual:,} {case.unit}", times, f"{in_time:.1f}", f"{memory} MB", f"{in_memory:.1f}")
        too_fast += [f"{case.name} ({case.unit})"] * (max(in_time, in_memory) > MOST)
    return too_fast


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
    logging.getLogger("fmesh").setLevel(logging.ERROR)
    known = {"cluster", *(case.name for case in CASES), *(case.unit for case in CASES)}
    if unknown := (chosen := set(sys.argv[1:]) or known) - known:
        sys.exit(f"there is no case {', '.join(sorted(unknown))}. The names are {', '.join(sorted(known))}.")
    over = tenfold([case for case in CASES if {case.name, case.unit} & chosen])
    print(f"\nMore than {MOST} times: {', '.join(over) or 'none'}")
    if "cluster" in chosen:
        cluster()
