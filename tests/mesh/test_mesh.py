import enum
import pickle

import attrs
import numpy as np
import pytest
import torch

import fmesh
from fmesh import AxisError, LayoutError, concatenate, make_mesh

MESH = make_mesh((2, 4), ("dp", "tp"))


class Axis(enum.StrEnum):
    DATA = "dp"
    TENSOR = "tp"


OldAxis = enum.Enum("OldAxis", {"DATA": "dp", "TENSOR": "tp"}, type=str)


def test_slices_in_any_order_and_flattens_axes_that_are_apart():
    mesh = make_mesh((2, 2, 2), ("a", "b", "c"))
    assert mesh["c", "a"].ranks(0) == (0, 4, 1, 5)
    flat = mesh.flatten(("a", "c"), "ac")
    assert flat.axis_names == ("ac", "b")
    assert flat["b", "ac"].ranks(0) == (0, 1, 4, 5, 2, 3, 6, 7)
    assert mesh.flatten().axis_names == ("a_b_c",)
    assert mesh["b"].copies() == ((0, 2), (1, 3), (4, 6), (5, 7))


def test_a_mesh_is_frozen():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        MESH.axis_names = ("a", "b")
    assert attrs.evolve(MESH, axis_names=("a", "b")).root == MESH
    with pytest.raises(LayoutError, match="each axis needs one name"):
        attrs.evolve(MESH, axis_names=("a",))


def test_a_universe_is_its_ranks_shape_names_and_name():
    others = [
        make_mesh((2, 4), ("dp", "tp"), universe="actor"),
        make_mesh((2, 4), ("dp", "ep")),
        make_mesh((4, 2), ("dp", "tp")),
        make_mesh((2, 4), ("dp", "tp"), ranks=range(1, 9)),
    ]
    assert len({mesh.universe.id for mesh in [MESH, *others]}) == 5
    assert all(mesh["dp"] != MESH["dp"] for mesh in others)
    assert MESH.universe.ranks == tuple(range(8))
    assert others[0].select("dp", 1).universe.name == "actor"
    assert MESH["tp", "dp"] != MESH["tp", "dp"].root == MESH


def test_a_large_mesh_stays_small():
    big = make_mesh((2, 4096, 2, 8), ("pp", "dp", "cp", "tp"))
    for mesh in (big, big.select("cp", 1), big.select("dp", slice(None, None, -2)).select("tp", 3)):
        assert len(pickle.dumps(mesh)) < 300
    assert big.select("cp", 1).coordinate(131_071) == {"pp": 1, "dp": 4095, "tp": 7}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_input_as_people_write_it(device):
    cpu_ranks = torch.arange(8)
    with torch.device(device):
        meshes = [
            make_mesh([2, 4], ["dp", "tp"]),
            make_mesh(torch.Size([2, 4]), ("dp", "tp")),
            make_mesh((np.int64(2), np.uint8(4)), np.array(["dp", "tp"])),
            make_mesh(np.array([2, 4]), (Axis.DATA, Axis.TENSOR)),
            make_mesh((2, 4), list(OldAxis)),
            make_mesh((2, 4), Axis),
            make_mesh(MESH.shape.values(), MESH.shape.keys()),
            make_mesh((-1, 4), ("dp", "tp"), ranks=range(8)),
            make_mesh((2, 4), ("dp", "tp"), ranks=np.arange(8).reshape(2, 4)),
            make_mesh((2, -1), ("dp", "tp"), ranks=cpu_ranks.view(2, 4)),
            make_mesh((2, 4), ("dp", "tp"), ranks=list(cpu_ranks)),
            make_mesh((2, 4), ("dp", "tp"), ranks=[[0, 1, 2, 3], range(4, 8)]),
        ]
        for mesh in meshes:
            assert (mesh, hash(mesh), repr(mesh)) == (MESH, hash(MESH), "Mesh(dp=2, tp=4)")
            assert pickle.dumps(mesh).count(b"Axis") == 0
            assert mesh[["tp", "dp"]] == mesh[Axis.TENSOR, OldAxis.DATA] == MESH["tp", "dp"]
            assert mesh.flatten().axis_names == ("dp_tp",)
            assert mesh.select("dp", np.int32(1)).ranks(cpu_ranks[5]) == (4, 5, 6, 7)
    assert meshes[3]["tp"].axis_names[0] is Axis.TENSOR


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: make_mesh((2, 0), ("a", "b")), LayoutError, r"positive, but got \(2, 0\)"),
        (lambda: make_mesh((2, -2), ("a", "b")), LayoutError, "positive"),
        (lambda: make_mesh((2, -1), ("a", "b")), LayoutError, r"ranks=range\(world_size\)"),
        (lambda: make_mesh((-1, -1), ("a", "b"), ranks=range(4)), LayoutError, "at most one"),
        (lambda: make_mesh((-1, 3), ("a", "b"), ranks=range(4)), LayoutError, "number of ranks, 4"),
        (lambda: make_mesh((8 / 4,), ("a",)), TypeError, r"got 2.0 \(float\)"),
        (lambda: make_mesh((True,), ("a",)), TypeError, r"got True \(bool\)"),
        (lambda: make_mesh((np.True_,), ("a",)), TypeError, "must be an int"),
        (lambda: make_mesh(torch.tensor([True]), ("a",)), TypeError, "must be an int"),
        (lambda: make_mesh(4, ("a",)), TypeError, "tuple or list"),
        (lambda: make_mesh((2, 2), ("a",)), LayoutError, "one size and one name"),
        (lambda: make_mesh((2, 2), ("a", "a")), AxisError, "'a' occurs twice"),
        (lambda: make_mesh((2,), ("",)), AxisError, "must not be empty"),
        (lambda: make_mesh((), ()), AxisError, "at least one axis"),
        (lambda: make_mesh((2, 2), "dp"), TypeError, r"such as \('dp',\)"),
        (lambda: make_mesh((2, 2), {"dp", "tp"}), TypeError, "tuple or list"),
        (lambda: make_mesh((2,), (0,)), TypeError, "must be a str"),
        (lambda: make_mesh((2,), ("a",), universe=1), TypeError, "must be a str"),
        (lambda: make_mesh((4,), ("a",), ranks=[0, 1, 2, 2]), LayoutError, "rank 2 is repeated"),
        (lambda: make_mesh((2,), ("a",), ranks=[0, -1]), LayoutError, "negative"),
        (lambda: make_mesh((2,), ("a",), ranks=range(-1, 1)), LayoutError, "negative"),
        (lambda: make_mesh((2,), ("a",), ranks=[0.0, 1.0]), TypeError, "must be an int"),
        (lambda: make_mesh((2,), ("a",), ranks=[]), LayoutError, "empty"),
        (lambda: make_mesh((2, 3), ("a", "b"), ranks=np.arange(6).reshape(3, 2)), LayoutError, r"shape \(3, 2\)"),
        (lambda: make_mesh((3,), ("a",), ranks=[[0, 1], [2]]), LayoutError, "one length"),
        (lambda: make_mesh((2,), ("a",), ranks=torch.arange(2, device="meta")), LayoutError, "meta device"),
        (lambda: make_mesh((10**6, 10**6), ("a", "b")), LayoutError, "up to 16,777,216 ranks"),
        (lambda: make_mesh((-1,), ("a",), ranks=range(10**30)), LayoutError, "up to 16,777,216 ranks"),
        (lambda: make_mesh((1,), ("a",), ranks=[1 << 24]), LayoutError, "up to 16,777,216 ranks"),
        (lambda: make_mesh([1] * 65, [f"a{i}" for i in range(65)]), LayoutError, "at most 64 axes"),
        (lambda: MESH["tpp"], AxisError, r"^mesh \(dp=2, tp=4\) has no axis 'tpp'. Did you mean 'tp'\?$"),
        (lambda: MESH["dp"]["tp"], AxisError, "Its root has"),
        (lambda: MESH["dp", "dp"], AxisError, "twice"),
        (lambda: MESH[()], AxisError, "at least one axis"),
        (lambda: MESH[0], TypeError, "must be a str"),
        (lambda: list(MESH), TypeError, "not iterable"),
        (lambda: MESH.flatten("dp"), TypeError, "tuple or list"),
        (lambda: MESH.flatten(("dp",), "tp"), AxisError, "twice"),
        (lambda: MESH.unflatten("tp", (2, 3), ("a", "b")), LayoutError, "number of ranks, 4"),
        (lambda: MESH.unflatten("tp", (2, 2), ("dp", "b")), AxisError, "twice"),
        (lambda: MESH["tp"].select("tp", slice(2)), LayoutError, "one copy"),
        (lambda: MESH.select("dp", 2), LayoutError, "selects nothing"),
        (lambda: MESH.select("dp", -3), LayoutError, "selects nothing"),
        (lambda: MESH.select("dp", slice(1, 1)), LayoutError, "selects nothing"),
        (lambda: MESH.select("dp", True), TypeError, "must be an int"),
        (lambda: MESH.flatten().select("dp_tp", 3), LayoutError, r"slice\(3, 4\)"),
        (lambda: MESH.ranks(8), LayoutError, "rank 8 is not in"),
        (lambda: concatenate(), LayoutError, "at least one"),
        (lambda: concatenate([MESH["dp"], MESH["tp"]]), TypeError, "must be an fmesh.Mesh"),
        (lambda: concatenate(MESH["dp"], MESH.flatten()), LayoutError, "overlap"),
        (
            lambda: concatenate(MESH["dp"], make_mesh((2, 4), ("dp", "tp"), universe="x")["tp"]),
            LayoutError,
            "one universe",
        ),
    ],
)
def test_bad_input_names_its_cause(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_an_unflatten_that_no_layout_expresses_names_the_way_out():
    uneven = make_mesh((2, 2, 3), ("a", "b", "c")).flatten(("a", "c"), "ac")
    assert uneven["ac"].ranks(0) == (0, 1, 2, 6, 7, 8)
    with pytest.raises(LayoutError, match=r"Sizes \(2, 3\) work.*make_mesh\(sizes, names, ranks="):
        uneven.unflatten("ac", (3, 2), ("x", "y"))


def test_errors_are_also_the_builtin_that_callers_expect():
    bases = {
        "Layout": ValueError,
        "Axis": KeyError,
        "Tree": ValueError,
        "Bind": RuntimeError,
        "Checkpoint": RuntimeError,
    }
    for name, base in bases.items():
        assert {fmesh.FmeshError, base} < set(getattr(fmesh, f"{name}Error").__mro__)
