"""`device_put` of trees, and `placements`."""

import collections
import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.tensor import DTensor, Replicate

import fmesh
from fmesh import BindError, LayoutError, NamedSharding, P, TreeError, bind, device_put, make_mesh
from fmesh._job.session import Session

from harness import TORCH, bound_run, grid, message_of, same_on_all
from models import MLP, parallel

SQUARE = make_mesh((2, 2), ("dp", "tp"))
ROWS, WHOLE = NamedSharding(SQUARE, P("dp")), NamedSharding(SQUARE["tp"], P())


def test_a_state_dict_takes_one_agreement_keeps_ties_and_leaves_other_values():
    def job(backend):
        model = torch.nn.Sequential(*[torch.nn.Linear(3, 3, bias=False) for _ in range(3)])
        for number, layer in enumerate(model):
            layer.weight.data = grid(3, 3) + number
        model[2].weight = model[0].weight
        array = np.arange(6, dtype=">i4").reshape(2, 3).T[::-1]
        array.flags.writeable = False
        others = {"step": 3, "name": None, "text": np.array(["a"]), "mesh": SQUARE}
        tree = {"model": model.state_dict(), "parameters": [model[0].weight, model[2].weight], "array": array} | others
        bind(SQUARE, backend)
        with mock.patch.object(Session, "step", autospec=True, side_effect=Session.step) as steps:
            found = device_put(tree, ROWS, backend)
        assert steps.call_count == 1 and all(found[key] is value for key, value in others.items())
        state = found["model"]
        assert type(state) is collections.OrderedDict and state._metadata == model.state_dict()._metadata
        assert all(state[name].full_tensor().equal(whole) for name, whole in model.state_dict().items())
        assert state["0.weight"].to_local().data_ptr() == state["2.weight"].to_local().data_ptr()
        assert found["parameters"][0] is found["parameters"][1] and isinstance(
            found["parameters"][0], torch.nn.Parameter
        )
        assert found["array"].full_tensor().tolist() == array.tolist() and found["array"].dtype == torch.int32
        assert device_put(tensor=np.array(2.5), sharding=WHOLE, backend=backend).item() == 2.5

    bound_run(4, job)


def test_shardings_are_a_prefix_of_the_tree_and_mistakes_reach_every_rank():
    def job(backend):
        tree = {"model": {"a": grid(4), "b": grid(2)}, "scale": (torch.tensor(2.0), grid(1))}
        found = device_put(tree, {"scale": (WHOLE, None), "model": ROWS}, backend)
        assert fmesh.unbind(found["model"]["b"]).sharding == ROWS and fmesh.unbind(found["scale"][0]).sharding == WHOLE
        assert found["scale"][1] is tree["scale"][1]
        assert "'scale.0'" in message_of(LayoutError, device_put, tree, ROWS, backend)
        assert "'scale'" in message_of(TreeError, device_put, tree, {"model": ROWS}, backend)
        assert "goes on" in message_of(TreeError, device_put, grid(2), [ROWS], backend)
        assert "'model.a'" in message_of(TypeError, device_put, found, WHOLE, backend)
        assert "state_dict()" in message_of(TypeError, device_put, {"m": MLP()}, WHOLE, backend)
        assert "NamedSharding" in message_of(TypeError, device_put, tree, {"model": P("dp"), "scale": None}, backend)
        return message_of(
            BindError, device_put, {"a": grid(4), "c" if backend.rank == 3 else "b": grid(4)}, ROWS, backend
        )

    assert "at 'a' and 1 more" in same_on_all(bound_run(4, job))


def test_what_would_lose_a_tie_or_stay_whole_by_mistake_is_refused():
    def job(backend):
        tied = dict.fromkeys("ab", torch.nn.Parameter(grid(4)))
        for other in (WHOLE, None):
            assert "are one Parameter" in message_of(LayoutError, device_put, tied, {"a": ROWS, "b": other}, backend)
        for leaf in (collections.UserDict(w=grid(4)), np.ma.ones(4), np.ones(4, np.longdouble)):
            assert "at 'x'" in message_of(TypeError, device_put, {"x": leaf}, ROWS, backend)
        text = message_of(TreeError, device_put, {"weight": grid(4)}, {"wieght": ROWS}, backend)
        assert "the first lacks 'wieght', and the other lacks 'weight'" in text
        with LocalTensorMode(4):
            assert "distribute_tensor" in message_of(BindError, device_put, grid(4), ROWS, backend)
        whole = grid(8)
        a, b, c = device_put([whole[:4].numpy(), whole[:4].numpy(), whole[::2].numpy()], ROWS, backend)
        assert a.to_local().data_ptr() == b.to_local().data_ptr() and c.full_tensor().equal(whole[::2])

    bound_run(4, job)


@pytest.mark.slow
def test_placements_agree_with_dtensor_for_every_spec():
    def job(backend):
        rng, packed_seen = random.Random(0), 0
        for _ in range(40):
            sizes = rng.choice([(3, 2), (2, 3), (6,), (1, 2, 3), (2, 1, 3)])
            mesh = make_mesh(sizes, tuple("abc"[: len(sizes)]), ranks=rng.sample(range(6), 6))
            device_mesh, axes, dims = bind(mesh, backend).device_mesh, rng.sample(mesh.axis_names, len(sizes)), [[], []]
            joined = [each for count in (2, 3) for each in itertools.permutations(mesh.axis_names, count)]
            bind([mesh.flatten(each) for each in joined if rng.random() < 0.5], backend)  # torch then merges.
            for axis in axes[: rng.randint(0, len(axes))]:
                rng.choice(dims).append(axis)
            if is_packed := len(dims[0]) == 1 and rng.random() < 0.6:
                dims[0].insert(0, rng.choice([2, 3]))
            whole = grid(36, 12) if is_packed else grid(rng.choice([1, 7, 12]), rng.choice([5, 9]))
            sharding, packed_seen = NamedSharding(mesh, P(*dims)), packed_seen + is_packed
            local = torch.cat([whole[box] for box in sharding.boxes(whole.shape, backend.rank)])
            assert local.shape == sharding.shard_shape(whole.shape, backend.rank)
            tensor = DTensor.from_local(
                local, device_mesh, sharding.placements, shape=whole.shape, stride=whole.stride()
            )
            assert tensor.placements == device_put(whole, sharding, backend).placements
            if is_packed and TORCH < (2, 13):
                continue  # It cannot gather a packed dim.
            assert tensor.full_tensor().equal(whole), sharding
            replicated = DTensor.from_local(whole, device_mesh, [Replicate()] * len(sizes))
            if not is_packed and all(list(each) == sorted(each) for each in dims):
                assert replicated.redistribute(placements=sharding.placements).to_local().equal(local), sharding
        assert packed_seen > 2

        bound = bind(make_mesh((3, 2), ("dp", "tp")), backend)
        model = parallel(MLP(hidden=7), bound["dp"].device_mesh, bound["tp"].device_mesh)
        for weight, spec in ((model.up.weight, P(("tp", "dp"))), (model.down.weight, P("dp", "tp"))):
            assert weight.placements == NamedSharding(bound.mesh, spec).placements
        assert bound.shape == {"dp": 3, "tp": 2} and "dp" in bound and "dp" not in bound["tp"]

    bound_run(6, job)


def test_rank_at_is_the_inverse_of_coordinate():
    ranks = np.random.default_rng(0).permutation(12).reshape(2, 3, 2)
    root = make_mesh((2, 3, 2), ("a", "b", "c"), ranks=ranks)
    for a, b, c in itertools.product(range(2), range(3), range(-2, 2)):
        assert root.rank_at({"c": c, "a": a, "b": b}) == ranks[a, b, c]
    for mesh in (root["c", "a", "b"], root.flatten(("c", "a")), root.select("b", 1)):
        assert all(mesh.rank_at(mesh.coordinate(rank)) == rank for rank in mesh.universe.ranks)
    with pytest.raises(LayoutError, match="one copy"):
        root["a"].rank_at({"a": 0})
    with pytest.raises(LayoutError, match="size 3"):
        root.rank_at({"a": 0, "b": 3, "c": 0})
    with pytest.raises(fmesh.AxisError, match="'c' is missing"):
        root.rank_at({"a": 0, "b": 0})
    with pytest.raises(TypeError, match="axis name"):
        0 in root  # noqa: B015
