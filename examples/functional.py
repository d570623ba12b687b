"""A small transformer in JAX's style: weights are a frozen value, and the model is a function of each rank's blocks.

python examples/functional.py      # starts its own CPU ranks

It trains on 2 x 2 ranks, saves, resumes on 1 x 4, and checks the losses against plain torch in one process. Every
matrix is split over both axes, so no rank ever holds a whole one.
"""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

import fmesh
from fmesh import P

from common import HEAD, VOCABULARY, WIDTH, launch, sequence

Axis = Literal["dp", "tp"]
Leaf = TypeVar("Leaf")

LAYERS, BATCH, STEPS, STOP = 2, 8, 10, 5


@dataclass(frozen=True)
class Layer(Generic[Leaf]):
    qkv: Leaf
    out: Leaf
    up: Leaf
    down: Leaf


@dataclass(frozen=True)
class Weights(Generic[Leaf]):
    embedding: Leaf
    layers: list[Layer[Leaf]]


@dataclass(frozen=True)
class State:
    weights: Weights[Tensor]
    momentum: Weights[Tensor]
    step: int


# Tensor parallelism splits the heads, the hidden width and the vocabulary. FSDP splits the other dim.
COLUMNS, ROWS = P("dp", "tp"), P("tp", "dp")
SPECS = Weights(ROWS, [Layer(P("dp", (3, "tp")), ROWS, COLUMNS, ROWS)] * LAYERS)


def initial_block(seed: int, box: tuple[slice, ...]) -> Tensor:
    """A box of a random matrix. Each element depends only on its place, so any mesh starts from the same weights."""
    rows, columns = (torch.arange(each.start, each.stop, dtype=torch.float64) for each in box)
    return (torch.sin(rows[:, None] * 12.9898 + columns * 78.233 + seed) * 43758.5453 % 1 - 0.5) / 3


def initial_state(make: Callable[[int, tuple[int, int], P], Tensor]) -> State:
    def layer(seed: int, specs: Layer[P]) -> Layer[Tensor]:
        return Layer(
            qkv=make(seed, (WIDTH, 3 * WIDTH), specs.qkv),
            out=make(seed + 1, (WIDTH, WIDTH), specs.out),
            up=make(seed + 2, (WIDTH, 4 * WIDTH), specs.up),
            down=make(seed + 3, (4 * WIDTH, WIDTH), specs.down),
        )

    layers = [layer(1 + 4 * number, specs) for number, specs in enumerate(SPECS.layers)]
    weights = Weights(make(0, (VOCABULARY, WIDTH), SPECS.embedding), layers)
    return State(weights, fmesh.tree.map(torch.zeros_like, weights), step=0)


def normed(x: Tensor) -> Tensor:
    return F.rms_norm(x, (WIDTH,))


def attention(qkv: Tensor) -> Tensor:
    q, k, v = (torch.unflatten(each, -1, (-1, HEAD)).transpose(1, 2) for each in qkv.chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def loss_of_blocks(axes: fmesh.Axes[Axis], weights: Weights[Tensor], tokens: Tensor) -> Tensor:
    """The loss, from this rank's blocks of the weights and its share of the batch."""
    embedding = axes.all_gather(weights.embedding, "dp", dim=1)
    own_words = torch.arange(len(embedding), device=tokens.device) + axes.index("tp") * len(embedding)
    one_hot = (tokens[..., None] == own_words).to(embedding.dtype)
    x = axes.psum(one_hot[:, :-1] @ embedding, "tp")
    for layer in weights.layers:
        heads = attention(normed(x) @ axes.all_gather(layer.qkv, "dp"))
        x = x + axes.psum(heads @ axes.all_gather(layer.out, "dp", dim=1), "tp")
        hidden = F.gelu(normed(x) @ axes.all_gather(layer.up, "dp"))
        x = x + axes.psum(hidden @ axes.all_gather(layer.down, "dp", dim=1), "tp")
    logits = normed(x) @ embedding.T
    logits = logits - axes.pmax(logits.amax(-1, keepdim=True), "tp")
    losses = axes.psum(logits.exp().sum(-1), "tp").log() - axes.psum((logits * one_hot[:, 1:]).sum(-1), "tp")
    return axes.pmean(losses.mean(), "dp")


def loss_of_wholes(weights: Weights[Tensor], tokens: Tensor) -> Tensor:
    """The same model in plain torch."""
    x = weights.embedding[tokens[:, :-1]]
    for layer in weights.layers:
        x = x + attention(normed(x) @ layer.qkv) @ layer.out
        x = x + F.gelu(normed(x) @ layer.up) @ layer.down
    return F.cross_entropy((normed(x) @ weights.embedding.T).flatten(0, 1), tokens[:, 1:].flatten())


def batch_of(step: int) -> Tensor:
    return torch.stack([sequence(step * BATCH + number) for number in range(BATCH)])


def train_step(
    loss_of: Callable[[Weights[Tensor], Tensor], Tensor], state: State, tokens: Tensor
) -> tuple[State, float]:
    """One step of SGD with momentum. It changes nothing, and works alike on DTensors and on plain tensors."""
    weights = fmesh.tree.map(lambda weight: weight.detach().requires_grad_(), state.weights)
    loss = loss_of(weights, tokens)
    leaves, structure = fmesh.tree.flatten(weights)
    gradients = fmesh.tree.unflatten(structure, torch.autograd.grad(loss, leaves))
    momentum = fmesh.tree.map(lambda old, gradient: 0.9 * old + gradient, state.momentum, gradients)
    updated = fmesh.tree.map(lambda weight, change: weight - 0.1 * change, state.weights, momentum)
    return State(updated, momentum, state.step + 1), loss.item()


def job(device_type: str, sizes: tuple[int, int], folder: Path, last_step: int) -> list[float]:
    with fmesh.Backend(device_type) as backend:
        mesh: fmesh.Mesh[Axis] = fmesh.make_mesh(sizes, ("dp", "tp"))
        loss_of = fmesh.shard_map(loss_of_blocks, fmesh.bind(mesh, backend), in_specs=(SPECS, P("dp")), out_specs=P())

        def make(seed: int, shape: tuple[int, int], spec: P) -> Tensor:
            sharding = fmesh.NamedSharding(mesh, spec)
            return fmesh.make_array_from_callback(shape, sharding, lambda box: initial_block(seed, box), backend)

        state, series, losses = initial_state(make), fmesh.Series(folder), []
        if saved := series.latest(backend):
            state = fmesh.restore(saved.path, backend, like=state)
        while state.step < last_step:
            tokens = fmesh.device_put(batch_of(state.step), mesh.sharding("dp"), backend)
            state, loss = train_step(loss_of, state, tokens)
            losses.append(loss)
        series.save(state.step, state, backend)
        return losses


def in_one_process() -> list[float]:
    state, losses = (
        initial_state(lambda seed, shape, _: initial_block(seed, tuple(slice(0, size) for size in shape))),
        [],
    )
    while state.step < STEPS:
        state, loss = train_step(loss_of_wholes, state, batch_of(state.step))
        losses.append(loss)
    return losses


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        sharded = launch(job, 4, (2, 2), Path(folder), STOP) + launch(job, 4, (1, 4), Path(folder), STEPS)
    pairs = list(zip(sharded, in_one_process(), strict=True))
    print("step  mesh   loss          in one process")
    for step, (ours, plain) in enumerate(pairs):
        print(f"{step:4}  {'2 x 2' if step < STOP else '1 x 4'}  {ours:.10f}  {plain:.10f}")
    agree = all(math.isclose(ours, plain, rel_tol=1e-10) for ours, plain in pairs)
    print("The losses agree." if agree else "The losses DIFFER.")
    return agree


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
