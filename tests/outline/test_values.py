"""Plain values beyond numbers and text, and conversions between floating dtypes."""

import argparse
import datetime
import enum
import http
import io
import itertools
import pathlib
import pstats
import types
import zoneinfo

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fmesh
from fmesh import CheckpointError, NamedSharding, P, TensorInfo, load, make_mesh, restore, save

from compare import assert_same
from harness import bound_run, grid, message_of, put, run_python


class Task(enum.StrEnum):
    CAUSAL, MASKED = "causal", "masked"


class Access(enum.Flag):
    READ, WRITE, RUN = enum.auto(), enum.auto(), enum.auto()


class Count(int):
    pass


VALUES = [
    {3, "a", (1, None)},
    frozenset([2.5, frozenset()]),
    range(2**60, -3, -7),
    pathlib.Path("a/b"),
    pathlib.PureWindowsPath("C:/x"),
    datetime.date(2024, 2, 29),
    datetime.datetime(2024, 2, 29, 1, 2, 3, 4),
    datetime.datetime(2024, 2, 29, tzinfo=datetime.timezone(datetime.timedelta(hours=-3))),
    datetime.time(1, 2, fold=1),
    datetime.timedelta(-1, 2, 3),
    torch.bfloat16,
    torch.qint8,
    torch.device("cuda", 3),
    argparse.Namespace(rate=0.1, inner=types.SimpleNamespace(dtype=torch.int8, sizes=[1, 2])),
    {pathlib.Path("k"): 1, torch.float32: 2, datetime.date.min: 3},
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_it_was(value, tmp_path):
    save(tmp_path, {"plain": value, "own": fmesh.PerRank([value])})
    found = load(tmp_path)
    assert_same([found["plain"], found["own"][0][0]], [value, value])
    assert repr(found["plain"]) == repr(value) or isinstance(value, set | frozenset)


def test_a_time_zone_comes_back(tmp_path):
    save(tmp_path, moment := datetime.datetime(2024, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")))
    assert load(tmp_path).isoformat() == moment.isoformat() and load(tmp_path).tzinfo is moment.tzinfo


def test_a_stream_keeps_its_position_and_a_namespace_its_tensors(tmp_path):
    (stream := io.BytesIO(b"abcdef")).seek(4)
    save(tmp_path, types.SimpleNamespace(stream=stream, weight=grid(2)))
    found = load(tmp_path)
    assert (found.stream.read(), found.stream.getvalue()) == (b"ef", b"abcdef") and found.weight.equal(grid(2))


def test_enums_and_subclasses_are_their_class_where_like_has_it_and_otherwise_their_value(tmp_path):
    saved = {
        "task": Task.MASKED,
        "access": Access.READ | Access.RUN,
        "tasks": [Task.MASKED, Task.CAUSAL],
        "set": {Task.MASKED},
        "keys": {Task.MASKED: 1},
        "version": torch.__version__,
        "count": Count(3),
    }
    save(tmp_path, saved)
    plain = ["masked", 5, ["masked", "causal"], {"masked"}, {"masked": 1}, str(torch.__version__), 3]
    assert_same(list(load(tmp_path).values()), plain)
    like = [Task.CAUSAL, Access.WRITE, [Task.CAUSAL], {Task.CAUSAL}, {}, type(torch.__version__)("0"), Count(0)]
    found = load(tmp_path, like=dict(zip(saved, like, strict=True)) | {"keys": {Task.MASKED: 0}})
    assert_same(found, saved)
    assert type(found["set"].pop()) is Task


def test_an_enum_goes_by_name_when_its_members_are_renumbered(tmp_path):
    save(tmp_path, [enum.Enum("Mode", "A B").B])
    longer, shorter = enum.Enum("Mode", "NEW A B"), enum.Enum("Mode", "A")
    assert load(tmp_path, like=[longer.A]) == [longer.B]
    save(tmp_path / "keys", {member: member.name for member in enum.Enum("Mode", "A B")})
    assert load(tmp_path / "keys", like={longer.A: None, longer.B: None}) == {longer.A: "A", longer.B: "B"}
    assert "is Mode.B, but" in message_of(CheckpointError, load, tmp_path, like=[shorter.A])


@pytest.mark.slow
def test_loading_imports_nothing(tmp_path):
    save(tmp_path, [*VALUES, http.HTTPStatus.OK, pstats.SortKey.TIME])
    script = "import sys, fmesh; before = set(sys.modules); fmesh.load(sys.argv[1]); print(set(sys.modules) - before)"
    assert run_python("-c", script, tmp_path).strip() == "set()"


def test_ranks_agree_on_a_set_whatever_its_order(tmp_path):
    bound_run(2, lambda backend: save(tmp_path, set([0, 8, 16][:: 1 - 2 * backend.rank]), backend))
    assert load(tmp_path) == {0, 8, 16}


FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn]


@pytest.mark.parametrize("write", [save, lambda path, tree: dcp.save(tree, checkpoint_id=path, no_dist=True)])
def test_cast_converts_as_torch_does(write, tmp_path):
    special = torch.tensor([0.0, -0.0, 1e-30, 1e30, torch.inf, 1 + 2**-8 + 2**-30], dtype=torch.float64)
    numbers = torch.cat(
        [special, torch.randn(700_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))]
    )
    write(tmp_path, saved := {str(dtype): numbers.to(dtype) for dtype in FLOATS})
    for (name, tensor), dtype in itertools.product(saved.items(), FLOATS):
        for like in (torch.empty(len(numbers), dtype=dtype), TensorInfo((len(numbers),), dtype, None)):
            found = load(tmp_path, like={name: like}, cast=True)[name]
            assert found.dtype == dtype and found.view(torch.uint8).equal(tensor.to(dtype).view(torch.uint8))


def test_cast_converts_shards_and_nothing_but_floats(tmp_path):
    def job(backend):
        mesh, whole = make_mesh((3,), ("x",)), grid(700, 500).sin()
        save(tmp_path, {"w": put(whole, mesh, backend, "x"), "n": grid(2, dtype=torch.int32)}, backend)
        for spec in ([None, "x"], ["x"], [(2, "x")]):
            like = put(torch.zeros(700, 500, dtype=torch.bfloat16), mesh, backend, *spec)
            restore(tmp_path, backend, like={"w": like, "n": None}, donate=True, cast=True)
            assert like.to_local().equal(put(whole.bfloat16(), mesh, backend, *spec).to_local())
        for dtype in (torch.float32, torch.int64):
            like = {"w": NamedSharding(mesh, P()), "n": torch.zeros(2, dtype=dtype)}
            assert "'n' was saved as int32" in message_of(
                CheckpointError, restore, tmp_path, backend, like=like, cast=True
            )

    bound_run(3, job)
