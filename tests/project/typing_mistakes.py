"""A training program with planted mistakes. mypy and pyright must flag each marked line, and no other."""

import dataclasses
from typing import Literal, NamedTuple, TypeAlias, TypedDict

import attrs
import torch
from torch import Tensor

import fmesh
from fmesh import P, tree

Axis: TypeAlias = Literal["dp", "tp"]


@dataclasses.dataclass(frozen=True)
class Weights:
    up: Tensor
    down: Tensor


@attrs.frozen
class Moments:
    first: Weights


class Run(NamedTuple):
    weights: Weights
    step: int


class Batch(TypedDict):
    tokens: Tensor


def mlp(axes: fmesh.Axes[Axis], weights: Weights, x: Tensor) -> Tensor:
    hidden = (x @ weights.up).relu() @ weights.down
    axes.psum(hidden, "tpp")  # error
    axes.psum(hidden, ("dp", "pp"))  # error
    axes.psum("tp", hidden)  # error
    axes.index("ttp")  # error
    return axes.psum(hidden, "tp")


def computing(bound: fmesh.BoundMesh[Axis], weights: Weights, batch: Batch) -> Tensor:
    forward = fmesh.shard_map(mlp, bound, in_specs=(P(), P("dp")), out_specs=P("dp"))
    forward(batch["tokens"], weights)  # error
    forward(weights)  # error
    forward(weights, batch["tokens"]).summ()  # error
    fmesh.shard_map(mlp, bound.mesh, in_specs=P(), out_specs=P())  # error
    print(fmesh.with_sharding_constraint(weights, bound.mesh.sharding()).upp)  # error
    return forward(fmesh.with_sharding_constraint(weights, bound.mesh.sharding()), batch["tokens"])


def placing(bound: fmesh.BoundMesh[Axis], weights: Weights, batch: Batch) -> Tensor:
    rows = bound.mesh.sharding(("dp", "tp"), None)
    bound.mesh.sharding((2, "tp"), ["dp"])
    bound.mesh.sharding(None, "tpp")  # error
    bound.mesh.sharding(("dp", "pt"))  # error
    bound.mesh.sharding((2, "tpp"))  # error
    bound.axis_index("pp")  # error
    print(fmesh.device_put(weights, rows, bound.backend).gate)  # error
    print(fmesh.device_put(batch, rows, bound.backend)["token"])  # error
    print(fmesh.bind(fmesh.unbind(weights), bound.backend).dwon)  # error
    return fmesh.device_put({"up": weights.up}, rows, bound.backend)["up"].full_tensor()


def mapping(weights: Weights, moments: Moments, state: dict[str, Tensor]) -> Weights:
    print(tree.map(torch.zeros_like, weights).upp)  # error
    print(tree.map(lambda m: m * 0.9, moments).second)  # error
    tree.map(torch.numel, state)["up"].sum()  # error
    tree.map(torch.zeros_like, state).append(weights.up)  # error
    leaves, structure = tree.flatten(weights)
    print(tree.unflatten(structure, leaves).bias)  # error
    print(tree.from_flat(state, like=moments).first.bias)  # error
    return tree.map(lambda w, m: w - 0.1 * m, weights, moments.first)


def resuming(backend: fmesh.Backend, run: Run, moments: Moments) -> int:
    print(fmesh.restore("run", backend, like=run).steps)  # error
    fmesh.restore("run", backend, like=run, donated=True)  # error
    print(fmesh.load("moments", like=moments).first.upp)  # error
    resuming(backend, fmesh.reshard(moments, backend, like=moments), moments)  # error
    weights, step = fmesh.restore("run", backend, like=(run.weights, run.step))
    return step + weights.up.numel()
