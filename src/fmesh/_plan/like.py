"""Reads `like`: which tensors a rank wants, and how they are sharded."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._core.errors import CheckpointError, FmeshError
from fmesh._core.text import brief, name_path
from fmesh._mesh.mesh import HasMesh, Mesh
from fmesh._plan.plan import NoRank, OneRank, Reader
from fmesh._sharding.boxes import Shape, as_shape
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.info import TensorInfo
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.subclasses import Parts, contents
from fmesh._tensors.views import ShardReader
from fmesh._torch.dtensor import spec_of, waited
from fmesh._tree.containers import Shell, entries, saved_kind_of, shell_of
from fmesh._tree.traversal import MAX_DEPTH, Path, too_deep

LIKE, TARGET = "`like`", "the target"


class LikeTensor(NamedTuple):
    """A tensor, a DTensor or a LocalShard."""

    given: Any
    local: torch.Tensor
    """This rank's shard, which may be a subclass."""
    stored: torch.Tensor | Parts
    """What a checkpoint would hold of `local`."""
    shape: Shape
    sharding: NamedSharding | None = None
    device_mesh: DeviceMesh | None = None


class LikeInfo(NamedTuple):
    given: TensorInfo
    shape: Shape
    sharding: NamedSharding | None


class LikeSharding(NamedTuple):
    given: NamedSharding


class LikePerRank(NamedTuple):
    given: PerRank[Any]
    inner: "Like"


class LikeContainer(NamedTuple):
    given: Any
    shell: Shell
    children: Sequence["Like"]
    is_explicit: bool
    """Whether anything below asks for a tensor or a PerRank. If not, it means "whatever was saved there"."""


class LikeObject(NamedTuple):
    """In the target of `restore_into`."""

    given: Any
    states: Sequence["Like"]
    """Its state, or that of each object that is merged in it."""


class LikeAnything(NamedTuple):
    """Any other leaf. It stands for whatever was saved there."""

    given: Any


Like: TypeAlias = LikeTensor | LikeInfo | LikeSharding | LikePerRank | LikeContainer | LikeObject | LikeAnything


@attrs.frozen
class Template:
    root: Like
    meshes: Mapping[Mesh[Any], DeviceMesh | None]
    """Each mesh that occurs, with the DeviceMesh of a DTensor on it if there is one."""
    reader: Reader
    """Whom it is for. Shards in `like` give a reader without a rank their own."""
    subject: str = LIKE
    """What messages call it."""
    shard_meshes: Collection[Mesh[Any]] = ()
    """The meshes that its tensors and PerRanks lie on."""


def read_like(like: object, reader: Reader, objects: Mapping[int, Sequence[object]] | None = None) -> Template:
    """`objects` makes it a target: it has the states of each object in the tree, by the object's id."""
    walker = _LikeWalker(like, reader, objects or {}, LIKE if objects is None else TARGET)
    return Template(walker.visit(like, (), 0), walker.meshes, walker.reader, walker.subject, walker.shard_meshes)


class _LikeWalker:
    def __init__(self, like: object, reader: Reader, objects: Mapping[int, Sequence[object]], subject: str) -> None:
        self._like, self._has_rank = like, not isinstance(reader, NoRank)
        self._shards = ShardReader()
        self._seen: set[int] = set()
        self._objects, self.reader, self.subject = objects, reader, subject
        self.shard_meshes: set[Mesh[Any]] = set()
        self.meshes: dict[Mesh[Any], DeviceMesh | None] = {}

    def visit(self, given: Any, path: Path, depth: int) -> Like:
        if self._objects and id(given) in self._objects:
            return LikeObject(given, [self.visit(state, path, depth) for state in self._objects[id(given)]])
        kind = None if isinstance(given, torch.Tensor) else saved_kind_of(given)
        if kind is None and not isinstance(given, PerRank):
            try:
                return self._leaf(given)
            except (ValueError, FmeshError) as error:
                raise unusable(self.subject, path, error) from None
        if depth >= MAX_DEPTH:
            raise too_deep(self._like, path)
        if kind is None:
            if given.over is not None:
                self.meshes.setdefault(given.over)
                self.shard_meshes.add(given.over)
            return LikePerRank(given, self.visit(given.value, path, depth + 1))
        keys, items = entries(given, kind)
        children = [self.visit(item, path + (key,), depth + 1) for key, item in zip(keys, items, strict=True)]
        return LikeContainer(given, shell_of(given, kind, keys), children, any(map(_is_explicit, children)))

    def _leaf(self, given: Any) -> Like:
        if isinstance(given, DTensor):
            local, placed = self._shards.split(given)
            return self._shard(
                LikeTensor(given, local, contents(local), placed.shape, placed.sharding, spec_of(given).mesh),
                placed.rank,
            )
        if isinstance(given, torch.Tensor):
            local = waited(given)
            return LikeTensor(given, local, contents(local), tuple(given.shape))
        if isinstance(given, LocalShard):
            like = LikeTensor(given, given.data, contents(given.data), given.shape, given.sharding)
            return self._shard(like, given.rank)
        if isinstance(given, NamedSharding):
            self._note(given, None)
            return LikeSharding(given)
        if isinstance(given, TensorInfo):
            return self._info(given)
        if isinstance(given, Mesh | HasMesh):
            self.meshes.setdefault(given if isinstance(given, Mesh) else given.mesh)
        elif isinstance(given, DeviceMesh):
            self.meshes[self._shards.read(given)[0]] = given
        elif callable(getattr(given, "state_dict", None)) or isinstance(given, torch.Generator):
            cure = (
                "or to load a checkpoint use fmesh.restore_into"
                if self.subject == LIKE
                else "since it has no load_state_dict"
            )
            raise ValueError(f"a {type(given).__name__} is not a tree. Pass its state_dict(), {cure}")
        return LikeAnything(given)

    def _shard(self, like: LikeTensor, rank: int) -> LikeTensor:
        if isinstance(self.reader, NoRank):
            self.reader = OneRank(rank)
        elif rank != self.reader.rank:
            raise ValueError(f"this shard is rank {rank}'s, but rank {self.reader.rank}'s data is being read")
        self._note(like.sharding, like.device_mesh)
        return like

    def _info(self, info: TensorInfo) -> LikeInfo:
        if not isinstance(info.dtype, torch.dtype | np.dtype) or not isinstance(info.sharding, NamedSharding | None):
            raise ValueError(f"a TensorInfo has a shape, a dtype, and a NamedSharding or None, but got {brief(info)}")
        sharding = info.sharding if self._has_rank else None
        self._note(sharding, None)
        return LikeInfo(info, as_shape(info.shape), sharding)

    def _note(self, sharding: NamedSharding | None, device_mesh: DeviceMesh | None) -> None:
        if sharding is not None and id(sharding) not in self._seen:  # Hashing a mesh for each tensor would be slow.
            self._seen.add(id(sharding))
            self.shard_meshes.add(sharding.mesh)
            if self.meshes.get(sharding.mesh) is None:
                self.meshes[sharding.mesh] = device_mesh


def _is_explicit(like: Like) -> bool:
    return like.is_explicit if type(like) is LikeContainer else type(like) is not LikeAnything


def unusable(subject: str, path: Path, cause: Exception) -> CheckpointError:
    return CheckpointError(f"{subject} cannot be used at {name_path(path)}: {str(cause).rstrip('.')}.", path=path)


def by_key(like: Like) -> dict[Any, Like]:
    return dict(zip(like.shell.keys, like.children, strict=True)) if isinstance(like, LikeContainer) else {}


def likes_in(like: Like, path: Path = ()) -> Iterator[tuple[Path, Like]]:
    yield path, like
    if isinstance(like, LikePerRank):
        yield from likes_in(like.inner, path)
    elif isinstance(like, LikeObject):
        for state in like.states:
            yield from likes_in(state, path)
    elif isinstance(like, LikeContainer):
        for key, child in zip(like.shell.keys, like.children, strict=True):
            yield from likes_in(child, path + (key,))
