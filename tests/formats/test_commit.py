"""Whatever interrupts a save, its path holds the old checkpoint or the new one, whole."""

import errno
import fcntl
import itertools
import os
import resource
import signal
from datetime import timedelta
from unittest import mock

import pytest
import torch

import fmesh
from fmesh import CheckpointError, load, make_mesh, save
from fmesh._formats.native import data_file

from compare import assert_same, data_files
from harness import DIED, alone, at_file_call, bound_run, grid, message_of, put, run, same_on_all


def whole(version):
    return {"version": version, "w": grid(4, 5000) + version}


def sharded(version, backend):
    return {"version": version, "w": put(whole(version)["w"], make_mesh((2,), ("x",)), backend, "x")}


def assert_tidy(path):
    assert sorted(os.listdir(path)) == [data_files(path)[0].parent.name, "fmesh-manifest.json"]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_at_any_stage_of_an_overwrite(victim, tmp_path):
    def overwrite(rank, stage):
        backend = fmesh.Backend("cpu", timeout=timedelta(seconds=1))
        state = sharded(2, backend)
        with at_file_call(stage if rank == victim else None, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            try:
                return save(tmp_path, state, backend, overwrite=True)
            except CheckpointError as error:
                return str(error)

    versions = []
    for stage in itertools.count():
        save(tmp_path, whole(1), overwrite=True)
        assert_tidy(tmp_path)
        results = run(2, lambda rank, stage=stage: overwrite(rank, stage), may_die=[victim])
        found = load(tmp_path)
        assert_same(found, whole(found["version"]))
        if results[victim] != DIED:
            break
        assert results[1 - victim].startswith(("save lost the job's store", "every rank must call save"))
        versions.append(found["version"])
    assert results == [None, None] and found["version"] == 2
    assert len(versions) >= 3 and versions == sorted(versions) and set(versions) == {1, 2 - victim}


def test_any_failing_file_call_leaves_a_whole_checkpoint(tmp_path):
    def fail():
        failures.append(stage)
        raise OSError(errno.ENOSPC, "No space left on device")

    failures = []
    for stage in itertools.count():
        save(tmp_path, whole(1), overwrite=True)
        assert_tidy(tmp_path)
        try:
            with at_file_call(stage, fail):
                save(tmp_path, whole(2), overwrite=True)
            assert_same(load(tmp_path), whole(2))
        except CheckpointError as error:
            assert "No space left" in str(error)
            assert_same(load(tmp_path), whole(load(tmp_path)["version"]))
        if stage not in failures:
            break
    assert len(failures) > 8


def test_a_full_disk_on_one_rank_raises_on_all_and_keeps_the_old_checkpoint(tmp_path):
    def job(backend):
        if backend.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        return message_of(CheckpointError, save, tmp_path, sharded(2, backend), backend, overwrite=True)

    save(tmp_path, whole(1))
    assert "rank 1: cannot write" in same_on_all(bound_run(2, job))
    assert_same(load(tmp_path), whole(1))
    assert_tidy(tmp_path)


@pytest.mark.parametrize(("overwrite", "call"), [(True, "replace"), (False, "link")])
def test_data_is_synced_before_the_manifest_is_put_in_place(overwrite, call, tmp_path):
    events, fsync, put_in_place = [], os.fsync, getattr(os, call)
    if overwrite:
        save(tmp_path / "c", 0)
    with (
        mock.patch.object(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or fsync(fd)),
        mock.patch.object(os, call, lambda *args: put_in_place(*args) or events.append("commit")),
        mock.patch.object(os, "unlink"),  # The writer's mark stays, so that it can be told from the other files.
    ):
        save(tmp_path / "c", whole(1), overwrite=overwrite)
    (file,), (mark,), commit = data_files(tmp_path / "c"), (tmp_path / "c").glob("*.writer"), events.index("commit")
    before = [mark, file, file.parent, tmp_path / "c" / "fmesh-manifest.json", tmp_path / "c"]
    before += [] if overwrite else [tmp_path]
    assert set(events[:commit]) == {each.stat().st_ino for each in before}
    assert events[commit + 1 :] == [(tmp_path / "c").stat().st_ino]


def test_overwriting_must_be_asked_for_and_spares_other_files(tmp_path):
    save(tmp_path, whole(1))
    with pytest.raises(CheckpointError, match="pass overwrite=True"):
        save(tmp_path, whole(2))
    (tmp_path / "fmesh-data-backup").mkdir()
    theirs = [tmp_path / "notes.txt", tmp_path / "fmesh-data-backup" / "rank-00000.safetensors"]
    theirs.append(data_files(tmp_path)[0].with_name("mine.safetensors"))
    for file in theirs:
        file.write_text("mine")
    for version in (2, 3):
        save(tmp_path, whole(version), overwrite=True)
    assert [file.read_text() for file in theirs] == ["mine"] * 3
    assert len(data_files(tmp_path)) == 3 and load(tmp_path)["version"] == 3
    with pytest.raises(CheckpointError, match="is a file"):
        save(theirs[0], 1, overwrite=True)


@pytest.mark.parametrize("locks", [True, False])
def test_two_jobs_that_save_to_one_path_do_not_mix(locks, tmp_path, monkeypatch):
    def other_job():
        data_file.write = write
        try:
            return save(tmp_path, {"other": torch.ones(3)}, overwrite=True)
        except CheckpointError as error:
            return str(error)

    def interrupted(*args):
        record = write(*args)
        outcomes.append(alone(other_job))
        return record

    write, outcomes = data_file.write, []
    monkeypatch.setattr(data_file, "write", interrupted)
    if not locks:
        monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks here")))
    if locks:
        save(tmp_path, whole(1), overwrite=True)
        assert "another job is saving" in outcomes[0]
    else:
        assert "another job saved" in message_of(CheckpointError, save, tmp_path, whole(1), overwrite=True)
        assert outcomes == [None]
    assert_same(load(tmp_path), whole(1) if locks else {"other": torch.ones(3)})
    assert_tidy(tmp_path)
