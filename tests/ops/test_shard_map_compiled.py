"""`shard_map` and `with_sharding_constraint` under `torch.compile`, against whole tensors in one process."""

import dataclasses
import functools
import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

import fmesh
from fmesh import BindError, P, bind, make_mesh, shard_map, with_sharding_constraint

from harness import TORCH, bound_run, grid, message_of, put, run, same_on_all
from per_shard import (
    PROGRAMS,
    assert_same_function,
    check_program,
    check_random_program,
    draw,
    pipeline,
    ring_attention,
    tensor_parallel,
    whole_mlp,
)

SQUARE = make_mesh((2, 2), ("dp", "tp"), ranks=[1, 3, 0, 2])
BOTH = P("dp", "tp")
slow = pytest.mark.slow
traced = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
each_compiler = pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=slow)])


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))


def on_the_square(job):
    return bound_run(4, lambda backend: job(bind(SQUARE, backend)), limit=400)


@slow
def test_the_usual_kinds_of_parallelism():
    def job(bound):
        for program in PROGRAMS:
            torch.compiler.reset()
            check_program(program, bound, "dp", "tp", traced)

    on_the_square(job)


@slow
def test_inductor_keeps_the_collectives_whose_results_a_rank_ignores():
    def job(backend):
        bound = bind(make_mesh((1, 2), ("dp", "tp")), backend)
        for program in (tensor_parallel, pipeline, ring_attention):
            check_program(program, bound, "dp", "tp", functools.partial(torch.compile, fullgraph=True))

    bound_run(2, job, limit=500)


@slow
def test_random_collectives_and_specs():
    def job(bound):
        for seed in range(8):
            torch.compiler.reset()
            check_random_program(seed, bound, traced)

    on_the_square(job)


@dataclasses.dataclass(frozen=True)
class Weights:
    up: object
    down: object


def test_a_whole_step_with_its_specs_its_mapping_and_a_constraint():
    def mlp(axes, x, weights):
        return {
            "y": axes.psum(checkpoint(layer, axes, x, weights, use_reentrant=False), "tp"),
            "count": axes.size("tp"),
        }

    def layer(axes, x, weights):
        return whole_mlp(x, axes.all_gather(weights.up, "dp"), weights.down)

    def job(bound):
        def step(x, up, down):
            specs = P("dp"), Weights(BOTH, bound.mesh.sharding("tp"))
            found = shard_map(mlp, bound, in_specs=specs, out_specs=P("dp"))(x, weights=Weights(up, down))
            return with_sharding_constraint(found["y"] * found["count"], P(None, ("tp", "dp")))

        wholes = draw((4, 4), (4, 6), (6, 5))
        assert_same_function(traced(step), lambda *each: 2 * whole_mlp(*each), wholes, bound, [P("tp"), BOTH, P()])

    on_the_square(job)


def test_a_compiled_function_inside_an_eager_call_and_a_slice_that_torch_made():
    def job(backend):
        bound = bind(make_mesh((1, 2), ("dp", "tp")), backend)
        f, whole, shapes, in_specs, out_specs = pipeline("dp", "tp", 2)
        mapped = shard_map(traced(f), bound, in_specs=in_specs, out_specs=out_specs)
        assert_same_function(mapped, whole, draw(*shapes), bound, in_specs)

        x = DTensor.from_local(grid(2), bound.device_mesh["tp"], [Shard(0)]).requires_grad_()
        total = traced(shard_map(lambda axes, x: axes.psum(x * x, "tp"), bound["tp"], in_specs=P("tp"), out_specs=P()))
        total(x).sum().backward()
        assert x.grad.to_local().equal(2 * grid(2))

    bound_run(2, job)


@each_compiler
def test_a_forgotten_psum_is_found_in_every_call(compiler):
    def job(backend):
        bound, found = bind(make_mesh((2,), ("tp",)), backend), []
        x = put(grid(4), bound.mesh, backend, "tp")
        for f in (lambda _, x: x * 2, lambda axes, x: axes.psum(x, "tp").add_(x)):
            mapped = traced(shard_map(f, bound, in_specs=P("tp"), out_specs=P()), backend=compiler)
            for needs_gradient in (False, True):
                mapped((x * 0).requires_grad_(needs_gradient))
                found.append(message_of(BindError, mapped, (x * 1).requires_grad_(needs_gradient)))
        return found

    assert all("differs along 'tp'" in each for each in same_on_all(bound_run(2, job, limit=400)))


def test_mistakes_are_refused_while_tracing():
    def job(backend):
        bound, scale = bind(make_mesh((2,), ("tp",)), backend), torch.ones(1, requires_grad=True)
        x = put(grid(6), bound.mesh, backend, "tp")
        for text, f in [
            ("no axis 'tpp'", lambda axes, x: axes.psum(x, "tpp")),
            ("does not divide", lambda axes, x: axes.psum_scatter(x, "tp")),
            ("Pass it as an argument", lambda _, x: x * scale),
            (
                "was refused" if backend.rank else "as an argument",
                lambda axes, x: x * (1 if axes.index("tp") else scale),
            ),
            ("in place", lambda _, x: x.add_(1)),
        ]:
            assert text in message_of(Exception, traced(shard_map(f, bound, in_specs=P("tp"), out_specs=P("tp"))), x)

    bound_run(2, job)


@slow
def test_a_graph_is_reused_for_an_equal_mesh_and_never_for_other_groups():
    def step(x, bound):
        def f(axes, x):
            return axes.psum(x, "tp") + axes.index("tp")

        return shard_map(f, bound, in_specs=BOTH, out_specs=BOTH)(x)

    def job(rank):
        counter = CompileCounterWithBackend("aot_eager")
        compiled, plain = traced(step, backend=counter), make_mesh((2, 2), ("dp", "tp"))
        turned = plain.flatten(("tp", "dp"), "all").unflatten("all", (2, 2), ("dp", "tp"))
        for _ in range(2):
            with fmesh.Backend("cpu") as backend:
                for mesh in (plain, turned, make_mesh((1, 4), ("dp", "tp"))):
                    before, x = counter.frame_count, put(grid(4, 4), mesh, backend, "dp", "tp")
                    for _ in range(2):
                        bound = bind(mesh, backend)
                        assert compiled(x, bound).to_local().equal(step(x, bound).to_local())
                    assert counter.frame_count == before + 1
                torch.distributed.barrier()
        assert "closed" in message_of(Exception, compiled, x, bound)

    run(4, job, limit=400)


@slow
def test_other_shapes_many_functions_and_a_break_in_the_graph():
    def job(backend):
        bound = bind(make_mesh((1, 2), ("dp", "tp")), backend)
        f, whole, _, in_specs, out_specs = tensor_parallel("dp", "tp", 2)
        compiler = "aot_eager" if TORCH >= (2, 13) else "inductor"
        mapped = traced(shard_map(f, bound, in_specs=in_specs, out_specs=out_specs), backend=compiler)
        for rows in (4, 6, 10):
            assert_same_function(mapped, whole, draw((rows, 3), (3, 4), (4, 3)), bound, in_specs)

        x = put(grid(2), bound.mesh, backend)
        for number in range(10):
            own = shard_map(eval(f"lambda _, x: x + {number}"), bound, in_specs=P(), out_specs=P())
            assert traced(own, backend="eager")(x).to_local()[0] == number

        def broken(axes, x):
            y = axes.psum(x.sin() * scale, "tp")
            torch._dynamo.graph_break()
            return y.cos() if axes.index("tp") else x

        def whole_broken(x):
            return torch.cat([x[:2], sum(x.sin().chunk(2)).cos()])

        mapped, scale = traced(shard_map(broken, bound, in_specs=P("tp"), out_specs=P("tp")), fullgraph=False), 1
        assert_same_function(mapped, whole_broken, draw((4,)), bound, [P("tp")])
        scale = torch.ones(1, requires_grad=True)
        assert "Pass it as an argument" in message_of(Exception, mapped, put(grid(4), bound.mesh, backend))

    bound_run(2, job, limit=400)


@slow
def test_a_constraint_between_uneven_shardings():
    def job(bound):
        specs = [P(), P("dp", "tp"), P(("dp", "tp")), P(("tp", "dp")), P(None, "dp")]
        for source, target in itertools.pairwise(specs):
            constrained = traced(lambda x, spec=target: with_sharding_constraint(x, spec))
            assert_same_function(constrained, torch.clone, draw((7, 5)), bound, [source])

    on_the_square(job)
