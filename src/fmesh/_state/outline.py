"""The tree that a checkpoint describes. A node's form says what it is, and is shared by all nodes alike."""

import collections
import enum
import functools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import attrs

from fmesh._mesh.mesh import Mesh
from fmesh._mesh.rank_order import RankOrder
from fmesh._sharding.boxes import Shape
from fmesh._sharding.holders import cuts
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import Element, element
from fmesh._tree.containers import Kind
from fmesh._tree.traversal import Path


class Special(enum.Enum):
    ATTRIBUTES = "attributes"

    def __str__(self) -> str:
        return "__dict__"


ATTRIBUTES = Special.ATTRIBUTES
"""The key of a container's instance attributes, such as a state dict's `_metadata`."""

# What each stored container comes back as, when `like` has no class for it.
CONTAINERS: dict[str, tuple[type, Kind]] = {
    "dict": (dict, Kind.MAPPING),
    "OrderedDict": (collections.OrderedDict, Kind.MAPPING),
    "Counter": (collections.Counter, Kind.MAPPING),
    "defaultdict": (collections.defaultdict, Kind.MAPPING),
    "fields": (dict, Kind.MAPPING),
    "list": (list, Kind.SEQUENCE),
    "tuple": (tuple, Kind.SEQUENCE),
    "deque": (collections.deque, Kind.SEQUENCE),
    "namedtuple": (tuple, Kind.SEQUENCE),
}
FACTORIES = {factory.__name__: factory for factory in (bool, dict, float, int, list, set, str, tuple)}


@attrs.frozen(cache_hash=True)
class Container:
    kind: str
    setting: str | int | None = None
    """The name of a defaultdict's factory, or a deque's maxlen."""

    @property
    def is_mapping(self) -> bool:
        return CONTAINERS[self.kind][1] is Kind.MAPPING


@attrs.frozen(cache_hash=True)
class Array:
    kind: str
    """One of tensor, parameter, ndarray and bytes."""
    dtype: str
    shape: Shape
    requires_grad: bool = False
    sharding: NamedSharding | None = None
    chunked: bool = False
    """Saved in pieces by torch's distributed checkpoint, which records no mesh."""

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("tensor", "parameter")

    @functools.cached_property
    def element(self) -> Element:
        return element(self.dtype)

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.size

    @functools.cached_property
    def cuts(self) -> tuple[tuple[int, ...], ...]:
        return () if self.sharding is None else cuts(self.sharding)


@attrs.frozen
class Marked:
    """A PerRank. Its values are in the data files."""

    over: Mesh[Any] | None


class Simple(enum.Enum):
    VALUE = "value"
    PICKLE = "pickle"
    """A value in torch's distributed checkpoint, which is read only when asked for."""


Form: TypeAlias = Container | Array | Marked | Simple


def mesh_of(form: Form) -> Mesh[Any] | None:
    if isinstance(form, Array) and form.sharding is not None:
        return form.sharding.mesh
    return form.over if isinstance(form, Marked) else None


@attrs.define(eq=False)
class Node:
    form: Form
    children: dict[Any, "Node"] | None = None
    value: Any = None
    """A value as JSON, or for a PerRank the ranks whose files hold its values, in order."""
    name: str = ""
    """An array's key in the data files. Tied arrays have the same name."""
    anchor: int = 0
    """A rank that wrote the array. The other writers are those of the same replica."""
    ranks: RankOrder | None = None
    """The ranks that saved this node, or None for all."""
    others: tuple[tuple[RankOrder, Form], ...] = ()
    """Ranks that saved it on another mesh."""
    orders: tuple[tuple[RankOrder, list[Any]], ...] = ()
    """Ranks that had the keys in another order."""
    data: Any = None
    """What lies behind the node while it is being saved."""

    def form_for(self, rank: int) -> Form:
        return next((form for ranks, form in self.others if ranks.position(rank) is not None), self.form)

    def children_for(self, rank: int) -> dict[Any, "Node"]:
        """The children that `rank` saved, in its own order."""
        children = self.children or {}
        for ranks, keys in self.orders:
            if ranks.position(rank) is not None:
                return {key: children[key] for key in keys}
        return {
            key: child
            for key, child in children.items()
            if child.ranks is None or child.ranks.position(rank) is not None
        }


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Every node with its path, parents first."""
    stack = [(path, node)]
    while stack:
        path, node = pair = stack.pop()
        yield pair
        if node.children:
            stack += [(path + (key,), child) for key, child in reversed(node.children.items())]


def ends(root: Node) -> list[tuple[Path, Node]]:
    """The leaves and the empty containers, in order. Attributes go with their container, so they are not listed."""
    visible = (pair for pair in walk(root) if ATTRIBUTES not in pair[0])
    return [(path, node) for path, node in visible if all(key is ATTRIBUTES for key in node.children or ())]


def child_name(prefix: str | None, key: object) -> str:
    """An array's usual name is its dotted path, with `_` for a key that is neither a str nor an int."""
    text = key if type(key) is str else str(key) if type(key) is int and abs(key) < 1 << 53 else "_"
    return text if prefix is None else f"{prefix}.{text}"


class Names:
    """Hands out names that are distinct, and that safetensors accepts. `@` starts those inside a PerRank."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, usual: str | None) -> str:
        name = usual or "_"
        if not name.isascii():
            name = name.encode(errors="backslashreplace").decode()
        if name[0] == "@" or name == "__metadata__":
            name = f"_{name}"
        while name in self._taken:
            name = f"{name}#{len(self._taken)}"
        self._taken.add(name)
        return name
