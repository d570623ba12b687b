"""Detaches values from the running job."""

import gc
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._binding.backend import Backend
from fmesh._binding.bound import BoundMesh
from fmesh._core.errors import BindError, FmeshError
from fmesh._core.text import name_path
from fmesh._core.value import Opaque
from fmesh._mesh.mesh import A, Mesh
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard, trusted_shard
from fmesh._tensors.views import ShardReader, flagged_like
from fmesh._torch import sharded_tensor
from fmesh._tree.hints import ClassTree
from fmesh._tree.traversal import MAX_DEPTH, Path, map_with_path, too_deep

K = TypeVar("K")

_INERT = (str, bytes, int, float, type(None), torch.Tensor, Opaque, type, types.ModuleType, types.FunctionType)
_HIDING_DEPTH = 16


def map_state(f: Callable[[Path, Any], Any], tree: object) -> Any:
    """Works like `tree.map_with_path`, but also goes inside PerRank, and adds the path to fmesh's own errors."""
    return _map_below(f, tree, tree, (), 0)


def _map_below(f: Callable[[Path, Any], Any], root: object, subtree: object, prefix: Path, depth: int) -> Any:
    def visit(inner: Path, leaf: object) -> Any:
        path = prefix + inner
        if max(len(path), depth) > MAX_DEPTH:
            raise too_deep(root, path)
        if isinstance(leaf, PerRank):
            return PerRank(_map_below(f, root, leaf.value, path, depth + 1), leaf.over)
        try:
            return f(path, leaf)
        except FmeshError as error:
            keys = ["<DTensor>" if type(key) is DTensor else key for key in path]
            raise BindError(f"at {name_path(keys)}: {error}" if path else str(error), path=tuple(keys)) from None

    return map_with_path(visit, subtree)


def _hides_live_value(leaf: object) -> bool:
    """Returns whether a leaf holds, within a few references, something that binding would replace."""
    level, seen = [leaf], {id(leaf)}
    for _ in range(_HIDING_DEPTH):
        found = {id(each): each for each in gc.get_referents(*level) if id(each) not in seen}
        if any(issubclass(type(each), DTensor | LocalShard | DeviceMesh | BoundMesh) for each in found.values()):
            return True
        seen.update(found)
        level = [each for each in found.values() if not issubclass(type(each), _INERT)]
    return False


class Unbinder:
    """Converts the leaves of one tree. A DTensor that occurs twice gives one LocalShard."""

    def __init__(self) -> None:
        self.reader = ShardReader()
        self._shards: dict[int, LocalShard] = {}

    def __call__(self, path: Path, leaf: object) -> Any:
        if DTensor in map(type, path):
            raise BindError("a DTensor cannot be a key. For an optimizer's state, pass its state_dict().")
        if isinstance(leaf, DTensor):
            if id(leaf) not in self._shards:
                local, placed = self.reader.split(leaf)
                data = flagged_like(local.detach(), leaf)
                self._shards[id(leaf)] = trusted_shard(data, placed.sharding, placed.shape, placed.rank, placed.stride)
            return self._shards[id(leaf)]
        if isinstance(leaf, BoundMesh):
            return leaf.mesh
        if isinstance(leaf, DeviceMesh):
            return self.reader.read(leaf)[0]
        if sharded_tensor.is_sharded_tensor(leaf):
            raise BindError(sharded_tensor.ADVICE)
        if isinstance(leaf, Backend | ProcessGroup):
            raise BindError(
                f"a {type(leaf).__name__} belongs to this job and has no unbound form. Keep the mesh instead."
            )
        if not isinstance(leaf, _INERT) and _hides_live_value(leaf):
            raise BindError(
                f"a {type(leaf).__name__} is not a tree, but holds sharded tensors or meshes. "
                "Pass its state_dict(), or a dict or dataclass of its parts."
            )
        return leaf


@overload
def unbind(value: BoundMesh[A]) -> Mesh[A]: ...
@overload
def unbind(value: Mesh[A]) -> Mesh[A]: ...
@overload
def unbind(value: DeviceMesh) -> Mesh[str]: ...
@overload
def unbind(value: DTensor | LocalShard) -> LocalShard: ...
@overload
def unbind(value: dict[K, BoundMesh[A]]) -> dict[K, Mesh[A]]: ...
@overload
def unbind(value: list[BoundMesh[A]]) -> list[Mesh[A]]: ...
@overload
def unbind(value: tuple[BoundMesh[A], ...]) -> tuple[Mesh[A], ...]: ...
@overload
def unbind(value: dict[K, DTensor]) -> dict[K, LocalShard]: ...
@overload
def unbind(value: list[DTensor]) -> list[LocalShard]: ...
@overload
def unbind(value: tuple[DTensor, ...]) -> tuple[LocalShard, ...]: ...
@overload
def unbind(value: ClassTree) -> ClassTree: ...
@overload
def unbind(value: dict[K, Any]) -> dict[K, Any]: ...
@overload
def unbind(value: object) -> Any: ...
def unbind(value: object) -> Any:
    """The same tree without live groups: the inverse of `bind`. Local, and no data is copied.

    A BoundMesh or a DeviceMesh becomes a Mesh, and a DTensor a LocalShard. Those that torch made are welcome,
    also when they were loaded from a plain `torch.save` file.
    """
    return map_state(Unbinder(), value)
