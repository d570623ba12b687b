"""fmesh's `ModelCheckpoint` in Lightning's real Trainer. The oracle is a stock run, which never stops."""

import enum
import errno
import inspect
import itertools
import logging
import os
import threading
import warnings
from unittest import mock

import lightning
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import callbacks, loggers, plugins, strategies
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import fmesh
from fmesh.integrations.lightning import ModelCheckpoint, to_file

from harness import DIED, FILE_CALLS, alone, message_of, run
from repository import ROOT

STEPS = 12
MANIFEST = "fmesh-manifest.json"


class Samples(torch.utils.data.Dataset):
    """Sixteen numbered samples. With four in a step, an epoch has four steps."""

    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 16

    def __getitem__(self, n):
        return n, torch.arange(4.0).add(n).sin() + self.noise * torch.randn(4)


class Net(lightning.LightningModule):
    def __init__(self, noise=0.2, activation=torch.nn.ReLU, loader="plain"):
        super().__init__()
        self.save_hyperparameters(logger=False)
        norm = torch.nn.BatchNorm1d(8) if loader == "normed" else torch.nn.Identity()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), norm, activation(), torch.nn.Dropout(noise))
        self.layers.append(torch.nn.Linear(8, 4))
        self.seen = {}

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.layers[0].weight, DTensor):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def training_step(self, batch, index):
        self.seen[self.global_step] = batch[0].tolist()
        return (self.layers(batch[1]) - batch[1]).square().mean()

    def validation_step(self, batch, index):
        self.log("score", abs(self.global_step - 8) + self.global_step / 100 + self.global_rank / 10, batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7), "interval": "step"}]

    def train_dataloader(self):
        options = {
            "workers": {"num_workers": 1},
            "persistent": {"num_workers": 1, "persistent_workers": True},
            "weighted": {"shuffle": False, "sampler": torch.utils.data.WeightedRandomSampler(range(1, 17), 16)},
            "generator": {"generator": torch.Generator().manual_seed(3)},
        }.get(self.hparams.loader, {})
        kind = StatefulDataLoader if self.hparams.loader == "stateful" else DataLoader
        noise = 0 if self.hparams.loader == "persistent" else self.hparams.noise
        return kind(Samples(noise), batch_size=4 // self.trainer.world_size, **{"shuffle": True} | options)

    def val_dataloader(self):
        return DataLoader([0] * 4, 4)


class Kill(lightning.Callback):
    """Ends the process in a step, once the save before it has been committed and tidied up after."""

    def __init__(self, step):
        self.step = step

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.checkpoint_callback._run.folders.wait()
            trainer.strategy.barrier()
            for worker in torch.multiprocessing.active_children():
                worker.kill()
            os._exit(1)


def on_ranks(count, job, **options):
    def with_variables(rank):
        torch.set_num_threads(1)
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        if count > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), GROUP_RANK="0")
        return job()

    return run(count, with_variables, backend="gloo" if count > 1 else None, **options)


def make(*given, layout="ddp", **changes):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    lightning.seed_everything(0, verbose=False)
    options = {"accelerator": "cpu", "devices": ranks, "max_steps": STEPS, "logger": False, "callbacks": list(given)}
    options |= {"enable_progress_bar": False, "enable_model_summary": False}
    options["enable_checkpointing"] = any(isinstance(each, callbacks.Checkpoint) for each in given)
    if ranks > 1:
        sizes = {"fsdp": (ranks, 1), "tp": (1, ranks)}
        options["strategy"] = strategies.ModelParallelStrategy(*sizes[layout]) if layout in sizes else "ddp"
        options["plugins"] = [TorchElasticEnvironment()]
    return lightning.Trainer(**options | changes)


def weights(model):
    state = model.state_dict()
    return {key: (each.full_tensor() if isinstance(each, DTensor) else each).tolist() for key, each in state.items()}


def outcome(trainer, path=None, **hyperparameters):
    """The final weights, and the samples that this rank took in each step."""
    model = Net(**hyperparameters)
    torch.manual_seed(trainer.global_rank + (100 if path and os.path.exists(str(path)) else 0))
    trainer.fit(model, ckpt_path=path)
    return weights(model), model.seen


def samples(results):
    return {step: sorted(n for _, seen in results for n in seen[step]) for step in results[0][1]}


def whole_in(folder):
    return sorted(each.name for each in folder.iterdir() if each.is_file() or (each / MANIFEST).exists())


@pytest.mark.parametrize(
    ("ranks", "layout", "loader", "saving", "changes"),
    [
        (1, "", "plain", {"every_n_train_steps": 2}, {}),
        (1, "", "plain", {"every_n_train_steps": 2}, {"max_steps": -1, "max_epochs": 3}),
        (1, "", "plain", {}, {"max_steps": -1, "max_epochs": 3}),
        (1, "", "plain", {"save_on_train_epoch_end": False}, {"val_check_interval": 2}),
        (1, "", "plain", {"every_n_train_steps": 2}, {"val_check_interval": 2}),
        (1, "", "plain", {"every_n_train_steps": 1}, {"accumulate_grad_batches": 2}),
        (1, "", "generator", {"every_n_train_steps": 2}, {}),
        (1, "", "persistent", {"every_n_train_steps": 2}, {}),
        (1, "", "stateful", {"every_n_train_steps": 2}, {}),
        (1, "", "stateful", {}, {}),
        (2, "ddp", "workers", {"every_n_train_steps": 2}, {}),
        (2, "ddp", "weighted", {"every_n_train_steps": 2}, {}),
        (2, "ddp", "normed", {}, {}),
        (2, "ddp", "stateful", {"every_n_train_steps": 2}, {}),
        (2, "fsdp", "plain", {"every_n_train_steps": 2}, {}),
    ],
    ids=str,
)
def test_a_run_that_is_killed_again_and_again_ends_as_the_stock_one(tmp_path, ranks, layout, loader, saving, changes):
    def ours(*more):
        checkpoint = ModelCheckpoint(tmp_path, save_last=True, **saving)
        warnings.filterwarnings("error", "You're resuming")
        return outcome(make(checkpoint, *more, layout=layout, **changes), "last", loader=loader)

    expected = on_ranks(ranks, lambda: outcome(make(layout=layout, **changes), loader=loader))
    for step in (2, 4, 6, 8):  # The middle of the first epoch, its end, and the same for the second.
        assert on_ranks(ranks, lambda s=step: ours(Kill(s)), may_die=range(ranks)) == [DIED] * ranks
    for (found, seen), (right, right_seen) in zip(on_ranks(ranks, ours), expected, strict=True):
        assert seen == {step: right_seen[step] for step in range(8, STEPS)} and found == right
    assert len(whole_in(tmp_path)) == 2 and "last.ckpt" in whole_in(tmp_path)


@pytest.mark.parametrize(("before", "after"), [((2, "ddp"), (4, "fsdp")), ((4, "fsdp"), (2, "ddp"))], ids=str)
def test_on_other_ranks_each_step_takes_the_same_samples(tmp_path, before, after):
    def job(out, layout, path=None):
        checkpoint = ModelCheckpoint(tmp_path / out, "{step}", every_n_train_steps=6, save_top_k=-1)
        return outcome(make(checkpoint, layout=layout), path, noise=0.0)

    expected = on_ranks(before[0], lambda: job("a", before[1]))
    found = on_ranks(after[0], lambda: job("b", after[1], tmp_path / "a" / "step=6.ckpt"))
    assert samples(found) == {step: samples(expected)[step] for step in range(6, STEPS)}
    for name, values in found[0][0].items():
        torch.testing.assert_close(torch.tensor(values), torch.tensor(expected[0][0][name]))


@pytest.mark.parametrize(
    ("loader", "why"), [("plain", "4 global batches of 4, shuffled"), ("stateful", "stateful loader")]
)
def test_where_other_ranks_would_lose_the_place_only_an_epochs_end_resumes(tmp_path, loader, why):
    def job(out, step=None, layout="ddp"):
        checkpoint = ModelCheckpoint(tmp_path / out, "{step}", every_n_train_steps=2, save_top_k=-1)
        return outcome(make(checkpoint, layout=layout), step and tmp_path / "a" / f"step={step}.ckpt", loader=loader)[1]

    on_ranks(2, lambda: job("a"))
    for text in on_ranks(2, lambda: message_of(fmesh.CheckpointError, job, "c", 6, "tp")):
        assert why in text and "data-parallel size of 2, this run has 2 and 1" in text
    assert why in alone(lambda: message_of(fmesh.CheckpointError, job, "b", 6))
    seen = alone(lambda: job("b", 8))
    assert list(seen) == [8, 9, 10, 11] and sorted(itertools.chain(*seen.values())) == list(range(16))


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (2, "ddp"), (2, "fsdp")])
def test_what_stock_lightning_wrote_resumes_and_is_replaced_in_turn(tmp_path, ranks, layout):
    def job(kind, out, steps):
        with torch.serialization.safe_globals([torch.nn.ReLU]):
            return outcome(make(kind(tmp_path / out, save_last=True), layout=layout, max_steps=steps), "last")

    for out in ("stock", "ours"):
        on_ranks(ranks, lambda o=out: job(callbacks.ModelCheckpoint, o, 4))
    expected = on_ranks(ranks, lambda: job(callbacks.ModelCheckpoint, "stock", STEPS))
    assert on_ranks(ranks, lambda: job(ModelCheckpoint, "ours", STEPS)) == expected and min(expected[0][1]) == 4
    assert fmesh.load(tmp_path / "ours" / "last.ckpt")["global_step"] == STEPS
    assert sorted(os.listdir(tmp_path / "ours")) == sorted([*os.listdir(tmp_path / "stock"), "last.ckpt.fmesh"])


@pytest.mark.parametrize(
    ("ranks", "layout", "saving"),
    [
        (1, "", {"save_top_k": 2, "save_last": "link"}),
        (1, "", {"save_top_k": 2, "filename": "best", "save_weights_only": True}),
        (2, "ddp", {"save_top_k": 2, "save_last": True}),
        (2, "fsdp", {"save_top_k": 1}),
    ],
    ids=str,
)
def test_the_same_checkpoints_stay_and_the_same_is_best_though_scores_differ_by_rank(tmp_path, ranks, layout, saving):
    def job(kind, out):
        best = kind(tmp_path / out, monitor="score", **saving)
        trainer = make(best, kind(tmp_path / out, "newest-{step}"), layout=layout, max_steps=16, val_check_interval=2)
        trainer.fit(model := Net())
        last = weights(model)
        with torch.serialization.safe_globals([torch.nn.ReLU]):
            trainer.validate(model, ckpt_path="best", verbose=False)
        assert weights(model) != last
        return weights(model), os.path.basename(best.best_model_path), float(best.best_model_score)

    assert on_ranks(ranks, lambda: job(ModelCheckpoint, "ours")) == on_ranks(
        ranks, lambda: job(callbacks.ModelCheckpoint, "stock")
    )
    assert (
        whole_in(tmp_path / "ours") == sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "stock"))
    )


def test_a_name_with_a_score_that_differs_by_rank_is_the_first_ranks(tmp_path):
    def job():
        trainer = make(ModelCheckpoint(tmp_path, "{score:.2f}", monitor="score"))
        trainer.fit(model := Net())
        trainer.validate(model, ckpt_path="best", verbose=False)
        return weights(model)

    first, second = on_ranks(2, job)
    saved = fmesh.load(tmp_path / "score=0.08.ckpt")["state_dict"]
    assert os.listdir(tmp_path) == ["score=0.08.ckpt"] and first == second == {k: v.tolist() for k, v in saved.items()}


def in_background_from(step, action):
    """Returns a callback that runs `action` before each change to the file system, from the save of `step` on."""

    def wrap(call):
        return lambda *args, **options: (action(), call(*args, **options))[1]

    def arm(trainer, *_):
        if trainer.global_step == step - 1:
            trainer.checkpoint_callback._run.folders.wait()
            mock.patch.multiple(os, **{name: wrap(getattr(os, name)) for name in (*FILE_CALLS, "symlink")}).start()

    return callbacks.LambdaCallback(on_train_batch_start=arm)


@pytest.mark.parametrize("saving", [{"save_last": "link"}, {"save_last": True, "save_top_k": 0}], ids=str)
def test_a_kill_at_any_moment_of_a_background_save_leaves_a_whole_checkpoint(tmp_path, saving):
    def job(out, *more):
        return outcome(make(ModelCheckpoint(out, every_n_train_steps=2, **saving), *more, max_steps=7), "last")

    def killed(out, moment):
        calls = itertools.count()
        return job(out, in_background_from(6, lambda: next(calls) == moment and os._exit(1)))

    expected, resumed_from = alone(lambda: outcome(make(max_steps=7))), []
    for moment in itertools.count():
        if alone(lambda m=moment: killed(tmp_path / str(m), m), may_die=[0]) != DIED:
            break
        found, seen = alone(lambda m=moment: job(tmp_path / str(m)))
        assert found == expected[0]
        resumed_from.append(min(seen))
    assert resumed_from == sorted(resumed_from) and set(resumed_from) == {4, 6}


def test_training_goes_on_beside_a_slow_save_which_removes_nothing_early(tmp_path):
    def job():
        end = callbacks.LambdaCallback(on_train_epoch_start=lambda trainer, _: trainer.global_step == 8 and os._exit(1))
        stall = in_background_from(
            6, lambda: threading.current_thread() is threading.main_thread() or threading.Event().wait()
        )
        outcome(make(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3), stall, end))

    assert alone(job, may_die=[0]) == DIED and whole_in(tmp_path) == ["step=3.ckpt"]


@pytest.mark.parametrize(("ranks", "steps"), [(2, STEPS), (1, 4)])
def test_a_failed_background_save_is_raised_by_fit_on_every_rank_and_removes_nothing(tmp_path, ranks, steps):
    def job():
        trainer, write = make(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2), max_steps=steps), os.write

        def full(descriptor, *args):
            if "step=4" in os.readlink(f"/proc/self/fd/{descriptor}") and trainer.global_rank == ranks - 1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(descriptor, *args)

        with mock.patch.object(os, "write", full):
            return message_of(fmesh.CheckpointError, outcome, trainer)

    assert all("No space left" in each for each in on_ranks(ranks, job)) and whole_in(tmp_path) == ["step=2.ckpt"]


@pytest.mark.parametrize(("ranks", "layout"), [(2, "ddp"), (2, "fsdp")])
def test_to_file_leads_back_to_stock_lightning_with_a_class_among_the_hyperparameters(tmp_path, ranks, layout):
    def first():
        trainer = make(ModelCheckpoint(tmp_path, "saved"), layout=layout, max_steps=4)
        return outcome(trainer, noise=0.1, activation=torch.nn.GELU)[0]

    def back():
        folder, file = tmp_path / "saved.ckpt", tmp_path / "file.ckpt"
        assert "those are ['activation']" in message_of(fmesh.CheckpointError, to_file, folder, file)
        to_file(folder, file, activation=torch.nn.GELU)
        with torch.serialization.safe_globals([torch.nn.GELU]):
            model = Net.load_from_checkpoint(file, weights_only=True)
            assert model.hparams.noise == 0.1 and isinstance(model.layers[2], torch.nn.GELU)
            return weights(model), min(outcome(make(), file)[1])

    expected = on_ranks(ranks, first)[0]
    assert alone(back) == (expected, 4)


def test_each_rank_gets_its_own_datamodule_back_and_state_that_needs_a_pickle_is_refused_on_all(tmp_path):
    class Data(lightning.LightningDataModule):
        def state_dict(self):
            return {"cursor": self.cursor}

        def load_state_dict(self, state):
            self.cursor = state["cursor"]

        def train_dataloader(self):
            return DataLoader(Samples(0), 2)

    def job():
        rank, (first, second) = torch.distributed.get_rank(), (Data(), Data())
        first.cursor = rank
        make(ModelCheckpoint(tmp_path, "a"), max_steps=4, limit_val_batches=0).fit(Net(), first)
        trainer = make(ModelCheckpoint(tmp_path, "b"), max_steps=8, limit_val_batches=0)
        trainer.fit(Net(), second, ckpt_path=tmp_path / "a.ckpt")
        first.cursor = enum.Enum("Phase", "WARM").WARM if rank else 0
        trainer = make(ModelCheckpoint(tmp_path, "c"), max_steps=4, limit_val_batches=0)
        text = message_of(fmesh.CheckpointError, trainer.fit, Net(), first)
        return second.cursor, "has a Phase" in text and "cursor" in text

    assert on_ranks(2, job) == [(0, True), (1, True)]


def test_without_strict_loading_a_sharded_model_takes_the_weights_that_were_kept(tmp_path):
    class Partly(Net):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["layers.0.bias"]

    def job():
        model = Partly()
        model.strict_loading = False
        trainer = make(ModelCheckpoint(tmp_path, monitor="score"), layout="fsdp")
        trainer.fit(model)
        last = weights(model)
        trainer.validate(model, ckpt_path="best", verbose=False)
        return [name for name, values in weights(model).items() if values == last[name]]

    assert on_ranks(2, job) == [["layers.0.bias"]] * 2


def test_lightnings_own_launcher_and_a_save_on_an_exception_work(tmp_path):
    def job():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        trainer = make(ModelCheckpoint(tmp_path / "forked", "a"), strategy="ddp_fork", devices=2, max_steps=2)
        trainer.fit(model := Net())
        saved = fmesh.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
        assert weights(model) == {name: each.tolist() for name, each in saved.items()}
        fail = callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *_: 1 / (3 - trainer.global_step))
        trainer = make(ModelCheckpoint(tmp_path / "failed", "{step}", save_on_exception=True), fail)
        message_of(ZeroDivisionError, trainer.fit, Net())

    alone(job)
    assert whole_in(tmp_path / "failed") == ["step=3.ckpt"]


@pytest.mark.parametrize("step", [2, 3, 5, 7])
def test_a_batch_that_raised_is_trained_on_after_the_resume(tmp_path, step):
    def job(*more):
        return outcome(make(ModelCheckpoint(tmp_path, save_on_exception=True, save_last=True), *more), "last")[1]

    fail = callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *_: 1 / (step - trainer.global_step))
    alone(lambda: message_of(ZeroDivisionError, job, fail))
    expected = alone(lambda: outcome(make())[1])
    found, rest_of_epoch = alone(job), range(step, step // 4 * 4 + 4)
    assert list(found) == list(range(step, STEPS)) and all(found[each] == expected[each] for each in rest_of_epoch)


def test_neither_a_stock_file_in_our_folder_nor_data_without_its_manifest_is_passed_over(tmp_path):
    def fitted(out, path=None):
        trainer = make(ModelCheckpoint(out, every_n_train_steps=2, save_last=True, save_top_k=0), max_steps=2)
        trainer.fit(Net(), ckpt_path=path)
        return trainer

    def job():
        fitted(tmp_path / "a").save_checkpoint(last := tmp_path / "a" / "last.ckpt")
        assert "is newer" in message_of(fmesh.CheckpointError, fitted, tmp_path / "a", "last")
        assert "is newer" in message_of(fmesh.CheckpointError, to_file, last, tmp_path / "file", activation=None)
        fitted(tmp_path / "b")
        (tmp_path / "b" / "last.ckpt" / MANIFEST).rename(tmp_path / MANIFEST)
        assert "still being copied" in message_of(fmesh.CheckpointError, fitted, tmp_path / "b", "last")
        (tmp_path / MANIFEST).rename(tmp_path / "b" / "last.ckpt" / MANIFEST)
        fmesh.verify(tmp_path / "b" / "last.ckpt")

    alone(job)


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
@pytest.mark.parametrize("name", ["lightning", "lightning-shares"])
def test_a_stored_checkpoint_resumes(tmp_path, name):
    """Each fixture is what `outcome(make(ModelCheckpoint(out, every_n_train_steps=2)))` had saved at step 6."""
    stored = ROOT / "tests" / "fixtures" / name
    found, seen = alone(lambda: outcome(make(ModelCheckpoint(tmp_path)), stored))
    expected, samples = alone(lambda: outcome(make()))
    assert seen == {step: samples[step] for step in range(6, STEPS)}
    assert all(torch.tensor(found[key]).allclose(torch.tensor(each), atol=1e-5) for key, each in expected.items())


def test_options_that_cannot_be_followed_are_refused_by_name(tmp_path):
    def refusal(checkpoint=None, **changes):
        return message_of(ValueError, make(checkpoint or ModelCheckpoint(tmp_path), **changes).fit, Net())

    def single():
        assert "the plugin AsyncCheckpointIO" in refusal(plugins=[plugins.AsyncCheckpointIO()])
        assert "the dirpath memory://" in refusal(ModelCheckpoint("memory://run"))
        logger = loggers.CSVLogger(tmp_path)
        logger._log_model = "all"
        assert "log_model of CSVLogger" in refusal(logger=logger)

    def several():
        assert "save_on_exception" in refusal(ModelCheckpoint(tmp_path, save_on_exception=True))
        gathering = strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
        assert "save_distributed_checkpoint=False" in refusal(strategy=gathering)

    alone(single), on_ranks(2, several)


def test_the_private_names_that_the_integration_relies_on_are_as_they_were():
    parameters = {
        "_find_last_checkpoints": "self trainer",
        "_save_checkpoint": "self trainer filepath",
        "_link_checkpoint": "trainer filepath linkpath",
        "_remove_checkpoint": "self trainer filepath",
        "_save_last_checkpoint": "self trainer monitor_candidates",
    }
    overridden = {name for name in vars(ModelCheckpoint) if name[0] == "_" and name[1] != "_"}
    assert overridden & set(dir(callbacks.ModelCheckpoint)) == set(parameters)
    for name, expected in parameters.items():
        assert list(inspect.signature(getattr(callbacks.ModelCheckpoint, name)).parameters) == expected.split(), name
    assert {"_last_global_step_saved", "_last_checkpoint_saved"} <= set(vars(callbacks.ModelCheckpoint()))
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    loop = trainer.fit_loop
    assert list(inspect.signature(trainer._checkpoint_connector.dump_checkpoint).parameters) == ["weights_only"]
    assert {"_combined_loader", "_data_fetcher"} <= set(vars(loop))
    for method in (loop.epoch_loop._should_check_val_fx, loop.epoch_loop.on_run_start):
        assert list(inspect.signature(method).parameters) == ["data_fetcher"]
    assert DistributedSamplerWrapper([0], num_replicas=1, rank=0).dataset._sampler == [0]
    setup = inspect.getsource(loop.setup_data)
    assert 0 < setup.find("self._load_combined_loader_states()") < setup.find("iter(self._data_fetcher)")
    assert strategies.ModelParallelStrategy()._save_distributed_checkpoint is True
    assert all("self._log_model =" in inspect.getsource(each) for each in (loggers.WandbLogger, loggers.MLFlowLogger))
