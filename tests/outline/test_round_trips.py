"""What one process saves comes back as it was, or is refused before anything is written."""

import collections
import dataclasses
import difflib
import enum
import json
import os
import random
import shutil
import stat
from pathlib import Path
from unittest import mock

import attrs
import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fmesh
from fmesh import CheckpointError, NamedSharding, P, TensorInfo, load, make_mesh, save
from fmesh._tensors.dtypes import TORCH_DTYPES

from compare import assert_same, bits, data_files
from harness import grid, message_of
from models import MLP, adamw

MESH = make_mesh((2, 3), ("dp", "tp"), ranks=[5, 1, 0, 2, 4, 3], universe="é")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Progress:
    step: int
    weights: torch.Tensor


@attrs.frozen
class Config:
    rate: float
    _hidden: list


TREES = {
    "counter": collections.Counter({2: 1, 7: 3}),
    "empty": [{}, [], (), collections.OrderedDict(), {"a": {}}, "", b"", torch.empty(0, 3), np.empty((2, 0))],
    "dots": {"a.b": grid(1), "a": {"b": grid(2)}},
    "int and str keys": {1: grid(1), "1": grid(2), 2: "x", "2": "y"},
    "odd keys": {
        key: grid(index + 1)
        for index, key in enumerate(
            [None, True, 1.5, (1, "a"), b"k", 2**70, -3, "", "_", "@", "__metadata__", "é\n\0", "\ud800", "../x"]
        )
    },
    "order": {"z": 1, "a": 2, "m": grid(2)},
    "scalars": [None, True, 0, -1, 2**125 + 1, -(2**53), 10**5000, 0.1, -0.0, float("inf"), float("nan"), 1e-320, 2j],
    "text": ["é", "\ud800", "[" * 500, '"\\', b"\0\xff"],
    "numpy": [np.float64(0.1), np.int32(3), np.bool_(True), np.str_("ab"), np.str_(""), np.datetime64("2026-01-02")],
    "arrays": [
        np.arange(6).reshape(2, 3).T,
        np.array(3.0),
        np.array(["a", "bcd"]),
        np.arange(3, dtype=">i4"),
        np.array([1j]),
        np.array([1], dtype="m8[ms]"),
        np.arange(3, dtype=np.longdouble),
    ],
    "rng": [random.Random(1).getstate(), np.random.RandomState(1).get_state(), torch.Generator().get_state()],
    "pcg": np.random.default_rng(1).bit_generator.state,
    "containers": [collections.defaultdict(list, a=[1]), collections.deque([grid(1), 2], 5), torch.Size([2, 3])],
    "views": [grid(4, 6).T, grid(4, 6)[1:3, ::2], grid(1).expand(3, 2), grid(3)[1], (grid(3) * 1j).conj()],
    "grad": [grid(2).requires_grad_(), torch.nn.Parameter(grid(2)), torch.nn.Parameter(grid(2), requires_grad=False)],
    "state dict": torch.nn.Sequential(torch.nn.BatchNorm1d(2), MLP()).state_dict(),
    "values": [MESH, MESH["tp"], MESH.flatten(), P(("tp", "dp")), NamedSharding(MESH, P(None, "tp"))],
    "a tensor alone": grid(2, 2),
    "None alone": None,
    "several blocks": torch.arange(200_001),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.mark.parametrize("name", TREES)
def test_a_tree_comes_back_as_it_was(name, path):
    save(path, TREES[name])
    assert_same(load(path), TREES[name])
    assert_same(load(path, rank=0), TREES[name])
    for file in data_files(path):
        with safetensors.safe_open(file, "pt") as opened:
            assert all(opened.get_tensor(key).numel() for key in opened.keys())  # noqa: SIM118


def test_random_trees_come_back(tmp_path):
    keys = st.one_of(st.text("ab._0#@", max_size=3), st.integers(0, 2), st.none())
    tensors = st.lists(st.integers(0, 3), max_size=2).map(lambda shape: grid(*shape) + len(shape))
    leaves = st.one_of(tensors, st.integers(), st.floats(), st.text(), st.binary(), st.none())
    trees = st.recursive(
        leaves, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner), max_leaves=12
    )

    @settings(max_examples=100)
    @given(trees)
    def check(tree):
        save(tmp_path, tree, overwrite=True)
        assert_same(load(tmp_path), tree)
        assert_same(load(tmp_path, like=tree), tree)

    check()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", TORCH_DTYPES)
def test_every_dtype_keeps_its_bits(name, path):
    dtype = TORCH_DTYPES[name]
    raw = torch.randint(2 if name == "bool" else 256, (4, 6 * dtype.itemsize), dtype=torch.uint8)
    save(path, {"byte": torch.ones(1, dtype=torch.uint8), "x": raw.view(dtype)})
    assert_same(load(path)["x"], raw.view(dtype))
    columns = NamedSharding(make_mesh((2,), ("x",)), P(None, "x"))
    assert bits(load(path, like={"x": columns}, rank=1)["x"].data) == bits(raw.chunk(2, 1)[1])
    with safetensors.safe_open(*data_files(path), "pt") as opened:
        assert bits(opened.get_tensor("x")) == bits(raw)


def test_tied_tensors_are_stored_once_and_come_back_tied(path):
    weight = grid(1000, 100)
    save(path, {"embed": weight, "head": weight.detach(), "equal": weight[:1].clone(), "row": weight[:1]})
    assert data_files(path)[0].stat().st_size < weight.nbytes * 1.1
    found = load(path)
    assert found["embed"] is found["head"] and found["embed"].equal(weight)
    assert found["equal"].data_ptr() != found["row"].data_ptr()


def test_ties_follow_like(path):
    one = grid(3)
    save(path, {"a": one, "b": one, "c": one + 1})
    untied = load(path, like={"a": torch.empty(3), "b": torch.empty(3)})
    assert untied["a"].data_ptr() != untied["b"].data_ptr() and untied["b"].equal(one)
    for tied in (torch.empty(3), torch.empty(3, device="meta")):
        found = load(path, like={"a": tied, "b": tied.detach()})
        assert found["a"] is found["b"] and found["a"].equal(one)
        with pytest.raises(CheckpointError, match="ties 'c' to 'a', but they were saved untied"):
            load(path, like={"a": tied, "c": tied})


def test_classes_come_from_like(path):
    tree = {"pair": Pair(1, grid(2)), "progress": Progress(3, grid(1)), "config": Config(0.5, [1, 2])}
    save(path, tree)
    plain = {"pair": (1, grid(2)), "progress": {"step": 3, "weights": grid(1)}}
    assert_same(load(path), plain | {"config": {"rate": 0.5, "_hidden": [1, 2]}})
    found = load(path, like={"pair": Pair(0, None), "progress": Progress(0, torch.empty(1)), "config": Config(0, [])})
    assert_same(found["pair"], tree["pair"])
    assert found["progress"] == tree["progress"] and found["config"] == tree["config"]
    with pytest.raises(CheckpointError, match=r"a Pair with the fields \['left', 'right'\] at 'config'"):
        load(path, like={"config": Pair(0, 0)})


def test_an_empty_part_of_like_takes_what_was_saved(path):
    tree = {"w": grid(2), "history": [1, 2, 3], "seen": {"a": 1, "b": {}}, "empty": {}}
    save(path, tree)
    assert_same(load(path, like={"w": torch.empty(2), "history": [], "seen": {}, "empty": None}), tree)


def test_a_schedulers_milestones_still_apply(path):
    def build():
        optimizer = adamw(MLP())
        return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])

    save(path, build()[1].state_dict())
    optimizer, scheduler = build()
    scheduler.load_state_dict(load(path, like=scheduler.state_dict()))
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    assert scheduler.get_last_lr() == [pytest.approx(0.005)]


@pytest.mark.parametrize(
    ("like", "text"),
    [
        ({"weight": torch.empty(1, dtype=torch.bfloat16)}, r"'weight' was saved as float32 \(1,\).*bfloat16"),
        ({"weight": torch.empty(2)}, r"'weight' was saved as float32 \(1,\), but `like` has float32 \(2,\)"),
        ({"wieght": torch.empty(1)}, "'wieght', which is not in the checkpoint.*Did you mean 'weight'"),
        ({"step": torch.empty(1)}, "a Tensor at 'step', but the checkpoint has a plain value"),
        ({"weight": {"x": torch.empty(1)}}, "a dict at 'weight', but the checkpoint has a float32 tensor"),
        ({"weight": MLP()}, r"at 'weight': a MLP is not a tree. Pass its state_dict\(\)"),
        ({"weight": NamedSharding(MESH, P("dp"))}, "pass rank="),
    ],
)
def test_a_like_that_does_not_fit_is_refused(like, text, path):
    save(path, {"weight": torch.tensor([1001.0]), "step": 1})
    with pytest.raises(CheckpointError, match=text):
        load(path, like=like)


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize(
    "leaf",
    [
        object(),
        {1, len},
        {frozenset([1]): 1},
        {Colour.RED: 1, 1: 2},
        len,
        np.array([None]),
        np.ma.masked_array([1]),
        grid(2).to_sparse(),
        torch.empty(2, device="meta"),
        collections.defaultdict(lambda: 1),
        fmesh.PerRank(fmesh.PerRank(1)),
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_any_other_leaf_is_refused_by_path_before_anything_is_written(leaf, path):
    with pytest.raises(CheckpointError, match=r"cannot save 'extra\.1"):
        save(path, {"w": grid(2), "extra": [grid(1), leaf]})
    assert not path.exists()


def test_the_deepest_tree_loads_and_a_deeper_or_cyclic_one_is_refused(path):
    tree = grid(1)
    for _ in range(100):
        tree = [tree]
    save(path, tree)
    assert_same(load(path, like=tree), tree)
    cyclic = {}
    cyclic["self"] = cyclic
    for bad, text in [([tree], "100 levels"), (cyclic, "cyclic")]:
        with pytest.raises(fmesh.TreeError, match=text):
            save(path, bad, overwrite=True)


def test_metadata_reads_no_data(path):
    save(path, {"w": grid(2, 3), "n": [np.zeros(2), 4], "own": fmesh.PerRank(1)})
    data_files(path)[0].unlink()
    assert fmesh.metadata(path) == {
        "w": TensorInfo((2, 3), torch.float32, None),
        "n": [TensorInfo((2,), np.dtype("float64"), None), 4],
        "own": fmesh.PerRank(None),
    }


def test_the_default_device_and_dtype_change_nothing(path):
    tree = {"w": grid(3, 2).T, "b": b"x"}
    with torch.device("meta"):
        save(path, tree)
        found = load(path)
    assert_same(found, tree)


def test_ordinary_handling(tmp_path, monkeypatch):
    tree = TREES["state dict"]
    monkeypatch.chdir(tmp_path)
    save("runs/étape 1/", tree)
    moved = Path("runs/étape 1").rename("déplacé [2]")
    copied = shutil.copytree(moved, tmp_path / "copy")
    Path("latest").symlink_to(moved)
    for folder in (copied, data_files(copied)[0].parent):
        (folder / ".DS_Store").write_text("x")
    for file in [copied, *copied.rglob("*")]:
        file.chmod(file.stat().st_mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    before = sorted(copied.rglob("*"))
    for place in (moved, str(copied), "latest", os.path.join("latest", ".")):
        assert_same(load(place), tree)
    assert sorted(copied.rglob("*")) == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_manifest_may_be_saved_again_by_an_editor(encoding, path):
    tree = {"é": [0.1, 1.0, 2**60, grid(2)]}
    save(path, tree)
    file = path / "fmesh-manifest.json"
    text = json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True, ensure_ascii=False)
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_same(load(path), tree)


def test_a_path_without_a_checkpoint_says_what_is_there(tmp_path):
    save(tmp_path / "runs" / "step-1", grid(1))
    save(tmp_path / "unfinished", grid(1))
    (tmp_path / "unfinished" / "fmesh-manifest.json").unlink()
    (tmp_path / "empty").mkdir()
    (tmp_path / "emptied" / f"fmesh-data-{0:016}").mkdir(parents=True)
    (tmp_path / "model.pt").touch()
    for name, text in {
        "absent": "does not exist",
        "empty": "empty directory",
        "emptied": "empty directory",
        "unfinished": "unfinished",
        "runs": "contains the checkpoints step-1",
        "model.pt": "torch.load",
        "runs/step-1/fmesh-manifest.json": "Pass the directory",
        ".": "contains|only",
    }.items():
        with pytest.raises(CheckpointError, match=text):
            load(tmp_path / name)
    with pytest.raises(CheckpointError, match="mounted file system"):
        save("hdfs://cluster/step-1", 1)
    with pytest.raises(TypeError, match="path must be a str or a Path"):
        save({"w": 1}, tmp_path)


def test_wording_an_error_about_a_wrong_prefix_is_linear(tmp_path):
    def calls(count):
        keys, tensor = [f"layers.{number}.weight" for number in range(count)], torch.empty(1)
        save(tmp_path, dict.fromkeys(keys, 0), overwrite=True)
        like = {Counted(f"module.{key}"): tensor for key in keys}
        Counted.comparisons = 0
        with mock.patch.object(difflib, "get_close_matches", wraps=difflib.get_close_matches) as close:
            assert "Did you mean 'layers.0.weight'" in message_of(CheckpointError, load, tmp_path, like=like)
        return Counted.comparisons + len(close.call_args.args[1])

    class Counted(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    assert calls(4000) <= calls(400) + 400
