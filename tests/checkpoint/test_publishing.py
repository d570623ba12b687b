"""`export_pretrained`, and the way from a Hugging Face folder and back, against real transformers."""

import contextlib
import json
import os

import pytest
import safetensors.torch
import torch

import fmesh
from fmesh import CheckpointError, export_pretrained, load
from fmesh._cli import main

from compare import assert_same
from harness import alone, bound_run, grid, message_of, run_python
from pretrained import INDEX, as_in_the_cache, from_pretrained, logits, restored_llama, write_folder, write_tiny_llama
from repository import ROOT


def as_a_loader_reads(folder):
    """None if it would fail."""
    if (folder / "model.safetensors").exists():
        return safetensors.torch.load_file(folder / "model.safetensors")
    with contextlib.suppress(FileNotFoundError):
        files = set(json.loads((folder / INDEX).read_text())["weight_map"].values())
        return {key: each for file in files for key, each in safetensors.torch.load_file(folder / file).items()}
    return None


def test_ties_once_no_wrappers_a_dtype_and_shards(tmp_path):
    tied = grid(50)
    names = ["lm_head.weight", "embed._orig_mod.weight", "a._checkpoint_wrapped_module.b", "large", "count"]
    tensors = [tied, tied, grid(2, 25) + 0.1, grid(400), torch.tensor(3)]
    fmesh.save(
        tmp_path / "saved", {"model": {f"module.{n}": t for n, t in zip(names, tensors, strict=True)}, "step": 1}
    )
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text('{"tie_word_embeddings": true}')
    assert (
        main(f"export {tmp_path}/saved {out} --pretrained --key model --dtype bf16 --max-shard-size 0.2kB".split()) == 0
    )
    expected = {"embed.weight": tied, "a.b": tensors[2], "large": tensors[3]}
    found = as_a_loader_reads(out)
    assert_same(found.pop("count"), tensors[4])
    assert_same(dict(sorted(found.items())), {name: expected[name].bfloat16() for name in sorted(expected)})
    assert json.loads((out / INDEX).read_text())["metadata"]["total_size"] == 1008 and len(os.listdir(out)) == 5
    export_pretrained(out, out)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors"] and len(as_a_loader_reads(out)) == 4


def test_no_export_writes_through_a_link_into_the_cache(tmp_path):
    snapshot = as_in_the_cache(write_folder(tmp_path / "in", {"w": grid(2)}), tmp_path)
    assert "Hugging Face cache" in message_of(
        CheckpointError, fmesh.export, {"w": grid(3)}, snapshot / "model.safetensors"
    )
    export_pretrained({"w": grid(3)}, snapshot)
    assert load(snapshot)["w"].equal(grid(3)) and load(next((tmp_path / "blobs").iterdir()))["w"].equal(grid(2))


def test_a_key_may_end_at_a_dot_within_a_name(tmp_path):
    fmesh.save(tmp_path, {"model": {"head.weight": grid(2), "head.bias": grid(1), "header": grid(3)}})
    fmesh.export(tmp_path, tmp_path / "head.safetensors", key="model.head")
    assert sorted(safetensors.torch.load_file(tmp_path / "head.safetensors")) == ["bias", "weight"]


@pytest.mark.parametrize("options", ["--dtype bf16", "--pretrained --dtype int8", "--pretrained --max-shard-size 5XB"])
def test_wrong_options_are_wrong_arguments(options, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(tmp_path), str(tmp_path / "out"), *options.split()])
    assert capsys.readouterr().err.startswith("fmesh: error:") and not os.listdir(tmp_path)


def test_an_export_that_fails_leaves_the_old_weights(tmp_path):
    write_folder(tmp_path, {"w": grid(2)})
    unreadable = load(tmp_path, lazy=True)["w"][torch.tensor([9])]
    assert "cannot compute 'b'" in message_of(
        CheckpointError, export_pretrained, {"a": grid(9), "b": unreadable}, tmp_path, max_shard_size=1
    )
    assert os.listdir(tmp_path) == ["model.safetensors"] and load(tmp_path)["w"].equal(grid(2))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    alone(lambda: write_tiny_llama(folder))
    return as_in_the_cache(folder, folder / "cache")


@pytest.mark.slow
def test_a_folder_from_the_cache_fills_a_meta_model_under_fsdp2_and_tp(llama):
    def job(backend):
        for dtype, tolerance in ((torch.float32, 1e-6), (torch.bfloat16, 1e-2)):
            model, expected = restored_llama(llama, backend, dtype, tp=2), from_pretrained(llama, dtype)
            assert_same({k: v.full_tensor() for k, v in model.state_dict().items()}, dict(expected.state_dict()))
            torch.testing.assert_close(logits(model), logits(expected), rtol=0, atol=tolerance)

    bound_run(4, job)


@pytest.mark.slow
def test_the_example_goes_from_a_folder_to_a_published_one(llama, tmp_path):
    output = run_python(ROOT / "examples" / "finetune.py", llama, tmp_path, "--steps=20")
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step ")]
    assert "Published" in output and losses[-1] < losses[0]
    before, after = alone(lambda: [from_pretrained(each, torch.bfloat16).state_dict() for each in (llama, tmp_path)])
    assert 0 < max((before[name] - after[name]).abs().max() for name in before) < 0.01
    assert (tmp_path / "model.safetensors").stat().st_size <= sum(f.stat().st_size for f in llama.glob("*.safetensors"))
