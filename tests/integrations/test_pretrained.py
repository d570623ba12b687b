"""`load_pretrained` and `save_pretrained` on tiny models, with transformers' own calls as the oracle."""

import inspect
import json
import logging
import os
import re
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import fmesh
from fmesh import CheckpointError, CheckpointNotFound
from fmesh.integrations.transformers import load_pretrained, save_pretrained

from architectures import (
    assert_same_folder,
    assert_same_model,
    assert_same_tensors,
    class_of,
    fsdp2,
    on_meta,
    tensor_parallel,
    tensors_of,
    ties_of,
    tiny_config,
    write_random,
)
from harness import alone, bound_run, bytes_read, message_of, run_python, same_on_all
from pretrained import TOKENS, logits

Llama, Classifier = transformers.LlamaForCausalLM, transformers.LlamaForSequenceClassification
T5, DeepSeek = transformers.T5ForConditionalGeneration, transformers.DeepseekV3ForCausalLM
BF16 = torch.bfloat16
TELLING = {
    "llama": "a tied head, and rotary frequencies that no file holds",
    "deepseek_v3": "experts that the files have apart, and a float32 router bias",
    "llava": "towers that the files have under other names",
    "marian": "positions that are never saved, and are computed at each load",
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")

    def write():
        for name in [*TELLING, "t5"]:
            config = tiny_config(name, **({"tie_word_embeddings": True} if name == "llama" else {}))
            write_random(class_of(name), config, root / name, max_shard_size="40KB" if name == "llava" else "1GB")
        transformers.GenerationConfig(max_new_tokens=7).save_pretrained(root / "llama")
        # Like flan-t5's, these files have a head of their own, though the config ties it.
        edit(root / "t5", lambda w: w | {"lm_head.weight": w["shared.weight"].flip(0)})

    alone(write)
    return root


def edit(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


def empty(cls, folder, dtype=torch.float32, **changes):
    return on_meta(cls, transformers.AutoConfig.from_pretrained(folder, **changes), dtype)


def test_sharded_models_go_in_and_out_as_transformers_has_them(stored, tmp_path):
    def job(backend):
        for name in TELLING:
            cls, ours, theirs = class_of(name), tmp_path / name, tmp_path / f"{name}-{backend.rank}"
            expected = cls.from_pretrained(stored / name, dtype=BF16)
            expected.save_pretrained(theirs)
            load_pretrained(stored / name, model := fsdp2(empty(cls, stored / name, BF16), backend), backend)
            assert_same_model(model, expected)
            assert model.generation_config == expected.generation_config and not model.training
            save_pretrained(model, ours, backend)
            assert_same_folder(ours, tmp_path / f"{name}-0")

    bound_run(2, job)


def test_deepseeks_router_bias_stays_float32_and_its_experts_are_published_apart(stored, tmp_path):
    def job(backend):
        load_pretrained(folder := stored / "deepseek_v3", model := fsdp2(empty(DeepSeek, folder), backend), backend)
        model.model.layers[3].mlp.gate.e_score_correction_bias.copy_(torch.linspace(8.0, 8.028, 4))
        save_pretrained(model, tmp_path, backend, dtype=BF16)

    bound_run(2, job)
    written = load_file(tmp_path / "model.safetensors")
    assert written["model.layers.3.mlp.gate.e_score_correction_bias"].equal(torch.linspace(8.0, 8.028, 4))
    assert written["model.layers.3.mlp.experts.2.up_proj.weight"].dtype == BF16
    assert written.keys() == load_file(stored / "deepseek_v3" / "model.safetensors").keys()


def test_each_rank_reads_its_share_and_writes_its_share_of_the_files_and_the_index(tmp_path):
    sizes = {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2}
    folder = alone(lambda: write_random(Llama, transformers.LlamaConfig(**sizes), tmp_path / "stored"))
    alone(lambda: Llama.from_pretrained(folder).save_pretrained(tmp_path / "theirs", max_shard_size="1.5MB"))

    def job(backend):
        model = fsdp2(empty(Llama, folder), backend)
        with bytes_read() as counts:
            load_pretrained(folder, model, backend)
        logits(model)  # The root now holds gathered weights.
        with mock.patch.object(os, "write", wraps=os.write) as write:
            save_pretrained(model, tmp_path / "ours", backend, max_shard_size="1.5MB")
        return sum(counts), sum(memoryview(call.args[1]).nbytes for call in write.call_args_list)

    size = (folder / "model.safetensors").stat().st_size
    for read, written in bound_run(2, job):
        assert 0.4 * size < read < 0.7 * size and 0.3 * size < written < 0.7 * size
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def test_wrappers_tensor_parallelism_and_memory_without_values(stored, tmp_path):
    def job(backend):
        folder, bound = stored / "llama", fmesh.bind(fmesh.make_mesh((2, 2), ("dp", "tp")), backend)
        expected = Llama.from_pretrained(folder)
        model = tensor_parallel(empty(Llama, folder), bound["tp"].device_mesh)  # This undoes the tie.
        layers = model.model.layers
        layers[0], layers[1] = torch.compile(layers[0], backend="eager"), checkpoint_wrapper(layers[1])
        load_pretrained(folder, fsdp2(model, backend, bound["dp"].device_mesh), backend)
        assert_same_model(model, expected, ties=False)
        save_pretrained(model, tmp_path / "parallel", backend)
        assert_same_model(Llama.from_pretrained(tmp_path / "parallel"), expected)

        load_pretrained(folder, model := DistributedDataParallel(empty(Llama, folder).to_empty(device="cpu")), backend)
        assert logits(model).equal(logits(expected))
        save_pretrained(model, tmp_path / "replicated", backend)
        assert_same_model(Llama.from_pretrained(tmp_path / "replicated"), expected)

    bound_run(4, job)


def test_a_head_with_values_of_its_own_is_untied_and_trains_as_its_own(stored):
    def step(model):
        model(input_ids=TOKENS, decoder_input_ids=TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        return model

    def job(backend):
        folder = stored / "t5"
        plain, sharded = (T5(transformers.AutoConfig.from_pretrained(folder)) for _ in range(2))
        fsdp2(sharded, backend)(input_ids=TOKENS, decoder_input_ids=TOKENS, labels=TOKENS)
        for model in (plain, sharded, fsdp2(empty(T5, folder), backend)):
            load_pretrained(folder, model, backend)
            assert_same_model(model, expected := T5.from_pretrained(folder))
            assert model.all_tied_weights_keys == expected.all_tied_weights_keys
            assert_same_model(step(model), step(expected))
        wrapped = DistributedDataParallel(T5(plain.config))
        assert "must untie 'lm_head.weight'" in message_of(CheckpointError, load_pretrained, folder, wrapped, backend)
        optimizer = torch.optim.SGD((early := T5(plain.config)).parameters())
        assert "would never train it" in message_of(CheckpointError, load_pretrained, folder, early, backend)
        del optimizer
        load_pretrained(folder, early, backend)

    bound_run(2, job)


def test_float32_exceptions_are_widened_or_refused_but_never_rounded(stored):
    def job(backend):
        folder = stored / "t5"
        model = empty(T5, folder, torch.float16)
        before = model.encoder.block[0].layer[1].DenseReluDense.wo.weight
        load_pretrained(folder, model, backend)
        assert_same_model(model, T5.from_pretrained(folder, dtype=torch.float16))
        assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight is before and before.dtype == torch.float32
        sharded = fsdp2(empty(T5, folder, torch.float16), backend)
        assert "MixedPrecisionPolicy" in message_of(CheckpointError, load_pretrained, folder, sharded, backend)

    bound_run(2, job)


def test_a_new_head_needs_skip_and_is_drawn_as_the_first_rank_would(stored):
    def job(backend):
        model = fsdp2(empty(Classifier, folder := stored / "llama"), backend)
        assert "holds 'score.weight'" in message_of(CheckpointError, load_pretrained, folder, model, backend)
        assert "'scor' names none" in message_of(CheckpointError, load_pretrained, folder, model, backend, skip="scor")
        assert all(each.is_meta for each in tensors_of(model).values())
        before = torch.manual_seed(backend.rank).get_state()
        load_pretrained(folder, model, backend, skip=["score"])
        assert torch.get_rng_state().equal(before) == (backend.rank == 1)
        torch.manual_seed(0)
        assert_same_model(model, Classifier.from_pretrained(folder))

    bound_run(2, job)


def test_what_does_not_fit_is_refused_before_anything_changes(stored, tmp_path):
    def job():
        folder = shutil.copytree(stored / "llama", tmp_path / "llama")
        model = empty(Llama, folder, vocab_size=100)
        assert "(96, 32) there, and (100, 32) in the model" in message_of(
            CheckpointError, load_pretrained, folder, model
        )
        assert all(each.is_meta for each in tensors_of(model).values())
        load_pretrained(folder, model, skip=re.compile("embed_tokens"))
        assert ties_of(model) and 0.015 < model.lm_head.weight.std() < 0.025

        experts = shutil.copytree(stored / "deepseek_v3", tmp_path / "experts")
        edit(experts, lambda w: {name: each for name, each in w.items() if "experts.1.up_proj" not in name})
        assert "gate_up_proj" in message_of(CheckpointError, load_pretrained, experts, empty(DeepSeek, experts))

        assert "for any other module" in message_of(TypeError, load_pretrained, folder, torch.nn.Linear(1, 1)).lower()
        assert "bucket" in message_of(CheckpointError, save_pretrained, model, "s3://bucket/model")
        assert "is no folder" in message_of(CheckpointNotFound, load_pretrained, tmp_path / "absent", model)
        (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
        assert "opens no pickles" in message_of(CheckpointNotFound, load_pretrained, folder, model)
        (folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
        assert "quantised" in message_of(CheckpointError, load_pretrained, folder, model)

    alone(job)


def test_a_weight_that_transformers_would_silently_draw_is_an_error(stored):
    def job():
        model = empty(Classifier, stored / "llama")
        model._keys_to_ignore_on_load_missing = {"score"}
        return message_of(CheckpointError, load_pretrained, stored / "llama", model)

    assert "holds 'score.weight'" in alone(job)


def test_old_names_a_prefix_and_spare_tensors_are_taken_as_from_pretrained_takes_them(tmp_path):
    def job():
        folder = write_random(transformers.BertForMaskedLM, tiny_config("bert"), tmp_path / "stored")
        edit(folder, lambda w: {name.replace("LayerNorm.weight", "LayerNorm.gamma"): w[name] for name in w})
        with torch.device("meta"):
            model = transformers.BertModel(transformers.BertConfig.from_pretrained(folder), add_pooling_layer=False)
        with mock.patch.object(logging.getLogger("fmesh"), "warning") as warning:
            load_pretrained(folder, model)
        assert "cls.predictions.bias" in str(warning.call_args)
        assert_same_model(model, expected := transformers.BertModel.from_pretrained(folder, add_pooling_layer=False))
        save_pretrained(model, tmp_path / "ours")
        expected.save_pretrained(tmp_path / "theirs")
        assert_same_folder(tmp_path / "ours", tmp_path / "theirs")

    alone(job)


def test_recurrent_layers_and_weight_norm_leave_the_meta_device(tmp_path):
    def job():
        config = transformers.EncodecConfig(hidden_size=8, num_filters=2, codebook_size=4, upsampling_ratios=[8, 40])
        write_random(transformers.EncodecModel, config, tmp_path)
        load_pretrained(tmp_path, model := empty(transformers.EncodecModel, tmp_path))
        assert_same_model(model, transformers.EncodecModel.from_pretrained(tmp_path))

    alone(job)


def test_one_ranks_failure_reaches_all_and_the_job_goes_on(stored, tmp_path):
    def job(backend):
        model = fsdp2(empty(Llama, folder := stored / "llama"), backend)
        texts = [message_of(CheckpointNotFound, load_pretrained, [folder, tmp_path][backend.rank], model, backend)]
        load_pretrained(folder, model, backend)
        (tmp_path / "file").touch()
        return [*texts, message_of(CheckpointError, save_pretrained, model, tmp_path / "file", backend)]

    loading, saving = same_on_all(bound_run(2, job))
    assert "rank 1 is the first" in loading and "rank 0 is the first" in saving


def test_new_weights_never_lie_beside_an_old_config(stored, tmp_path):
    folder = shutil.copytree(stored / "llama", tmp_path / "llama")

    def job():
        model, export = Llama.from_pretrained(folder, rms_norm_eps=0.5), fmesh.export_pretrained
        assert "max_shard_size" in message_of(ValueError, save_pretrained, model, folder, max_shard_size="big")
        assert_same_folder(folder, stored / "llama")

        def export_and_fail(*args, **options):
            export(*args, **options)
            raise KeyboardInterrupt

        with mock.patch.object(fmesh, "export_pretrained", export_and_fail):
            message_of(KeyboardInterrupt, save_pretrained, model, folder)
        assert not (folder / "config.json").exists() and (folder / "config.json.replaced").exists()
        save_pretrained(model, folder, dtype=BF16)
        assert sorted(os.listdir(folder)) == ["config.json", "generation_config.json", "model.safetensors"]
        assert Llama.from_pretrained(folder).config.rms_norm_eps == 0.5 and model.config.dtype == torch.float32

    alone(job)


def test_the_private_names_of_transformers_are_as_we_use_them(stored):
    from transformers import core_model_loading as loading
    from transformers import modeling_utils as modeling
    from transformers.conversion_mapping import get_model_conversion_mapping

    def arguments(call):
        return list(inspect.signature(call).parameters)

    assert arguments(loading.convert_and_load_state_dict_in_model)[:3] == ["model", "state_dict", "load_config"]
    assert arguments(loading.revert_weight_conversion) == ["model", "state_dict"]
    assert arguments(modeling.remove_tied_weights_from_state_dict) == ["state_dict", "model"]
    assert arguments(get_model_conversion_mapping)[0] == "model"
    assert {"dtype", "dtype_plan", "weight_mapping"} <= set(arguments(modeling.LoadStateDictConfig))
    assert loading.build_glob_alternation(["a*c"])[0].search("x.abc")
    assert arguments(Llama._adjust_missing_and_unexpected_keys) == ["self", "loading_info"]
    assert transformers.LlamaConfig.extra_files == ()

    def job():
        model = DeepSeek.from_pretrained(stored / "deepseek_v3")
        assert model._get_dtype_plan(BF16)["e_score_correction_bias"] == torch.float32
        assert any(isinstance(each, loading.WeightConverter) for each in model._weight_conversions)
        assert DeepSeek._from_config(model.config, dtype=BF16).dtype == BF16
        assert "model.encoder.embed_positions.weight" in transformers.MarianMTModel._keys_to_ignore_on_save
        before = {name: each.clone() for name, each in tensors_of(model).items()}
        model.lm_head._is_hf_initialized = model._is_hf_initialized = False
        model.initialize_weights()
        assert_same_tensors(tensors_of(model), before)
        model.lm_head._is_hf_initialized = model.lm_head.weight._is_hf_initialized = False
        model.initialize_weights()
        assert not model.lm_head.weight.equal(before["lm_head.weight"])

    alone(job)


@pytest.mark.slow
def test_no_framework_is_imported_unasked_and_another_version_says_what_to_install():
    script = """
import importlib.metadata, sys, unittest.mock, fmesh
assert not {"transformers", "peft", "accelerate"} & sys.modules.keys()
with unittest.mock.patch.object(importlib.metadata, "version", return_value="4.57.0"):
    try:
        import fmesh.integrations.transformers
    except ImportError as error:
        print(error)
"""
    assert "but 4.57.0 is installed. Run: pip install 'fmesh[transformers]'" in run_python("-c", script)
