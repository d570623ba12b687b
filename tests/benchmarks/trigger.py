"""What `Trigger.is_due` adds to a step of 30 ms on 4 gloo ranks, beside a blocking all-reduce of a flag."""

import signal
import statistics
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import fmesh

from measure import duration, heading, row

# isort: split
from harness import bound_run

STEP, STEPS = 0.03, 300


def job(backend):
    def cost_of(call):
        """The mean wall time in the call, and the CPU time of all threads in a step. A sleep stands in for a GPU."""
        dist.barrier()
        walls, cpu = [], time.process_time()
        for step in range(STEPS):
            time.sleep(STEP)
            start = time.perf_counter()
            call(step)
            walls.append(time.perf_counter() - start)
        return statistics.mean(walls), (time.process_time() - cpu) / STEPS

    idle = cost_of(lambda step: None)
    with fmesh.Trigger(backend, time=timedelta(minutes=30), signals=[signal.SIGTERM]) as trigger:
        ours = cost_of(trigger.is_due)
    by_hand = cost_of(lambda step: dist.all_reduce(torch.zeros(1)))
    return [[cost - base for cost, base in zip(each, idle, strict=True)] for each in (ours, by_hand)]


if __name__ == "__main__":
    found = torch.tensor(bound_run(4, job)).amax(0).tolist()
    heading("On the slowest rank", "Time in the call", "Share of the step", "CPU time of all threads")
    for name, (wall, cpu) in zip(["`is_due`", "an all-reduce by hand"], found, strict=True):
        row(name, duration(wall), f"{wall / STEP:.2%}", duration(cpu))
