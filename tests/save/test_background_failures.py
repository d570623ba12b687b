"""A background save's failure reaches someone, costs no later save, and a dead rank holds nobody up."""

import multiprocessing
import os
import subprocess
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fmesh
from fmesh import Backend, CheckpointError, Series, load, save, save_async
from fmesh._formats.native import data_file
from fmesh._job import liveness

from harness import DIED, alone, bound_run, grid, message_of, run, same_on_all

BAD = {"w": object()}


def test_the_next_save_is_made_and_then_raises_on_every_rank(tmp_path):
    def job(backend):
        series, texts = Series(tmp_path / "series"), []
        later_saves = [
            lambda: save(tmp_path / "a", 1, backend),
            lambda: save_async(tmp_path / "b", 2, backend),
            lambda: series.save(20, 3, backend),
            lambda: series.save_async(30, 4, backend),
        ]
        for step, later in zip((1, 2, 10, 25), later_saves, strict=True):
            series.save_async(step, BAD if backend.rank else {}, backend)
            backend._background.drain()
            texts.append(message_of(CheckpointError, later))
        save(tmp_path / "c", 5, backend)  # Each failure is raised once.

        series.save_async(40, BAD, backend)
        with pytest.raises(CheckpointError, match="already holds") as own:
            save(tmp_path / "c", 6, backend)
        assert "cannot save 'w'" in own.value.__notes__[0]
        return texts

    assert all("earlier save_async" in text and "cannot save 'w'" in text for text in same_on_all(bound_run(2, job)))
    assert [load(tmp_path / name) for name in ("a", "b", "series/step-20", "series/step-30", "c")] == [1, 2, 3, 4, 5]


def test_a_failure_that_any_rank_has_looked_at_is_not_raised_again(tmp_path):
    def job(backend):
        series, seen = Series(tmp_path / "series"), []
        for step, later in [(1, series.save), (2, series.save_async)]:
            future = series.save_async(step, BAD, backend)
            assert backend.rank == 0 or future.exception()
            later(step, step, backend)
        save_async(tmp_path / "bad", BAD, backend).add_done_callback(lambda future: seen.append(future.exception()))
        save(tmp_path / "good", 3, backend)
        return len(seen)

    assert bound_run(2, job) == [1, 1] and load(Series(tmp_path / "series").latest()) == 2


def test_saving_to_one_path_three_times_unread_is_an_error(tmp_path):
    def three_times(path, backend):
        for step in (1, 2, 3):
            save_async(path, step, backend)

    def job(rank):
        with pytest.raises(CheckpointError, match="already holds a checkpoint"), Backend("cpu") as backend:
            three_times(tmp_path / "ranks", backend)

    def without_backend():
        with pytest.raises(CheckpointError, match="already holds a checkpoint"):
            three_times(tmp_path / "alone", None), save(tmp_path / "alone", 4, overwrite=True)

    run(2, job), alone(without_backend)


def exit_code_of(job):
    (process := multiprocessing.get_context("fork").Process(target=job)).start()
    process.join(60)
    process.kill()
    return process.exitcode


def test_a_forked_process_exits_with_an_error_unless_it_has_looked(tmp_path):
    def swallowing():
        with pytest.raises(ZeroDivisionError), Backend("cpu") as backend:
            save_async(tmp_path, BAD, backend)
            raise ZeroDivisionError

    assert exit_code_of(lambda: Series(tmp_path).save_async(1, BAD, Backend("cpu"))) == 1
    assert exit_code_of(lambda: save_async(tmp_path, BAD)) == exit_code_of(swallowing) == 1
    assert exit_code_of(lambda: save_async(tmp_path, BAD).exception()) == 0
    assert exit_code_of(lambda: save_async(tmp_path, 1)) == 0


@pytest.mark.slow
def test_a_script_exits_with_an_error_after_its_own_hooks_and_files(tmp_path):
    script = """
import atexit, sys
atexit.register(print, "its own hook ran")
(unflushed := open("log", "w")).write("kept")
import fmesh
fmesh.Series("run").save_async(1, {"w": object()}, fmesh.Backend("cpu"))
sys.exit(0)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "nobody looked: cannot save 'w'" in done.stderr
    assert done.stdout == "its own hook ran\n" and (tmp_path / "log").read_text() == "kept"


def test_ranks_that_save_at_different_steps_commit_nothing(tmp_path):
    def job(rank):
        backend, mesh = Backend("cpu", timeout=timedelta(seconds=1)), fmesh.make_mesh((2,), ("x",))
        row = fmesh.LocalShard(torch.zeros(1), fmesh.NamedSharding(mesh, fmesh.P("x")), (2,), rank)
        for step in (1, 2):
            dist.barrier()
            row.data.fill_(step)
            if step == rank + 1:
                future = save_async(tmp_path / "mixed", row, backend)
        return str(future.exception())

    assert "did not arrive" in same_on_all(run(2, job)) and not os.listdir(tmp_path)


def test_save_on_one_rank_and_save_async_on_another_is_an_error(tmp_path):
    def job(backend):
        return message_of(
            CheckpointError, lambda: (save_async if backend.rank else save)(tmp_path, 1, backend).result()
        )

    assert "some called save and some save_async" in same_on_all(bound_run(2, job))


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(liveness, "BEAT", 0.05)
    monkeypatch.setattr(liveness, "SILENCE", 1.0)


@pytest.mark.parametrize(("when", "victim"), [("writing", 2), ("before its call", 1)])
def test_a_dead_rank_does_not_cost_the_timeout(when, victim, tmp_path, quick_beats):
    def job(rank):
        futures = []
        if rank == victim:
            data_file.write = lambda *args: os._exit(1)
        with pytest.raises(RuntimeError, match="gloo"), Backend("cpu", timeout=timedelta(minutes=30)) as backend:
            dist.barrier()
            if rank == victim and when == "before its call":
                os._exit(1)
            futures += [Series(tmp_path / name).save_async(1, fmesh.PerRank(grid(2)), backend) for name in "ab"]
            time.sleep(60 * (rank == victim))
            dist.recv(torch.ones(1), victim)
        return [str(future.exception()) for future in futures]

    results = run(3, job, may_die=[victim], limit=30)
    assert results.pop(victim) == DIED and not list(tmp_path.rglob("*.safetensors"))
    assert all(
        f"no sign of life from rank {victim}" in first and "queued behind" in second for first, second in results
    )


@pytest.mark.parametrize("why_slow", ["writing", "late"])
def test_a_save_whose_ranks_all_live_finishes_while_an_exception_unwinds(why_slow, tmp_path, quick_beats):
    def job(rank):
        write, pause = data_file.write, 1.6 * rank
        with (
            mock.patch.object(
                data_file, "write", lambda *args: time.sleep(pause * (why_slow == "writing")) or write(*args)
            ),
            pytest.raises(ZeroDivisionError),
            Backend("cpu") as backend,
        ):
            time.sleep(pause * (why_slow == "late"))
            Series(tmp_path).save_async(1, fmesh.PerRank(grid(2) + rank), backend)
            raise ZeroDivisionError

    run(2, job)
    assert load(tmp_path / "step-1")[1].equal(grid(2) + 1)


@pytest.mark.slow
def test_a_spawned_rank_exits_with_an_error_after_its_own_files(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, sys

def rank():
    global unflushed
    import fmesh
    (unflushed := open("log", "w")).write("kept")
    fmesh.save_async("run", object())

if __name__ == "__main__":
    (process := multiprocessing.get_context("spawn").Process(target=rank)).start()
    process.join()
    print(process.exitcode)
""")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout == "1\n" and (tmp_path / "log").read_text() == "kept"
