"""Turns a live tree into an outline and its leaves, refusing by path whatever would not come back as it is."""

import collections
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._binding.bound import BoundMesh
from fmesh._binding.claims import check_fits, check_within
from fmesh._core.errors import CheckpointError, FmeshError
from fmesh._core.text import name_path
from fmesh._mesh import rank_order
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import holds, mesh_text, ranks_of
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline import values
from fmesh._outline.nodes import (
    ATTRIBUTES,
    CONTAINERS,
    DICT,
    FACTORIES,
    STORED,
    ArrayForm,
    ArrayNode,
    ContainerForm,
    ContainerNode,
    Names,
    Node,
    PerRankForm,
    PerRankNode,
    ValueNode,
    Words,
    child_name,
    is_attribute_name,
)
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import DTYPE_NAMES, numpy_dtype
from fmesh._tensors.memory import Data
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.subclasses import Parts, contents, tie_key
from fmesh._tensors.views import ShardReader
from fmesh._torch.dtensor import Placed, waited
from fmesh._tree.containers import Kind, entries, saved_kind_of, shell_of
from fmesh._tree.traversal import MAX_DEPTH, Path, too_deep

_BASES = ("Counter", "defaultdict", "OrderedDict", "dict", "deque", "list", "tuple", "Namespace", "SimpleNamespace")
_WHAT_IT_HOLDS = (
    " It holds tensors, numpy arrays, plain values such as numbers, text, enums, sets, paths and dates, meshes, and "
    "objects with state_dict and load_state_dict. Convert it to one of those."
)


class ArrayLeaf(NamedTuple):
    path: Path
    node: ArrayNode
    data: Data | Parts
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


@attrs.frozen(eq=False)
class OwnState:
    """An object's state that counts per rank. Where several ranks save, it is stored as a PerRank would be."""

    state: object


States: TypeAlias = Mapping[int, object]
"""The state of each object in a tree, and the value of each Partial DTensor, by its id."""
_NO_STATES: States = {}


class _Saver(NamedTuple):
    rank: int
    world_size: int
    savers: RankOrder
    words: Words


def scan_tree(
    tree: object,
    rank: int,
    world_size: int,
    savers: RankOrder | None = None,
    states: States = _NO_STATES,
    words: Words = STORED,
) -> Scan:
    """Returns the outline and the leaves of one rank's tree. `savers` are the ranks that save, if not all do."""
    saver = _Saver(rank, world_size, savers or rank_order.first_ranks(world_size), words)
    return _Scanner(tree, saver, states, (), is_per_rank=False).scan()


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
    if any(type(key) is not str for key in children):
        children = _with_plain_keys(children)
    return form, children


def _with_plain_keys(children: dict[Any, Any]) -> dict[Any, Any]:
    found, taken = {}, set()
    for key, child in children.items():
        try:
            stored = key if key is ATTRIBUTES else values.as_key(key)
            is_taken = (plain := values.plain_key(stored)) in taken
        except (ValueError, TypeError) as error:
            raise ValueError(f"{error} as a key. Convert {key!r} to a plain str or int") from None
        if is_taken:
            raise ValueError(f"the key {key!r} may come back as {plain!r}, and so may another. Rename one")
        found[stored] = child
        taken.add(plain)
    return found


class _Scanner:
    """Scans one tree, or the value of the PerRank at `prefix`."""

    def __init__(self, tree: object, saver: _Saver, states: States, prefix: Path, *, is_per_rank: bool) -> None:
        self._tree, self._saver, self._states = tree, saver, states
        self._rank, self._world_size, self._savers, self._words = saver
        self._prefix, self._is_per_rank = prefix, is_per_rank
        self._reader = ShardReader()
        self._names = Names()
        self._kinds: dict[tuple[Any, ...], tuple[ArrayForm, int, bool]] = {}
        self._tied_names: dict[object, str] = {}
        self._leaves: list[Leaf] = []

    def scan(self) -> Scan:
        return Scan(self._visit(self._tree, self._prefix, None, len(self._prefix) + self._is_per_rank), self._leaves)

    def _visit(self, given: Any, path: Path, name: str | None, depth: int) -> Node:
        if self._states:
            given = self._states.get(id(given), given)
            if type(given) is OwnState:
                given = given.state if self._is_per_rank or len(self._savers) == 1 else PerRank(given.state)
        try:
            kind = None if isinstance(given, torch.Tensor) else saved_kind_of(given)
            if kind is None or (type(given) in (list, tuple) and values.SCALARS.issuperset(map(type, given))):
                self._leaves.append(leaf := self._leaf(given, path, name))
                return leaf.node
            form, children = _take_apart(given, kind)
        except CheckpointError:
            raise
        except (ValueError, FmeshError) as error:
            advice = _WHAT_IT_HOLDS if isinstance(error, values.UnknownType) else ""
            text = f"cannot {self._words.save} {name_path(path)}: {str(error).rstrip('.')}.{advice}"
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
        if type(leaf) is io.BytesIO:
            data = leaf.getvalue()
            form = ArrayForm("BytesIO", "uint8", (len(data),), position=leaf.tell())
            return ArrayLeaf(path, ArrayNode(form, self._names.take(name)), data)
        if type(leaf) is PerRank:
            return self._per_rank(leaf, path, name)
        if isinstance(leaf, BoundMesh | DeviceMesh):
            leaf = values.ToBind(leaf.mesh if isinstance(leaf, BoundMesh) else self._reader.read(leaf)[0])
            if len(self._savers) < self._world_size:
                check_within(leaf.mesh, self._rank, self._savers)
        return ValueLeaf(path, ValueNode(values.encode(leaf)))

    def _tensor(
        self, outer: torch.Tensor, local: torch.Tensor, placed: Placed | None, path: Path, name: str | None
    ) -> ArrayLeaf:
        stored = contents(local)
        if local.is_meta:
            raise ValueError("a tensor on the meta device has no data")
        is_parameter, requires_grad = isinstance(outer, torch.nn.Parameter), outer.requires_grad
        key = placed or local.shape, local.dtype, is_parameter, requires_grad
        found = self._kinds.get(key)
        if found is None:
            if local.dtype not in DTYPE_NAMES:
                raise ValueError(f"a tree of state cannot hold a tensor of dtype {local.dtype}")
            form = ArrayForm("parameter" if is_parameter else "tensor", DTYPE_NAMES[local.dtype], (), requires_grad)
            if placed is None:
                found = attrs.evolve(form, shape=tuple(local.shape)), 0, False
            else:
                form = attrs.evolve(form, shape=placed.shape, sharding=self._own_sharding(placed))
                found = form, ranks_of(placed.sharding.mesh)[0], not holds(placed.sharding.mesh, self._rank)
            self._kinds[key] = found
        form, writer, is_outside = found
        name = self._name_of((placed, *tie_key(stored)), name)
        if isinstance(stored, Parts):
            values.encode(stored.recipe)  # A recipe that cannot be stored is refused here, where its path is known.
            return ArrayLeaf(path, ArrayNode(form, name, writer, in_parts=True), stored, is_outside)
        return ArrayLeaf(path, ArrayNode(form, name, writer), stored, is_outside)

    def _name_of(self, identity: object, usual: str | None) -> str:
        """Returns an array's name. Arrays with the same `identity` are tied, and share the name of the first."""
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
            raise ValueError(
                f"rank {self._rank} can {self._words.save} only its own shards, but this one is rank {placed.rank}'s"
            )
        self._check_mesh(mesh, needs_rank=self._is_per_rank)
        return placed.sharding

    def _check_mesh(self, mesh: Mesh[Any], *, needs_rank: bool) -> None:
        check_fits(mesh, self._world_size)
        if len(self._savers) < self._world_size:
            check_within(mesh, self._rank, self._savers)
        if needs_rank and not holds(mesh, self._rank):
            raise ValueError(f"a PerRank's meshes must hold the rank that has it, but {mesh} lacks rank {self._rank}")

    def _per_rank(self, leaf: PerRank[Any], path: Path, name: str | None) -> PerRankLeaf:
        if self._is_per_rank:
            raise ValueError("a PerRank cannot lie inside another. Keep only the outer one")
        writers = self._savers
        if leaf.over is not None:
            self._check_mesh(leaf.over, needs_rank=True)
            writers = rank_order.listed(leaf.over.ranks(ranks_of(leaf.over)[0]))
        inner = _Scanner(leaf.value, self._saver, self._states, path, is_per_rank=True).scan()
        return PerRankLeaf(path, PerRankNode(PerRankForm(leaf.over), self._names.take(name), writers), inner)
