"""Of two savers at most one succeeds, and no wrong answer of the storage costs a checkpoint."""

import errno
import itertools
import os
import random
import signal
import stat
import threading
import time
from unittest import mock

import pytest

import fmesh
from fmesh import CheckpointError, load, make_mesh, save
from fmesh._formats.native import transaction
from fmesh._formats.native.generations import sweep
from fmesh._storage import posix, posix_hold, writers
from fmesh._storage.posix import Directory

from compare import data_files
from harness import DIED, alone, bound_run, grid, message_of, put


@pytest.fixture
def bare(monkeypatch):
    """A file system with neither locks nor hard links."""
    monkeypatch.setattr(posix_hold.DirectoryHold, "take", lambda self: None)
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))


def is_saved(path, version, **options):
    try:
        save(path, grid(2) + version, **options)
    except CheckpointError as error:
        assert "another job saved" in str(error)
        return False
    return True


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_save_just_before_the_rename_of_another_is_not_undone(overwrite, bare, tmp_path):
    def other_first(*args):
        with mock.patch.object(os, "replace", replace):
            assert is_saved(tmp_path, 2, overwrite=overwrite)
        replace(*args)

    if overwrite:
        save(tmp_path, grid(2))
    replace = os.replace
    with mock.patch.object(os, "replace", other_first):
        assert not is_saved(tmp_path, 1, overwrite=overwrite)
    assert load(tmp_path).equal(grid(2) + 2) and len(os.listdir(tmp_path)) == 2


def test_of_two_that_stop_each_other_one_gets_through_and_no_random_draw_changes(bare, tmp_path):
    def meeting(call):
        """Each thread's first call waits for the other's."""
        barrier, calls = threading.Barrier(2), itertools.count()
        return lambda *args, **options: (next(calls) < 2 and barrier.wait(30), call(*args, **options))[1]

    def job(version):
        outcomes[version] = is_saved(tmp_path, version)

    outcomes, state = {}, random.getstate()
    threads = [threading.Thread(target=job, args=[version]) for version in (1, 2)]
    with (
        mock.patch.object(transaction, "_shut_out", meeting(transaction._shut_out)),
        mock.patch.object(posix, "_put_in_place", meeting(posix._put_in_place)),
    ):
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    assert sorted(outcomes.values()) == [False, True] and outcomes[load(tmp_path)[0].item()]
    assert random.getstate() == state


def test_a_saver_killed_in_its_commit_on_another_host_is_in_nobodys_way(bare, tmp_path):
    def killed():
        writers.socket.gethostname = lambda: "elsewhere"
        os.replace = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
        save(tmp_path, grid(2))

    assert alone(killed, may_die=[0]) == DIED
    assert is_saved(tmp_path, 1) and load(tmp_path).equal(grid(2) + 1)


def test_a_rename_that_nfs_repeats_is_a_commit(tmp_path):
    save(tmp_path, grid(1))
    replace = os.replace
    with mock.patch.object(os, "replace", lambda *args: replace(*args) or replace(*args)):
        save(tmp_path, grid(2), overwrite=True)
    assert load(tmp_path).equal(grid(2)) and len(os.listdir(tmp_path)) == 2


def leave_old_checkpoint(path, is_marked):
    """It is two days old. If it is marked, its writer died right after the commit."""
    save(path, grid(2))
    if is_marked:
        (path / f"{data_files(path)[0].parent.name}.writer").write_bytes(writers.begin("ended"))
    for entry in path.iterdir():
        os.utime(entry, (time.time() - 48 * 3600,) * 2)


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("action", ["overwrite", "failing overwrite", "save", "sweep"])
def test_no_single_look_or_listing_that_wrongly_finds_nothing_costs_a_checkpoint(action, is_marked, tmp_path):
    def lying(call, nothing):
        return lambda *args: nothing if next(calls) == lie else call(*args)

    def act(path):
        if action == "sweep":
            return sweep(Directory(path))
        failure = OSError(errno.ENOSPC, "No space") if action == "failing overwrite" else None
        with mock.patch.object(os, "replace", side_effect=failure or os.replace):
            return save(path, grid(2) + 1, overwrite=action != "save")

    for lie in itertools.count():
        leave_old_checkpoint(path := tmp_path / str(lie), is_marked)
        calls, is_done = itertools.count(), False
        with mock.patch.multiple(Directory, list=lying(Directory.list, []), exists=lying(Directory.exists, False)):
            try:
                act(path)
                is_done = True
            except CheckpointError:
                pass
        assert load(path).equal(grid(2) + (is_done and action != "sweep"))
        if next(calls) <= lie:
            break
    assert lie > 1 and is_done == (action in ("overwrite", "sweep"))


@pytest.mark.parametrize("private", ["the manifest", "the data", "the folder"])
def test_every_ranks_new_data_is_as_private_as_what_it_replaces(private, tmp_path):
    def job(backend):
        save(tmp_path, put(grid(4), make_mesh((2,), ("x",)), backend, "x"), backend, overwrite=True)

    save(tmp_path, grid(2))
    (file,) = data_files(tmp_path)
    entry = {"the manifest": tmp_path / "fmesh-manifest.json", "the data": file, "the folder": file.parent}[private]
    entry.chmod(entry.stat().st_mode & 0o700)
    bound_run(2, job)
    assert [stat.S_IMODE(file.stat().st_mode) for file in data_files(tmp_path)] == [0o600] * 2


def test_a_checkpoint_that_is_deleted_during_an_overwrite_is_no_obstacle(bare, tmp_path):
    save(tmp_path, grid(1))
    check = transaction.Transaction._check_files
    with mock.patch.object(
        transaction.Transaction, "_check_files", lambda *args: fmesh.delete(tmp_path) or check(*args)
    ):
        assert is_saved(tmp_path, 1, overwrite=True)
    assert load(tmp_path).equal(grid(2) + 1)


def test_a_rival_whose_draft_cannot_be_deleted_is_named(bare, tmp_path):
    (draft := tmp_path / f"fmesh-data-{'0' * 16}" / "fmesh-manifest.json" / "stuck").mkdir(parents=True)
    (mark := tmp_path / f"{draft.parents[1].name}.writer").write_text('{"host": "elsewhere"}')
    with mock.patch.object(time, "sleep"):
        assert f"remove {mark}" in message_of(CheckpointError, save, tmp_path, 1)
    mark.unlink()
    assert is_saved(tmp_path, 1)
