import collections
import copy
import functools
import io
import pickle
import pickletools
import types
import zipfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import fmesh
from fmesh import BindError, make_mesh

from harness import alone, bound_run, grid, message_of, put, run, same_on_all
from models import MLP, adamw, parallel, train

LINE = make_mesh((4,), ("x",))
SQUARE = make_mesh((2, 2), ("dp", "tp"))


def save_per_rank(folder, world_size, make_state):
    bound_run(world_size, lambda backend: torch.save(fmesh.unbind(make_state(backend)), folder / f"{backend.rank}.pt"))


def test_a_load_after_unrelated_groups_gives_the_values(tmp_path):
    save_per_rank(tmp_path, 4, lambda backend: {"x": put(grid(4), LINE, backend, "x")})

    def job(backend):
        for ranks in ([0, 1], [2, 3], [0, 2], [1, 3]):
            dist.new_group(ranks)
        return fmesh.bind(torch.load(tmp_path / f"{backend.rank}.pt"), backend)["x"].full_tensor().tolist()

    assert bound_run(4, job) == [[0, 1, 2, 3]] * 4


def test_training_resumes_bit_equal_to_torchs_own_mesh(tmp_path):
    def uninterrupted(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        return train(parallel(MLP(), mesh["dp"], mesh["tp"]), range(6), part=(rank // 2, 2))

    def build(backend, seed):
        bound = fmesh.bind(SQUARE, backend)
        model = parallel(MLP(seed), bound["dp"].device_mesh, bound["tp"].device_mesh)
        return model, adamw(model)

    def first(backend):
        model, optimizer = build(backend, 0)
        train(model, range(3), part=(backend.rank // 2, 2), optimizer=optimizer)
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def second(backend):
        dist.new_group([0, 3])
        state = fmesh.bind(torch.load(tmp_path / f"{backend.rank}.pt", weights_only=True), backend)
        model, optimizer = build(backend, 1)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        return train(model, range(3, 6), part=(backend.rank // 2, 2), optimizer=optimizer)

    save_per_rank(tmp_path, 4, first)
    assert bound_run(4, second) == [losses[3:] for losses in run(4, uninterrupted)]

    assert not dist.is_initialized()
    assert torch.load(tmp_path / "3.pt", weights_only=True)["model"]["up.weight"].shape == (8, 5)
    with zipfile.ZipFile(tmp_path / "3.pt") as archive:
        ops = list(pickletools.genops(archive.read("3/data.pkl")))
    plain_tensor = {"torch._utils _rebuild_tensor_v2", "torch FloatStorage", "collections OrderedDict"}
    ours = {"fmesh LocalShard", "fmesh Mesh", "fmesh NamedSharding"}
    assert {argument for op, argument, _ in ops if op.name == "GLOBAL"} == plain_tensor | ours
    assert not [argument for op, argument, _ in ops if op.name == "BINUNICODE" and "fmesh" in argument]


@pytest.mark.parametrize("swap", [{0: 1}, {0: 2, 1: 3, 2: 0, 3: 1}], ids=["a neighbour's", "another stage's"])
def test_another_ranks_file_is_an_error_on_every_rank(tmp_path, swap):
    mesh = make_mesh((2, 2), ("pp", "tp"))
    save_per_rank(tmp_path, 4, lambda backend: {"model": {"w": put(grid(4), mesh["tp"], backend, "tp")}})

    def job(backend):
        state = torch.load(tmp_path / f"{swap.get(backend.rank, backend.rank)}.pt")
        return message_of(BindError, fmesh.bind, state, backend)

    message = same_on_all(bound_run(4, job))
    assert "at 'model.w'" in message
    assert f"rank 0 was given one of rank {swap[0]}" in message


def test_a_world_too_small_is_an_error_on_every_rank(tmp_path):
    save_per_rank(tmp_path, 4, lambda backend: put(grid(8), LINE, backend, "x"))
    job = lambda backend: message_of(BindError, fmesh.bind, torch.load(tmp_path / f"{backend.rank}.pt"), backend)  # noqa: E731
    assert "(x=4) reaches rank 3 and the world size is 2" in same_on_all(bound_run(2, job))


def test_shards_of_one_axis_order_are_not_taken_for_another(tmp_path):
    save_per_rank(tmp_path, 4, lambda backend: put(grid(4, 2), SQUARE, backend, "tp"))

    def job(backend):
        loaded = fmesh.bind(torch.load(tmp_path / f"{backend.rank}.pt"), backend)
        assert torch.equal(loaded.full_tensor(), grid(4, 2))
        swapped = put(torch.zeros(4, 2), make_mesh((2, 2), ("tp", "dp")), backend, "tp")
        with pytest.raises((AssertionError, RuntimeError, ValueError), match="(?i)mesh"):
            swapped.copy_(loaded)

    bound_run(4, job)


def test_a_round_trip_keeps_everything():
    Pair = collections.namedtuple("Pair", "first second")

    def job(backend):
        weight = put(nn.Parameter(grid(5, 3)), SQUARE, backend, "dp", "tp")
        state = {
            "tied": Pair(weight, weight),
            "frozen": put(nn.Parameter(grid(1), requires_grad=False), SQUARE["tp"], backend, "tp"),
            "transposed": put(grid(6, 4), SQUARE, backend, "dp").t(),
            "pending": put(grid(4), LINE, backend, "x").redistribute(placements=[Replicate()], async_op=True),
            "scalar": put(torch.tensor(2.0, requires_grad=True), LINE, backend),
            "marked": fmesh.PerRank([put(grid(4), LINE, backend, "x")]),
            7: [fmesh.bind(SQUARE, backend)["tp"], torch.ones(2), None],
        }
        unbound = fmesh.unbind(state)
        assert unbound["tied"].first.data.data_ptr() == weight.to_local().data_ptr()
        assert isinstance(unbound["marked"].value[0], fmesh.LocalShard)
        again = fmesh.bind(pickle.loads(pickle.dumps({**unbound, "tied": tuple(unbound["tied"])})), backend)
        assert again["tied"][0] is again["tied"][1]
        assert again[7][0] == state[7][0]
        pairs = [(again[key], state[key]) for key in ("frozen", "transposed", "pending", "scalar")]
        for found, given in [*pairs, (again["tied"][0], weight), (again["marked"].value[0], state["marked"].value[0])]:
            assert found.device_mesh is given.device_mesh
            assert (found.placements, found.stride()) == (given.placements, given.stride())
            assert found.requires_grad == given.requires_grad
            assert isinstance(found, nn.Parameter) == isinstance(given, nn.Parameter)
            assert torch.equal(found.full_tensor(), given.full_tensor())

    bound_run(4, job)


def test_binding_works_under_the_meta_device():
    def job(backend):
        with torch.device("meta"):
            bound = fmesh.bind(SQUARE, backend)
            model = parallel(MLP(), bound["dp"].device_mesh, bound["tp"].device_mesh)
            again = fmesh.bind(fmesh.unbind(model.state_dict()), backend)
        assert again["up.weight"].is_meta
        assert bound["tp"].device_mesh.mesh.tolist() == list(SQUARE["tp"].ranks(backend.rank))

    bound_run(4, job)


@pytest.mark.parametrize("ranks", [[2, 0, 3, 1], [3, 2, 1, 0]])
def test_permuted_ranks_give_the_right_values(ranks):
    def job(backend):
        # An op on torch's equal-looking mesh comes first, to put that mesh in DTensor's caches.
        DTensor.from_local(grid(1), DeviceMesh("cpu", ranks, mesh_dim_names=("x",)), [Shard(0)]) * 2
        bound = fmesh.bind(make_mesh((4,), ("x",), ranks=ranks), backend)
        assert dist.get_process_group_ranks(bound.group()) == ranks
        split = DTensor.from_local(grid(4)[ranks.index(backend.rank)][None], bound.device_mesh, [Shard(0)])
        assert (split * 2).full_tensor().tolist() == [0, 2, 4, 6]
        whole = DTensor.from_local(grid(4), bound.device_mesh, [Replicate()])
        assert whole.redistribute(placements=[Shard(0)]).to_local().item() == bound.coordinate["x"]

    bound_run(4, job)


def test_a_rank_outside_the_mesh():
    def job(backend):
        mesh = make_mesh((2, 1), ("x", "y"), ranks=[1, 2])
        bound = fmesh.bind(mesh, backend)
        tensor = fmesh.bind(fmesh.unbind(put(grid(4), mesh["x"], backend, "x")), backend)
        if backend.rank == 0:
            assert bound.coordinate is None
            assert "rank 0 is outside" in message_of(BindError, bound.group, "x")
            assert "rank 0 is outside" in message_of(BindError, lambda: bound.device_mesh)
            assert tensor.to_local().numel() == 0
        else:
            assert tensor.full_tensor().tolist() == [0, 1, 2, 3]

    bound_run(3, job)


def test_live_objects_refuse_pickling_and_are_shared_by_deepcopy():
    def job():
        with fmesh.Backend("cpu") as backend:
            assert (backend.rank, backend.world_size, backend.device) == (0, 1, torch.device("cpu"))
            bound = fmesh.bind(make_mesh((1, 1), ("a", "b")), backend)
            for live in (backend, bound):
                assert "fmesh.unbind" in message_of(TypeError, torch.save, {"x": live}, io.BytesIO())
                assert copy.deepcopy([live])[0] is live
            assert "name one" in message_of(fmesh.AxisError, bound.group)
            assert "Pass its `.mesh`" in message_of(TypeError, fmesh.NamedSharding, bound, fmesh.P())
            assert "expected an fmesh.Backend" in message_of(TypeError, fmesh.bind, bound, "cpu")
            tensor = put(grid(2), bound.mesh, backend, "a")
            assert "whole tensor" in message_of(TypeError, put, tensor, bound.mesh, backend)
            layer = nn.Module()
            layer.weight = nn.Parameter(tensor)
            for hiding in (layer, types.SimpleNamespace(x=[tensor]), collections.UserDict(x=bound)):
                assert "at 'a': a " in message_of(BindError, fmesh.unbind, {"a": hiding})
            assert "no unbound form" in message_of(BindError, fmesh.unbind, [bound.group("a")])
        assert not dist.is_initialized()

    alone(job)


def test_dtensors_that_no_tree_reaches_are_refused():
    class Slotted:
        __slots__ = ("tensor",)

    def job(backend):
        tensor, slotted = put(grid(2), make_mesh((1,), ("x",)), backend, "x"), Slotted()
        slotted.tensor = tensor
        for hidden in ({"w": tensor}.values(), iter([tensor]), slotted, functools.partial(max, tensor), {tensor: 1}):
            assert "at 'state" in message_of(BindError, fmesh.unbind, {"state": hidden})
        assert "`.device_mesh`" in message_of(AttributeError, getattr, fmesh.bind(tensor.device_mesh, backend), "ndim")

    bound_run(1, job)
