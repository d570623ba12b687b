"""Stops training, resumes it in another job with one `bind`, and checks that no bit of the loss changes.

python examples/resume.py                           # starts 4 CPU ranks
torchrun --nproc-per-node 4 examples/resume.py      # on GPUs, where there is one for each rank
"""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import fmesh

from common import in_new_process, launch, sequence, train_step, transformer

STEPS, STOP = 10, 5


def mesh_shape() -> tuple[int, int]:
    world_size = int(os.environ["WORLD_SIZE"])
    return (world_size, 1) if world_size % 2 else (world_size // 2, 2)


def build(dp: DeviceMesh, tp: DeviceMesh, seed: int = 0) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    model = transformer(dp, tp, seed=seed)
    # torch's foreach kernels cannot mix parameters on (dp,) with those on (dp, tp).
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, dp: DeviceMesh, steps: range) -> list[float]:
    losses = []
    for step in steps:
        first = (step * dp.size() + dp.get_local_rank()) * 8
        losses.append(train_step(model, optimizer, torch.stack([sequence(first + i) for i in range(8)]), dp))
    return losses


def uninterrupted(device_type: str) -> list[float]:
    """The reference: torch's own mesh, and no fmesh."""
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    mesh = init_device_mesh(device_type, mesh_shape(), mesh_dim_names=("dp", "tp"))
    losses = train(*build(mesh["dp"], mesh["tp"]), mesh["dp"], range(STEPS))
    dist.barrier()
    dist.destroy_process_group()
    return losses


def first_job(device_type: str, folder: Path) -> list[float]:
    mesh = fmesh.make_mesh(mesh_shape(), ("dp", "tp"))
    with fmesh.Backend(device_type) as backend:
        bound = fmesh.bind(mesh, backend)
        model, optimizer = build(bound["dp"].device_mesh, bound["tp"].device_mesh)
        losses = train(model, optimizer, bound["dp"].device_mesh, range(STOP))
        state = {"mesh": bound, "step": STOP, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(fmesh.unbind(state), folder / f"rank{backend.rank}.pt")
        return losses


def second_job(device_type: str, folder: Path) -> list[float]:
    with fmesh.Backend(device_type) as backend:
        # These take the names that a pickled DeviceMesh would look for.
        for rank in range(backend.world_size):
            dist.new_group(sorted({rank, backend.world_size - 1 - rank}))

        state = fmesh.bind(torch.load(folder / f"rank{backend.rank}.pt", weights_only=True), backend)

        bound = state["mesh"]
        model, optimizer = build(bound["dp"].device_mesh, bound["tp"].device_mesh, seed=1)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        return train(model, optimizer, bound["dp"].device_mesh, range(state["step"], STEPS))


def main(device_type: str) -> bool:
    expected = in_new_process(uninterrupted, device_type)
    with tempfile.TemporaryDirectory() as folder:
        found = in_new_process(first_job, device_type, Path(folder))
        found += in_new_process(second_job, device_type, Path(folder))
    if os.environ["RANK"] == "0":
        print(f"FSDP2 + TP on a {mesh_shape()} mesh, {device_type}\nstep  torch, uninterrupted  fmesh")
        for step, (theirs, ours) in enumerate(zip(expected, found, strict=True)):
            print(f"{step:4}  {theirs:<20.9f}  {ours:.9f}{'  <- resumed in a new job' if step == STOP else ''}")
        print("The losses are bit-equal." if found == expected else "The losses DIFFER.", flush=True)
    return found == expected


if __name__ == "__main__":
    raise SystemExit(0 if launch(main, 4) else 1)
