"""The tally by which large teams count their ranks. Here small teams are made to use it."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

import fmesh
from fmesh import Backend, BindError, bind, make_mesh
from fmesh._binding.calls import team_of
from fmesh._job import headcount
from fmesh._job.connections import connect

from harness import alone, bound_run, grid, message_of, put, run, run_python, same_on_all

SQUARE = make_mesh((2, 2), ("dp", "tp"))
STORES = {
    "tcp": lambda folder: dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False),
    "file": lambda folder: dist.FileStore(str(folder / "store")),
    "hash": lambda folder: dist.HashStore(),
}


@pytest.fixture
def tallied(monkeypatch):
    monkeypatch.setattr(headcount, "LARGE_TEAM", 2)


@pytest.mark.parametrize("kind", STORES)
def test_a_wait_ends_with_the_last_rank_or_when_cut_short_and_not_before(kind, tmp_path):
    def job():
        store = dist.PrefixStore("job", STORES[kind](tmp_path))
        leader, other = connect(store), connect(store)
        for ending in ("count_in", "cut_short"):
            count = headcount.headcount(ending, headcount.LARGE_TEAM)
            count.count_in(leader, 0)
            for rank in range(2, headcount.LARGE_TEAM) if ending == "count_in" else ():
                count.count_in(other, rank)
            assert not count.wait(leader, 0.05)
            with ThreadPoolExecutor(1) as thread:
                waiting = thread.submit(count.wait, leader, 30)
                count.count_in(other, 1) if ending == "count_in" else count.cut_short(other)
                assert waiting.result()

    alone(job)


def test_a_file_store_still_takes_two_equal_appends_for_one(tmp_path):
    store = STORES["file"](tmp_path)
    store.append("key", "x")
    store.append("key", "x")
    assert store.get("key") == b"x"


def test_a_rank_of_a_large_team_is_counted_without_an_answer():
    client = mock.Mock()
    headcount.headcount("key", headcount.LARGE_TEAM).count_in(client, 0)
    assert [call[0] for call in client.store.method_calls] == ["append"]


def test_calls_work_and_leave_no_keys(tallied, tmp_path):
    def job(backend):
        tree, store = {"w": put(grid(4, 2), SQUARE, backend, "dp", "tp")}, dist.distributed_c10d._get_default_store()
        keys = store.num_keys()
        dist.barrier()
        fmesh.save(tmp_path, tree, backend)
        assert backend.rank or store.num_keys() == keys

    bound_run(4, job)
    assert fmesh.load(tmp_path)["w"].equal(grid(4, 2))


@pytest.mark.parametrize("slow", [0, 2])
def test_an_absent_rank_is_named_and_the_next_call_works(tallied, slow):
    def job(rank):
        dist.barrier()
        with Backend("cpu", timeout=timedelta(seconds=2)) as backend:
            if rank == slow:
                dist.barrier()  # The others enter this only once they have given up.
            message = message_of(BindError, bind, SQUARE, backend)
            if rank != slow:
                dist.barrier()
            dist.barrier()
            bind(SQUARE, backend)
            return message

    assert f"rank {slow} did not arrive within 2 s" in same_on_all(run(4, job))


def test_a_rank_that_withdraws_ends_the_leaders_wait(tallied):
    def job(backend):
        if backend.rank == 0:
            return message_of(BindError, bind, make_mesh((2,), ("x",)), backend)
        time.sleep(0.2)
        return message_of(fmesh.FmeshError, team_of(backend).begin("bind").refuse, "it has other plans.")

    assert "it has other plans" in bound_run(2, job, limit=30)[0]  # The timeout is longer than this limit.


@pytest.mark.slow
def test_a_process_that_exits_during_a_wait_ends_the_wait_first():
    script = """
import atexit, time
atexit.register(lambda: print("ended with", task.result(0)))  # This runs after fmesh's own hook.
import torch.distributed as dist
from fmesh._core.threads import Helper
from fmesh._job import connections, headcount
client, count = connections.connect(dist.HashStore()), headcount.headcount("key", headcount.LARGE_TEAM)
count.count_in(client, 0)
task = Helper("waits").start(lambda: count.wait(client, 600))
while not headcount._watched:
    time.sleep(0.01)
"""
    assert "ended with False" in run_python("-c", script)
