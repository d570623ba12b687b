"""Inputs on which torch's own meshes give wrong data, and ours do not."""

import copy
import functools
import io
import itertools
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed import fsdp
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fmesh
from fmesh import Backend, BindError, GroupOptions, NamedSharding, P, bind, make_mesh

from harness import JOB_TIMEOUT, TORCH, alone, bound_run, grid, message_of, put, run, start_fake

SQUARE = make_mesh((2, 2), ("a", "b"))
PLAIN = [P(), P("b"), P("b", "a"), P(("a", "b")), P(("b", "a"))]
PACKED = [P((2, "a")), P((3, "b")), P((2, "a"), "b"), P("a", (2, "b")), P((2, "b"), (3, "a"))]


def torchs(whole, device_mesh, spec):
    placements = NamedSharding(fmesh.unbind(device_mesh), spec).placements
    return distribute_tensor(whole, device_mesh, placements, src_data_rank=None)


def rows_on(device_mesh, rows):
    return distribute_tensor(grid(rows, 2), device_mesh, [Shard(0)] * device_mesh.ndim, src_data_rank=None)


def compiled_shapes(device_mesh, all_rows, *, dynamic=False):
    """The rows that one compiled function sees in each tensor, and how often it was compiled."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    rows_of = torch.compile(lambda x: (x.to_local() + 1, x.size(0)), backend=counter, fullgraph=True, dynamic=dynamic)
    return [rows_of(rows_on(device_mesh, rows))[1] for rows in all_rows], counter.frame_count


def test_a_graph_is_compiled_for_each_global_shape_unless_that_is_dynamic():
    def job():
        start_fake(4)
        theirs = init_device_mesh("cpu", (4,), mesh_dim_names=("theirs",))
        # When this fails on every supported torch, `shape_guard` can go.
        assert compiled_shapes(theirs, [8, 7]) == ([8, 8], 1)
        with Backend("cpu") as backend:
            backend.adopt(theirs)
            bound = bind(SQUARE, backend)
            joined = DeviceMesh._concatenate([bound["b"].device_mesh, bound["a"].device_mesh])
            for device_mesh in (bound.device_mesh, bound["b"].device_mesh, joined, theirs):
                assert compiled_shapes(device_mesh, [8, 7, 8, 7]) == ([8, 7, 8, 7], 2)
            assert compiled_shapes(bound["b"].device_mesh, [8, 12, 16], dynamic=True) == ([8, 12, 16], 1)

    alone(job)


def check_own_calls(tensor, whole, bound, path):
    """That save, restore, reshard and clip_grad_norm_ see `whole` in a DTensor."""
    backend, sharding = bound.backend, fmesh.unbind(tensor).sharding
    fmesh.save(path, {"w": tensor}, backend)
    assert fmesh.load(path)["w"].equal(whole)
    for spec in (P("b", "a"), P((2, "b"))):
        like, expected = {"w": NamedSharding(bound.mesh, spec)}, torchs(whole, bound.device_mesh, spec).to_local()
        assert fmesh.restore(path, backend, like=like)["w"].to_local().equal(expected)
        moved = fmesh.reshard({"w": tensor}, backend, like=like)
        assert moved["w"].to_local().equal(expected)
        assert fmesh.reshard(moved, backend, like={"w": sharding})["w"].to_local().equal(tensor.to_local())
    parameter = nn.Parameter(torch.zeros_like(tensor))
    parameter.grad = tensor.clone()
    torch.testing.assert_close(fmesh.clip_grad_norm_(parameter, 1.0, bound), whole.norm())
    torch.testing.assert_close(parameter.grad.to_local(), tensor.to_local() / whole.norm())


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "dynamic"), [("aot_eager", False), ("aot_eager", None), ("inductor", False)])
def test_a_compiled_gather_is_right_as_the_global_shape_changes(compiler, dynamic, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))

    def job(backend):
        bound, _ = bind((SQUARE, SQUARE.flatten()), backend)
        both = torch.compile(lambda x: (x.full_tensor(), x * 2), backend=compiler, fullgraph=True, dynamic=dynamic)
        with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
            for rows in (8, 7):
                gathered, doubled = both(put(grid(rows, 2), SQUARE, backend, ("a", "b")))
                assert gathered.equal(grid(rows, 2))
                check_own_calls(doubled, 2 * grid(rows, 2), bound, tmp_path / str(rows))

    bound_run(4, job, limit=400)


def test_redistribute_to_and_from_packed_tensors():
    def job(backend):
        bound, _ = bind((SQUARE, SQUARE.flatten()), backend)
        device_mesh = bound.device_mesh
        for whole in (grid(12, 6), grid(7, 2)):
            tensors = {spec: torchs(whole, device_mesh, spec) for spec in PLAIN + PACKED}
            for source, target in [*itertools.product(PACKED, tensors), *itertools.product(PLAIN, PACKED)]:
                found = tensors[source].redistribute(placements=tensors[target].placements)
                assert found.to_local().equal(tensors[target].to_local()), (source, target)

        whole, weights = grid(12, 6), grid(12, 6).flip(0)
        joined = DeviceMesh._concatenate([bound["b"].device_mesh, bound["a"].device_mesh])
        for each in (joined, bound["b", "a"].device_mesh, copy.deepcopy(device_mesh)):
            first, second = each.mesh_dim_names
            packed = torchs(whole, each, P((3, first))).requires_grad_()
            moved = packed.redistribute(placements=[Replicate(), Shard(0)])
            assert moved.to_local().equal(whole.chunk(2)[bound.axis_index(second)])
            (moved * torchs(weights, each, P(second))).sum().backward()
            assert packed.grad.full_tensor().equal(weights)

        wanted = torchs(whole, device_mesh, P((3, "b")))
        partial = DTensor.from_local(whole, device_mesh, [Partial()] * 2)
        assert partial.redistribute(placements=wanted.placements).to_local().equal(4 * wanted.to_local())
        assert (wanted + partial).full_tensor().equal(5 * whole)
        assert (torchs(whole, device_mesh, P((3, "a"))) + wanted).full_tensor().equal(2 * whole)

    bound_run(4, job)


def test_redistribute_of_packed_tensors_under_an_adopted_root():
    def job(backend):
        root = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "one", "b"))
        early = root["a", "b"]
        torchs(grid(12), early, P("a")).full_tensor()  # torch now keeps a planner for all equal meshes.
        backend.adopt(root)
        ours, late = bind(root, backend)["a", "b"].device_mesh, DeviceMesh._concatenate([root["b"], root["a"]])
        for device_mesh in (early, root, ours, late, copy.deepcopy(root)):
            for source, target in itertools.permutations([P((3, "a")), P((3, "b")), P("a"), P("b")], 2):
                packed, wanted = (torchs(grid(12), device_mesh, spec) for spec in (source, target))
                assert packed.redistribute(placements=wanted.placements).to_local().equal(wanted.to_local())
            torch.save(packed, file := io.BytesIO())
            assert b"fmesh._" not in pickle.dumps(packed)
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            assert loaded.device_mesh == device_mesh and loaded.full_tensor().equal(grid(12))

    bound_run(4, job)


@pytest.mark.slow
def test_redistribute_of_packed_tensors_on_three_axes_and_in_compiled_code():
    mesh = make_mesh((2, 2, 2), ("a", "b", "c"))
    specs = [P((3, "a"), ("c", "b")), P(("c", "a"), (2, "b")), P((2, "c"), ("a", "b")), P(("c", "a", "b")), P("b", "a")]

    def job(backend):
        bind((mesh, mesh.flatten(("a", "b"))), backend)
        tensors = [fmesh.device_put(grid(12, 12), NamedSharding(mesh, spec), backend) for spec in specs]
        for source, target in itertools.product(tensors, repeat=2):
            assert source.redistribute(placements=target.placements).to_local().equal(target.to_local())

    def compiled(backend):
        packed, wanted = put(grid(12, 2), SQUARE, backend, (3, "a")), put(grid(12, 2), SQUARE, backend, "b")
        move = torch.compile(lambda x: x.redistribute(placements=wanted.placements), backend="aot_eager")
        assert move(packed).to_local().equal(wanted.to_local())

    bound_run(8, job)
    bound_run(4, compiled)


def test_what_fsdp2_makes_of_a_packed_weight_trains_and_is_gathered_right_or_refused():
    def job(backend):
        bound = bind(SQUARE, backend)
        for shard_dim in (0, 1):
            model = nn.Linear(4, 8, bias=False)
            model.weight = nn.Parameter(put(grid(8, 4), SQUARE["b"], backend, (2, "b")))
            fsdp.fully_shard(model, mesh=bound["a"].device_mesh, shard_placement_fn=lambda _, dim=shard_dim: Shard(dim))
            model.weight.grad = model.weight.detach().clone()
            torch.testing.assert_close(fmesh.clip_grad_norm_(model.weight, 1e9, bound), grid(8, 4).norm())
            torch.optim.SGD(model.parameters(), lr=0.5).step()
            if shard_dim:
                assert model.weight.full_tensor().equal(grid(8, 4) / 2)
            else:
                assert "shard_placement_fn" in message_of(BindError, model.weight.full_tensor)
                assert "shard_placement_fn" in message_of(BindError, fmesh.unbind, model.weight)

    bound_run(4, job)


def test_torch_still_cannot_redistribute_a_packed_tensor():
    """When this fails on every supported torch, `packed` can go."""

    def job(rank):
        device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        packed, wanted = (torchs(grid(12), device_mesh, spec) for spec in (P((3, "a")), P("b")))
        if TORCH < (2, 12):
            return not message_of(ValueError, packed.redistribute, placements=wanted.placements)
        return packed.redistribute(placements=wanted.placements).to_local().equal(wanted.to_local())

    assert not all(run(4, job))


def test_our_own_calls_on_packed_and_uneven_tensors_and_gathers_on_an_adopted_mesh(tmp_path):
    def job(backend):
        theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        with Backend("cpu") as adopting:
            adopting.adopt(theirs)
            theirs._flatten()
            adopted = bind(theirs, adopting)
            for name, bound in (("ours", bind((SQUARE, SQUARE.flatten()), backend)[0]), ("theirs", adopted)):
                for number, spec in enumerate([P((3, "a"), "b"), P(("a", "b"))]):
                    tensor = fmesh.device_put(grid(5, 3), NamedSharding(bound.mesh, spec), bound.backend)
                    assert tensor.to_local().equal(torchs(grid(5, 3), bound.device_mesh, spec).to_local())
                    check_own_calls(tensor, grid(5, 3), bound, tmp_path / f"{name}{number}")

            for rows, gathers in ((5, 2), (8, 1)):
                tensor = put(grid(rows), adopted.mesh, adopting, ("a", "b"))
                with CommDebugMode() as counter:
                    assert tensor.full_tensor().equal(grid(rows))
                assert sum(n for op, n in counter.get_comm_counts().items() if "gather" in str(op)) == gathers
                assert copy.deepcopy(tensor).full_tensor().equal(grid(rows))
        assert rows_on(theirs, 5).full_tensor().equal(grid(5, 2))
        assert b"fmesh._" not in pickle.dumps(theirs) and pickle.loads(pickle.dumps(theirs))._flatten_mapping["a_b"]
        torch.save(tensor, file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).device_mesh == theirs

    bound_run(4, job)


@pytest.mark.skipif(not hasattr(fsdp, "DataParallelMeshDims"), reason="this torch has no dp_mesh_dims")
def test_uneven_tensors_gather_whole_over_axes_that_fsdp2_has_flattened():
    def job(backend):
        theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("x", "y"))
        for device_mesh in (bind(SQUARE, backend).device_mesh, theirs):
            model = nn.Linear(2, 5, bias=False)
            model.weight = nn.Parameter(distribute_tensor(grid(5, 2), device_mesh))
            dims = fsdp.DataParallelMeshDims(shard=device_mesh.mesh_dim_names)
            fsdp.fully_shard(model, mesh=device_mesh, dp_mesh_dims=dims)
            if device_mesh is theirs:
                backend.adopt(theirs)
            ours = put(grid(5, 2), fmesh.unbind(device_mesh), backend, device_mesh.mesh_dim_names)
            for tensor in (model.weight, ours, rows_on(device_mesh, 5), model.weight.detach() * 1):
                assert tensor.full_tensor().equal(grid(5, 2))

    bound_run(4, job)


def test_a_mesh_without_some_ranks_leaves_torchs_local_groups_working():
    def job(rank):
        names = dist.distributed_c10d._world.pg_names
        before = dict(names)
        with Backend("cpu") as backend:
            bind(SQUARE.select("a", 0), backend)
            dist.all_gather_object(counts := [None] * 4, len(names))
            assert len(set(counts)) == 1  # Or the next lines would hang.
            if rank in (1, 2):
                group = dist.new_group([1, 2], use_local_synchronization=True)
                dist.all_reduce(total := torch.tensor(rank), group=group)
                assert total == 3
                dist.destroy_process_group(group)
            dist.barrier()
        assert names == before
        bind(SQUARE.select("a", 1), Backend("cpu"))
        dist.barrier()
        dist.destroy_process_group()

    run(4, job)


def test_graphs_on_disk_are_told_apart_by_the_names_of_groups_that_were_adopted_late():
    def identity_after(spare_groups):
        start_fake(4)
        backend = Backend("cpu", options={"b": GroupOptions(timeout=JOB_TIMEOUT / 2)})
        device_mesh = bind(SQUARE["b"], backend).device_mesh
        backend.adopt([dist.new_group([0, 1]) for _ in range(1 + spare_groups)][-1])
        bind(SQUARE.flatten().unflatten("a_b", (2, 2), ("x", "y"))["y"], backend)
        return repr(device_mesh._flatten_rank_map)  # The key of torch's disk cache has this.

    first, again, other = (alone(functools.partial(identity_after, spare)) for spare in (0, 0, 1))
    assert first == again != other


def test_under_local_tensor_mode_we_give_each_ranks_value_or_an_error():
    def job():
        start_fake(4)
        bound = bind(SQUARE, Backend("cpu"))
        device_mesh = bound.device_mesh
        with LocalTensorMode(4):
            assert "get_local_rank" in message_of(BindError, bound.axis_index, "a")
            assert "get_coordinate" in message_of(BindError, lambda: bound.coordinate)
            grad = distribute_tensor(grid(4), device_mesh, [Replicate(), Shard(0)])
            parameter = nn.Parameter(torch.zeros_like(grad))
            parameter.grad = grad
            norms = [fmesh.clip_grad_norm_(parameter, 1e9, bound, norm_type=order) for order in (1, math.inf)]
        return [norm.reconcile().item() for norm in norms]

    assert alone(job) == [6, 3]
