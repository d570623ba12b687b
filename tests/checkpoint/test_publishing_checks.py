"""`export_pretrained` publishes what a loader reads rightly, or refuses before it changes anything."""

import json
import os
import re
import stat
import struct
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.utils.prune
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fmesh
from fmesh import CheckpointError, export_pretrained, load
from fmesh._cli import main

from compare import assert_same
from harness import alone, grid, message_of, run
from pretrained import from_pretrained, logits, write_folder

WEIGHTS = {"layer.weight": grid(2, 2), "layer.bias": grid(2)}


@pytest.fixture
def out(tmp_path):
    return write_folder(tmp_path / "out", {name: -each for name, each in WEIGHTS.items()})


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def published(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def refusal(source, out, capsys, **options):
    """The message, which both exports and their commands share. None of them changes the folder."""
    (out / "config.json").write_text("{}")
    before, file = contents(out), out / "model.safetensors"
    text = message_of(CheckpointError, export_pretrained, source, out, **options)
    targets = [[str(out), "--pretrained"]]
    if "dtype" not in options:
        assert message_of(CheckpointError, fmesh.export, source, file, **options) == text
        targets.append([str(file)])
    for target in targets:
        assert main(["export", str(source), *target, *(f"--{name}={value}" for name, value in options.items())]) == 1
        assert text in capsys.readouterr().err
    assert contents(out) == before
    return text


def test_what_is_not_one_models_weights_is_refused(out, tmp_path, capsys):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(grid(2)).sum().backward()
    optimizer.step()
    run, peft = {"model": model, "optimizer": optimizer, "step": 3}, "base_model.model.q"
    cases = [
        (run, None, "under the keys 'model', 'optimizer' .*key='model'"),
        ({"model": WEIGHTS}, None, "pass its key"),
        ({"app": run}, "app", "key='app.model'"),
        ({"model": [WEIGHTS, WEIGHTS]}, "model", "'model.0', 'model.1'"),
        (run, "optimizer", "come from an optimizer"),
        ({f"{peft}.base_layer.weight": grid(2), "base_model.model.norm": grid(2)}, None, "base_layer.*from PEFT"),
        ({"model": {"q.base_layer.weight": grid(2)}}, "model", "merge_and_unload"),
        ({f"{peft}.lora_A.weight": grid(2)}, None, "PEFT's save_pretrained"),
        ({f"{peft}.weight": grid(2)}, None, "Add 'base_model.model' to the key"),
        ({"base_model.q.weight": grid(2), "prompt_encoder.default.embedding.weight": grid(2)}, None, "from PEFT"),
        ({"ema": torch.optim.swa_utils.AveragedModel(model)}, "ema", "AveragedModel"),
        (torch.nn.utils.prune.identity(nn.Linear(2, 2), "weight"), None, "prune.remove"),
        (WEIGHTS | {"expert": fmesh.PerRank(grid(2))}, None, "would lack 'expert'"),
        (WEIGHTS | {"table": np.ones(2)}, None, "would lack 'table'"),
    ]
    for number, (tree, key, text) in enumerate(cases):
        fmesh.save(saved := tmp_path / str(number), tree)
        found = refusal(saved, out, capsys, **({"key": key} if key else {}))
        assert re.search(text, found), found
    assert "pass its key" in message_of(CheckpointError, export_pretrained, load(tmp_path / "0", lazy=True), out)


def test_sound_trees_and_the_ways_out_are_published(out, tmp_path):
    nested = {"layer": {"weight": grid(2, 2), "bias": grid(2)}}
    fmesh.save(
        tmp_path / "ema", {"ema": torch.optim.swa_utils.AveragedModel(nn.ModuleDict({"layer": nn.Linear(2, 2)}))}
    )
    fmesh.save(tmp_path / "cursor", WEIGHTS | {"step": 3, "config": {"size": 2}, "cursor": fmesh.PerRank(7)})
    for tree, key in [
        (tmp_path / "cursor", None),
        ({"model": nested, "optimizer": {"lr": grid(1)}}, "model"),
        (fmesh.tree.to_flat(nested), None),
        ({f"base_model.model.{name}": each for name, each in WEIGHTS.items()}, "base_model.model"),
        (tmp_path / "ema", "ema.module"),
    ]:
        export_pretrained(tree, out, key=key)
        assert published(out).keys() == WEIGHTS.keys()
    fmesh.export({"q.base_layer.weight": grid(2)}, out / "model.safetensors")
    assert list(published(out)) == ["q.base_layer.weight"]
    (out / "config.json").write_text("{}")
    fmesh.export({"model": WEIGHTS}, out / "run.safetensors")
    fmesh.export({"model": WEIGHTS}, out / "model.safetensors", key="model")
    assert published(out).keys() == WEIGHTS.keys()
    export_pretrained(WEIGHTS | {"layer._extra_state": {"amax": grid(1)}}, out)
    assert published(out).keys() == {*WEIGHTS, "layer._extra_state.amax"}


def test_export_gives_the_names_of_the_unwrapped_model(tmp_path):
    def job(rank):
        plain = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
        inner = nn.Sequential(checkpoint_wrapper(plain[0]), torch.compile(plain[1]), plain[2])
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(inner))
        # A checkpoint wrapper hides its prefix from a state dict, but not from the names of the parameters.
        parameters = dict(wrapped.named_parameters())
        assert "_orig_mod.module.0._checkpoint_wrapped_module.weight" in parameters
        assert "_orig_mod.module.1._orig_mod.weight" in wrapped.state_dict()
        for saved in (wrapped, wrapped.state_dict(), parameters):
            fmesh.save(tmp_path / "saved", {"model": saved}, overwrite=True)
            fmesh.export(tmp_path / "saved", tmp_path / "model.safetensors", key="model")
            assert_same(dict(sorted(published(tmp_path).items())), dict(sorted(plain.state_dict().items())))

    run(1, job)


def test_a_child_called_module_keeps_its_name_where_the_module_was_saved(out, tmp_path):
    plain = nn.Linear(2, 2)
    own = nn.ModuleDict({"module": plain})
    cases = [(own, own), (nn.DataParallel(own), own), (nn.DataParallel(own).state_dict(), own)]
    cases += [(nn.DataParallel(plain), plain), (nn.DataParallel(plain).state_dict(), plain)]
    for saved, loader in cases:
        fmesh.save(path := tmp_path / "saved", {"model": saved}, overwrite=True)
        for source in (path, load(path, lazy=True)):
            export_pretrained(source, out, key="model")
            fmesh.export(source, file := tmp_path / "one.safetensors", key="model")
            assert published(out).keys() == safetensors.torch.load_file(file).keys() == loader.state_dict().keys()
        fmesh.restore_into(path, {"model": loader})


@pytest.mark.slow
def test_transformers_finds_every_name_of_a_tie(tmp_path):
    def job():
        import transformers

        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
        has_head = []
        for config_ties, config_first in ((True, True), (True, False), (False, True)):
            config = transformers.LlamaConfig(vocab_size=31, tie_word_embeddings=config_ties, **sizes)
            model, folder = transformers.LlamaForCausalLM(config), tmp_path / f"{config_ties}-{config_first}"
            model.lm_head.weight = model.model.embed_tokens.weight
            model.model.layers[1].mlp = model.model.layers[0].mlp
            fmesh.save(tmp_path / "saved", model, overwrite=True)
            if config_first:
                config.save_pretrained(folder)
            export_pretrained(tmp_path / "saved", folder)
            config.save_pretrained(folder)
            found = from_pretrained(folder, torch.float32)
            assert logits(found).equal(logits(model))
            assert (found.lm_head.weight is found.model.embed_tokens.weight) == config_ties
            has_head.append("lm_head.weight" in published(folder))
        return has_head

    assert alone(job) == [False, True, True]


def test_a_head_is_left_out_only_where_the_loader_is_known_to_tie_it(out):
    tied, ties = grid(5, 2), {"tie_word_embeddings": True}
    weights = {"embed.weight": tied, "lm_head.weight": tied}
    unsure = [{}, [], ties | {"auto_map": {}}, ties | {"text_config": {"tie_word_embeddings": False}}]
    cases = [(json.dumps(config), weights) for config in unsure] + [("{", weights)]
    cases += [(json.dumps(ties), tree) for tree in ({"lm_head.weight": tied}, weights | {"embed.weight": tied + 1})]
    cases += [(json.dumps(ties), weights | {"embed.weight": tied + 1, "other": tied})]
    for config, tree in cases:
        (out / "config.json").write_text(config)
        export_pretrained(tree, out)
        assert published(out).keys() == tree.keys()


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("adapter_model.safetensors", "lora"),
        ("adapter_model.bin", "lora"),
        ("diffusion_pytorch_model.safetensors", "unet"),
        ("diffusion_pytorch_model-00001-of-00002.safetensors", "unet"),
        ("consolidated.safetensors", "wq"),
        ("consolidated-00001-of-00002.safetensors", "wq"),
        ("model.fp16.safetensors", "half"),
        ("model.fp16-00001-of-00002.safetensors", "half"),
        ("model-00001-of-00002.fp16.safetensors", "half"),
        ("backup.safetensors", "layer.weight"),
    ],
)
def test_other_weights_in_the_folder_are_named(name, tensor, out, tmp_path, capsys):
    safetensors.torch.save_file({tensor: grid(2)}, out / name)
    assert f"go on reading: {name}." in refusal(write_folder(tmp_path / "in", WEIGHTS), out, capsys)


def test_files_that_no_loader_takes_for_the_weights_stay(tmp_path):
    safetensors.torch.save_file({"value_head.weight": grid(2)}, tmp_path / "value_head.safetensors")
    for name in ("pytorch_model.bin", "training_args.bin", "._model.safetensors", "README.md"):
        (tmp_path / name).write_text("other")
    staying = contents(tmp_path)
    safetensors.torch.save_file(WEIGHTS, tmp_path / "model.safetensors-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(WEIGHTS, "model.safetensors-00001-of-00001.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    export_pretrained(WEIGHTS, tmp_path)
    assert contents(tmp_path) == staying | {"model.safetensors": mock.ANY}


@pytest.mark.parametrize("scale", ["q.weight_scale_inv", "q.weight_scale", "q.scale_weight", "q.weight.scale"])
def test_a_dtype_does_not_turn_codes_into_weights(scale, out, tmp_path, capsys):
    codes = torch.full((2, 2), 448.0).to(torch.float8_e4m3fn)
    source = write_folder(tmp_path / "in", {"q.weight": codes, scale: torch.tensor(0.055 / 448)})
    for dtype in ("bfloat16", "float8_e4m3fn"):
        text = refusal(source, out, capsys, dtype=dtype)
        assert "'q.weight'" in text and repr(scale) in text and "docs/reference/pretrained.md" in text
    export_pretrained(source, out)
    assert_same(published(out)["q.weight"], codes)
    lazy = load(source, lazy=True)
    export_pretrained({"q.weight": lazy["q.weight"].float() * lazy[scale]}, out, dtype=torch.bfloat16)
    assert_same(published(out), {"q.weight": torch.full((2, 2), 0.055).bfloat16()})


def test_a_scale_outside_the_key_counts_too(out):
    tree = {"weights": {"q": grid(2).to(torch.float8_e4m3fn)}, "scales": {"q": grid(1)}}
    assert "'scales.q'" in message_of(CheckpointError, export_pretrained, tree, out, key="weights", dtype="bf16")


def test_float8_weights_without_scales_are_converted(out):
    export_pretrained({"q.weight": grid(2).to(torch.float8_e5m2), "logit_scale": grid(1)}, out, dtype=torch.bfloat16)
    assert_same(published(out)["q.weight"], grid(2).bfloat16())


def modes(folder):
    return {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664], ids=oct)
def test_an_export_is_never_more_open_than_what_it_replaces(mode, out):
    (out / "model.safetensors").chmod(mode)
    seen, write = set(), os.write

    def watching(descriptor, data):
        if len(data) == WEIGHTS["layer.weight"].nbytes:
            seen.add(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return write(descriptor, data)

    with mock.patch.object(os, "write", watching):
        fmesh.export(WEIGHTS, out / "model.safetensors")
        assert modes(out) == {mode}
        for size in (99, 1, 1, 99):
            export_pretrained(WEIGHTS, out, max_shard_size=size)
            assert modes(out) == {mode}
    assert seen == {mode}


def test_the_most_private_of_several_files_counts_and_a_new_one_follows_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    export_pretrained(WEIGHTS, out := tmp_path / "out", max_shard_size=1)
    assert modes(out) == {stat.S_IMODE((tmp_path / "plain").stat().st_mode)}
    (out / "model-00002-of-00002.safetensors").chmod(0o600)
    export_pretrained(WEIGHTS, out)
    assert modes(out) == {0o600}


def test_the_group_is_kept_or_loses_its_rights(out):
    groups = [4242] if os.geteuid() == 0 else sorted(set(os.getgroups()) - {os.getegid()})
    if not groups:
        pytest.skip("needs a second group")
    os.chown(file := out / "model.safetensors", -1, groups[0])
    file.chmod(0o640)
    export_pretrained(WEIGHTS, out)
    assert (file.stat().st_gid, modes(out)) == (groups[0], {0o640})
    with mock.patch.object(os, "fchown", side_effect=PermissionError):
        export_pretrained(WEIGHTS, out)
    assert modes(out) == {0o600}


def test_an_access_control_list_is_kept(out):
    # The owner and user 4242 may read and write. The group may not, though the mode now shows 660.
    entries = [(0x01, 6, -1), (0x02, 6, 4242), (0x04, 0, -1), (0x10, 6, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(file := out / "model.safetensors", "system.posix_acl_access", acl)
    except (OSError, AttributeError):
        pytest.skip("needs a file system with access control lists")
    fmesh.export(WEIGHTS, file)
    assert os.getxattr(file, "system.posix_acl_access") == acl


def test_a_part_a_wrapper_or_an_optimizer_does_not_replace_a_models_weights(tmp_path):
    model = torch.nn.ModuleDict({"model": torch.nn.Linear(2, 2), "lm_head": torch.nn.Linear(2, 2, bias=False)})
    fmesh.export_pretrained(model.state_dict(), folder := tmp_path / "hub")
    (folder / "config.json").write_text("{}")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    fmesh.save(tmp_path / "bare", model)
    fmesh.save(tmp_path / "wrapped", torch.nn.ModuleDict({"net": model}))
    refused = [("bare", "model", "leaves out 'lm_head.weight'"), ("wrapped", None, "prefix 'net.'")]
    for make in (torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.Adafactor):
        optimizer = make(model.parameters())
        model["lm_head"](model["model"](torch.ones(2))).sum().backward()
        optimizer.step()
        fmesh.save(tmp_path / make.__name__, {"model": model, "optimizer": optimizer})
        refused.append((make.__name__, "optimizer", "an optimizer"))
    for name, key, text in refused:
        for export, out in [(fmesh.export_pretrained, folder), (fmesh.export, folder / "model.safetensors")]:
            with pytest.raises(fmesh.CheckpointError, match=text):
                export(tmp_path / name, out, key=key)
    with pytest.raises(fmesh.CheckpointError, match="no safetensors file"):
        fmesh.export(tmp_path / "bare", folder / "config.json")
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    fmesh.export_pretrained(tmp_path / "wrapped", folder, key="net")
    assert fmesh.load(folder).keys() == model.state_dict().keys()
