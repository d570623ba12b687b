"""Checkpoints in a bucket, through a proxy that misbehaves."""

import collections
import itertools
import multiprocessing
import os
import signal
import threading
import time
import urllib.parse
import warnings
from datetime import timedelta

import pytest
import torch

import fmesh
from fmesh import CheckpointError, load, make_mesh, restore, save

import s3
from faults import BUSY
from harness import DIED, alone, bound_run, grid, message_of, put, run
from other_tools import keys_under

FORK = multiprocessing.get_context("fork")
CAN_DROP_CONDITIONS = pytest.mark.store("s3", "gs")
"""The proxy cannot sign a changed request for Azure."""


def is_part(path):
    return "partNumber=" in path or "blockid=" in path


def round_trips(url, sizes):
    def job(backend):
        for version, size in enumerate(sizes):
            whole = grid(size) + version
            save(url, put(whole, make_mesh((2,), ("x",)), backend, "x"), backend, overwrite=True)
            assert restore(url, backend).full_tensor().equal(whole)

    bound_run(2, job)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [BUSY, "cut", "lose"], ids=str)
def test_every_request_fails_once(fault, url, port, tmp_path):
    tried = collections.Counter()

    def choose(number, request):
        tried[key := (request.command, request.path, request.headers["Range"], request.headers["If-Match"])] += 1
        # A cut reply to a write is a lost one. obstore does not repeat the start of an upload for that.
        return fault if tried[key] % 2 and (fault != "cut" or request.command == "GET") else None

    with s3.Proxy(port, tmp_path / "log", choose) as proxy:
        round_trips(url, [9_000_000, 10])
    assert any(is_part(path) for _, path, _, _ in proxy.take_log())


@pytest.mark.slow
def test_an_outage_of_twenty_seconds_in_mid_upload(url, port, tmp_path):
    began = []

    def choose(number, request):
        if is_part(request.path) and not began:
            began.append(time.monotonic())
        return "drop" if began and time.monotonic() < began[0] + 20 else None

    with s3.Proxy(port, tmp_path / "log", choose):
        round_trips(url, [9_000_000])


@pytest.mark.slow
@pytest.mark.parametrize("conditions", [None, pytest.param("unconditional", marks=CAN_DROP_CONDITIONS)])
def test_a_kill_at_any_request_leaves_the_old_checkpoint_or_the_new(conditions, url, port, tmp_path):
    victim, countdown = FORK.Value("l"), FORK.Value("l", -1)

    def choose(number, request):
        countdown.value -= request.command not in ("GET", "HEAD")  # A kill at a read is one after the write before it.
        if countdown.value:
            return conditions
        countdown.value = -1
        return lambda: os.kill(victim.value, signal.SIGKILL)

    def overwrite(stage):
        warnings.simplefilter("ignore")
        save(url, {"version": 1, "w": grid(3)}, overwrite=True)
        victim.value, countdown.value = os.getpid(), stage
        save(url, {"version": 2, "w": grid(3) + 1}, overwrite=True)
        countdown.value = -1

    versions = []
    with s3.Proxy(port, tmp_path / "log", choose):
        for stage in itertools.count(1):
            outcome = alone(lambda stage=stage: overwrite(stage), may_die=[0])
            found = alone(lambda: load(url))
            assert found["w"].equal(grid(3) + found["version"] - 1)
            versions.append(found["version"])
            if outcome != DIED:
                break
    assert versions == sorted(versions) and versions.count(1) >= 2 and versions.count(2) >= 3
    assert len(keys_under(port, url)) == 2


def race(url, port, tmp_path, fault):
    """Two jobs, whose commits both reach the proxy before the first goes on. Gives their errors and warnings."""
    both, first_is_done = threading.Barrier(2), threading.Event()

    def choose(number, request):
        if request.command == "PUT" and "manifest" in request.path and not first_is_done.is_set():
            if both.wait(30):
                first_is_done.wait(30)
            else:
                threading.Timer(0.3, first_is_done.set).start()
        return fault

    def job(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                save(url, grid(3) + rank, overwrite=True)
            except CheckpointError as error:
                return str(error), []
        return None, [str(each.message) for each in caught]

    with s3.Proxy(port, tmp_path / "log", choose):
        return run(2, job, backend=None)


@pytest.mark.parametrize("is_new", [True, False])
def test_of_two_writers_one_wins_and_the_other_gets_an_error(is_new, url, port, tmp_path):
    if not is_new:
        alone(lambda: save(url, grid(1)))
    outcomes = race(url, port, tmp_path, None)
    winner = outcomes.index((None, []))
    assert "another job saved" in outcomes[1 - winner][0]
    assert alone(lambda: load(url)).equal(grid(3) + winner) and len(keys_under(port, url)) == 2


@pytest.mark.slow
def test_a_commit_that_may_yet_land_keeps_its_files(url, port, tmp_path):
    is_down = []

    def choose(number, request):
        if is_down:
            return "drop"
        if request.command == "PUT" and "manifest" in request.path:
            is_down.append(True)
            return "lose"

    def job():
        with fmesh.Backend("cpu", timeout=timedelta(seconds=8)) as backend:  # A busy server must get as far.
            return message_of(CheckpointError, save, url, grid(3), backend)

    with s3.Proxy(port, tmp_path / "log", choose):
        assert "cannot be reached" in alone(job)
    assert alone(lambda: load(url)).equal(grid(3))


def test_an_upload_that_fails_at_its_end_is_not_taken_for_the_file_that_was_there(url, port, tmp_path):
    def choose(number, request):
        is_end = (request.command == "POST" and "uploadId" in request.path) or "comp=blocklist" in request.path
        return (403, "") if is_end else None

    def export(value):
        fmesh.export({"w": torch.full((2048, 2048), value)}, f"{url}/w.safetensors")

    alone(lambda: export(0.0))
    with s3.Proxy(port, tmp_path / "log", choose):
        assert "denied" in alone(lambda: message_of(CheckpointError, export, 1.0))


def while_held(port, tmp_path, is_held, fault, first, second, others=None):
    """Runs `second` while a request of `first` waits in the proxy, or its reply if the fault is "lose"."""
    held, done = FORK.Event(), FORK.Event()

    def hold():
        held.set()
        done.wait(30)

    def lose():
        hold()
        raise OSError

    def choose(number, request):
        if held.is_set() or not is_held(request):
            return others
        return lose if fault == "lose" else hold() or fault

    def job(rank):
        warnings.simplefilter("ignore")
        assert not rank or held.wait(30)
        try:
            (second if rank else first)()
        except CheckpointError as error:
            return str(error)
        finally:
            done.set()

    with s3.Proxy(port, tmp_path / "log", choose):
        return run(2, job, backend=None)


def is_commit(request):
    path = urllib.parse.unquote(request.path)
    return request.command == "PUT" and "manifest" in path and "fmesh-data" not in path


@CAN_DROP_CONDITIONS
def test_without_conditions_a_repeated_commit_does_not_undo_a_later_one(url, port, tmp_path):
    saves = [lambda size=size: save(url, grid(size), overwrite=True) for size in (1, 2)]
    errors = while_held(port, tmp_path, is_commit, "lose", *saves, others="unconditional")
    assert "another job saved" in errors[0] and errors[1] is None
    assert alone(lambda: load(url)).equal(grid(2))


def test_a_commit_that_lands_after_another_save_and_its_deletion_is_an_error(url, port, tmp_path):
    def second():
        save(url, grid(2))
        fmesh.delete(url)

    errors = while_held(port, tmp_path, is_commit, BUSY, lambda: save(url, grid(1)), second)
    assert "removed its files" in errors[0] and errors[1] is None
    alone(lambda: message_of(fmesh.CheckpointNotFound, load, url))


@pytest.mark.slow
def test_a_long_series_on_a_slow_server_does_not_hold_up_a_save(url, port, tmp_path):
    series = fmesh.Series(url, keep=fmesh.Keep(every=1))
    alone(lambda: [fmesh.Series(url).save(step, step) for step in range(12)])

    def job(rank):
        with fmesh.Backend("cpu", timeout=timedelta(seconds=8)) as backend:
            series.save(12, 12, backend)
            return len(series.list(backend))

    # One after another, the requests for the twelve steps would take ten seconds.
    with s3.Proxy(port, tmp_path / "log", lambda number, request: time.sleep(0.25 * ("step-12" not in request.path))):
        assert run(2, job) == [13, 13]


def test_latest_does_not_believe_a_server_that_lists_a_manifest_and_then_denies_it(url, port, tmp_path):
    alone(lambda: fmesh.Series(url).save(1, 1))
    with s3.Proxy(port, tmp_path / "log", lambda number, request: (404, "") if request.command == "HEAD" else None):
        alone(lambda: message_of(CheckpointError, fmesh.Series(url).latest))
