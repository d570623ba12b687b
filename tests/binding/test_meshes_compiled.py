"""Meshes, specs and shardings under `torch.compile(fullgraph=True)`. The oracle is the same function, run eagerly."""

import enum

import pytest
import torch
import torch.distributed as dist

import fmesh
from fmesh import NamedSharding, P

from compiling import Compiled, forked
from harness import grid, put, start_fake

pytestmark = pytest.mark.slow
X = torch.zeros(2)
each_mode = pytest.mark.parametrize("dynamic", [None, True, False])


class Name(enum.StrEnum):
    DP = "dp"
    TP = "tp"


def meshes():
    """Fresh meshes over twelve ranks, each with the axes dp and tp."""
    return [
        fmesh.make_mesh((2, 6), ("dp", "tp")),
        fmesh.make_mesh((3, 4), ("dp", "tp")),
        fmesh.make_mesh((4, 3), ("tp", "dp")),
        fmesh.make_mesh((12, 1), ("dp", "tp")),
        fmesh.make_mesh((3, 4), (Name.DP, Name.TP)),
        fmesh.make_mesh((3, 4), ("dp", "tp"), ranks=torch.arange(12).reshape(4, 3).T),
        fmesh.make_mesh((3, 4), ("dp", "tp"), ranks=range(11, -1, -1)),
        fmesh.make_mesh((3, 4), ("dp", "tp"), ranks=[3, 1, 0, 2, 7, 5, 6, 4, 11, 8, 9, 10]),
        fmesh.make_mesh((3, 4), ("dp", "tp"), ranks=[7, 1, 0, 2, 3, 5, 6, 4, 11, 8, 9, 10]),
        fmesh.make_mesh((2, 3, 2), ("a", "tp", "b")).flatten(("b", "a"), "dp"),
        fmesh.make_mesh((2, 3, 2), ("tp", "pp", "dp"))["dp", "tp"],
    ]


def check_each_then_equal_ones(compiled, cases):
    for arguments in cases():
        compiled.check(*arguments)
    count = compiled.count
    for arguments in cases():
        compiled.check(*arguments)
    assert compiled.count == count


@each_mode
@forked
def test_coordinates_sizes_and_slices_follow_the_mesh_and_the_backend(dynamic):
    def places(x, bound):
        numbers = [bound.axis_index("dp"), bound.axis_index(Name.TP), bound["tp"].axis_index("tp")]
        numbers += [bound.shape["tp"], bound.mesh.shape["dp"], bound.mesh["tp", "dp"].size, bound.coordinate["dp"]]
        return [x + number for number in numbers], "pp" in bound, bound["tp", "dp"].mesh

    compiled = Compiled(places, dynamic=dynamic)
    for rank, count in ((7, None), (2, 2)):
        start_fake(12, rank)
        with fmesh.Backend("cpu") as first, fmesh.Backend("cpu") as second:
            backends = iter([first, second])
            check_each_then_equal_ones(
                compiled, lambda n=count, b=backends: [(X, each) for each in fmesh.bind(meshes()[:n], next(b))]
            )
        dist.destroy_process_group()


@each_mode
@forked
def test_specs_and_shardings_are_made_in_compiled_code(dynamic):
    def make(x, mesh, axis):
        specs = [P(), P(axis, None), P(None, ("tp", "dp")), P((2, axis)), P([Name.DP], "tp")]
        shardings = [NamedSharding(mesh, spec) for spec in specs]
        return x + 1, specs, shardings, mesh.sharding((2, axis)), shardings[1] == mesh.sharding("dp")

    compiled = Compiled(make, dynamic=dynamic)
    check_each_then_equal_ones(compiled, lambda: [(X, mesh, axis) for mesh in meshes()[2:6] for axis in ("dp", "tp")])


@each_mode
@forked
def test_placements_follow_the_sharding(dynamic):
    specs = [("dp",), (None, "dp"), (("dp", "tp"),), (("tp", "dp"),), ((2, "tp"),), ((3, "tp"),)]

    def compare(x, sharding):
        placements = [*sharding.placements, *sharding.mesh.sharding(("tp", "dp")).placements]
        return x + 1, [[each == other for other in known] for each in placements]

    known = list({each for mesh in meshes()[:3] for spec in specs for each in mesh.sharding(*spec).placements})
    compiled = Compiled(compare, dynamic=dynamic)
    check_each_then_equal_ones(compiled, lambda: [(X, m.sharding(*spec)) for m in meshes()[:3] for spec in specs])


@forked
def test_a_dtensor_is_redistributed_by_a_sharding_that_compiled_code_makes():
    start_fake(12, 7)
    backend = fmesh.Backend("cpu")
    compiled = Compiled(
        lambda x, mesh: x.redistribute(placements=mesh.sharding("tp", "dp").placements).to_local(), "aot_eager"
    )
    for mesh in meshes()[:3]:
        block = compiled.check(put(grid(12, 12), mesh, backend), mesh)
        assert torch.equal(block, grid(12, 12)[mesh.sharding("tp", "dp").indices((12, 12), 7)])


@forked
def test_an_unknown_axis_is_an_error():
    def misspelt(x, mesh):
        return x + 1, mesh.sharding("tpp")

    with pytest.raises(torch._dynamo.exc.Unsupported):
        Compiled(misspelt).compiled(X, meshes()[0])
    with pytest.raises(fmesh.AxisError, match="has no axis 'tpp'"):
        torch.compile(misspelt, backend="eager")(X, meshes()[0])
