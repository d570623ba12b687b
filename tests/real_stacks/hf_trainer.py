"""`TrainerMixin` in transformers' real Trainer. The oracle is the stock Trainer, which never stops."""

import errno
import inspect
import itertools
import json
import os
import shutil
import threading
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch.distributed.tensor import DTensor
from transformers import LlamaForCausalLM, TrainerCallback

import fmesh
from fmesh.integrations.transformers import TrainerMixin, save_pretrained

from harness import DIED, FILE_CALLS, alone, message_of, run, run_python
from repository import ROOT

SAMPLES = [
    {"input_ids": (row := torch.arange(n + 1, n + 7) % 31), "labels": row, "attention_mask": torch.ones_like(row)}
    for n in range(16)
]
"""A sample's first token is its number, from 1. With four in a step, an epoch has four steps."""
STEPS = 10
STORED_LOSSES = [3.4347, 3.444, 3.2478, 3.0233, 2.8566, 2.6864, 2.5365, 2.6339, 2.2605, 2.3013]
"""The losses of the unbroken run that tests/fixtures/trainer is from."""


class Ours(TrainerMixin, transformers.Trainer):
    pass


class Kill(TrainerCallback):
    """Ends the process after a step, once an earlier one has been committed."""

    def __init__(self, step, committed):
        self.step, self.committed = step, committed

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            while not self.committed.exists():
                threading.Event().wait(0.01)
            if args.world_size > 1:
                torch.distributed.barrier()
            os._exit(1)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Folders with a tiny Llama, by its dropout. The one that has dropout also ties its head to its embedding."""
    folders = {dropout: tmp_path_factory.mktemp("base") for dropout in (0.0, 0.3)}

    def write():
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
        for dropout, folder in folders.items():
            config = transformers.LlamaConfig(
                vocab_size=31, attention_dropout=dropout, tie_word_embeddings=dropout > 0, **sizes
            )
            LlamaForCausalLM(config).save_pretrained(folder)

    alone(write)
    return folders


def on_ranks(count, job, **options):
    def with_variables(rank):
        torch.set_num_threads(1)
        if count > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
            os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        return job()

    return run(count, with_variables, backend="gloo" if count > 1 else None, **options)


def with_accelerates_fsdp2(kind):
    """accelerate turns FSDP on only for an accelerator, so this sets what it would have set there."""

    class Sharding(kind):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.is_fsdp_enabled, self.accelerator.state.distributed_type = True, DistributedType.FSDP
            PartialState().distributed_type = DistributedType.FSDP
            self.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                cpu_ram_efficient_loading=False,
                state_dict_type="FULL_STATE_DICT",
            )
            self.accelerator.state.parallelism_config = config = transformers.training_args.ParallelismConfig(
                dp_shard_size=self.args.world_size
            )
            self.accelerator.state.device_mesh = config.get_device_mesh("cpu")

    return Sharding


def masking(rows):
    """A collator that draws random numbers, as that of a masked language model does."""
    batch = transformers.default_data_collator(rows)
    batch["input_ids"][:, 1:] *= torch.rand(len(rows), 5) < 0.7
    return batch


def make(kind, base, out, layout="plain", callbacks=(), **changes):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    options = {"per_device_train_batch_size": 4 // ranks, "max_steps": STEPS, "learning_rate": 0.02, "warmup_steps": 2}
    options |= {"save_steps": 2, "use_cpu": True, "disable_tqdm": True, "report_to": [], "logging_steps": 1}
    args = transformers.TrainingArguments(str(out), **options | changes)
    transformers.set_seed(0)
    sharded = {"distributed_config": transformers.DistributedConfig(fsdp_size=ranks)} if "loaded" in layout else {}
    model = LlamaForCausalLM.from_pretrained(base, **sharded)
    if "peft" in layout:
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], r=2, lora_dropout=0.2)
        model = peft.get_peft_model(model, lora)
    kind = with_accelerates_fsdp2(kind) if "accelerate" in layout else kind
    trainer = kind(
        model,
        args,
        masking if "masked" in layout else None,
        train_dataset=SAMPLES,
        eval_dataset=SAMPLES[:4],
        callbacks=list(callbacks),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def weights(model):
    state = model.state_dict()
    return {key: (each.full_tensor() if isinstance(each, DTensor) else each).tolist() for key, each in state.items()}


def outcome(trainer, resume=None):
    """The final weights, the losses, and the samples that this rank took in each step."""
    seen, step = {}, trainer.training_step

    def noting(model, inputs, *args):
        seen.setdefault(trainer.state.global_step, []).extend(inputs["input_ids"][:, 0].tolist())
        return step(model, inputs, *args)

    trainer.training_step = noting
    trainer.train(resume)
    return weights(trainer.model), [each["loss"] for each in trainer.state.log_history if "loss" in each], seen


def samples(results):
    return {step: sorted(n for *_, seen in results for n in seen[step]) for step in results[0][2]}


def steps_in(out):
    return [each.step for each in fmesh.Series(out / "_fmesh").list()]


def manifest(out, step):
    return out / "_fmesh" / f"step-{step}" / "fmesh-manifest.json"


@pytest.mark.parametrize(
    ("ranks", "layout", "changes"),
    [
        (1, "masked", {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}),
        (1, "plain", {"train_sampling_strategy": "group_by_length"}),
        (1, "peft", {}),
        (2, "masked", {"eval_strategy": "steps", "eval_steps": 2}),
        (2, "peft", {}),
        (2, "loaded", {"eval_strategy": "steps", "eval_steps": 2}),
        (2, "accelerate", {}),
        (2, "accelerate peft", {"eval_strategy": "steps", "eval_steps": 2}),
    ],
    ids=str,
)
def test_a_run_that_is_killed_again_and_again_ends_as_the_stock_one_and_its_model_opens(
    bases, tmp_path, ranks, layout, changes
):
    base, out = bases[0 if layout == "loaded" else 0.3], tmp_path / "ours"

    def stock():
        return outcome(make(transformers.Trainer, base, tmp_path / "stock", layout, save_strategy="no", **changes))

    def ours(*callbacks):
        found = outcome(
            trainer := make(Ours, base, out, layout, callbacks, save_steps=1, save_total_limit=1, **changes), True
        )
        assert any(isinstance(each, DTensor) for each in trainer.model.parameters()) == (
            layout not in ("plain", "masked", "peft")
        )
        trainer.save_model()
        return found

    def opened():
        if "peft" in layout:
            return weights(peft.PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(base), out))
        return weights(LlamaForCausalLM.from_pretrained(out))

    expected = on_ranks(ranks, stock)
    for step in (4, 5, 6):  # The end of an epoch, its first step, and a later one.
        killing = Kill(step + 1, manifest(out, step))
        assert on_ranks(ranks, lambda k=killing: ours(k), may_die=range(ranks)) == [DIED] * ranks
    for (found_weights, losses, seen), (right_weights, right_losses, right_seen) in zip(
        on_ranks(ranks, ours), expected, strict=True
    ):
        assert seen == {step: right_seen[step] for step in range(6, STEPS)}
        assert losses == right_losses and found_weights == right_weights
    assert steps_in(out) == [STEPS] and alone(opened) == expected[0][0]
    assert all("lora_" in name for name in fmesh.metadata(manifest(out, STEPS).parent)["model"]) == ("peft" in layout)


@pytest.mark.parametrize(
    ("before", "after"),
    [((2, "plain"), (1, "plain")), ((1, "plain"), (2, "loaded")), ((2, "accelerate"), (4, "plain"))],
    ids=str,
)
def test_on_other_ranks_each_step_takes_the_same_samples(bases, tmp_path, before, after):
    expected = on_ranks(before[0], lambda: outcome(make(Ours, bases[0], tmp_path / "a", before[1])))
    step = manifest(tmp_path / "a", 6).parent
    found = on_ranks(after[0], lambda: outcome(make(Ours, bases[0], tmp_path / "b", after[1]), step))
    assert samples(found) == {step: samples(expected)[step] for step in range(6, STEPS)}
    assert found[0][1] == pytest.approx(expected[0][1], rel=1e-4)


def test_a_resume_that_would_lose_its_place_in_the_data_is_refused(bases, tmp_path):
    def first():
        make(Ours, bases[0], tmp_path / "ours", max_steps=6).train()
        make(transformers.Trainer, bases[0], tmp_path / "stock", max_steps=6).train()

    def second():
        def refusal(out, **changes):
            return message_of(fmesh.CheckpointError, make(Ours, bases[0], tmp_path / out, **changes).train, True)

        assert "took 4 with a world size of 2, and this run takes 2" in refusal("ours", per_device_train_batch_size=2)
        assert "was at epoch 1.5" in refusal("stock", per_device_train_batch_size=2)
        assert "'group_by_length' orders" in refusal("ours", train_sampling_strategy="group_by_length")
        anyway = make(Ours, bases[0], tmp_path / "ours", per_device_train_batch_size=2, ignore_data_skip=True)
        return list(outcome(anyway, True)[2])

    def as_one_tensor_parallel_group():
        options = {"per_device_train_batch_size": 4, "train_sampling_strategy": "group_by_length"}
        trainer = make(Ours, bases[0], tmp_path / "ours", **options)
        trainer.get_tp_size = lambda: 2
        trainer.accelerator.prepare_data_loader = lambda loader, **_: loader  # Both ranks take all the samples.
        assert "size of 2, and this run has 1" in message_of(fmesh.CheckpointError, trainer.train, True)

    on_ranks(2, first)
    on_ranks(2, as_one_tensor_parallel_group)
    assert on_ranks(1, second) == [[6, 7, 8, 9]]


@pytest.mark.parametrize(("ranks", "layout"), [(1, "peft"), (2, "plain"), (2, "accelerate")])
def test_the_stock_trainers_newest_whole_checkpoint_resumes(bases, tmp_path, ranks, layout):
    expected = on_ranks(ranks, lambda: outcome(make(transformers.Trainer, bases[0.3], tmp_path, layout)))
    shutil.rmtree(tmp_path / "checkpoint-10")
    (tmp_path / "checkpoint-8" / "trainer_state.json").unlink()  # That is how a kill leaves it.
    found = on_ranks(ranks, lambda: outcome(make(Ours, bases[0.3], tmp_path, layout), True))
    assert found[0][:2] == expected[0][:2] and list(found[0][2]) == [6, 7, 8, 9] and steps_in(tmp_path) == [8, 10]


@pytest.mark.parametrize(
    ("ranks", "layout", "changes"),
    [
        (1, "plain", {"save_total_limit": 1}),
        (1, "peft", {"save_total_limit": 3}),
        (1, "plain", {"save_total_limit": 2, "save_strategy": "best"}),
        (1, "plain", {"save_total_limit": 2, "save_only_model": True}),
        (2, "plain", {"save_total_limit": 1}),
        (2, "accelerate", {"save_total_limit": 2}),
    ],
    ids=str,
)
def test_the_same_steps_stay_and_the_same_is_best(bases, tmp_path, ranks, layout, changes):
    def job(kind):
        best = {"metric_for_best_model": "score", "greater_is_better": True, "load_best_model_at_end": True}
        trainer = make(
            kind, bases[0], tmp_path / kind.__name__, layout, eval_strategy="steps", eval_steps=2, **best | changes
        )
        trainer.compute_metrics = lambda _: {"score": -abs(trainer.state.global_step - 4)}
        return outcome(trainer)[0], trainer.state.best_model_checkpoint

    (expected, _), *_ = on_ranks(ranks, lambda: job(transformers.Trainer))
    assert on_ranks(ranks, lambda: job(Ours)) == [(expected, str(manifest(tmp_path / "Ours", 4).parent))] * ranks
    kept = sorted(int(each.name.split("-")[1]) for each in (tmp_path / "Trainer").glob("checkpoint-*"))
    assert steps_in(tmp_path / "Ours") == kept


def test_the_best_step_and_a_callbacks_state_outlast_a_kill_and_a_move(bases, tmp_path):
    def job(out, *callbacks):
        options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score", "save_total_limit": 2}
        options |= {"greater_is_better": True, "restore_callback_states_from_checkpoint": True}
        stopping = transformers.EarlyStoppingCallback(3)
        trainer = make(Ours, bases[0], out, "plain", [stopping, *callbacks], **options)
        trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}
        return trainer.train(True).global_step, trainer.state.best_model_checkpoint

    old, new = tmp_path / "old", tmp_path / "new"
    on_ranks(1, lambda: job(old, Kill(7, manifest(old, 6))), may_die=[0])
    old.rename(new)
    assert on_ranks(1, lambda: job(new)) == [(8, str(manifest(new, 2).parent))] and steps_in(new) == [2, 8]


def in_background_from(step, trainer, action):
    """Runs `action` before each change to the file system that a save makes, from that of `step` on."""
    save = trainer._save_checkpoint

    def wrap(call):
        return lambda *args, **options: (action(), call(*args, **options))[1]

    def saving(*args):
        if trainer.state.global_step == step:
            fmesh.Series(f"{trainer.args.output_dir}/_fmesh").list()  # This waits for the save before.
            mock.patch.multiple(os, **{name: wrap(getattr(os, name)) for name in FILE_CALLS}).start()
        save(*args)

    trainer._save_checkpoint = saving


def test_a_kill_at_any_moment_of_a_background_save_leaves_a_whole_step(bases, tmp_path):
    def killed(out, moment):
        trainer, calls = make(Ours, bases[0.3], out, save_total_limit=1, max_steps=5), itertools.count()
        in_background_from(4, trainer, lambda: next(calls) == moment and os._exit(1))
        trainer.train()

    expected = alone(lambda: outcome(make(transformers.Trainer, bases[0.3], tmp_path / "stock", max_steps=5)))
    resumed_from = []
    for moment in itertools.count():
        out = tmp_path / str(moment)
        assert alone(lambda o=out, m=moment: killed(o, m), may_die=[0]) == DIED
        resumed_from.append(step := steps_in(out)[-1])
        if step == 5:
            break
        assert json.loads(fmesh.load(manifest(out, step).parent)["trainer_state"])["global_step"] == step
        found = alone(lambda o=out: outcome(make(Ours, bases[0.3], o, save_total_limit=1, max_steps=5), True))
        assert found[:2] == expected[:2] and min(found[2]) == step and steps_in(out) == [5]
        if resumed_from.count(4) == 12:  # The rest belong to the last save, which is not in the background.
            break
    assert resumed_from == sorted(resumed_from) and resumed_from.count(2) > 3 and 4 in resumed_from


def test_training_goes_on_beside_a_slow_save_which_deletes_nothing_early(bases, tmp_path):
    def job():
        trainer = make(Ours, bases[0], tmp_path, "plain", [Kill(5, manifest(tmp_path, 2))], save_total_limit=1)
        in_background_from(4, trainer, threading.Event().wait)
        trainer.train()

    assert alone(job, may_die=[0]) == DIED and steps_in(tmp_path) == [2]


@pytest.mark.parametrize(("ranks", "changes"), [(2, {}), (1, {"max_steps": 5, "save_strategy": "epoch"})], ids=str)
def test_a_failed_background_save_is_raised_by_train_on_every_rank(bases, tmp_path, ranks, changes):
    def job():
        trainer, write = make(Ours, bases[0], tmp_path, save_total_limit=1, **changes), os.write

        def full(*args):
            if trainer.state.global_step >= 4 and trainer.args.process_index == ranks - 1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(*args)

        with mock.patch.object(os, "write", full):
            return message_of(fmesh.CheckpointError, trainer.train)

    assert all("No space left" in each for each in on_ranks(ranks, job))
    assert not manifest(tmp_path, 4).exists()


@pytest.mark.parametrize(("name", "saved"), [("trainer", 2), ("trainer-shares", 4)])
def test_a_stored_step_resumes(bases, tmp_path, name, saved):
    """Each fixture is what `make(Ours, bases[0], out).train()` had saved at that step."""
    shutil.copytree(ROOT / "tests" / "fixtures" / name, out := tmp_path / "ours")
    _, losses, seen = alone(lambda: outcome(make(Ours, bases[0], out), True))
    expected = alone(lambda: outcome(make(transformers.Trainer, bases[0], tmp_path / "stock", save_strategy="no")))[2]
    assert seen == {step: expected[step] for step in range(saved, STEPS)}
    assert losses == pytest.approx(STORED_LOSSES, abs=1e-3)


def test_a_damaged_step_is_passed_over_with_its_counters(bases, tmp_path):
    expected = alone(lambda: outcome(make(Ours, bases[0.3], tmp_path)))
    [file] = manifest(tmp_path, 10).parent.glob("*/rank-*")
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2] + bytes(255 - each for each in data[len(data) // 2 :]))
    found = alone(lambda: outcome(make(Ours, bases[0.3], tmp_path), True))
    assert found[:2] == expected[:2] and list(found[2]) == [8, 9]


def test_the_steps_of_another_run_are_not_replaced_but_a_trainers_own_are(bases, tmp_path):
    def job():
        trainer = make(Ours, bases[0], tmp_path, max_steps=4)
        trainer.train(), trainer.train()
        for start in (None, manifest(tmp_path, 2).parent):
            assert "has step 4" in message_of(fmesh.CheckpointError, make(Ours, bases[0], tmp_path).train, start)
        make(Ours, bases[0], tmp_path, max_steps=6).train(manifest(tmp_path, 4).parent)
        return make(Ours, bases[0], tmp_path, max_steps=6).train(True).global_step  # A finished run stays so.

    assert alone(job) == 6 and steps_in(tmp_path) == [2, 4, 6]


def test_a_second_train_replaces_only_its_own_steps_and_none_starts_below_a_stock_checkpoint(bases, tmp_path):
    def job():
        make(Ours, bases[0], tmp_path / "earlier", max_steps=4).train()
        make(transformers.Trainer, bases[0], tmp_path / "stock", max_steps=4).train()
        (trainer := make(Ours, bases[0], tmp_path / "own", max_steps=6)).train()
        for other in ("earlier", "stock"):
            trainer.args.output_dir = str(tmp_path / other)
            assert "has step 4" in message_of(fmesh.CheckpointError, trainer.train)
        trainer.args.output_dir = str(tmp_path / "earlier")
        trainer.train(True)
        assert "has step 4" in message_of(fmesh.CheckpointError, trainer.train)

    alone(job)
    assert steps_in(tmp_path / "earlier") == [2, 4, 6]


def test_a_resume_takes_another_dtype_but_neither_other_data_nor_a_subclass_that_loads_more(bases, tmp_path):
    class WithCounter(transformers.Trainer):
        def _load_from_checkpoint(self, *args): ...

    def job():
        make(Ours, bases[0], tmp_path, max_steps=2).train()
        (trainer := make(Ours, bases[0], tmp_path)).train_dataset = SAMPLES * 2
        assert "It had 4" in message_of(fmesh.CheckpointError, trainer.train, True)
        kind = type("Both", (TrainerMixin, WithCounter), {})
        assert "WithCounter._load_from_checkpoint" in message_of(ValueError, make(kind, bases[0], tmp_path).train)
        kind._load_from_checkpoint = transformers.Trainer._load_from_checkpoint
        (trainer := make(kind, bases[0], tmp_path, max_steps=4)).model.bfloat16()
        return list(outcome(trainer, True)[2])

    assert alone(job) == [2, 3]


def test_a_step_of_only_the_model_is_there_for_on_save_and_opens_but_does_not_resume(bases, tmp_path):
    class Reader(TrainerCallback):
        def on_save(self, args, state, control, **_):
            assert manifest(tmp_path, state.global_step).exists()

    def job():
        expected = outcome(make(Ours, bases[0], tmp_path, "plain", [Reader()], save_only_model=True))[0]
        model = LlamaForCausalLM.from_pretrained(bases[0])
        fmesh.restore_into(manifest(tmp_path, STEPS).parent, {"model": model}, partial=True)
        assert weights(model) == expected
        with pytest.raises(fmesh.CheckpointError, match="save_only_model"):
            make(Ours, bases[0], tmp_path).train(True)

    alone(job)


@pytest.mark.parametrize("layout", ["accelerate", "accelerate peft"])
def test_a_sharded_runs_model_opens_through_save_pretrained_and_from_its_step(bases, tmp_path, layout):
    def trained():
        expected = outcome(trainer := make(Ours, bases[0.3], tmp_path, layout, max_steps=3))[0]
        with fmesh.Backend("cpu") as backend:
            save_pretrained(trainer.model, tmp_path / "published", backend)
        return expected

    def opened():
        model = make(transformers.Trainer, bases[0.3], tmp_path / "unused", layout.removeprefix("accelerate")).model
        state, step = model.requires_grad_(False).state_dict(), manifest(tmp_path, 3).parent
        fmesh.restore_into(step, {"model": {name: state[name] for name in fmesh.metadata(step)["model"]}}, partial=True)
        if "peft" in layout:
            base = LlamaForCausalLM.from_pretrained(bases[0.3])
            return weights(model), weights(peft.PeftModel.from_pretrained(base, tmp_path / "published"))
        return weights(model), weights(LlamaForCausalLM.from_pretrained(tmp_path / "published"))

    expected = on_ranks(2, trained)[0]
    assert alone(opened) == (expected, expected)


def test_buffers_that_differ_between_ranks_are_saved_as_ddp_would_share_them(tmp_path):
    class Normed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(6)

        def forward(self, input_ids, labels):
            return {"loss": (self.norm(input_ids.float()) - labels).square().mean()}

    def job(out, resume):
        args = transformers.TrainingArguments(
            out, per_device_train_batch_size=2, max_steps=4, save_steps=2, use_cpu=True
        )
        return outcome(Ours(Normed(), args, train_dataset=SAMPLES), resume)[0]

    expected = on_ranks(2, lambda: job(tmp_path / "a", None))
    assert (
        expected[0] != expected[1]
        and on_ranks(2, lambda: job(tmp_path / "b", manifest(tmp_path / "a", 2).parent)) == expected
    )


def test_options_that_cannot_be_followed_are_refused_by_name(bases, tmp_path):
    def job():
        for name in ("save_on_each_node", "push_to_hub", "enable_jit_checkpoint", "auto_find_batch_size"):
            trainer = make(Ours, bases[0], tmp_path)
            setattr(trainer.args, name, True)  # Set afterwards, push_to_hub asks nothing of the Hub.
            assert f"cannot follow {name}" in message_of(ValueError, trainer.train)
        trainer = make(Ours, bases[0], tmp_path, "plain", [type("WandbCallback", (TrainerCallback,), {})()])
        trainer.is_deepspeed_enabled, trainer.hp_search_backend = True, "optuna"
        os.environ["WANDB_LOG_MODEL"] = "checkpoint"
        text = message_of(ValueError, trainer.train)
        assert all(name in text for name in ("deepspeed", "hyperparameter_search", "WANDB_LOG_MODEL"))

    alone(job)
    with pytest.raises(TypeError, match="must come before Trainer"):
        type("Backwards", (transformers.Trainer, TrainerMixin), {})


def test_a_tied_model_that_from_pretrained_has_sharded_stays_refused_while_its_state_is_not_all_of_it(bases, tmp_path):
    def job():
        trainer = make(transformers.Trainer, bases[0.3], tmp_path, "loaded", save_strategy="no", max_steps=4)
        state = {name: torch.tensor(values) for name, values in outcome(trainer)[0].items()}
        (plain := LlamaForCausalLM.from_pretrained(bases[0.3])).load_state_dict(state)
        tokens = SAMPLES[0]["input_ids"][None]
        assert not torch.allclose(trainer.model.eval()(tokens).logits, plain(tokens).logits, atol=1e-3)
        return message_of(ValueError, make, Ours, bases[0.3], tmp_path, "loaded")

    assert all("DistributedConfig" in each for each in on_ranks(2, job))


def test_the_private_names_that_the_mixin_relies_on_are_as_they_were():
    epoch = (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval start_time"
    )
    parameters = {
        "_save_checkpoint": "model trial",
        "_finalize_training": "trial num_train_samples start_time",
        "_load_best_model": "",
        "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
        "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
        "_run_epoch": f"{epoch} resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
        "_load_rng_state": "checkpoint",
    }
    assert {name for name in vars(TrainerMixin) if name[0] == "_" and name[1] != "_" and "fmesh" not in name} == set(
        parameters
    )
    for name, expected in parameters.items():
        assert list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1:] == expected.split(), name
    assert "self.state" not in inspect.getsource(
        transformers.Trainer._prepare_for_training
    )  # The mixin calls it early.
    assert "_should_upload_checkpoint" in inspect.getsource(transformers.integrations.NeptuneCallback)
    assert '"_*"' in inspect.getsource(transformers.Trainer.push_to_hub)


def test_importing_fmesh_imports_no_framework():
    code = "import sys, fmesh; print([m for m in ('transformers', 'accelerate', 'lightning') if m in sys.modules])"
    assert run_python("-c", code).splitlines()[-1] == "[]"
