"""distilgpt2 through save, restore on another world, and export. Run it with .ci/real-stacks."""

import functools

import torch
import transformers
from torch.distributed.fsdp import fully_shard

import fmesh

from compare import data_files
from harness import alone, bound_run

NAME = "distilbert/distilgpt2"
TOKENS = torch.tensor([[464, 3139, 286, 4881, 318, 257]])


def pretrained(source=NAME):
    return transformers.GPT2LMHeadModel.from_pretrained(source).eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def sharded(model, backend):
    mesh = fmesh.bind(fmesh.make_mesh((backend.world_size,), ("dp",)), backend).device_mesh
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    return model


def test_distilgpt2_keeps_its_logits(tmp_path):
    checkpoint, exported = tmp_path / "checkpoint", tmp_path / "exported"

    def reference():
        model = pretrained()
        model.config.save_pretrained(exported)
        return logits(model), sum(parameter.nbytes for parameter in model.parameters())

    def write(backend):
        fmesh.save(checkpoint, {"model": sharded(pretrained(), backend).state_dict()}, backend)

    def read(backend):
        model = sharded(transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(exported)).eval(), backend)
        fmesh.restore(checkpoint, backend, like={"model": model.state_dict()}, donate=True)
        return logits(model)

    expected, size = alone(reference, limit=900)
    same = functools.partial(torch.testing.assert_close, expected=expected, rtol=0, atol=0)
    bound_run(4, write, limit=600)
    assert sum(file.stat().st_size for file in data_files(checkpoint)) < size * 1.01  # The tied head is stored once.
    for found in bound_run(3, read, limit=600):
        same(found)
    fmesh.export(checkpoint, exported / "model.safetensors", key="model")
    same(alone(lambda: logits(pretrained(exported))))
