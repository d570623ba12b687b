"""The CUDA paths. The plan and the choice of device need no GPU; the tests marked `cuda` do."""

import functools
import math
import os
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh import Backend, BindError, GroupOptions, bind, make_mesh
from fmesh._binding.plan import GroupKey, Recipe, default_backend, partition_of, plan_calls
from fmesh._job import device, launch
from fmesh._tensors.fingerprints import row_sums
from fmesh._torch import groups

from harness import alone, free_port, grid, message_of, put, run, start_fake
from models import MLP, assert_like_one_process, parallel, train, weights


@pytest.mark.parametrize(
    ("device_type", "text"),
    [
        ("nccl", r"not a device type. Use Backend\('cuda'\)"),
        ("cuda:0", r"without an index.*set_device\(0\)"),
        ("cuda", r"needs CUDA, but torch"),
        ("gpu", "must be 'cpu' or 'cuda'"),
    ],
)
def test_each_wrong_device_type_has_its_own_message(device_type, text, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BindError, match=text):
        Backend(device_type)


@pytest.mark.parametrize(
    ("current", "used", "local_rank", "gpus", "expected"),
    [
        (None, False, "3", 8, 3),
        (5, True, "3", 8, 5),
        (0, True, "3", 8, 0),
        (0, False, "3", 8, 3),
        (None, False, "3", 1, 0),
        (None, False, "3", 2, "2 are visible and LOCAL_RANK is 3"),
        (None, False, None, 8, "LOCAL_RANK is not set"),
        (0, False, None, 8, "LOCAL_RANK is not set"),
        (0, True, None, 8, 0),
        (0, False, {"SLURM_LOCALID": "3"}, 8, 3),
        (None, False, {"SLURM_LOCALID": "0", "LOCAL_RANK": "2"}, 8, 2),
    ],
)
def test_the_users_choice_of_gpu_comes_before_local_rank(current, used, local_rank, gpus, expected, monkeypatch):
    cuda = mock.Mock(
        is_initialized=lambda: current is not None, current_device=lambda: current, device_count=lambda: gpus
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(groups, "has_cuda_context", lambda index: used)
    variables = {"LOCAL_RANK": local_rank} if isinstance(local_rank, str) else local_rank or {}
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "8"} | variables)
    if isinstance(expected, str):
        with pytest.raises(BindError, match=expected):
            device.select_device("cuda")
    else:
        assert device.select_device("cuda") == torch.device("cuda", expected)
        cuda.set_device.assert_called_once_with(expected)


def test_which_backend_new_groups_get():
    both = {"cpu": "gloo", "cuda": "nccl"}
    assert default_backend("cuda", {"cpu": "gloo", "cuda": "gloo"}) == ("nccl", False)
    assert default_backend("cuda", {"cuda": "nccl"}) == ("nccl", True)
    assert default_backend("cuda", both) == ("cpu:gloo,cuda:nccl", True)
    assert default_backend("cpu", both) == ("gloo", True)
    assert default_backend("cpu", {"cuda": "nccl"}) == ("gloo", False)


def test_under_eager_nccl_every_rank_enters_every_split_in_one_order():
    learner = make_mesh((2, 1, 3), ("dp", "cp", "tp"), ranks=[7, 2, 5, 3, 6, 4])
    axes = [learner[name] for name in learner.axis_names] + [make_mesh((2,), ("actor",))]
    keys = [GroupKey(partition_of(axis, 9), Recipe("nccl")) for axis in axes]
    keys.append(GroupKey(keys[0].partition, Recipe("gloo")))
    plans = [plan_calls(keys[rank % 5 :] + keys, rank, prefix="p", eager=True) for rank in range(9)]

    splits = [[call for call in plan if call.splits] for plan in plans]
    assert [len(calls) for calls in splits] == [4] * 9
    for calls in zip(*splits, strict=True):
        assert len({call.key for call in calls}) == 1
        for rank, call in enumerate(calls):
            if call.index is None:
                assert call.ranks and rank not in call.ranks
            else:
                assert call.ranks[call.index] == rank
                assert [
                    other for other in range(9) if calls[other].index is not None and calls[other].name == call.name
                ] == sorted(call.ranks)
    assert [rank for rank in range(9) if len(plans[rank]) == 5] == sorted(learner.universe.ranks)
    assert {call.ranks for call in plans[7]} >= {(7, 3), (7, 2, 5), (7,)}

    lazy = [plan_calls(keys, rank, prefix="p", eager=False) for rank in range(9)]
    assert [len(plan) for plan in lazy] == [2, 2, 4, 4, 4, 4, 4, 4, 1]
    assert not any(call.splits or call.index is None for plan in lazy for call in plan)


def test_an_outsider_passes_the_plan_on_to_torch():
    def job():
        start_fake(4, rank=3)
        with Backend("cpu") as backend:
            backend._pool._plain = Recipe("nccl")
            helper = mock.patch.object(
                dist.distributed_c10d, "_new_process_group_helper", return_value=(-100, None)
            ).start()
            mock.patch.object(groups, "eager_device", lambda: torch.device("cuda", 3)).start()
            backend._pool.make([make_mesh((2,), ("x",), ranks=[1, 0])])
        (call,) = helper.call_args_list
        assert call.args[:4] == (2, None, [1, 0], "nccl")
        assert call.kwargs["device_id"] == torch.device("cuda", 3)

    alone(job)


def on_gpus(job, start):
    """Runs on up to four GPUs, in a job whose default group is started in the given way."""
    count, port = min(torch.cuda.device_count(), 4), free_port()

    def serve(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NCCL_SOCKET_IFNAME="lo")
        if start != "by the Backend":
            eager = {"device_id": torch.device("cuda", rank)} if start == "eager" else {}
            dist.init_process_group("gloo" if start == "gloo" else "nccl", timeout=timedelta(seconds=60), **eager)
        job(rank, count)

    run(count, serve, backend=None, limit=240)


@pytest.mark.cuda
@pytest.mark.parametrize("start", ["by the Backend", "gloo", "lazy", "eager"])
def test_nccl_groups_train_and_shards_move_to_the_gpu(start):
    def job(rank, count):
        tuned = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        with Backend("cuda", options={"dp": GroupOptions(pg_options=tuned)}) as backend:
            assert backend.device == torch.device("cuda", rank) and torch.cuda.current_device() == rank
            mesh = make_mesh((-1, 1), ("dp", "tp"), ranks=range(count)[::-1])
            bound = bind(
                [mesh, make_mesh((1,), ("first",)), make_mesh((-1,), ("most",), ranks=range(max(count - 1, 1)))],
                backend,
            )[0]
            assert all("nccl" in dist.get_backend(bound.group(axis)) for axis in mesh.axis_names)
            shard = fmesh.unbind(put(grid(7, 2), mesh, backend, "dp"))
            tensor = bind(fmesh.LocalShard(shard.data.cpu(), shard.sharding, shard.shape, rank), backend)
            assert tensor.device == backend.device and tensor.full_tensor().cpu().equal(grid(7, 2))
            model = parallel(MLP().cuda(), bound["dp"].device_mesh, bound["tp"].device_mesh)
            assert_like_one_process(model, train(model, part=(bound.coordinate["dp"], count), device="cuda"))

    on_gpus(job, start)


@pytest.mark.cuda
def test_checkpoints_leave_and_reach_the_gpu_without_a_second_copy(tmp_path):
    def job(rank, count):
        with Backend("cuda") as backend:
            mesh, whole = make_mesh((count,), ("x",)), grid(2048, 2048)
            state = {"w": put(whole, mesh, backend, "x"), "plain": grid(3).cuda()}
            future = fmesh.save_async(tmp_path, state, backend)
            state["w"].zero_()
            future.result()
            found = fmesh.restore(tmp_path, backend)
            assert found["w"].device == backend.device and found["w"].full_tensor().cpu().equal(whole)
            like = {"w": put(whole * 0, mesh, backend, None, "x"), "plain": torch.zeros(3, device="cuda")}
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            fmesh.restore(tmp_path, backend, like=like, donate=True)
            assert torch.cuda.max_memory_allocated() - before < 2 << 20
            assert like["w"].full_tensor().cpu().equal(whole) and like["plain"].tolist() == [0, 1, 2]

    on_gpus(job, "by the Backend")


@pytest.mark.cuda
def test_a_run_resumes_on_the_gpu_from_meta_without_a_second_copy(tmp_path):
    def job(rank, count):
        with Backend("cuda") as backend:
            mesh = bind(make_mesh((count,), ("dp",)), backend).device_mesh

            def make(device, dtype=torch.float32):
                model = torch.nn.Sequential(
                    *[torch.nn.Linear(2048, 2048, device=device, dtype=dtype) for _ in range(4)]
                )
                fully_shard(model, mesh=mesh)
                optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(1e-3, device="cuda"), fused=True)
                return {
                    "model": model,
                    "optimizer": optimizer,
                    "rng": fmesh.PerRank(torch.cuda.default_generators[rank]),
                }

            def step(run):
                loss = run["model"](torch.randn(4, 2048, device="cuda")).square().mean()
                loss.backward(), run["optimizer"].step(), run["optimizer"].zero_grad()
                return loss.item()

            series = fmesh.Series(tmp_path)
            step(run := make("cuda"))
            series.save_async(1, run, backend, metrics={"loss": torch.ones((), device="cuda")})
            saved, expected = weights(run["model"]), [step(run), step(run)]
            size = sum(each.to_local().nbytes for each in run["model"].parameters())
            for target, allocated in ((run, 0), (make("cuda"), 2 * size), (make("meta"), 3 * size)):
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                fmesh.restore_into(series.latest(backend).path, target, backend)
                assert torch.cuda.max_memory_allocated() - before < allocated + (2 << 20)
                assert [step(target), step(target)] == expected
            narrow = make("meta", torch.bfloat16)["model"]
            fmesh.restore_into(series.latest(backend).path, {"model": narrow}, backend, partial=True, cast=True)
            assert all(each.equal(saved[name].bfloat16()) for name, each in weights(narrow).items())

    on_gpus(job, "by the Backend")


def test_a_job_bound_to_another_gpu_or_to_gloo_is_refused(monkeypatch):
    def job(rank):
        monkeypatch.setattr(groups, "eager_device", lambda: torch.device("cuda", 0))
        monkeypatch.setattr(groups, "TORCH", (2, 13))
        monkeypatch.setattr(torch, "cuda", mock.Mock(is_initialized=lambda: True, current_device=lambda: 5))
        groups.check_route(wants_nccl=False)
        assert "Leave device_id out" in message_of(BindError, groups.check_route, wants_nccl=True)
        assert "on cuda:0, but the current GPU is cuda:5" in message_of(BindError, device.select_device, "cuda")

    run(1, job)


def connections():
    return sum(os.readlink(entry).startswith("socket") for entry in Path("/proc/self/fd").iterdir() if entry.exists())


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="counts sockets in /proc")
def test_in_a_cuda_job_that_we_start_gloo_connects_only_when_a_cpu_tensor_needs_it():
    """With gloo in NCCL's place."""

    def job(rank, device_type, port):
        os.environ.update(RANK=str(rank), WORLD_SIZE="4", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        init, before = dist.init_process_group, connections()
        dist.init_process_group = lambda backend, device_id, **options: init("gloo", **options)
        torch.cuda.set_device = lambda device: None
        launch._start(torch.device(device_type), timedelta(seconds=30))
        with Backend("cpu") as backend:
            tensor = put(grid(4), make_mesh((4,), ("x",), ranks=[3, 1, 2, 0]), backend, "x")
            made = connections() - before
            assert "TORCH_GLOO_LAZY_INIT" not in os.environ
            bind({}, backend)
            assert tensor.full_tensor().equal(grid(4))
            dist.barrier()
        return made

    lazy, eager = (
        run(4, functools.partial(job, device_type=kind, port=free_port()), backend=None) for kind in ("cuda", "cpu")
    )
    assert sum(eager[1:]) - sum(lazy[1:]) >= 3 * 2 * 3  # On each rank but the store's host: two groups, three peers.


@pytest.mark.cuda
def test_reshard_and_clipping_on_three_nccl_ranks():
    def job(rank):
        # NCCL lets ranks share a GPU if it takes them for hosts of their own. They then talk over loopback.
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        with Backend("cuda") as backend:
            learners, actors = make_mesh((2,), ("dp",)), make_mesh((2,), ("tp",), ranks=[2, 1])
            wholes = [grid(6001, 6000) / 7, *[grid(5, 3) + number for number in range(20)]]
            tree = {"w": [put(whole, learners, backend, "dp") for whole in wholes], "on the host": grid(3)}
            like = {"w": [put(whole.bfloat16() * 0, actors, backend, None, "tp") for whole in wholes]}
            like["on the host"] = torch.empty(3)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            for _ in range(2):
                fmesh.reshard(tree if rank < 2 else {}, backend, like=like if rank else {}, donate=True, cast=True)
            assert torch.cuda.max_memory_allocated() - before < 130 << 20
            for whole, found in zip(wholes, like["w"], strict=True) if rank else ():
                assert found.to_local().cpu().equal(whole.bfloat16().chunk(2, 1)[2 - rank])
            assert not rank or like["on the host"].equal(grid(3))

            bound = bind(make_mesh((3,), ("x",)), backend)
            grads = [put(grid(7), bound.mesh, backend, "x"), grid(4).cuda().bfloat16()]
            parameters = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad
            fmesh.clip_grad_norm_(parameters, math.inf, bound)  # The group connects in its first call.
            torch.cuda.set_sync_debug_mode("error")
            norms = [fmesh.clip_grad_norm_(parameters, 100, bound, norm_type=order) for order in (1, 2, math.inf)]
            torch.cuda.set_sync_debug_mode("default")
            assert [each.item() for each in norms] == pytest.approx([27, math.sqrt(105), 6])

    run(3, job, limit=150)


@pytest.mark.cuda
def test_a_tensors_row_sums_are_the_same_on_the_gpu():
    def job():
        tensors = [torch.randn(3000, 2001).T, torch.randn(7).bfloat16(), torch.tensor(True)]
        return [row_sums(t.cuda(), torch.device("cuda", 0)).cpu().equal(row_sums(t, t.device)) for t in tensors]

    assert all(alone(job))
