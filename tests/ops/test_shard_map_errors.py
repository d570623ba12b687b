"""What `shard_map` refuses, when, and on which ranks."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import fmesh
from fmesh import AxisError, BindError, LayoutError, NamedSharding, P, TreeError, bind, make_mesh, shard_map
from fmesh._ops import output_checks
from fmesh._tensors.fingerprints import sum_of_rows

from harness import bound_run, grid, message_of, put, run, same_on_all

SQUARE = make_mesh((2, 2), ("dp", "tp"))
BOTH = P("dp", "tp")


def refusal(error, bound, f, *inputs, in_specs=BOTH, out_specs=BOTH):
    return message_of(error, shard_map(f, bound, in_specs=in_specs, out_specs=out_specs), *inputs)


def on_the_square(job):
    def with_input(backend):
        return job(bind(SQUARE, backend), put(grid(4, 4), SQUARE, backend, "dp", "tp").requires_grad_())

    return bound_run(4, with_input)


def added_in_place(axes, x):
    return axes.psum(x, "tp").add_(x)


def added_without_autograd(axes, x):
    y = axes.psum(x, "tp")
    with torch.no_grad():
        return y.add_(x)


def summed_on_one_rank(axes, x):
    y = axes.psum(x, "tp")
    return y if torch.distributed.get_rank() % 2 else x * 1


def two_sums(axes, x):
    return [axes.psum(x, "tp"), axes.psum(2 * x, "tp")][torch.distributed.get_rank() % 2]


UNEQUAL_ALONG_TP = [
    lambda axes, x: x.sum(1),
    lambda axes, x: axes.psum(x, "dp"),
    lambda axes, x: axes.psum(x, "tp") + 1e-4 * x,
    lambda axes, x: x * axes.index("dp"),
    lambda axes, x: torch.arange(2).roll(axes.index("tp")),
    added_in_place,
    added_without_autograd,
    summed_on_one_rank,
    two_sums,
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_forgotten_psum_is_an_error_on_every_rank_that_names_the_axis(mode):
    def job(bound, x):
        with mode():
            return [refusal(BindError, bound, f, x, out_specs=P("dp")) for f in UNEQUAL_ALONG_TP]

    for found in same_on_all(on_the_square(job)):
        assert "the output under P('dp') differs along 'tp' of mesh (dp=2, tp=2)" in found and "psum(x, 'tp')" in found


def test_the_error_names_the_output_and_all_its_axes_and_the_next_call_works():
    def job(bound, x):
        def f(axes, x):
            return {"sound": [axes.psum(x, ("dp", "tp"))] * 3, "loss": x.sum()}

        found = refusal(BindError, bound, f, x, out_specs=P())
        half = refusal(BindError, bound, lambda axes, x: axes.pmean(x, "tp"), x, out_specs=P())
        many = refusal(BindError, bound, lambda _, x: [x.new_ones(1)] * 40 + [x], x, out_specs=P())
        assert shard_map(lambda _, x: x, bound, in_specs=BOTH, out_specs=BOTH)(x).full_tensor().equal(grid(4, 4))
        return found, half, many

    found, half, many = same_on_all(on_the_square(job))
    assert "output 'loss' under P() differs along ('dp', 'tp')" in found
    assert "differs along 'dp' of" in half and "output '40'" in many


def test_every_call_is_checked_even_after_zeros():
    def job(bound, x):
        forgetful = shard_map(lambda _, x: x.sum(1), bound, in_specs=BOTH, out_specs=P("dp"))
        for _ in range(3):
            forgetful(x * 0)
        return message_of(BindError, forgetful, x)

    assert "along 'tp'" in same_on_all(on_the_square(job))


def test_on_a_device_that_must_be_waited_for_the_error_is_at_most_one_call_late():
    def job(rank):
        backend = fmesh.Backend("cpu")
        bound, x = bind(SQUARE, backend), put(grid(4, 4), SQUARE, backend, "dp", "tp")
        forgetful = shard_map(lambda _, x: x.sum(1), bound, in_specs=BOTH, out_specs=P("dp"))
        other = shard_map(lambda _, x: x, bound, in_specs=BOTH, out_specs=BOTH)
        with mock.patch.object(output_checks, "costs_a_wait", lambda device: True):
            found = [message_of(BindError, forgetful, x)]
            for following in (lambda: forgetful(x * 0), lambda: other(x), backend.close):
                forgetful(x * 0), forgetful(x * 0), forgetful(x)
                torch.distributed.barrier()
                found.append(message_of(BindError, following))
        return found

    assert all("along 'tp'" in each for each in same_on_all(run(4, job)))


def test_the_digest_for_a_gpu_sees_signs_order_and_zeros():
    rows = grid(3, 4096) + 1
    found = [sum_of_rows(each, rows.device).item() for each in (rows, -rows, rows.flip(0), rows.flip(1), rows * 0)]
    assert len({0, *found}) == 6 and sum_of_rows(rows.T.contiguous().T, rows.device) == found[0]


def test_blocks_of_different_shapes_and_numbers_that_differ_are_errors():
    def job(bound, x):
        mistakes = [
            lambda _, x: x[x > 4][None],
            lambda axes, x: x.double() if axes.index("dp") else x,
            lambda axes, x: [x] * (1 + axes.index("tp")),
            lambda _, x: (x, x.sum().item()),
        ]
        return [refusal(BindError, bound, f, x) for f in mistakes]

    assert all("the same shapes and dtypes" in each for each in same_on_all(on_the_square(job)))


def test_ranks_may_reach_equal_values_by_different_paths():
    def f(axes, x):
        y = axes.psum(x, "tp")
        return y.clone() if axes.index("tp") else y

    def job(bound, x):
        shard_map(f, bound, in_specs=BOTH, out_specs=P("dp"))(x).sum().backward()
        assert x.grad.full_tensor().equal(torch.ones(4, 4))

    on_the_square(job)


def test_what_does_not_fit_is_refused_before_any_collective():
    def job(bound, x):
        def summing(axes, *blocks):
            return axes.psum(blocks[0], "tp")

        other = make_mesh((4,), ("dp",))
        odd, elsewhere = put(grid(3, 4), SQUARE, bound.backend), put(grid(4), other, bound.backend)
        with CommDebugMode() as calls:
            for error, text, inputs, in_specs, out_specs in [
                (LayoutError, "dim 0 of argument '1', of shape (3, 4), does not divide by 2", (x, odd), P("tp"), P()),
                (LayoutError, "does not divide by 6", (x,), P((3, "tp")), P()),
                (LayoutError, "splits dim 2, but argument '0' has shape (4, 4)", (x,), P(None, None, "dp"), P()),
                (AxisError, "no axis 'tpp'. Did you mean 'tp'?", (x,), P("tpp"), P()),
                (AxisError, "no axis 'pp'", (x,), P(), {"y": P("pp")}),
                (TreeError, "for each of the 2 arguments", (x, x), (P(),), P()),
                (TreeError, "for each of the 1 arguments", ({"w": x},), {"w": P()}, P()),
                (TreeError, "in_specs must be a prefix", ({"w": x},), ({"v": P()},), P()),
                (TreeError, "argument '1' is a DTensor", (x, x), (P(), None), P()),
                (TypeError, "holds a P", (x,), ("dp",), P()),
                (TypeError, "holds a P", (x,), P(), "dp"),
                (TypeError, "argument '1' has a spec, so it must be a DTensor", (x, grid(4)), P(), P()),
                (
                    BindError,
                    "argument '1' must lie on mesh (dp=2, tp=2), but it lies on (dp=4)",
                    (x, elsewhere),
                    P(),
                    P(),
                ),
                (LayoutError, "is on another", (x,), NamedSharding(other, P("dp")), P()),
            ]:
                assert text in refusal(error, bound, summing, *inputs, in_specs=in_specs, out_specs=out_specs)
            for error, text, f in [
                (AxisError, "no axis 'tpp'", lambda axes, x: axes.psum(x, ("dp", "tpp"))),
                (AxisError, "no axis 'tpp'", lambda axes, x: axes.index("tpp")),
                (AxisError, "'tp'", lambda axes, x: axes.psum(x, ("tp", "tp"))),
                (LayoutError, "by the 4 ranks along 'tp' and 'dp'", lambda axes, x: axes.psum_scatter(x, ("tp", "dp"))),
                (LayoutError, "does not divide", lambda axes, x: axes.all_to_all(x[:1], "tp", 0, 1)),
                (LayoutError, "has no dim 2", lambda axes, x: axes.all_to_all(x, "tp", 0, 2)),
                (LayoutError, "x[None]", lambda axes, x: axes.all_gather(x.sum(), "tp")),
                (LayoutError, "twice", lambda axes, x: axes.ppermute(x, "tp", [(0, 1), (1, 1)])),
                (LayoutError, "twice", lambda axes, x: axes.ppermute(x, "tp", [(0, 1), (0, 0)])),
                (LayoutError, "from 0 to 1", lambda axes, x: axes.ppermute(x, "tp", [(0, -1)])),
                (LayoutError, "from 0 to 1", lambda axes, x: axes.ppermute(x, "tp", [(1, 2)])),
                (TypeError, "(source, destination)", lambda axes, x: axes.ppermute(x, "tp", [1, 0])),
                (LayoutError, "one axis", lambda axes, x: axes.ppermute(x, ("dp", "tp"), [])),
                (TypeError, "tree.map", lambda axes, x: axes.psum({"x": x}, "tp")),
                (TypeError, "as an argument", lambda axes, _: axes.psum(x, "tp")),
                (LayoutError, "x[None]", lambda _, x: x.sum()),
                (TypeError, "not ndarray", lambda _, x: np.zeros(2)),
                (TypeError, "not DTensor", lambda *_: x),
            ]:
                assert text in refusal(error, bound, f, x)
            assert "out_specs must be a prefix" in refusal(TreeError, bound, lambda _, x: x, x, out_specs=(BOTH, BOTH))
            assert "needs a P in out_specs" in refusal(TreeError, bound, lambda _, x: x, x, out_specs=None)
            assert "BoundMesh" in message_of(TypeError, shard_map, summing, SQUARE, in_specs=P(), out_specs=P())
        assert calls.get_total_counts() == 0

    on_the_square(job)


def test_a_gradient_that_would_be_one_ranks_share_is_refused():
    def job(bound, x):
        net, scale = nn.Linear(2, 2), torch.ones(1, requires_grad=True)
        upstream = x.to_local().sum()
        for f in (lambda _, x: net(x), lambda _, x: x * upstream, lambda _, x: scale[None], lambda _, x: net.weight):
            for given in (x, x.detach()):
                assert "Pass it as an argument" in refusal(BindError, bound, f, given)
        assert "as an argument" in refusal(BindError, bound, lambda _, x, s: x * s, x, scale, in_specs=(BOTH, None))
        found = refusal(BindError, bound, lambda axes, x: x * scale if axes.index(("dp", "tp")) == 3 else x, x)
        assert ("Pass it as an argument" if bound.backend.rank == 3 else "was refused") in found

        def inner_backward(axes, x):
            return torch.autograd.grad(axes.psum(x, "tp").sum(), x)[0]

        assert "from outside" in refusal(BindError, bound, inner_backward, x)
        assert "from outside" in refusal(BindError, bound, lambda _, x: x.sum().backward(), x)
        for inner in (lambda axes, x: axes.psum(x, "tp"), lambda _, x: x * scale):
            reentrant = functools.partial(checkpoint, inner, use_reentrant=True)
            assert "use_reentrant=False" in refusal(BindError, bound, reentrant, x)
        y = shard_map(lambda _, x: x.square(), bound, in_specs=BOTH, out_specs=BOTH)(x).sum()
        assert "create_graph" in message_of(BindError, torch.autograd.grad, y, x, create_graph=True)

        frozen = shard_map(lambda _, x: net(x), bound, in_specs=BOTH, out_specs=BOTH)
        with torch.no_grad():
            assert frozen(x).to_local().equal(net(x.to_local()))
        net.requires_grad_(False)
        assert frozen(x).requires_grad
        local = shard_map(
            lambda _, x: torch.autograd.grad(x.square().sum(), x)[0], bound, in_specs=BOTH, out_specs=BOTH
        )
        assert local(x).full_tensor().equal(2 * grid(4, 4))

    on_the_square(job)


def keeping(kept):
    def f(axes, x):
        y = axes.psum(hidden := x.sin(), "tp")
        kept[:] = [x, hidden, y, hidden.square(), y.square(), axes.pmean(x, "dp")]
        return y * 2

    return f


def test_a_gradient_through_any_tensor_that_the_function_has_kept_is_an_error():
    def job(bound, x):
        mapped = shard_map(keeping(kept := []), bound, in_specs=BOTH, out_specs=P("dp"))
        after = shard_map(lambda _, y: y * 1, bound, in_specs=P("dp"), out_specs=P("dp"))
        for place in range(6):
            loss = after(mapped(x)).full_tensor().sum()
            for each in (kept[place].sum(), loss + kept[place].sum()):
                assert "Return all that" in message_of(BindError, each.backward, retain_graph=True)
                assert "Return all that" in message_of(BindError, torch.autograd.grad, each, x, retain_graph=True)
            edge = torch.autograd.graph.get_gradient_edge(each)
            assert "Return all that" in message_of(BindError, torch.autograd.backward, [edge], [torch.ones(())], True)
            by_kept = [x, kept[place]]
            assert "Return all that" in message_of(BindError, torch.autograd.grad, loss, by_kept, retain_graph=True)
            assert x.grad is None
            (found,) = torch.autograd.grad(loss + kept[place].detach().sum(), x)
            torch.testing.assert_close(found.full_tensor(), 2 * grid(4, 4).cos())

    on_the_square(job)


@pytest.mark.slow
def test_compiled_code_cannot_keep_a_tensor_with_a_gradient():
    def job(bound, x):
        mapped = shard_map(keeping([]), bound, in_specs=BOTH, out_specs=P("dp"))
        return message_of(Exception, torch.compile(mapped, fullgraph=True, backend="aot_eager"), x)

    assert all("detach what you keep" in text for text in on_the_square(job))


def test_different_collectives_of_one_size_are_an_error_though_each_has_been_made_before():
    def job(bound, x):
        def square(axes, x):
            return axes.psum(x, "tp")

        def flat(axes, x):
            return axes.psum(x.flatten(), "tp").view_as(x)

        for f in (square, flat):
            shard_map(f, bound, in_specs=BOTH, out_specs=BOTH)(x)
        text = refusal(BindError, bound, flat if bound.backend.rank == 3 else square, x)
        assert shard_map(flat, bound, in_specs=BOTH, out_specs=P("dp"))(x).shape == (4, 2)
        return text

    assert "same collectives in one order" in same_on_all(on_the_square(job))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_input_that_is_changed_in_place_is_an_error(mode):
    def job(bound, x):
        assert "inplace" in refusal(RuntimeError, bound, lambda _, x: x.add_(1), x * 1)
        with mode():
            return refusal(BindError, bound, lambda _, x: x.add_(1), x * 1)

    assert "in place" in same_on_all(on_the_square(job))


def test_an_input_that_changes_before_the_backward_is_an_error_as_in_torch():
    def job(bound, x):
        mapped = shard_map(lambda _, a, b: a * b, bound, in_specs=BOTH, out_specs=BOTH)
        for changed in (x * 1, x.detach() * 1):
            y = mapped(x, changed)
            changed += 1
            assert "modified by an inplace operation" in message_of(RuntimeError, y.sum().backward)

    on_the_square(job)


def test_batch_norm_may_not_spoil_replicated_statistics():
    def normed(axes, x, mean, variance):
        return nn.functional.batch_norm(x, mean, variance, training=True)

    def cured(axes, x, mean, variance):
        y = normed(axes, x, mean := mean.clone(), variance.clone())
        return y, axes.pmean(mean, "dp")

    def job(bound, x):
        specs = P("dp"), P(), P()
        statistics = [put(grid(4) * 0, SQUARE, bound.backend) for _ in range(2)]
        mean = shard_map(cured, bound, in_specs=specs, out_specs=specs[:2])(x, *statistics)[1]
        torch.testing.assert_close(mean.to_local(), 0.1 * grid(4, 4).mean(0))
        return refusal(BindError, bound, normed, x, *statistics, in_specs=specs, out_specs=P("dp"))

    assert "replicated along 'dp'" in same_on_all(on_the_square(job))


def test_ranks_that_make_different_collectives_get_an_error_and_go_on():
    def job(bound, x):
        for f in [
            lambda axes, x: axes.ppermute(x, "tp", [(axes.index("tp"), 1 - axes.index("tp"))]),
            lambda axes, x: axes.all_gather(x[: 1 + axes.index("tp")], "tp"),
            lambda axes, x: axes.psum(x, "tp") if axes.index("tp") else x,
        ]:
            assert "must make the same collectives" in refusal(BindError, bound, f, x)
        assert shard_map(lambda axes, x: axes.psum(x, "tp"), bound, in_specs=BOTH, out_specs=P("dp"))(x).shape == (4, 2)

    on_the_square(job)


def test_a_rank_that_skips_a_failed_call_cannot_mix_its_next_with_the_others():
    def job(backend):
        def f(axes, x, fails):
            return 1 / 0 if fails else axes.psum(x, "tp")

        mapped = shard_map(f, bind(mesh := make_mesh((2,), ("tp",)), backend), in_specs=P("tp"), out_specs=P())
        x = put(grid(2), mesh, backend, "tp")
        message_of(ZeroDivisionError, mapped, x, True)
        assert mapped(x, False).item() == 1
        if backend.rank == 0:
            message_of(ZeroDivisionError, mapped, x, True)
        return message_of(BindError, mapped, x, False)

    assert "not in the same call" in same_on_all(bound_run(2, job))


def test_transforms_that_would_lose_a_derivative_are_refused():
    def tangent(axes, x):
        with torch.no_grad(), torch.autograd.forward_ad.dual_level():
            return axes.psum(torch.autograd.forward_ad.make_dual(x * 1, x * 0 + 1), "tp")

    def job(bound, x):
        for f in (tangent, lambda axes, x: torch.vmap(lambda row: axes.psum(row, "tp"))(x)):
            assert "torch.func" in refusal(BindError, bound, f, x)
        total = shard_map(lambda axes, x: axes.psum(x.sum(), ("dp", "tp")), bound, in_specs=BOTH, out_specs=P())
        assert "torch.func" in message_of(BindError, torch.func.grad(total), x)

    on_the_square(job)


def test_a_rank_outside_the_mesh_a_closed_backend_and_another_backends_tensor():
    def job(rank):
        first, second, mesh = fmesh.Backend("cpu"), fmesh.Backend("cpu"), make_mesh((2,), ("dp",), ranks=[2, 0])
        x, foreign = put(grid(4), mesh, first), put(grid(4), mesh, second)
        mapped = shard_map(lambda axes, x: axes.psum(x, "dp"), bind(mesh, first), in_specs=P("dp"), out_specs=P())
        if rank == 1:
            assert "outside mesh" in message_of(BindError, mapped, x)
        else:
            assert mapped(x).to_local().tolist() == [2, 4]
            assert "Pass it to fmesh.bind" in message_of(BindError, mapped, foreign)
        torch.distributed.barrier()
        first.close()
        assert "closed" in message_of(BindError, mapped, x)

    run(3, job)
