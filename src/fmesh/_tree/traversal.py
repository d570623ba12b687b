"""The traversals behind `fmesh.tree`.

None is a recursive closure. Such a closure refers to itself, so it would keep the tree's tensors alive until the
next garbage collection, which training loops often put off.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, final

import attrs

from fmesh._core.collector import without_collector
from fmesh._core.errors import FmeshError, TreeError
from fmesh._core.text import brief, did_you_mean, dotted, name_path, some
from fmesh._core.value import Leaf
from fmesh._tree.containers import Kind, Shell, entries, kind_of, shell_of

MAX_DEPTH = 100

Path: TypeAlias = tuple[Any, ...]
IsLeaf: TypeAlias = Callable[[Any], bool]
T = TypeVar("T")

_MISSING: Any = object()


def too_deep(root: object, path: Path) -> TreeError:
    """The error for a walk that passed the depth limit. Cycles are found here, so walks pay nothing."""
    seen: dict[int, int] = {}
    node = root
    for depth, key in enumerate(path):
        if seen.setdefault(id(node), depth) != depth:
            return TreeError(
                f"a tree must not contain itself, but {name_path(path[:depth])} leads back to "
                f"{name_path(path[: seen[id(node)]])}: it is cyclic.",
                path=path[:depth],
            )
        node = _child(node, key)
        if node is _MISSING:
            break
    return TreeError(f"a tree may nest {MAX_DEPTH} levels deep, but {name_path(path[:5])}... goes deeper.", path=path)


@final
@attrs.frozen(repr=False)
class Structure(Leaf):
    """A tree without its leaves. Equal for trees with the same containers and keys in the same order."""

    _nodes: tuple[Shell | None, ...]
    num_leaves: int

    def __repr__(self) -> str:
        return f"Structure({self.num_leaves} leaves)"


Structure.__module__ = "fmesh._tree"  # As stored pickles name it.


def _flatten(
    node: Any, path: Path, root: object, is_leaf: IsLeaf | None, leaves: list[Any], nodes: list[Shell | None]
) -> None:
    kind = None if is_leaf is not None and is_leaf(node) else kind_of(node)
    if kind is None:
        leaves.append(node)
        nodes.append(None)
        return
    if len(path) >= MAX_DEPTH:
        raise too_deep(root, path)
    keys, children = entries(node, kind)
    nodes.append(shell_of(node, kind, keys))
    for key, child in zip(keys, children, strict=True):
        _flatten(child, path + (key,), root, is_leaf, leaves, nodes)


def flatten(tree: object, is_leaf: IsLeaf | None = None) -> tuple[list[Any], Structure]:
    """The leaves in order, and what `unflatten` needs to put them back."""
    leaves: list[Any] = []
    nodes: list[Shell | None] = []
    _flatten(tree, (), tree, is_leaf, leaves, nodes)
    return leaves, Structure(tuple(nodes), len(leaves))


def _build(nodes: Iterator[Shell | None], leaves: Iterator[Any]) -> Any:
    shell = next(nodes)
    return next(leaves) if shell is None else shell.fill([_build(nodes, leaves) for _ in shell.keys])


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    if not isinstance(structure, Structure):
        raise TypeError(f"unflatten takes the structure first, then the leaves, but got {brief(structure)}.")
    given = list(leaves)
    if len(given) != structure.num_leaves:
        raise TreeError(f"this structure has {structure.num_leaves} leaves, but got {len(given)}.")
    return _build(iter(structure._nodes), iter(given))


def _collect(
    node: Any, path: Path, root: object, is_leaf: IsLeaf | None, found: list[tuple[Path, Any]], leaf_types: set[type]
) -> None:
    if is_leaf is not None and is_leaf(node):
        found.append((path, node))
        return
    if type(node) is dict:
        items: Iterable[tuple[Any, Any]] = node.items()
    elif (kind := kind_of(node)) is not None:
        items = zip(*entries(node, kind), strict=True)
    else:
        if is_leaf is None:
            leaf_types.add(type(node))
        found.append((path, node))
        return
    if len(path) >= MAX_DEPTH:
        raise too_deep(root, path)
    for key, child in items:
        if type(child) in leaf_types:
            found.append((path + (key,), child))
        else:
            _collect(child, path + (key,), root, is_leaf, found, leaf_types)


def leaves_with_path(tree: object, is_leaf: IsLeaf | None = None) -> list[tuple[Path, Any]]:
    """Each leaf with the keys that lead to it.

    >>> fmesh.tree.leaves_with_path({"a": [1, None], 2: {}})
    [(('a', 0), 1), (('a', 1), None)]
    """
    found: list[tuple[Path, Any]] = []
    if is_leaf is None:
        without_collector(_collect, tree, (), tree, None, found, set())
    else:
        _collect(tree, (), tree, is_leaf, found, set())
    return found


def _map(
    node: Any, others: Sequence[Any], path: Path, root: object, f: Callable[..., Any], is_leaf: IsLeaf | None
) -> Any:
    kind = None if is_leaf is not None and is_leaf(node) else kind_of(node)
    if kind is None:
        try:
            return f(path, node, *others)
        except Exception as error:
            if not isinstance(error, FmeshError) or error.path is None:
                error.add_note(f"while at {name_path(path)} in the tree")
            raise
    if len(path) >= MAX_DEPTH:
        raise too_deep(root, path)
    keys, children = entries(node, kind)
    columns = [_matching_children(other, kind, list(keys), path) for other in others]
    rows = zip(keys, children, *columns, strict=True)
    return shell_of(node, kind, keys).fill([_map(row[1], row[2:], path + row[:1], root, f, is_leaf) for row in rows])


def map_with_path(f: Callable[..., Any], tree: object, *rest: object, is_leaf: IsLeaf | None = None) -> Any:
    """A new tree of `f(path, leaf, *others)`, where `others` are what each of `rest` has at that path."""
    return _map(tree, rest, (), tree, f, is_leaf)


def _matching_children(other: Any, kind: Kind, keys: list[Any], path: Path) -> list[Any]:
    rule = f"trees that are mapped together must match, but at {name_path(path)}"
    if kind_of(other) is not kind:
        raise TreeError(
            f"{rule} the first has a {kind.name.lower()} container and another has {brief(other)}.", path=path
        )
    children = dict(zip(*entries(other, kind), strict=True))
    if odd := children.keys() ^ keys:
        raise TreeError(f"{rule} only one has the keys {some(sorted(map(repr, odd)))}.", path=path)
    return [children[key] for key in keys]


def map_leaves(f: Callable[..., Any], tree: object, *rest: object, is_leaf: IsLeaf | None = None) -> Any:
    """A new tree of `f(leaf, *others)`. Dicts are matched by key, whatever their order.

    >>> fmesh.tree.map(lambda a, b: a + b, {"x": 1, "y": (2,)}, {"y": (20,), "x": 10})
    {'x': 11, 'y': (22,)}
    """
    return map_with_path(lambda _, *leaves: f(*leaves), tree, *rest, is_leaf=is_leaf)


def _as_path(path: object) -> Path:
    if not isinstance(path, tuple | list):
        raise TypeError(f"a path is a tuple of keys, such as ('model', 'weight'), but got {brief(path)}.")
    if len(path) > MAX_DEPTH:
        raise TreeError(f"a tree may nest {MAX_DEPTH} levels deep, but got a path of {len(path)} keys.")
    return tuple(path)


def _place(node: Any, kind: Kind, key: Any) -> int | None:
    """Where `key` is among the children. Tuples and lists also take negative indices."""
    keys = list(entries(node, kind)[0])
    if kind in (Kind.SEQUENCE, Kind.NAMEDTUPLE) and type(key) is int:
        return key % len(keys) if -len(keys) <= key < len(keys) else None
    return keys.index(key) if key in keys else None


def _child(node: Any, key: Any) -> Any:
    kind = kind_of(node)
    if kind is None:
        return _MISSING
    if kind is Kind.MAPPING:
        # Indexing would add the key to a defaultdict, and find a 0 in a Counter.
        return node.get(key, _MISSING)
    if kind is Kind.SEQUENCE and type(key) is int:
        return node[key] if -len(node) <= key < len(node) else _MISSING
    place = _place(node, kind, key)
    return _MISSING if place is None else list(entries(node, kind)[1])[place]


def _no_such_key(node: Any, path: Path) -> TreeError:
    kind = kind_of(node)
    where = f"the tree has no path {path!r}: {name_path(path[:-1])}"
    if kind is None:
        return TreeError(f"{where} is a leaf ({type(node).__name__}).", path=path)
    keys = list(entries(node, kind)[0])
    hint = did_you_mean(str(path[-1]), [key for key in keys if isinstance(key, str)])
    return TreeError(f"{where} has the keys {some([repr(key) for key in keys]) or '(none)'}.{hint}", path=path)


def get(tree: object, path: Sequence[Any], default: Any = _MISSING) -> Any:
    """The leaf or subtree at `path`. A missing path gives `default`, or a TreeError without one."""
    keys, node = _as_path(path), tree
    for depth, key in enumerate(keys):
        parent, node = node, _child(node, key)
        if node is _MISSING:
            if default is _MISSING:
                raise _no_such_key(parent, keys[: depth + 1])
            return default
    return node


def set_path(tree: T, path: Sequence[Any], value: Any) -> T:
    """A new tree with `value` at `path`. Only the containers on the way are copied.

    The last key may be new to a dict. Every other key must exist.

    >>> fmesh.tree.set({"a": (1, 2)}, ("a", 0), "x")
    {'a': ('x', 2)}
    """
    result: T = _replace(tree, _as_path(path), 0, value)
    return result


def _replace(node: Any, keys: Path, depth: int, value: Any) -> Any:
    if depth == len(keys):
        return value
    kind = kind_of(node)
    place = None if kind is None else _place(node, kind, keys[depth])
    if kind is None or (place is None and (kind is not Kind.MAPPING or depth + 1 < len(keys))):
        raise _no_such_key(node, keys[: depth + 1])
    names, children = map(list, entries(node, kind))
    if place is None:
        names.append(keys[depth])
        children.append(value)
    else:
        children[place] = _replace(children[place], keys, depth + 1, value)
    return shell_of(node, kind, names).fill(children)


def to_flat(tree: object) -> dict[str, Any]:
    """The leaves under dotted names. Two paths with one name are a TreeError.

    >>> fmesh.tree.to_flat({"layers": [{"weight": 1}]})
    {'layers.0.weight': 1}
    """
    pairs = leaves_with_path(tree)
    flat: dict[str, Any] = {}
    for path, leaf in pairs:
        name = dotted(path)
        if name in flat:
            first = next(other for other, _ in pairs if dotted(other) == name)
            raise TreeError(
                f"the paths {first!r} and {path!r} would both be named {name!r}. Rename one key.", path=path
            )
        flat[name] = leaf
    return flat
