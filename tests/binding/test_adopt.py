"""fmesh beside code that does not know it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as funcol
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from fmesh import BindError, bind, make_mesh, unbind

from harness import bound_run, grid, group_calls, message_of, put, same_on_all
from models import MLP, assert_like_one_process, parallel, train, weights

SQUARE = make_mesh((2, 2), ("dp", "tp"))


def own_group(rank, *partition):
    return {member: group for ranks in partition for group in [dist.new_group(ranks)] for member in ranks}[rank]


def test_one_group_for_each_axis():
    def job(backend):
        dp, tp = own_group(backend.rank, [0, 2], [1, 3]), own_group(backend.rank, [0, 1], [2, 3])
        backend.adopt(dp, tp)
        with group_calls() as calls:
            bound = bind(SQUARE, backend)
        assert (bound.group("dp"), bound.device_mesh.get_group("tp"), calls) == (dp, tp, [])
        assert put(grid(4, 2), SQUARE, backend, "dp", "tp").full_tensor().equal(grid(4, 2))
        backend.close()
        dist.barrier(group=dp)

    bound_run(4, job)


def test_a_group_that_only_one_stage_has():
    def job(backend):
        group = dist.new_group([0, 1])
        backend.adopt(group)
        assert (bind(SQUARE["tp"], backend).group() is group) == (backend.rank < 2)
        assert put(grid(4), SQUARE["tp"], backend, "tp").full_tensor().equal(grid(4))

    bound_run(4, job)


@pytest.mark.parametrize("kind", ["group", "DeviceMesh"])
def test_ranks_must_adopt_alike(kind):
    def job(backend):
        theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        if backend.rank != 3:
            backend.adopt(theirs if kind == "DeviceMesh" else theirs.get_group("tp"))
        return message_of(BindError, bind, SQUARE, backend)

    message = same_on_all(bound_run(4, job))
    assert kind in message and "rank 3 did not" in message


@pytest.mark.parametrize("shape", [(2, 2), (1, 4)])
def test_a_model_on_torchs_mesh_is_saved_and_loaded_with_no_new_groups(tmp_path, shape):
    def job(backend):
        theirs = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        model, other = (parallel(MLP(seed), theirs["dp"], theirs["tp"]) for seed in (0, 1))
        torch.save(unbind(model.state_dict()), tmp_path / f"{backend.rank}.pt")
        with group_calls() as calls:
            backend.adopt(theirs["tp"])
            other.load_state_dict(bind(torch.load(tmp_path / f"{backend.rank}.pt"), backend))
            bound = bind(unbind(theirs), backend)
        assert not calls
        assert bound.device_mesh is theirs and bound["tp"].device_mesh == theirs["tp"]
        torch.testing.assert_close(weights(other), weights(model))
        assert_like_one_process(other, train(other, part=(bound.coordinate["dp"], shape[0])))

    bound_run(4, job)


def test_an_unnamed_mesh():
    def job(backend):
        theirs = init_device_mesh("cpu", (2, 2))
        backend.adopt(theirs)
        assert unbind(theirs) == make_mesh((2, 2), ("dim_0", "dim_1"))
        bound = bind(theirs, backend)
        assert bound.device_mesh is theirs and bound["dim_1"].group() is theirs.get_group(1)
        assert put(grid(4), bound.mesh["dim_0"], backend, "dim_0").full_tensor().equal(grid(4))

    bound_run(4, job)


def test_views_of_an_adopted_mesh():
    def job(backend):
        theirs = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("dp", "cp", "tp"))
        flattened = theirs["cp", "tp"]._flatten("model")
        backend.adopt(theirs)
        with group_calls() as calls:
            assert bind(flattened, backend).device_mesh == flattened
            view = bind(unbind(theirs).flatten(("dp", "cp"), "data"), backend)
        assert len(calls) == 1 and view.group("tp") is theirs.get_group("tp")
        model = parallel(MLP(), view["data"].device_mesh, view["tp"].device_mesh)
        assert_like_one_process(model, train(model, part=(view.coordinate["data"], 4)))

    bound_run(8, job)


def test_what_cannot_be_adopted():
    def job(backend):
        permuted = DeviceMesh("cpu", [2, 0, 3, 1], mesh_dim_names=("x",))
        assert "runs 2, 0, 3, 1 and its group does not" in message_of(BindError, backend.adopt, permuted)
        ambiguous = DTensor.from_local(grid(1), permuted, [Shard(0)])
        assert "runs 2, 0, 3, 1" in message_of(BindError, unbind, ambiguous)
        assert "is fmesh's" in message_of(BindError, backend.adopt, bind(SQUARE, backend).device_mesh)
        late = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        assert "already bound" in message_of(BindError, backend.adopt, late)
        assert "process groups and DeviceMeshes" in message_of(TypeError, backend.adopt, SQUARE)

    bound_run(4, job)


def test_code_that_knows_nothing_of_fmesh(tmp_path):
    def job(backend):
        for mesh in (SQUARE, SQUARE["tp", "dp"], SQUARE["tp"]):
            tensor = put(grid(4, 2), mesh, backend, "tp")
            torch.save(tensor, tmp_path / f"{backend.rank}.pt")
            for again in (copy.deepcopy(tensor), torch.load(tmp_path / f"{backend.rank}.pt", weights_only=True)):
                assert (again + tensor).full_tensor().equal(grid(4, 2) * 2)
                assert unbind(again).sharding.mesh == mesh
        device_mesh = bind(SQUARE, backend).device_mesh
        assert funcol.all_reduce(torch.tensor(backend.rank), "sum", (device_mesh, 0)).item() == backend.rank % 2 * 2 + 2
        assert unbind(device_mesh._flatten("all")) == SQUARE.flatten(name="all")
        assert "RankMap" in repr(vars(device_mesh))

    bound_run(4, job)


def test_a_deep_copy_compiles():
    def job(backend):
        tensor = copy.deepcopy(put(grid(4), SQUARE["tp"], backend, "tp"))
        size = torch.compile(lambda x: x * x.device_mesh.get_group().size(), backend="aot_eager", fullgraph=True)
        assert size(tensor).full_tensor().equal(grid(4) * 2)

    bound_run(4, job)


def test_torch_may_not_make_groups_that_would_scramble_our_mesh():
    def job(backend):
        permuted = make_mesh((2, 2), ("a", "b"), ranks=[2, 0, 3, 1])
        for mesh in (permuted, make_mesh((2, 2), ("a", "b"))["b", "a"]):
            assert "and bind that" in message_of(BindError, bind(mesh, backend).device_mesh._flatten, "ab")
            assert put(grid(8), mesh, backend, mesh.axis_names).full_tensor().equal(grid(8))
        flat = bind(permuted.flatten(), backend).device_mesh
        assert "does not ascend" in message_of(BindError, flat._unflatten, 0, (2, 2), ("x", "y"))

    bound_run(4, job)


def test_a_fake_axis_of_an_adopted_mesh_serves_no_other():
    def job(backend):
        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("batch", "rest"), backend_override={"batch": "fake"})
        assert "moves no data" in message_of(BindError, backend.adopt, theirs.get_group("batch"))
        backend.adopt(theirs)
        assert bind(theirs, backend).group("batch") is theirs.get_group("batch")
        return put(grid(4), make_mesh((2, 2), ("dp", "tp")), backend, "dp").full_tensor().tolist()

    assert bound_run(4, job) == [[0, 1, 2, 3]] * 4


def test_jobs_that_adopt_other_groups_under_the_same_names_have_unequal_meshes(tmp_path):
    mesh = make_mesh((2, 2), ("dp", "tp"))

    def job(backend, order):
        for axis in order:
            backend.adopt(*[dist.new_group(list(copy)) for copy in mesh[axis].copies()])
        tensor, file = put(grid(4), mesh, backend, "dp"), tmp_path / str(backend.rank)
        if file.exists():
            assert torch.load(file).device_mesh != tensor.device_mesh
        torch.save(tensor, file)

    bound_run(4, lambda backend: job(backend, ["dp", "tp"]))
    bound_run(4, lambda backend: job(backend, ["tp", "dp"]))
