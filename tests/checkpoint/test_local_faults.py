"""The local tier beside full, slow and failing folders, slow roots, training's collectives, and kills."""

import concurrent.futures
import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fmesh
from fmesh import CheckpointError, Series
from fmesh._job.channel import Channel, ChannelBroken
from fmesh._storage import locations
from fmesh._storage.local_folder import LocalFolder
from fmesh._storage.posix import Directory

from compare import assert_same
from harness import DIED, FILE_CALLS, message_of, run
from mock_store import MockStore
from tiers import Cluster, checked_resume, state

FULL = CheckpointError(f"cannot write: {os.strerror(errno.ENOSPC)}.")


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def held_up(owner, name, gate):
    call = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **options: gate.wait(60) and call(*args, **options))


@pytest.mark.parametrize("failing", ["make", "create", "move"])
def test_a_failing_folder_costs_no_durable_save_and_the_tier_recovers(cluster, failing):
    def job(series, backend):
        series.save(1, state(backend, 1), backend, durable=False)
        with mock.patch.object(LocalFolder, failing, side_effect=FULL) if backend.rank == 1 else mock.MagicMock():
            futures = [series.save_async(n, state(backend, n), backend, durable=n in (4, 6)) for n in range(2, 7)]
            assert checked_resume(series, backend) == 6
            assert ["No space" in str(each.exception()) for each in futures] == [True, True, False, True, False]
            assert "No space" in message_of(CheckpointError, series.save, 7, {}, backend, durable=False)
        series.save(8, state(backend, 8), backend, durable=False)

    cluster.run("abc", job)
    assert [each.step for each in Series(cluster.root).list()] == [4, 6] and cluster.resume("ac") == (8, "")


def test_a_last_save_that_failed_in_the_folder_is_raised_at_the_end(cluster):
    def job(rank):
        (cluster.folder / "file").touch()
        backend, series = fmesh.Backend("cpu"), cluster.series("file/below" if rank else "a")
        series.save_async(1, state(backend, 1), backend, durable=False)
        series.save_async(2, state(backend, 2), backend).result()
        series.save_async(3, state(backend, 3), backend, durable=False)
        with pytest.raises(CheckpointError, match="cannot make") as caught:
            backend.close()
        assert not hasattr(caught.value, "__notes__")

    run(2, job)


def test_a_slow_folder_holds_up_no_durable_save_and_keeps_few_snapshots(cluster):
    def job(series, backend):
        with held_up(LocalFolder, "create", gate := threading.Event()):
            series.save_async(1, state(backend, 1), backend, durable=False)
            for step in range(2, 6):
                series.save_async(step, state(backend, step), backend).result(30)
            gate.set()
            assert checked_resume(series, backend) == 5

    cluster.run("ab", job)
    assert cluster.steps_on("a") == [1, 2]


def test_a_folder_that_hangs_for_good_stops_neither_the_run_nor_its_end_nor_a_resume(cluster):
    def job(rank):
        backend, series = fmesh.Backend("cpu", timeout=timedelta(seconds=3)), cluster.series("ab"[rank])
        checked_resume(series, backend)
        for name in ("create", "check_is_private") if rank else ():
            held_up(LocalFolder, name, threading.Event()).start()
        if rank == 0:  # Its channel may time out first, and then only the other rank can tell it of the hang.
            mock.patch("fmesh._checkpoint.local.partners.swap_files", side_effect=ChannelBroken("timed out")).start()
        futures = [series.save_async(n, state(backend, n), backend, durable=False) for n in range(1, 30)]
        assert all("only durable saves" in str(each.exception(0)) for each in futures[1:])
        dist.barrier()
        series.save(30, state(backend, 30), backend)
        assert checked_resume(series, backend) == 30
        backend.close()

    run(2, job, limit=40)


def test_a_slow_root_holds_up_no_local_save_and_gets_the_values_of_its_step(cluster):
    def job(series, backend):
        tree = state(backend, 1)
        series.save(1, tree, backend, durable=False)
        with held_up(Directory, "create", gate := threading.Event()):
            durable = series.save_async(1, tree, backend)
            looking = mock.patch.object(locations, "storage_at", side_effect=AssertionError)
            looking.start()
            for step in range(2, 6):
                for key, value in state(backend, step).items():
                    tree[key] = value if key == "step" else tree[key].copy_(value)
                series.save(step, tree, backend, durable=False)
            assert not durable.done()
            looking.stop()
            gate.set()
        durable.result()
        assert_same(fmesh.restore(cluster.root / "step-1", backend), state(backend, 1))

    cluster.run("ab", job)
    assert cluster.resume("ab") == (5, "")


def test_a_bucket_as_the_root_gets_no_request_from_a_later_local_save(tmp_path):
    store, requests = MockStore(), multiprocessing.Value("l")

    def count():
        with requests.get_lock():
            requests.value += 1

    store.next_number = count
    with store.for_ranks():
        cluster, counts = Cluster(tmp_path, f"{store.url}/run"), []
        for steps in ([1], [2], range(3, 9)):
            requests.value = 0
            cluster.train("ab", steps)
            counts.append(requests.value)
        assert counts[1] == counts[2] > 0
        assert cluster.train("bx", [9, 10], durable=[9]) == (8, "")
        assert cluster.resume("xy") == (10, "") and cluster.resume("yz")[0] == 9


def test_copies_travel_while_training_makes_collectives_in_any_order(cluster):
    def job(series, backend):
        groups, sent, send = dist.get_pg_count(), threading.Event(), Channel.send
        tree = {"own": fmesh.PerRank(torch.full((3_000_000,), backend.rank))}
        with mock.patch.object(Channel, "send", lambda *args: sent.set() or send(*args)):
            for step in range(3):
                future = series.save_async(step, tree, backend, durable=False)
                if backend.rank == 0:  # The others are inside a collective for the whole of this rank's save.
                    concurrent.futures.wait([future], 30)
                dist.all_reduce(torch.ones(1000))
                future.result()
        assert sent.is_set() and dist.get_pg_count() == groups

    cluster.run("aab", job)


@pytest.mark.slow
@pytest.mark.parametrize("victim", range(2))
def test_a_kill_of_all_ranks_at_any_file_operation_or_send_loses_no_reported_step(cluster, victim):
    pids, reported = multiprocessing.Array("i", 2, lock=False), multiprocessing.Value("i", lock=False)

    def job(series, backend, fatal):
        def counted(call):
            def first_count(*args, **options):
                if next(counter) == fatal:
                    for pid in (pids[1 - victim], pids[victim]):
                        os.kill(pid, signal.SIGKILL)
                return call(*args, **options)

            return first_count

        pids[backend.rank], counter = os.getpid(), itertools.count()
        checked_resume(series, backend)
        if backend.rank == victim:
            for name in (*FILE_CALLS, "symlink", "ftruncate"):
                setattr(os, name, counted(getattr(os, name)))
            Channel.send = counted(Channel.send)
        for step in (4, 5):
            series.save(step, state(backend, step), backend, durable=False)
            reported.value = step

    cluster.train("ab", [1, 2, 3], durable=[1])
    shutil.copytree(cluster.folder, start := cluster.folder.with_name(f"{cluster.folder.name}-start"))
    found = []
    for fatal in itertools.count():
        reported.value = 3
        if DIED not in cluster.run("ab", lambda *args, n=fatal: job(*args, n), may_die=range(2)):
            break
        hosts = ["ab", "ax", "xb"][fatal % 3]
        found.append(cluster.train(hosts, [6])[0])
        assert reported.value <= found[-1] <= reported.value + 1
        for host in set(hosts) & set("ab"):
            (folder,) = (cluster.folder / host).iterdir()
            assert len(os.listdir(folder)) == 2 and cluster.steps_on(host) == [found[-1], 6]
        shutil.rmtree(cluster.folder)
        shutil.copytree(start, cluster.folder)
    assert fatal > 30 and {3, 4} <= set(found)
