"""Two simulated hosts, each with its own FUSE mount of one folder and its own host name. Run it with .ci/cluster.

The mounts share no locks. bindfs caches look-ups and attributes in the kernel for long, as NFS does. rclone caches
whole listings in its own process, where nothing can get past them until they expire, as gcsfuse does.
"""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import socket
import subprocess
import time

import pytest
import torch.distributed as dist

import fmesh
from fmesh import CheckpointError, CheckpointNotFound, PerRank, load, make_mesh, restore, save
from fmesh._formats.native import data_file

from compare import assert_same, data_files
from harness import grid, message_of, put, run, same_on_all

NEW_MOUNTS, NEW_HOST_NAME = 0x20000, 0x4000000
MOUNTS = {
    "bindfs": ["bindfs", "-f", "-o", "negative_timeout=60,entry_timeout=60,attr_timeout=60"],
    "rclone": ["rclone", "mount", "--config=", "--dir-cache-time=3s", "--attr-timeout=1s", "--poll-interval=0"],
}
MESH = make_mesh((4,), ("x",))


class Cluster:
    def __init__(self, root):
        self.server, self.shared = root / "server", root / "shared"
        self.mounts = [root / f"host-{host}" for host in range(2)]
        for folder in (self.server, self.shared, *self.mounts):
            folder.mkdir()

    def enter(self, host, mount=None):
        """Makes this process see that host's mount at `shared`."""
        assert ctypes.CDLL(None).unshare(NEW_MOUNTS | NEW_HOST_NAME) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "--bind", mount or self.mounts[host], self.shared], check=True)
        socket.sethostname(f"host-{host}")

    def run(self, job, **options):
        def on_host(rank):
            self.enter(rank // 2, **options.get(f"host_{rank // 2}", {}))
            with fmesh.Backend("cpu") as backend:
                result = job(backend)
                dist.barrier()
            return result

        return run(4, on_host)


@pytest.fixture(params=MOUNTS)
def cluster(request, tmp_path):
    made = Cluster(tmp_path)
    daemons = [subprocess.Popen([*MOUNTS[request.param], made.server, mount]) for mount in made.mounts]
    try:
        deadline = time.monotonic() + 30
        while not all(map(os.path.ismount, made.mounts)):
            assert time.monotonic() < deadline and all(daemon.poll() is None for daemon in daemons)
            time.sleep(0.05)
        yield made
    finally:
        for mount, daemon in zip(made.mounts, daemons, strict=True):
            subprocess.run(["umount", "--lazy", mount], check=False)
            daemon.kill()
            daemon.wait()


def test_the_mounts_cache_and_share_no_locks(cluster):
    first, second = (mount / "file" for mount in cluster.mounts)
    assert not second.exists()
    first.write_text("x")
    assert (cluster.server / "file").exists() and not second.exists()
    with contextlib.ExitStack() as stack:
        for mount in cluster.mounts:
            descriptor = os.open(mount, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_save_overwrite_and_restore(cluster):
    def job(backend):
        path = cluster.shared / "runs" / "new" / "latest"
        message_of(CheckpointNotFound, restore, path, backend)
        for step in range(3):
            whole = grid(400, 1000) + step
            tree = {"w": put(whole, MESH, backend, "x"), "own": PerRank(backend.rank), "log": [step] * 500 * step}
            fmesh.save_async(path, tree, backend, overwrite=True).result()
            like = {"w": put(whole, MESH, backend, None, "x"), "own": PerRank(None), "log": []}
            found = restore(path, backend, like=like)
            assert_same([found["w"], found["own"].value, found["log"]], [like["w"], backend.rank, tree["log"]])

    cluster.run(job)
    assert load(cluster.server / "runs" / "new" / "latest")["w"].equal(grid(400, 1000) + 2)


@pytest.mark.parametrize("first_dies", [False, True])
def test_a_job_on_each_host_overwrites_one_path(first_dies, cluster):
    """The second runs from start to end while the first has written its data but not yet committed."""
    path = cluster.shared / "c"

    def write_then_let_the_other_run(*args):
        record = write(*args)
        turns[1].set()
        assert turns[0].wait(60) and load(cluster.server / "c").equal(grid(3) + 2)
        time.sleep(3)  # Nothing gets past rclone's cache until it expires.
        return os._exit(0) if first_dies else record

    def job(host):
        cluster.enter(host)
        if host == 0:
            data_file.write = write_then_let_the_other_run
        assert host == 0 or turns[1].wait(60)
        if host == 0:
            assert "another job saved" in message_of(CheckpointError, save, path, grid(3) + 1, overwrite=True)
        else:
            save(path, grid(3) + 2, overwrite=True)
        turns[0].set()

    write, turns = data_file.write, [multiprocessing.Event() for _ in range(2)]
    save(cluster.server / "c", grid(3))
    run(2, job, backend=None, may_die=[0] * first_dies)
    assert load(cluster.server / "c").equal(grid(3) + 2) and len(data_files(cluster.server / "c")) <= 2


def test_hosts_that_share_no_file_system_are_told_so_within_ten_seconds(cluster, tmp_path):
    def job(backend):
        start = time.monotonic()
        text = message_of(CheckpointError, save, cluster.shared / "c", grid(2), backend)
        assert time.monotonic() - start < 10
        return text

    (tmp_path / "local disk" / "c").mkdir(parents=True)
    text = same_on_all(cluster.run(job, host_1={"mount": tmp_path / "local disk"}))
    assert "ranks 2-3: the ranks share no file system" in text
