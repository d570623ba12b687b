"""What `fmesh.optimizer_state` gave until it was removed, and how tests/fixtures/optimizer-state was written with it.

PYTHONPATH=<its src> python tests/support/optimizer_states.py second-release    # a fixture is never rewritten
"""

import sys
from pathlib import Path

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import fmesh

from harness import bound_run
from models import MLP, parallel, train

FOLDER = Path(__file__).parents[1] / "fixtures" / "optimizer-state"
STEPS = 2


def as_released(model, optimizer):
    """Returns what `fmesh.optimizer_state(model, optimizer)` did."""
    options = {
        parameter: {key: value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    return {
        name: {"shape": tuple(each.shape), "state": dict(optimizer.state.get(each, {})), "options": options.get(each)}
        for name, each in model.named_parameters()
    }


def grouped(model, rates=(0.05, 0.02)):
    """Returns an AdamW with a group for each layer. It lacks `up.bias`, which is frozen."""
    model.up.bias.requires_grad_(False)
    groups = [{"params": [model.up.weight], "lr": rates[0]}, {"params": model.down.parameters(), "lr": rates[1]}]
    return torch.optim.AdamW(groups, foreach=False)


def write(backend):
    folder, part = FOLDER / sys.argv[1], (backend.rank, backend.world_size)
    mesh = fmesh.bind(fmesh.make_mesh((2,), ("dp",)), backend).device_mesh

    optimizer = grouped(model := MLP())
    model = DistributedDataParallel(model)
    train(model, range(STEPS), optimizer=optimizer, part=part)
    model = torch.compile(model)
    state = {"model": model.state_dict(), "optimizer": fmesh.optimizer_state(model, optimizer)}
    fmesh.save(folder / "wrapped", state, backend)

    model = MLP()
    model.down = checkpoint_wrapper(model.down)
    optimizer = grouped(parallel(model, mesh))
    train(model, range(STEPS), optimizer=optimizer, part=part)
    state = {"model": model.state_dict(), "optimizer": fmesh.optimizer_state(model, optimizer)}
    fmesh.save(folder / "sharded", state, backend)
    fmesh.save(folder / "sharded-alone", state["optimizer"], backend)


if __name__ == "__main__":
    bound_run(2, write)
