"""The values and gradients of `shard_map`, against the same function on whole tensors in one process."""

import collections
import dataclasses
import enum
import gc
import itertools
import math
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import fmesh
from fmesh import NamedSharding, P, bind, make_mesh, shard_map

from harness import alone, bound_run, grid, put, start_fake
from per_shard import (
    OVER_TUPLES,
    PROGRAMS,
    assert_same_function,
    check_program,
    check_random_program,
    draw,
    placed,
    tensor_parallel,
    whole_mlp,
)

SQUARE = make_mesh((2, 2), ("dp", "tp"))


def adopted(backend):
    backend.adopt(theirs := init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))
    return fmesh.unbind(theirs)


MESHES = {
    "plain": (6, lambda _: make_mesh((2, 3), ("a", "b"))),
    "permuted": (6, lambda _: make_mesh((2, 3), ("a", "b"), ranks=[4, 1, 3, 0, 5, 2])),
    "flattened": (4, lambda _: make_mesh((2, 1, 2), ("x", "a", "y")).flatten(("y", "x"), "b")),
    "sliced": (6, lambda _: make_mesh((3, 2, 1), ("b", "pp", "a"))["a", "b"]),
    "adopted": (4, adopted),
}


@pytest.mark.parametrize("kind", MESHES)
def test_the_usual_kinds_of_parallelism(kind):
    world_size, mesh = MESHES[kind]

    def job(backend):
        bound = bind(mesh(backend), backend)
        for program in PROGRAMS:
            check_program(program, bound, "a", "b")
            check_program(program, bound, "b", "a")

    bound_run(world_size, job)


def test_tuples_of_axes_in_any_order():
    def job(backend):
        bound = bind(make_mesh((2, 1, 3), ("a", "b", "c"), ranks=[5, 0, 1, 4, 2, 3]), backend)
        for program, (outer, *inner) in itertools.product(OVER_TUPLES, ["bac", "bca", "acb"]):
            check_program(program, bound, outer, tuple(inner))
            check_program(program, bound, tuple(inner), outer)

    bound_run(6, job)


@pytest.mark.parametrize(
    ("mesh", "seeds"),
    [
        (make_mesh((2, 2), ("a", "b"), ranks=[2, 0, 3, 1]), range(60)),
        pytest.param(make_mesh((3, 1, 2), ("a", "b", "c")), range(200), marks=pytest.mark.slow),
    ],
)
def test_random_collectives_and_specs(mesh, seeds):
    def job(backend):
        bound = bind(mesh, backend)
        for seed in seeds:
            check_random_program(seed, bound)

    bound_run(mesh.size, job)


def on_the_square(job):
    bound_run(4, lambda backend: job(bind(SQUARE, backend)))


def test_inputs_that_are_sharded_otherwise_get_gradients_sharded_like_themselves():
    def job(bound):
        f, whole, shapes, in_specs, out_specs = tensor_parallel("dp", "tp", 2)
        mapped = shard_map(f, bound, in_specs=in_specs, out_specs=out_specs)
        assert_same_function(mapped, whole, draw(*shapes), bound, [P(None, ("tp", "dp")), P("dp"), P((2, "tp"), "dp")])

        (x,) = draw((4, 2))
        share = (x / 4).requires_grad_()
        partial = DTensor.from_local(share, bound.device_mesh, [Partial(), Partial()])
        partial.retain_grad()
        shard_map(lambda _, x: x.square(), bound, in_specs=P("tp"), out_specs=P("tp"))(partial).sum().backward()
        assert partial.grad.placements == (Replicate(), Replicate())
        torch.testing.assert_close(partial.grad.to_local(), 2 * x)

    on_the_square(job)


def test_a_packed_weight_gives_each_rank_its_part_of_both_halves():
    def gated(x, fused):
        gate, up = (x @ fused).chunk(2, -1)
        return gate.sigmoid() * up

    def job(bound):
        specs = P("dp"), P(None, (2, "tp"))
        mapped = shard_map(lambda _, x, fused: gated(x, fused), bound, in_specs=specs, out_specs=P("dp", "tp"))
        assert_same_function(mapped, gated, draw((4, 3), (3, 8)), bound, specs)
        same = shard_map(lambda _, x: x.sin(), bound, in_specs=specs[1], out_specs=specs[1])
        assert_same_function(same, torch.sin, draw((3, 8)), bound, [P("tp")])

    on_the_square(job)


def test_the_last_psum_costs_no_collective_in_the_backward_unless_its_result_is_used_again():
    def again(axes, x, up, down):
        y = axes.psum(whole_mlp(x, up, down), "tp")
        return y, (y * x.sum(-1, keepdim=True))[None] * up.sum()

    def whole_again(x, up, down):
        y = whole_mlp(x, up, down)
        return y, torch.stack([y * x.sum(-1, keepdim=True) * half.sum() for half in up.chunk(2, 1)])

    def job(bound):
        f, _, shapes, in_specs, out_specs = tensor_parallel("dp", "tp", 2)
        y = shard_map(f, bound, in_specs=in_specs, out_specs=out_specs)(*placed(draw(*shapes), bound, in_specs))
        y.backward(torch.ones_like(y), retain_graph=True)  # The ranks compare each new kind of collective.
        with CommDebugMode() as calls:
            y.backward(torch.ones_like(y))
        assert calls.get_total_counts() == 2  # One sum along each axis, for the inputs that it replicates.
        mapped = shard_map(again, bound, in_specs=in_specs, out_specs=(P("dp"), P("tp", "dp")))
        assert_same_function(mapped, whole_again, draw(*shapes), bound, in_specs)

    on_the_square(job)


def test_outputs_and_results_that_nobody_uses_spoil_no_gradient():
    def f(axes, x, unused):
        axes.psum(x.sqrt(), "tp")
        return x.square(), axes.pmean(x.sqrt().sum(), ("dp", "tp")), axes.psum(x > 0, "tp")

    def job(bound):
        x, unused = placed([grid(4, 2, dtype=torch.float64)] * 2, bound, [P("dp", "tp"), P()])
        outputs = shard_map(f, bound, in_specs=(P("dp", "tp"), P()), out_specs=(P("dp", "tp"), P(), P("dp")))(x, unused)
        outputs[0].sum().backward()
        assert x.grad.full_tensor().equal(2 * grid(4, 2, dtype=torch.float64)) and not unused.grad.to_local().any()
        assert outputs[2].full_tensor().flatten().tolist() == [1, 2, 2, 2]

    on_the_square(job)


def test_gradients_and_outputs_have_memory_of_their_own():
    def job(bound):
        both = P("dp", "tp")
        a, b = placed(draw((4, 4), (4, 4)), bound, [both] * 2)
        add, seed = shard_map(lambda _, a, b: a + b, bound, in_specs=both, out_specs=both), torch.ones_like(a)
        for _ in range(3):
            add(a, b).backward(seed)
        assert [each.to_local().unique().tolist() for each in (a.grad, b.grad, seed)] == [[3], [3], [1]]

        tanh = shard_map(lambda _, x: x.tanh(), bound, in_specs=both, out_specs=both)
        assert_same_function(lambda x: tanh(x).add_(1), lambda x: x.tanh() + 1, draw((4, 4)), bound, [both])

        def looked_up(table):
            return nn.functional.embedding(torch.tensor([0, 2, 2]), table, sparse=True)

        mapped = shard_map(lambda _, table: looked_up(table), bound, in_specs=P(None, "tp"), out_specs=P(None, "tp"))
        assert_same_function(mapped, lambda table: table[[0, 2, 2]], draw((3, 4)), bound, [P()])

    on_the_square(job)


def test_pmean_in_float16_neither_overflows_nor_underflows():
    def job(bound):
        whole = torch.tensor([1.2e-7, 60000.0]).half()
        mean = shard_map(lambda axes, x: axes.pmean(x, ("dp", "tp")), bound, in_specs=P(), out_specs=P())
        assert mean(put(whole, SQUARE, bound.backend)).to_local().equal(whole)

    on_the_square(job)


def test_pmax_keeps_a_nan_and_shares_the_gradient_of_a_tie():
    def job(bound):
        mapped = shard_map(lambda axes, x: axes.pmax(x, ("tp", "dp")), bound, in_specs=P(("dp", "tp")), out_specs=P())
        ties = torch.tensor([[1.0, 5, -math.inf], [1, 2, -math.inf], [0, 5, -math.inf], [1, 0, -1]]).double()
        assert_same_function(mapped, lambda x: x.amax(0, keepdim=True), [ties], bound, [P()])
        assert mapped(put(torch.eye(4) / (1 - torch.eye(4)) * 0, SQUARE, bound.backend)).to_local().isnan().all()
        assert mapped(put(grid(4, dtype=torch.int64), SQUARE, bound.backend)).item() == 3

    on_the_square(job)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.complex64, torch.bool])
def test_other_dtypes_and_strides(dtype):
    def f(axes, x):
        x = x.mT.conj()
        swapped = axes.ppermute(axes.all_to_all(x, "tp", 0, 1), "dp", [(0, 1), (1, 0)])
        return axes.all_gather(x, "tp", 1), axes.psum(x, "tp"), axes.all_gather(swapped, "tp")

    def job(bound):
        whole = (grid(4, 4) % 5 * (1 + 1j if dtype.is_complex else 1)).to(dtype)
        found = shard_map(f, bound, in_specs=P("tp"), out_specs=P())(put(whole, SQUARE, bound.backend))
        turned = whole.mT.conj()
        for ours, theirs in zip(found, [turned, sum(turned.chunk(2, 1)), turned], strict=True):
            assert ours.to_local().equal(theirs)

    on_the_square(job)


@dataclasses.dataclass(frozen=True)
class Layer:
    weights: dict
    activation: object = torch.tanh


Result = collections.namedtuple("Result", "y ranks note")
Axis = enum.Enum("Axis", {"DP": "dp", "TP": "tp"}, type=str)


def test_trees_prefixes_keywords_and_leaves_that_are_no_dtensors():
    def f(axes, layer, x, offset, *, scale=1):
        y = axes.psum(layer.activation(x @ layer.weights["up"]) @ layer.weights["down"], Axis.TP) * scale + offset
        return {"result": Result(y, axes.size((Axis.DP, "tp")), None)}

    def job(bound):
        specs = (Layer({"down": P("tp"), "up": NamedSharding(SQUARE, P(None, "tp"))}, None), P("dp"), None)
        mapped = shard_map(f, bound, in_specs=specs, out_specs=P("dp"))

        def call(x, up, down):
            result = mapped(Layer({"up": up, "down": down}), offset=torch.ones(3), x=x, scale=2)["result"]
            assert type(result) is Result and result[1:] == (4, None)
            return result.y

        wholes = draw((4, 3), (3, 4), (4, 3))
        assert_same_function(call, lambda x, up, down: 2 * (x @ up).tanh() @ down + 1, wholes, bound, [P()] * 3)
        places = shard_map(
            lambda axes: torch.tensor([axes.index(("tp", "dp"))]), bound, in_specs=(), out_specs=P(("dp", "tp"))
        )
        assert places().full_tensor().tolist() == [0, 2, 1, 3]

    on_the_square(job)


def test_a_module_runs_on_its_parameters_as_arguments():
    def job(bound):
        net = nn.Linear(3, 2).double()

        def whole(weight, bias, x):
            return torch.func.functional_call(net, {"weight": weight, "bias": bias}, x).square().mean()

        specs = P(), P(), P(("dp", "tp"))
        mapped = shard_map(
            lambda axes, *each: axes.pmean(whole(*each), ("dp", "tp")), bound, in_specs=specs, out_specs=P()
        )
        assert_same_function(mapped, whole, draw((2, 3), (2,), (8, 3)), bound, specs)

    on_the_square(job)


def test_activation_checkpointing_inside_and_around_even_where_a_rank_ignores_the_result():
    def job(bound):
        kept = []

        def f(axes, x):
            def layer(x):
                kept.append(weakref.ref(axes))
                return axes.psum(axes.psum(x.sin(), "tp").sin(), "dp").sin()

            y = checkpoint(layer, x, use_reentrant=False)
            return y if axes.index("tp") else x.cos()

        def whole(x):
            y = sum(sum(row.sin().chunk(2, 1)).sin() for row in x.chunk(2)).sin()
            return torch.cat([x[:, :2].cos(), torch.cat([y, y])], 1)

        mapped = shard_map(f, bound, in_specs=P("dp", "tp"), out_specs=P("dp", "tp"))
        for call in (mapped, lambda x: checkpoint(mapped, x, use_reentrant=False)):
            assert_same_function(call, whole, draw((4, 4)), bound, [P("dp", "tp")])
        mapped(*placed(draw((4, 4)), bound, [P()]))
        gc.collect()
        assert not any(each() for each in kept)

    on_the_square(job)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    def job(bound):
        f, whole, shapes, in_specs, out_specs = tensor_parallel("dp", "tp", 2)
        with mode():
            found = shard_map(f, bound, in_specs=in_specs, out_specs=out_specs)(
                *placed(draw(*shapes), bound, [P()] * 3)
            )
            assert not found.requires_grad
            torch.testing.assert_close(found.full_tensor(), whole(*draw(*shapes)))

    on_the_square(job)


def test_on_one_rank_and_on_fake_ranks():
    def job():
        with fmesh.Backend("cpu") as backend:
            for program in PROGRAMS:
                check_program(program, bind(make_mesh((1, 1), ("a", "b")), backend), "a", "b")
        start_fake(4096, rank=70)
        bound = bind(make_mesh((512, 8), ("dp", "tp")), fmesh.Backend("cpu"))
        x = put(torch.empty(1024, 16, device="meta"), bound.mesh, bound.backend, "dp", "tp")
        gathered = shard_map(
            lambda axes, x: axes.all_gather(x, "tp", 1), bound, in_specs=P("dp", "tp"), out_specs=P("dp")
        )
        assert gathered(x).to_local().shape == (2, 16)

    alone(job)
