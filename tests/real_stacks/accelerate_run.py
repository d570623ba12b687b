"""A PEFT Llama that accelerate prepares for FSDP2, on fmesh's mesh beside torch's, and resumed on another layout."""

import os

import pytest
import torch
from torch.distributed.tensor import DTensor

import fmesh

from harness import bound_run
from pretrained import from_pretrained, write_tiny_llama
from repository import ROOT, blocks

TOKENS = torch.arange(12)[None]


def accelerator_on(backend, replicas, *, on_fmesh):
    import accelerate

    sizes = {"dp_replicate": replicas, "dp_shard": backend.world_size // replicas}
    os.environ.update(RANK=str(backend.rank), LOCAL_RANK=str(backend.rank), WORLD_SIZE=str(backend.world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(backend.world_size), MASTER_ADDR="127.0.0.1")
    accelerator = accelerate.Accelerator(cpu=True, step_scheduler_with_optimizer=False)
    # It chooses FSDP by itself only on an accelerator.
    state = accelerator.state
    state.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    state.parallelism_config = accelerate.ParallelismConfig(**{f"{axis}_size": size for axis, size in sizes.items()})
    if on_fmesh:
        exec(blocks(ROOT / "docs/reference/frameworks.md", "python")[0][1], from_the_docs := {})
        from_the_docs["put_on_fmesh"](accelerator, backend)
    else:
        state.device_mesh = state.parallelism_config.get_device_mesh("cpu")
    return accelerator


def prepared(accelerator, base, seed):
    import peft
    import transformers

    torch.manual_seed(seed)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], r=2)
    model = peft.get_peft_model(from_pretrained(base, torch.float32), lora)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.05)
    objects = accelerator.prepare(model, optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, 1, 10))
    assert all(isinstance(each, DTensor) for each in objects[0].parameters())
    return dict(zip(["model", "optimizer", "scheduler"], objects, strict=True))


def three_steps(accelerator, run):
    losses = []
    for _ in range(3):
        losses.append(run["model"](TOKENS, labels=TOKENS).loss)
        accelerator.backward(losses[-1])
        run["optimizer"].step(), run["scheduler"].step(), run["optimizer"].zero_grad()
    return [loss.item() for loss in losses]


def test_accelerates_fsdp2_with_peft_has_the_same_losses_and_resumes(tmp_path):
    def unbroken(backend, on_fmesh):
        accelerator = accelerator_on(backend, 2, on_fmesh=on_fmesh)
        early = three_steps(accelerator, run := prepared(accelerator, tmp_path / "base", 0))
        fmesh.save(tmp_path / f"on fmesh: {on_fmesh}", run, backend)
        return early + three_steps(accelerator, run)

    def resumed(backend, on_fmesh, replicas):
        accelerator = accelerator_on(backend, replicas, on_fmesh=True)
        run = prepared(accelerator, tmp_path / "base", 1)
        fmesh.restore_into(tmp_path / f"on fmesh: {on_fmesh}", run, backend)
        return three_steps(accelerator, run)

    bound_run(1, lambda backend: write_tiny_llama(tmp_path / "base"))
    expected = bound_run(4, lambda backend: unbroken(backend, False))[0]
    assert bound_run(4, lambda backend: unbroken(backend, True))[0] == expected and expected[5] < expected[3]
    assert bound_run(4, lambda backend: resumed(backend, True, 2))[0] == expected[3:]
    assert bound_run(3, lambda backend: resumed(backend, False, 1))[0] == pytest.approx(expected[3:], rel=1e-5)
