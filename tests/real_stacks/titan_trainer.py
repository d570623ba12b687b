"""torchtitan's real Trainer through examples/titan.py, beside the stock one, on CPU ranks."""

import dataclasses
import inspect
import json
import math
import os
import pickle
import random
import shutil
import sys
import types
from unittest import mock

import pytest
import tokenizers
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import fmesh

from harness import group_calls, run
from repository import ROOT

WORDS = [f"w{number}" for number in range(60)]
STEPS = 6
MODELS = {"llama": "--module llama3 --config llama3_debugmodel", "moe": "--module qwen3 --config qwen3_moe_debug"}
ALWAYS = "--checkpoint.enable --checkpoint.interval 3 --debug.seed 0"
ALONE = {"data_parallel_shard_degree": 1}
FSDP_TP = {"data_parallel_shard_degree": 2, "tensor_parallel_degree": 2}
FSDP_PP = {"data_parallel_shard_degree": 2, "pipeline_parallel_degree": 2}
DDP = {"data_parallel_replicate_degree": 2, "data_parallel_shard_degree": 1}
FSDP_EP = {"data_parallel_shard_degree": 4, "expert_parallel_degree": 2}
HSDP_EP = {"data_parallel_replicate_degree": 2, "data_parallel_shard_degree": 2, "expert_parallel_degree": 2}
ALL_EP = {"data_parallel_shard_degree": 4, "expert_parallel_degree": 4}
OWN = "checkpoint-fmesh"


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    """A tokenizer of whole words, and documents that count through them."""
    folder, rng = tmp_path_factory.mktemp("assets"), random.Random(0)
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="</s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    texts = [" ".join(WORDS[(start := rng.randrange(40)) : start + rng.randint(5, 20)]) for _ in range(400)]
    (folder / "data").mkdir()
    (folder / "data" / "train.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return folder


def attention(q, k, v, *, block_mask, scale, enable_gqa, **unused):
    """flex_attention has no backward on the CPU."""
    mask = create_mask(block_mask.mask_mod, q.size(0), None, q.size(2), k.size(2), device="cpu")
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), None


def step_on_microbatches(schedule, *, arg_mbs, kwarg_mbs, target_mbs, losses, **options):
    """torchtitan passes these by name, which torch 2.13's `step` does not take yet."""
    schedule._stage.has_backward = True
    schedule._stage.clear_runtime_states()
    schedule._step_microbatches(arg_mbs, kwarg_mbs, target_mbs, losses, **options)


def as_on_a_gpu(assets):
    """The shims that torchtitan needs on the CPU. They must precede its other imports."""
    os.environ.update(LOCAL_RANK="0", HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(assets / f"cache-{dist.get_rank()}"))
    from torchtitan.tools import utils

    utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
    utils.device_module = mock.Mock(
        get_device_name=lambda device: "A100",
        current_device=lambda: 0,
        get_device_properties=lambda device: types.SimpleNamespace(total_memory=1 << 30),
        memory_stats=lambda device: {},
    )
    utils.get_peak_flops = lambda name: 1e12
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common import attention as kernels

    distributed.set_pg_timeouts = lambda **unused: None  # It names a GPU in a barrier.
    kernels.FlexAttention._compiled_flex_attn = attention
    kernels._compiled_create_block_mask = create_block_mask
    if "arg_mbs" not in inspect.signature(Schedule1F1B.step).parameters:
        Schedule1F1B.step = step_on_microbatches


def small_config(model, arguments):
    from torchtitan.config import ConfigManager
    from torchtitan.models import qwen3

    build, smaller = qwen3._build_qwen3_moe_layers, {"moe_hidden_dim": 32, "num_experts": 8, "top_k": 2}
    smaller |= {"n_heads": 4, "n_kv_heads": 2}
    with mock.patch.object(qwen3, "_build_qwen3_moe_layers", lambda **sizes: build(**sizes | smaller)):
        config = ConfigManager().parse_args(f"{MODELS[model]} {ALWAYS} {arguments}".split())
    del config.model_spec.model.layers[2:]
    return config


def losses(model, layout, assets, folder, *, on_fmesh, arguments=""):
    """By step, and the number of groups that a rank made. It trains to the end, from the latest step in the folder."""

    def job(rank):
        as_on_a_gpu(assets)
        sys.path.insert(0, str(ROOT / "examples"))
        import titan

        config, found = small_config(model, arguments), {}
        config.hf_assets_path, config.dump_folder, config.dataloader.dataset_path = map(
            str, (assets, folder, assets / "data")
        )
        config.training = dataclasses.replace(
            config.training,
            steps=STEPS,
            seq_len=32,
            local_batch_size=2,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        )
        config.parallelism = dataclasses.replace(
            config.parallelism, spmd_backend="partial_dtensor", pipeline_parallel_schedule="1F1B", **layout
        )
        with group_calls() as calls:
            trainer = (titan.FmeshTrainer if on_fmesh else titan.Trainer)(config)
        for module in torch.nn.ModuleList(trainer.model_parts).modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # Gloo has no sum with a factor.
        trainer.metrics_processor.log = lambda step, loss, *others, **named: found.update({step: loss})
        if config.checkpoint.create_seed_checkpoint:
            trainer.checkpointer.save(curr_step=0, last_step=True)
        else:
            trainer.train()
        trainer.close()
        dist.barrier()
        return found, len(calls)

    return run(math.prod(size for name, size in layout.items() if "expert" not in name), job, limit=400)[-1]


@pytest.mark.parametrize(
    ("model", "layout", "others"),
    [("llama", FSDP_TP, [FSDP_PP, DDP]), ("moe", FSDP_EP, [ALL_EP, HSDP_EP])],
    ids=["llama", "moe"],
)
def test_the_trainer_has_the_losses_of_the_stock_one_and_resumes(model, layout, others, assets, tmp_path):
    expected, their_groups = losses(model, layout, assets, tmp_path / "stock", on_fmesh=False)
    found, our_groups = losses(model, layout, assets, tmp_path / "ours", on_fmesh=True)
    assert found == expected and expected[STEPS] < expected[1] and our_groups < their_groups
    assert [each.step for each in fmesh.Series(tmp_path / "ours" / OWN).list()] == [3, STEPS]

    later = {step: loss for step, loss in expected.items() if step > 3}
    for number, (writer, resumed) in enumerate(
        [("ours", layout), ("stock", layout), ("ours", others[0]), ("stock", others[1])]
    ):
        folder = tmp_path / f"resumed-{number}"
        # The newest step may lie in either folder, with an older one in the other.
        shutil.copytree(
            tmp_path / writer / (OWN if writer == "ours" else "checkpoint") / "step-3",
            folder / (OWN if number == 2 else "checkpoint") / "step-3",
        )
        fmesh.save(folder / ("checkpoint" if number == 2 else OWN) / "step-1", "older, and no state of a run")
        found = losses(model, resumed, assets, folder, on_fmesh=True)[0]
        assert found == (later if resumed is layout else pytest.approx(later, rel=1e-4)), (writer, resumed)


def test_another_number_of_data_parallel_ranks_needs_the_loader_left_out(assets, tmp_path):
    first = losses("llama", DDP, assets, tmp_path, on_fmesh=True)[0]
    fmesh.delete(tmp_path / OWN / f"step-{STEPS}")
    wider = {"data_parallel_shard_degree": 4}
    with pytest.raises(AssertionError, match=r"(?s)CheckpointError.*dataloader"):
        losses("llama", wider, assets, tmp_path, on_fmesh=True)
    found = losses(
        "llama", wider, assets, tmp_path, on_fmesh=True, arguments="--checkpoint.exclude_from_loading dataloader"
    )
    assert list(found[0]) == [4, 5, 6] and found[0][4] < first[3]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ("--checkpoint.enable_first_step_checkpoint", [1, 3, 6]),
        ("--checkpoint.interval 1 --checkpoint.keep_latest_k 2", [5, 6]),
        ("--checkpoint.load_only", []),
        ("--checkpoint.no-enable --checkpoint.load_step 3", []),
    ],
)
def test_the_options_choose_the_steps(options, steps, assets, tmp_path):
    losses("llama", ALONE, assets, tmp_path, on_fmesh=True, arguments=options)
    assert [each.step for each in fmesh.Series(tmp_path / OWN).list()] == steps
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize("option", ["load_step 3", "export_dtype bfloat16 --checkpoint.last_save_model_only"])
def test_an_option_that_is_not_followed_is_refused(option, assets, tmp_path):
    with pytest.raises(AssertionError, match=f"does not follow checkpoint.{option.split()[0]}"):
        losses("llama", ALONE, assets, tmp_path, on_fmesh=True, arguments=f"--checkpoint.{option}")


def test_a_run_starts_from_a_seed_checkpoint_as_the_stock_one_does(assets, tmp_path):
    seed = "--checkpoint.create_seed_checkpoint --checkpoint.last_save_model_only --debug.seed 1"
    losses("llama", ALONE, assets, tmp_path / "stock", on_fmesh=False, arguments=seed)
    shutil.copytree(tmp_path / "stock", tmp_path / "ours")
    expected = losses("llama", ALONE, assets, tmp_path / "stock", on_fmesh=False)[0]
    assert losses("llama", ALONE, assets, tmp_path / "ours", on_fmesh=True)[0] == expected
    assert losses("llama", ALONE, assets, tmp_path / "unseeded", on_fmesh=True)[0] != expected


def test_a_loader_with_workers_is_saved_where_it_is_and_replays_nothing(assets, tmp_path):
    losses("llama", ALONE, assets, tmp_path, on_fmesh=True, arguments="--dataloader.num_workers 1")
    loader = pickle.loads(fmesh.load(tmp_path / OWN / f"step-{STEPS}")["dataloader"]["dp_rank_0"])
    assert (loader["_snapshot"]["_snapshot_step"], loader["_steps_since_snapshot"]) == (STEPS, 0)
