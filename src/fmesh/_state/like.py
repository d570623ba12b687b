"""Reads `like`: which tensors a rank wants, and how they are sharded."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._binding.bound import BoundMesh
from fmesh._core.errors import CheckpointError, FmeshError
from fmesh._core.text import name_path
from fmesh._mesh.mesh import Mesh
from fmesh._sharding.boxes import Shape
from fmesh._sharding.spec import NamedSharding
from fmesh._state.scan import check_plain
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.views import ShardReader
from fmesh._torch.dtensor import spec_of, waited
from fmesh._tree.containers import Shell, entries, kind_of, shell_of
from fmesh._tree.traversal import MAX_DEPTH, Path, too_deep


@attrs.define(eq=False)
class Target:
    """A leaf that asks for a tensor. A NamedSharding has neither `local` nor `shape`."""

    given: Any
    local: torch.Tensor | None
    shape: Shape | None
    sharding: NamedSharding | None = None
    rank: int | None = None
    home: DeviceMesh | None = None


@attrs.define(eq=False)
class Branch:
    given: Any
    shell: Shell
    children: list["Like"]
    is_explicit: bool
    """Whether a Target or a PerRank lies below. If not, the branch means "whatever was saved there"."""


@attrs.define(eq=False)
class Wrapped:
    given: PerRank[Any]
    inner: "Like"


@attrs.define(eq=False)
class Other:
    given: Any


Like: TypeAlias = Target | Branch | Wrapped | Other


class LikeReader:
    def __init__(self, like: object, rank: int | None) -> None:
        self._like, self._rank = like, rank
        self._reader = ShardReader()
        self._seen: set[int] = set()
        self.homes: dict[Mesh[Any], DeviceMesh | None] = {}
        """Each mesh that occurs, with the DeviceMesh of a DTensor on it if there is one."""
        self.shard_rank = rank
        """`rank`, or without one the rank whose shards `like` holds."""
        self.root = self._visit(like, (), 0)

    def _visit(self, given: Any, path: Path, depth: int) -> Like:
        kind = None if isinstance(given, torch.Tensor) else kind_of(given)
        if kind is None and not isinstance(given, PerRank):
            try:
                return self._leaf(given)
            except (ValueError, FmeshError) as error:
                raise CheckpointError(
                    f"`like` cannot be used at {name_path(path)}: {str(error).rstrip('.')}."
                ) from None
        if depth >= MAX_DEPTH:
            raise too_deep(self._like, path)
        if kind is None:
            if given.over is not None:
                self.homes.setdefault(given.over)
            return Wrapped(given, self._visit(given.value, path, depth + 1))
        keys, items = entries(given, kind)
        children = [self._visit(item, path + (key,), depth + 1) for key, item in zip(keys, items, strict=True)]
        return Branch(given, shell_of(given, kind, keys), children, any(map(is_explicit, children)))

    def _leaf(self, given: Any) -> Like:
        if isinstance(given, DTensor):
            local, placed = self._reader.split(given)
            target = Target(given, local, placed.shape, placed.sharding, placed.rank, spec_of(given).mesh)
        elif isinstance(given, torch.Tensor):
            check_plain(waited(given))
            return Target(given, waited(given), tuple(given.shape))
        elif isinstance(given, LocalShard):
            target = Target(given, given.data, given.shape, given.sharding, given.rank)
        elif isinstance(given, NamedSharding):
            target = Target(given, None, None, given, self._rank)
        else:
            if isinstance(given, Mesh | BoundMesh):
                self.homes.setdefault(given if isinstance(given, Mesh) else given.mesh)
            elif isinstance(given, DeviceMesh):
                self.homes[self._reader.read(given)[0]] = given
            elif callable(getattr(given, "state_dict", None)):
                raise ValueError(f"a {type(given).__name__} is not a tree. Pass its state_dict()")
            return Other(given)
        if target.local is not None:
            check_plain(target.local)
            if self.shard_rank is None:
                self.shard_rank = target.rank
            elif target.rank != self.shard_rank:
                raise ValueError(f"this shard is rank {target.rank}'s, but rank {self.shard_rank}'s data is being read")
        if target.sharding is not None and id(target.sharding) not in self._seen:
            self._seen.add(id(target.sharding))
            if self.homes.get(target.sharding.mesh) is None:
                self.homes[target.sharding.mesh] = target.home
        return target


def paths_in(like: Like, path: Path = ()) -> Iterator[Path]:
    yield path
    if isinstance(like, Wrapped):
        yield from paths_in(like.inner, path)
    elif isinstance(like, Branch):
        for key, child in zip(like.shell.keys, like.children, strict=True):
            yield from paths_in(child, path + (key,))


def is_explicit(like: Like) -> bool:
    return like.is_explicit if type(like) is Branch else type(like) is not Other
