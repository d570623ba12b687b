"""What the benchmarks share. Importing it also puts the tests' harness on the path."""

import gc
import os
import sys
import time
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
torch.set_num_threads(1)
warnings.simplefilter("ignore")


def timed(call, clock=time.perf_counter, ready=lambda: None):
    """The seconds that the call takes, and its result. The collector is on, and has no backlog before or after."""
    gc.collect()
    ready()
    start = clock()
    result = call()
    gc.collect(0)
    return clock() - start, result


def best(calls, rounds):
    """The least that each call returns, taking turns so that a slow spell of the machine hits all alike."""
    return [min(column) for column in zip(*[[call() for call in calls] for _ in range(rounds)], strict=True)]


def duration(seconds):
    unit, scale = next((pair for pair in [("s", 1), ("ms", 1e-3)] if seconds >= pair[1]), ("µs", 1e-6))
    return f"{seconds / scale:.3g} {unit}"


def heading(*columns):
    print(f"\ntorch {torch.__version__}, Python {sys.version.split()[0]}, {os.cpu_count()} cores\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def speedup(work, ours, theirs):
    ratio = theirs / ours
    row(work, duration(ours), duration(theirs), f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2f}x")
