"""`clip_grad_norm_` beside torch's in one process."""

import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard

import fmesh
from fmesh import BindError, bind, clip_grad_norm_, make_mesh
from fmesh._job.session import Session

from harness import bound_run, grid, message_of, put
from models import MLP, batch, parallel

NORMS = [1.0, 2.0, math.inf]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check(own, single, mesh, **options):
    """`own` are this rank's parameters by name, and `single` all of them, whole. Each norm clips further."""
    for norm_type in NORMS:
        limit = 0.5 * nn.utils.get_total_norm([p.grad for p in single.values() if p.grad is not None], norm_type).item()
        expected = nn.utils.clip_grad_norm_(single.values(), limit, norm_type)
        with (
            mock.patch.object(Session, "step", side_effect=AssertionError("it used the store")),
            mock.patch.multiple(torch.Tensor, item=None, tolist=None, __bool__=None, __float__=None),
        ):
            found = clip_grad_norm_(own.values(), limit, mesh, norm_type=norm_type, **options)
        torch.testing.assert_close(found, expected)
        for name, parameter in own.items():
            torch.testing.assert_close(whole(parameter.grad), single[name].grad)


def two_layers():
    return nn.Sequential(MLP(0, hidden=7), nn.LayerNorm(5), MLP(1))


def backward(model, part=(0, 1)):
    x, y = (each.chunk(part[1])[part[0]] for each in batch(0))
    nn.functional.mse_loss(model(x), y).backward()
    return dict(model.named_parameters())


@pytest.mark.parametrize("setup", ["FSDP2 over some TP", "HSDP", "DDP"])
def test_real_models(setup):
    def job(backend):
        bound, model = bind(make_mesh((3, 2), ("dp", "tp"), ranks=[4, 1, 0, 5, 2, 3]), backend), two_layers()
        part = backend.rank, 6
        if setup == "DDP":
            model.forward = nn.parallel.DistributedDataParallel(nn.Sequential(*model)).forward
        elif setup == "HSDP":
            fully_shard(model, mesh=bound.device_mesh)
        else:
            parallel(model[2], tp=bound["tp"].device_mesh)
            fully_shard(model, mesh=bound["dp"].device_mesh)
            part = bound.axis_index("dp"), 3
        check(backward(model, part), backward(two_layers()), bound)

    bound_run(6, job)


def with_grad(grad):
    parameter = nn.Parameter(torch.empty_like(grad))
    parameter.grad = grad
    return parameter


def test_experts_on_another_view_partial_and_missing_gradients_and_empty_shards():
    dense = make_mesh((3, 2), ("dp", "tp"))
    experts = dense.flatten().unflatten("dp_tp", (2, 3), ("rest", "ep"))

    def job(backend):
        bound, _ = bind((dense, experts), backend)
        wholes = {"dense": grid(7, 3), "experts": -grid(3, 4), "few": grid(1) + 30, "plain": grid(4), "packed": grid(8)}
        grads = {
            "dense": put(wholes["dense"], dense, backend, ("tp", "dp")),
            "experts": put(wholes["experts"], experts["ep"], backend, "ep"),
            "few": put(wholes["few"], dense, backend, "dp"),
            "plain": wholes["plain"].clone(),
            "packed": put(wholes["packed"], dense, backend, (2, "tp")),
        }
        dp, tp = bound.axis_index("dp"), bound.axis_index("tp")
        for op, value in (("sum", 3 * grid(4) - 30), ("avg", grid(4) - 10)):
            local = (grid(4) - 10 * dp).chunk(2)[tp]
            grads[op], wholes[op] = DTensor.from_local(local, bound.device_mesh, [Partial(op), Shard(0)]), value
        own, single = ({name: with_grad(grad) for name, grad in each.items()} for each in (grads, wholes))
        for each in (own, single):
            each["frozen"] = nn.Parameter(torch.ones(2))
        check(own, single, bound)
        torch.testing.assert_close(clip_grad_norm_([own["plain"]] * 2, 1e9, bound), single["plain"].grad.norm())

    bound_run(6, job)


def test_pipeline_stages_on_slices_on_meshes_of_their_own_and_with_no_gradient():
    mesh = make_mesh((3, 2), ("pp", "dp"))

    def job(backend):
        bound = bind(mesh, backend)
        stage = bound.axis_index("pp")
        single = {
            f"{n}.{kind}": with_grad(grid(5) - 3 * n - len(kind)) for n in (0, 1) for kind in ("plain", "sharded")
        }
        sharded = put(grid(5) - 3 * stage - 7, mesh["dp"] if stage == 0 else mesh.select("pp", stage), backend, "dp")
        own = {f"{stage}.plain": with_grad(grid(5) - 3 * stage - 5), f"{stage}.sharded": with_grad(sharded)}
        check(own if stage < 2 else {}, single, bound, distinct="pp")
        if stage:
            assert "`distinct`" in message_of(BindError, clip_grad_norm_, own.values(), 1.0, bound)
        else:
            assert clip_grad_norm_(own.values(), 1.0, bound).isnan()

    bound_run(6, job)


def test_not_a_number_low_precision_sparse_gradients_and_bad_arguments():
    mesh = make_mesh((2, 2), ("dp", "tp"))

    def job(backend):
        bound, first = bind([mesh, mesh.select("dp", 0)], backend)
        for norm_type in NORMS:
            for odd in range(4):
                values = grid(4).index_fill(0, torch.tensor(odd), math.nan)
                assert clip_grad_norm_(
                    with_grad(put(values, mesh, backend, ("dp", "tp"))), 1, bound, norm_type=norm_type
                ).isnan()
            assert clip_grad_norm_([], 1.0, bound, norm_type=norm_type) == 0
        half, sparse = with_grad(torch.full((100,), 6e4).half()), nn.Parameter(torch.zeros(3))
        assert clip_grad_norm_(half, math.inf, bound).item() == pytest.approx(6e5) and half.grad[0] == 6e4
        clip_grad_norm_(half, 1e-3, bound)
        assert half.grad.float().norm().item() == pytest.approx(1e-3, rel=1e-2)
        sparse.grad = torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 4.0], (3,))
        assert clip_grad_norm_(sparse, 1.0, bound) == 5
        torch.testing.assert_close(sparse.grad.to_dense(), torch.tensor([0.6, 0, 0.8]))

        split = with_grad(put(grid(4), mesh, backend, "tp"))
        assert "must span" in message_of(BindError, clip_grad_norm_, split, 1.0, bound["dp"])
        assert "BoundMesh" in message_of(TypeError, clip_grad_norm_, split, 1.0, bound.device_mesh)
        assert "model.parameters()" in message_of(TypeError, clip_grad_norm_, MLP().named_parameters(), 1.0, bound)
        assert "no axis 'pp'" in message_of(fmesh.AxisError, clip_grad_norm_, split, 1.0, bound, distinct="pp")
        assert "positive" in message_of(ValueError, clip_grad_norm_, split, 1.0, bound, norm_type=0)
        partial = with_grad(DTensor.from_local(torch.ones(8), bound.device_mesh, [Partial()] * 2))
        if backend.rank == 1:
            assert "'odd'" in message_of(TypeError, clip_grad_norm_, ["odd", partial], 1.0, bound)
        else:
            assert clip_grad_norm_([partial], 1.0, bound).isnan()
        assert partial.grad.to_local().equal(torch.ones(8))
        if first.coordinate is None:
            assert "outside" in message_of(BindError, clip_grad_norm_, [], 1.0, first)

    bound_run(4, job)
