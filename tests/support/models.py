"""A small model, its parallel forms, and the single-process run that they must match."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

BATCH = 12


class MLP(nn.Module):
    def __init__(self, seed=0, hidden=8):
        super().__init__()
        torch.manual_seed(seed)
        self.up, self.down = nn.Linear(5, hidden), nn.Linear(hidden, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def parallel(model, dp=None, tp=None):
    if tp is not None:
        parallelize_module(model, tp, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if dp is not None:
        fully_shard(model, mesh=dp)
    return model


def batch(step):
    x = torch.randn(BATCH, 5, generator=torch.Generator().manual_seed(step))
    return x, x.flip(1).sin()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, foreach=False)


def train(model, steps=range(3), *, part=(0, 1), optimizer=None, scheduler=None, device="cpu"):
    """The loss over the whole batch at each step. This rank computes slice `part[0]` of `part[1]`."""
    optimizer = optimizer or adamw(model)
    losses = []
    for step in steps:
        x, y = (each.chunk(part[1])[part[0]].to(device) for each in batch(step))
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=False)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        total = loss.detach().clone()
        if part[1] > 1:
            dist.all_reduce(total)
            total /= dist.get_world_size()
        losses.append(total.item())
    return losses


def weights(model):
    return {
        name.removeprefix("module."): (p.full_tensor() if isinstance(p, DTensor) else p).detach().cpu()
        for name, p in model.named_parameters()
    }


def assert_like_one_process(model, losses):
    single = MLP()
    torch.testing.assert_close(losses, train(single), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(weights(model), weights(single), rtol=1e-4, atol=1e-5)
