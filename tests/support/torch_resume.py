"""A run that resumes with torch's own calls alone. As a script, it prints the losses that follow a checkpoint."""

import json
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from models import MLP, parallel, train


def start(kind, seed=0):
    """The first two groups have equal options until the scheduler parts them, after the save."""
    model = MLP(seed)
    if kind == "fsdp":
        parallel(model, init_device_mesh("cpu", (dist.get_world_size(),)))
    groups = [{"params": [model.down.weight]}, {"params": [model.up.weight]}]
    groups.append({"params": [model.up.bias, model.down.bias], "lr": 0.02, "weight_decay": 0})
    optimizer = torch.optim.AdamW(groups, lr=0.05, foreach=False)
    factors = [lambda step: 0.9**step, lambda step: 0.9**step if step < 3 else 0.1, lambda step: 0.8**step]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors)
    model = DistributedDataParallel(model) if kind == "ddp" else model
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def go_on(run, steps):
    part = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return train(run["model"], steps, part=part, optimizer=run["optimizer"], scheduler=run["scheduler"])


def resume(kind, **where):
    run = start(kind, seed=1)
    weights, moments = get_state_dict(run["model"], run["optimizer"])
    state = {"model": weights, "optimizer": moments, "scheduler": run["scheduler"], "step": 0}
    dcp.load(state, **where)
    set_state_dict(run["model"], run["optimizer"], model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return go_on(run, range(state["step"], 5))


if __name__ == "__main__":
    losses = resume("plain", checkpoint_id=sys.argv[1])
    print(json.dumps({"losses": losses, "has_fmesh": "fmesh" in sys.modules}))
