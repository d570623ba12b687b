"""A load's plan, as a value: which box of which array is wanted, and how the result is built around them.

It says nothing of files. Whatever can fill the wanted boxes can carry it out.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from fmesh._mesh.mesh import Mesh
from fmesh._mesh.rank_order import RankOrder, first_ranks
from fmesh._sharding.boxes import Region, Shape
from fmesh._sharding.spec import NamedSharding
from fmesh._state.forms import ArrayForm
from fmesh._state.outline import ArrayNode, Node
from fmesh._tensors.subclasses import Recipe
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
