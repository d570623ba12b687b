"""From a folder to an FSDP2 model on four real gloo ranks: `load_pretrained`, beside `from_pretrained` and sharding."""

import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # The forks share this import, which both sides would otherwise time.
import transformers

from fmesh.integrations.transformers import load_pretrained

from measure import duration, heading, row

# isort: split
from architectures import fsdp2, on_meta
from harness import alone, bound_run

RANKS, ROUNDS = 4, 2
SIZES = {"vocab_size": 32000, "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 16}
CONFIGS = {
    "Llama": (transformers.LlamaForCausalLM, {"intermediate_size": 4096}),
    "Mixtral": (transformers.MixtralForCausalLM, {"intermediate_size": 512, "num_local_experts": 8}),
}


def write(cls, settings, folder):
    model = on_meta(cls, cls.config_class(**SIZES, **settings), torch.bfloat16).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.fill_(0.5)
    model.save_pretrained(folder)


def ours(cls, folder, dtype, backend):
    model = fsdp2(on_meta(cls, cls.config_class.from_pretrained(folder), dtype), backend)
    load_pretrained(folder, model, backend)
    return model


def theirs(cls, folder, dtype, backend):
    return fsdp2(cls.from_pretrained(folder, dtype=dtype), backend)


def resident(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def measured(load, *arguments):
    """The CPU time of all ranks, and the most that one rank's resident memory grew. Each run has new processes."""

    def job(backend):
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before, start = resident("VmRSS"), time.process_time()
        model = load(*arguments, backend)
        figures = time.process_time() - start, resident("VmHWM") - before
        assert all(each.to_local().eq(0.5).all() for each in model.parameters())
        return figures

    seconds, peaks = zip(*bound_run(RANKS, job, limit=900), strict=True)
    return sum(seconds), max(peaks)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    heading(
        "bfloat16 files", "fmesh, CPU time", "from_pretrained", "Speed-up", "fmesh, peak", "from_pretrained", "Less"
    )
    for title, (cls, settings) in CONFIGS.items():
        with tempfile.TemporaryDirectory() as name:
            alone(lambda c=cls, s=settings: write(c, s, name), limit=900)
            size = (Path(name) / "model.safetensors").stat().st_size
            for dtype in (torch.bfloat16, torch.float32):
                runs = [[measured(load, cls, name, dtype) for load in (ours, theirs)] for _ in range(ROUNDS)]
                (our_time, our_peak), (their_time, peak) = (
                    map(min, zip(*side, strict=True)) for side in zip(*runs, strict=True)
                )
                row(
                    f"{title}, {size / 1e6:.0f} MB, into {str(dtype).removeprefix('torch.')}",
                    *(duration(our_time), duration(their_time), f"{their_time / our_time:.2f}x"),
                    *(f"{our_peak / 1e6:,.0f} MB", f"{peak / 1e6:,.0f} MB", f"{peak / our_peak:.1f}x"),
                )
