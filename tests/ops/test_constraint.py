"""`with_sharding_constraint` and `make_array_from_callback`, against `device_put` of the whole tensor."""

import itertools

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fmesh
from fmesh import AxisError, BindError, LayoutError, NamedSharding, P, bind, make_mesh
from fmesh import make_array_from_callback as from_callback
from fmesh import with_sharding_constraint as constrain

from harness import bound_run, grid, message_of, put

SPECS = [P(), P("a"), P("b", "a"), P(("a", "b")), P(("b", "a")), P(None, ("b", "a")), P((2, "b")), P("b", (2, "a"))]


def on_six_ranks(kind, job):
    def with_mesh(backend):
        mesh = make_mesh((3, 2), ("a", "b"), ranks=[3, 5, 0, 1, 4, 2] if kind == "permuted" else None)
        if kind == "adopted":
            backend.adopt(theirs := init_device_mesh("cpu", (3, 2), mesh_dim_names=("a", "b")))
            theirs._flatten()
            mesh = fmesh.unbind(theirs)
        bind([mesh, mesh.flatten()], backend)
        job(mesh, backend)

    bound_run(6, with_mesh)


@pytest.mark.parametrize("kind", ["plain", pytest.param("permuted", marks=pytest.mark.slow), "adopted"])
def test_values_and_gradients_between_uneven_and_packed_shardings(kind):
    def job(mesh, backend):
        for whole in (grid(7, 5), grid(1, 12)):
            placed = {spec: fmesh.device_put(whole, NamedSharding(mesh, spec), backend) for spec in SPECS}
            for source, target in itertools.product(SPECS, SPECS):
                x = placed[source].detach().requires_grad_()
                y = constrain(x, target)
                assert fmesh.unbind(y).sharding.spec == target and y.to_local().equal(placed[target].to_local())
                y.backward(placed[target])
                assert x.grad.placements == x.placements and x.grad.to_local().equal(x.to_local()), (source, target)

    on_six_ranks(kind, job)


def test_partial_values_and_partial_gradients_are_added_up():
    def job(mesh, backend):
        device_mesh = bind(mesh, backend).device_mesh
        for spec in SPECS:
            expected = fmesh.device_put(grid(7, 5) * 15, NamedSharding(mesh, spec), backend)
            partial = DTensor.from_local(grid(7, 5) * backend.rank, device_mesh, [Partial(), Partial()])
            y = constrain(x := partial.detach().requires_grad_(), spec)
            assert y.to_local().equal(expected.to_local())
            y.backward(expected)
            assert x.grad.placements == (Replicate(), Replicate()) and x.grad.to_local().equal(grid(7, 5) * 15)
            constrain(x := expected.detach().requires_grad_(), spec).backward(partial)
            assert x.grad.placements == x.placements and x.grad.to_local().equal(expected.to_local())

    on_six_ranks("plain", job)


def test_trees_and_mistakes():
    def job(backend):
        mesh, other = make_mesh((2,), ("dp",)), make_mesh((2,), ("tp",))
        x, plain = put(grid(4), mesh, backend, "dp"), grid(2)
        tree = {"layers": [x, x], "kept": (x, plain), "step": 3}
        found = constrain(tree, {"layers": NamedSharding(mesh, P()), "kept": None, "step": P()})
        assert [each.to_local().tolist() for each in found["layers"]] == [[0, 1, 2, 3]] * 2
        assert found["kept"][0] is x and found["kept"][1] is plain and found["step"] == 3
        theirs = distribute_tensor(grid(4), init_device_mesh("cpu", (2,), mesh_dim_names=("own",)), [Shard(0)])
        with CommDebugMode() as calls:
            assert "input 'kept.1' has a spec" in message_of(TypeError, constrain, tree, P())
            assert "fmesh.reshard" in message_of(LayoutError, constrain, [x, x], [P(), NamedSharding(other, P())])
            assert "no axis 'tp'" in message_of(AxisError, constrain, [x, x], [P(), P("tp")])
            assert "for input '1'" in message_of(LayoutError, constrain, [x, x], [P(), P(None, "dp")])
            assert "adopt" in message_of(BindError, constrain, theirs, P())
        assert calls.get_total_counts() == 0

    bound_run(2, job)


def test_a_callback_is_asked_for_this_ranks_block_alone():
    def job(mesh, backend):
        for whole, spec in itertools.product([grid(7, 5), grid(1, 12).numpy()], SPECS):
            sharding, asked = NamedSharding(mesh, spec), []
            made = from_callback(whole.shape, sharding, lambda box, w=whole, a=asked: a.append(box) or w[box], backend)
            assert tuple(asked) == sharding.boxes(whole.shape, backend.rank)
            assert made.full_tensor().equal(torch.as_tensor(whole)) and fmesh.unbind(made).sharding == sharding
            assert made.to_local().untyped_storage().nbytes() == made.to_local().nbytes

    on_six_ranks("permuted", job)


def test_scalars_gradients_the_meta_device_and_ranks_outside_the_mesh():
    def job(backend):
        mesh = make_mesh((2,), ("dp",), ranks=[2, 1])
        rows, everywhere = NamedSharding(mesh, P("dp")), NamedSharding(mesh, P())
        made = from_callback((4,), rows, lambda box: grid(4).double()[box].requires_grad_(), backend)
        assert (made.dtype, made.requires_grad, made.is_leaf) == (torch.float64, True, True)
        assert made.to_local().tolist() == [[], [2, 3], [0, 1]][backend.rank]
        scalar = from_callback((), everywhere, lambda box: np.array(5), backend)
        assert scalar.to_local().tolist() == (5 if backend.rank else [])
        assert from_callback((4,), everywhere, lambda box: torch.empty(4, device="meta")[box], backend).is_meta

    bound_run(3, job)


def test_a_callbacks_mistake_on_one_rank_is_an_error_on_all():
    def job(backend):
        sharding, whole = NamedSharding(make_mesh((2, 2), ("dp", "tp")), P("tp")), grid(4)
        found = []
        for odd in [
            lambda box: whole[box] + 1,
            lambda box: whole[box].double(),
            lambda box: whole,
            lambda box: [0.0, 1.0],
            lambda box: whole[box] * torch.ones(1, requires_grad=True),
            lambda box: 1 / 0,
        ]:
            fn = odd if backend.rank == 3 else whole.__getitem__
            found.append(message_of(Exception if fn is odd else BindError, from_callback, (4,), sharding, fn, backend))
        assert from_callback((4,), sharding, whole.__getitem__, backend).full_tensor().equal(whole)
        return found

    texts = [
        "rank 1 and rank 3 hold replicas",
        "made a torch.float32 tensor",
        "of shape (2,)",
        "plain tensor",
        "no history",
        "by zero",
    ]
    for messages in bound_run(4, job):
        for text, found in zip(texts, messages, strict=True):
            assert text in found
