"""Builds a plan's result around the boxes that were read."""

import io
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from fmesh._binding.backend import Backend
from fmesh._binding.bound import bound_mesh, device_mesh_for
from fmesh._mesh.mesh import Mesh
from fmesh._sharding.spec import NamedSharding
from fmesh._state.forms import ArrayForm
from fmesh._state.plan import (
    CPU,
    Constant,
    FromParts,
    KeptTensor,
    MeshToBind,
    NewArray,
    NewContainer,
    NewPerRank,
    NewStates,
    Plan,
    Result,
    Wanted,
)
from fmesh._tensors.dtypes import numpy_dtype
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import trusted_shard
from fmesh._tensors.subclasses import put_together, rewrapped
from fmesh._tensors.views import with_flags
from fmesh._torch.dtensor import DTensorMaker
from fmesh._tree.traversal import Path


def allocate(wanted: Wanted) -> torch.Tensor:
    """Room for a box: a tensor of its shape and dtype, or for an ndarray or bytes a flat one of uint8."""
    form = wanted.array.form
    if wanted.stride is not None:
        return torch.empty_strided(
            wanted.shape, wanted.stride, dtype=wanted.cast_to or form.read_as, device=wanted.device
        )
    if form.is_tensor:
        return torch.empty(wanted.shape, dtype=wanted.cast_to or form.read_as, device=wanted.device)
    return torch.empty(form.nbytes, dtype=torch.uint8, device=CPU)


def _flagged(tensor: torch.Tensor, form: ArrayForm) -> torch.Tensor:
    return with_flags(tensor, parameter=form.kind == "parameter", requires_grad=form.requires_grad)


class Finish(Protocol):
    """What becomes of shards and meshes."""

    def shard(self, data: torch.Tensor, form: ArrayForm, sharding: NamedSharding, on: DeviceMesh | None) -> object: ...

    def mesh(self, mesh: Mesh[Any]) -> object: ...


@attrs.frozen
class Unbound:
    """LocalShards of one rank, and plain meshes."""

    rank: int

    def shard(self, data: torch.Tensor, form: ArrayForm, sharding: NamedSharding, on: DeviceMesh | None) -> object:
        return trusted_shard(_flagged(data, form), sharding, form.shape, self.rank)

    def mesh(self, mesh: Mesh[Any]) -> object:
        return mesh


class Bound:
    """DTensors and BoundMeshes. The plan's meshes must have been bound."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._maker = DTensorMaker()
        self._device_meshes: dict[int, DeviceMesh] = {}

    def shard(self, data: torch.Tensor, form: ArrayForm, sharding: NamedSharding, on: DeviceMesh | None) -> object:
        if on is None and (on := self._device_meshes.get(id(sharding.mesh))) is None:
            on = self._device_meshes[id(sharding.mesh)] = device_mesh_for(sharding.mesh, self._backend)
        return _flagged(self._maker.make(data, on, sharding, form.shape), form)

    def mesh(self, mesh: Mesh[Any]) -> object:
        return bound_mesh(mesh, self._backend)


class States(NamedTuple):
    """A NewStates, built."""

    given: Any
    states: Sequence[Any]
    path: Path


class Built(NamedTuple):
    tree: Any
    to_load: Sequence[States]
    """An object comes after those that lie in its state."""


def build(plan: Plan, data: Sequence[torch.Tensor], finish: Finish) -> Built:
    """`data` has a filled tensor for each wanted box."""
    builder = _Builder(plan, data, finish)
    return Built(builder.build(plan.result), builder.to_load)


class _Builder:
    def __init__(self, plan: Plan, data: Sequence[torch.Tensor], finish: Finish) -> None:
        self._ties, self._data, self._finish = plan.ties, data, finish
        self._arrays: dict[Hashable, object] = {}
        self.to_load: list[States] = []

    def build(self, result: Result) -> Any:
        if type(result) is Constant:
            return result.value
        if type(result) is NewArray:
            wanted = result.wanted
            key = wanted if type(wanted) is int else (id(wanted),), result.form.kind, result.form.requires_grad
            built = self._arrays.get(key)
            if built is None:
                built = self._arrays[key] = self._array(result)
            return built
        match result:
            case NewContainer():
                return self._container(result)
            case KeptTensor():
                return self.build(self._ties.get(result.tie, Constant(result.given)))
            case NewStates():
                self.to_load.append(States(result.given, list(map(self.build, result.states)), result.path))
                return result.given
            case MeshToBind():
                return self._finish.mesh(result.mesh)
            case NewPerRank():
                return PerRank(self.build(result.inner), result.over)

    def _array(self, result: NewArray) -> object:
        form, wanted = result.form, result.wanted
        if isinstance(wanted, FromParts):
            parts = {name: self._data[index] for name, index in wanted.wanted.items()}
            data = put_together(wanted.recipe, parts, result.subclass)
        else:
            data = self._data[wanted] if result.subclass is None else rewrapped(result.subclass, self._data[wanted])
        if result.sharding is not None:
            finish = self._finish if result.shard_of is None else Unbound(result.shard_of)
            return finish.shard(data, form, result.sharding, result.device_mesh)
        if form.kind == "bytes":
            return data.numpy().tobytes()
        if form.kind == "BytesIO":
            stream = io.BytesIO(data.numpy().tobytes())
            stream.seek(form.position)
            return stream
        if form.kind == "ndarray":
            return data.numpy().view(numpy_dtype(form.dtype)).reshape(form.shape)
        return _flagged(data, form)

    def _container(self, result: NewContainer) -> Any:
        shell, children = result.shell, [self.build(child) for child in result.children]
        if result.attributes is None or (shell.attributes is None and shell.cls is not dict):
            return shell.fill(children)
        attributes = self.build(result.attributes)
        if shell.cls is dict:
            return shell.fill(children) | attributes
        return attrs.evolve(shell, attributes=attributes).fill(children)
