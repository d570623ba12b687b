"""User code for test_typing.py. It is checked, never run."""

import collections
import dataclasses
import enum
import re
from typing import Any, Literal, reveal_type

import numpy as np
import torch

import fmesh

Axis = Literal["dp", "tp", "flat"]


class Name(enum.StrEnum):
    DP = "dp"
    TP = "tp"


def literal_names(backend: fmesh.Backend) -> None:
    mesh: fmesh.Mesh[Axis] = fmesh.make_mesh((2, 2), ("dp", "tp"))
    reveal_type(mesh["tp", "dp"])  # is Mesh[Literal['dp'] | Literal['tp'] | Literal['flat']]
    mesh.flatten(("dp", "tp"), "flat").unflatten("flat", (2, -1), ["dp", "tp"]).select("dp", 0)
    mesh["tpp"]  # error
    mesh["dp", "tpp"]  # error
    mesh.flatten(name="undeclared")  # error
    mesh.select("pp", 0)  # error
    mesh.shape["tpp"]  # error
    mesh.axis_names = ("tp", "dp")  # error
    mesh.group("tp")  # error
    print(mesh.device_mesh)  # error
    bound = fmesh.bind(mesh, backend)
    reveal_type(bound["tp"])  # is BoundMesh[Literal['dp'] | Literal['tp'] | Literal['flat']]
    reveal_type(bound.device_mesh)  # is DeviceMesh
    reveal_type(bound.group("dp"))  # is ProcessGroup
    reveal_type(bound.axis_index("dp"))  # is int
    bound.axis_index("tpp")  # error
    bound.group("tpp")  # error
    bound.flatten()  # error
    fmesh.unbind(bound)["tpp"]  # error


def enum_names() -> None:
    mesh = fmesh.make_mesh((2, 2), (Name.DP, Name.TP))
    reveal_type(fmesh.concatenate(mesh[Name.DP], mesh[Name.TP]))  # is Mesh[Name]
    reveal_type(mesh.coordinate(0))  # is Mapping[Name, int] | None
    mesh["tpp"]  # error


def plain_names(any_mesh: fmesh.Mesh, name: str) -> None:
    mesh = fmesh.make_mesh(torch.Size([2, 2]), ["dp", "tp"], ranks=np.arange(4))
    reveal_type(mesh[name].flatten(name="anything"))  # is Mesh[str]
    any_mesh["whatever"]
    fmesh.make_mesh((2, 2), "dp")  # error
    fmesh.make_mesh((2.0, 2), ("dp", "tp"))  # error


def layouts() -> None:
    layout = fmesh.Layout(((2,), (2, 2)), ((4,), (2, 1)))
    reveal_type(layout.sizes)  # is tuple[tuple[int, ...], ...]
    fmesh.Layout(((2, (2, 2)),), ((4, 1),))  # error
    fmesh.Layout((2, 2), ((2,), (1,)))  # error
    layout.sizes = ()  # error


def trees(backend: fmesh.Backend, shard: fmesh.LocalShard, state: dict[str, torch.Tensor]) -> None:
    tensor = fmesh.bind(shard, backend)
    reveal_type(tensor)  # is DTensor
    reveal_type(fmesh.unbind(tensor))  # is LocalShard
    reveal_type(fmesh.bind(state, backend))  # is dict[str, Tensor]
    reveal_type(fmesh.tree.set(state, ("a",), tensor))  # is dict[str, Tensor]
    reveal_type(fmesh.PerRank(3).value)  # is int
    fmesh.bind(shard, "cuda")  # error


def checkpoints(backend: fmesh.Backend, state: dict[str, torch.Tensor]) -> None:
    reveal_type(fmesh.save_async("path", state, backend))  # is Future[None]
    reveal_type(fmesh.describe(state)[0].offset)  # is tuple[int, ...] | None
    fmesh.restore("path", backend, like=state, skip=["a.b", ("c", 0)])
    fmesh.save("path", state, on_mismatch="last")  # error
    fmesh.restore("path")  # error


@dataclasses.dataclass
class Run:
    weight: torch.Tensor
    step: int


def runs(bound: fmesh.BoundMesh[Axis], model: torch.nn.Module, optimizer: torch.optim.Optimizer, run: Run) -> None:
    reveal_type(fmesh.restore("path", bound, like=run))  # is Run
    reveal_type(fmesh.restore("path", bound, like={"model": model.state_dict(), "step": 0}))  # is dict[str, Any]
    reveal_type(fmesh.load("path", like={"step": 0}))  # is dict[str, Any]
    reveal_type(fmesh.restore("path", bound))  # is Any
    series = fmesh.Series("path", keep=fmesh.Keep(last=3, lowest={"loss": 1}))
    fmesh.Series("path", keep=lambda saved: [each.step for each in saved if each.metrics["loss"] < 1])
    reveal_type(series.latest(bound))  # is Saved | None
    reveal_type(series.list())  # is tuple[Saved, ...]
    series.save(1, fmesh.merged(model, optimizer), bound, metrics={"loss": run.weight, "tokens": 3})
    series.save(1, run, on_mismatch={re.compile("running_"): "first", "seed": "first"})
    fmesh.restore_into("path", fmesh.merged([model]), skip=[re.compile("lora_"), "head"], cast=True)
    fmesh.NamedSharding(bound.mesh, fmesh.P((2, "tp"), ["dp"]))
    fmesh.restore_into(series.latest(), model)  # error
    fmesh.merged(run)  # error


def through_containers(mesh: fmesh.Mesh[Axis], other: fmesh.Mesh[Name], backend: fmesh.Backend) -> None:
    fmesh.bind({"dense": mesh, "flat": mesh.flatten(name="flat")}, backend)["dense"].group("tpp")  # error
    fmesh.bind([mesh, mesh["tp"]], backend)[0].group("tpp")  # error
    fmesh.bind((mesh, mesh, mesh, mesh), backend)[3].group("tpp")  # error
    first, second = fmesh.bind((mesh, other), backend)
    first.shape["tpp"]  # error
    reveal_type(second)  # is BoundMesh[Name]
    sharding = fmesh.NamedSharding(mesh, fmesh.P("dp"))
    sharding.mesh["tpp"]  # error
    mesh.rank_at({"dp": 0, "tpp": 0})  # error
    reveal_type(sharding.placements)  # is tuple[Placement, ...]
    reveal_type(fmesh.device_put(np.ones(3), sharding, backend))  # is DTensor
    reveal_type(fmesh.device_put({"w": torch.ones(3)}, sharding, backend))  # is dict[str, DTensor]
    reveal_type(fmesh.reshard({}, backend, like={"w": sharding}))  # is dict[str, DTensor]
    fmesh.clip_grad_norm_([], 1.0, first, distinct="pp")  # error


def mapped(state: dict[str, torch.Tensor], nested: dict[str, dict[str, torch.Tensor]], run: Run) -> None:
    fmesh.tree.map(lambda x: x.nonsense(), state)  # error
    fmesh.tree.map(lambda x: x.cpu(), state)
    fmesh.tree.map(lambda x, y: x + y, state, state)
    fmesh.tree.map(torch.zeros_like, state)
    fmesh.tree.map(str, state)
    fmesh.tree.map(lambda x: x.cpu(), nested)
    fmesh.tree.map(lambda x: x.cpu(), [run, None])
    fmesh.tree.map(lambda x: x.cpu(), {"a": 1, "b": state})
    fmesh.tree.map(torch.zeros_like, run)
    fmesh.tree.map(len, state, is_leaf=lambda x: isinstance(x, dict))


def as_released(mesh: fmesh.Mesh[Axis], other: fmesh.Mesh[Name], state: dict[str, Any], backend: fmesh.Backend) -> None:
    spec = fmesh.P("dp")
    shardings: list[fmesh.NamedSharding] = [fmesh.NamedSharding(mesh, spec), fmesh.NamedSharding(other, spec)]
    fmesh.device_put(tensor=torch.ones(2), sharding=shardings[0], backend=backend).full_tensor()
    fmesh.bind({"a": mesh, "b": other}, backend)["b"].group(Name.DP)
    fmesh.bind([mesh, other, 3], backend)[1].group(Name.DP)
    fmesh.bind(state, backend)["w"].to_local()
    fmesh.tree.map(lambda x: x, None)


def mixed_trees(run: Run, x: torch.Tensor, sharding: fmesh.NamedSharding, backend: fmesh.Backend) -> object:
    fmesh.restore("path", backend, like={"run": run, "x": x})["run"].weight.sum()
    fmesh.restore("path", backend, like={"model": {"w": x}, "extra": {}})["extra"]["anything"]
    fmesh.bind([run, x], backend)[0].weight.sum()
    fmesh.tree.map(lambda w: w.cpu(), collections.deque([x]))
    fmesh.tree.map(lambda w: w.to_local(), [x, x])
    fmesh.device_put({"w": x}, sharding, backend)["w"].full_tensor()
    tensors: dict[str, torch.Tensor] = fmesh.device_put({"w": x}, sharding, backend)
    objects: dict[str, object] = fmesh.device_put({"w": x}, sharding, backend)
    structure: fmesh.tree.Structure = fmesh.tree.flatten(run)[1]
    return tensors, objects, structure
