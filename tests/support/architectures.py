"""Tiny models of any architecture in transformers, and a comparison of our load and save with transformers' own."""

import contextlib
import copy
import importlib
import json
import re

import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers.models.auto import modeling_auto

import fmesh

MOST_ELEMENTS = 40_000_000
_HEADS = ["IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"]
_SIZES = [
    (r"vocab_size|vocab$|num_buckets|n_words", 96),
    (r"codebook_size", 64),
    (r"max_position|n_positions|n_ctx|max_\w+_positions|max_seq", 64),
    (r"(intermediate|ffn|ff|inner|mlp|feedforward)\w*_(size|dim)|^d_ff|^dff|^d_inner|dim_feedforward", 48),
    (r"hidden_(size|dim)|^d_model|n_embd|embed(ding)?_(dim|size)|^dim$|projection_dim|emb_dim|_width$", 32),
    (r"head_dim|^d_kv|^d_head|head_size|lora_rank|kv_channels", 16),
    (r"heads?$", 2),
    (r"(num|n)_\w*experts$", 4),
    (r"experts_per_tok|top_?k$", 2),
    (r"n_group$|topk_group$", 1),
]
_LAYERS = r"layers?$|^depth$|num_blocks$"


def model_types():
    return sorted(transformers.CONFIG_MAPPING)


def class_of(model_type):
    """The class with the usual head, or else the bare model, or else any with this config."""
    tables = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS] + ["MODEL_MAPPING_NAMES"]
    tables += [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_\w+_MAPPING_NAMES", name)]
    for table in tables:
        if found := getattr(modeling_auto, table, {}).get(model_type):
            return getattr(transformers, found if isinstance(found, str) else found[0])
    config = transformers.CONFIG_MAPPING[model_type]
    with contextlib.suppress(ImportError):
        code = importlib.import_module(config.__module__.replace(".configuration_", ".modeling_"))
        for name, cls in vars(code).items():
            if isinstance(cls, type) and getattr(cls, "config_class", None) is config and "PreTrained" not in name:
                return cls
    return None


def _shrunk(settings, layers, sizes):
    """Makes a config's numbers small by their names. Lists with an entry for each layer are cut to match."""
    small = dict(settings)
    depths = {value for key, value in settings.items() if type(value) is int and re.search(_LAYERS, key) and value > 4}
    for key, value in settings.items():
        if isinstance(value, dict):
            small[key] = _shrunk(value, layers, sizes) if all(isinstance(each, str) for each in value) else value
        elif isinstance(value, list | tuple) and layers and len(value) in depths:
            small[key] = [*value[: layers - 1], value[-1]]
        elif isinstance(value, list | tuple) and key == "depths" and layers:
            small[key] = [1] * len(value)
        elif type(value) is not int:
            continue
        elif re.search(r"token_(id|index)$|padding_idx|pad_index", key):
            small[key] = value if value < 90 else 3
        elif re.search(_LAYERS, key):
            small[key] = min(value, layers or value)
        elif most := next((most for pattern, most in sizes if re.search(pattern, key)), None):
            small[key] = min(value, most)
    return small


def tiny_config(model_type, **changes):
    """A small config that builds, or None. Where all the changes together do not, it keeps each one that does."""
    cls, config_class = class_of(model_type), transformers.CONFIG_MAPPING[model_type]
    default = config_class().to_dict()

    def build(layers, sizes):
        with contextlib.suppress(Exception):
            config = config_class.from_dict(copy.deepcopy(_shrunk(default, layers, sizes) | changes))
            return config, sum(each.numel() for each in tensors_of(on_meta(cls, config)).values())
        return None

    if (best := build(4, _SIZES) or build(None, _SIZES)) is None:
        layers, kept = next((each for each in (2, 4) if build(each, [])), None), []
        for pattern, most in [_SIZES[4], *_SIZES]:
            for size in (most, 4 * most, 6 * most):
                if found := build(layers, [(pattern, size), *kept]):
                    best, kept = found, [(pattern, size), *kept]
                    break
    return best[0] if best and 0 < best[1] < MOST_ELEMENTS else None


def on_meta(cls, config, dtype=torch.float32):
    with torch.device("meta"):
        return cls._from_config(copy.deepcopy(config), dtype=dtype)


def write_random(cls, config, folder, **options):
    """Saves a model in which every floating tensor is random, so that no two can be mistaken for each other."""
    torch.manual_seed(0)
    model = cls._from_config(copy.deepcopy(config), dtype=torch.float32)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand(tensor.shape) * 0.2 - 0.05)
    # `from_pretrained` writes over a few stored values, and `load_pretrained` does not, as docs/limits.md says. The
    # files get the values that it would force: a padding row of zeros, and -1 as the last of Zaya's router biases.
    for module in model.modules():
        if type(module).__name__ == "ZayaRouter":
            module.balancing_biases[-1] = -1
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight.data[module.padding_idx] = 0
    model.save_pretrained(folder, **options)
    return folder


def tensors_of(model):
    """Every parameter and buffer under each of its names, without torch's wrappers."""
    found = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {re.sub(r"(_orig_mod|_checkpoint_wrapped_module|^module)\.", "", name): each for name, each in found}


def ties_of(model):
    names = {}
    for name, tensor in tensors_of(model).items():
        if isinstance(tensor, torch.nn.Parameter):
            names.setdefault(id(tensor), []).append(name)
    return sorted(sorted(each) for each in names.values() if len(each) > 1)


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys(), sorted(ours.keys() ^ theirs.keys())[:6]
    for name, tensor in ours.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        torch.testing.assert_close(whole, theirs[name], rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}")


def assert_same_model(ours, theirs, *, ties=True):
    assert_same_tensors(tensors_of(ours), tensors_of(theirs))
    assert not ties or ties_of(ours) == ties_of(theirs), (ties_of(ours), ties_of(theirs))


def assert_same_folder(ours, theirs):
    """The same files, with the same tensors in each, and the same settings."""
    names = [sorted(file.name for file in folder.iterdir() if file.name != "README.md") for folder in (ours, theirs)]
    assert names[0] == names[1], names
    for name in names[0]:
        if (ours / name).is_dir():
            assert_same_folder(ours / name, theirs / name)
        elif name.endswith(".safetensors"):
            assert_same_tensors(load_file(ours / name), load_file(theirs / name))
        else:
            first, second = (json.loads((folder / name).read_text()) for folder in (ours, theirs))
            for each in (first, second):  # PEFT writes a set.
                each.get("target_modules", []).sort()
            differing = {key: (first.get(key), second.get(key)) for key in first | second}
            assert first == second, (name, {key: pair for key, pair in differing.items() if pair[0] != pair[1]})


def fsdp2(model, backend, mesh=None):
    """Shards each block, and then the rest."""
    mesh = mesh or fmesh.bind(fmesh.make_mesh((backend.world_size,), ("dp",)), backend).device_mesh
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    for block in max(lists, key=len, default=()):
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    """Shards every linear layer by its rows. Each gathers its output, so this suits any architecture."""
    for module in [each for each in model.modules() if type(each) is torch.nn.Linear]:
        parallelize_module(module, mesh, ColwiseParallel(output_layouts=Replicate()))
    return model
