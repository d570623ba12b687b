"""Applies the workarounds of `merges`, `packed` and `shape_guard` to a DeviceMesh that torch made.

It stays the user's mesh, so its pickles must go on loading without fmesh.
"""

import codecs
import collections
import copy
import functools
import gc
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.distributed.device_mesh import DeviceMesh

from fmesh._torch import dtensor, packed, shape_guard
from fmesh._torch.bridge import root_of
from fmesh._torch.frames import locals_of
from fmesh._torch.merges import Merging, merging_now
from fmesh._torch.meshes import is_ours


class _FlattenedMeshes(dict[str, Any]):
    """A stand-in for the root's `_flatten_mapping`, which hides the flattened meshes where merging would be wrong."""

    def values(self) -> Any:
        return [] if self and merging_now() is Merging.FORBIDDEN else super().values()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FlattenedMeshes":
        shape_guard.add_if_guarding()
        made = memo[id(self)] = _FlattenedMeshes()
        made.update(copy.deepcopy(dict(self), memo))
        return made

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, iter(self.items())


class _MethodName(str):
    """The key of an overridden method. It is pickled as another name, so a loaded object has torch's method again."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # This is the only function that `weights_only` allows and that can return a str.
        return codecs.encode, (codecs.encode(f"was_{self}", "rot13"), "rot13")


class _Method(functools.partial[Any]):
    """An override of a method on one instance. It is pickled as an empty value, which loads without fmesh."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return collections.OrderedDict, ()


def _override(instance: object, name: str, function: Callable[..., object], *args: object) -> None:
    vars(instance)[_MethodName(name)] = _Method(function, *args)


def _plan_packed_tensors(device_mesh: object) -> None:
    _override(device_mesh, "_is_current_rank_part_of_mesh", packed.is_in_mesh)


def _list_ranks(ranks: torch.Tensor) -> list[int]:
    """Stands in for the rank map's `tolist`, which torch calls as it derives a mesh."""
    if (caller := locals_of("DeviceMesh.__init__", within=1)) is not None:
        _plan_packed_tensors(caller["self"])
    return ranks.tolist()


def _all_device_meshes() -> list[Any]:
    """Finds all DeviceMeshes as referrers of their class, including those that a trainer's `gc.freeze` has hidden."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    found = gc.get_referrers(DeviceMesh)
    if was_frozen:
        gc.freeze()
    return found


def is_protected(device_mesh: DeviceMesh) -> bool:
    """Returns whether a mesh has the workarounds, as fmesh's own and adopted ones do."""
    return is_ours(device_mesh) or isinstance(root_of(device_mesh)._flatten_mapping, _FlattenedMeshes)


def protect(root: Any) -> None:
    """Applies the workarounds to a root and to every mesh under it, including those that torch derives later."""
    if isinstance(root._flatten_mapping, _FlattenedMeshes):
        return
    root._flatten_mapping = _FlattenedMeshes(root._flatten_mapping)
    if root.get_coordinate() is None:
        return
    # DTensor's caches return the first equal mesh, so no slice may be left out, and torch keeps no list of them.
    for each in _all_device_meshes():
        if type(each) is DeviceMesh and getattr(each, "_rank_map", None) is root._rank_map:
            _plan_packed_tensors(each)
    _override(root._rank_map, "tolist", _list_ranks, root._rank_map.detach())
    dtensor.clear_caches()
