"""Reading and replacing what a tree has at one path."""

from collections import deque
from collections.abc import Sequence
from typing import Any, TypeVar

from fmesh._core.errors import TreeError
from fmesh._core.inputs import as_flag
from fmesh._core.text import brief, did_you_mean, name_path, some
from fmesh._tree.containers import MISSING, Kind, child_at, entries, kind_of, place_of, shell_of
from fmesh._tree.traversal import MAX_DEPTH, Path

T = TypeVar("T")


def _as_path(path: object) -> Path:
    if not isinstance(path, tuple | list):
        raise TypeError(f"a path is a tuple of keys, such as ('model', 'weight'), but got {brief(path)}.")
    if len(path) > MAX_DEPTH:
        raise TreeError(f"a tree may nest {MAX_DEPTH} levels deep, but got a path of {len(path)} keys.")
    return tuple(path)


def _no_such_key(node: Any, path: Path) -> TreeError:
    kind = kind_of(node)
    where = f"the tree has no path {path!r}: {name_path(path[:-1])}"
    if kind is None:
        return TreeError(f"{where} is a leaf ({type(node).__name__}).", path=path)
    keys = list(entries(node, kind)[0])
    hint = did_you_mean(str(path[-1]), [key for key in keys if isinstance(key, str)])
    return TreeError(f"{where} has the keys {some([repr(key) for key in keys]) or '(none)'}.{hint}", path=path)


def get(tree: object, path: Sequence[Any], default: Any = MISSING) -> Any:
    """The leaf or subtree at `path`. A missing path gives `default`, or a TreeError without one. Local."""
    keys, node = _as_path(path), tree
    for depth, key in enumerate(keys):
        parent, node = node, child_at(node, key)
        if node is MISSING:
            if default is MISSING:
                raise _no_such_key(parent, keys[: depth + 1])
            return default
    return node


def set_path(tree: T, path: Sequence[Any], value: Any, *, create: bool = False) -> T:
    """A new tree with `value` at `path`. Only the containers on the way are copied. Local.

    The last key may be new to a dict, and every other must exist. With `create`, what is missing or None on the way is
    made: a list for an int key, else a dict. A list that is too short is filled up with None.

    >>> fmesh.tree.set({"a": (1, 2)}, ("a", 0), "x")
    {'a': ('x', 2)}
    >>> fmesh.tree.set({}, ("layers", 1, "w"), 5, create=True)
    {'layers': [None, {'w': 5}]}
    """
    result: T = _replace(tree, _as_path(path), 0, value, create=as_flag(create, "create"))
    return result


def _replace(node: Any, keys: Path, depth: int, value: Any, *, create: bool) -> Any:
    if depth == len(keys):
        return value
    key = keys[depth]
    if create and node is None:
        node = [] if type(key) is int else {}
    if (kind := kind_of(node)) is None:
        raise _no_such_key(node, keys[: depth + 1])
    names, children = map(list, entries(node, kind))
    if (place := place_of(node, kind, key)) is None:
        if kind is Kind.MAPPING and (create or depth + 1 == len(keys)):
            names.append(key)
        elif create and kind is Kind.SEQUENCE and type(key) is int and key >= 0:
            if isinstance(node, deque) and node.maxlen is not None and key >= node.maxlen:
                raise TreeError(f"the deque at {name_path(keys[:depth])} holds at most {node.maxlen} items.", path=keys)
            names = list(range(key + 1))
        else:
            raise _no_such_key(node, keys[: depth + 1])
        children += [None] * (len(names) - len(children))
        place = len(names) - 1
    children[place] = _replace(children[place], keys, depth + 1, value, create=create)
    return shell_of(node, kind, names).fill(children)
