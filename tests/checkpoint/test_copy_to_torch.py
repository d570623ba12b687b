"""The way out: torch's own calls resume from `copy(format="torch")`, and through fmesh's reader."""

import collections
import enum
import json
import os
import pathlib
import pickletools

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch_resume
from optimizer_states import as_released, grouped
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch_resume import go_on, resume, start

import fmesh
from fmesh import CheckpointError, PerRank, copy, load, make_mesh, save
from fmesh._tensors.dtypes import TORCH_DTYPES
from fmesh._torch.pickles import load_metadata
from fmesh.dcp import StorageReader

from compare import assert_same
from harness import bound_run, grid, message_of, put, run, run_python
from models import MLP, train
from subclasses import Blocks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_a_run(path, kind, world_size):
    """Saves after two steps, and returns the losses of the next three."""

    def job(backend):
        go_on(state := start(kind), range(2))
        save(path, state | {"step": 2}, backend)
        return go_on(state, range(2, 5))

    return bound_run(world_size, job)[0]


@pytest.mark.parametrize(
    ("saver", "savers", "loader", "loaders"),
    [
        ("plain", 1, "plain", 1),
        ("fsdp", 2, "fsdp", 3),
        pytest.param("ddp", 2, "ddp", 3, marks=pytest.mark.slow),
        pytest.param("fsdp", 3, "plain", 1, marks=pytest.mark.slow),
        pytest.param("ddp", 2, "fsdp", 2, marks=pytest.mark.slow),
    ],
)
def test_torch_resumes_to_the_same_losses(saver, savers, loader, loaders, tmp_path):
    expected = save_a_run(tmp_path / "ours", saver, savers)
    copy(tmp_path / "ours", tmp_path / "torch", format="torch")

    def job(rank):
        partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
        return [
            resume(loader, checkpoint_id=tmp_path / "torch"),
            resume(loader, storage_reader=StorageReader(tmp_path / "ours")),
            resume(loader, storage_reader=StorageReader(tmp_path / "ours"), planner=partial),
        ]

    tolerance = 0 if (saver, savers) == (loader, loaders) else 1e-5
    torch.testing.assert_close(run(loaders, job)[0], [expected] * 3, rtol=tolerance, atol=0)


@pytest.mark.slow
def test_a_process_that_never_imports_fmesh_resumes(tmp_path):
    expected = save_a_run(tmp_path / "ours", "fsdp", 2)
    copy(tmp_path / "ours", tmp_path / "torch", format="torch")
    found = json.loads(run_python(torch_resume.__file__, tmp_path / "torch").splitlines()[-1])
    assert not found["has_fmesh"]
    torch.testing.assert_close(found["losses"], expected, rtol=1e-5, atol=0)


def test_fmesh_resumes_from_the_copy_too_and_its_metadata_names_only_torch(tmp_path):
    go_on(first := start("plain"), range(2))
    save(tmp_path / "ours", first)
    copy(tmp_path / "ours", tmp_path / "torch", format="torch")
    fmesh.restore_into(tmp_path / "torch", second := start("plain"))
    assert go_on(second, range(2, 5)) == go_on(first, range(2, 5))
    texts = [text for _, text, _ in pickletools.genops((tmp_path / "torch" / ".metadata").read_bytes())]
    ours = [text for text in texts if isinstance(text, str) and "fmesh" in text]
    assert ours and all(text.endswith(".distcp") for text in ours)


def test_the_metadata_has_only_the_fields_that_the_oldest_torch_takes(tmp_path):
    copy({"w": grid(2)}, tmp_path, format="torch")
    described = load_metadata((tmp_path / ".metadata").read_bytes()).state["state_dict_metadata"]
    assert len(described["w"].state["properties"].state) == 5


def with_tensor_rates(model):
    groups = [{"params": layer.parameters(), "lr": torch.tensor(0.05)} for layer in (model.up, model.down)]
    return torch.optim.Adam(groups, foreach=False)


OPTIMIZERS = {
    "named": lambda model: torch.optim.AdamW(model.named_parameters(), lr=0.05),
    "stateless": lambda model: torch.optim.SGD(model.parameters(), lr=0.05),
    "tensor rates": with_tensor_rates,
    "frozen": grouped,
    "as released": grouped,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_are_laid_out_as_get_state_dict_does(name, tmp_path):
    train(model := MLP(), optimizer=(optimizer := OPTIMIZERS[name](model)))
    stored = as_released(model, optimizer) if name == "as released" else optimizer
    save(tmp_path / "ours", {"model": model, "optimizer": stored})
    copy(tmp_path / "ours", tmp_path / "torch", format="torch")
    expected = get_state_dict(model, optimizer)[1]
    for where in ({"checkpoint_id": tmp_path / "torch"}, {"storage_reader": StorageReader(tmp_path / "ours")}):
        new_optimizer = OPTIMIZERS[name](new := MLP(seed=1))
        for group in new_optimizer.param_groups:
            group["lr"] = group["lr"] * 7
        state = dict(zip(("model", "optimizer"), get_state_dict(new, new_optimizer), strict=True))
        dcp.load(state, **where)
        set_state_dict(new, new_optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert_same(get_state_dict(new, new_optimizer)[1], expected)


def test_the_reader_still_serves_an_optimizer_as_it_is_stored(tmp_path):
    go_on(state := start("plain"), range(2))
    save(tmp_path, state)
    template = {"optimizer": {"up.bias": {"state": {"exp_avg": torch.zeros(8)}}}}
    dcp.load(template, storage_reader=StorageReader(tmp_path))
    expected = state["optimizer"].state[state["model"].up.bias]["exp_avg"]
    assert template["optimizer"]["up.bias"]["state"]["exp_avg"].equal(expected)


def test_all_that_torchs_format_holds_comes_back(tmp_path):
    tree = {name: grid(2, 16, dtype=torch.uint8).clamp(max=1).view(dtype) for name, dtype in TORCH_DTYPES.items()}
    tree |= {"scalar": grid(), "empty": grid(0, 3), "list": [grid(2), {"a": 1}, [2, 3]], "tuple": (grid(2), "x")}
    tree |= {"numpy": np.arange(3), "bytes": b"ab", "none": None, "path": pathlib.Path("/data/run"), "set": {1}}
    save(tmp_path / "ours", tree)
    copy(tmp_path / "ours", tmp_path / "torch", format="torch")
    dcp_to_torch_save(tmp_path / "torch", tmp_path / "all.pt")
    assert_same(torch.load(tmp_path / "all.pt", weights_only=False), tree)
    assert_same(load(tmp_path / "torch"), tree)
    copy(tmp_path / "torch", tmp_path / "again", format="torch")
    assert_same(load(tmp_path / "again"), tree)


Phase = enum.Enum("Phase", ["WARM"])
Pair = collections.namedtuple("Pair", ["x", "y"])


def test_what_would_be_lost_is_refused_by_path_and_the_advice_works(tmp_path):
    def job(backend):
        mesh = make_mesh((2,), ("x",))
        rows = put(grid(4), mesh, backend, "x")
        lost = {"own": PerRank(backend.rank), "mesh": mesh, "phase": Phase.WARM, "pair": Pair(1, 2)}
        lost |= {"keys": {0.5: 1}, "tuple": (rows,), "twice": {"a.b": 1, "a": {"b": 2}}}
        save(tmp_path / "ours", {"w": rows, "lost": lost}, backend)

    bound_run(2, job)
    with pytest.raises(CheckpointError, match="lazy=True") as caught:
        copy(tmp_path / "ours", tmp_path / "torch", format="torch")
    names = ("own", "mesh", "phase", "pair", "keys", "tuple", "twice.a.b")
    assert all(f"'lost.{name}'" in str(caught.value) for name in names) and caught.value.path == ("lost", "own")
    save(tmp_path / "parts", {"q": Blocks.of(grid(4))})
    assert "'q' is a tensor subclass" in message_of(
        CheckpointError, copy, tmp_path / "parts", tmp_path / "torch", format="torch"
    )
    assert "holds a dict" in message_of(CheckpointError, copy, [grid(1)], tmp_path / "torch", format="torch")
    assert sorted(os.listdir(tmp_path)) == ["ours", "parts"]
    tree = load(tmp_path / "ours", lazy=True)
    del tree["lost"]
    copy(tree, tmp_path / "torch", format="torch")
    assert_same(load(tmp_path / "torch"), {"w": grid(4)})


def test_an_optimizer_in_a_lazy_tree_is_laid_out_too(tmp_path):
    go_on(state := start("plain"), range(2))
    save(tmp_path / "ours", state | {"step": 2, "own": PerRank(1)})
    tree = load(tmp_path / "ours", lazy=True)
    del tree["own"]
    copy(tree, tmp_path / "torch", format="torch")
    assert resume("plain", checkpoint_id=tmp_path / "torch") == go_on(state, range(2, 5))
