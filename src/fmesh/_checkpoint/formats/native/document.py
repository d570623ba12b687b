"""A tree of nodes as JSON: one row for each node, and tables for what rows share."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

from fmesh._mesh import rank_order
from fmesh._mesh.encoding import mesh_from_json
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import holds, ranks_of
from fmesh._mesh.rank_order import RankOrder
from fmesh._sharding.boxes import Shape, as_shape
from fmesh._sharding.holders import check_ndim
from fmesh._sharding.spec import NamedSharding, P
from fmesh._state import values
from fmesh._state.outline import (
    ATTRIBUTES,
    CONTAINERS,
    FACTORIES,
    Array,
    Container,
    Form,
    Marked,
    Node,
    Simple,
    child_name,
    mesh_of,
)
from fmesh._tensors.dtypes import TORCH_DTYPES, numpy_dtype
from fmesh._tree.traversal import MAX_DEPTH

T = TypeVar("T")

OUTSIDE = -1
"""The anchor of a DTensor on a rank outside its mesh. It occurs only in what a rank proposes."""

_ATTRIBUTES_KEY = ["attributes"]


def _number(table: dict[T, int], item: T) -> int:
    return table.setdefault(item, len(table))


def _form_to_json(form: Form, meshes: dict[Mesh[Any], int]) -> dict[str, Any]:
    if isinstance(form, Simple):
        return {"is": form.value}
    if isinstance(form, Container):
        return {"is": form.kind} | ({} if form.setting is None else {"setting": form.setting})
    mesh = mesh_of(form)
    data: dict[str, Any] = {} if mesh is None else {"mesh": _number(meshes, mesh)}
    if isinstance(form, Marked):
        return {"is": "per_rank"} | data
    if form.sharding is not None:
        data["spec"] = form.sharding.spec.partitions
    return {"is": form.kind, "dtype": form.dtype, "shape": form.shape, "requires_grad": form.requires_grad} | data


def encode(root: Node, *, with_values: bool = True) -> dict[str, Any]:
    forms: dict[Form, int] = {}
    sets: dict[RankOrder, int] = {}
    rows: list[list[Any]] = []
    stack: list[tuple[Any, Node, str | None]] = [(None, root, None)]
    while stack:
        key, node, usual = stack.pop()
        form, children = node.form, node.children
        extra: dict[str, Any] = {}
        if children is not None:
            datum: Any = len(children)
        elif form is Simple.VALUE:
            datum = node.value if with_values else None
        else:
            datum = node.anchor if type(form) is Array else None if node.value is None else _number(sets, node.value)
            if node.name != usual:
                extra["name"] = node.name
        if node.others:
            extra["others"] = [[_number(sets, ranks), _number(forms, other)] for ranks, other in node.others]
        if node.orders and children:
            places = {each: place for place, each in enumerate(children)}
            extra["orders"] = [[_number(sets, ranks), [places[k] for k in keys]] for ranks, keys in node.orders]
        if type(key) is not str:
            key = _ATTRIBUTES_KEY if key is ATTRIBUTES else values.encode(key)
        row = [key, forms.setdefault(form, len(forms)), node.ranks and _number(sets, node.ranks), datum]
        rows.append([*row, extra] if extra else row)
        if children:
            stack += [(each, child, child_name(usual, each)) for each, child in reversed(children.items())]
    meshes: dict[Mesh[Any], int] = {}
    described = [_form_to_json(form, meshes) for form in forms]
    return {
        "meshes": [mesh.__getstate__() for mesh in meshes],
        "ranks": [ranks.state() for ranks in sets],
        "forms": described,
        "nodes": rows,
    }


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _entry(table: list[T], number: object) -> T:
    if type(number) is not int or not 0 <= number < len(table):
        raise ValueError(f"{number!r} is not a place in a table of {len(table)}")
    return table[number]


def checked_shape(shape: object) -> Shape:
    sizes = as_shape(shape)
    require(len(sizes) <= 64 and math.prod(size or 1 for size in sizes) < 1 << 56, f"the shape {sizes} is too large")
    return sizes


def _form_from_json(data: dict[str, Any], meshes: list[Mesh[Any]]) -> Form:
    kind, setting = data["is"], data.get("setting")
    mesh = _entry(meshes, data["mesh"]) if "mesh" in data else None
    if kind == "value":
        return Simple.VALUE
    if kind == "per_rank":
        return Marked(mesh)
    if kind in CONTAINERS:
        is_maxlen = kind == "deque" and type(setting) is int and 0 <= setting < 1 << 62
        require(setting is None or is_maxlen or (kind == "defaultdict" and setting in FACTORIES), f"a bad {kind}")
        return Container(kind, setting)
    shape, dtype, requires_grad = checked_shape(data["shape"]), data["dtype"], data["requires_grad"]
    if kind not in ("tensor", "parameter"):
        is_bytes = kind == "bytes" and dtype == "uint8" and len(shape) == 1
        require(is_bytes or (kind == "ndarray" and numpy_dtype(dtype).str == dtype), f"a bad {kind}")
        return Array(kind, dtype, shape)
    differentiable = TORCH_DTYPES[dtype].is_floating_point or TORCH_DTYPES[dtype].is_complex
    require(requires_grad is False or (requires_grad is True and differentiable), f"a bad {kind}")
    sharding = None if mesh is None else NamedSharding(mesh, P(*data["spec"]))
    if sharding is not None:
        check_ndim(sharding, shape)
    return Array(kind, dtype, shape, requires_grad, sharding)


def _alike(first: Form, second: Form) -> bool:
    if isinstance(first, Array) and isinstance(second, Array):
        return (first.is_tensor, first.dtype, first.shape) == (second.is_tensor, second.dtype, second.shape)
    if isinstance(first, Marked) and isinstance(second, Marked):
        return (first.over and first.over.size) == (second.over and second.over.size)
    return False


class _Decoder:
    def __init__(self, document: dict[str, Any], world_size: int, proposal: bool) -> None:
        self._world_size, self._proposal = world_size, proposal
        meshes = list(map(mesh_from_json, document["meshes"]))
        self._sets = list(map(rank_order.from_state, document["ranks"]))
        orders = [*self._sets, *(ranks_of(mesh) for mesh in meshes)]
        require(all(order.highest < world_size for order in orders), f"a rank lies outside the world of {world_size}")
        self._forms = [_form_from_json(form, meshes) for form in document["forms"]]
        self._anchors: set[tuple[int, int]] = set()

    def node(self, rows: Iterator[list[Any]], prefix: str | None, depth: int) -> tuple[Any, Node]:
        key, number, ranks, datum, *extra = next(rows)
        if type(key) is not str:
            key = ATTRIBUTES if key == _ATTRIBUTES_KEY else values.decode(key)
        form = _entry(self._forms, number)
        usual = child_name(prefix, key) if depth else None
        node = Node(form, None, None, usual or "", 0, None if ranks is None else _entry(self._sets, ranks))
        if type(form) is Array:
            node.anchor = datum
            if (number, datum) not in self._anchors:
                self._check_anchor(form, datum)
                self._anchors.add((number, datum))
        elif type(form) is Container:
            node.children = self._children(form, datum, rows, usual, depth)
        elif self._proposal:
            pass
        elif type(form) is Marked:
            node.value = _entry(self._sets, datum)
            require(form.over is None or form.over.size == len(node.value), "a PerRank lacks values")
        else:
            node.value = datum
            values.decode(datum)
        if extra:
            self._add_extra(node, *extra)
        return key, node

    def _check_anchor(self, form: Array, anchor: object) -> None:
        if self._proposal:
            return
        if type(anchor) is not int or not 0 <= anchor < self._world_size:
            raise ValueError(f"{anchor!r} is not a rank")
        require(form.sharding is None or holds(form.sharding.mesh, anchor), "a writer lies outside its mesh")

    def _children(
        self, form: Container, count: int, rows: Iterator[list[Any]], name: str | None, depth: int
    ) -> dict[Any, Node]:
        require(depth < MAX_DEPTH, f"its tree nests deeper than the limit of {MAX_DEPTH} levels")
        children = dict([self.node(rows, name, depth + 1) for _ in range(count)])
        require(len(children) == count, "a container repeats a key")
        keys = [key for key in children if key is not ATTRIBUTES] if form.kind != "dict" else []
        if form.kind in ("namedtuple", "fields"):
            require(all(type(key) is str for key in keys), "a field's name is not a string")
        elif not form.is_mapping:
            require(keys == list(range(len(keys))), "a sequence's keys do not count from 0")
        if ATTRIBUTES in children:
            attributes = children[ATTRIBUTES]
            require(form.kind in ("OrderedDict", "fields") and attributes.form == Container("dict"), "bad attributes")
            require(all(is_attribute_name(key) for key in attributes.children or ()), "an attribute has a bad name")
        return children

    def _add_extra(self, node: Node, extra: dict[str, Any]) -> None:
        node.name = extra.get("name", node.name)
        require(type(node.name) is str, "a name is not a string")
        node.others = tuple((_entry(self._sets, r), _entry(self._forms, f)) for r, f in extra.get("others", ()))
        require(all(_alike(node.form, form) for _, form in node.others), "the forms of one node differ")
        keys = list(node.children or ())
        node.orders = tuple(
            (_entry(self._sets, ranks), [_entry(keys, place) for place in places])
            for ranks, places in extra.get("orders", ())
        )


def is_attribute_name(name: object) -> bool:
    """Whether loading may set this on an instance. Python's own hooks, such as `__deepcopy__`, are not data."""
    return type(name) is str and not name.startswith("__")


def decode(document: dict[str, Any], world_size: int, *, proposal: bool = False, marked: bool = True) -> Node:
    """The root. A bad document raises one of `json_text.DAMAGE`.

    A `proposal` has no values or writers yet. `marked` says whether a PerRank may occur.
    """
    require(marked or all(form["is"] != "per_rank" for form in document["forms"]), "a PerRank lies inside another")
    rows = iter(document["nodes"])
    try:
        _, root = _Decoder(document, world_size, proposal).node(rows, None, 0)
    except StopIteration:
        raise ValueError("its tree ends early") from None
    require(next(rows, None) is None, "it has nodes after its tree")
    return root
