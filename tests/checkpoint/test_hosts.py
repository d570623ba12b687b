"""File systems as clusters have them, by injected faults. `.ci/cluster` runs real caching mounts."""

import errno
import fcntl
import gc
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fmesh
from fmesh import CheckpointError, CheckpointNotFound, load, make_mesh, restore, save
from fmesh._formats.native import data_file
from fmesh._storage import posix, posix_hold, writers
from fmesh._storage.posix import Directory

from compare import assert_same, data_files
from harness import DIED, alone, bound_run, grid, message_of, put, run, same_on_all

LINK = os.link


def remember_failed_lookups(root, seconds, mkdir_asks_the_server):
    """Makes this process believe for so many seconds that a name is missing, once it has found it so."""
    missing, lstat = {}, os.lstat

    def is_remembered(path):
        for each in reversed([path, *path.parents]):
            if each.is_relative_to(root) and missing.get(each, 0) < time.monotonic():
                try:
                    lstat(each)
                except OSError:
                    missing[each] = time.monotonic() + seconds
                    return False
            elif each in missing:
                return True
        return False

    def cached(call, creates=lambda *args: False):
        def wrapper(path, *args, **options):
            place = Path(path)
            if creates(*args) and (mkdir_asks_the_server or not os.access(place, os.F_OK)):
                missing.pop(place, None)
                place = place.parent
            if is_remembered(place):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
            return call(path, *args, **options)

        return wrapper

    os.stat, os.lstat, os.listdir = map(cached, (os.stat, os.lstat, os.listdir))
    os.mkdir, os.open = cached(os.mkdir, lambda *args: True), cached(os.open, lambda flags, *args: flags & os.O_CREAT)


def test_a_host_that_remembers_failed_lookups_for_long_saves_to_a_new_folder(tmp_path):
    def job(backend):
        if backend.rank:
            remember_failed_lookups(tmp_path, 60, mkdir_asks_the_server=True)
        tensor = put(grid(4), make_mesh((2,), ("x",)), backend, "x")
        for shift in range(2):
            save(tmp_path / "new" / "run", tensor + shift, backend, overwrite=True)
            assert_same(restore(tmp_path / "new" / "run", backend), tensor + shift)

    bound_run(2, job, limit=30)


def test_a_cache_that_only_expires_is_waited_for(tmp_path):
    def job(backend):
        if backend.rank:
            remember_failed_lookups(tmp_path, 1, mkdir_asks_the_server=False)
        save(tmp_path / "a", fmesh.PerRank(grid(2)), backend)
        message_of(CheckpointNotFound, restore, tmp_path / "b", backend)
        if backend.rank == 0:
            save(tmp_path / "b", 7)
        dist.barrier()
        return restore(tmp_path / "b", backend, like={})

    assert bound_run(2, job) == [7, 7]


@pytest.mark.slow
@pytest.mark.parametrize("folder_is_there", [False, True])
def test_hosts_that_share_nothing_are_told_within_half_the_timeout(folder_is_there, tmp_path):
    def job(rank):
        (own := tmp_path / f"host {rank}").mkdir()
        if folder_is_there:
            (own / "c").mkdir()
        init = Directory.__init__
        Directory.__init__ = lambda self, path: init(self, path) or setattr(self, "location", "/mnt/c")
        with fmesh.Backend("cpu", timeout=timedelta(seconds=3)) as backend:
            texts = [message_of(CheckpointError, save, own / "c", 1, backend)]
            assert os.listdir(own) == ["c"] * folder_is_there
            if rank == 0:
                save(own / "c", 1)
            dist.barrier()
            return [*texts, message_of(CheckpointError, restore, own / "c", backend, like={})]

    assert all("share no file system" in text for text in same_on_all(run(2, job)))


class Turns:
    """Lets threads make their storage calls one at a time, in an order that a seed decides."""

    def __init__(self):
        self.gates, self.arrived = {}, threading.Semaphore(0)

    def gated(self, call):
        def wrapper(*args, **options):
            if (gate := self.gates.get(threading.current_thread())) is not None:
                self.arrived.release()
                gate.acquire()
            return call(*args, **options)

        return wrapper

    def start(self, work):
        def run_and_leave():
            try:
                work()
            finally:
                self.gates.pop(thread, None)
                self.arrived.release()

        self.gates[thread := threading.Thread(target=run_and_leave, daemon=True)] = threading.Semaphore(0)
        thread.start()
        assert self.arrived.acquire(timeout=30)
        return thread

    def advance(self, thread):
        self.gates[thread].release()
        assert self.arrived.acquire(timeout=30)


def race(seed, path, turns):
    """Three writers without a common lock, of which some die. Returns those that were told that they had saved.

    All three have begun before any goes on, so at most one may succeed. Every other race has no hard links.
    """
    rng, saved, overwrite = random.Random(seed), [], seed % 3 > 0
    os.link = mock.Mock(side_effect=PermissionError) if seed % 2 else LINK

    def write(version):
        try:
            save(path, [version, grid(9) + version], overwrite=overwrite)
            saved.append(version)
        except CheckpointError as error:
            assert "another job" in str(error), error

    if overwrite:
        save(path, [0, grid(9)])
    living = [turns.start(lambda version=version: write(version)) for version in (1, 2, 3)]
    for thread in living:
        while not hasattr(thread, "generation"):
            turns.advance(thread)
    has_checkpoint, has_died = overwrite, False
    while living := [thread for thread in living if thread in turns.gates]:
        thread = rng.choice(living)
        for _ in range(rng.choice([1, 1, 3, 8])):
            if thread in turns.gates:
                turns.advance(thread)
            if has_checkpoint := has_checkpoint or (path / "fmesh-manifest.json").exists():
                version, tensor = load(path)
                assert tensor.equal(grid(9) + version)
        if rng.random() < 0.03:
            living.remove(thread)
            writers.end(thread.generation)
            has_died = True
    assert len(saved) == 1 or (has_died and not saved)
    assert not saved or load(path)[0] == saved[0]
    return saved


@pytest.mark.slow
def test_whatever_the_lock_does_and_whenever_a_writer_dies_the_path_holds_one_whole_checkpoint(tmp_path):
    def job():
        turns, begin = Turns(), writers.begin
        posix_hold.DirectoryHold.take = lambda self: None
        writers.begin = lambda work: setattr(threading.current_thread(), "generation", work) or begin(work)
        for name in ("list", "exists", "read", "modified", "create", "delete"):
            setattr(Directory, name, turns.gated(getattr(Directory, name)))
        posix._put_in_place, os.fsync = turns.gated(posix._put_in_place), turns.gated(lambda descriptor: None)
        time.sleep = lambda seconds: None
        return [winner for seed in range(90) for winner in race(seed, tmp_path / str(seed), turns)]

    assert set(alone(job)) == {1, 2, 3}


def killed_while_writing(path, before=lambda: None):
    def job(rank):
        before()
        write = data_file.write
        data_file.write = lambda *args: write(*args) and os.kill(os.getpid(), signal.SIGKILL)
        save(path, grid(2), overwrite=True)

    assert run(1, job, backend=None, may_die=[0]) == [DIED]


def test_what_a_writer_on_another_host_left_stays_for_a_day(tmp_path):
    save(tmp_path, grid(1))
    killed_while_writing(tmp_path, mock.patch.object(writers.socket, "gethostname", lambda: "elsewhere").start)
    save(tmp_path, grid(3), overwrite=True)
    assert len(data_files(tmp_path)) == 2
    for entry in tmp_path.iterdir():
        os.utime(entry, (time.time() - 25 * 3600,) * 2)
    with mock.patch.object(data_file, "write", side_effect=OSError("the disk is full")), pytest.raises(CheckpointError):
        save(tmp_path, grid(4), overwrite=True)
    assert len(data_files(tmp_path)) == 1 and len(os.listdir(tmp_path)) == 2 and load(tmp_path).equal(grid(3))


def test_a_worker_forked_during_a_save_does_not_keep_the_lock(tmp_path):
    (hold, release), (started, announce) = os.pipe(), os.pipe()

    def fork_a_worker_and_die(*args):
        if os.fork() == 0:
            os.close(release)
            os.write(announce, b"!")
            os.read(hold, 1)
        os._exit(0)

    if (saver := os.fork()) == 0:
        try:
            data_file.write = fork_a_worker_and_die
            fmesh.save_async(tmp_path, grid(2)).result()
        finally:
            os._exit(1)
    try:
        assert os.waitpid(saver, 0)[1] == 0 and os.read(started, 1) == b"!"
        save(tmp_path, 5)
    finally:
        for descriptor in (hold, release, started, announce):
            os.close(descriptor)
    assert load(tmp_path) == 5


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [(fcntl, "flock", 524), (posix_hold, "_open_lock_file", errno.EACCES), (os, "link", errno.EPERM)],
)
def test_it_saves_without_a_lock_or_hard_links(owner, name, number, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=OSError(number, os.strerror(number))))
    save(tmp_path, grid(1))
    save(tmp_path, grid(2), overwrite=True)
    assert load(tmp_path).equal(grid(2)) and len(os.listdir(tmp_path)) == 2


def test_a_mount_without_rename_is_named(tmp_path, monkeypatch):
    for name in ("link", "replace"):
        monkeypatch.setattr(os, name, mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    with pytest.raises(CheckpointError, match="its file system cannot rename a file"):
        save(tmp_path / "c", grid(1))
    assert not os.listdir(tmp_path)


def test_a_handler_that_saves_to_the_path_being_saved_is_told_so(tmp_path):
    texts, write = [], data_file.write

    def interrupted(*args):
        texts.append(message_of(CheckpointError, save, tmp_path, 2, overwrite=True))
        return write(*args)

    with mock.patch.object(data_file, "write", interrupted):
        save(tmp_path, grid(1))
    assert (
        "this process is already saving" in texts[0] and "signal handler" in texts[0] and load(tmp_path).equal(grid(1))
    )


def test_a_checkpoint_that_is_overwritten_under_a_reader_is_not_called_damaged(tmp_path):
    save(tmp_path, grid(1))
    read = Directory.read

    def overwritten_first(self, name, *args):
        if name.endswith("safetensors"):
            save(tmp_path, grid(2), overwrite=True)
        return read(self, name, *args)

    with mock.patch.object(Directory, "read", overwritten_first), pytest.raises(CheckpointError) as caught:
        load(tmp_path)
    assert type(caught.value) is CheckpointError and "was replaced while it was being read" in str(caught.value)


def test_what_is_checksummed_is_what_is_written_while_another_thread_changes_the_tensor(tmp_path):
    tensors, checksum = [torch.zeros(3), torch.zeros(1 << 20)], data_file._block_checksum

    def then_change(*args):
        found = checksum(*args)
        torch._foreach_add_(tensors, 1)
        return found

    with mock.patch.object(data_file, "_block_checksum", then_change):
        save(tmp_path, tensors)
    assert load(tmp_path)[1].max() > 0


@pytest.mark.slow
def test_ctrl_c_at_any_line_of_a_save_leaves_the_lock_free_and_the_collector_on(tmp_path):
    source = str(Path(fmesh.__file__).parent)

    def interrupt_at_new_line(seen, struck):
        """At the first line of fmesh, reached through this chain of callers, that has not been tried yet."""

        def trace(frame, event, argument):
            if not frame.f_code.co_filename.startswith(source):
                return None
            place = frame.f_code, frame.f_lineno, event, frame.f_back.f_lineno, frame.f_back.f_back.f_code
            if event == "line" and place not in seen:
                seen.add(place)
                struck.append(place)
                raise KeyboardInterrupt
            return trace

        return trace

    def job():
        os.fsync, seen, kept = lambda descriptor: None, set(), []
        save(tmp_path, [0, grid(1)])
        for version in itertools.count(1):
            sys.settrace(interrupt_at_new_line(seen, struck := []))
            try:
                save(tmp_path, [version, grid(1) + version], overwrite=True)
            except KeyboardInterrupt as error:
                kept[:] = [error]  # As a debugger or a notebook keeps the traceback.
            finally:
                sys.settrace(None)
            assert gc.isenabled() and not posix_hold._open, struck
            if not struck:
                return version
            found, tensor = load(tmp_path)
            assert tensor.item() == found

    assert alone(job) > 500 and sorted(os.listdir(tmp_path))[1:] == ["fmesh-manifest.json"]


def test_a_stale_file_handle_is_tried_again(tmp_path):
    def job(backend):
        save(tmp_path, 7, backend)
        errors, preadv = [OSError(errno.ESTALE, "Stale file handle")] * backend.rank, os.preadv
        os.preadv = lambda *args: mock.Mock(side_effect=errors.pop())() if errors else preadv(*args)
        return restore(tmp_path, backend), errors

    assert bound_run(2, job) == [(7, [])] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")
def test_a_file_under_a_lease_is_read_once_its_holder_lets_go(tmp_path):
    save(tmp_path, grid(3))

    def job(rank):
        if rank == 0:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
            signal.signal(signal.SIGIO, lambda *args: None)
            descriptor = os.open(data_files(tmp_path)[0], os.O_RDWR)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.write(announce, b"!")
            is_asked = signal.sigtimedwait([signal.SIGIO], 30) is not None
            os.close(descriptor)
            return is_asked
        os.read(leased, 1)
        return load(tmp_path).equal(grid(3))

    leased, announce = os.pipe()
    try:
        assert run(2, job, backend=None) == [True, True]
    finally:
        os.close(leased)
        os.close(announce)


def test_a_folder_that_may_be_written_to_but_not_listed_takes_checkpoints_and_exports():
    def use(folder):
        save(folder / "c", {"w": grid(2)})
        save(folder / "c", {"w": grid(3)}, overwrite=True)
        fmesh.export(folder / "c", folder / "w.safetensors")
        fmesh.export_pretrained(folder / "c", folder / "model")
        (series := fmesh.Series(folder / "deep" / "run")).save(1, {"w": grid(3)})
        for path in (folder / "c", folder / "w.safetensors", folder / "model", series.latest().path):
            assert load(path)["w"].equal(grid(3))
        fmesh.delete(folder / "c")
        assert not (folder / "c").exists()

    def job():
        if os.geteuid() == 0:
            use(Path(root, "first"))  # The other user may be unable to read the modules that this imports.
            os.setuid(65534)
        message_of(PermissionError, os.listdir, root)
        use(Path(root))

    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o1733 if os.geteuid() == 0 else 0o1333)
        try:
            alone(job)
        finally:
            os.chmod(root, 0o700)
