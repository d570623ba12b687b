"""Hugging Face folders for tests, and what real transformers makes of them."""

import hashlib
import json

import safetensors.torch
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fmesh

INDEX = "model.safetensors.index.json"
TOKENS = torch.tensor([[1, 5, 9, 2, 7, 3]])


def write_folder(folder, *shards):
    """As `save_pretrained` lays them out."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for name, shard in zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
        safetensors.torch.save_file(shard, folder / name, {"format": "pt"})
    if len(shards) > 1:
        places = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
    return folder


def as_in_the_cache(folder, cache):
    """Each file becomes a link to a blob whose name is a hash."""
    (snapshot := cache / "snapshots" / "main").mkdir(parents=True)
    (cache / "blobs").mkdir()
    for file in [each for each in folder.iterdir() if each.is_file()]:
        blob = hashlib.sha256(data := file.read_bytes()).hexdigest()
        (cache / "blobs" / blob).write_bytes(data)
        (snapshot / file.name).symlink_to(f"../../blobs/{blob}")
    return snapshot


def write_tiny_llama(folder):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, tie_word_embeddings=True, **sizes))
    model.bfloat16().save_pretrained(folder, max_shard_size="4KB")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(["?", "a", "mesh", "is", "the", "."])}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def from_pretrained(folder, dtype):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def restored_llama(folder, backend, dtype, tp):
    """On the meta device as the example makes it, under FSDP2 + TP, and filled in one call."""
    import transformers

    from fmesh.integrations.transformers import load_pretrained

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder), dtype=dtype
        )
    load_pretrained(folder, sharded_llama(model, backend, tp), backend)
    return model


def sharded_llama(model, backend, tp):
    bound = fmesh.bind(fmesh.make_mesh((backend.world_size // tp, tp), ("dp", "tp")), backend)
    for layer in model.model.layers:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, bound["tp"].device_mesh, plan)
        fully_shard(layer, mesh=bound["dp"].device_mesh)
    fully_shard(model, mesh=bound["dp"].device_mesh)
    return model
