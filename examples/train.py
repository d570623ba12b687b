"""A run to copy. It resumes from its latest step on any number of ranks, saves in the background and keeps three.

When any one rank gets SIGTERM, all save and stop. Run it again, and it goes on.

python examples/train.py my-run --ranks 4             # starts CPU ranks; any number that divides the batch
torchrun --nproc-per-node 4 examples/train.py my-run  # on GPUs, where there is one for each rank
"""

import argparse
import logging
import signal
import threading
from typing import Any

import torch
import torch.distributed as dist

import fmesh

from common import launch, sequence, train_step, transformer

BATCH = 24


def resume(series: fmesh.Series, run: dict[str, Any], backend: fmesh.Backend) -> bool:
    """Restores the newest step that is not damaged. Returns whether there are later ones."""
    steps = series.list(backend)
    for saved in reversed(steps):
        try:
            fmesh.restore_into(saved.path, run, backend)
            return saved != steps[-1]
        except fmesh.CheckpointDamaged as damage:  # A file that is merely missing is another error, and stops the run.
            if saved == steps[0]:
                raise
            logging.warning("falling back from step %d: %s", saved.step, damage)
    return False


def on_any_rank(flag: bool, device: torch.device) -> bool:
    count = torch.tensor([int(flag)], device=device)
    dist.all_reduce(count)
    return bool(count)


def main(device_type: str, root: str, steps: int, save_every: int) -> None:
    # The handler only sets a flag. A save is collective, so all ranks must come to it at the same step.
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())

    with fmesh.Backend(device_type) as backend:
        logging.basicConfig(level=logging.INFO if backend.rank == 0 else logging.ERROR, format="%(message)s")
        if BATCH % backend.world_size:
            raise SystemExit(f"The number of ranks must divide the batch of {BATCH}.")
        bound = fmesh.bind(fmesh.make_mesh((backend.world_size,), ("dp",)), backend)
        model = transformer(bound.device_mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.97)
        # Every rank draws the whole batch and takes its slice, so the data does not depend on the number of ranks.
        sampler = torch.Generator().manual_seed(0)
        run: dict[str, Any] = {"model": model, "optimizer": optimizer, "lr": scheduler, "data": sampler, "step": 0}

        series = fmesh.Series(root, keep=fmesh.Keep(last=3))
        fell_back = resume(series, run, backend)

        stop = False
        while run["step"] < steps and not stop:
            seeds = torch.randint(1 << 30, (BATCH,), generator=sampler).chunk(backend.world_size)
            tokens = torch.stack([sequence(int(seed)) for seed in seeds[bound.axis_index("dp")]])
            loss = train_step(model, optimizer, tokens, bound.device_mesh)
            scheduler.step()
            run["step"] += 1
            logging.info("step %d: loss %.9f", run["step"], loss)

            stop = on_any_rank(told_to_stop.is_set(), backend.device)
            if stop or run["step"] % save_every == 0 or run["step"] == steps:
                series.save_async(run["step"], run, backend, metrics={"loss": loss}, rewind=fell_back)
                fell_back = False
    # Closing the Backend has waited for the last save, and would have raised its failure.
    logging.info("%s at step %d.", "Stopped" if stop else "Finished", run["step"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", help="the directory for the checkpoints")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--ranks", type=int, default=4, help="ignored under torchrun")
    given = parser.parse_args()
    launch(main, given.ranks, given.root, given.steps, given.save_every)
