"""A training step under FSDP2 + TP on a 2 x 2 mesh of gloo ranks: on our mesh, and on torch's."""

import logging
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fmesh

from measure import duration, heading, row

# isort: split
from harness import bound_run
from models import MLP, adamw, parallel, train

STEPS = 600


def job(backend):
    theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    bound = fmesh.bind(fmesh.make_mesh((2, 2), ("dp", "tp")), backend)
    # The model is tiny, so that any cost of the mesh is as large a share as it can be.
    models = [
        parallel(MLP(), bound["dp"].device_mesh, bound["tp"].device_mesh),
        parallel(MLP(), theirs["dp"], theirs["tp"]),
    ]
    optimizers, losses = list(map(adamw, models)), [[], []]
    seconds = torch.zeros(2, 2, STEPS, dtype=torch.float64)
    for step in range(STEPS):
        for side in (step % 2, 1 - step % 2):
            dist.barrier()
            wall, cpu = time.perf_counter(), time.process_time()
            losses[side] += train(models[side], [step], part=(backend.rank // 2, 2), optimizer=optimizers[side])
            seconds[0, side, step] = (time.perf_counter() - wall) / backend.world_size
            seconds[1, side, step] = time.process_time() - cpu
    assert losses[0] == losses[1]
    dist.all_reduce(seconds)
    return [[statistics.median(side) for side in clock] for clock in seconds.tolist()]


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # DTensor advises a flattened mesh, on both sides.
    heading("Median step", "On our mesh", "On torch's", "Ratio")
    for name, (ours, theirs) in zip(["wall time", "CPU time"], bound_run(4, job, limit=900)[0], strict=True):
        row(name, duration(ours), duration(theirs), f"{ours / theirs:.3f}")
