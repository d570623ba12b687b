"""torchtitan's real Trainer with fmesh's CheckpointManager, beside the stock ones, on CPU ranks."""

import dataclasses
import functools
import inspect
import itertools
import math
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fmesh

import titan  # It prepares torchtitan for the CPU, so it comes before the other imports of that.
from harness import DIED, alone, at_file_call, bound_run, message_of, run, start_fake
from repository import ROOT, blocks

# isort: split
from torch_checkpointing.metadata_manager import DefaultMetadataManager
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig
from torchtitan.components import checkpointer as stock
from torchtitan.components.checkpointer import torch_checkpointing as second_format
from torchtitan.components.optim import EMA
from torchtitan.config import Function
from torchtitan.models.common.moe import MoE

from fmesh.integrations.torchtitan import CheckpointManager

OURS, DCP = CheckpointManager.Config, stock.CheckpointManager.Config
SECOND = second_format.TorchCheckpointingManager.Config
OWN, STOCK = "checkpoint-fmesh", "checkpoint"
ALONE = {"data_parallel_shard_degree": 1}
FSDP = {"data_parallel_shard_degree": 2}
FSDP_TP = FSDP | {"tensor_parallel_degree": 2}
FSDP_EP = FSDP | {"expert_parallel_degree": 2}
HSDP = FSDP | {"data_parallel_replicate_degree": 2}
PP = ALONE | {"pipeline_parallel_degree": 2}
WITHOUT_LOADER = {"exclude_from_loading": ["dataloader"]}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """A function that trains from the newest step in a folder, and returns the losses by step."""
    titan.write_assets(assets := tmp_path_factory.mktemp("assets"))

    def train(folder, layout=FSDP, manager=OURS, *, model="llama", streaming=False, edit=None, hook=None, **options):
        def job(rank):
            config = titan.tiny_config(model, assets, layout, streaming=streaming)
            config.dump_folder = str(folder)
            config.checkpointer = manager(**{"interval": 3, "last_save_model_only": False} | options)
            if edit:
                edit(config)
            trainer, losses = titan.build(config)
            if hook:
                hook(trainer)
            if config.create_seed_checkpoint:
                trainer.engine.save_checkpoint(last_step=True)
            else:
                trainer.train()
            trainer.close()
            dist.barrier()
            return losses

        size = math.prod(degree for name, degree in layout.items() if "expert" not in name)
        return run(size, job, may_die=range(size))[-1]

    return train


@pytest.fixture(scope="module")
def first(train, tmp_path_factory):
    """The folder of a whole run of ours and of one of the stock manager's, and the stock losses."""
    folder = tmp_path_factory.mktemp("first")
    expected = train(folder / "stock", manager=DCP)
    assert train(folder / "ours") == expected and expected[6] < expected[1]
    return folder, expected


def after(step, losses):
    return {number: loss for number, loss in losses.items() if number > step}


def steps_in(folder):
    return [each.step for each in fmesh.Series(folder).list()]


def with_step(source, folder, step=3):
    shutil.copytree(source / f"step-{step}", folder / source.name / f"step-{step}")
    return folder


def assert_same(first, second):
    ours, theirs = (fmesh.tree.to_flat(fmesh.load(path)) for path in (first, second))
    assert ours.keys() == theirs.keys()
    for key in (key for key in ours if not key.startswith("random.")):
        assert ours[key].equal(theirs[key]) if torch.is_tensor(ours[key]) else ours[key] == theirs[key], key


def killer():
    """Returns a function that kills every rank of this job."""
    dist.all_gather_object(pids := [None] * dist.get_world_size(), os.getpid())
    return lambda: [os.kill(pid, signal.SIGKILL) for pid in sorted(pids, key=lambda pid: pid == os.getpid())]


def with_ema(config):
    config.optim.ema = EMA.Config(decays=[0.9])


def with_dropout(trainer):
    """Makes the losses depend on the generator."""
    for part in trainer.engine.model_parts:
        if part.norm is not None:
            part.norm.register_forward_hook(lambda module, inputs, output: torch.dropout(output, 0.1, True))


@pytest.mark.parametrize(
    ("model", "layout"), [("llama", FSDP_TP), ("llama", PP), ("moe", FSDP_EP)], ids=["tp", "pp", "ep"]
)
def test_a_killed_run_resumes_bit_for_bit(model, layout, train, tmp_path):
    def killed_after_step_4(trainer):
        with_dropout(trainer)
        kill, engine = killer(), trainer.engine

        def step_profiler():
            if engine.num_completed_steps == 4:
                engine.checkpointer.maybe_wait_for_saving()
                kill()

        engine.step_profiler = step_profiler

    again = functools.partial(train, layout=layout, model=model, streaming=True, edit=with_ema, hook=with_dropout)
    expected = again(tmp_path / "whole")
    assert again(tmp_path / "killed", hook=killed_after_step_4) == DIED
    assert again(tmp_path / "killed") == after(3, expected)
    assert_same(tmp_path / "killed" / OWN / "step-6", tmp_path / "whole" / OWN / "step-6")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_at_any_moment_of_a_background_save_leaves_one_whole_step(victim, first, train, tmp_path):
    source, expected = first[0] / "ours" / OWN, first[1]
    survivors = {}

    def saving_step_6(number, trainer):
        kill, manager = killer(), trainer.engine.checkpointer
        manager._restore(str(source / "step-6"), model_only=False)  # That is quicker than training up to it.
        if dist.get_rank() == victim:
            at_file_call(number, kill).start()
        trainer.train = trainer.engine.save_checkpoint

    for number in itertools.count():
        folder = with_step(source, tmp_path / str(number))
        outcome = train(folder, hook=functools.partial(saving_step_6, number), keep_latest_k=1)
        newest = fmesh.Series(folder / OWN).latest()
        assert_same(newest.path, source / f"step-{newest.step}")
        if outcome != DIED:
            break
        survivors[newest.step] = folder
    assert steps_in(folder / OWN) == [6] and sorted(survivors) == ([3] if victim else [3, 6])
    assert train(survivors[3], keep_latest_k=1) == after(3, expected)
    assert os.listdir(survivors[3] / OWN) == ["step-6"]


def test_a_damaged_step_is_passed_over(first, train, tmp_path):
    source, expected = first
    shutil.copytree(source / "ours" / OWN, tmp_path / OWN)
    for file in (tmp_path / OWN / "step-6").glob("*/*"):
        file.write_bytes(bytes(file.stat().st_size))
    assert train(tmp_path) == after(3, expected)


def test_it_resumes_on_another_number_of_ranks(first, train, tmp_path):
    source, expected = first
    folder = with_step(source / "ours" / OWN, tmp_path)
    assert train(folder, FSDP_TP, load_only=True) == pytest.approx(after(3, expected), rel=1e-5)
    with pytest.raises(AssertionError, match="for 2 data-parallel ranks, and there are now 1.*exclude_from_loading"):
        train(folder, ALONE)
    theirs = with_step(source / "stock" / STOCK, tmp_path / "stock")
    options = WITHOUT_LOADER | {"load_only": True}
    assert (found := train(folder, HSDP, **options)) == train(theirs, HSDP, DCP, **options)
    assert list(found) == [4, 5, 6]


@pytest.mark.parametrize(("model", "before", "now"), [("llama", PP, ALONE), ("moe", FSDP_EP, FSDP)], ids=["pp", "ep"])
def test_it_resumes_on_another_layout(model, before, now, train, tmp_path):
    def same_batches(config):
        config.training.num_tokens_per_train_step = 128

    expected = train(tmp_path, before, model=model, edit=same_batches)
    found = train(tmp_path, now, model=model, edit=same_batches, load_step=3, load_only=True)
    assert found == pytest.approx(after(3, expected), rel=1e-4)


def second_format_on_a_cpu(config):
    """It gathers its metadata on a GPU and saves from pinned memory. Not every file system takes its direct I/O."""

    def gather(self, data, process_group=None):
        dist.all_gather_object(found := [None] * dist.get_world_size(), data)
        return dict(enumerate(found))

    DefaultMetadataManager._all_gather_pickled_data = gather
    second_format._async_save_config = second_format._sync_save_config
    storage = LocalFileSystemStorageConfig(use_direct_io=False)
    manager = second_format.TorchCheckpointingManager
    manager.__init__ = functools.partialmethod(manager.__init__, storage_config=storage)


@pytest.mark.parametrize("manager", [DCP, SECOND], ids=["dcp", "torch_checkpointing"])
def test_it_resumes_what_the_stock_managers_wrote(manager, first, train, tmp_path):
    source, expected = first
    train(tmp_path, manager=manager, edit=second_format_on_a_cpu)
    marker = ".metadata" if manager is DCP else "metadata.pkl"
    (tmp_path / STOCK / "step-6" / marker).unlink()  # So a killed save leaves it.
    fmesh.save(tmp_path / OWN / "step-1", "older, and no state of a run")
    with pytest.raises(AssertionError, match="for 2 data-parallel ranks, and there are now 1"):
        train(tmp_path, ALONE)
    assert train(tmp_path, ALONE, load_only=True, **WITHOUT_LOADER).keys() == {4, 5, 6}
    assert train(tmp_path, FSDP_TP, load_only=True) == pytest.approx(after(3, expected), rel=1e-5)
    assert train(tmp_path) == after(3, expected)
    assert_same(tmp_path / OWN / "step-6", source / "ours" / OWN / "step-6")


def test_the_documented_way_back_to_stock_torchtitan(train, tmp_path, monkeypatch):
    again = functools.partial(train, tmp_path / "outputs", streaming=True, edit=with_ema)
    expected = again()
    fmesh.delete(tmp_path / "outputs" / OWN / "step-6")
    (code,) = [code for _, code in blocks(ROOT / "docs/reference/frameworks.md", "text") if "checkpoint-fmesh" in code]
    monkeypatch.chdir(tmp_path)
    alone(lambda: exec(code, {"fmesh": fmesh}))
    assert again(manager=DCP) == after(3, expected)
    assert again() == {}  # The stock run's step 6 is now the newest.


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"enable_first_step_checkpoint": True, "async_mode": "disabled"}, [1, 3, 6]),
        ({"interval": 1, "keep_latest_k": 2, "purge_exempt": Function.Config(fn=lambda step: step == 2)}, [2, 5, 6]),
        ({"interval": 2, "keep_latest_k": 0}, [2, 4, 6]),
        ({"load_only": True}, []),
    ],
)
def test_the_options_choose_the_steps(options, steps, train, tmp_path):
    train(tmp_path, **options)
    assert steps_in(tmp_path / OWN) == steps and not (tmp_path / STOCK).exists()


def test_load_step_goes_back(first, train, tmp_path):
    source, expected = first
    shutil.copytree(source / "ours" / OWN, tmp_path / OWN)
    with pytest.raises(AssertionError, match="load_step is 2, but neither"):
        train(tmp_path, load_step=2)
    assert train(tmp_path, load_step=3, interval=4) == after(3, expected) and steps_in(tmp_path / OWN) == [3, 4, 6]
    with pytest.raises(AssertionError, match="load_step is 3, but .* has step 6"):
        train(source / "stock", load_step=3)
    assert train(source / "stock", load_step=3, load_only=True) == after(3, expected)


@pytest.mark.parametrize("in_hf", [False, True], ids=["torch", "hf"])
def test_the_last_export_is_the_stock_one_and_starts_a_new_run(in_hf, train, tmp_path):
    options = {"last_save_model_only": True, "export_dtype": "bfloat16", "last_save_in_hf": in_hf}
    train(tmp_path / "stock", manager=DCP, **options)
    train(tmp_path / "ours", **options)
    assert_same(export := tmp_path / "ours" / STOCK / "step-6", tmp_path / "stock" / STOCK / "step-6")
    shutil.rmtree(export)  # So a kill before the export leaves it.
    assert train(tmp_path / "ours", **options) == {}
    assert_same(export, tmp_path / "stock" / STOCK / "step-6")
    with pytest.raises(AssertionError, match="step-6 has only the model"):
        train(tmp_path / "stock")

    initial = {"initial_load_path": str(export), "initial_load_in_hf": in_hf, "load_only": True}
    assert train(tmp_path / "new", **initial) == train(tmp_path / "new", manager=DCP, **initial)


def test_initial_load_path_takes_a_step_of_ours(first, train, tmp_path):
    source, expected = first
    ours, theirs = str(source / "ours" / OWN / "step-3"), str(source / "stock" / STOCK / "step-3")
    again = functools.partial(train, tmp_path, load_only=True)
    assert again(initial_load_path=ours, initial_load_model_only=False) == after(3, expected)
    assert again(initial_load_path=ours) == again(manager=DCP, initial_load_path=theirs)


def test_a_run_starts_from_a_seed_checkpoint_as_the_stock_one_does(first, train, tmp_path):
    def seed(config):
        config.create_seed_checkpoint, config.debug.seed = True, 1

    train(tmp_path / "stock", ALONE, DCP, edit=seed)
    train(tmp_path / "ours", ALONE, edit=seed)
    expected = train(tmp_path / "stock", manager=DCP, load_only=True)
    assert train(tmp_path / "stock") == train(tmp_path / "ours") == expected != first[1]


def test_a_state_that_was_not_saved_must_be_excluded(first, train, tmp_path):
    source, expected = first
    folder = with_step(source / "ours" / OWN, tmp_path)
    with pytest.raises(AssertionError, match=r"without \['ema'\], add that to checkpointer.exclude_from_loading"):
        train(folder, edit=with_ema)
    with pytest.raises(AssertionError, match=r"exclude_from_loading has \['emma'\]"):
        train(folder, exclude_from_loading=["emma"])
    assert train(folder, edit=with_ema, exclude_from_loading=["ema"]) == after(3, expected)


def fixed_batches(trainer):
    """Gives the tokens that torchtitan 0.3 was given as it wrote the fixtures."""

    def generator(loader):
        for batch in loader:
            tokens = torch.arange(64) * (trainer.engine.num_completed_steps + 1 + dist.get_rank() * 7) % 61
            yield dataclasses.replace(
                batch,
                input=tokens,
                labels=(tokens + 1) % 61,
                positions=torch.arange(64) % 32,
                padding_mask=torch.zeros(64, dtype=torch.bool),
                loss_token_counts=torch.full_like(batch.loss_token_counts, 64),
                routing_token_counts=torch.full_like(batch.routing_token_counts, 64),
            )

    trainer.microbatch_generator = generator


def balanced_as_in_0_3(config):
    for _, moe, _, _ in config.model.traverse(MoE.Config):
        moe.load_balance_coeff, moe.router.aux_loss = 1e-3, None


@pytest.mark.parametrize(
    ("model", "layout", "losses", "tolerance"),
    [
        # The example of fmesh 0.1.0 wrote this one, in the stock folder.
        ("llama", FSDP, {4: 3.8188695907592773, 5: 3.7187037467956543, 6: 3.6532599925994873}, 1e-6),
        # Its last version wrote this one, in the "-fmesh" folder. The experts compute in bfloat16.
        ("moe", FSDP_EP, {4: 3.6998519897460938, 5: 3.6070737838745117, 6: 3.542530059814453}, 1e-4),
    ],
    ids=["llama", "moe"],
)
def test_the_steps_of_the_example_go_on_with_the_losses_of_torchtitan_0_3(
    model, layout, losses, tolerance, train, tmp_path
):
    shutil.copytree(ROOT / "tests" / "fixtures" / "titan-example" / model, tmp_path, dirs_exist_ok=True)
    again = functools.partial(train, tmp_path, layout, model=model, hook=fixed_batches, edit=balanced_as_in_0_3)
    with pytest.raises(AssertionError, match="torchtitan 0.3's loader.*exclude_from_loading"):
        again()
    if model == "moe":
        with pytest.raises(AssertionError, match="load_balance_coeff"):
            again(edit=None, **WITHOUT_LOADER)
    else:
        assert train(tmp_path, PP, load_only=True, **WITHOUT_LOADER).keys() == {4, 5, 6}
    assert again(**WITHOUT_LOADER) == pytest.approx(losses, rel=tolerance)
    assert again() == {}


STORED_LOSSES = {4: 3.8592, 5: 3.8196, 6: 3.74937}
"""The later losses of the unbroken run that tests/fixtures/titan is from."""


def test_a_stored_step_goes_on_with_its_data_its_average_and_its_generators(train, tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "titan", tmp_path, dirs_exist_ok=True)
    assert train(tmp_path, edit=with_ema, hook=with_dropout) == pytest.approx(STORED_LOSSES, rel=1e-4)


def test_an_option_that_is_not_followed_is_refused_by_name():
    later = dataclasses.make_dataclass("Later", [("keep_best", int, 0)], bases=(OURS,), kw_only=True, slots=True)
    assert later(keep_latest_k=1).keep_latest_k == 1
    assert "cannot follow checkpointer.keep_best=2" in message_of(ValueError, later, keep_best=2)
    assert "keep_latest_k" in message_of(ValueError, OURS, keep_latest_k=-1)
    assert "comm.backend" in alone(lambda: start_fake(2) or message_of(ValueError, OURS().build, model_parts=[]))


def test_the_private_names_of_torchtitan_that_we_rely_on():
    expected = {
        "_save": ["curr_step", "last_step"],
        "_should_save": ["curr_step", "last_step"],
        "_save_last_step": ["curr_step"],
        "_is_valid_checkpoint": ["checkpoint_dir"],
        "_wait_for_saving": [],
        "_close": [],
    }
    for name, parameters in expected.items():
        assert list(inspect.signature(getattr(stock.CheckpointManager, name)).parameters)[1:] == parameters
    reading = inspect.signature(second_format.TorchCheckpointingManager._load_checkpoint)
    assert list(reading.parameters)[1:] == ["states", "checkpoint_id", "from_hf", "from_quantized"]
    for public, private in {"save": "_save", "close": "_close", "maybe_wait_for_saving": "_wait_for_saving"}.items():
        getattr(stock.CheckpointManager, public)(manager := mock.Mock(), *[1] * (public == "save"))
        getattr(manager, private).assert_called_once()


def test_torchtitans_from_hf_runs_unchanged_on_a_lazy_tree(tmp_path):
    def job(backend):
        config = titan.tiny_config("llama", tmp_path, ALONE).model
        with torch.device("meta"):
            model = config.build()
        adapter = type(model).state_dict_adapter_cls(config, None)
        torch.manual_seed(0)
        expected = {name: torch.randn(each.shape) for name, each in model.state_dict().items()}
        fmesh.save(tmp_path / "hf", adapter.to_hf(expected), backend)
        model.to_empty(device="cpu")
        fmesh.restore_into(adapter.from_hf(fmesh.load(tmp_path / "hf", lazy=True)), model, backend)
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)

    bound_run(2, job)
