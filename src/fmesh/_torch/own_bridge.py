"""The Bridge of a universe whose root we make, and the part of torch's meshes that follows what is bound."""

import itertools
import math
import sys
import weakref
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axis_factors, holds, plain_names, root_mesh
from fmesh._mesh.universe import Universe
from fmesh._sharding.boxes import row_major_stride
from fmesh._torch import layouts
from fmesh._torch.bridge import Bridge, reshape
from fmesh._torch.found_axes import UNBOUND, FoundAxes, Meanings, spare_key
from fmesh._torch.rank_map import AnyOrderSlicer, Owner, make_rank_map

_CLOSED = "<a group of a closed fmesh.Backend: use fmesh.bind(value, backend) to move it to an open one>"
_MOST_JOINED = 8


class BoundAxis(NamedTuple):
    mesh: Mesh[Any]
    group: ProcessGroup
    may_merge: bool
    """Whether its backend is the usual one, so that it may carry the collectives of other axes."""


class OwnBridge(Bridge):
    """A Bridge on a root of our own, which knows all that was bound. Its meshes equal only those of one `owner`."""

    def __init__(self, device_type: str, universe: Universe, owner: str, rank: int) -> None:
        self._owner, self._whole = Owner(f"{owner}/{universe.id}"), root_mesh(universe)
        with _disable_current_modes():  # The first to ask may be under FakeTensorMode.
            one_rank = torch.full((1,), rank, dtype=torch.int, device="cpu")
            root: Any = DeviceMesh(device_type, one_rank, _init_backend=False)
            rank_map = make_rank_map(self._owner, universe)
        rank_map.root, rank_map.on_derived = weakref.ref(root), weakref.WeakMethod(self._note_derived)
        root._rank_map, root._flatten_rank_map, root._flatten_mapping = rank_map, (self._owner,), FoundAxes()
        sizes = self._whole.axis_sizes
        reshape(root, self._whole, [(pair,) for pair in zip(sizes, row_major_stride(sizes), strict=True)], rank)
        root._dim_group_names = [UNBOUND] * len(sizes) if holds(self._whole, rank) else []
        super().__init__(root, rank)
        self._meanings = Meanings()
        for name, axis in self._root_axes.items():
            self._meanings.note(name, axis, root._flatten_mapping)
        self._merges: dict[Factors, Any] = {}
        """The one-axis DeviceMesh that serves each layout."""
        self._joined: dict[str, Factors] = {}
        """The names that FSDP2 gives to several axes of a bound mesh when it flattens them."""
        self._note_joined(self._whole)
        self._lacking_groups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def tell(self, meshes: Sequence[Mesh[Any]], axes: Sequence[BoundAxis]) -> None:
        """Of meshes that were bound, and of their new axes. Every rank of the universe hears the same, in one order."""
        root, earlier = self._root, list(self._merges)
        for axis in axes:
            self._add(axis)
        for mesh in meshes:
            self._note_joined(mesh)
        for name, factors in self._joined.items():
            if factors in self._merges and name not in self._meanings and name not in root._flatten_mapping:
                alias = self._copy_of(self._merges[factors], _mesh_dim_names=(name,), _hash=None)
                self._enter(name, alias, factors)
        for derived in list(self._lacking_groups.values()):  # torch's caches may hand these out again.
            names = dict(zip(self._root_axes, root._dim_group_names, strict=True))
            pairs = zip(derived._mesh_dim_names, getattr(derived, "_dim_group_names", ()), strict=False)
            derived._dim_group_names = [names[axis] if group == UNBOUND else group for axis, group in pairs]
        new = [factors for factors in self._merges if factors not in earlier]
        if new:
            found = [(factors, each._dim_group_names) for factors, each in self._merges.items()]
            self._owner.merges = f"/{zlib.crc32(repr(found).encode()):08x}"
        if "torch._dynamo" in sys.modules and any(_starts_with(each, old) for each in new for old in earlier):
            # A rank that compiled anew would merge collectives which the others' graphs still run one by one.
            torch.compiler.reset()

    def _add(self, axis: BoundAxis) -> None:
        root, (name,), (factors,) = self._root, plain_names(axis.mesh), axis_factors(axis.mesh)
        root._pg_registry[axis.group.group_name] = axis.group  # Compiled code finds groups there.
        mapping = root._flatten_mapping
        if not axis.may_merge:
            mapping.by_name_only.add(axis.group.group_name)
        if name in self._root_axes and axis.mesh == self._whole[name]:
            root._dim_group_names[list(self._root_axes).index(name)] = axis.group.group_name
        has_name = self._meanings.note(name, factors, mapping) and name not in self._root_axes
        serves_merges = axis.may_merge and bool(factors) and factors not in self._merges
        if has_name or serves_merges:
            # For a root of one axis this is a second, equal mesh. The root in its own mapping would not pickle.
            made = self._derive(axis.mesh, [axis.group])
            self._enter(name if has_name else spare_key(name, mapping), made, factors)
            if serves_merges:
                self._merges[factors] = made

    def _enter(self, key: str, made: Any, factors: Factors) -> None:
        root = self._root
        root._flatten_mapping[key] = made
        if not layouts.torch_can_slice([factors]):
            made._get_slice_mesh_layout = AnyOrderSlicer({made._mesh_dim_names[0]: factors})
            root._get_slice_mesh_layout = AnyOrderSlicer(self._root_axes)
        if isinstance(slicer := root._get_slice_mesh_layout, AnyOrderSlicer):
            slicer.found = root._flatten_mapping

    def _note_joined(self, mesh: Mesh[Any]) -> None:
        axes = [pair for pair in zip(plain_names(mesh), axis_factors(mesh), strict=True) if pair[1]][:_MOST_JOINED]
        for count in range(2, len(axes) + 1):
            for chosen in itertools.combinations(axes, count):
                names, factors = zip(*chosen, strict=True)
                self._joined.setdefault("_".join(names), algebra.merge(itertools.chain(*factors)))

    def _note_derived(self, device_mesh: Any, axes: list[Factors]) -> None:
        mapping = self._root._flatten_mapping
        for name, factors in zip(device_mesh._mesh_dim_names or (), axes, strict=False):
            if name in mapping and name not in self._meanings:
                self._meanings.note(name, layouts.from_torch(mapping[name]._layout)[0], mapping)
            self._meanings.note(name, factors, mapping)
        if UNBOUND in self._root._dim_group_names:
            self._lacking_groups[id(device_mesh)] = device_mesh

    def close(self) -> None:
        """Drops the groups, which stay open as long as anything refers to them."""
        root = self._root
        root._pg_registry.clear()
        # If one of these is pickled, it must not equal a live mesh in the job that loads it.
        root._rank_map.owner = owner = f"closed/{self._owner}"
        for made in (root, *self._made.values(), *dict.values(root._flatten_mapping)):
            made._flatten_rank_map, made._hash = (owner,), None
            made._dim_group_names[:] = [_CLOSED] * len(made._dim_group_names)
        self._made.clear()


def _starts_with(axis: Factors, other: Factors) -> bool:
    """Whether an axis is `other` flattened with something finer."""
    size, other_size = (math.prod([size for size, _ in each]) for each in (axis, other))
    return (
        size > other_size
        and not size % other_size
        and algebra.compose(axis, [(other_size, size // other_size)]) == other
    )
