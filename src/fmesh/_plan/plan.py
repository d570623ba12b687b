"""A rank's plan, as a value: which box of which array is wanted, and how the result is built around the boxes.

It says nothing of where the bytes come from, so any supplier can fill it.
"""

import io
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from fmesh._binding.backend import Backend
from fmesh._binding.bound import bound_mesh, device_mesh_for
from fmesh._binding.calls import Team
from fmesh._core.inputs import as_flag
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.rank_order import RankOrder, first_ranks
from fmesh._outline.nodes import ArrayForm, ArrayNode, Node
from fmesh._sharding.boxes import Region, Shape
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import numpy_dtype
from fmesh._tensors.partials import Reductions, as_partial
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import trusted_shard
from fmesh._tensors.subclasses import Recipe, put_together, rewrapped
from fmesh._tensors.views import with_flags
from fmesh._torch.dtensor import DTensorMaker
from fmesh._tree.containers import Shell
from fmesh._tree.selection import Selection, Written, as_skips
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
    """The ranks that make the call."""
    has_backend: bool = True
    """A process without a Backend is a job of one rank, which has no meshes."""
    bound_axes: frozenset[str] = frozenset()
    """The axes of the meshes that this rank has had so far."""
    first_axes: frozenset[str] | None = None
    """Those that it had when it first saved, or first restored a data loader. None until then."""


def reader_of(team: Team) -> JobRank:
    peers, has_backend = team.peers, team.backend is not None
    return JobRank(
        peers.rank, peers.world_size, team.device, peers.ranks, has_backend, team.bound_axes, team.first_axes
    )


Reader: TypeAlias = NoRank | OneRank | JobRank
"""Whom a plan is for. Shards go to its `device`."""


@attrs.frozen(kw_only=True)
class FillOptions:
    """The arguments that `restore`, `reshard` and their siblings share."""

    skips: Selection = attrs.Factory(Selection)
    partial: bool = False
    donate: bool = False
    cast: bool = False


def as_options(skip: object, partial: object, cast: object, *, donate: object) -> FillOptions:
    return FillOptions(
        skips=as_skips(skip),
        partial=as_flag(partial, "partial"),
        donate=as_flag(donate, "donate"),
        cast=as_flag(cast, "cast"),
    )


class Wanted(NamedTuple):
    """A rank's shard of one saved array, or all of it. Tied leaves of the result share one."""

    array: ArrayNode
    region: Region
    shape: Shape
    """The shape of the region."""
    device: torch.device
    path: Path
    cast_to: torch.dtype | None = None
    stride: Shape | None = None
    """The strides of its new memory, if that is not to be row-major."""
    sharding: NamedSharding | None = None
    """The sharding that the region follows from."""
    into: torch.Tensor | None = None
    """The donated tensor that it will be read into. A supplier may look where that lies, but writes only in `fill`."""


class SavedApart(NamedTuple):
    """Two arrays that were saved apart but are tied now, so their values must be equal."""

    first: Wanted
    second: Wanted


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
    stays_local: bool = False
    """Whether it is to be a LocalShard, even in a job that could make a DTensor of it."""
    reductions: Reductions = ()
    """How it is Partial, as the DTensor in `like` is."""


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
    as_device_mesh: bool = False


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
    """Wherever a result says `wanted: int`, it means a place in this plan's `wanted`."""

    wanted: Sequence[Wanted]
    result: Result
    ties: Mapping[Hashable, Result]
    """The result for each tensor of the template that is read, by `tie_of`."""
    donors: Sequence[torch.Tensor]
    """The DTensors and subclasses that wrap a donated tensor."""
    saved_apart: Sequence[SavedApart]
    meshes: Sequence[Mesh[Any]]
    """The meshes to bind before the result is built."""
    found_skips: Set[Written]
    """The skips that name something in this rank's template or in the outline."""
    uncovered: Sequence[Node]
    """The saved subtrees that this rank leaves out, and that another rank must cover."""
    claimed: Sequence[Node]
    """The optimizer state that only its owner kept, and that this rank takes."""
    declined: Sequence[Node]
    """Such state that this rank leaves. Another rank must claim it, even with `partial`."""
    has_loader: bool
    """Whether it restores the state of a data loader."""


def allocate(wanted: Wanted) -> torch.Tensor:
    """Returns room for a box: a tensor of its shape and dtype, or for an ndarray or bytes a flat one of uint8."""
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


class ObjectStates(NamedTuple):
    """What a NewStates is built into."""

    given: Any
    states: Sequence[Any]
    path: Path


class Built(NamedTuple):
    tree: Any
    to_load: Sequence[ObjectStates]
    """An object comes after those that lie in its state."""


def build(plan: Plan, data: Sequence[torch.Tensor], reader: Reader, backend: Backend | None) -> Built:
    """Builds the result around `data`, which has a filled tensor for each wanted box.

    With a Backend, which has bound the plan's meshes, shards become DTensors. Without one they become LocalShards,
    and meshes stay unbound.
    """
    builder = _Builder(plan, data, 0 if isinstance(reader, NoRank) else reader.rank, backend)
    return Built(builder.build(plan.result), builder.to_load)


class _Builder:
    def __init__(self, plan: Plan, data: Sequence[torch.Tensor], rank: int, backend: Backend | None) -> None:
        self._ties, self._data, self._rank, self._backend = plan.ties, data, rank, backend
        self._arrays: dict[Hashable, object] = {}
        self._maker = DTensorMaker()
        self._device_meshes: dict[int, DeviceMesh] = {}
        self.to_load: list[ObjectStates] = []

    def build(self, result: Result) -> Any:
        if type(result) is Constant:
            return result.value
        if type(result) is NewArray:
            wanted, form = result.wanted, result.form
            key = wanted if type(wanted) is int else (id(wanted),), form.kind, form.requires_grad, result.reductions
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
                self.to_load.append(ObjectStates(result.given, list(map(self.build, result.states)), result.path))
                return result.given
            case MeshToBind():
                if self._backend is None:
                    return result.mesh
                return (device_mesh_for if result.as_device_mesh else bound_mesh)(result.mesh, self._backend)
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
            return self._shard(data, result, result.sharding)
        if form.kind == "bytes":
            return data.numpy().tobytes()
        if form.kind == "BytesIO":
            stream = io.BytesIO(data.numpy().tobytes())
            stream.seek(form.position)
            return stream
        if form.kind == "ndarray":
            return data.numpy().view(numpy_dtype(form.dtype)).reshape(form.shape)
        return _flagged(data, form)

    def _shard(self, data: torch.Tensor, result: NewArray, sharding: NamedSharding) -> object:
        form, on = result.form, result.device_mesh
        if self._backend is None or result.stays_local:
            return trusted_shard(_flagged(data, form), sharding, form.shape, self._rank)
        if on is None and (on := self._device_meshes.get(id(sharding.mesh))) is None:
            on = self._device_meshes[id(sharding.mesh)] = device_mesh_for(sharding.mesh, self._backend)
        made = self._maker.make(data, on, sharding, form.shape)
        return _flagged(as_partial(made, result.reductions) if result.reductions else made, form)

    def _container(self, result: NewContainer) -> Any:
        shell, children = result.shell, [self.build(child) for child in result.children]
        if result.attributes is None or (shell.attributes is None and shell.cls is not dict):
            return shell.fill(children)
        attributes = self.build(result.attributes)
        if shell.cls is dict:
            return shell.fill(children) | attributes
        return attrs.evolve(shell, attributes=attributes).fill(children)
