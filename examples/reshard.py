"""Trains on 4 ranks, resumes on 2 from the same checkpoint, and checks the losses against one unbroken run.

python examples/reshard.py      # starts its own CPU ranks
"""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch

import fmesh

from common import launch, sequence, train_step, transformer

STEPS, STOP = 10, 5


class Loader:
    """One data-parallel rank's stream of batches. Its state is a cursor and a random generator."""

    def __init__(self, index: int) -> None:
        self.cursor, self.generator = 0, torch.Generator().manual_seed(index)

    def next(self) -> torch.Tensor:
        self.cursor += 1
        seeds = torch.randint(10_000, (8,), generator=self.generator).tolist()
        return torch.stack([sequence(self.cursor + seed) for seed in seeds])

    def state_dict(self) -> dict[str, Any]:
        return {"cursor": self.cursor, "rng": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cursor = state["cursor"]
        self.generator.set_state(state["rng"])


def job(device_type: str, folder: Path, resumes: bool) -> list[float]:
    with fmesh.Backend(device_type) as backend:
        mesh = fmesh.make_mesh((2, -1), ("dp", "tp"), ranks=range(backend.world_size))
        bound = fmesh.bind(mesh, backend)
        dp = bound["dp"].device_mesh
        model = transformer(dp, bound["tp"].device_mesh if mesh.shape["tp"] > 1 else None, seed=int(resumes))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
        loader = Loader(dp.get_local_rank())
        run: dict[str, Any] = {
            "model": model,
            "optimizer": optimizer,
            "data": fmesh.PerRank(loader, over=mesh["dp"]),  # Both jobs have two data-parallel ranks.
            "step": 0,
        }
        if resumes:
            fmesh.restore_into(folder, run, backend)

        losses = []
        while run["step"] < STEPS:
            if run["step"] == STOP and not resumes:
                fmesh.save(folder, run, backend)
            losses.append(train_step(model, optimizer, loader.next(), dp))
            run["step"] += 1
        return losses


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        unbroken = launch(job, 4, Path(folder), False)
        resumed = launch(job, 2, Path(folder), True)
    print("step  4 ranks, FSDP2 + TP  2 ranks, FSDP2")
    for step, loss in enumerate(unbroken):
        print(f"{step:4}  {loss:<19.6f}  {f'{resumed[step - STOP]:.6f}' if step >= STOP else ''}".rstrip())
    # Tensor parallelism adds in another order, so the last bits may differ.
    agree = all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(unbroken[STOP:], resumed, strict=True))
    print("The losses agree." if agree else "The losses DIFFER.")
    return agree


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
