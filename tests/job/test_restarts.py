"""torchrun's store outlives a restart, with whatever keys the killed attempt left in it."""

import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import random
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import fmesh
from fmesh._job.attempt import agree_on_attempt

from harness import alone, grid, put, run, same_on_all


def test_ranks_agree_on_a_new_attempt_whoever_was_missing_from_the_last():
    def job():
        store, rng, used = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False), random.Random(0), []

        def attempt(ranks, world_size, seconds):
            def join(rank, place):
                client = dist.TCPStore("127.0.0.1", store.port)
                time.sleep(place * 0.01)
                return agree_on_attempt(client, rank, world_size, timedelta(seconds=seconds))

            with concurrent.futures.ThreadPoolExecutor(len(ranks)) as pool:
                futures = [pool.submit(join, rank, place) for place, rank in enumerate(ranks)]
            return [None if future.exception() else future.result() for future in futures]

        for present in [*itertools.permutations(range(3), 2), (0,), (2,)]:
            assert attempt(present, 3, 0.05) == [None] * len(present)
            size = rng.choice([2, 3, 4])
            used.append(same_on_all(attempt(rng.sample(range(size), size), size, 20)))
        return used

    used = alone(job)
    assert used == sorted(set(used))


@pytest.fixture
def agents_store(monkeypatch):
    def serve():
        store = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
        sender.send(store.port)
        time.sleep(300)

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    assert receiver.poll(60)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(receiver.recv()))
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    yield
    process.kill()
    process.join()


@pytest.mark.parametrize("started_by", ["the Backend", "the user"])
def test_a_restarted_job_binds_again(started_by, agents_store):
    def worker(size, attempt, rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), TORCHELASTIC_RESTART_COUNT=str(attempt * rank))
        if started_by == "the user":
            client = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
            dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), client), rank=rank, world_size=size)
            dist.distributed_c10d._get_default_store = lambda: client
        backend = fmesh.Backend("cpu", timeout=timedelta(seconds=20))
        tensor = put(grid(3), fmesh.make_mesh((size,), ("x",), ranks=range(size)[::-1]), backend, "x")
        found = tensor.full_tensor().tolist()
        if rank == 1:
            fmesh.Backend("cpu")  # This rank gets further than the others before all are killed.
        return found

    for attempt, size in enumerate([2, 3, 2]):
        assert run(size, functools.partial(worker, size, attempt), backend=None) == [[0, 1, 2]] * size
