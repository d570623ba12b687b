"""Turns a live tree into an outline and its leaves, refusing by path whatever would not come back as it is."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._binding.bound import BoundMesh
from fmesh._binding.claims import check_fits
from fmesh._core.errors import CheckpointError, FmeshError
from fmesh._core.text import name_path
from fmesh._mesh import rank_order
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import holds, mesh_text, ranks_of
from fmesh._sharding.spec import NamedSharding
from fmesh._state import values
from fmesh._state.forms import CONTAINERS, DICT, FACTORIES, ArrayForm, ContainerForm, PerRankForm
from fmesh._state.names import Names, child_name
from fmesh._state.outline import ATTRIBUTES, ArrayNode, ContainerNode, Node, PerRankNode, ValueNode, is_attribute_name
from fmesh._tensors.dtypes import DTYPE_NAMES, numpy_dtype
from fmesh._tensors.memory import Data, check_plain
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.views import ShardReader, view_key
from fmesh._torch.dtensor import Placed, waited
from fmesh._tree.containers import Kind, entries, kind_of, shell_of
from fmesh._tree.traversal import MAX_DEPTH, Path, too_deep

_BASES = ("Counter", "defaultdict", "OrderedDict", "dict", "deque", "list", "tuple")
_WHAT_IT_HOLDS = (
    " It holds tensors, numpy arrays and scalars, None, bool, int, float, complex, str, bytes, meshes and "
    "shardings. Save an object's state_dict(), or convert it to one of those."
)


class ArrayLeaf(NamedTuple):
    path: Path
    node: ArrayNode
    data: Data
    """This rank's shard, or the whole array."""
    is_outside: bool = False
    """Whether it is a DTensor whose mesh leaves this rank out."""


class ValueLeaf(NamedTuple):
    path: Path
    node: ValueNode


class PerRankLeaf(NamedTuple):
    path: Path
    node: PerRankNode
    inner: "Scan"


Leaf: TypeAlias = ArrayLeaf | ValueLeaf | PerRankLeaf


@attrs.frozen
class Scan:
    """One rank's tree. Ranks whose trees are alike get equal outlines.

    Who writes is decided later, so until then each node names the first rank that could.
    """

    root: Node
    leaves: Sequence[Leaf]


def scan_tree(tree: object, rank: int, world_size: int) -> Scan:
    return _Scanner(tree, rank, world_size, (), is_per_rank=False).scan()


def _container_form(container: Any, kind: Kind) -> ContainerForm:
    if kind is Kind.FIELDS or kind is Kind.NAMEDTUPLE:
        return ContainerForm("fields" if kind is Kind.FIELDS else "namedtuple")
    base = next(name for name in _BASES if isinstance(container, CONTAINERS[name][0]))
    if isinstance(container, collections.defaultdict) and container.default_factory is not None:
        for name, factory in FACTORIES.items():
            if container.default_factory is factory:
                return ContainerForm(base, name)
        raise ValueError(f"a defaultdict's factory must be one of {', '.join(FACTORIES)}. Convert it with dict()")
    return ContainerForm(base, getattr(container, "maxlen", None) if base == "deque" else None)


def _take_apart(container: Any, kind: Kind) -> tuple[ContainerForm, dict[Any, Any]]:
    form, children = DICT, container
    if type(container) is not dict:
        keys, items = entries(container, kind)
        form, children = _container_form(container, kind), dict(zip(keys, items, strict=True))
        found = shell_of(container, kind, keys).attributes or {}
        if attributes := {name: value for name, value in found.items() if is_attribute_name(name)}:
            if form.kind not in ("OrderedDict", "fields"):
                raise ValueError(f"a {form.kind} comes back without attributes, but this one has {list(attributes)}")
            children[ATTRIBUTES] = attributes
    for key in children:
        if type(key) is not str and key is not ATTRIBUTES:
            try:
                values.encode(key)
            except ValueError as error:
                raise ValueError(f"{error} as a key. Convert {key!r} to a plain str or int") from None
    return form, children


class _Scanner:
    """Scans one tree, or the value of the PerRank at `prefix`."""

    def __init__(self, tree: object, rank: int, world_size: int, prefix: Path, *, is_per_rank: bool) -> None:
        self._tree, self._rank, self._world_size = tree, rank, world_size
        self._prefix, self._is_per_rank = prefix, is_per_rank
        self._reader = ShardReader()
        self._names = Names()
        self._kinds: dict[tuple[Any, ...], tuple[ArrayForm, int, bool]] = {}
        self._tied_names: dict[object, str] = {}
        self._leaves: list[Leaf] = []

    def scan(self) -> Scan:
        return Scan(self._visit(self._tree, self._prefix, None, len(self._prefix) + self._is_per_rank), self._leaves)

    def _visit(self, given: Any, path: Path, name: str | None, depth: int) -> Node:
        try:
            kind = None if isinstance(given, torch.Tensor) else kind_of(given)
            if kind is None or (type(given) in (list, tuple) and values.SCALARS.issuperset(map(type, given))):
                self._leaves.append(leaf := self._leaf(given, path, name))
                return leaf.node
            form, children = _take_apart(given, kind)
        except CheckpointError:
            raise
        except (ValueError, FmeshError) as error:
            advice = _WHAT_IT_HOLDS if isinstance(error, values.UnknownType) else ""
            text = f"cannot save {name_path(path)}: {str(error).rstrip('.')}.{advice}"
            raise CheckpointError(text, path=path) from error
        if depth >= MAX_DEPTH:
            raise too_deep(self._tree, path[len(self._prefix) :])
        nodes = {
            key: self._visit(child, path + (key,), child_name(name, key), depth + 1) for key, child in children.items()
        }
        return ContainerNode(form, nodes)

    def _leaf(self, leaf: Any, path: Path, name: str | None) -> Leaf:
        if isinstance(leaf, DTensor):
            local, placed = self._reader.split(leaf)
            return self._tensor(leaf, local, placed, path, name)
        if isinstance(leaf, torch.Tensor):
            return self._tensor(leaf, waited(leaf), None, path, name)
        if type(leaf) is LocalShard:
            placed = self._reader.intern(leaf.sharding, leaf.shape, None, leaf.rank)
            return self._tensor(leaf.data, leaf.data, placed, path, name)
        if type(leaf) is np.ndarray:
            form = ArrayForm("ndarray", numpy_dtype(leaf.dtype.str).str, leaf.shape)
            return ArrayLeaf(path, ArrayNode(form, self._name_of(id(leaf), name)), leaf)
        if type(leaf) is bytes:
            return ArrayLeaf(path, ArrayNode(ArrayForm("bytes", "uint8", (len(leaf),)), self._names.take(name)), leaf)
        if type(leaf) is PerRank:
            return self._per_rank(leaf, path, name)
        if isinstance(leaf, BoundMesh | DeviceMesh):
            leaf = values.ToBind(leaf.mesh if isinstance(leaf, BoundMesh) else self._reader.read(leaf)[0])
        return ValueLeaf(path, ValueNode(values.encode(leaf)))

    def _tensor(
        self, outer: torch.Tensor, local: torch.Tensor, placed: Placed | None, path: Path, name: str | None
    ) -> ArrayLeaf:
        check_plain(local)
        if local.is_meta:
            raise ValueError("a tensor on the meta device has no data")
        is_parameter, requires_grad = isinstance(outer, torch.nn.Parameter), outer.requires_grad
        key = placed or local.shape, local.dtype, is_parameter, requires_grad
        found = self._kinds.get(key)
        if found is None:
            form = ArrayForm("parameter" if is_parameter else "tensor", DTYPE_NAMES[local.dtype], (), requires_grad)
            if placed is None:
                found = attrs.evolve(form, shape=tuple(local.shape)), 0, False
            else:
                form = attrs.evolve(form, shape=placed.shape, sharding=self._own_sharding(placed))
                found = form, ranks_of(placed.sharding.mesh)[0], not holds(placed.sharding.mesh, self._rank)
            self._kinds[key] = found
        form, writer, is_outside = found
        node = ArrayNode(form, self._name_of((placed, *view_key(local)), name), writer)
        return ArrayLeaf(path, node, local, is_outside)

    def _name_of(self, identity: object, usual: str | None) -> str:
        """Arrays of one identity are tied, and share the name of the first."""
        name = self._tied_names.get(identity)
        if name is None:
            name = self._tied_names[identity] = self._names.take(usual)
        return name

    def _own_sharding(self, placed: Placed) -> NamedSharding:
        mesh = placed.sharding.mesh
        if self._world_size == 1 and (placed.rank or ranks_of(mesh).highest):
            raise ValueError(
                f"one process cannot save a tensor on mesh {mesh_text(mesh)}. "
                "Call save on every rank, and pass the Backend"
            )
        if placed.rank != self._rank:
            raise ValueError(f"rank {self._rank} can save only its own shards, but this one is rank {placed.rank}'s")
        self._check_mesh(mesh, needs_rank=self._is_per_rank)
        return placed.sharding

    def _check_mesh(self, mesh: Mesh[Any], *, needs_rank: bool) -> None:
        check_fits(mesh, self._world_size)
        if needs_rank and not holds(mesh, self._rank):
            raise ValueError(f"a PerRank's meshes must hold the rank that saves it, but {mesh} lacks rank {self._rank}")

    def _per_rank(self, leaf: PerRank[Any], path: Path, name: str | None) -> PerRankLeaf:
        if self._is_per_rank:
            raise ValueError("a PerRank cannot lie inside another. Keep only the outer one")
        writers = rank_order.strided(0, [(self._world_size, 1)])
        if leaf.over is not None:
            self._check_mesh(leaf.over, needs_rank=True)
            writers = rank_order.listed(leaf.over.ranks(ranks_of(leaf.over)[0]))
        inner = _Scanner(leaf.value, self._rank, self._world_size, path, is_per_rank=True).scan()
        return PerRankLeaf(path, PerRankNode(PerRankForm(leaf.over), self._names.take(name), writers), inner)
