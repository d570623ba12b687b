"""Ten models from the Hub, by name, beside `from_pretrained`. Run it with .ci/real-stacks."""

import pytest
import torch
import transformers

import fmesh
from fmesh.integrations.transformers import load_pretrained, save_pretrained

from architectures import assert_same_folder, assert_same_model, fsdp2, on_meta, tensor_parallel
from harness import alone, bound_run

TOKENS = torch.tensor([[101, 464, 3139, 286, 4881, 102]])
TEXT, PAIR = {"input_ids": TOKENS}, {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
IMAGE = {"pixel_values": torch.linspace(-1, 1, 3 * 56 * 56).view(1, 3, 56, 56)}
SOUND = {"input_features": torch.linspace(-1, 1, 80 * 3000).view(1, 80, 3000), "decoder_input_ids": TOKENS}
MODELS = {
    "google-bert/bert-base-uncased": ("BertForMaskedLM", TEXT),
    "distilbert/distilbert-base-uncased": ("DistilBertModel", TEXT),
    "facebook/dinov2-small": ("Dinov2Model", IMAGE),
    "google/flan-t5-small": ("T5ForConditionalGeneration", PAIR),
    "google-t5/t5-small": ("T5ForConditionalGeneration", PAIR),
    "distilbert/distilgpt2": ("GPT2LMHeadModel", TEXT),
    "sentence-transformers/all-MiniLM-L6-v2": ("BertModel", TEXT),
    "openai/whisper-tiny": ("WhisperForConditionalGeneration", SOUND),
    "microsoft/resnet-50": ("ResNetForImageClassification", IMAGE),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("LlamaForCausalLM", TEXT),
}


@pytest.mark.parametrize("name", MODELS)
def test_one_call_gives_the_outputs_of_from_pretrained(name, tmp_path):
    """Bit for bit. Tensor parallelism multiplies other blocks, so there the reference has it too."""
    cls, inputs = getattr(transformers, MODELS[name][0]), MODELS[name][1]

    def outputs(model):
        with torch.no_grad():
            return model(**inputs)[0]

    def reference():
        """Its weights lie in the mapped file, unaligned, where a product may round differently. So they are copied."""
        model = cls.from_pretrained(name, dtype=torch.float32)
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        return model

    def empty():
        return on_meta(cls, transformers.AutoConfig.from_pretrained(name))

    def in_one_process():
        load_pretrained(name, model := empty())
        assert_same_model(model, expected := reference())
        assert getattr(model, "generation_config", None) == getattr(expected, "generation_config", None)
        result = outputs(expected)
        assert outputs(model).equal(result)
        load_pretrained(name, plain := empty().to_empty(device="cpu"))
        assert outputs(plain).equal(result)
        expected.save_pretrained(tmp_path / "theirs", max_shard_size="60MB")
        return result

    def sharded(backend):
        load_pretrained(name, model := fsdp2(empty(), backend), backend)
        assert outputs(model).equal(expected)
        save_pretrained(model, tmp_path / "ours", backend, max_shard_size="60MB")
        mesh = fmesh.bind(fmesh.make_mesh((2,), ("tp",)), backend).device_mesh
        load_pretrained(name, model := tensor_parallel(empty(), mesh), backend)
        assert outputs(model).equal(outputs(tensor_parallel(reference(), mesh)))

    expected = alone(in_one_process, limit=900)
    bound_run(2, sharded, limit=900)
    alone(lambda: assert_same_folder(tmp_path / "ours", tmp_path / "theirs"))
