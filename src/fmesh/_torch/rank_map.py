"""The tensor that torch hands from a DeviceMesh to everything derived from it, marked with its owner.

DeviceMesh equality ignores groups, and DTensor's per-thread caches and compiled graphs return the first equal
mesh that they saw. Meshes of two Backends, ranks or universes must therefore be unequal, and the rank map is
the only thing that slicing and concatenation inherit.
"""

import codecs
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fmesh._core.errors import AxisError, BindError
from fmesh._mesh.factors import Factors
from fmesh._mesh.queries import ranks_of, root_mesh
from fmesh._mesh.rank_order import Strided
from fmesh._mesh.universe import Universe
from fmesh._torch import layouts, packed, shape_guard


class AnyOrderSlicer:
    """Stands in for `DeviceMesh._get_slice_mesh_layout` on a mesh whose strides do not descend.

    DTensor slices a mesh to see whether consecutive collectives can be merged, as in `clip_grad_norm_`, and
    torch 2.11 to 2.16 raise there for such a mesh. Our groups are in mesh order, so any order is right.
    """

    found: Mapping[str, Any] = {}
    """The root's mapping of further axes by name. It is empty on any other mesh."""

    def __init__(self, axes: dict[str, Factors]) -> None:
        self.axes = axes

    def __call__(self, names: Sequence[str]) -> Any:
        axes = {
            name: layouts.from_torch(self.found[name]._layout)[0] for name in names if name in self.found
        } | self.axes
        if len(set(names)) != len(names) or not axes.keys() >= set(names):
            raise AxisError(f"a slice needs distinct axes out of {(*self.axes, *self.found)}, but got {tuple(names)}.")
        return layouts.to_torch([axes[name] for name in names])


def allow_any_order(device_mesh: Any, axes: Sequence[Factors]) -> None:
    if device_mesh._mesh_dim_names and not layouts.torch_can_slice(axes):
        named = dict(zip(device_mesh._mesh_dim_names, axes, strict=True))
        device_mesh._get_slice_mesh_layout = AnyOrderSlicer(named)


class Owner(str):
    """The identity of a mesh. Its repr, which keys torch's disk cache of graphs, also covers the known merges."""

    merges = ""

    def __repr__(self) -> str:
        return repr(f"{self}{self.merges}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Owner":
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # It loads as a plain str, through the only function that `weights_only` allows and that can return one.
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


class RankMap(torch.Tensor):
    """A universe's ranks. Operations on it give plain tensors."""

    owner: str
    universe: Universe
    root: "weakref.ref[Any] | None"
    plain: torch.Tensor
    """The same ranks as a plain tensor, since FakeTensorMode and LocalTensorMode refuse a subclass."""
    on_derived: "weakref.WeakMethod[Callable[[Any, list[Factors]], None]] | None"
    """This is called with each mesh that torch derives, while that mesh is being made."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def tolist(self) -> list[Any]:
        """Returns `[owner]`, which `DeviceMesh.__init__` keeps as the mesh's identity in place of every rank.

        Comparing and hashing a mesh then costs O(axes). This call is also our only contact with the meshes that torch
        derives, such as FSDP2's concatenation of dp and tp, so it reaches them through the frame.
        """
        caller = sys._getframe(1)
        if caller.f_code.co_qualname == "DeviceMesh.__init__":
            device_mesh = caller.f_locals["self"]
            allow_any_order(device_mesh, axes := layouts.from_torch(device_mesh._layout))
            if (root := device_mesh._root_mesh) is not None and root.get_coordinate() is not None:
                packed.plan_packed_tensors(device_mesh)
            if self.on_derived is not None and (listener := self.on_derived()) is not None:
                listener(device_mesh, axes)
        elif caller.f_code.co_name == "_sym_get_coordinate":
            # This is the one place where torch wants the ranks themselves, under `compile_on_one_rank`.
            return list(self.universe.ranks)
        return [self.owner]

    def as_strided(self, size: Any, stride: Any, storage_offset: Any = None) -> torch.Tensor:
        """Refuses to let torch's `_flatten` and `_unflatten` make groups whose ranks it would reorder.

        torch sorts them, and then uses such a group for every collective that it can merge, which scrambles data.
        """
        ranks = torch.as_strided(self.plain, size, stride, storage_offset)
        caller = sys._getframe(1).f_back
        if caller is not None and caller.f_code.co_name == "_init_one_process_group":
            members = ranks.reshape(-1, caller.f_locals["sub_layout"].numel())
            if (members.diff() < 0).any():
                raise BindError(
                    f"torch sorts the ranks of the groups that it makes, but axis {caller.f_locals['dim_name']!r} "
                    "does not ascend. Flatten or unflatten the fmesh Mesh, and bind that."
                )
        return ranks

    def clone(self, *, memory_format: Any = None) -> torch.Tensor:
        return self.plain.clone()

    def _describe(self) -> str:
        return f"RankMap({self.owner!r})"

    # torch's own repr would format what `tolist` returns as numbers.
    __repr__: Any = _describe

    def __deepcopy__(self, memo: dict[int, Any]) -> "RankMap":
        shape_guard.add_if_guarding()
        # A copied mesh keeps the root, where compiled code looks for groups. A copied root keeps up with later binds.
        root = None if self.root is None else self.root()
        if root is not None:
            for shared in (root, root._flatten_mapping, root._dim_group_names):
                memo.setdefault(id(shared), shared)
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return make_rank_map, (str(self.owner), self.universe)


def make_rank_map(owner: str, universe: Universe) -> RankMap:
    order = ranks_of(root_mesh(universe))
    if isinstance(order, Strided) and len(order.factors) == 1:
        size, step = order.factors[0]
        ranks = torch.arange(order.start, order.start + size * step, step, dtype=torch.int, device="cpu")
    else:
        ranks = torch.tensor(order.expand(), dtype=torch.int, device="cpu")
    rank_map = ranks.as_subclass(RankMap)
    rank_map.owner, rank_map.universe, rank_map.plain = owner, universe, ranks
    rank_map.root = rank_map.on_derived = None
    return rank_map


# A raw `torch.save` of a DTensor names these, so the names are part of the stored format.
PICKLED: dict[str, Any] = {
    "_make_rank_map": make_rank_map,
    "_AnyOrderSlicer": AnyOrderSlicer,
    "_is_in_mesh": packed.is_in_mesh,
}
