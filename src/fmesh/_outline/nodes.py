"""An *outline* is a tree without its data, in typed nodes. Nodes compare by identity.

A node's *form* says what it is. Nodes that are alike share one form, so what follows from it is worked out once.
"""

import abc
import argparse
import collections
import enum
import functools
import math
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import attrs
import numpy as np
import torch

from fmesh._core.text import counted, name_ranks
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._mesh.rank_order import RankOrder, first_ranks
from fmesh._sharding.boxes import Box, Shape, whole
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import TORCH_DTYPES, Element, element, numpy_dtype
from fmesh._tree.containers import Kind
from fmesh._tree.traversal import Path

CONTAINERS: dict[str, tuple[type, Kind]] = {
    "dict": (dict, Kind.MAPPING),
    "OrderedDict": (collections.OrderedDict, Kind.MAPPING),
    "Counter": (collections.Counter, Kind.MAPPING),
    "defaultdict": (collections.defaultdict, Kind.MAPPING),
    "fields": (dict, Kind.MAPPING),
    "Namespace": (argparse.Namespace, Kind.NAMESPACE),
    "SimpleNamespace": (types.SimpleNamespace, Kind.NAMESPACE),
    "list": (list, Kind.SEQUENCE),
    "tuple": (tuple, Kind.SEQUENCE),
    "deque": (collections.deque, Kind.SEQUENCE),
    "namedtuple": (tuple, Kind.SEQUENCE),
}
"""What each kind of container comes back as, when `like` has no class for it."""
FACTORIES = {factory.__name__: factory for factory in (bool, dict, float, int, list, set, str, tuple)}

ArrayKind: TypeAlias = Literal["tensor", "parameter", "ndarray", "bytes", "BytesIO"]
F = TypeVar("F")


@attrs.frozen(cache_hash=True)
class ContainerForm:
    kind: str
    """A key of CONTAINERS."""
    setting: str | int | None = None
    """The name of a defaultdict's factory, or a deque's maxlen."""

    @property
    def is_mapping(self) -> bool:
        return CONTAINERS[self.kind][1] is not Kind.SEQUENCE

    @property
    def takes_any_keys(self) -> bool:
        """Whether ranks may fill it with different keys. A sequence or a dataclass must be the same on all."""
        return self.is_mapping and self.kind != "fields"


@attrs.frozen(cache_hash=True)
class ArrayForm:
    kind: ArrayKind
    dtype: str
    """torch's name of the dtype, or for an ndarray numpy's `dtype.str`."""
    shape: Shape
    requires_grad: bool = False
    sharding: NamedSharding | None = None
    chunked: bool = False
    """Whether it was saved in pieces by a format that records no mesh."""
    position: int = 0
    """The position of a BytesIO's cursor."""

    @functools.cached_property
    def is_tensor(self) -> bool:
        return self.kind in ("tensor", "parameter")

    @functools.cached_property
    def element(self) -> Element:
        return element(self.dtype)

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.size

    @functools.cached_property
    def read_as(self) -> torch.dtype:
        """The dtype of the tensor that it is read into. An array that is no tensor is read as its bytes."""
        return TORCH_DTYPES[self.dtype] if self.is_tensor else torch.uint8

    @property
    def live_dtype(self) -> torch.dtype | np.dtype[Any]:
        return numpy_dtype(self.dtype) if self.kind == "ndarray" else TORCH_DTYPES[self.dtype]


@attrs.frozen
class PerRankForm:
    over: Mesh[Any] | None


@attrs.frozen(eq=False)
class ValueForm:
    """All plain values have the one form VALUE."""


Form: TypeAlias = ContainerForm | ArrayForm | PerRankForm | ValueForm

VALUE = ValueForm()
DICT, LIST = ContainerForm("dict"), ContainerForm("list")


def mesh_of(form: Form) -> Mesh[Any] | None:
    if isinstance(form, ArrayForm) and form.sharding is not None:
        return form.sharding.mesh
    return form.over if isinstance(form, PerRankForm) else None


class SpecialKey(enum.Enum):
    ATTRIBUTES = "attributes"

    def __str__(self) -> str:
        return "__dict__"


ATTRIBUTES = SpecialKey.ATTRIBUTES
"""The key of a container's instance attributes, such as a state dict's `_metadata`."""


def is_attribute_name(name: object) -> bool:
    """Whether loading may set this on an instance. Python's own hooks, such as `__deepcopy__`, are not data."""
    return type(name) is str and not name.startswith("__")


class AllRanks:
    def __contains__(self, rank: int) -> bool:
        return True


ALL_RANKS = AllRanks()
RankSet: TypeAlias = RankOrder | AllRanks


@attrs.frozen(eq=False)
class ArrayNode:
    """A tensor, a numpy array or bytes."""

    form: ArrayForm
    name: str
    """The array's key in the data files. Tied arrays have the same name."""
    writer: int = 0
    """A rank that wrote it. The other shards were written by the rest of that rank's replica."""
    saved_by: RankSet = ALL_RANKS
    other_forms: Sequence[tuple[RankOrder, ArrayForm]] = ()
    """The ranks that had the array on another mesh, with the form that it had there."""
    in_parts: bool = False
    """Whether any of its shards was a tensor subclass that is stored in parts."""


@attrs.frozen
class SavedParts:
    """One shard of a tensor that is stored in parts."""

    recipe: Any
    """How to put the parts together, as `values.encode` gives it."""
    arrays: Mapping[str, ArrayNode]

    def as_node(self) -> "Node":
        return ContainerNode(DICT, {"recipe": ValueNode(self.recipe), "parts": ContainerNode(DICT, self.arrays)})

    @classmethod
    def of_node(cls, node: "Node") -> "SavedParts":
        match node:
            case ContainerNode(children={"recipe": ValueNode() as recipe, "parts": ContainerNode() as parts}):
                arrays = {name: each for name, each in parts.children.items() if isinstance(each, ArrayNode)}
                return cls(recipe.encoded, arrays)
        raise ValueError("it has a bad list of a tensor's parts")


@attrs.frozen(eq=False)
class ValueNode:
    """A plain value."""

    encoded: Any
    """The value as `values.encode` gives it. Each load decodes it anew, so results share no mutable list."""
    saved_by: RankSet = ALL_RANKS
    form: ClassVar[ValueForm] = VALUE


@attrs.frozen(eq=False)
class PerRankNode:
    """A PerRank. Each of its values has an outline of its own, which is read when it is asked for."""

    form: PerRankForm
    name: str
    writers: RankOrder
    """The rank that wrote each value."""
    saved_by: RankSet = ALL_RANKS
    other_forms: Sequence[tuple[RankOrder, PerRankForm]] = ()


@attrs.frozen(eq=False)
class PickleNode:
    """A subtree that a foreign format stored as one pickle. Its outline is read when it is asked for."""

    name: str
    saved_by: ClassVar[RankSet] = ALL_RANKS


@attrs.frozen
class KeyOrder:
    """These ranks had these keys of a container at these places, ascending. Their other keys lay in between."""

    ranks: RankOrder
    keys: Sequence[Any]
    places: Sequence[int]


@attrs.frozen(eq=False)
class ContainerNode:
    form: ContainerForm
    children: Mapping[Any, "Node"]
    saved_by: RankSet = ALL_RANKS
    key_orders: Sequence[KeyOrder] = ()

    def without_attributes(self) -> dict[Any, "Node"]:
        return {key: child for key, child in self.children.items() if key is not ATTRIBUTES}

    def children_for(self, rank: int) -> dict[Any, "Node"]:
        """Returns the children that `rank` saved, in its own order."""
        orders = [order for order in self.key_orders if rank in order.ranks]
        placed = {key for order in orders for key in order.keys}
        keys = [key for key, child in self.children.items() if rank in child.saved_by and key not in placed]
        for order in orders:
            for place, key in zip(order.places, order.keys, strict=True):
                keys.insert(place, key)
        return {key: self.children[key] for key in keys}


Node: TypeAlias = ArrayNode | ValueNode | PerRankNode | PickleNode | ContainerNode


@attrs.frozen(kw_only=True)
class Keeps:
    """What a format keeps of a tree. Where it keeps less, matching has to make allowances."""

    ranks: bool
    """Whether it records who saved what, on which mesh. If not, it reads as if one process had saved it all."""
    key_types: bool
    """Whether keys keep their types. If not, every key of a mapping has become a string."""
    empty_containers: bool
    """Whether it surely has all that were saved. If not, an object's state keeps those that it has."""
    drops_empty_dicts: bool = False
    """Whether it takes a tree with empty dicts, and leaves them out. Only then may those of `like` be missing."""
    ties: bool
    """Whether it records ties. If not, a tied tensor is stored under each of its names."""


@attrs.frozen(kw_only=True)
class Words:
    """How messages speak of where a tree comes from, and the advice that makes sense there."""

    source: str
    save: str
    saved: str
    restore: str
    into: str
    how_to_rename: str
    how_to_deal_values: str
    how_to_dequantise: str


STORED = Words(
    source="the checkpoint",
    save="save",
    saved="saved",
    restore="restore",
    into="fmesh.restore_into",
    how_to_rename='in a lazy tree, from fmesh.load(source, lazy=True): see "Lazy trees" in docs/pretrained.md',
    how_to_deal_values="read them all with fmesh.load",
    how_to_dequantise="in a lazy tree, as in `codes.float() * scale`: docs/reference/pretrained.md has the recipe to "
    'dequantise, under "Lazy trees"',
)
SENT = Words(
    source="the source",
    save="send",
    saved="sent",
    restore="receive",
    into="fmesh.reshard_into",
    how_to_rename="on the ranks that send it",
    how_to_deal_values="send each under a key of its own",
    how_to_dequantise="on the ranks that send them, as in `codes.float() * scale`: docs/reference/pretrained.md has "
    "the recipe to dequantise",
)


class Outline(abc.ABC):
    """All that planning needs to know of a tree that lies in files, or on other ranks.

    The defaults are those of a format that keeps the least of a tree. A subclass overrides whatever more it has.
    """

    root: Node
    location: str
    keeps = Keeps(ranks=False, key_types=False, empty_containers=False, ties=False)
    words = STORED
    savers: RankOrder = first_ranks(1)
    """The ranks that saved, ascending: all of a job, or a part."""
    sample_orders: Sequence[str] = ()
    """The orders of samples that the saved run had from `batches`."""
    bound_axes: Sequence[str] | None = None
    """The axes of the meshes that the savers had used, or None if nothing shows them."""

    def count_savers(self) -> int | None:
        """Returns how many ranks saved, or None if nothing shows that."""
        return len(self.savers) if self.keeps.ranks else None

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """A name for the contents, which is equal for copies of one checkpoint and differs between checkpoints."""

    def origin_of(self, node: ArrayNode) -> "tuple[Outline, ArrayNode] | None":
        """Returns where an array was saved and what it is there, or None for one that has been made since."""
        return self, node

    def is_chunk(self, node: ArrayNode, box: Box) -> bool:
        """Returns whether a rank saved just this box of an array. A format that keeps ranks shows meshes instead."""
        return box == whole(node.form.shape)

    def per_rank_values(self, node: PerRankNode, indices: Sequence[int], path: Path) -> list[Node]:
        """Returns the outlines of some values of a PerRank."""
        raise TypeError(f"{self.location} holds no PerRank.")

    def saved_parts(self, node: ArrayNode, rank: int, path: Path) -> SavedParts | None:
        """Returns the shard that `rank` wrote of an array that is `in_parts`, or None if that shard is plain."""
        raise TypeError(f"{self.location} holds no tensor in parts.")

    def unpickled(self, node: PickleNode) -> Node:
        """Returns the outline of what a pickle holds."""
        raise TypeError(f"{self.location} holds no pickle.")


def form_for(rank: int, usual: F, others: Sequence[tuple[RankOrder, F]]) -> F:
    """Returns the form in which `rank` saved a node."""
    return next((form for ranks, form in others if rank in ranks), usual)


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yields every node with its path, parents first."""
    stack = [(path, node)]
    while stack:
        path, node = pair = stack.pop()
        yield pair
        if type(node) is ContainerNode:
            stack += [(path + (key,), child) for key, child in node.children.items()][::-1]


def leaf_nodes(root: Node) -> list[Node]:
    """Returns every node that is not a container, in order."""
    found, stack = [], [root]
    while stack:
        node = stack.pop()
        if type(node) is ContainerNode:
            stack += list(node.children.values())[::-1]
        else:
            found.append(node)
    return found


def map_leaf_nodes(root: Node, replacements: Mapping[Any, Node]) -> Node:
    if isinstance(root, ContainerNode):
        children = {key: map_leaf_nodes(child, replacements) for key, child in root.children.items()}
        return attrs.evolve(root, children=children)
    return replacements.get(root, root)


def ends(root: Node, prefix: Path = ()) -> list[tuple[Path, Node]]:
    """Returns the leaves and the empty containers, in order. A container's attributes are not listed."""
    visible = (pair for pair in walk(root, prefix) if ATTRIBUTES not in pair[0])
    return [pair for pair in visible if type(node := pair[1]) is not ContainerNode or not node.without_attributes()]


def with_article(name: str) -> str:
    """A "u" gets "a", as in "a uint8 tensor"."""
    return f"{'an' if name[:1].lower() in 'aeio' else 'a'} {name}"


def describe(node: Node) -> str:
    """Returns a phrase that says in a message what a node is."""
    if isinstance(node, ArrayNode):
        form = node.form
        grad = " that requires grad" if form.requires_grad else ""
        split = f" as {form.sharding}" if form.sharding else ""
        return f"{with_article(form.dtype)} {form.kind} of shape {form.shape}{grad}{split}"
    if isinstance(node, ContainerNode):
        return f"{with_article(node.form.kind)} of {len(node.without_attributes())}"
    if isinstance(node, PerRankNode):
        return f"a PerRank over {'all ranks' if node.form.over is None else f'mesh {mesh_text(node.form.over)}'}"
    return "a plain value"


def child_name(prefix: str | None, key: object) -> str:
    """Returns a child's usual name: its dotted path, with `_` for a key that is neither a str nor an int.

    The root has no name, so the prefix of its children is None.
    """
    text = key if type(key) is str else str(key) if type(key) is int and abs(key) < 1 << 53 else "_"
    return text if prefix is None else f"{prefix}.{text}"


class Names:
    """Hands out names that are distinct and that safetensors accepts. Those that start with `@` are fmesh's own."""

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


def savers_text(savers: RankOrder) -> str:
    return counted(len(savers), "rank") if savers.highest < len(savers) else name_ranks(savers.expand())
