import concurrent.futures
import gc
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fmesh
from fmesh import Backend, BindError, bind, make_mesh

from harness import alone, bound_run, free_port, grid, message_of, put, run

SQUARE = make_mesh((2, 2), ("dp", "tp"))


def doubled(tensor):
    return (tensor * 2).full_tensor()


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self").exists(), reason="counts threads and descriptors in /proc")
def test_fifty_cycles_leak_no_threads_or_descriptors():
    def job(rank):
        kept, counts = [], []
        for _ in range(51):
            with Backend("cpu") as backend:
                tensor = put(grid(4, 2), make_mesh((2, 1), ("a", "b"), ranks=[1, 0]), backend, "a")
                assert doubled(tensor).equal(grid(4, 2) * 2)
                kept.append((backend, tensor, bind(tensor.device_mesh, backend)))
            counts.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")])
        # The store's host may still count a connection of the other rank, so one count can be too high.
        for column in zip(*counts, strict=True):
            assert min(column[-5:]) <= min(column[:5]), column

    gc.collect()
    run(2, job)


def test_use_after_close_is_a_clear_error():
    def job(backend):
        bound, tensor = bind(SQUARE, backend), put(grid(4), SQUARE, backend, "dp")
        backend.close()
        backend.close()
        for use in (
            lambda: bind(SQUARE, backend),
            lambda: bound.group("dp"),
            lambda: bound["tp"].device_mesh,
            backend.adopt,
        ):
            assert "this Backend is closed" in message_of(BindError, use)
        assert "closed fmesh.Backend" in message_of(RuntimeError, tensor.full_tensor)
        with Backend("cpu") as second:
            assert bind(tensor, second).full_tensor().equal(grid(4))

    bound_run(4, job)


def test_a_job_that_the_user_destroyed():
    def job(rank):
        with Backend("cpu") as backend:
            bind(SQUARE, backend)
            dist.barrier()
            dist.destroy_process_group()
            assert "job has ended" in message_of(BindError, bind, SQUARE, backend)

    run(4, job)


def test_a_second_backend_works_eagerly_in_another_thread_and_compiled():
    def job(rank):
        compiled = torch.compile(doubled, backend="aot_eager", fullgraph=True)
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            for _ in range(2):
                with Backend("cpu") as backend:
                    tensor = put(grid(4), SQUARE["tp"], backend, "tp")
                    for result in (doubled(tensor), thread.submit(doubled, tensor).result(), compiled(tensor)):
                        assert result.tolist() == [0, 2, 4, 6]

    run(4, job)


def test_results_stay_on_their_own_mesh():
    def job(first):
        theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
        with Backend("cpu") as second:
            ours = [bind(SQUARE, backend)["tp"].device_mesh for backend in (first, second)]
            meshes = [theirs, *ours]
            assert len({mesh.get_group() for mesh in meshes}) == 3
            # A mesh that wrongly equals another is found only on a hash collision, so try many keys.
            for size in range(1, 120):
                for mesh in meshes[size % 3 :] + meshes[: size % 3]:
                    result = DTensor.from_local(torch.ones(size), mesh, [Shard(0)]) * 2
                    assert result.device_mesh.get_group() is mesh.get_group()

    bound_run(4, job)


def test_universes_do_not_mix_and_come_back_from_unbind():
    meshes = [make_mesh((2,), ("x",), universe=name) for name in ("actor", "learner")]

    def job(backend):
        actor, learner = (put(grid(4), mesh, backend, "x") for mesh in meshes)
        assert [fmesh.unbind(tensor * 2).sharding.mesh for tensor in (actor, learner)] == meshes
        with pytest.raises((AssertionError, RuntimeError, ValueError), match="(?i)mesh"):
            actor + learner

    bound_run(2, job)


def test_a_backend_starts_the_job_from_torchruns_variables_and_its_last_user_ends_it():
    port = free_port()

    def job(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="4", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        for _ in range(3):
            first, second = Backend("cpu"), Backend("cpu")
            bind(SQUARE, first)
            first.close()
            assert doubled(put(grid(4), SQUARE, second, "dp")).tolist() == [0, 2, 4, 6]
            second.close()
            assert not dist.is_initialized()

    run(4, job, backend=None)


def test_half_a_launch_environment_is_not_taken_for_a_world_of_one():
    def job():
        os.environ.update(RANK="1", WORLD_SIZE="4")
        return message_of(BindError, Backend, "cpu")

    assert "lacks MASTER_ADDR, MASTER_PORT" in alone(job)


def test_an_exception_gets_out_although_a_collective_is_pending():
    def job(rank):
        fmesh._binding.backend._CLOSING_AFTER_ERROR = 0.5
        kept.append(backend := Backend("cpu"))
        bound = bind(make_mesh((2,), ("x",), ranks=[1, 0]), backend)
        if rank == 0:
            with pytest.raises(ZeroDivisionError), backend:
                work = dist.all_reduce(grid(1), group=bound.group(), async_op=True)
                raise ZeroDivisionError
            assert not work.is_completed()
        dist.barrier()

    kept = []
    run(2, job)


def test_a_tensor_saved_after_close_does_not_spoil_the_next_jobs_mesh(tmp_path):
    def first(backend):
        tensor = put(grid(4), SQUARE, backend, "dp")
        backend.close()
        torch.save(tensor, tmp_path / str(backend.rank))

    def second(backend):
        torch.load(tmp_path / str(backend.rank)) * 2
        return doubled(put(grid(4), SQUARE, backend, "dp")).tolist()

    bound_run(4, first)
    assert bound_run(4, second) == [[0, 2, 4, 6]] * 4
