"""What torch finds on a `device_mesh` depends on what was bound, and on nothing else."""

import copy
import io
import itertools
import os
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fmesh
from fmesh import Backend, GroupOptions, bind, make_mesh

from harness import TORCH, alone, bound_run, grid, group_calls, message_of, put, run, start_fake

SQUARE = make_mesh((2, 2), ("dp", "tp"))
PERMUTED = make_mesh((2, 2), ("dp", "tp"), ranks=[3, 1, 2, 0])
pytestmark = pytest.mark.filterwarnings("ignore:Slicing a flattened dim")


def all_reduces(device_mesh):
    tensor = DTensor.from_local(torch.ones(2), device_mesh, [Partial()] * device_mesh.ndim)
    with CommDebugMode() as counter:
        assert tensor.full_tensor().tolist() == [device_mesh.size()] * 2
    return counter.get_total_counts()


def ranks_of(group):
    return tuple(dist.get_process_group_ranks(group))


@pytest.mark.parametrize("mesh", [SQUARE, PERMUTED, SQUARE["tp", "dp"]], ids=str)
def test_a_flattened_view_serves_merged_collectives_whenever_it_is_bound(mesh):
    def job(backend):
        device_mesh = bind(mesh, backend).device_mesh
        early = copy.deepcopy(device_mesh)
        assert all_reduces(device_mesh) == 2
        bind(mesh.flatten(name="all"), backend)
        assert all_reduces(device_mesh) == all_reduces(early) == 1
        for rows in (8, 5):
            tensor = put(grid(rows, 2), mesh, backend, mesh.axis_names)
            assert tensor.full_tensor().equal(grid(rows, 2))
            gather = torch.compile(lambda x: x.full_tensor(), backend="aot_eager", fullgraph=True, dynamic=False)
            assert gather(tensor).equal(grid(rows, 2))
            partial = DTensor.from_local(grid(rows, 2), device_mesh, [Partial()] * 2)
            assert partial.redistribute(placements=[Shard(0)] * 2).to_local().equal(4 * tensor.to_local())
        torch.save(tensor, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert loaded.device_mesh == device_mesh and bind(loaded, backend).full_tensor().equal(grid(5, 2))

    bound_run(4, job)


@pytest.mark.skipif(not hasattr(fsdp, "DataParallelMeshDims"), reason="this torch has no dp_mesh_dims")
@pytest.mark.parametrize("name", ["dp_tp", "data"])
def test_fsdp2_over_named_dims_uses_our_group_on_permuted_ranks(name):
    def job(rank):
        with Backend("cpu", options={name: GroupOptions(timeout=timedelta(seconds=33))}) as backend:
            bound, flat = bind((PERMUTED, PERMUTED.flatten(name=name)), backend)
            model = nn.Linear(3, 7, bias=False)
            model.weight = nn.Parameter(distribute_tensor(grid(7, 3), bound.device_mesh))
            with group_calls() as calls:
                fsdp.fully_shard(
                    model, mesh=bound.device_mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(shard=("dp", "tp"))
                )
            assert not calls and bound.device_mesh._flatten().get_group() is flat.group()
            found = model(distribute_tensor(grid(4, 3), bound.device_mesh, [Shard(0)] * 2))
            assert found.full_tensor().equal(grid(4, 3) @ grid(7, 3).T)
            dist.barrier()

    run(4, job)


@pytest.mark.skipif(not hasattr(fsdp, "DataParallelMeshDims"), reason="this torch has no dp_mesh_dims")
@pytest.mark.parametrize("name", [None, "dp_tp", "data"])
def test_uneven_parameters_of_fsdp2_over_named_dims_gather_whole_and_save_right_or_not_at_all(name, tmp_path):
    def job(backend):
        bound, *_ = bind([SQUARE, *([SQUARE.flatten(name=name)] if name else [])], backend)
        for rows in (5, 6):
            model = nn.Linear(3, rows, bias=False)
            model.weight = nn.Parameter(distribute_tensor(grid(rows, 3), bound.device_mesh))
            dims = fsdp.DataParallelMeshDims(shard=("dp", "tp"))
            fsdp.fully_shard(model, mesh=bound.device_mesh, dp_mesh_dims=dims)
            assert model.weight.full_tensor().equal(grid(rows, 3))
            if TORCH == (2, 12):
                assert "weight" in message_of(fmesh.FmeshError, fmesh.save, tmp_path / "x", model.state_dict(), backend)
            else:
                fmesh.save(tmp_path / str(rows), model.state_dict(), backend)
                assert fmesh.load(tmp_path / str(rows))["weight"].equal(grid(rows, 3))

    bound_run(4, job)


def test_every_bound_axis_is_reachable_from_the_root_in_any_order_of_reading():
    root = make_mesh((2, 2, 2), ("a", "b", "c"))
    views = [
        root,
        root.flatten(("a", "c")),
        root.flatten(("c", "b")),
        root.flatten().unflatten("a_b_c", (1, 4, 2), ("one", "fsdp", "ep")),
    ]
    axes = {name: view[name] for view in views for name in view.axis_names}

    def job():
        start_fake(8, rank=5)
        for order in itertools.permutations(views, 2):
            with Backend("cpu") as backend:
                first = bind(order[0], backend)[order[0].axis_names[0]].device_mesh._get_root_mesh()
                bind(order[1], backend), bind(views, backend)
                for name, axis in axes.items():
                    assert ranks_of(first[name].get_group()) == ranks_of(first.get_group(name)) == axis.ranks(5)
                    assert first[name] == bind(axis, backend).device_mesh and tuple(
                        first[name].mesh.tolist()
                    ) == axis.ranks(5)

    alone(job)


def test_a_slice_that_torch_took_before_its_axis_was_bound_does_not_linger():
    def job(backend):
        early = bind(SQUARE["dp"], backend).device_mesh._get_root_mesh()["tp"]
        DTensor.from_local(torch.ones(2), early, [Shard(0)]) + 1
        tensor = DTensor.from_local(torch.ones(2), bind(SQUARE["tp"], backend).device_mesh, [Shard(0)]) + 1
        assert tensor.full_tensor().tolist() == [2] * 4

    bound_run(4, job)


def test_a_name_with_two_meanings_never_gives_the_other_group():
    world = make_mesh((4,), ("world",))

    def job(backend):
        inner, outer = (world.unflatten("world", (2, 2), names) for names in (("x", "ep"), ("ep", "y")))
        meshes = [bind(view, backend).device_mesh for view in (inner, outer)]
        meshes.append(bind(world, backend).device_mesh._unflatten(0, (2, 2), ("z", "x")))
        for device_mesh, name, axis in zip(
            meshes, ("ep", "ep", "x"), (inner["ep"], outer["ep"], inner["ep"]), strict=True
        ):
            assert ranks_of(device_mesh.get_group(name)) == axis.ranks(backend.rank)
        assert ranks_of(meshes[0].get_group("x")) == inner["x"].ranks(backend.rank)
        with pytest.raises(KeyError):
            meshes[0]._get_root_mesh()["ep"]
        assert all_reduces(meshes[0]) == 1

    bound_run(4, job)


@pytest.mark.parametrize("flattened", ["", "x", "y", "xy"])
def test_a_joined_name_that_two_views_share_is_left_for_torch_to_give_to_either(flattened):
    world = make_mesh((8,), ("world",))
    views = {name: world.unflatten("world", (2, cp, -1), ("dp", "cp", "tp")) for name, cp in [("x", 1), ("y", 2)]}

    def job():
        start_fake(8, rank=5)
        for used, view in views.items():
            with Backend("cpu") as backend:
                bound, _ = bind((views, [views[name].flatten(("dp", "cp"), name) for name in flattened]), backend)
                flat = bound[used]["dp", "cp"].device_mesh._flatten()
                assert ranks_of(flat.get_group()) == view["dp", "cp"].ranks(5)

    alone(job)


def test_of_axes_with_options_the_first_by_name_carries_the_merges_whatever_meshes_they_are_in():
    root = make_mesh((2, 2, 1), ("dp", "tp", "one"))
    options = {name: GroupOptions(timeout=timedelta(seconds=seconds)) for name, seconds in [("x", 11), ("y", 22)]}

    def job():
        start_fake(4)
        for whole, sliced in ["xy", "yx"]:
            with Backend("cpu", options=options) as backend:
                views = [root, root.flatten(("dp", "tp"), whole), root.flatten(("dp", "tp"), sliced)[sliced]]
                device_mesh = bind(views, backend)[0].device_mesh
                assert device_mesh.get_group("dp_tp") is device_mesh.get_group("x") is not device_mesh.get_group("y")

    alone(job)


def test_all_ranks_find_what_only_one_stage_has_bound():
    mesh = make_mesh((2, 2, 1), ("pp", "dp", "tp"))

    def job(backend):
        root = bind(mesh, backend).device_mesh
        bind([mesh.flatten(("dp", "tp"))["dp_tp"]] * (backend.rank < 2), backend)
        assert ranks_of(root["dp_tp"].get_group()) == mesh["dp"].ranks(backend.rank)

    bound_run(4, job)


def test_an_axis_on_a_backend_of_its_own_is_found_by_name_but_carries_no_merge():
    def job(rank):
        import torch.testing._internal.distributed.fake_pg

        with Backend("cpu", options={"unused": GroupOptions(backend="fake")}) as backend:
            root = bind([SQUARE, SQUARE.flatten(name="unused")], backend)[0].device_mesh
            assert dist.get_backend(root["unused"].get_group()) == "fake" and all_reduces(root) == 2
            tensor = DTensor.from_local(torch.ones(2), root, [Partial()] * 2)
            assert torch.compile(lambda x: x.full_tensor(), backend="aot_eager", fullgraph=True)(tensor).tolist() == [
                4,
                4,
            ]
            torch.save(tensor, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            bind(SQUARE.flatten(), backend)
            assert all_reduces(root) == 1
            dist.barrier()

    run(4, job)


@pytest.mark.parametrize(
    "options", [GroupOptions(dedicated=True), GroupOptions(timeout=timedelta(seconds=33))], ids=str
)
def test_a_plain_group_carries_the_merges_and_a_dedicated_one_never_does(options):
    def carriers(root):
        groups, all_reduce = [], funcol.all_reduce

        def recorded(tensor, reduceOp, group):
            groups.append(group[0].get_group(group[1]))
            return all_reduce(tensor, reduceOp, group)

        with mock.patch.object(funcol, "all_reduce", recorded):
            all_reduces(root)
        return groups

    def job(rank):
        with Backend("cpu", options={"alive": options}) as backend:
            bound, own, plain = bind([SQUARE, SQUARE.flatten(name="alive"), SQUARE.flatten(name="all")], backend)
            assert carriers(bound.device_mesh) == [plain.group()]
            assert bound.device_mesh.get_group("alive") is own.group()
            bound, own = bind([PERMUTED, PERMUTED.flatten(name="alive")], backend)
            assert (own.group() in carriers(bound.device_mesh)) != options.dedicated
            dist.barrier()

    run(4, job)


def test_a_late_view_over_an_axis_that_carries_no_merges_still_outdates_compiled_graphs():
    def job():
        import torch._dynamo

        start_fake(4)
        with Backend("cpu", options={"dp": GroupOptions(dedicated=True)}) as backend:
            assert bind(SQUARE, backend).device_mesh.ndim == 2
            with mock.patch.object(torch.compiler, "reset") as reset:
                bind(SQUARE.flatten(), backend)
        return reset.call_count

    assert alone(job) == 1


def test_reading_a_joined_name_changes_nothing_and_torch_cannot_give_a_name_a_second_meaning():
    def job(backend):
        root = bind([SQUARE, SQUARE.flatten(name="world")], backend)[0].device_mesh
        if backend.rank % 2:
            assert root["dp_tp"].size() == 4
        other = bind(SQUARE.flatten(("tp", "dp"), "dp_tp"), backend).device_mesh
        assert ranks_of(other.get_group("dp_tp")) == (0, 2, 1, 3)
        with pytest.raises(KeyError):
            root["dp_tp"]

        views = [SQUARE.flatten().unflatten("dp_tp", (2, 2), names) for names in (("x", "ep"), ("ep", "y"))]
        inner, outer = (each.device_mesh for each in bind(views, backend))
        with pytest.raises(fmesh.AxisError, match="another name"):
            outer._flatten("ep")
        assert ranks_of(inner.get_group("ep")) == SQUARE["tp"].ranks(backend.rank)

    bound_run(4, job)


def test_axes_of_size_one_flatten_on_permuted_ranks():
    def job(backend):
        bound = bind(make_mesh((4, 1), ("dp", "cp"), ranks=[3, 1, 2, 0]), backend)
        assert bound.device_mesh._flatten().get_group() is bound.group("dp")

    bound_run(4, job)


@pytest.mark.slow
def test_ranks_with_and_without_an_older_compiled_graph_run_the_same_collectives(tmp_path):
    def job(backend):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
        device_mesh = bind(SQUARE, backend).device_mesh
        tensor = DTensor.from_local(torch.ones(2), device_mesh, [Partial()] * 2)
        total, twin = (
            torch.compile(f, fullgraph=True)
            for f in (lambda x: x.full_tensor(), lambda y: y.full_tensor().contiguous())
        )
        with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
            assert total(tensor).tolist() == [4, 4]
            bind(SQUARE.flatten(), backend)
            # Rank 0 has never compiled its function, and the others have theirs in memory and on disk.
            assert (total if backend.rank else twin)(tensor).tolist() == [4, 4]
            for _ in range(2):  # The second comes from the disk on some ranks.
                doubled = torch.compile(lambda x: x.redistribute(placements=[Partial(), Partial()]))(tensor)
                assert all_reduces(doubled.device_mesh) == 1
                if backend.rank % 2:
                    torch.compiler.reset()

    bound_run(4, job, limit=240, timeout=timedelta(seconds=100))


def test_a_shared_group_is_labelled_with_all_its_axes():
    def job(backend):
        dense = bind(make_mesh((2, 2), ("batch", "tp")), backend)
        assert dense.group("tp").group_desc == "mesh_tp"
        bind(dense.mesh.flatten().unflatten("batch_tp", (2, 2), ("fsdp", "ep")), backend)
        assert [dense.group(axis).group_desc for axis in ("batch", "tp")] == ["mesh_batch+fsdp", "mesh_tp+ep"]

    bound_run(4, job)


def test_options_that_do_nothing_are_warned_of():
    def job():
        start_fake(4)
        options = dict.fromkeys(["tpp", "dp", "later", "never", "theirs"], GroupOptions(dedicated=True))
        with warnings.catch_warnings(record=True) as caught, Backend("cpu", options=options) as backend:
            warnings.simplefilter("always")
            backend.adopt(adopted := init_device_mesh("cpu", (4,), mesh_dim_names=("theirs",)))
            counts = []
            for mesh in (SQUARE, SQUARE.flatten(name="later"), fmesh.unbind(adopted)):
                bind(mesh, backend)
                counts.append(len(caught))
        return counts, [str(each.message) for each in caught]

    counts, (typo, adopted, unused) = alone(job)
    assert counts == [1, 1, 2] and "'tpp'" in typo and "Did you mean 'tp'?" in typo
    assert "'theirs'" in adopted and "adopted" in adopted and "'never'" in unused
