"""A training program with planted mistakes. mypy and pyright must flag each marked line, and no other."""

import dataclasses
from typing import Literal, NamedTuple, TypeAlias, TypedDict

import attrs
import torch
from torch import Tensor

import fmesh
from fmesh import tree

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
