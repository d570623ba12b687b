"""What the examples share: a launcher for plain `python`, and a small transformer."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import Dataset

VOCABULARY, WIDTH, HEAD, LENGTH = 32, 32, 8, 16


def launch(main: Callable[..., Any], ranks: int, *args: Any) -> Any:
    """Runs `main(device_type, *args)` as this rank under torchrun, and otherwise on new CPU ranks on loopback.

    Returns this rank's result under torchrun, and otherwise rank 0's.
    """
    if "RANK" in os.environ:
        enough_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return main("cuda" if enough_gpus else "cpu", *args)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    # A fork leaves torch without its thread pool, and autograd's threads can crash as they race to make it again.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id="fmesh-example",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        rdzv_configs={"is_host": True},
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="fork" if sys.platform == "linux" else "spawn",  # A fork need not import torch again.
    )
    return elastic_launch(config, main)("cpu", *args)[0]


def _report(pipe: Any, job: Callable[..., Any], *args: Any) -> None:
    pipe.send(job(*args))


def in_new_process(job: Callable[..., Any], *args: Any) -> Any:
    """Runs this rank of a job in a process of its own, so that nothing outlives the job but its files."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" and "cuda" not in args else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(sender, job, *args))
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{job.__name__} failed with exit code {process.exitcode}")
    return receiver.recv()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm1(x)
        q, k, v = (each(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return torch.add(x, self.down(F.gelu(self.up(self.norm2(x)))))


def transformer(dp: DeviceMesh, tp: DeviceMesh | None = None, *, seed: int = 0) -> nn.Module:
    """Two blocks under FSDP2, and under tensor parallelism if there is a `tp` mesh."""
    torch.manual_seed(seed)
    blocks = [Block(), Block()]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Flatten(0, 1), nn.Linear(WIDTH, VOCABULARY))
    for block in blocks:
        if tp is not None:
            plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
            parallelize_module(block, tp, plan | {name: RowwiseParallel() for name in ("out", "down")})
        fully_shard(block, mesh=dp)
    fully_shard(model, mesh=dp)
    return model


def sequence(seed: int) -> torch.Tensor:
    """Tokens that count upward in steps of 1 to 3."""
    start, step = torch.randint(VOCABULARY, (2,), generator=torch.Generator().manual_seed(seed))
    return torch.remainder(start + (step % 3 + 1) * torch.arange(LENGTH + 1), VOCABULARY)


class Sequences(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> torch.Tensor:
        return sequence(index)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor, dp: DeviceMesh) -> float:
    """One step on this rank's tokens. Returns the mean loss over the data-parallel ranks."""
    tokens = tokens.to(dp.device_type)
    loss = F.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten())
    torch.autograd.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    total = loss.detach().clone()
    dist.all_reduce(total, group=dp.get_group())
    return total.item() / dp.size()
