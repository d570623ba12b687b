"""A run to copy. It resumes on any number of ranks, saves in the background and keeps three steps.

When any one rank gets SIGTERM, all save and stop. Run it again, and it goes on.

python examples/train.py my-run --ranks 4             # starts CPU ranks; any number that divides the batch
torchrun --nproc-per-node 4 examples/train.py my-run  # on GPUs, where there is one for each rank
"""

import argparse
import logging
import signal
from typing import Any

import torch
from torch.utils.data import DataLoader

import fmesh

from common import Sequences, launch, train_step, transformer


def main(device_type: str, root: str, steps: int, save_every: int, local: str | None = None) -> None:
    with fmesh.Backend(device_type) as backend:
        logging.basicConfig(level=logging.INFO if backend.rank == 0 else logging.ERROR, format="%(message)s")
        bound = fmesh.bind(fmesh.make_mesh((backend.world_size,), ("dp",)), backend)
        model = transformer(bound.device_mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.97)
        run: dict[str, Any] = {"model": model, "optimizer": optimizer, "lr": scheduler, "step": 0}

        series = fmesh.Series(root, keep=fmesh.Keep(last=3), local=local)
        series.resume(run, backend)

        data = Sequences()
        indices = fmesh.batches(len(data), 24, bound["dp"], start=run["step"], seed=0)
        with fmesh.Trigger(backend, steps=save_every, signals=[signal.SIGTERM]) as trigger:
            loader = iter(DataLoader(data, batch_sampler=indices, generator=torch.Generator()))
            while run["step"] < steps and not trigger.stopping:
                loss = train_step(model, optimizer, next(loader), bound.device_mesh)
                scheduler.step()
                run["step"] += 1
                logging.info("step %d: loss %.9f", run["step"], loss)
                if (is_due := trigger.is_due(run["step"])) or local:
                    series.save_async(run["step"], run, backend, metrics={"loss": loss}, durable=is_due)
            if not trigger.stopping:  # A restart may have found the last step on the hosts alone, and trained nothing.
                series.save(run["step"], run, backend)
    # Closing the Backend has waited for the last save, and would have raised its failure.
    logging.info("%s at step %d.", "Stopped" if run["step"] < steps else "Finished", run["step"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", help="the directory for the checkpoints")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--local-folder", help="a folder on each host, such as /dev/shm/my-run, that gets every step")
    parser.add_argument("--ranks", type=int, default=4, help="ignored under torchrun")
    given = parser.parse_args()
    launch(main, given.ranks, given.root, given.steps, given.save_every, given.local_folder)
