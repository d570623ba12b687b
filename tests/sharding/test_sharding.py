import itertools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import ShardOrderEntry
from torch.distributed.tensor.placement_types import _StridedShard

import fmesh
from fmesh import NamedSharding, P, make_mesh

from harness import TORCH, bound_run, grid, message_of, put, run

MESH = make_mesh((3, 2), ("dp", "tp"))


@pytest.mark.slow
def test_placements_are_traced_into_a_full_graph():
    def matches(x, sharding):
        # torch 2.12 cannot return a strided placement from a graph, and 2.16 cannot read its factor in one.
        return x + 1, [[each == other for other in known] for each in sharding.placements]

    known = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2), _StridedShard(0, split_factor=3)]
    cases = {P(): (0, 0), P(None, "tp"): (0, 2), P(("dp", "tp")): (1, 1), P(("tp", "dp")): (3, 1), P((3, "tp")): (0, 4)}
    for spec, places in cases.items():
        torch.compiler.reset()
        traced = torch.compile(matches, backend="eager", fullgraph=True)
        expected = [[known[place] == other for other in known] for place in places]
        assert traced(torch.ones(1), NamedSharding(MESH, spec))[1] == expected


def test_specs_have_one_form():
    assert P("dp") == P("dp", None) == P(("dp",), ()) == P(["dp"]) != P(None, "dp")
    assert P() == P(None)
    assert repr(P(None, "a", ("b", "c"), None)) == "P(None, 'a', ('b', 'c'))"


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: P("dp", "dp"), fmesh.AxisError, "only once"),
        (lambda: P(0), TypeError, "axis name or None"),
        (lambda: NamedSharding(MESH, P("tpp")), fmesh.AxisError, "Did you mean 'tp'"),
        (lambda: NamedSharding(MESH, ("dp",)), TypeError, "must be a P"),
        (lambda: NamedSharding(MESH, P(None, "dp")).indices((4,), 0), fmesh.LayoutError, "only 1 dims"),
        (lambda: NamedSharding(MESH, P()).indices((4,), 6), fmesh.LayoutError, "rank 6 is not in"),
        (lambda: NamedSharding(MESH, P()).indices((-4,), 0), fmesh.LayoutError, "negative"),
    ],
)
def test_bad_shardings(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_indices_are_what_dtensor_holds():
    def job(rank):
        device_mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
        specs = {
            P("dp"): [Shard(0), Replicate()],
            P("tp", "dp"): [Shard(1), Shard(0)],
            P(("dp", "tp")): [Shard(0), Shard(0)],
            P(): [Replicate(), Replicate()],
        }
        for (spec, placements), rows in itertools.product(specs.items(), (0, 1, 2, 4, 7, 12, 13)):
            whole = grid(rows, 4)
            theirs = distribute_tensor(whole, device_mesh, placements, src_data_rank=None)
            sharding = NamedSharding(MESH, spec)
            assert torch.equal(whole[sharding.indices(whole.shape, rank)], theirs.to_local())
            assert fmesh.unbind(theirs).sharding == sharding

    run(6, job)


def test_indices_are_what_fsdp2_over_tp_holds():
    sharding = NamedSharding(MESH, P(("tp", "dp")))
    assert [sharding.indices((7,), rank) for rank in (4, 5)] == [(slice(4, 4),), (slice(6, 7),)]

    def job(backend):
        theirs = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
        for rows in (2, 3, 7, 8, 12, 13):
            whole, layer = grid(rows, 2), nn.Module()
            layer.weight = nn.Parameter(distribute_tensor(whole, theirs["tp"], [Shard(0)], src_data_rank=None))
            fully_shard(layer, mesh=theirs["dp"])
            assert torch.equal(layer.weight.to_local(), whole[sharding.indices(whole.shape, backend.rank)])
            # The optimizer's moments and the state dict get their specs from torch's ops, not from FSDP2.
            for held in (layer.weight, layer.state_dict()["weight"], torch.zeros_like(layer.weight) + layer.weight):
                shard = fmesh.unbind(held)
                assert shard.sharding == sharding
                assert torch.equal(fmesh.bind(shard, backend).full_tensor(), whole)
            assert put(whole, MESH, backend, ("tp", "dp")).placements == layer.weight.placements

    bound_run(6, job)


def test_every_order_of_three_axes_gathers_to_the_whole():
    mesh = make_mesh((2, 2, 2), ("a", "b", "c"))

    def job(backend):
        for order, rows in itertools.product(itertools.permutations("abc"), (8, 11)):
            tensor = put(grid(rows), mesh, backend, order)
            assert torch.equal(tensor.full_tensor(), grid(rows))
            assert fmesh.unbind(tensor).sharding.spec == P(order)

    bound_run(8, job)


def test_placements_that_p_cannot_express_are_refused_by_path():
    def job(backend):
        device_mesh = fmesh.bind(make_mesh((2, 2), ("dp", "tp")), backend).device_mesh

        def refusal(placements, shape):
            tensor = DTensor.from_local(torch.ones(2), device_mesh, placements, shape=shape, stride=(1,))
            return message_of(fmesh.BindError, fmesh.unbind, {"model": [tensor]})

        assert "at 'model.0': only shards and replicas" in refusal([Partial(), Replicate()], (2,))
        assert "splits them further" in refusal([Shard(0), _StridedShard(0, split_factor=2)], (8,))
        assert "but its data has shape (2,)" in refusal([Shard(0), Replicate()], (6,))

        custom = DTensor.from_local(grid(4, 2)[[0, 2, 1, 3][backend.rank]], device_mesh, [Shard(0), Shard(0)])
        custom._spec.shard_order = (ShardOrderEntry(0, (1, 0)),)
        assert fmesh.unbind(custom).sharding.spec == P(("tp", "dp"))
        assert torch.equal(fmesh.bind(custom, backend).full_tensor(), grid(8))

        if TORCH >= (2, 13):
            mesh = fmesh.unbind(device_mesh)
            viewed = put(grid(2, 4), mesh, backend, "tp", "dp").view(8)
            assert torch.equal(fmesh.bind(viewed, backend).full_tensor(), grid(8))

    bound_run(4, job)


def test_a_mesh_makes_its_shardings():
    mesh = fmesh.make_mesh((2, 2), ("dp", "tp"))
    for partitions in [(), ("dp", None), (None, ("tp", "dp")), ((2, "tp"), ["dp"])]:
        assert mesh.sharding(*partitions) == fmesh.NamedSharding(mesh, fmesh.P(*partitions))
    with pytest.raises(fmesh.AxisError, match="Did you mean 'tp'"):
        mesh.sharding("tpp")
