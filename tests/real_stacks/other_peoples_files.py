"""Files that real libraries wrote, and real models. Run it with .ci/real-stacks."""

import io
import multiprocessing
import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh import bind, load, make_mesh, restore_into

from compare import assert_same
from harness import alone, bound_run, free_port, grid, run, run_python
from models import MLP, adamw, parallel, train, weights
from pretrained import from_pretrained, logits, restored_llama, sharded_llama, write_tiny_llama
from repository import ROOT

SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def smol():
    return Path(
        alone(lambda: huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"]), limit=600)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_smollm2_from_the_cache_gives_the_logits_of_from_pretrained(dtype, smol):
    """Bit for bit. Tensor parallelism sums in another order, so there the reference has it too."""

    def with_tp(backend):
        expected = logits(sharded_llama(from_pretrained(smol, dtype), backend, tp=2))
        return logits(restored_llama(smol, backend, dtype, tp=2)).equal(expected)

    assert all(bound_run(4, with_tp, limit=400))
    found = bound_run(2, lambda backend: logits(restored_llama(smol, backend, dtype, tp=1)), limit=400)[0]
    assert found.equal(alone(lambda: logits(from_pretrained(smol, dtype))))


def test_smollm2_is_fine_tuned_and_published_no_larger(smol, tmp_path):
    assert "Published" in run_python(ROOT / "examples" / "finetune.py", SMOL, tmp_path, "--steps=2")
    assert (tmp_path / "model.safetensors").stat().st_size <= (smol / "model.safetensors").stat().st_size
    before, after = alone(
        lambda: [from_pretrained(f, torch.bfloat16).model.layers[9].mlp.up_proj.weight for f in (smol, tmp_path)]
    )
    assert 0 < (before - after).abs().max() < 0.01


def test_a_peft_adapter_opens_and_merges_as_peft_does(tmp_path):
    def job():
        import peft

        write_tiny_llama(tmp_path / "base")
        config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(from_pretrained(tmp_path / "base", torch.float32), config)
        model.save_pretrained(tmp_path / "adapter")
        base, adapter = (load(tmp_path / name, lazy=True) for name in ("base", "adapter"))
        for name in [name for name in base if "q_proj" in name]:
            a, b = (adapter[f"base_model.model.{name.replace('weight', f'lora_{x}.weight')}"] for x in "AB")
            base[name] = base[name].float() + 2 * (b @ a)
        restore_into(base, merged := from_pretrained(tmp_path / "base", torch.float32), cast=True)
        torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())

    alone(job)


def test_megatron(tmp_path):
    def job(rank):
        from megatron.core import dist_checkpointing as megatron
        from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

        torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
        layers = [
            ShardedTensor.from_rank_offsets(
                "layers.bias", grid(3) + 3 * n, (0, n, 2), prepend_axis_num=1, replica_id=rank
            )
            for n in range(2)
        ]
        columns = ShardedTensor.from_rank_offsets("proj.weight", grid(3, 4).chunk(2, 1)[rank].clone(), (1, rank, 2))
        extra = ShardedObject("extra", io.BytesIO(b"%d" % rank), (2,), (rank,))
        try:
            megatron.save({"layers": layers, "proj": columns, "extra": extra, "iteration": 5}, str(tmp_path))
        finally:
            for helper in multiprocessing.active_children():
                helper.kill()

    run(2, job)
    found = load(tmp_path)
    assert_same([found["proj.weight"], found["layers.bias"]], [grid(3, 4), grid(2, 3)])
    assert found["extra/shard_1_2"][0].getvalue() == b"1" and fmesh.verify(tmp_path) is None
    assert load(load(tmp_path, lazy=True)["layers.bias"][1]).tolist() == [3, 4, 5]


def as_launched(rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")


def assert_resumes(restore, expected):
    def job(backend):
        model = parallel(MLP(1), bind(make_mesh((3,), ("dp",)), backend).device_mesh)
        restore(model, optimizer := adamw(model), backend)
        train(model, range(3, 5), optimizer=optimizer)
        return weights(model)

    torch.testing.assert_close(bound_run(3, job)[0], expected)


def test_lightning(tmp_path):
    def job(rank, port):
        import lightning
        from lightning.fabric.strategies import ModelParallelStrategy

        as_launched(rank, port)
        strategy = ModelParallelStrategy(lambda model, mesh: parallel(model, mesh["data_parallel"]), 2, 1)
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
        fabric.launch()
        model = fabric.setup_module(MLP())
        train(model.module, optimizer=(optimizer := adamw(model)))
        fabric.save(tmp_path / "step", {"model": model, "optimizer": optimizer})
        train(model.module, range(3, 5), optimizer=optimizer)
        return weights(model.module)

    port = free_port()
    expected = run(2, lambda rank: job(rank, port), backend=None)[0]
    assert_resumes(
        lambda model, optimizer, backend: restore_into(
            tmp_path / "step", {"model": model, "optimizer": optimizer}, backend
        ),
        expected,
    )


def test_accelerate(tmp_path):
    def job(rank, port):
        import accelerate
        from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

        as_launched(rank, port)
        accelerator = accelerate.Accelerator(cpu=True)
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
        model = parallel(MLP(), init_device_mesh("cpu", (2,)))
        train(model, optimizer=(optimizer := adamw(model)))
        save_fsdp_model(plugin, accelerator, model, tmp_path)
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, tmp_path)
        accelerator.save_model(MLP(), tmp_path / "whole", max_shard_size=200)
        accelerator.wait_for_everyone()
        train(model, range(3, 5), optimizer=optimizer)
        return weights(model)

    def restore(model, optimizer, backend):
        tree = load(tmp_path / "pytorch_model_fsdp_0", lazy=True) | load(tmp_path / "optimizer_0", lazy=True)
        restore_into(tree, {"model": model, "optimizer": optimizer}, backend)

    port = free_port()
    assert_resumes(restore, run(2, lambda rank: job(rank, port), backend=None)[0])
    torch.testing.assert_close(load(tmp_path / "whole"), weights(MLP()), rtol=0, atol=0)


def test_float8_weights_in_torchs_format(tmp_path):
    def job(backend):
        from torchao import float8

        torch.manual_seed(0)
        expected = weights(model := nn.Sequential(nn.Linear(16, 16)))
        float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True))
        fully_shard(model, mesh=bind(make_mesh((2,), ("dp",)), backend).device_mesh)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        torch.testing.assert_close(load(tmp_path), expected, rtol=0, atol=0)

    bound_run(2, job)
