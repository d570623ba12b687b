"""A small run with every kind of state, in several parallel forms."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fmesh

WORDS, WIDTH, BATCH = 11, 6, 12


def _split(module, state, prefix, _):
    state[f"{prefix}gate"], state[f"{prefix}value"] = (each * 2 for each in state.pop(f"{prefix}fused").chunk(2, 1))


def _fuse(module, state, prefix, *_):
    state[f"{prefix}fused"] = torch.cat([state.pop(f"{prefix}gate"), state.pop(f"{prefix}value")], 1) / 2


class Block(nn.Module):
    """Its state dict has copies in place of one weight, and extra state that grows."""

    def __init__(self):
        super().__init__()
        self.fused = nn.Parameter(torch.randn(WIDTH, 2 * WIDTH) / 3)
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)
        self.history = torch.zeros(0, dtype=torch.uint8)
        self.register_state_dict_post_hook(_split)
        self.register_load_state_dict_pre_hook(_fuse)

    def forward(self, x):
        gate, value = (x @ self.fused).chunk(2, -1)
        return x + self.down(self.up(gate.sigmoid() * value).tanh()) / (1 + len(self.history))

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Loader:
    """Its state is empty until it has been used."""

    def __init__(self):
        self.seen = []

    def next(self):
        self.seen.append(len(self.seen))
        return torch.randint(WORDS, (BATCH,), generator=torch.Generator().manual_seed(sum(self.seen)))

    def state_dict(self):
        return {"seen": self.seen} if self.seen else {}

    def load_state_dict(self, state):
        self.seen = state.get("seen", [])


def make_run(backend, shape=None, *, seed=0, device="cpu", wrap=()):
    """`shape` is (dp, tp). `wrap` has any of "checkpoint", "compile" and "ddp"."""
    with torch.device(device):
        model = Net(seed)
    blocks = list(model.blocks)
    bound = shape and fmesh.bind(fmesh.make_mesh(shape, ("dp", "tp")), backend)
    for number, block in enumerate(blocks):
        block.history = torch.zeros(0, dtype=torch.uint8)
        if bound and shape[1] > 1:
            parallelize_module(block, bound["tp"].device_mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if "checkpoint" in wrap:
            model.blocks[number] = checkpoint_wrapper(model.blocks[number])
        if "compile" in wrap:
            model.blocks[number] = torch.compile(model.blocks[number], backend="eager")
    if "ddp" in wrap:
        model = nn.parallel.DistributedDataParallel(model)
    elif bound:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=bound["dp"].device_mesh)
    matrices = [each for each in model.parameters() if each.ndim > 1]
    adam = torch.optim.AdamW(matrices, lr=0.05, foreach=False)
    sgd = torch.optim.SGD([each for each in model.parameters() if each.ndim == 1], 0.1, 0.9, foreach=False)
    run = {
        "optimizers": fmesh.merged(adam, sgd),
        "model": model,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(adam, [1, 4], 0.5),
        "scaler": torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2),
        "data": Loader(),
        "noise": torch.Generator().manual_seed(seed),
        "step": 0,
    }
    part = (bound.axis_index("dp"), shape[0]) if bound else (0, 1)

    def train(until):
        losses = []
        with torch.compiler.set_stance("force_eager"):
            while run["step"] < until:
                losses.append(_step(run, blocks, (adam, sgd), part))
        return losses

    return run, train


def _step(run, blocks, optimizers, part):
    device = next(run["model"].parameters()).device
    tokens, weights = run["data"].next(), torch.rand(BATCH, generator=run["noise"])
    tokens, weights = (each.chunk(part[1])[part[0]].to(device) for each in (tokens, weights))
    loss = (nn.functional.cross_entropy(run["model"](tokens), (tokens + 1) % WORDS, reduction="none") * weights).mean()
    scaler = run["scaler"]
    (loss * scaler.get_scale()).backward()
    scaler.scale(torch.zeros(()))
    scaler.update(scaler.get_scale() / 2)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    run["scheduler"].step()
    for block in blocks:
        block.history = torch.cat([block.history, torch.ones(1, dtype=torch.uint8)])
    run["step"] += 1
    total = loss.detach().clone()
    if part[1] > 1:
        dist.all_reduce(total)
        total /= dist.get_world_size()
    return total.item()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def peak_bytes(call):
    """Of the memory that torch allocates during the call, from its profiler's record of each allocation."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(torch.tensor([0, *(event.nbytes() for event in events if event.name() == "[memory]")]).cumsum(0).max())
