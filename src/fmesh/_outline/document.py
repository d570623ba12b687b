"""An outline as JSON: one row for each node, and tables for what rows share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from fmesh._mesh import rank_order
from fmesh._mesh.encoding import mesh_from_json, mesh_to_json
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import holds, ranks_of
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline import values
from fmesh._outline.nodes import (
    ALL_RANKS,
    ATTRIBUTES,
    CONTAINERS,
    DICT,
    FACTORIES,
    VALUE,
    AllRanks,
    ArrayForm,
    ArrayNode,
    ContainerForm,
    ContainerNode,
    Form,
    KeyOrder,
    Node,
    PerRankForm,
    PerRankNode,
    RankSet,
    ValueForm,
    ValueNode,
    child_name,
    is_attribute_name,
    mesh_of,
)
from fmesh._sharding.holders import check_ndim
from fmesh._sharding.spec import NamedSharding, P, written
from fmesh._storage.json_text import checked_shape, require
from fmesh._tensors.dtypes import TORCH_DTYPES, numpy_dtype
from fmesh._tree.traversal import MAX_DEPTH

Document: TypeAlias = dict[str, Any]
"""JSON, as docs/format.md describes it."""
T = TypeVar("T")

USUAL_VERSION = 2
"""The format version that a save writes unless it needs a later one, so that older releases can open the checkpoint."""

_ATTRIBUTES_KEY = ["attributes"]
_NO_EXTRAS: dict[str, Any] = {}


def encode(root: Node, *, with_values: bool = True) -> Document:
    """Returns an outline as JSON. Without values each is None, so that ranks with like trees give equal documents."""
    encoder = _Encoder(with_values=with_values)
    encoder.add(None, root, None)
    meshes: dict[Mesh[Any], int] = {}
    forms = [_form_to_json(form, lambda mesh: _number(meshes, mesh)) for form in encoder.forms]
    return {
        "meshes": list(map(mesh_to_json, meshes)),
        "ranks": [ranks.state() for ranks in encoder.rank_lists],
        "forms": forms,
        "nodes": encoder.rows,
    }


def with_values(document: Document, by_row: Mapping[int, Any]) -> Document:
    """Returns a document with other plain values. Its rows are its nodes, in the order of `walk`."""
    rows = list(document["nodes"])
    for number, encoded in by_row.items():
        rows[number] = [*rows[number][:3], encoded, *rows[number][4:]]
    return {**document, "nodes": rows}


def version_needed(document: Document) -> int:
    """Returns the lowest format version whose readers know all that a document holds."""
    stored = (each for row in document["nodes"] for each in (row[0], row[3]) if type(each) is list)
    return 3 if any(any(values.tagged(each, "zoned")) for each in stored) else USUAL_VERSION


def decode(document: Document, world_size: int, *, is_per_rank: bool = False) -> Node:
    """Returns the root of a document's outline. A bad document raises one of `json_text.DAMAGE`."""
    kinds = {form["is"] for form in document["forms"]}
    require(not (is_per_rank and "per_rank" in kinds), "a PerRank lies inside another")
    rows = iter(document["nodes"])
    try:
        _, root = _Decoder(document, world_size).node(rows, None, 0)
    except StopIteration:
        raise ValueError("its tree ends early") from None
    require(next(rows, None) is None, "it has nodes after its tree")
    return root


def _number(table: dict[T, int], item: T) -> int:
    return table.setdefault(item, len(table))


def _entry(table: list[T], number: object) -> T:
    if type(number) is not int or not 0 <= number < len(table):
        raise ValueError(f"{number!r} is not a place in a table of {len(table)}")
    return table[number]


class _Encoder:
    def __init__(self, *, with_values: bool) -> None:
        self._with_values = with_values
        self.forms: dict[Form, int] = {}
        self.rank_lists: dict[RankOrder, int] = {}
        self.rows: list[list[Any]] = []

    def add(self, key: Any, node: Node, usual_name: str | None) -> None:
        extras: dict[str, Any] = {}
        if isinstance(node, ArrayNode | PerRankNode):
            datum: Any = node.writer if isinstance(node, ArrayNode) else _number(self.rank_lists, node.writers)
            if node.name != usual_name:
                extras["name"] = node.name
            if isinstance(node, ArrayNode) and node.in_parts:
                extras["in_parts"] = True
            if node.other_forms:
                extras["others"] = [[_number(self.rank_lists, r), _number(self.forms, f)] for r, f in node.other_forms]
        elif isinstance(node, ValueNode):
            datum = node.encoded if self._with_values else None
        elif isinstance(node, ContainerNode):
            datum = len(node.children)
            if node.key_orders:
                numbers = {each: number for number, each in enumerate(node.children)}
                extras["orders"] = [self._order(order, numbers) for order in node.key_orders]
        else:
            raise TypeError("fmesh's format holds no pickles.")
        if type(key) is not str:
            key = _ATTRIBUTES_KEY if key is ATTRIBUTES else values.encode(key)
        saved_by = None if isinstance(node.saved_by, AllRanks) else _number(self.rank_lists, node.saved_by)
        row = [key, _number(self.forms, node.form), saved_by, datum]
        self.rows.append([*row, extras] if extras else row)
        if isinstance(node, ContainerNode):
            for each, child in node.children.items():
                self.add(each, child, child_name(usual_name, each))

    def _order(self, order: KeyOrder, numbers: dict[Any, int]) -> list[Any]:
        row = [_number(self.rank_lists, order.ranks), [numbers[key] for key in order.keys]]
        return row if list(order.places) == list(range(len(order.keys))) else [*row, list(order.places)]


class _Decoder:
    def __init__(self, document: Document, world_size: int) -> None:
        self._world_size = world_size
        meshes = list(map(mesh_from_json, document["meshes"]))
        self._rank_lists = list(map(rank_order.from_state, document["ranks"]))
        orders = [*self._rank_lists, *map(ranks_of, meshes)]
        require(all(order.highest < world_size for order in orders), f"a rank lies outside the world of {world_size}")
        self._forms = [_form_from_json(form, lambda number: _entry(meshes, number)) for form in document["forms"]]
        self._checked_writers: set[tuple[int, int]] = set()

    def node(self, rows: Iterator[list[Any]], prefix: str | None, depth: int) -> tuple[Any, Node]:
        key, number, ranks, datum, *rest = next(rows)
        (extras,) = rest or (_NO_EXTRAS,)
        if type(key) is not str:
            key = ATTRIBUTES if key == _ATTRIBUTES_KEY else values.decode_key(key)
        form = _entry(self._forms, number)
        usual_name = child_name(prefix, key) if depth else None
        saved_by: RankSet = ALL_RANKS if ranks is None else _entry(self._rank_lists, ranks)
        name = extras.get("name", usual_name or "")
        if type(name) is not str:
            raise ValueError("a name is not a string")
        if type(form) is ArrayForm:
            if type(datum) is not int or (number, datum) not in self._checked_writers:
                self._check_writer(form, datum)
                self._checked_writers.add((number, datum))
            if not extras:
                return key, ArrayNode(form, name, datum, saved_by)
            in_parts = form.is_tensor and extras.get("in_parts") is True
            return key, ArrayNode(form, name, datum, saved_by, self._other_forms(form, extras), in_parts)
        if type(form) is ContainerForm:
            children = self._children(form, datum, rows, usual_name, depth)
            return key, ContainerNode(form, children, saved_by, self._orders(list(children), extras.get("orders", [])))
        if type(form) is PerRankForm:
            writers = _entry(self._rank_lists, datum)
            require(form.over is None or form.over.size == len(writers), "a PerRank lacks values")
            return key, PerRankNode(form, name, writers, saved_by, self._other_forms(form, extras))
        values.decode(datum)
        return key, ValueNode(datum, saved_by)

    def _check_writer(self, form: ArrayForm, writer: object) -> None:
        if type(writer) is not int or not 0 <= writer < self._world_size:
            raise ValueError(f"{writer!r} is not a rank")
        require(form.sharding is None or holds(form.sharding.mesh, writer), "a writer lies outside its mesh")

    def _other_forms(self, form: Form, extras: dict[str, Any]) -> list[tuple[RankOrder, Any]]:
        others = [(_entry(self._rank_lists, r), _entry(self._forms, f)) for r, f in extras.get("others", ())]
        require(all(_same_but_for_mesh(form, other) for _, other in others), "the forms of one node differ")
        return others

    def _children(
        self, form: ContainerForm, count: int, rows: Iterator[list[Any]], name: str | None, depth: int
    ) -> dict[Any, Node]:
        require(depth < MAX_DEPTH, f"its tree nests deeper than the limit of {MAX_DEPTH} levels")
        children = dict([self.node(rows, name, depth + 1) for _ in range(count)])
        require(len(children) == count, "a container repeats a key")
        keys = [key for key in children if key is not ATTRIBUTES] if form.kind != "dict" else []
        if form.kind in ("namedtuple", "fields", "Namespace", "SimpleNamespace"):
            require(all(type(key) is str for key in keys), "a field's name is not a string")
        elif not form.is_mapping:
            require(keys == list(range(len(keys))), "a sequence's keys do not count from 0")
        if (attributes := children.get(ATTRIBUTES)) is not None:
            if not (form.kind in ("OrderedDict", "fields") and isinstance(attributes, ContainerNode)):
                raise ValueError("it has bad attributes")
            require(
                attributes.form == DICT and all(map(is_attribute_name, attributes.children)), "it has bad attributes"
            )
        return children

    def _orders(self, keys: list[Any], rows: list[list[Any]]) -> list[KeyOrder]:
        orders = []
        for ranks, numbers, *rest in rows:
            (places,) = rest or (range(len(numbers)),)
            fits = len(places) == len(numbers) and all(type(at) is int and 0 <= at < 1 << 32 for at in places)
            require(fits, "an order of keys has bad places")
            orders.append(KeyOrder(_entry(self._rank_lists, ranks), [_entry(keys, n) for n in numbers], places))
        return orders


def _same_but_for_mesh(first: Form, second: Form) -> bool:
    if isinstance(first, ArrayForm) and isinstance(second, ArrayForm):
        return (first.is_tensor, first.dtype, first.shape) == (second.is_tensor, second.dtype, second.shape)
    if isinstance(first, PerRankForm) and isinstance(second, PerRankForm):
        return (first.over and first.over.size) == (second.over and second.over.size)
    return False


def _form_to_json(form: Form, number_of: Callable[[Mesh[Any]], int]) -> dict[str, Any]:
    if isinstance(form, ValueForm):
        return {"is": "value"}
    if isinstance(form, ContainerForm):
        return {"is": form.kind} | ({} if form.setting is None else {"setting": form.setting})
    mesh = mesh_of(form)
    data: dict[str, Any] = {} if mesh is None else {"mesh": number_of(mesh)}
    if isinstance(form, PerRankForm):
        return {"is": "per_rank"} | data
    if form.sharding is not None:
        data["spec"] = written(form.sharding.spec)
    if form.chunked:
        data["chunked"] = True
    if form.kind == "BytesIO":
        data["position"] = form.position
    return {"is": form.kind, "dtype": form.dtype, "shape": form.shape, "requires_grad": form.requires_grad} | data


def _form_from_json(data: dict[str, Any], mesh_at: Callable[[object], Mesh[Any]]) -> Form:
    kind, setting = data["is"], data.get("setting")
    mesh = mesh_at(data["mesh"]) if "mesh" in data else None
    if kind == "value":
        return VALUE
    if kind == "per_rank":
        return PerRankForm(mesh)
    if kind in CONTAINERS:
        is_maxlen = kind == "deque" and type(setting) is int and 0 <= setting < 1 << 62
        require(setting is None or is_maxlen or (kind == "defaultdict" and setting in FACTORIES), f"a bad {kind}")
        return ContainerForm(kind, setting)
    shape, dtype, requires_grad = checked_shape(data["shape"]), data["dtype"], data["requires_grad"]
    if kind not in ("tensor", "parameter"):
        is_bytes = kind in ("bytes", "BytesIO") and dtype == "uint8" and len(shape) == 1
        require(is_bytes or (kind == "ndarray" and numpy_dtype(dtype).str == dtype), f"a bad {kind}")
        position = data.get("position", 0)
        require(type(position) is int and 0 <= position < 1 << 53, f"a bad {kind}")
        return ArrayForm(kind, dtype, shape, position=position)
    differentiable = TORCH_DTYPES[dtype].is_floating_point or TORCH_DTYPES[dtype].is_complex
    require(requires_grad is False or (requires_grad is True and differentiable), f"a bad {kind}")
    sharding = None if mesh is None else NamedSharding(mesh, P(*data["spec"]))
    if sharding is not None:
        check_ndim(sharding, shape)
    return ArrayForm(kind, dtype, shape, requires_grad, sharding, chunked=data.get("chunked") is True)
