"""User code whose types follow its trees. test_typing.py checks it, then runs it and checks each type on the value."""

import dataclasses
from collections import OrderedDict
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, assert_type

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import fmesh
from fmesh import BoundMesh, LocalShard, Mesh, NamedSharding, tree

Axis: TypeAlias = Literal["dp", "tp"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    w: Tensor


@attrs.frozen
class Attrs:
    w: Tensor


class Named(NamedTuple):
    w: Tensor


class Keyed(TypedDict):
    w: Tensor


def double(x: Tensor) -> Tensor:
    return x * 2


def ones(count: int) -> Tensor:
    return torch.ones(count)


def label(path: tree.Path, x: Tensor) -> str:
    return f"{path}: {x.shape}"


def maps(x: Tensor, data: Data, attr: Attrs, named: Named, keyed: Keyed) -> None:
    assert_type(tree.map(lambda w: w * 2, data), Data)
    assert_type(tree.map(double, attr), Attrs)
    assert_type(tree.map(lambda w, g: w - g, named, named), Named)
    assert_type(tree.map(torch.add, keyed, 1), Keyed)
    assert_type(tree.map(lambda w: w * 2, (data, [attr], {"k": keyed})), tuple[Data, list[Attrs], dict[str, Keyed]])
    assert_type(tree.map(lambda w: w * 2, x), Tensor)
    assert_type(tree.map(lambda w: w.numel(), x), int)
    assert_type(tree.map(lambda w: w * 2, {"w": x}), dict[str, Tensor])
    assert_type(tree.map(lambda w: w.shape, {1: x}), dict[int, torch.Size])
    ordered = OrderedDict({"w": x})
    assert_type(tree.map(double, ordered), OrderedDict[str, Tensor])
    assert_type(tree.map(torch.numel, [x]), list[int])
    assert_type(tree.map(lambda w: w.numel(), [x]), list[Any])
    assert_type(tree.map(double, (x, x)), tuple[Tensor, ...])
    assert_type(tree.map(ones, {"w": 3}), dict[str, Tensor])
    assert_type(tree.map(torch.add, [x], [x]), list[Tensor])
    assert_type(tree.map(lambda w, g: w - 0.1 * g, {"w": x}, {"w": x}), dict[str, Any])
    assert_type(tree.map(lambda w: w * 2, named), Named)
    assert_type(tree.map(lambda w: w.shape, {"layers": [x]}), Any)
    assert_type(tree.map(len, {"layers": [x]}, is_leaf=lambda node: isinstance(node, list)), Any)
    assert_type(tree.map_with_path(lambda _, w: w * 2, data), Data)
    assert_type(tree.map_with_path(label, {"w": x}), dict[str, str])


def flat_forms(x: Tensor, data: Data, attr: Attrs, named: Named, keyed: Keyed) -> None:
    assert_type(tree.unflatten(tree.flatten(data)[1], tree.flatten(data)[0]), Data)
    assert_type(tree.unflatten(tree.flatten(attr)[1], [x]), Attrs)
    assert_type(tree.unflatten(tree.flatten(named)[1], [x]), Named)
    assert_type(tree.unflatten(tree.flatten(keyed)[1], [x]), Keyed)
    assert_type(tree.unflatten(tree.flatten(x)[1], [x]), Tensor)
    leaves, structure = tree.flatten({"w": x})
    assert_type(structure, tree.Structure[dict[str, Tensor]])
    assert_type(tree.unflatten(structure, leaves), dict[str, Tensor])
    assert_type(tree.unflatten(structure, ["text"]), dict[str, str])
    assert_type(tree.unflatten(tree.flatten([x])[1], [1]), list[int])
    assert_type(tree.unflatten(tree.flatten((x, x))[1], [x, x]), tuple[Tensor, ...])
    assert_type(tree.unflatten(tree.flatten({"layers": [x]})[1], [x]), dict[str, list[Tensor]])
    assert_type(tree.unflatten(tree.flatten({"layers": [x]})[1], [1]), Any)
    assert_type(tree.from_flat(tree.to_flat(data), like=data), Data)
    assert_type(tree.from_flat({"w": x}, like=attr), Attrs)
    assert_type(tree.from_flat({"w": x}, like=named), Named)
    assert_type(tree.from_flat({"w": x}, like=keyed), Keyed)
    assert_type(tree.from_flat({"": x}, like=x), Tensor)
    assert_type(tree.from_flat({"0": x}, like=[0]), list[Tensor])
    assert_type(tree.from_flat({"w": 1}, like={"w": x}), dict[str, int])
    assert_type(tree.from_flat({"a.0": x}, like={"a": [x]}), dict[str, list[Tensor]])
    assert_type(tree.from_flat({"w": x}), Any)


def binding(x: Tensor, data: Data, attr: Attrs, named: Named, keyed: Keyed, bound: BoundMesh[Axis]) -> None:
    backend, rows = bound.backend, bound.mesh.sharding("dp")
    assert_type(rows, NamedSharding[Axis])
    assert_type(fmesh.device_put(data, rows, backend), Data)
    assert_type(fmesh.device_put(attr, rows, backend), Attrs)
    assert_type(fmesh.device_put(named, rows, backend), Named)
    assert_type(fmesh.device_put(keyed, {"w": rows}, backend), Keyed)
    assert_type(fmesh.device_put({"w": x}, rows, backend), dict[str, DTensor])
    assert_type(fmesh.device_put({"w": x}, {"w": None}, backend), dict[str, Tensor])
    assert_type(fmesh.device_put([x], rows, backend), list[DTensor])
    assert_type(fmesh.device_put((x, x), rows, backend), tuple[DTensor, ...])
    assert_type(fmesh.device_put((attr, [x]), rows, backend), tuple[Attrs, list[Tensor]])
    placed = assert_type(fmesh.device_put(x, rows, backend), DTensor)
    wider: dict[str, Tensor] = fmesh.device_put({"w": np.ones(2)}, rows, backend)
    assert_type(fmesh.unbind(wider), dict[str, Any])  # A Tensor may be a DTensor, and then becomes a LocalShard.
    shard = assert_type(fmesh.unbind(placed), LocalShard)
    assert_type(fmesh.unbind({"w": placed}), dict[str, LocalShard])
    assert_type(fmesh.unbind([placed]), list[LocalShard])
    assert_type(fmesh.unbind((bound, bound)), tuple[Mesh[Axis], ...])
    assert_type(fmesh.unbind({"all": bound}), dict[str, Mesh[Axis]])
    assert_type(fmesh.unbind((data, attr, named, keyed)), tuple[Data, Attrs, Named, Keyed])
    assert_type(fmesh.unbind((data, bound)), Any)
    assert_type(fmesh.bind(fmesh.unbind(Attrs(placed)), backend), Attrs)
    assert_type(fmesh.bind((data, named, keyed), backend), tuple[Data, Named, Keyed])
    assert_type(fmesh.bind(x, backend), Tensor)
    assert_type(fmesh.bind([x], backend), list[Tensor])
    assert_type(fmesh.bind({"w": shard}, backend), dict[str, DTensor])
    assert_type(fmesh.bind([shard], backend), list[DTensor])
    assert_type(fmesh.bind([bound.mesh], backend), list[BoundMesh[Axis]])
    assert_type(fmesh.bind((data, bound.mesh), backend), Any)


def likes(x: Tensor, data: Data, attr: Attrs, named: Named, keyed: Keyed, bound: BoundMesh[Axis]) -> None:
    backend, rows, step = bound.backend, bound.mesh.sharding("dp"), int("7")
    for path, value in {"bare": x, "keyed": {"w": x}, "list": [x], "tuple": (x,), "run": (data, step)}.items():
        fmesh.save(path, value, backend)
    assert_type(fmesh.restore("keyed", backend, like=data), Data)
    assert_type(fmesh.restore("keyed", bound, like=attr, cast=True), Attrs)
    assert_type(fmesh.restore("keyed", backend, like=named), Named)
    assert_type(fmesh.restore("keyed", backend, like=keyed), Keyed)
    assert_type(fmesh.restore("keyed", backend, like={"w": x}), dict[str, Tensor])
    assert_type(fmesh.restore("keyed", backend, like={"w": rows}), dict[str, DTensor])
    assert_type(fmesh.restore("keyed", backend, like=OrderedDict(w=rows)), OrderedDict[str, Any])
    assert_type(fmesh.restore("keyed", backend, like=dict(w=rows)), dict[str, DTensor])  # noqa: C408
    assert_type(fmesh.restore("keyed", backend, like={"w": None}), dict[str, Any])
    assert_type(fmesh.restore("keyed", backend, like={"w": 0}), dict[str, Any])
    assert_type(fmesh.restore("keyed", backend, like={}), dict[Any, Any])
    assert_type(fmesh.restore("bare", backend, like=x), Tensor)
    assert_type(fmesh.restore("bare", backend, like=rows), DTensor)
    assert_type(fmesh.restore("bare", backend, like=fmesh.TensorInfo((2,), x.dtype, None)), Any)
    assert_type(fmesh.restore("list", backend, like=[x]), list[Tensor])
    assert_type(fmesh.restore("list", backend, like=[rows]), list[DTensor])
    assert_type(fmesh.restore("list", backend, like=[]), Any)
    assert_type(fmesh.restore("tuple", backend, like=(rows,)), tuple[DTensor, ...])
    assert_type(fmesh.restore("run", backend, like=(attr, step)), tuple[Attrs, int])
    assert_type(fmesh.restore("run", backend, like=({"w": rows}, step)), Any)
    fmesh.save("both", {"a": data, "b": attr}, backend)
    assert_type(fmesh.restore("both", backend, like={"a": data, "b": data}), dict[str, Data])
    assert_type(fmesh.restore("both", backend, like={"a": {}, "b": {}}), dict[str, Any])
    assert_type(fmesh.load("keyed", like=data), Data)
    assert_type(fmesh.load("keyed", like=attr), Attrs)
    assert_type(fmesh.load("keyed", like=named), Named)
    assert_type(fmesh.load("keyed", like=keyed), Keyed)
    assert_type(fmesh.load("keyed", like={"w": rows}, rank=0), dict[str, LocalShard])
    assert_type(fmesh.load("bare", like=x), Tensor)
    assert_type(fmesh.load("bare", like=rows, rank=0), LocalShard)
    assert_type(fmesh.load("list", like=[x]), list[Tensor])
    assert_type(fmesh.reshard(data, backend, like=attr), Attrs)
    assert_type(fmesh.reshard(attr, backend, like=data, on_mismatch="first"), Data)
    assert_type(fmesh.reshard(data, backend, like=named), Named)
    assert_type(fmesh.reshard(data, backend, like=keyed), Keyed)
    assert_type(fmesh.reshard(data, backend, like={"w": rows}), dict[str, DTensor])
    assert_type(fmesh.reshard(x, backend, like=rows), DTensor)
    assert_type(fmesh.reshard((x,), backend, like=(x,)), tuple[Tensor])
    placed = fmesh.device_put(x, rows, backend)
    assert_type(fmesh.restore("keyed", backend, like={"w": placed}), dict[str, DTensor])
    assert_type(fmesh.load("bare", like=placed), LocalShard)
    assert_type(fmesh.load("keyed", like={"w": placed}), dict[str, LocalShard])


def main(backend: fmesh.Backend) -> None:
    mesh: Mesh[Axis] = fmesh.make_mesh((backend.world_size, 1), ("dp", "tp"))
    x = torch.ones(2)
    trees = Data(w=x), Attrs(x), Named(x), Keyed(w=x)
    maps(x, *trees)
    flat_forms(x, *trees)
    binding(x, *trees, fmesh.bind(mesh, backend))
    likes(x, *trees, fmesh.bind(mesh, backend))
