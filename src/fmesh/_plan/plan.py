"""A load's plan, as a value: which box of which array is wanted, and how the result is built around them.

It says nothing of files. Whatever can fill the wanted boxes can carry it out.
"""

import io
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from fmesh._binding.backend import Backend
from fmesh._binding.bound import bound_mesh, device_mesh_for
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.rank_order import RankOrder, first_ranks
from fmesh._outline.nodes import ArrayForm, ArrayNode, Node
from fmesh._sharding.boxes import Region, Shape
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import numpy_dtype
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import trusted_shard
from fmesh._tensors.subclasses import Recipe, put_together, rewrapped
from fmesh._tensors.views import with_flags
from fmesh._torch.dtensor import DTensorMaker
from fmesh._tree.containers import Shell
from fmesh._tree.traversal import Path

CPU = torch.device("cpu")
NOTHING: Region = (((0, 0),),)
"""What a rank outside a tensor's mesh holds: an empty vector, as in torch."""


@attrs.frozen
class NoRank:
    """A process that reads for no rank. It gets whole tensors, and all the values of a PerRank."""

    device = CPU


@attrs.frozen
class OneRank:
    """A process that reads one rank's shards, outside any job."""

    rank: int
    device = CPU


@attrs.frozen
class JobRank:
    """A rank of a running job."""

    rank: int
    world_size: int
    device: torch.device
    team: RankOrder = attrs.Factory(lambda self: first_ranks(self.world_size), takes_self=True)
    """The ranks that read."""


Reader: TypeAlias = NoRank | OneRank | JobRank
"""Whom a plan is for. Shards go to its `device`."""


class Wanted(NamedTuple):
    """A rank's shard of one saved array, or all of it. Tied leaves of the result share one."""

    array: ArrayNode
    region: Region
    shape: Shape
    """The region's."""
    device: torch.device
    path: Path
    cast_to: torch.dtype | None = None
    stride: Shape | None = None
    """For new memory that is not to be row-major."""
    sharding: NamedSharding | None = None
    """What the region follows from."""


class Donation(NamedTuple):
    """A tensor of `like` that takes a wanted box."""

    wanted: int
    local: torch.Tensor
    given: object


class EqualityCheck(NamedTuple):
    """`like` ties two tensors that were saved apart, so `other` must have the same values as the wanted box."""

    wanted: int
    other: Wanted


class Constant(NamedTuple):
    value: Any


class NewArray(NamedTuple):
    wanted: "int | FromParts"
    form: ArrayForm
    sharding: NamedSharding | None
    device_mesh: DeviceMesh | None
    """The very mesh of a DTensor in `like`, if there is one."""
    subclass: torch.Tensor | None = None
    """A local tensor of `like` whose class it gets."""
    shard_of: int | None = None
    """The rank whose LocalShard it is to be, where it would otherwise be a DTensor."""


class FromParts(NamedTuple):
    """A shard of a subclass. It stands where a NewArray has the number of its wanted box."""

    recipe: Recipe
    wanted: Mapping[str, int]


class KeptTensor(NamedTuple):
    """A skipped tensor of `like`. If it is tied to one that is read, it follows that one."""

    given: Any
    tie: Hashable


class MeshToBind(NamedTuple):
    mesh: Mesh[Any]


class NewPerRank(NamedTuple):
    inner: "Result"
    over: Mesh[Any] | None


class NewContainer(NamedTuple):
    shell: Shell
    children: Sequence["Result"]
    attributes: "Result | None" = None


class NewStates(NamedTuple):
    """What an object is to load, or each object that is merged in it. The object itself stays in the result."""

    given: Any
    states: Sequence["Result"]
    path: Path


Result: TypeAlias = Constant | NewArray | NewStates | KeptTensor | MeshToBind | NewPerRank | NewContainer


@attrs.frozen(kw_only=True)
class Plan:
    """Everything that says `wanted: int` means a place in this plan's `wanted`."""

    subject: str
    """What messages call the template."""
    wanted: Sequence[Wanted]
    result: Result
    ties: Mapping[Hashable, Result]
    """The result for each tensor of `like` that is read. Tensors that are tied have the same key."""
    donations: Sequence[Donation]
    equality_checks: Sequence[EqualityCheck]
    meshes: Sequence[Mesh[Any]]
    """To be bound before the result is built."""
    uncovered: Sequence[Node]
    """Saved subtrees that `like` leaves out. Another rank's may cover them."""
    uncovered_inside: Sequence[Path]
    """The same within a PerRank's value or a pickle, which is this rank's alone to cover."""
    claimed: Sequence[Node] = ()
    """Optimizer state that only its owner kept, and that this rank takes."""
    declined: Sequence[Node] = ()
    """Such state that this rank leaves. Another must claim it, even with `partial`."""
    dropped: Sequence[Path]
    """Keys in a part of `like` without tensors that were not saved, and so are not in the result."""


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
