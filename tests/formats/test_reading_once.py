"""Each stored byte is fetched once: counted at a bucket's server, and at each host of a file system."""

import collections
import multiprocessing
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import fmesh
from fmesh import CheckpointDamaged, CheckpointError, make_mesh
from fmesh._formats.once import plan, relay, together
from fmesh._job.channel import Channel
from fmesh._storage import writers
from fmesh._torch import groups

from compare import damage_last_array, data_files
from harness import bound_run, message_of, put, same_on_all
from mock_store import MockStore
from tiers import Warnings

MESH, FLAT = make_mesh((2, 2), ("replicate", "shard")), make_mesh((4,), ("shard",))
LAYOUTS = {
    "replicated": (FLAT, ()),
    "hsdp": (MESH, ("shard",)),
    "columns": (FLAT, (None, "shard")),
    "rows": (FLAT, ("shard",)),
}
SHAPES = {"large": (1100, 1000), **{f"small{n}": (64, 256) for n in range(12)}}
STORED = 4 * sum(rows * columns for rows, columns in SHAPES.values())


def tensors():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def laid_out(backend, layout, scale=1):
    mesh, spec = LAYOUTS[layout]
    return {name: put(each * scale, mesh, backend, *spec) for name, each in tensors().items()}


def check_restore(source, backend, layout, dtype=torch.float32):
    target = {name: each.to(dtype) for name, each in laid_out(backend, layout, scale=0).items()}
    fmesh.restore_into(source, target, backend, cast=True)
    for name, each in laid_out(backend, layout).items():
        assert torch.equal(target[name].to_local(), each.to_local().to(dtype)), name


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def job(backend):
        fmesh.save(folder / "fmesh", laid_out(backend, "rows"), backend)
        dcp.save(laid_out(backend, "rows"), checkpoint_id=folder / "torch")

    folder = tmp_path_factory.mktemp("once")
    bound_run(4, job)
    (folder / "weights").mkdir()
    save_file(tensors(), folder / "weights" / "model.safetensors")
    return folder


@pytest.fixture(autouse=True)
def small_cells(monkeypatch):
    monkeypatch.setattr(plan, "CELL", 200_000)


class CountingStore(MockStore):
    """It has the files of a folder, and counts the bytes that it serves."""

    def __init__(self, folder):
        super().__init__()
        self.served = multiprocessing.Value("l")
        for file in filter(os.path.isfile, folder.rglob("*")):
            self._put(str(file.relative_to(folder)), {}, file.read_bytes())

    def answer(self, request, is_unconditional):
        status, headers, data = super().answer(request, is_unconditional)
        with self.served.get_lock():
            self.served.value += len(data) * (request.command == "GET")
        return status, headers, data

    def count(self, action):
        """The bytes that all ranks fetch in `action`, as a multiple of the stored ones."""
        dist.barrier()
        before = self.served.value
        dist.barrier()
        action()
        return (self.served.value - before) / STORED


@pytest.fixture
def store(saved):
    with CountingStore(saved).for_ranks() as store:
        yield store


@pytest.mark.parametrize("name", ["fmesh", "torch", "weights"])
def test_a_bucket_serves_each_byte_once(store, name):
    def job(backend):
        url = f"{store.url}/{name}"
        found = {layout: store.count(lambda each=layout: check_restore(url, backend, each)) for layout in LAYOUTS}
        lazy = {key: each.T.T for key, each in fmesh.load(url, lazy=True).items()}
        return found | {"lazy": store.count(lambda: check_restore(lazy, backend, "hsdp", torch.bfloat16))}

    found = bound_run(4, job)[0]
    assert all(1 <= ratio <= 1.1 for ratio in found.values()), found


def test_a_part_of_a_job_and_ranks_with_too_many_ranges_share_with_their_replicas(store):
    def job(backend):
        part = fmesh.bind(make_mesh((3,), ("x",), ranks=[3, 1, 2]), backend)

        def restore_in_part():
            if part.coordinate is not None:
                assert torch.equal(fmesh.restore(url, part, like=tensors())["large"], tensors()["large"])
            dist.barrier()

        with mock.patch.object(together, "_MOST_RANGES", 0):
            return store.count(lambda: check_restore(url, backend, "hsdp")), store.count(restore_in_part)

    url = f"{store.url}/fmesh"
    assert all(1 <= ratio <= 1.1 for ratio in bound_run(4, job)[0])


@pytest.mark.parametrize("trouble", ["no group", "a broken connection"])
def test_where_ranks_cannot_send_each_reads(store, trouble):
    def job(backend):
        warnings, send = Warnings(), Channel.send

        def breaking(channel, data, peer):
            if len(data) > 1:
                channel.close()
            return send(channel, data, peer)

        if backend.rank == 2 and trouble == "no group":
            mock.patch.object(groups, "private_gloo", side_effect=RuntimeError("no such interface")).start()
        elif backend.rank == 2:
            mock.patch.object(Channel, "send", breaking).start()
        check_restore(f"{store.url}/weights", backend, "replicated")
        return warnings.lines

    assert "every rank reads for itself" in bound_run(4, job)[0][0]


@pytest.mark.parametrize("hosts", ["aaaa", "aabb", "abab", "abca"])
def test_on_a_file_system_each_byte_is_read_by_one_host(saved, hosts):
    def job(backend):
        reads, preadv = [], os.preadv

        def noting(descriptor, buffers, offset):
            count = preadv(descriptor, buffers, offset)
            if count > 8192:  # Each rank reads the headers that it needs.
                reads.append((os.fstat(descriptor).st_ino, offset, offset + count))
            return count

        found = {}
        mock.patch.object(writers, "host_digest", return_value=hosts[backend.rank]).start()
        with (
            mock.patch.object(os, "preadv", noting),
            mock.patch.object(together, "relayed", wraps=relay.relayed) as used,
        ):
            for layout in ("replicated", "hsdp", "columns"):
                check_restore(saved / "fmesh", backend, layout)
                found[layout], reads[:] = reads[:], []
        assert used.called == (hosts != "aaaa")
        return found

    found = bound_run(4, job)
    for layout in found[0]:
        by_host = collections.defaultdict(list)
        for host, reads in zip(hosts, found, strict=True):
            for file, start, stop in reads[layout]:
                by_host[host, file].append((start, stop))
        assert sum(stop - start for ranges in by_host.values() for start, stop in plan.joined(ranges)) == STORED


def test_damage_and_a_missing_byte_that_one_rank_finds_are_the_same_error_on_all(saved, tmp_path):
    def job(backend):
        mock.patch.object(writers, "host_digest", return_value=str(backend.rank)).start()
        damaged = message_of(CheckpointDamaged, check_restore, tmp_path / "damaged", backend, "columns")
        read = mock.Mock(side_effect=CheckpointError("no disk.")) if backend.rank == 3 else relay.read_into
        with mock.patch.object(relay, "read_into", read), pytest.raises(CheckpointError, match="3: no disk") as caught:
            check_restore(saved / "fmesh", backend, "replicated")
        assert type(caught.value) is CheckpointError
        check_restore(saved / "fmesh", backend, "replicated")
        return damaged

    fmesh.copy(saved / "fmesh", tmp_path / "damaged")
    damage_last_array(data_files(tmp_path / "damaged")[1])
    assert "rank-00001.safetensors is damaged" in same_on_all(bound_run(4, job))


def test_reading_overlaps_sending_in_bounded_buffers_and_leaves_nothing_behind(saved):
    def job(backend):
        events, buffers, read_into, send = [], set(), relay.read_into, Channel.send

        def sending(channel, data, peer):
            events.append("send" if len(data) > 1 else "greet")
            buffers.update([data.untyped_storage().data_ptr()] * (len(data) > 1))
            return send(channel, data, peer)

        def counts():
            dist.barrier()
            found = dist.distributed_c10d._get_default_store().num_keys(), len(os.listdir("/proc/self/fd"))
            dist.barrier()
            return found

        mock.patch.object(writers, "host_digest", return_value=str(backend.rank)).start()
        mock.patch.object(plan, "CELL", 20_000).start()
        with (
            mock.patch.object(relay, "read_into", lambda *args: events.append("read") or read_into(*args)),
            mock.patch.object(Channel, "send", sending),
        ):
            check_restore(saved / "fmesh", backend, "replicated")
        assert "read" in events[events.index("send") :] and len(buffers) <= 16
        before = counts()
        for _ in range(3):
            check_restore(saved / "fmesh", backend, "replicated")
        assert counts() == before

    bound_run(4, job)
