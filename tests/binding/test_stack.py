"""torch's parallelisms on fmesh's meshes, each against one process or torch's own mesh."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial

from fmesh import Backend, GroupOptions, bind, make_mesh

from harness import TORCH, bound_run, grid, put, run
from models import MLP, assert_like_one_process, batch, parallel, train, weights

SQUARE = make_mesh((2, 2), ("dp", "tp"))
CUBE = make_mesh((2, 2, 2), ("a", "tp", "c"))


def test_ddp():
    def job(backend):
        bound = bind(SQUARE, backend)
        model = nn.parallel.DistributedDataParallel(MLP(), process_group=bound.group("dp"))
        assert_like_one_process(model, train(model, part=(bound.coordinate["dp"], 2)))
        model = nn.parallel.DistributedDataParallel(
            MLP(), device_mesh=bind(make_mesh((4,), ("dp",)), backend).device_mesh
        )
        assert_like_one_process(model, train(model, part=(backend.rank, 4)))

    bound_run(4, job)


LAYOUTS = {
    "FSDP2": (make_mesh((3,), ("dp",)), "dp", None),
    "HSDP": (make_mesh((2, 2), ("replica", "dp")), ("replica", "dp"), None),
    "FSDP2 + TP": (SQUARE, "dp", "tp"),
    "FSDP2 of size 1 + TP": (make_mesh((1, 4), ("dp", "tp")), "dp", "tp"),
    "FSDP2 + TP of size 1": (make_mesh((4, 1), ("dp", "tp")), "dp", "tp"),
    "HSDP + TP in a view": (make_mesh((4,), ("w",)).unflatten("w", (1, 2, 2), ("r", "dp", "tp")), ("r", "dp"), "tp"),
    "permuted ranks": (make_mesh((2, 2), ("dp", "tp"), ranks=[[3, 1], [2, 0]]), "dp", "tp"),
    "FSDP2 on a flattened axis": (SQUARE.flatten(("tp", "dp"), "flat"), "flat", None),
    # torch's own mesh raises KeyError when it clips the gradients of these two.
    "FSDP2 inside TP": (make_mesh((2, 2), ("tp", "dp")), "dp", "tp"),
    "TP between flattened axes": (CUBE.flatten(("a", "c"), "dp"), "dp", "tp"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_training_matches_one_process(name):
    mesh, dp_axes, tp_axis = LAYOUTS[name]

    def job(backend):
        dp = bind(mesh[dp_axes], backend)
        tp = tp_axis and bind(mesh[tp_axis], backend).device_mesh
        model = parallel(MLP(), dp.device_mesh, tp)
        part = dp.mesh.ranks(backend.rank).index(backend.rank), dp.mesh.size
        assert_like_one_process(model, train(model, part=part))

    bound_run(mesh.size, job)


def test_merged_collectives_on_a_reordered_mesh():
    def job(backend):
        device_mesh = bind(SQUARE["tp", "dp"], backend).device_mesh
        assert DTensor.from_local(torch.tensor(backend.rank), device_mesh, [Partial()] * 2).full_tensor() == 6

    bound_run(4, job)


def test_pipeline_stages_under_fsdp2():
    mesh = make_mesh((2, 2), ("pp", "dp"))

    def job(backend):
        stage, part = mesh.coordinate(backend.rank).values()
        pp, dp = bind([mesh["pp"], mesh.select("pp", stage)], backend)
        model = parallel(MLP(stage), dp.device_mesh)
        shapes = {
            "input_args": torch.zeros(3, 5, requires_grad=stage > 0),
            "output_args": torch.zeros(3, 5, requires_grad=True),
        }
        schedule = ScheduleGPipe(
            PipelineStage(model, stage, 2, backend.device, group=pp.group(), **shapes), 2, nn.MSELoss()
        )
        x, y = batch(0)
        schedule.step(target=y.chunk(2)[part]) if stage else schedule.step(x.chunk(2)[part])
        single = nn.Sequential(MLP(0), MLP(1))
        nn.functional.mse_loss(single(x), y).backward()
        torch.testing.assert_close(model.up.weight.grad.full_tensor(), single[stage].up.weight.grad)

    bound_run(4, job)


def test_an_expert_view_beside_a_dense_view():
    world = make_mesh((4,), ("world",))

    def job(backend):
        dense, sparse = bind([world, world.unflatten("world", (2, 2), ("edp", "ep"))], backend)
        shared = parallel(MLP(0), dense.device_mesh)
        expert = parallel(MLP(1 + sparse.coordinate["ep"]), sparse["edp"].device_mesh)
        tokens = shared(batch(backend.rank)[0])
        arrived = funcol.all_to_all_single_autograd(tokens, None, None, sparse.group("ep"))
        expert(arrived + 0).square().sum().backward()

        single, experts = MLP(0), [MLP(1), MLP(2)]
        for rank in range(4):
            halves = single(batch(rank)[0]).chunk(2)
            sum(each(half).square().sum() for each, half in zip(experts, halves, strict=True)).backward()
        torch.testing.assert_close(shared.up.weight.grad.full_tensor() * 4, single.up.weight.grad)
        torch.testing.assert_close(expert.up.weight.grad.full_tensor() * 2, experts[backend.rank % 2].up.weight.grad)

    bound_run(4, job)


def test_torchs_distributed_checkpoint(tmp_path):
    def job(backend):
        bound = bind(SQUARE, backend)
        dcp.save(parallel(MLP(), bound["dp"].device_mesh, bound["tp"].device_mesh).state_dict(), checkpoint_id=tmp_path)
        model = parallel(MLP(1), bind(SQUARE.flatten(), backend).device_mesh)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        torch.testing.assert_close(weights(model), weights(MLP()))

    bound_run(4, job)


@pytest.mark.slow
def test_compile_with_fullgraph():
    def job(backend):
        bound = bind(SQUARE, backend)
        model = parallel(MLP(), tp=bound["tp"].device_mesh)
        if TORCH < (2, 13):
            model(batch(0)[0])  # 2.11 cannot trace a TP module that has never run, on its own mesh either.
        model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
        parallel(model, bound["dp"].device_mesh)
        assert_like_one_process(model, train(model, part=(bound.coordinate["dp"], 2)))

        device_mesh = bound.device_mesh

        @torch.compile(backend="aot_eager", fullgraph=True)
        def total(x):
            return funcol.all_reduce(x, "sum", device_mesh["tp"]) + funcol.all_reduce(
                x, "sum", device_mesh.get_group("dp")
            )

        expected = sum(SQUARE["tp"].ranks(backend.rank) + SQUARE["dp"].ranks(backend.rank))
        assert total(torch.tensor([backend.rank])).item() == expected

    bound_run(4, job)


@pytest.mark.slow
def test_inductors_disk_cache_serves_no_stale_group(tmp_path):
    def job_with(options):
        def job(rank):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
            with Backend("cpu", options=options) as backend:
                tensor = put(grid(4), make_mesh((2,), ("x",), ranks=[1, 0]), backend, "x")
                # Without its probe of the processor's vector units, Inductor needs no C++ compiler here.
                with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
                    assert torch.compile(lambda x: x.full_tensor(), fullgraph=True)(tensor).equal(grid(4))
                dist.barrier()

        return job

    for options in ({}, {"x": GroupOptions(dedicated=True)}):
        run(2, job_with(options), limit=240)
