"""Which groups a Backend makes, on real gloo ranks and on torch's fake and threaded backends."""

import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fmesh
from fmesh import Backend, BindError, GroupOptions, bind, make_mesh

from harness import alone, bound_run, grid, group_calls, message_of, put, run, start_fake

SQUARE = make_mesh((2, 2), ("dp", "tp"))


def sum_of_ranks(group):
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=group)
    return total.item()


def timeout_of(group):
    return group._get_backend(torch.device("cpu")).options._timeout


def test_one_call_for_each_distinct_partition():
    world = make_mesh((8,), ("world",))
    dense = world.unflatten("world", (1, 2, 4), ("pp", "dp", "tp"))
    experts = world.unflatten("world", (2, 1, 4), ("edp", "etp", "ep"))

    def job(backend):
        with group_calls() as calls:
            views = bind([world, dense, experts, dense.flatten(("pp", "dp"))], backend)
            assert len(calls) == 3
            bind([dense["tp", "dp"], make_mesh((2, 4), ("a", "b"), universe="other")], backend)
            assert views[1]["tp", "pp"].device_mesh.get_group("tp") is views[2].group("ep")
            assert len(calls) == 3
        assert views[0].group() is dist.group.WORLD
        assert views[1].group("pp") is views[2].group("etp")
        for bound in views:
            for axis in bound.mesh.axis_names:
                assert sum_of_ranks(bound.group(axis)) == sum(bound.mesh[axis].ranks(backend.rank))

    bound_run(8, job)


def test_a_reversed_flatten_does_not_reuse_the_default_group():
    def job(backend):
        mesh = SQUARE.flatten(("tp", "dp"))
        assert dist.get_process_group_ranks(bind(mesh, backend).group()) == [0, 2, 1, 3]
        assert put(grid(4), mesh, backend, "tp_dp").full_tensor().tolist() == [0, 1, 2, 3]

    bound_run(4, job)


def test_options_and_the_jobs_timeout():
    def job(rank):
        options = {
            "slow": GroupOptions(timeout=timedelta(seconds=99)),
            "own": GroupOptions(dedicated=True),
            "same": GroupOptions(backend="GLOO", timeout=timedelta(seconds=25)),
            "tuned": GroupOptions(pg_options=dist.ProcessGroupGloo._Options()),
            "other": GroupOptions(backend="cpu:gloo"),
        }
        with Backend("cpu", options=options) as backend, group_calls() as calls:
            groups = {name: bind(SQUARE.flatten(("tp",), name), backend).group(name) for name in ["plain", *options]}
            assert groups["same"] is groups["plain"]
            assert len(set(groups.values())) == 5
            assert timeout_of(groups["plain"]) == timedelta(seconds=25)
            assert timeout_of(groups["slow"]) == timedelta(seconds=99)
            assert dist.get_backend(groups["other"]) == "cpu:gloo"
            assert sum(call.kwargs["backend_options"] is not None for call in calls) == 1
            assert bind(make_mesh((4,), ("own",)), backend).group() is not dist.group.WORLD
            assert {sum_of_ranks(group) for group in groups.values()} == {sum(SQUARE["tp"].ranks(rank))}

    run(4, job, timeout=timedelta(seconds=25))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: GroupOptions(timeout=30), TypeError, "must be a timedelta"),
        (lambda: GroupOptions(dedicated="yes"), TypeError, "True or False"),
        (lambda: Backend("cpu", timeout=timedelta(0)), BindError, "at least a millisecond"),
        (lambda: Backend("cpu", options={"tp": "gloo"}), TypeError, "map axis names to GroupOptions"),
        (lambda: Backend("cpu", options={"tp": GroupOptions(backend="glue")}), BindError, "got 'glue'"),
        (lambda: Backend("cpu", options={"tp": GroupOptions(backend="nccl")}), BindError, "for cpu tensors"),
    ],
)
def test_bad_options_are_refused_before_the_job_starts(call, error, text):
    with pytest.raises(error, match=text):
        call()
    assert not dist.is_initialized()


def test_the_users_own_groups_are_undisturbed():
    def job(backend):
        before = dist.new_group([0, 1])
        bind([SQUARE, make_mesh((2,), ("x",), ranks=[0, 2])], backend)
        after = dist.new_group([0, 1, 2])
        assert backend.rank > 1 or sum_of_ranks(before) == 1
        assert backend.rank > 2 or (sum_of_ranks(after), after.group_name) == (3, "2")
        backend.close()
        assert backend.rank > 2 or sum_of_ranks(after) == 3

    bound_run(4, job)


@pytest.mark.parametrize(
    ("patch", "text"),
    [
        (lambda: mock.patch.object(dist, "get_backend_config", lambda group: "cpu:mpi"), "runs on MPI"),
        (
            lambda: mock.patch.object(dist.distributed_c10d, "_use_torchcomms_enabled", lambda: True, create=True),
            "TorchComms",
        ),
    ],
    ids=["MPI", "TorchComms"],
)
def test_a_closed_route_is_refused_and_adopting_still_works(patch, text):
    def job(backend):
        theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        with patch():
            message = message_of(BindError, bind, SQUARE, backend)
            assert text in message and "adopt" in message
            backend.adopt(theirs)
            assert bind(SQUARE, backend).device_mesh is theirs

    bound_run(4, job)


def test_an_unknown_torch_is_refused(monkeypatch):
    monkeypatch.setattr("fmesh._torch.version.TORCH", (3, 0))
    with pytest.raises(BindError, match="2.11 to 2.16, but this is torch 3.0"):
        Backend("cpu")


def test_the_fake_backend_at_131072_ranks():
    mesh = make_mesh((2, 4096, 2, 8), ("pp", "dp", "cp", "tp"))

    def job():
        start_fake(131_072, rank=70_001)
        with Backend("cpu") as backend, group_calls() as calls:
            bound = bind(mesh, backend)
            assert len(calls) == 4
            ranks = torch.arange(131_072).view(2, 4096, 2, 8)
            assert torch.equal(bound.device_mesh.mesh.long(), ranks)
            assert list(bound.device_mesh.get_coordinate()) == (ranks == 70_001).nonzero()[0].tolist()
            assert dist.get_process_group_ranks(bound.group("dp")) == ranks[1, :, 0, 1].tolist()
            assert bound.device_mesh["dp", "tp"] == bound["dp", "tp"].device_mesh
            tensor = DTensor.from_local(torch.ones(2), bound["dp"].device_mesh, [Shard(0)])
            assert fmesh.unbind(tensor * 2).shape == (8192,)

    alone(job)


def test_the_threaded_backend():
    from torch.testing._internal.distributed import multi_threaded_pg

    def job():
        torch._C._distributed_c10d._set_thread_isolation_mode(True)
        multi_threaded_pg._install_threaded_pg()
        store, results = dist.HashStore(), {}

        def serve(rank):
            dist.init_process_group("threaded", rank=rank, world_size=4, store=store)
            found = []
            for _ in range(2):
                with Backend("cpu", timeout=timedelta(seconds=20)) as backend:
                    message_of(BindError, bind, SQUARE if rank else None, backend)
                    found.append((put(grid(4, 2), SQUARE, backend, "tp", "dp") * 2).full_tensor())
            results[rank] = found

        threads = [threading.Thread(target=serve, args=(rank,)) for rank in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        torch.testing.assert_close(results, {rank: [grid(4, 2) * 2] * 2 for rank in range(4)})

    alone(job)
