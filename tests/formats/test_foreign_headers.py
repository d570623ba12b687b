"""What the safetensors package and diffusers take, fmesh takes too."""

import json

import pytest
import safetensors.torch
import torch.distributed.checkpoint as dcp

import fmesh
from fmesh import CheckpointError, load
from fmesh.dcp import StorageReader

from compare import assert_same
from harness import grid, message_of
from pretrained import write_folder


@pytest.mark.parametrize("space", [b" ", b"\r\n\t", b" " * 5000], ids=len)
def test_a_header_may_start_with_white_space(space, tmp_path):
    raw = safetensors.torch.save({"w": grid(3)})
    spaced = (int.from_bytes(raw[:8], "little") + len(space)).to_bytes(8, "little") + space + raw[8:]
    for name in ("w.safetensors", "blob"):
        (tmp_path / name).write_bytes(spaced)
        assert_same(load(tmp_path / name), safetensors.torch.load(spaced))


def test_foreign_metadata_may_use_our_words(tmp_path):
    safetensors.torch.save_file({"w": grid(3)}, tmp_path / "w.safetensors", {"generation": "7", "rank": "16"})
    assert_same(load(tmp_path), {"w": grid(3)})


def test_a_tensor_may_have_the_empty_name(tmp_path):
    tensors = {"": grid(2), "tensor": grid(3)}
    source = write_folder(tmp_path / "in", tensors)
    assert_same(load(source), tensors)
    assert_same(load(load(source, lazy=True)), tensors)
    for tree, key in ((source, None), ({"model": tensors}, "model")):
        fmesh.export(tree, tmp_path / "one.safetensors", key=key)
        fmesh.export_pretrained(tree, tmp_path / "out", key=key)
        for file in ("one.safetensors", "out/model.safetensors"):
            assert_same(dict(sorted(safetensors.torch.load_file(tmp_path / file).items())), tensors)


@pytest.mark.parametrize(
    "variant", [".non_ema.safetensors", ".fp16-00001-of-00001.safetensors", "-00001-of-00001.fp16.safetensors"]
)
def test_the_plain_weights_are_taken_before_a_variant(variant, tmp_path):
    stem = "diffusion_pytorch_model"
    safetensors.torch.save_file({"w": -grid(3)}, tmp_path / f"{stem}{variant}")
    assert_same(load(tmp_path), {"w": -grid(3)})
    (tmp_path / f"{stem}.fp16.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": stem + variant}}))
    safetensors.torch.save_file({"w": grid(3)}, tmp_path / f"{stem}.safetensors")
    assert_same(load(tmp_path), {"w": grid(3)})


def test_a_dot_in_another_name_makes_no_variant(tmp_path):
    for name in ("llama-3.safetensors", "llama-3.1.safetensors"):
        safetensors.torch.save_file({"w": grid(3)}, tmp_path / name)
    assert "several sets of weights" in message_of(CheckpointError, load, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_reader_for_torch_says_what_it_was_given(tmp_path):
    file = write_folder(tmp_path / "hf", {"w": grid(3)}) / "model.safetensors"
    dcp.save({"w": grid(3)}, checkpoint_id=tmp_path / "torch")
    causes = [(file, "was given safetensors"), ({"w": grid(3)}, "a lazy tree"), (tmp_path / "torch", "torch's own")]
    for source, cause in causes:
        assert cause in message_of(CheckpointError, StorageReader, source)
