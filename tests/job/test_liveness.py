"""No call hangs: not on a frozen host, not through Ctrl-C, and not behind other calls.

Limits on time are generous. They tell "about one timeout" from "several" or "never".
"""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import fmesh
from fmesh import Backend, BindError, CheckpointError, Series, bind, load, make_mesh, save, save_async
from fmesh._tensors import staging

from harness import DIED, bound_run, free_port, grid, message_of, run, same_on_all

PAIR = make_mesh((2,), ("x",), ranks=[1, 0])


def seconds_and_message(error, call, *args, **options):
    start = time.monotonic()
    text = message_of(error, call, *args, **options)
    return time.monotonic() - start, text


CALLS = {
    "save": lambda backend, path: save(path, grid(2), backend),
    "save_async": lambda backend, path: save_async(path, grid(2), backend).result(),
    "restore": lambda backend, path: fmesh.restore(path, backend),
    "bind": lambda backend, path: bind(PAIR, backend),
    "Backend": lambda backend, path: Backend("cpu", timeout=timedelta(seconds=1)),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_frozen_store_host_gives_an_error_in_about_the_timeout(tmp_path):
    """Each of the other ranks tries another call. Some have a connection already, and some have yet to make one."""

    def job(rank):
        backend = Backend("cpu", timeout=timedelta(seconds=20))
        bind({}, backend)
        backend._sequence.peers._seconds = 1
        backend = Backend("cpu", timeout=timedelta(seconds=1)) if rank % 2 else backend
        pids, others = [None] * (len(CALLS) + 1), dist.new_group(range(1, len(CALLS) + 1))
        dist.all_gather_object(pids, os.getpid())
        if rank == 0:
            os.kill(pids[0], signal.SIGSTOP)
        while Path(f"/proc/{pids[0]}/stat").read_text().split()[2] != "T":
            time.sleep(0.01)
        found = seconds_and_message(fmesh.FmeshError, list(CALLS.values())[rank - 1], backend, tmp_path)
        start = time.monotonic()
        backend.close()
        found = *found, time.monotonic() - start
        dist.barrier(others)
        if rank == 1:
            os.kill(pids[0], signal.SIGKILL)
        return found

    results = run(len(CALLS) + 1, job, may_die=[0])
    assert results[0] == DIED
    for seconds, text, closing in results[1:]:
        assert seconds < 7 and closing < 4 and "frozen" in text, results


@pytest.mark.slow
def test_a_peer_that_freezes_while_groups_are_made():
    def job(rank):
        backend = Backend("cpu", timeout=timedelta(seconds=1))
        if rank == 1:
            mock.patch.object(
                dist.distributed_c10d, "_new_process_group_helper", lambda *a, **k: time.sleep(99)
            ).start()
        return seconds_and_message(BindError, bind, PAIR, backend)

    for seconds, text in run(2, job):
        assert seconds < 10 and "making groups did not finish within 1 s" in text


SCRIPT = """
import sys, time, fmesh
backend = fmesh.Backend("cpu")
if backend.rank == 2:
    for step in range(2):
        fmesh.Series(sys.argv[1] + str(step)).save_async(1, 1, backend)
print("ready", flush=True)
if backend.rank == 1:
    with backend:
        fmesh.save(sys.argv[1] + "0", 1, backend)
for _ in range(6000):  # A signal that lands on another thread would not end one long sleep.
    time.sleep(0.1)
"""


@pytest.mark.slow
def test_ctrl_c_ends_a_wait_and_the_process_exits_cleanly(tmp_path):
    """Rank 0 never comes. Rank 1 waits for it in `save`, and rank 2 in the background."""
    variables = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", f"import signal; signal.signal(2, signal.default_int_handler){SCRIPT}", tmp_path]
    ranks = [
        subprocess.Popen(command, env=os.environ | variables | {"RANK": str(n)}, text=True, **pipes) for n in range(3)
    ]
    try:
        assert [process.stdout.readline() for process in ranks] == ["ready\n"] * 3
        time.sleep(0.5)
        for process in ranks[1:]:
            process.send_signal(signal.SIGINT)
        for process in ranks[1:]:
            errors = process.communicate(timeout=30)[1]
            assert process.returncode == -signal.SIGINT and "KeyboardInterrupt\n" in errors, errors
    finally:
        for process in ranks:
            process.kill()
            process.communicate()


def test_a_handler_runs_during_a_wait_and_an_interrupt_reaches_the_others(tmp_path):
    def job(backend):
        handled = []
        if backend.rank == 1:
            dist.barrier()
            text = message_of(CheckpointError, save, tmp_path, 1, backend)
        else:
            signal.signal(signal.SIGUSR1, lambda *args: handled.append(os.kill(os.getpid(), signal.SIGINT)))
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            seconds, text = seconds_and_message(KeyboardInterrupt, save, tmp_path, 1, backend)
            assert seconds < 5
            dist.barrier()
        save(tmp_path, 2, backend)
        return text

    assert bound_run(2, job)[1] == "save was given up on rank 0: KeyboardInterrupt" and load(tmp_path) == 2


def test_ctrl_c_gives_up_a_background_save_only_if_a_peer_has_not_come(tmp_path):
    def job(rank):
        with pytest.raises(KeyboardInterrupt), Backend("cpu") as backend:
            futures = [Series(tmp_path / str(n)).save_async(1, grid(2), backend) for n in range(1 if rank else 3)]
            raise KeyboardInterrupt
        return [future.exception() and str(future.exception()) for future in futures]

    first, second, third = run(2, job, limit=30)[0]
    assert first is None and "still waiting for other ranks after Ctrl-C" in second and "queued behind" in third


def test_queued_saves_behind_a_dead_peer_cost_one_timeout(tmp_path):
    def job(rank):
        backend, futures = Backend("cpu", timeout=timedelta(seconds=2)), []

        def train():
            with backend, pytest.warns(UserWarning, match="earlier calls of save_async"):
                futures.extend(Series(tmp_path / str(n)).save_async(1, n, backend) for n in range(5))
                raise ZeroDivisionError

        return rank == 1 or (seconds_and_message(ZeroDivisionError, train)[0], [str(f.exception()) for f in futures])

    seconds, texts = run(2, job)[0]
    assert seconds < 6 and "rank 1 did not arrive" in texts[0] and all("queued behind" in text for text in texts[1:])


def test_a_wait_leaves_the_jobs_store_client_and_the_collector_alone(tmp_path):
    def job(backend):
        store, seen = dist.distributed_c10d._get_default_store(), []

        def beside():
            time.sleep(0.5)
            seen.append(gc.isenabled())
            store.set("go", "1")  # Rank 1 comes only once this has got through.

        if backend.rank:
            store.wait(["go"], timedelta(seconds=20))
        else:
            threading.Thread(target=beside).start()
        save(tmp_path, 1, backend)
        return seen

    assert bound_run(2, job)[0] == [True]


def test_a_handler_that_saves_inside_a_collective_call_is_told_why_it_cannot(tmp_path):
    def job(backend):
        texts = []

        def handler(*args):
            texts.append(message_of(CheckpointError, save, tmp_path, "handler", backend, overwrite=True))
            dist.barrier()

        if backend.rank == 0:
            signal.signal(signal.SIGTERM, handler)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        else:
            dist.barrier()
        save(tmp_path, "loop", backend, overwrite=True)
        if backend.rank == 1:
            texts.append(message_of(CheckpointError, save, tmp_path, "handler", backend, overwrite=True))
        assert load(tmp_path) == "loop"
        assert "Make a new Backend" in message_of(CheckpointError, save, tmp_path, "mixed", backend, overwrite=True)
        dist.barrier()
        with Backend("cpu") as second:
            save(tmp_path, "later", second, overwrite=True)
        return texts[0]

    assert all("from a signal handler" in text for text in bound_run(2, job)) and load(tmp_path) == "later"


def test_a_handler_that_interrupts_the_copy_of_a_save_async_is_refused_too(tmp_path):
    def job(backend):
        texts, copy = [], staging.BufferSet.copy

        def interrupted(*args):
            texts.append(message_of(CheckpointError, save, tmp_path / "b", 2, backend))
            return copy(*args)

        with mock.patch.object(staging.BufferSet, "copy", interrupted if backend.rank else copy):
            save_async(tmp_path / "a", grid(2), backend).result()
        return message_of(CheckpointError, save, tmp_path / "c", 3, backend)

    assert all("from a signal handler" in text for text in bound_run(2, job)) and load(tmp_path / "a").equal(grid(2))


def test_a_handler_may_save_while_a_background_save_runs(tmp_path):
    def job(backend):
        signal.signal(signal.SIGTERM, lambda *args: save(tmp_path, "handler", backend, overwrite=True))
        backend._background.start([], lambda: time.sleep(0.6))
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
        save_async(tmp_path, "loop", backend).result()
        return load(tmp_path)

    assert bound_run(2, job) == ["handler"] * 2


def test_a_save_in_a_callback_is_told_why_it_cannot(tmp_path):
    def job(backend):
        texts, go = [], threading.Event()

        def callback(future):
            texts.append(message_of(CheckpointError, save, tmp_path / "b", 2, backend))
            texts.append(message_of(BindError, backend.close))

        backend._background.start([], lambda: go.wait(30))
        save_async(tmp_path / "a", 1, backend).add_done_callback(callback)
        go.set()
        backend._background.drain()
        return [*texts, message_of(CheckpointError, save, tmp_path / "c", 3, backend)]

    assert all("from the callback" in text for text in same_on_all(bound_run(2, job))) and load(tmp_path / "a") == 1


def test_a_forked_child_never_waits_for_its_parents_work(tmp_path):
    def job(backend):
        go = threading.Event()
        backend._background.start([], lambda: go.wait(30))
        future, (receive, send) = save_async(tmp_path / "a", 1, backend), os.pipe()
        if (child := os.fork()) == 0:
            try:
                texts = [message_of(CheckpointError, future.result), message_of(BindError, bind, {}, backend)]
                backend.close()
                save_async(tmp_path / f"child {backend.rank}", 2).result()
                os.write(send, "|".join(texts).encode())
            finally:
                os._exit(0)
        os.close(send)
        texts = os.read(receive, 1000).decode().split("|")
        os.waitpid(child, 0)
        go.set()
        future.result()
        bind(PAIR, backend)
        return texts

    assert all("forked child" in text for text in same_on_all(bound_run(2, job)))
    assert (load(tmp_path / "a"), load(tmp_path / "child 1")) == (1, 2)
