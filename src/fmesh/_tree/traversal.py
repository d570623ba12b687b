"""The traversals behind `fmesh.tree`.

None of them is a recursive closure. Such a closure refers to itself, so it would keep the tree's tensors alive until
the next garbage collection, which training loops often put off.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from typing import Any, Generic, TypeAlias, final, overload

import attrs
from typing_extensions import TypeVar

from fmesh._core.collector import without_collector
from fmesh._core.errors import FmeshError, TreeError
from fmesh._core.text import brief, name_path, some
from fmesh._core.value import Opaque
from fmesh._torch.tracing import is_traced
from fmesh._tree.containers import MISSING, Kind, Shell, child_at, entries, kind_of, shell_of
from fmesh._tree.hints import ClassTree, Key, Leaf, New, NoTensor, NotFlat, Row, TensorOf

MAX_DEPTH = 100

Path: TypeAlias = tuple[Any, ...]
IsLeaf: TypeAlias = Callable[[Any], bool]
Tree = TypeVar("Tree", covariant=True, default=Any)
T = TypeVar("T")


def too_deep(root: object, path: Path) -> TreeError:
    """Returns the error for a walk that passed the depth limit. Cycles are found here, so walks need not check."""
    seen: dict[int, int] = {}
    node = root
    for depth, key in enumerate(path):
        if seen.setdefault(id(node), depth) != depth:
            return TreeError(
                f"a tree must not contain itself, but {name_path(path[:depth])} leads back to "
                f"{name_path(path[: seen[id(node)]])}: it is cyclic.",
                path=path[:depth],
            )
        node = child_at(node, key)
        if node is MISSING:
            break
    return TreeError(f"a tree may nest {MAX_DEPTH} levels deep, but {name_path(path[:5])}... goes deeper.", path=path)


@final
@attrs.frozen(init=False, repr=False)
class Structure(Opaque, Generic[Tree]):
    """A tree without its leaves. Equal for trees with the same containers and keys in the same order. Local."""

    _nodes: tuple[Shell | None, ...]
    num_leaves: int

    def __init__(self, nodes: tuple[Shell | None, ...], num_leaves: int) -> None:
        object.__setattr__(self, "_nodes", nodes)
        object.__setattr__(self, "num_leaves", num_leaves)

    def __repr__(self) -> str:
        return f"Structure({self.num_leaves} leaves)"


Structure.__module__ = "fmesh._tree"  # Stored pickles use this name.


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


@overload
def flatten(tree: ClassTree) -> tuple[list[Any], Structure[ClassTree]]: ...
@overload
def flatten(tree: Leaf) -> tuple[list[Leaf], Structure[Leaf]]: ...
@overload
def flatten(tree: OrderedDict[Key, Leaf]) -> tuple[list[Leaf], Structure[OrderedDict[Key, Leaf]]]: ...
@overload
def flatten(tree: dict[Key, Leaf]) -> tuple[list[Leaf], Structure[dict[Key, Leaf]]]: ...
@overload
def flatten(tree: list[Leaf]) -> tuple[list[Leaf], Structure[list[Leaf]]]: ...
@overload
def flatten(tree: tuple[Leaf, ...]) -> tuple[list[Leaf], Structure[tuple[Leaf, ...]]]: ...
@overload
def flatten(tree: T) -> tuple[list[Any], Structure[T]]: ...
@overload
def flatten(tree: object, is_leaf: IsLeaf | None) -> tuple[list[Any], Structure]: ...
def flatten(tree: object, is_leaf: IsLeaf | None = None) -> tuple[list[Any], Structure]:
    """The leaves in order, and what `unflatten` needs to put them back. Local."""
    leaves: list[Any] = []
    nodes: list[Shell | None] = []
    _flatten(tree, (), tree, is_leaf, leaves, nodes)
    return leaves, Structure(tuple(nodes), len(leaves))


def _build(nodes: Iterator[Shell | None], leaves: Iterator[Any]) -> Any:
    shell = next(nodes)
    return next(leaves) if shell is None else shell.fill([_build(nodes, leaves) for _ in shell.keys])


@overload
def unflatten(structure: Structure[ClassTree], leaves: Iterable[New]) -> ClassTree: ...
@overload
def unflatten(structure: Structure[Leaf], leaves: Iterable[New]) -> New: ...
@overload
def unflatten(structure: Structure[OrderedDict[Key, Leaf]], leaves: Iterable[New]) -> OrderedDict[Key, New]: ...
@overload
def unflatten(structure: Structure[dict[Key, Leaf]], leaves: Iterable[New]) -> dict[Key, New]: ...
@overload
def unflatten(structure: Structure[list[Leaf]], leaves: Iterable[New]) -> list[New]: ...
@overload
def unflatten(structure: Structure[tuple[Leaf, ...]], leaves: Iterable[New]) -> tuple[New, ...]: ...
@overload
def unflatten(structure: Structure[dict[Key, Row]], leaves: Iterable[TensorOf[object]]) -> dict[Key, Row]: ...
@overload
def unflatten(structure: Structure[object], leaves: Iterable[New]) -> Any: ...
def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`. Local."""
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
    """Each leaf with the keys that lead to it. Local.

    >>> fmesh.tree.leaves_with_path({"a": [1, None], 2: {}})
    [(('a', 0), 1), (('a', 1), None)]
    """
    found: list[tuple[Path, Any]] = []
    if is_leaf is None and not is_traced():
        without_collector(_collect, tree, (), tree, None, found, set())
    else:
        _collect(tree, (), tree, is_leaf, found, set())
    return found


def leaves(tree: object, is_leaf: IsLeaf | None = None) -> list[Any]:
    """The leaves in order. Local.

    >>> fmesh.tree.leaves({"a": [1, None], "b": 2})
    [1, None, 2]
    """
    return [leaf for _, leaf in leaves_with_path(tree, is_leaf)]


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


@overload
def map_with_path(f: Callable[..., New], tree: ClassTree, *rest: object, is_leaf: None = None) -> ClassTree: ...
@overload
def map_with_path(f: Callable[..., New], tree: Leaf, *rest: object, is_leaf: None = None) -> New: ...
@overload
def map_with_path(
    f: Callable[..., New], tree: OrderedDict[Key, Leaf], *rest: object, is_leaf: None = None
) -> OrderedDict[Key, New]: ...
@overload
def map_with_path(
    f: Callable[..., New], tree: dict[Key, Leaf], *rest: object, is_leaf: None = None
) -> dict[Key, New]: ...
@overload
def map_with_path(f: Callable[..., New], tree: list[Leaf], *rest: object, is_leaf: None = None) -> list[New]: ...
@overload
def map_with_path(
    f: Callable[..., New], tree: tuple[Leaf, ...], *rest: object, is_leaf: None = None
) -> tuple[New, ...]: ...
@overload
def map_with_path(f: Callable[..., New], tree: object, *rest: object, is_leaf: IsLeaf | None = None) -> Any: ...
def map_with_path(f: Callable[..., Any], tree: object, *rest: object, is_leaf: IsLeaf | None = None) -> Any:
    """A new tree of `f(path, leaf, *others)`, with trees matched as in `map`. Local."""
    return _map(tree, rest, (), tree, f, is_leaf)


def _matching_children(other: Any, kind: Kind, keys: list[Any], path: Path) -> list[Any]:
    """Returns what `other` has under each key. A leaf stands for every child, which makes its tree a prefix."""
    own = kind_of(other)
    # Whoever passes `model.parameters()` or `state.values()` means its items, and not one value for all.
    if own is None and not isinstance(other, (Iterator, Mapping, MappingView)):
        return [other] * len(keys)
    if own is not kind:
        raise _mismatch(path, f"the first has a {kind.name.lower()} container and another has {brief(other)}")
    children = dict(zip(*entries(other, kind), strict=True))
    found = [children[key] for key in keys if key in children]
    if not len(found) == len(keys) == len(children):
        sides = ("first", set(children) - set(keys)), ("other", set(keys) - set(children))
        lacking = [f"the {side} lacks {some(sorted(map(repr, odd)))}" for side, odd in sides if odd]
        raise _mismatch(path, ", and ".join(lacking))
    return found


def _mismatch(path: Path, found: str) -> TreeError:
    return TreeError(f"trees that are mapped together must match, but at {name_path(path)} {found}.", path=path)


@overload
def map_leaves(f: Callable[[Leaf], New], tree: OrderedDict[Key, Leaf]) -> OrderedDict[Key, New]: ...
@overload
def map_leaves(f: Callable[[Leaf], New], tree: dict[Key, Leaf]) -> dict[Key, New]: ...
@overload
def map_leaves(f: Callable[[Any], New], tree: list[Leaf]) -> list[New]: ...
@overload
def map_leaves(f: Callable[[Leaf], New], tree: Mapping[Any, Leaf]) -> Any: ...
@overload
def map_leaves(f: Callable[[Leaf], New], tree: Leaf) -> New: ...
@overload
def map_leaves(f: Callable[[Any], New], tree: ClassTree) -> ClassTree: ...
@overload
def map_leaves(f: Callable[[Any], New], tree: tuple[Leaf, ...]) -> tuple[New, ...]: ...
@overload
def map_leaves(f: Callable[[Any], New], tree: NotFlat[NoTensor]) -> Any: ...
@overload
def map_leaves(f: Callable[..., New], tree: ClassTree, other: object, /, *rest: object) -> ClassTree: ...
@overload
def map_leaves(f: Callable[..., New], tree: Leaf, other: object, /, *rest: object) -> New: ...
@overload
def map_leaves(
    f: Callable[..., New], tree: OrderedDict[Key, Leaf], other: object, /, *rest: object
) -> OrderedDict[Key, New]: ...
@overload
def map_leaves(f: Callable[..., New], tree: dict[Key, Leaf], other: object, /, *rest: object) -> dict[Key, New]: ...
@overload
def map_leaves(f: Callable[..., New], tree: list[Leaf], other: object, /, *rest: object) -> list[New]: ...
@overload
def map_leaves(f: Callable[..., New], tree: tuple[Leaf, ...], other: object, /, *rest: object) -> tuple[New, ...]: ...
@overload
def map_leaves(f: Callable[..., New], tree: object, other: object, /, *rest: object) -> Any: ...
@overload
def map_leaves(f: Callable[..., Any], tree: object, *rest: object, is_leaf: IsLeaf | None) -> Any: ...
def map_leaves(f: Callable[..., Any], tree: object, *rest: object, is_leaf: IsLeaf | None = None) -> Any:
    """A new tree of `f(leaf, *others)`. Dicts are matched by key, whatever their order. Local.

    The result has the shape of `tree`. Each of `rest` may end earlier, and its leaf then goes with every leaf below
    that place. Where it goes deeper, `f` gets its subtree, as in JAX. `is_leaf` is asked about `tree` alone.

    >>> fmesh.tree.map(lambda a, b: a + b, {"x": 1, "y": (2,)}, {"y": (20,), "x": 10})
    {'x': 11, 'y': (22,)}
    >>> fmesh.tree.map(lambda weight, rate: weight * rate, {"body": [1, 2], "head": 3}, {"body": 10, "head": 0})
    {'body': [10, 20], 'head': 0}
    """
    return map_with_path(lambda _, *leaves: f(*leaves), tree, *rest, is_leaf=is_leaf)


def broadcast(prefix: object, tree: object) -> list[tuple[Path, Any, Any]]:
    """Returns each leaf of `tree` in order, with its path and with the leaf of `prefix` that lies at or above it."""
    found: list[tuple[Path, Any, Any]] = []
    _broadcast(prefix, tree, (), tree, found)
    return found


def _broadcast(prefix: Any, node: Any, path: Path, root: object, found: list[tuple[Path, Any, Any]]) -> None:
    if kind_of(prefix) is None:
        found += [(path + below, leaf, prefix) for below, leaf in leaves_with_path(node)]
        return
    if (kind := kind_of(node)) is None:
        raise TreeError(f"a prefix of a tree must end where that does, but at {name_path(path)} it goes on.", path=path)
    if len(path) >= MAX_DEPTH:
        raise too_deep(root, path)
    keys, children = entries(node, kind)
    for key, child, own in zip(keys, children, _matching_children(prefix, kind, list(keys), path), strict=True):
        _broadcast(own, child, path + (key,), root, found)
