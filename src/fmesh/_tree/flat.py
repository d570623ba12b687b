"""Trees as flat mappings from dotted names."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, overload

from fmesh._core.errors import TreeError
from fmesh._core.text import brief, did_you_mean, dotted, some
from fmesh._tree.hints import ClassTree, Key, Leaf, New, Row, TensorOf
from fmesh._tree.traversal import MAX_DEPTH, flatten, leaves_with_path, unflatten


def to_flat(tree: object) -> dict[str, Any]:
    """The leaves under dotted names. Two paths with one name are a TreeError. Local.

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


class _Unfinished(dict[str, Any]):
    """Tells a container that is being built from a value that is a dict."""


def _finished(node: object) -> Any:
    if type(node) is not _Unfinished:
        return node
    numbers = list(map(str, range(len(node))))
    if node and node.keys() == set(numbers):
        return [_finished(node[number]) for number in numbers]
    return {key: _finished(child) for key, child in node.items()}


def _nested(flat: Mapping[str, Any]) -> Any:
    root = _Unfinished()
    for name, value in flat.items():
        *parents, last = keys = name.split(".")
        if len(keys) > MAX_DEPTH:
            raise TreeError(f"a tree may nest {MAX_DEPTH} levels deep, but {brief(name)} has {len(keys)} parts.")
        node = root
        for depth, key in enumerate(parents, start=1):
            if dotted(parents[:depth]) in flat:
                raise TreeError(
                    f"{dotted(parents[:depth])!r} cannot be both a leaf and the container of {name!r}. Rename one, or "
                    "pass `like`.",
                    path=tuple(parents[:depth]),
                )
            node = node.setdefault(key, _Unfinished())
        node[last] = value
    return flat[""] if list(flat) == [""] else _finished(root)


@overload
def from_flat(flat: Mapping[str, New], like: ClassTree) -> ClassTree: ...
@overload
def from_flat(flat: Mapping[str, New], like: Leaf) -> New: ...
@overload
def from_flat(flat: Mapping[str, New], like: OrderedDict[Key, Leaf]) -> OrderedDict[Key, New]: ...
@overload
def from_flat(flat: Mapping[str, New], like: dict[Key, Leaf]) -> dict[Key, New]: ...
@overload
def from_flat(flat: Mapping[str, New], like: list[Leaf]) -> list[New]: ...
@overload
def from_flat(flat: Mapping[str, New], like: tuple[Leaf, ...]) -> tuple[New, ...]: ...
@overload
def from_flat(flat: Mapping[str, TensorOf[object]], like: dict[Key, Row]) -> dict[Key, Row]: ...
@overload
def from_flat(flat: Mapping[str, New], like: object = None) -> Any: ...
def from_flat(flat: Mapping[str, Any], like: object = None) -> Any:
    """A tree from dotted names. Local.

    With `like` it is the inverse of `to_flat`, and the names must be just that tree's. Without it, names are split at
    every dot into dicts, and one whose keys are 0, 1, 2 and so on becomes a list.

    >>> fmesh.tree.from_flat({"layers.0.weight": 1, "step": 2})
    {'layers': [{'weight': 1}], 'step': 2}
    >>> fmesh.tree.from_flat({"layers.0.weight": 1}, like={"layers.0": {"weight": None}})
    {'layers.0': {'weight': 1}}
    """
    if not isinstance(flat, Mapping) or not all(isinstance(name, str) for name in flat):
        raise TypeError(f"from_flat takes a mapping from dotted names, but got {brief(flat)}.")
    if like is None:
        return _nested(flat)
    names = to_flat(like)
    missing, extra = [name for name in names if name not in flat], [name for name in flat if name not in names]
    if missing or extra:
        sides = [(missing, "`like`"), (extra, "the flat mapping")]
        found = ", and ".join(f"only {side} has {some(list(map(repr, own)))}" for own, side in sides if own)
        hint = did_you_mean(extra[0], missing) if extra else ""
        raise TreeError(f"the names must be those of `like`'s leaves, but {found}.{hint}")
    return unflatten(flatten(like)[1], [flat[name] for name in names])
