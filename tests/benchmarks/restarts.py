"""Reading once and the local tier, on real gloo ranks. The bucket is a mock whose total rate is limited."""

import itertools
import statistics
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import fmesh
from fmesh._formats.once import plan

from checkpoints import LARGE, over_ranks, state
from measure import best, duration, heading, row, speedup

# isort: split
from harness import bound_run
from mock_store import MockStore

WALL = time.perf_counter


class ThrottledStore(MockStore):
    """All its replies together leave at `rate` bytes a second."""

    def __init__(self, rate):
        super().__init__()
        self.rate, self._free_at, self._pacing = rate, 0.0, threading.Lock()

    def answer(self, request, is_unconditional):
        status, headers, data = super().answer(request, is_unconditional)
        with self._pacing:
            done = self._free_at = (
                max(self._free_at, time.monotonic()) + len(data) * (request.command == "GET") / self.rate
            )
        time.sleep(max(0, done - time.monotonic()))
        return status, headers, data


def checked(read, target, tree, clock):
    def call():
        torch._foreach_zero_([each.to_local() for each in target.values()])
        seconds = over_ranks(read, clock)[0]
        assert all(target[name].to_local().equal(each.to_local()) for name, each in tree.items())
        return seconds

    return call


def replicas(backend, url):
    tree, target = (state(backend, LARGE[:25], fmesh.P(), scale) for scale in (1, 0))
    fmesh.save(url, tree, backend)

    def each_for_itself():
        with mock.patch.object(plan, "plan_sharing", return_value=None):
            fmesh.restore_into(url, target, backend)

    reads = [lambda: fmesh.restore_into(url, target, backend), each_for_itself]
    return best([checked(read, target, tree, WALL) for read in reads], 2)


def local_tier(backend, url, folder):
    tree, target, steps = state(backend, LARGE), state(backend, LARGE, scale=0), itertools.count(1)
    series = fmesh.Series(url, local=folder / f"host-{backend.rank // 2}")
    moved = fmesh.Series(url, local=folder / ("new" if backend.rank < 2 else "host-1"))
    pairs = [(target[name].to_local(), each.to_local()) for name, each in tree.items()]

    def plain_copy():
        for copy, original in pairs:
            copy.copy_(original)

    def stall():
        seconds, future = over_ranks(lambda: series.save_async(next(steps), tree, backend, durable=False), WALL)
        future.result()
        return seconds

    def whole_save(clock):
        return over_ranks(lambda: series.save(next(steps), tree, backend, durable=False), clock)[0]

    def mean_step(seconds, saves):
        """A sleep stands in for the GPU."""
        times = []
        for _ in range(8):
            dist.barrier()
            start = WALL()
            time.sleep(seconds)
            future = saves and series.save_async(next(steps), tree, backend, durable=False)
            times.append(WALL() - start)
        future and future.result()
        return statistics.mean(times[1:])

    series.save(0, tree, backend)
    found = {"stall": best([stall, lambda: over_ranks(plain_copy, WALL)[0]], 7)}
    found["save"] = best([lambda: whole_save(WALL), lambda: whole_save(time.process_time)], 3)
    found["loop"] = [(mean_step(seconds, False), mean_step(seconds, True)) for seconds in (1.0, 0.2)]
    resumes = [lambda each=each: each.resume(target, backend) for each in (series, moved)]
    cpu = [checked(read, target, tree, time.process_time) for read in resumes]
    found["cpu"] = best([*cpu, lambda: over_ranks(plain_copy)[0]], 5)
    reads = [*resumes, lambda: fmesh.restore_into(f"{url}/step-0", target, backend)]
    found["wall"] = best([checked(read, target, tree, WALL) for read in reads], 2)
    return found


if __name__ == "__main__":
    with ThrottledStore(100e6).for_ranks() as store, tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        heading("Restoring 100 MB at 100 MB/s, wall time", "Read once", "Read by each", "Speed-up")
        for count in (2, 4, 8):
            times = bound_run(count, lambda backend, n=count: replicas(backend, f"{store.url}/{n}"), limit=300)[0]
            speedup(f"{count} replicas", *times)
        found = bound_run(4, lambda backend: local_tier(backend, f"{store.url}/run", Path(name)), limit=600)[0]
    heading("400 MB on tmpfs, 4 ranks on 2 hosts", "Time", "Beside", "Ratio")
    (stall, copy), (*cpu, copy_cpu), (*wall, bucket) = found["stall"], found["cpu"], found["wall"]
    row("stall of a local save, wall time", duration(stall), f"a plain copy, {duration(copy)}", f"{stall / copy:.2f}")
    beside = f"a plain copy, {duration(copy_cpu)}"
    row("all of a local save, CPU time", duration(found["save"][1]), beside, f"{found['save'][1] / copy_cpu:.1f}")
    for name, used, waited in zip(["resume", "resume after losing a host"], cpu, wall, strict=True):
        row(f"{name}, CPU time", duration(used), beside, f"{used / copy_cpu:.2f}")
        row(f"{name}, wall time", duration(waited), f"the bucket, {duration(bucket)}", f"1/{bucket / waited:.0f}")
    for alone, saving in found["loop"]:
        row(
            "a step that saves, wall time",
            duration(saving),
            f"the step alone, {duration(alone)}",
            f"{saving / alone:.2f}",
        )
    print(f"\nAll of a local save takes {duration(found['save'][0])} of wall time.")
