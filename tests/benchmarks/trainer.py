"""Checkpoints inside transformers' Trainer: `TrainerMixin` beside the stock Trainer, in time and in peak memory.

Each figure is the slowest rank's. Memory is how far a rank's resident set grows during the work, summed over the ranks.
"""

import contextlib
import ctypes
import datetime
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState

import fmesh
from fmesh.integrations.transformers import TrainerMixin

import measure
from harness import run

CONFIG = transformers.LlamaConfig(
    vocab_size=16_000, hidden_size=512, intermediate_size=1536, num_hidden_layers=8, num_attention_heads=8
)
SAMPLES = [{"input_ids": torch.arange(8) + n, "labels": torch.arange(8) + n} for n in range(16)]
ROUNDS = int(os.environ.get("ROUNDS", 3))
LONG = datetime.timedelta(minutes=5)
WORK = {"stall": "stall of a save", "last": "whole save", "flushed": "whole save and fsync", "resume": "resume"}


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def start_measuring():
    """Returns a function that gives the seconds since now, and by how much the resident set has been larger."""
    ctypes.CDLL(None).malloc_trim(0)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before, start = resident("VmRSS"), time.perf_counter()
    return lambda: (time.perf_counter() - start, resident("VmHWM") - before)


def make(is_ours, layout, out, figures):
    class Measured(*([TrainerMixin] if is_ours else []), transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            if layout == "FSDP2":  # accelerate turns it on by itself only for an accelerator.
                state, self.is_fsdp_enabled = self.accelerator.state, True
                PartialState().distributed_type = state.distributed_type = DistributedType.FSDP
                state.fsdp_plugin = FullyShardedDataParallelPlugin(
                    fsdp_version=2,
                    auto_wrap_policy="transformer_based_wrap",
                    cpu_ram_efficient_loading=False,
                    state_dict_type="SHARDED_STATE_DICT",
                )
                state.parallelism_config = ParallelismConfig(dp_shard_size=self.args.world_size)
                state.device_mesh = state.parallelism_config.get_device_mesh("cpu")

        def _save_checkpoint(self, *args):
            """Step 1 takes the memory for the copy, step 2 reuses it, and step 3 is not in the background."""
            since = start_measuring()
            super()._save_checkpoint(*args)
            stall = since()[0]
            if is_ours:
                self._fmesh_current.folder.wait()
            figures[self.state.global_step] = (stall, *since())
            if self.state.global_step == 3 and not is_ours:
                flush(Path(out, "checkpoint-3"))
                figures["flushed"] = since()

    torch.manual_seed(0)
    options = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "per_device_train_batch_size": 1}
    options["ddp_find_unused_parameters"] = False
    args = transformers.TrainingArguments(out, max_steps=3, save_steps=1, save_total_limit=1, **options)
    trainer = Measured(transformers.LlamaForCausalLM(CONFIG), args, train_dataset=SAMPLES)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def flush(folder):
    """Makes the stock Trainer's files as safe against a crash of the host as fmesh's are."""
    for file in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            os.fsync(descriptor := os.open(file, os.O_RDONLY))
            os.close(descriptor)


def total(model):
    return sum(float(getattr(each, "to_local", each.detach)().detach().double().sum()) for each in model.parameters())


def saving(is_ours, layout, out):
    trainer = make(is_ours, layout, out, figures := {})
    trainer.train()
    found = {"stall": (figures[2][0], figures[1][2]), "last": figures[3][1:], "total": total(trainer.model)}
    return found | {"flushed": figures.get("flushed", found["last"])}


def resuming(is_ours, layout, out):
    class Begun(transformers.TrainerCallback):
        def on_train_begin(self, *args, **options):
            found["resume"] = since()

    trainer, found = make(is_ours, layout, out, {}), {}
    trainer.add_callback(Begun())
    since = start_measuring()
    trainer.train(True)
    return found | {"total": total(trainer.model)}


def on_ranks(count, job, *args):
    def with_variables(rank):
        if count > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
            os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        return job(*args)

    return run(count, with_variables, backend="gloo" if count > 1 else None, limit=600, timeout=LONG)


def figures_of(is_ours, layout, ranks):
    out = tempfile.mkdtemp()
    try:
        saved, resumed = on_ranks(ranks, saving, is_ours, layout, out), on_ranks(ranks, resuming, is_ours, layout, out)
        assert [each["total"] for each in saved] == [each["total"] for each in resumed]
        assert not is_ours or fmesh.Series(Path(out, "_fmesh")).latest().step == 3
    finally:
        shutil.rmtree(out)
    found = [first | second for first, second in zip(saved, resumed, strict=True)]
    return {work: (max(each[work][0] for each in found), sum(each[work][1] for each in found)) for work in WORK}


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    measure.heading("Work", "fmesh", "Stock", "Speed-up", "fmesh's memory", "Stock's")
    for layout, ranks in [("one process", 1), ("DDP", 2), ("FSDP2", 2)]:
        rounds = [[figures_of(is_ours, layout, ranks) for is_ours in (True, False)] for _ in range(ROUNDS)]
        for work, words in WORK.items():
            (ours, our_memory), (stock, memory) = [min(each[side][work] for each in rounds) for side in (0, 1)]
            times = measure.duration(ours), measure.duration(stock), f"{stock / ours:.2f}x"
            measure.row(f"{words}, {layout}", *times, f"{our_memory / 1e6:,.0f} MB", f"{memory / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
