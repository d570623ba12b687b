"""Pairs the leaves of a tree with their partition specs, in a form that a compiled graph can hold."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from torch.distributed.tensor import Placement

from fmesh._binding.handles import LiveAxis, live_mesh, mesh_key
from fmesh._core.errors import LayoutError, TreeError
from fmesh._core.text import brief, name_path
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._ops.collectives import size_of
from fmesh._sharding.spec import NamedSharding, P, Written, written
from fmesh._tree.traversal import broadcast, flatten, unflatten


class LeafSpec(NamedTuple):
    name: str
    """What messages call the leaf."""
    partitions: Written
    mesh: str | None
    """The `mesh_key` of a NamedSharding, or None for a P."""

    def on(self, mesh: Mesh[Any]) -> NamedSharding:
        if self.mesh is not None and self.mesh != mesh_key(mesh):
            raise LayoutError(
                f"the sharding of {self.name} must be on mesh {mesh_text(mesh)}, but it is on another. To move state "
                "between meshes, use fmesh.reshard."
            )
        return NamedSharding(mesh, P(*self.partitions))


Rows: TypeAlias = Sequence[tuple[Any, str, LeafSpec | None]]
"""Each leaf of a tree, with its name and its spec."""


class SpecifiedTensors:
    """The leaves of a tree that are tensors with a spec. The specs are plain tuples, for an `opaque` function."""

    def __init__(self, rows: Rows) -> None:
        found = [(at, leaf, spec) for at, (leaf, _, spec) in enumerate(rows) if spec and isinstance(leaf, Tensor)]
        self._places = [at for at, _, _ in found]
        self.tensors = [leaf for _, leaf, _ in found]
        self.specs = [tuple(spec) for _, _, spec in found]

    def replaced_in(self, tree: object, tensors: Sequence[Tensor]) -> Any:
        leaves, structure = flatten(tree)
        for at, tensor in zip(self._places, tensors, strict=True):
            leaves[at] = tensor
        return unflatten(structure, leaves)


class Partitioning(NamedTuple):
    """How an input or an output of `shard_map` lies on the mesh."""

    spec: P
    placements: tuple[Placement, ...]
    counts: tuple[int, ...]
    """Into how many blocks each of its first dims is cut."""
    left_out: tuple[LiveAxis, ...]
    """The axes with several ranks that the spec does not name."""


@functools.lru_cache(maxsize=4096)
def split_of(handle: str, partitions: Written, mesh: str | None) -> Partitioning:
    live = live_mesh(handle)
    sharding = LeafSpec("a tensor", partitions, mesh).on(live.mesh)
    cuts = list(map(live.along, sharding.spec.partitions))
    left_out = [axis for axis in live.axes if axis.size > 1 and not any(axis in along for along in cuts)]
    return Partitioning(sharding.spec, sharding.placements, tuple(map(size_of, cuts)), tuple(left_out))


def with_specs(tree: object, specs: object, noun: str, argument: str) -> list[tuple[Any, str, LeafSpec | None]]:
    """Returns each leaf of `tree` with its name and its spec. `argument` is what the caller passed `specs` as."""
    try:
        rows = broadcast(specs, tree)
    except TreeError as error:
        raise TreeError(f"{argument} must be a prefix of the tree of {noun}s: {error}", path=error.path) from None
    found: list[tuple[Any, str, LeafSpec | None]] = []
    for path, leaf, spec in rows:
        name = f"{noun} {name_path(path)}" if path else f"the {noun}"
        if isinstance(spec, NamedSharding):
            found.append((leaf, name, LeafSpec(name, written(spec.spec), mesh_key(spec.mesh))))
        elif isinstance(spec, P):
            found.append((leaf, name, LeafSpec(name, written(spec), None)))
        elif spec is None:
            found.append((leaf, name, None))
        else:
            raise TypeError(f"{argument} holds a P, such as P('dp'), for each tensor, but {name} has {brief(spec)}.")
    return found
