"""A load's plan, as a value: which box of which array is wanted, and how the result is built around them.

It says nothing of files. Whatever can fill the wanted boxes can carry it out.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from fmesh._mesh.mesh import Mesh
from fmesh._sharding.boxes import Box, Shape
from fmesh._sharding.spec import NamedSharding
from fmesh._state.forms import ArrayForm
from fmesh._state.outline import ArrayNode, Node
from fmesh._tree.containers import Shell
from fmesh._tree.traversal import Path

CPU = torch.device("cpu")
NO_BOX: Box = ((0, 0),)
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


Reader: TypeAlias = NoRank | OneRank | JobRank
"""Whom a plan is for. Shards go to its `device`."""


class Wanted(NamedTuple):
    """One box of one saved array. Tied leaves of the result share one."""

    array: ArrayNode
    box: Box
    shape: Shape
    """The box's."""
    device: torch.device
    path: Path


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
    wanted: int
    form: ArrayForm
    sharding: NamedSharding | None
    device_mesh: DeviceMesh | None
    """The very mesh of a DTensor in `like`, if there is one."""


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


Result: TypeAlias = Constant | NewArray | KeptTensor | MeshToBind | NewPerRank | NewContainer


@attrs.frozen(kw_only=True)
class Plan:
    """Everything that says `wanted: int` means a place in this plan's `wanted`."""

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
    dropped: Sequence[Path]
    """Keys in a part of `like` without tensors that were not saved, and so are not in the result."""
