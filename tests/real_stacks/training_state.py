"""The training state of real libraries. Run it with .ci/real-stacks."""

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao import float8
from torchao.optim import AdamW4bit, AdamW8bit
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

import fmesh
from fmesh import CheckpointError, P, PerRank, bind, load, make_mesh, restore_into, save

from compare import assert_same
from harness import alone, bound_run, grid, message_of, same_on_all


def mesh_of(backend, axis="dp"):
    return bind(make_mesh((backend.world_size,), (axis,)), backend)


def layers(seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        # Beside a bias FSDP2 gathers float8 weights as bytes, which gloo can.
        return nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 96))


def steps(run, count, after=lambda: None):
    losses = []
    for _ in range(count):
        loss = run["model"](grid(16, 128).sin()).square().mean()
        loss.backward()
        with torch.compiler.set_stance("force_eager"):
            run["optimizer"].step()
        run["optimizer"].zero_grad()
        after()
        losses.append(loss.item())
    return losses


def test_float8_weights_resume_and_go_to_and_from_plain_models(tmp_path):
    def make(backend, seed, device="cpu", *, plain=False):
        model = layers(seed, device)
        if not plain:
            config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
            float8.convert_to_float8_training(model, config=config)
        fully_shard(model, mesh=mesh_of(backend).device_mesh)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01, foreach=False)}

    def go(run):
        return steps(run, 2, lambda: float8.precompute_float8_dynamic_scale_for_fsdp(run["model"]))

    def job(backend):
        go(run := make(backend, 0))
        assert run["model"][0].weight._local_tensor._precomputed_scale is not None
        save(tmp_path / "float8", run, backend)
        expected = go(run)
        for target in (run, make(backend, 1), make(backend, 1, "meta")):
            restore_into(tmp_path / "float8", target, backend)
            assert target["model"][0].weight._local_tensor._precomputed_scale is None
            assert go(target) == expected

    def through_plain(backend):
        restore_into(tmp_path / "float8", plain := make(backend, 1, plain=True), backend)
        save(tmp_path / "plain", plain, backend)
        restore_into(tmp_path / "plain", run := make(backend, 2), backend)
        save(tmp_path / "again", run, backend)

    bound_run(2, job)
    bound_run(3, through_plain)
    assert_same(load(tmp_path / "again"), load(tmp_path / "float8"))


@pytest.mark.parametrize("optimizer", [AdamW8bit, AdamW4bit])
def test_low_bit_adam_resumes_on_its_shards_and_is_refused_on_others(optimizer, tmp_path):
    def make(backend, seed):
        model = fully_shard(layers(seed), mesh=mesh_of(backend).device_mesh)
        return {"model": model, "optimizer": optimizer(model.parameters(), 0.01)}

    def job(backend):
        steps(run := make(backend, 0), 2)
        assert "OptimState" in type(run["optimizer"].state[run["model"][0].weight]["exp_avg"]._local_tensor).__name__
        fmesh.save_async(tmp_path, run, backend).result()
        expected = steps(run, 3)
        for target in (run, make(backend, 1)):
            restore_into(tmp_path, target, backend)
            assert steps(target, 3) == expected

    bound_run(2, job)
    texts = bound_run(4, lambda backend: message_of(CheckpointError, restore_into, tmp_path, make(backend, 1), backend))
    assert "in the same shards" in same_on_all(texts)


def test_quantized_weights_restore_into_a_quantized_model(tmp_path):
    def job():
        saved, target = layers(0), layers(1)
        for model in (saved, target):
            quantize_(model, Int8WeightOnlyConfig())
        save(tmp_path, saved)
        restore_into(tmp_path, target)
        assert target(grid(2, 128)).equal(saved(grid(2, 128)))

    alone(job)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_data_loader_goes_on_where_it_was(workers, tmp_path):
    def job(backend):
        def make():
            generator = torch.Generator().manual_seed(backend.rank)
            loader = StatefulDataLoader(range(100), 4, shuffle=True, num_workers=workers, generator=generator)
            return {"data": PerRank(loader, over=make_mesh((2,), ("dp",)))}

        batches = iter((run := make())["data"].value)
        [next(batches) for _ in range(3)]
        save(tmp_path, run, backend)
        expected = list(batches)
        restore_into(tmp_path, run := make(), backend)
        assert_same(list(run["data"].value), expected)
        return expected[0].tolist()

    first, second = bound_run(2, job)
    assert first != second


def test_transformers_packed_colwise(tmp_path):
    def make(backend, seed):
        torch.manual_seed(seed)
        layer, mesh = nn.Linear(4, 24, bias=False), mesh_of(backend, "tp").device_mesh
        ALL_PARALLEL_STYLES["packed_colwise"].shard_param(layer, "weight", mesh)
        return layer

    def write(backend):
        layer = make(backend, 0)
        assert fmesh.unbind(layer.weight).sharding.spec == P((2, "tp"))
        save(tmp_path, layer, backend)

    def read(backend):
        restore_into(tmp_path, layer := make(backend, 1), backend)
        assert layer.weight.to_local().equal(make(backend, 0).weight.to_local())

    bound_run(2, write)
    bound_run(3, read)
    torch.manual_seed(0)
    assert load(tmp_path)["weight"].equal(nn.Linear(4, 24, bias=False).weight)


def test_a_peft_llama_and_its_configs_resume(tmp_path):
    def make(backend, seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, dtype=torch.float32, **sizes)
        lora = peft.LoraConfig(task_type=peft.TaskType.CAUSAL_LM, target_modules=["q_proj", "v_proj"], r=2)
        model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
        fully_shard(model, mesh=mesh_of(backend).device_mesh)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 10)
        configs = {"lora": lora.to_dict() | {"lora_alpha": seed}, "model": config.to_dict(), "torch": torch.__version__}
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "configs": configs}

    def go(run):
        losses, tokens = [], torch.arange(12)[None]
        for _ in range(3):
            losses.append(run["model"](tokens, labels=tokens).loss)
            losses[-1].backward()
            run["optimizer"].step(), run["optimizer"].zero_grad(), run["scheduler"].step()
        return [loss.item() for loss in losses]

    def job(backend):
        go(run := make(backend, 0))
        save(tmp_path, run, backend)
        restore_into(tmp_path, found := make(backend, 1), backend)
        assert_same(found["configs"], run["configs"])
        assert go(found) == go(run)

    bound_run(2, job)
