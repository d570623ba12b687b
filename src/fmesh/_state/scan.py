"""Turns a live tree into nodes, refusing by path whatever would not come back as it is."""

import collections
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._binding.bound import BoundMesh
from fmesh._binding.claims import check_fits
from fmesh._checkpoint.formats.native.document import OUTSIDE, is_attribute_name
from fmesh._core.errors import CheckpointError, FmeshError
from fmesh._core.text import name_path
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import holds, mesh_text, ranks_of
from fmesh._sharding.boxes import Shape
from fmesh._sharding.spec import NamedSharding
from fmesh._state import values
from fmesh._state.outline import (
    ATTRIBUTES,
    CONTAINERS,
    FACTORIES,
    Array,
    Container,
    Marked,
    Names,
    Node,
    Simple,
    child_name,
)
from fmesh._tensors.dtypes import DTYPE_NAMES, numpy_dtype
from fmesh._tensors.memory import Data, has_storage
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.views import ShardReader, view_key
from fmesh._torch import sharded_tensor
from fmesh._torch.dtensor import Placed, waited
from fmesh._tree.containers import Kind, entries, kind_of, shell_of
from fmesh._tree.traversal import MAX_DEPTH, Path, too_deep

_DICT = Container("dict")
_BASES = ("Counter", "defaultdict", "OrderedDict", "dict", "deque", "list", "tuple")
_HOLDS = (
    "It holds tensors, numpy arrays and scalars, None, bool, int, float, complex, str, bytes, meshes and "
    "shardings. Save an object's state_dict(), or convert it to one of those"
)


def _container_form(container: Any, kind: Kind) -> Container:
    if kind is Kind.FIELDS or kind is Kind.NAMEDTUPLE:
        return Container(kind.name.lower())
    base = next(name for name in _BASES if isinstance(container, CONTAINERS[name][0]))
    if isinstance(container, collections.defaultdict) and container.default_factory is not None:
        for name, factory in FACTORIES.items():
            if container.default_factory is factory:
                return Container(base, name)
        raise ValueError(f"a defaultdict's factory must be one of {', '.join(FACTORIES)}. Convert it with dict()")
    return Container(base, getattr(container, "maxlen", None) if base == "deque" else None)


def check_plain(tensor: torch.Tensor) -> None:
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        if sharded_tensor.is_sharded_tensor(tensor):
            raise ValueError(sharded_tensor.ADVICE)
        raise ValueError(f"a checkpoint cannot hold the tensor subclass {type(tensor).__name__}. Save its parts")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype not in DTYPE_NAMES:
        raise ValueError(f"a checkpoint holds dense tensors, not sparse, nested or quantized ones ({tensor.dtype})")
    if not has_storage(tensor):
        raise ValueError("this tensor's memory has been freed. Under FSDP, use the model's state_dict()")


class Scanner:
    """Scans one tree. `leaves` lists its leaves in order; the value of a PerRank has a Scanner of its own."""

    def __init__(self, tree: object, rank: int, world_size: int, *, inside: Path | None = None) -> None:
        self._tree, self._rank, self._world_size, self._inside = tree, rank, world_size, inside
        self._reader = ShardReader()
        self._names = Names()
        self._forms: dict[tuple[Any, ...], tuple[Array, int]] = {}
        self._first: dict[tuple[Any, ...], Node] = {}
        self.leaves: list[tuple[Path, Node]] = []
        self.root = self._visit(tree, inside or (), None, len(inside or ()) + (inside is not None))

    def _visit(self, given: Any, path: Path, name: str | None, depth: int) -> Node:
        try:
            kind = None if isinstance(given, torch.Tensor) else kind_of(given)
            if kind is None or (type(given) in (list, tuple) and values.SCALARS.issuperset(map(type, given))):
                node = self._leaf(given, path, name)
                self.leaves.append((path, node))
                return node
            form, children = self._open(given, kind)
        except CheckpointError:
            raise
        except (ValueError, FmeshError) as error:
            raise CheckpointError(f"cannot save {name_path(path)}: {str(error).rstrip('.')}.") from None
        if depth >= MAX_DEPTH:
            raise too_deep(self._tree, path[len(self._inside or ()) :])
        return Node(form, {k: self._visit(v, path + (k,), child_name(name, k), depth + 1) for k, v in children.items()})

    def _open(self, given: Any, kind: Kind) -> tuple[Container, dict[Any, Any]]:
        form, children = _DICT, given
        if type(given) is not dict:
            keys, items = entries(given, kind)
            form, children = _container_form(given, kind), dict(zip(keys, items, strict=True))
            found = shell_of(given, kind, keys).attributes or {}
            if attributes := {name: value for name, value in found.items() if is_attribute_name(name)}:
                if form.kind not in ("OrderedDict", "fields"):
                    raise ValueError(
                        f"a {form.kind} comes back without attributes, but this one has {list(attributes)}"
                    )
                children[ATTRIBUTES] = attributes
        for key in children:
            if type(key) is not str and key is not ATTRIBUTES:
                try:
                    values.encode(key)
                except ValueError as error:
                    raise ValueError(f"{error} as a key. Convert {key!r} to a plain str or int") from None
        return form, children

    def _leaf(self, leaf: Any, path: Path, name: str | None) -> Node:
        if isinstance(leaf, DTensor):
            local, placed = self._reader.split(leaf)
            return self._tensor(leaf, local, placed, name)
        if isinstance(leaf, torch.Tensor):
            return self._tensor(leaf, waited(leaf), None, name)
        if type(leaf) is LocalShard:
            return self._tensor(
                leaf.data, leaf.data, self._reader.intern(leaf.sharding, leaf.shape, None, leaf.rank), name
            )
        if type(leaf) is np.ndarray:
            return self._array(Array("ndarray", numpy_dtype(leaf.dtype.str).str, leaf.shape), leaf, (id(leaf),), name)
        if type(leaf) is bytes:
            return self._array(Array("bytes", "uint8", (len(leaf),)), leaf, None, name)
        if type(leaf) is PerRank:
            return self._per_rank(leaf, path, name)
        if isinstance(leaf, BoundMesh | DeviceMesh):
            leaf = values.ToBind(leaf.mesh if isinstance(leaf, BoundMesh) else self._reader.read(leaf)[0])
        try:
            return Node(Simple.VALUE, value=values.encode(leaf))
        except ValueError as error:
            raise ValueError(f"{error}. {_HOLDS}") from None

    def _tensor(self, outer: torch.Tensor, local: torch.Tensor, placed: Placed | None, name: str | None) -> Node:
        check_plain(local)
        if local.is_meta:
            raise ValueError("a tensor on the meta device has no data")
        key = (placed or local.shape, local.dtype, isinstance(outer, torch.nn.Parameter), outer.requires_grad)
        found = self._forms.get(key)
        if found is None:
            shape: Shape = tuple(local.shape) if placed is None else placed.shape
            sharding = None if placed is None else self._own_sharding(placed)
            form = Array("parameter" if key[2] else "tensor", DTYPE_NAMES[local.dtype], shape, key[3], sharding)
            found = self._forms[key] = form, 0 if sharding is None or holds(sharding.mesh, self._rank) else OUTSIDE
        node = self._array(found[0], local, (placed, *view_key(local)), name)
        node.anchor = found[1]
        return node

    def _own_sharding(self, placed: Placed) -> NamedSharding:
        mesh = placed.sharding.mesh
        if self._world_size == 1 and (placed.rank or ranks_of(mesh).highest):
            raise ValueError(
                f"one process cannot save a tensor on mesh {mesh_text(mesh)}. "
                "Call save on every rank, and pass the Backend"
            )
        if placed.rank != self._rank:
            raise ValueError(f"rank {self._rank} can save only its own shards, but this one is rank {placed.rank}'s")
        self._check_mesh(mesh, needs_rank=self._inside is not None)
        return placed.sharding

    def _check_mesh(self, mesh: Mesh[Any], *, needs_rank: bool) -> None:
        check_fits(mesh, self._world_size)
        if needs_rank and not holds(mesh, self._rank):
            raise ValueError(f"a PerRank's meshes must hold the rank that saves it, but {mesh} lacks rank {self._rank}")

    def _array(self, form: Array, data: Data, tie: tuple[Any, ...] | None, name: str | None) -> Node:
        node = Node(form, data=data)
        first = node if tie is None else self._first.setdefault(tie, node)
        node.name = self._names.take(name) if first is node else first.name
        return node

    def _per_rank(self, leaf: PerRank[Any], path: Path, name: str | None) -> Node:
        if self._inside is not None:
            raise ValueError("a PerRank cannot lie inside another. Keep only the outer one")
        if leaf.over is not None:
            self._check_mesh(leaf.over, needs_rank=True)
        inner = Scanner(leaf.value, self._rank, self._world_size, inside=path)
        return Node(Marked(leaf.over), name=self._names.take(name), data=inner)
