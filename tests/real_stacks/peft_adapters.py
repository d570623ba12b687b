"""`load_pretrained` and `save_pretrained` on PEFT models, with real PEFT as the oracle. Run it with .ci/real-stacks."""

import re

import peft
import pytest
import transformers

from fmesh import CheckpointError
from fmesh.integrations.transformers import load_pretrained, save_pretrained

from architectures import assert_same_folder, assert_same_model, class_of, fsdp2, on_meta, tiny_config, write_random
from harness import alone, bound_run, message_of
from pretrained import logits

Llama, Classifier = transformers.LlamaForCausalLM, transformers.LlamaForSequenceClassification
LORA = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}
KINDS = {
    "lora": ("llama", Llama, lambda: peft.LoraConfig(**LORA)),
    "dora": ("llama", Llama, lambda: peft.LoraConfig(**LORA, use_dora=True, task_type="CAUSAL_LM")),
    "a new head": ("llama", Classifier, lambda: peft.LoraConfig(**LORA, task_type="SEQ_CLS")),
    "the embedding": ("llama", Llama, lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"])),
    "ia3": ("llama", Llama, lambda: peft.IA3Config(task_type="CAUSAL_LM")),
    "experts": ("mixtral", None, lambda: peft.LoraConfig(**LORA, target_parameters=["mlp.experts.down_proj"])),
}


def write(folder, model_type, cls, config):
    write_random(class_of(model_type), tiny_config(model_type, pad_token_id=0), folder / "base")
    model = peft.get_peft_model(cls.from_pretrained(str(folder / "base")), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.uniform_(0.1, 1)
    model.save_pretrained(folder / "adapter")


def empty(cls, folder):
    return on_meta(cls, transformers.AutoConfig.from_pretrained(folder / "base"))


def opened(cls, folder, adapter):
    return peft.PeftModel.from_pretrained(cls.from_pretrained(folder / "base"), folder / adapter)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_goes_into_a_sharded_meta_model_and_out_as_peft_writes_it(kind, tmp_path):
    model_type, cls, config = KINDS[kind]
    cls = cls or class_of(model_type)
    alone(lambda: write(tmp_path, model_type, cls, config()))

    def job(backend):
        model = fsdp2(peft.get_peft_model(empty(cls, tmp_path), config()), backend)
        load_pretrained(tmp_path / "adapter", model, backend)
        expected = logits(opened(cls, tmp_path, "adapter"))
        assert logits(model).equal(expected)
        save_pretrained(model, tmp_path / "ours", backend)
        assert logits(opened(cls, tmp_path, "ours")).equal(expected)

    bound_run(2, job)
    assert_same_folder(tmp_path / "ours", tmp_path / "adapter")


def test_a_new_adapter_starts_as_peft_starts_it(tmp_path):
    alone(lambda: write(tmp_path, "llama", Llama, peft.LoraConfig(**LORA)))

    def job(backend):
        base, config = tmp_path / "base", peft.LoraConfig(**LORA, modules_to_save=["lm_head"])
        model = fsdp2(peft.get_peft_model(empty(Llama, tmp_path), config), backend)
        assert "without the adapter's" in message_of(CheckpointError, load_pretrained, base, model, backend)
        load_pretrained(base, model, backend, skip=re.compile("lora_"))
        down = model.base_model.model.model.layers[0].self_attn.q_proj.lora_A.default.weight.full_tensor()
        assert 0.1 < down.abs().max() <= 32**-0.5
        assert logits(model).equal(logits(Llama.from_pretrained(base)))

    bound_run(2, job)


def test_a_filled_model_takes_only_the_adapter_and_each_adapter_has_its_folder(tmp_path):
    def job():
        write(tmp_path, "llama", Llama, peft.LoraConfig(**LORA))
        model = peft.get_peft_model(Llama.from_pretrained(tmp_path / "base"), peft.LoraConfig(**LORA))
        (tmp_path / "base").rename(tmp_path / "away")
        load_pretrained(tmp_path / "adapter", model)
        (tmp_path / "away").rename(tmp_path / "base")
        assert_same_model(model, opened(Llama, tmp_path, "adapter"))
        model.add_adapter("second", peft.LoraConfig(r=4, target_modules=["o_proj"]))
        save_pretrained(model, tmp_path / "ours")
        model.save_pretrained(tmp_path / "theirs")
        assert_same_folder(tmp_path / "ours", tmp_path / "theirs")

        (model := Llama.from_pretrained(tmp_path / "base")).add_adapter(peft.LoraConfig(**LORA))
        load_pretrained(tmp_path / "adapter", model)
        assert logits(model).equal(logits(opened(Llama, tmp_path, "adapter")))
        save_pretrained(model, tmp_path / "added")
        assert logits(opened(Llama, tmp_path, "added")).equal(logits(model))

    alone(job)


def test_an_adapter_that_would_compute_something_else_is_refused(tmp_path):
    def refusal(config, folder="adapter", cls=Llama, **options):
        model = empty(cls, tmp_path)
        model = peft.get_peft_model(model, config) if config else model
        return message_of(CheckpointError, load_pretrained, tmp_path / folder, model, **options)

    def job():
        write(tmp_path, "llama", Llama, peft.LoraConfig(**LORA))
        assert "get_peft_model" in refusal(None)
        assert "its lora_alpha is 6, and the model's is 8" in refusal(peft.LoraConfig(**LORA | {"lora_alpha": 8}))
        assert "it lacks" in refusal(peft.LoraConfig(**LORA | {"target_modules": ["q_proj", "k_proj", "v_proj"]}))
        assert "it lacks" in refusal(peft.LoraConfig(**LORA, task_type="SEQ_CLS"), cls=Classifier)
        assert "no place" in refusal(peft.LoraConfig(**LORA | {"target_modules": ["q_proj"]}))
        assert "plain LoRA" in refusal(peft.LoraConfig(**LORA, use_dora=True), "base", skip=re.compile("lora_"))
        assert "learns a prompt" in refusal(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
        model = Llama.from_pretrained(base := tmp_path / "base")
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA, init_lora_weights="pissa"))
        assert "'pissa'" in message_of(CheckpointError, load_pretrained, base, model, skip=re.compile("lora_"))

    alone(job)


def test_an_adapter_is_neither_skipped_nor_put_on_a_base_without_its_weights(tmp_path):
    def job():
        write(tmp_path, "llama", Llama, peft.LoraConfig(**LORA))
        model, adapter = peft.get_peft_model(empty(Llama, tmp_path), peft.LoraConfig(**LORA)), tmp_path / "adapter"
        assert "has trained values" in message_of(
            CheckpointError, load_pretrained, adapter, model, skip=re.compile("lora_")
        )
        model.to_empty(device="cpu")
        assert "no pretrained weights" in message_of(CheckpointError, load_pretrained, adapter, model)
        load_pretrained(tmp_path / "base", model, skip=re.compile("lora_"))
        load_pretrained(adapter, model)
        assert logits(model).equal(logits(opened(Llama, tmp_path, "adapter")))

    alone(job)
