"""`fmesh diff` and `fmesh verify --finite`."""

import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch_resume import go_on, start

import fmesh
from fmesh import PerRank, make_mesh, save
from fmesh._cli import findings
from fmesh._formats import streaming
from fmesh._tensors.dtypes import TORCH_DTYPES

from compare import damage_last_array, data_files
from harness import bound_run, bytes_read, grid, put
from stored import FIXTURES
from subclasses import Blocks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
NAN, INF = math.nan, math.inf


def report(command, *arguments):
    code, out, err = command(*arguments, "--json")
    assert not err
    return code, json.loads(out, parse_constant=pytest.fail)


def test_diff_lists_each_kind_of_difference(command, tmp_path):
    same = {"nan": torch.tensor([NAN, INF, 1.0]), "plain nan": NAN, "text": np.array(["a"]), "nothing": grid(0)}
    sides = {
        "shape": (grid(2), grid(3)),
        "dtype": (grid(2), grid(2, dtype=torch.bfloat16)),
        "both": (torch.tensor([1.5]), torch.tensor([1])),
        "w": (torch.tensor([1.0, 2, NAN, NAN]), torch.tensor([1.0, 2.5, 3, NAN])),
        "wide": (torch.tensor([2**62]), torch.tensor([2**62 + 1])),
        "inf": (torch.tensor([INF]), torch.tensor([-INF])),
        "bytes": (b"abc", b"abd"),
        "flag": (1, True),
        "type": (grid(1), 0.0),
        "own": (PerRank({"at": 1}), PerRank({"at": 2})),
    }
    save(a := tmp_path / "a", same | {"old": {}} | {key: pair[0] for key, pair in sides.items()})
    save(b := tmp_path / "b", {"new": grid(1)} | {key: pair[1] for key, pair in sides.items()} | same)
    code, out, _ = command("diff", a, b)
    assert code == 1 and out.splitlines() == [
        "old: only in A, empty dict",
        "shape: another shape, float32 tensor (2,) in A and float32 tensor (3,) in B",
        "dtype: another dtype, float32 tensor (2,) in A and bfloat16 tensor (2,) in B",
        "both: another dtype, float32 tensor (1,) in A and int64 tensor (1,) in B",
        "both: differs in 1 of 1 element, by up to 0.5",
        "w: differs in 2 of 4 elements, by up to 0.5; 1 NaN on one side only",
        "wide: differs in 1 of 1 element, by up to 1",
        "inf: differs in 1 of 1 element, by up to inf",
        "bytes: differs in 1 of 3 elements",
        "flag: another value, 1 in A and True in B",
        "type: another type, float32 tensor (1,) in A and 0.0 in B",
        "own.at [0]: another value, 1 in A and 2 in B",
        "new: only in B, float32 tensor (1,)",
        f"{a} and {b} have 13 differences.",
    ]
    code, found = report(command, "diff", a, b)
    by_name = {each["name"]: each for each in found["differences"]}
    assert code == 1 and (found["a"], found["b"], len(found["differences"])) == (str(a), str(b), 13)
    assert [by_name["w"][key] for key in ("elements", "differing", "nan_in_one", "largest")] == [4, 2, 1, 0.5]
    assert (by_name["own.at"]["path"], by_name["own.at"]["index"], by_name["own.at"]["b"]["value"]) == (
        ["own", "at"],
        0,
        2,
    )
    assert (by_name["new"]["kind"], by_name["new"]["a"], by_name["inf"]["largest"]) == ("only_in_b", None, "inf")
    assert command("diff", a, a) == (0, f"{a} and {a} are equal.\n", "")


def test_shardings_and_formats_make_no_difference_but_one_element_does(command, tmp_path):
    changed = grid(7, 8)
    changed[5, 6] += 3

    def job(backend):
        mesh = make_mesh((2,), ("x",))
        for name, whole, spec in [("rows", grid(7, 8), ["x"]), ("packed", grid(7, 8), [None, (2, "x")])]:
            save(tmp_path / name, {"model": {"w": put(whole, mesh, backend, *spec)}}, backend)
        save(tmp_path / "changed", {"model": {"w": put(changed, mesh, backend, None, "x")}}, backend)

    bound_run(2, job)
    assert command("copy", tmp_path / "packed", tmp_path / "torch", "--format", "torch")[0] == 0
    fmesh.export(tmp_path / "rows", tmp_path / "file")
    with mock.patch.object(streaming, "SLAB", 20):
        for name in ("packed", "torch", "file"):
            assert command("diff", tmp_path / "rows", tmp_path / name)[0] == 0
            out = command("diff", tmp_path / name, tmp_path / "changed")[1]
            assert out.splitlines()[:-1] == ["model.w: differs in 1 of 56 elements, by up to 3"]


def test_an_optimizer_equals_what_torch_saves_of_it(command, tmp_path):
    go_on(run := start("plain"), range(2))
    save(tmp_path / "ours", run)
    weights, moments = get_state_dict(run["model"], run["optimizer"])
    dcp.save(run | {"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "torch")
    assert command("diff", tmp_path / "ours", tmp_path / "torch")[0] == 0


def test_every_stored_checkpoint_equals_its_copy(command, tmp_path):
    for number, file in enumerate(FIXTURES.rglob("fmesh-manifest.json")):
        assert command("copy", file.parent, tmp_path / str(number))[0] == 0
        assert command("diff", file.parent, tmp_path / str(number))[0] == 0, file
        assert report(command, "verify", "--finite", file.parent)[1]["damage"] == []


def test_diff_sees_a_change_in_every_dtype_and_in_parts(command, tmp_path):
    for name, byte in (("a", 0), ("b", 1)):
        tree = {key: torch.full((16,), byte, dtype=torch.uint8).view(dtype) for key, dtype in TORCH_DTYPES.items()}
        save(tmp_path / name, tree | {"q": Blocks.of(grid(4) * (byte + 1))})
    found = report(command, "diff", tmp_path / "a", tmp_path / "b")[1]["differences"]
    assert [each["name"] for each in found] == [*TORCH_DTYPES, "q.[0:4].parts.scales"]
    assert all(each["differing"] == each["elements"] for each in found)


def test_finite_looks_at_every_floating_dtype_and_everywhere(command, tmp_path):
    odd = torch.tensor([1.0, NAN, 2.0, NAN])
    dtypes = {name: dtype for name, dtype in TORCH_DTYPES.items() if dtype.is_floating_point or dtype.is_complex}
    del dtypes["float4_e2m1fn_x2"]
    tree = {name: odd.to(dtype) for name, dtype in dtypes.items()}
    tree |= {"e5m2": torch.tensor([-INF]).to(torch.float8_e5m2), "imaginary": torch.tensor(complex(0, INF))}
    tree |= {"numpy": np.array([INF, NAN], ">f4"), "own": PerRank([odd]), "q": Blocks.of(odd), "best": INF}
    sound = {f"sound {name}": torch.ones(16, dtype=torch.uint8).view(dtype) for name, dtype in TORCH_DTYPES.items()}
    save(tmp_path / "a", tree | sound)
    with mock.patch.object(streaming, "SLAB", 4):
        code, found = report(command, "verify", "--finite", tmp_path / "a")
    counts = {each["name"]: (each["nan"], each["infinite"]) for each in found["not_finite"]}
    others = {"e5m2": (0, 1), "imaginary": (0, 1), "numpy": (1, 1), "own.0": (2, 0), "q.[0:4].parts.scales": (1, 0)}
    assert (code, found["damage"], counts) == (1, [], dict.fromkeys(dtypes, (2, 0)) | others)
    assert "own.0 [0]: 2 NaN, 0 infinite" in command("verify", "--finite", tmp_path / "a")[1].splitlines()
    assert command("verify", tmp_path / "a")[0] == 0
    save(path := tmp_path / "b", sound | {"large": grid(100_000)})
    with bytes_read() as sizes:
        assert command("verify", "--finite", path) == (0, f"{path} is intact, and its tensors are finite.\n", "")
    assert sum(sizes) < 450_000


def test_damage_is_a_finding_of_verify_and_trouble_for_diff(command, tmp_path):
    save(tmp_path, {"odd": torch.tensor([NAN]), "count": torch.tensor([1], dtype=torch.int8)})
    damage_last_array(data_files(tmp_path)[0])
    code, found = report(command, "verify", "--finite", tmp_path)
    assert code == 1 and [each["name"] for each in found["not_finite"]] == ["odd"]
    assert len(found["damage"]) == 1 and "'count'" in found["damage"][0]
    assert report(command, "verify", tmp_path) == (1, found | {"not_finite": None})
    code, out, err = command("diff", tmp_path, tmp_path)
    assert (code, out) == (2, "") and "damaged" in err
    (tmp_path / "fmesh-manifest.json").write_text("[]")
    code, found = report(command, "verify", "--finite", tmp_path)
    assert code == 1 and "fmesh-manifest.json" in found["damage"][0]


def test_a_failure_to_look_has_another_code_than_a_finding(command, tmp_path):
    save(path := tmp_path / "a", 1)
    missing = tmp_path / "missing"
    for arguments in (["diff", path, missing], ["diff", missing, path], ["verify", "--finite", missing]):
        code, out, err = command(*arguments)
        assert (code, out) == (2, "") and "does not exist" in err
    assert command("verify", missing)[0] == command("copy", missing, path)[0] == 1
    with mock.patch.object(findings, "find_differences", side_effect=RuntimeError("out of memory")):
        code, _, err = command("diff", path, path)
    assert code == 2 and "out of memory" in err
