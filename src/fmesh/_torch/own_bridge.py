"""The Bridge of a universe whose root we make, and the part of torch's meshes that follows what is bound."""

import math
import sys
import threading
import weakref
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axis_factors, holds, plain_names, root_mesh
from fmesh._mesh.universe import Universe
from fmesh._torch import layouts, packed
from fmesh._torch.bridge import Bridge, reshape
from fmesh._torch.found_axes import UNBOUND, FoundAxes
from fmesh._torch.rank_map import AnyOrderSlicer, Owner, make_rank_map
from fmesh._torch.version import TORCH

_CLOSED = "<a group of a closed fmesh.Backend: use fmesh.bind(value, backend) to move it to an open one>"
_MOST_JOINED = 8
"""Joined names are made for at most this many axes of a mesh, since each axis doubles their number."""


class BoundAxis(NamedTuple):
    mesh: Mesh[Any]
    group: ProcessGroup
    may_merge: bool
    """Whether the group may carry merged collectives. A dedicated one, or one on another backend, may not."""
    has_options: bool


class OwnBridge(Bridge):
    """A Bridge on a root of our own, which knows all that was bound. Its meshes equal only those of one `owner`."""

    def __init__(self, device_type: str, universe: Universe, owner: str, rank: int) -> None:
        self._owner, self._whole = Owner(f"{owner}/{universe.id}"), root_mesh(universe)
        with _disable_current_modes():  # The first caller may be running under FakeTensorMode.
            rank_map = make_rank_map(self._owner, universe)
        root = _blank_root(device_type, rank)
        rank_map.root, rank_map.on_derived = weakref.ref(root), weakref.WeakMethod(self._note_derived)
        root._rank_map, root._flatten_rank_map, root._flatten_mapping = rank_map, (self._owner,), FoundAxes()
        sizes = self._whole.axis_sizes
        reshape(root, self._whole, algebra.row_major(sizes), rank)
        root._dim_group_names = [UNBOUND] * len(sizes) if holds(self._whole, rank) else []
        if holds(self._whole, rank):
            packed.plan_packed_tensors(root)
        super().__init__(root, rank)
        self._found: FoundAxes = root._flatten_mapping
        for name, axis in self._root_axes.items():
            self._found.note(name, axis)
        self._bound: set[Factors] = set()
        self._group_names: list[tuple[str, Factors, str]] = []
        """The name, the factors and the group's name of each bound axis, in the order of binding."""
        self._joined: dict[str, set[Factors]] = {}
        """The names that FSDP2 gives to several axes of a bound mesh when it flattens them, with their meanings."""
        self._note_joined(self._whole)
        self._lacking_groups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def tell(self, meshes: Sequence[Mesh[Any]], axes: Sequence[BoundAxis]) -> None:
        """Registers newly bound meshes and their new axes. All ranks of the universe get these calls in one order."""
        earlier_axes, earlier_merges = list(self._bound), len(self._found.merges)
        # The first axis with a given layout carries its merged collectives, so those without options go first.
        for axis in sorted(axes, key=lambda axis: (axis.has_options, plain_names(axis.mesh))):
            self._add(axis)
        for mesh in meshes:
            self._note_joined(mesh)
        self._enter_joined()
        self._mend_early_slices()
        self._outdate_graphs(list(self._found.merges)[earlier_merges:], earlier_axes)

    def _add(self, axis: BoundAxis) -> None:
        root, (name,), (factors,) = self._root, plain_names(axis.mesh), axis_factors(axis.mesh)
        root._pg_registry[axis.group.group_name] = axis.group  # Compiled code finds groups there.
        self._bound.add(factors)
        self._group_names.append((name, factors, axis.group.group_name))
        if name in self._root_axes and axis.mesh == self._whole[name]:
            root._dim_group_names[list(self._root_axes).index(name)] = axis.group.group_name
        has_name = self._found.note(name, factors) and name not in self._root_axes
        serves_merges = axis.may_merge and bool(factors) and factors not in self._found.merges
        if has_name or serves_merges:
            # For a root of one axis this is a second, equal mesh. The root in its own mapping would not pickle.
            made = self._derive(axis.mesh, [axis.group])
            made._layout = layouts.as_flattened(made._layout)
            if has_name:
                self._enter(name, made, factors)
            if serves_merges:
                self._found.merges[factors] = made

    def _enter(self, name: str, made: Any, factors: Factors) -> None:
        root = self._root
        self._found.enter(name, made)
        if not layouts.torch_can_slice([factors]):
            made._get_slice_mesh_layout = AnyOrderSlicer({name: factors})
            root._get_slice_mesh_layout = AnyOrderSlicer(self._root_axes)
        if isinstance(slicer := root._get_slice_mesh_layout, AnyOrderSlicer):
            slicer.found = self._found

    def _note_joined(self, mesh: Mesh[Any]) -> None:
        subsets: list[tuple[str, Factors]] = []
        for name, axis in list(zip(plain_names(mesh), axis_factors(mesh), strict=True))[:_MOST_JOINED]:
            longer = [(f"{names}_{name}", algebra.merge(factors + axis)) for names, factors in subsets]
            subsets += [(name, axis), *longer]
            for joined, factors in longer:
                self._joined.setdefault(joined, set()).add(factors)

    def _enter_joined(self) -> None:
        """Enters each flattened axis under the name that FSDP2 expects, whatever name it was bound with.

        A name with several meanings is left for torch's `_flatten`, which knows the one that is wanted.
        """
        for name, (factors, *others) in self._joined.items():
            merged = None if others else self._found.merges.get(factors)
            if merged is not None and not self._found.has_heard_of(name):
                self._found.note(name, factors)
                self._enter(name, self._copy_of(merged, _mesh_dim_names=(name,), _hash=None), factors)

    def _mend_early_slices(self) -> None:
        """Gives groups to the slices that torch took before their axes were bound. Its caches may reuse them."""
        names = dict(zip(self._root_axes, self._root._dim_group_names, strict=False))
        for derived in list(self._lacking_groups.values()):
            pairs = zip(derived._mesh_dim_names, getattr(derived, "_dim_group_names", ()), strict=False)
            derived._dim_group_names = [names[axis] if group == UNBOUND else group for axis, group in pairs]

    def _outdate_graphs(self, new_merges: Sequence[Factors], earlier_axes: Sequence[Factors]) -> None:
        """Invalidates compiled graphs, or a rank that recompiled would merge collectives that the others do not.

        A graph on disk also holds names of groups, and an adopted group's name may mean other ranks in the next job.
        """
        found = self._group_names, [(factors, each._dim_group_names) for factors, each in self._found.merges.items()]
        self._owner.merges = self._found.merges_tag = f"/{zlib.crc32(repr(found).encode()):08x}"
        joins_earlier_axes = any(_starts_with(new, old) for new in new_merges for old in earlier_axes if old)
        if joins_earlier_axes and "torch._dynamo" in sys.modules:
            torch.compiler.reset()

    def _note_derived(self, device_mesh: Any, axes: list[Factors]) -> None:
        for name, factors in zip(device_mesh._mesh_dim_names or (), axes, strict=False):
            self._found.note(name, factors)
        if UNBOUND in self._root._dim_group_names:
            self._lacking_groups[id(device_mesh)] = device_mesh

    def close(self) -> None:
        """Drops the groups, which stay open as long as anything refers to them."""
        root = self._root
        root._pg_registry.clear()
        # If one of these is pickled, it must not equal a live mesh in the job that loads it.
        root._rank_map.owner = owner = f"closed/{self._owner}"
        for made in (root, *self._made.values(), *self._found.every_mesh()):
            made._flatten_rank_map, made._hash = (owner,), None
            made._dim_group_names[:] = [_CLOSED] * len(made._dim_group_names)
        self._made.clear()


def _blank_root(device_type: str, rank: int) -> Any:
    """Returns a root with the fields of `DeviceMesh.__init__` that do not depend on the ranks. A test checks them."""
    root: Any = object.__new__(DeviceMesh)
    root._device_type, root._rank, root._root_mesh, root._pg_registry = device_type, rank, None, {}
    root._thread_id = threading.get_ident() if dist.get_backend() == "threaded" else None
    if TORCH >= (2, 15):
        root._preserve_rank_order = False
    return root


def _starts_with(axis: Factors, other: Factors) -> bool:
    """Returns whether an axis is `other` flattened with something finer."""
    size, other_size = (math.prod([size for size, _ in each]) for each in (axis, other))
    return (
        size > other_size
        and not size % other_size
        and algebra.compose(axis, [(other_size, size // other_size)]) == other
    )
