"""torchtitan 0.4's real Trainer, with tiny models, on CPU ranks. The forks share one import of torchtitan."""

import dataclasses
import json
import os
import random
import types
from unittest import mock

import tokenizers
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torchtitan.tools import utils

os.environ.update(LOCAL_RANK="0", HF_HUB_OFFLINE="1")
# torchtitan assumes an accelerator. Its other modules copy these names as they are imported.
utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
utils.device_module = mock.Mock(
    get_device_name=lambda device: "A100",
    current_device=lambda: 0,
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda device: {},
)

from torchtitan import trainer as titan_trainer
from torchtitan.components.data import ConcatThenSplitPackingConfig
from torchtitan.components.data.sources import HuggingFaceStreamingSource, IndexedJsonlSource
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.optim import LRSchedulersContainer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import utils as distributed
from torchtitan.models.common.attention import attention as kernels
from torchtitan.models.llama3 import flavors as llama3
from torchtitan.models.qwen3 import flavors as qwen3
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

WORDS = [f"w{number}" for number in range(60)]
STEPS = 6
MODELS = {
    "llama": (llama3_debugmodel, llama3, "_build_llama3_layers", {"hidden_dim": 16}),
    "moe": (
        qwen3_moe_debug,
        qwen3,
        "_build_qwen3_moe_layers",
        {"moe_hidden_dim": 16, "num_experts": 4, "top_k": 2, "head_dim": 4},
    ),
}


def attention(q, k, v, *, block_mask, scale, enable_gqa, **unused):
    """flex_attention has no backward on the CPU."""
    mask = create_mask(block_mask.mask_mod, q.size(0), None, q.size(2), k.size(2), device="cpu")
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), None


kernels.FlexInnerAttention._compiled_flex_attn = attention
kernels._compiled_create_block_mask = create_block_mask
distributed.set_pg_timeouts = lambda **unused: None  # It names a GPU in a barrier.
titan_trainer.time = mock.Mock(wraps=titan_trainer.time, sleep=lambda seconds: None)


def write_assets(folder):
    """Writes a tokenizer of whole words, and documents that count through them."""
    rng = random.Random(0)
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="</s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    texts = [" ".join(WORDS[(start := rng.randrange(40)) : start + rng.randint(5, 20)]) for _ in range(400)]
    (folder / "train.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))


def tiny_config(model, assets, layout, *, streaming=False):
    """One of torchtitan's debug recipes, with two layers of 16 features."""
    recipe, flavors, builder, sizes = MODELS[model]
    build = getattr(flavors, builder)

    def build_tiny(*, rope, **given):
        tiny = {"n_layers": 2, "dim": 16, "n_heads": 4, "n_kv_heads": 2, "rope": dataclasses.replace(rope, dim=4)}
        return build(**given | tiny | sizes)

    parallelism = ParallelismConfig(**{"pipeline_parallel_schedule": "1F1B", "num_pp_microbatches": 2} | layout)
    with mock.patch.object(flavors, builder, build_tiny):
        config = recipe(32, parallelism=parallelism, attn_backend="flex")
    net = config.model
    net.dim = net.tok_embeddings.embedding_dim = net.norm.normalized_shape = net.lm_head.in_features = 16
    net.vocab_size = net.tok_embeddings.num_embeddings = net.lm_head.out_features = 64
    net.local_compile_regions, config.loss.loss_fn.global_vocab_size = [], 64
    config.hf_assets_path, config.debug.seed, config.metrics.log_freq = str(assets), 0, 1
    config.optim.optimizer.optimizers[0].lr = 0.01
    config.optim.lr_scheduler = LRSchedulersContainer.Config(warmup_steps=2)
    config.training = dataclasses.replace(
        config.training,
        steps=STEPS,
        num_tokens_per_microbatch_per_dp_rank=64,
        mixed_precision_param="float32",
        disable_cuda_graphs=True,
    )
    file = str(assets / "train.json")
    source = IndexedJsonlSource.Config(patterns=(file,))
    if streaming:
        options = {"data_files": file, "cache_dir": str(assets / f"cache-{dist.get_rank()}")}
        source = HuggingFaceStreamingSource.Config(path="json", split="train", load_dataset_kwargs=options)
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=dataclasses.replace(DATASETS["c4"], source=source))
    config.dataloader.shuffle, config.dataloader.streaming_shuffle_buffer_size = True, 8
    return config


def build(config):
    """Returns the Trainer, and a dict that gets each step's loss."""
    trainer, losses = config.build(), {}
    for module in torch.nn.ModuleList(trainer.engine.model_parts).modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no sum with a factor.
    trainer.metrics_processor.log = lambda step, loss, *others, **named: losses.update({step: loss})
    return trainer, losses
