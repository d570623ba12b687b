"""The CUDA paths on stand-in tensors, which crash if the host touches them. Groups are gloo's."""

import ctypes
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fmesh
from fmesh import Backend, BindError, GroupOptions, NamedSharding, P, bind, load, make_mesh, restore, save, save_async
from fmesh._binding.pool import GroupPool

import stand_in
from harness import grid, message_of, put, run, same_on_all
from stand_in import Copy, StandIn

MESH, GLOO = make_mesh((2,), ("x",)), {"x": GroupOptions(backend="gloo")}
WHOLE = {"large": grid(20_000, 1000), "small": grid(6, 4, dtype=torch.bfloat16)}


@pytest.fixture(scope="module")
def library():
    return stand_in.build()


def on_stand_ins(library, job):
    def with_backend(rank):
        device = StandIn(library)
        with Backend("cuda", options=GLOO) as backend:
            result = job(backend, device)
            dist.barrier()
        return result

    return run(2, with_backend)


def state_on(backend, *spec, scale=1):
    return {name: put(whole * scale, MESH, backend, *spec) for name, whole in WHOLE.items()}


def assert_holds(state, backend, *spec):
    for name, whole in WHOLE.items():
        local = state[name].to_local()
        assert local.is_cuda and local.cpu().equal(
            whole[NamedSharding(MESH, P(*spec)).indices(whole.shape, backend.rank)]
        )


def test_save_and_bind_copy_each_shard_once(library, tmp_path):
    def job(backend, device):
        state = state_on(backend, "x")
        device.take_events()
        save(tmp_path, state, backend)
        assert [(copy.to_host, copy.size) for copy in device.take_events()] == [(True, 40_000_000), (True, 24)]
        bound = bind(load(tmp_path, rank=backend.rank), backend)
        assert [(copy.to_host, copy.size) for copy in device.take_events()] == [(False, 40_000_000), (False, 24)]
        assert_holds(bound, backend, "x")

    on_stand_ins(library, job)


def test_save_async_starts_every_copy_into_pinned_memory_and_waits_once(library, tmp_path):
    def job(backend, device):
        state = state_on(backend, "x")
        for _ in range(2):
            device.take_events()
            future = save_async(tmp_path, state | {"on the host": grid(3)}, backend, overwrite=True)
            assert device.take_events() == [Copy(True, True, True, 40_000_000), Copy(True, True, True, 24), "wait"]
            future.result()
            assert not device.events and len(device.pinned) == 1 and sum(device.pinned.values()) < 40_100_000
        backend.close()
        assert not device.pinned

    on_stand_ins(library, job)
    assert all(load(tmp_path)[name].equal(whole) for name, whole in WHOLE.items())


@pytest.mark.parametrize(("spec", "most"), [(("x",), 3), ((None, "x"), 6)], ids=["rows", "columns"])
def test_restore_reaches_the_device_in_large_pinned_pieces(spec, most, library, tmp_path):
    def job(backend, device):
        save(tmp_path, state_on(backend, "x"), backend)
        like = state_on(backend, *spec, scale=0)
        for donate in (False, True):
            device.take_events()
            before = device.allocated
            found = restore(tmp_path, backend, like=like, donate=donate)
            copies = device.take_events()
            assert len(copies) <= most and all(copy.is_pinned and not copy.to_host for copy in copies), copies
            assert sum(copy.size for copy in copies) == 40_000_024
            assert (device.allocated - before) // 10**6 == (0 if donate else 40)
            assert_holds(found, backend, *spec)
        assert_holds(restore(tmp_path, backend), backend, "x")

    on_stand_ins(library, job)


def test_two_ranks_that_chose_one_gpu_are_named_if_nccl_would_join_them(library):
    def job(rank):
        StandIn(library, gpu=["a", "b", "c", "b"][rank])
        GroupPool.wants_nccl, mesh = lambda self, axis: True, make_mesh((2, 2), ("dp", "tp"))
        fmesh._torch.groups.check_route = lambda wants_nccl: None
        with Backend("cuda", options=dict.fromkeys(mesh.axis_names, GLOO["x"])) as backend:
            bind(mesh["tp"], backend)
            return message_of(BindError, bind, mesh, backend)

    text = same_on_all(run(4, job))
    assert "ranks 1, 3, which are together along (dp=2 of dp=2, tp=2), chose GPU b of" in text


def resident_bytes():
    return int(Path("/proc/self/smaps_rollup").read_text().split("Anonymous:")[1].split()[0]) << 10


def test_a_forked_worker_gets_no_copy_of_the_pinned_buffers(library, tmp_path):
    def job(backend, device):
        state = state_on(backend, "x")
        save_async(tmp_path / "a", state, backend).result()
        ((address, size),), before = device.pinned.items(), resident_bytes()
        if (worker := os.fork()) == 0:
            is_spared = resident_bytes() < before - 0.9 * size and not any(ctypes.string_at(address, 4096))
            os._exit(0 if is_spared else 1)
        assert os.waitpid(worker, 0)[1] == 0 and any(ctypes.string_at(address, 4096))
        save_async(tmp_path / "b", state, backend).result()

    on_stand_ins(library, job)
    assert load(tmp_path / "b")["large"].equal(WHOLE["large"])
