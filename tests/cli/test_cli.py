import contextlib
import json
import os
import pty
import subprocess
import sys
import termios

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import fmesh
from fmesh import CheckpointError, make_mesh
from fmesh._cli import main

from compare import assert_same, damage_last_array, data_files
from harness import alone, bound_run, grid, put

EVIL = "a\x1b]0;x\x07\x9b\r\u202eb"


@pytest.fixture
def path(tmp_path):
    def job(backend):
        mesh = make_mesh((2,), ("dp",))
        embed = put(grid(5, 2), mesh, backend, "dp")
        model = {"embed": embed, "layers": [{"w": put(grid(2, 4, dtype=torch.bfloat16), mesh, backend, None, "dp")}]}
        tree = {"model": model | {"head": embed}, "step": 7, "data": fmesh.PerRank(grid(2)), "none": {}, "top": 1e999}
        fmesh.save(tmp_path / "step 7", tree, backend)

    bound_run(2, job)
    return tmp_path / "step 7"


def test_inspect(command, path):
    code, out, _ = command("inspect", path)
    assert code == 0 and [" ".join(line.split()) for line in out.splitlines()] == [
        f"{path}: saved by 2 ranks, 3 tensors, 56 B",
        "path shape dtype size sharding or value",
        "model.embed (5, 2) float32 40 B P('dp') on (dp=2)",
        "model.layers.0.w (2, 4) bfloat16 16 B P(None, 'dp') on (dp=2)",
        "model.head (5, 2) float32 40 B tied to model.embed",
        "step = 7",
        "data PerRank, 2 values",
        "none empty dict",
        "top = inf",
    ]
    report = json.loads(command("inspect", "--json", path)[1], parse_constant=pytest.fail)
    assert (report["world_size"], report["bytes"], len(report["leaves"])) == (2, 56, 7)
    leaf = report["leaves"][1]
    assert (leaf["path"], leaf["shape"], leaf["dtype"]) == (["model", "layers", 0, "w"], [2, 4], "bfloat16")
    assert (leaf["sharding"]["spec"], leaf["sharding"]["mesh"]["axes"]) == ([[], ["dp"]], {"dp": 2})
    assert report["leaves"][3]["value"] == 7


def test_verify_lists_all_the_damage(command, path):
    assert command("verify", path) == (0, f"{path} is intact.\n", "")
    first, second = data_files(path)
    raw = first.read_bytes()
    first.write_bytes(raw[:4096] + bytes(byte ^ 1 for byte in raw[4096:]))
    second.unlink()
    code, out, _ = command("verify", path)
    assert code == 1 and out.endswith("has 4 problems.\n")
    assert all(text in out for text in ("'model.embed'", "'model.layers.0.w'", "data", f"{second.name} is missing"))


def test_export(command, path, tmp_path):
    out = tmp_path / "new folder" / "model.safetensors"
    assert command("export", path, out, "--key", "model") == (0, f"Wrote 3 tensors to {out}.\n", "")
    expected = {"embed": grid(5, 2), "head": grid(5, 2), "layers.0.w": grid(2, 4, dtype=torch.bfloat16)}
    assert_same(dict(sorted(safetensors.torch.load_file(out).items())), expected)
    assert "not tensors: step, data, none, top" in command("export", path, out)[1]
    with safetensors.safe_open(out, "pt") as opened:
        assert opened.metadata() == {"format": "pt"} and sorted(opened.keys()) == [f"model.{key}" for key in expected]
    fmesh.export(path, out, key="model.layers.0")
    assert list(safetensors.torch.load_file(out)) == ["w"]
    assert "Did you mean 'model'" in command("export", path, out, "--key", "modle")[2]


def test_a_failed_export_leaves_the_old_file(path, tmp_path):
    out = tmp_path / "out" / "model.safetensors"
    fmesh.export(path, out)
    before, file = out.read_bytes(), data_files(path)[1]
    damage_last_array(file)
    fmesh.save(tmp_path / "twice", {"a.b": grid(1), "a": {"b": grid(1)}})
    for source, target, text in [(path, out, "damaged"), (tmp_path / "twice", out, "twice"), (path, file, "part of")]:
        with pytest.raises(CheckpointError, match=text):
            fmesh.export(source, target)
    assert out.read_bytes() == before and os.listdir(out.parent) == [out.name]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_commands_take_torchs_format(command, tmp_path):
    dcp.save({"model": {"w": grid(2, 3)}, "odd": {1}.pop, "step": 3}, checkpoint_id=tmp_path / "c")
    out = command("inspect", tmp_path / "c")[1]
    assert "(2, 3)" in out and "= 3" in out and "is refused" in out
    assert command("export", tmp_path / "c", tmp_path / "out", "--key=model")[0] == 0
    assert safetensors.torch.load_file(tmp_path / "out")["w"].equal(grid(2, 3))
    assert command("verify", tmp_path / "c")[0] == 1


def test_show(command):
    expected = command("show", "pp=2,dp=4,tp=8")
    for spelling in (["pp=2", "dp=4", "tp=8"], ["pp=2 dp=4 tp=8"], ["pp=2,", "dp=4,", "tp=8"], ["pp = 2, dp=4,tp=8,"]):
        assert command("show", *spelling) == expected
    mesh = make_mesh((2, 4, 8), ("pp", "dp", "tp"))
    assert all(str(list(copy)) in expected[1] for name in mesh.axis_names for copy in mesh[name].copies())
    own = command("show", "pp=2,dp=4,tp=8", "--rank", 43)[1]
    assert "pp=1, dp=1, tp=3, on host 5" in own and "[35, 43, 51, 59]" in own and own.count("[") == 3
    assert len(command("show", "pp=16,dp=131072,tp=8")[1]) < 3000


@pytest.mark.parametrize("sizes", [(2, 3, 4), (3, 1, 2), (1, 2, 3), (5, 2, 2)])
def test_show_knows_which_axes_cross_hosts(sizes, command):
    mesh = make_mesh(sizes, ("a", "b", "c"))
    for per_host in range(1, 26):
        out = command("show", "a={},b={},c={}".format(*sizes), "--ranks-per-host", per_host)[1]
        found = [line[0] for line in out.splitlines() if "crosses" in line]
        assert found == [x for x in "abc" if any(c[0] // per_host != c[-1] // per_host for c in mesh[x].copies())]


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        ([], 2, "required"),
        (["frobnicate"], 2, "invalid choice"),
        (["export", "x"], 2, "OUT.safetensors"),
        (["show", "dp"], 2, "a name and a positive size"),
        (["show", "dp=0"], 2, "positive"),
        (["show", "dp=2,dp=2"], 2, "twice"),
        (["show", "dp=99999999999"], 2, "up to 16,777,216"),
        (["show", "dp=2", "--rank", "2"], 2, "from 0 to 1"),
        (["show", "dp=2", "--ranks-per-host", "0"], 2, "positive"),
        (["inspect", "no\nsuch"], 1, "does not exist"),
        (["verify", "x" * 5000], 1, "too long"),
    ],
)
def test_errors_are_one_line(arguments, code, text, command):
    found, out, err = command(*arguments)
    assert (found, out) == (code, "") and err.startswith("fmesh: error: ") and text in err and err.count("\n") == 1


def test_help_and_version(command):
    assert command("--version") == (0, f"fmesh {fmesh.__version__}\n", "")
    for name in ("inspect", "verify", "diff", "copy", "export", "show"):
        assert name in command("--help")[1] and command(name, "--help")[1].startswith(f"usage: fmesh {name}")


def test_control_characters_never_reach_the_terminal(command, tmp_path):
    path = tmp_path / EVIL
    fmesh.save(path, {EVIL: [grid(1), EVIL, make_mesh((1,), (EVIL,))], "\ud800": 10**5000})
    calls = [["inspect", path], ["inspect", "--json", path], ["export", path, path / EVIL], ["show", "\x1b=2"]]
    calls += [["verify", path], ["export", path, "x", "--key", EVIL * 2], ["inspect", path, EVIL]]
    fmesh.save(other := tmp_path / "other", {EVIL: [grid(1) / 0, EVIL * 2]})
    calls += [["diff", path, other], ["diff", "--json", path, other], ["diff", path, EVIL]]
    calls += [["verify", "--finite", other], ["copy", other, path / f"{EVIL}2"], ["copy", path, EVIL, "--format=torch"]]
    for arguments in calls:
        text = "".join(command(*arguments)[1:])
        assert text and text.replace("\n", "").isprintable()


@pytest.mark.slow
def test_a_progress_bar_shows_on_a_terminal_and_not_in_a_pipe(path, capfd):
    arguments, options = [sys.executable, "-m", "fmesh", "verify", path], {"stdout": subprocess.PIPE, "timeout": 120}
    assert main(["verify", str(path)]) == 0 and capfd.readouterr().err == ""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    assert subprocess.run(arguments, stderr=theirs, check=True, **options).stdout.endswith(b"is intact.\n")
    os.close(theirs)
    with contextlib.closing(open(ours, "rb", buffering=0)) as terminal:
        assert b"verifying" in terminal.read(4096)


def test_a_copy_has_a_progress_bar_only_on_a_terminal(command, path, tmp_path):
    assert command("copy", path, tmp_path / "a") == (0, f"Copied {path} to {tmp_path / 'a'}.\n", "")

    def job():
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        with open(theirs, "w") as sys.stderr:
            fmesh.copy(path, tmp_path / "b")
        return os.read(ours, 4096)

    assert b"copying" in alone(job)


def test_an_export_has_no_names_from_wrappers(command, tmp_path):
    plain = torch.nn.Sequential(torch.nn.Linear(1, 1))
    wrapped = torch.nn.DataParallel(torch.nn.Sequential(torch.compile(plain[0])))
    fmesh.save(tmp_path / "c", wrapped.state_dict())
    assert command("export", tmp_path / "c", tmp_path / "out") == (0, f"Wrote 2 tensors to {tmp_path / 'out'}.\n", "")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "out"), dict(plain.state_dict()), rtol=0, atol=0)
