"""Finds the classes of saved enums, namedtuples and dataclasses in a target. Loading imports none."""

import enum
from typing import Any

import attrs

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._state import values
from fmesh._state.like import Like, LikeAnything, LikeContainer, likes_in
from fmesh._state.outline import ContainerNode, Node, ValueNode
from fmesh._state.plan import NewContainer, Result
from fmesh._tree.containers import Kind
from fmesh._tree.traversal import Path, leaves

_RECORDS = {"namedtuple": Kind.NAMEDTUPLE, "fields": Kind.FIELDS}


@attrs.frozen
class _Samples:
    """One instance of each class that a container holds. It stands in `like` for what that container has gained."""

    enums: list[enum.Enum]
    records: list[LikeContainer]


def _no_class(path: Path, what: str) -> CheckpointError:
    return CheckpointError(
        f"{name_path(path)} was saved with {what}, but the target has none of that class there, and loading imports "
        "nothing. Start with any instance of the class in that place, or in a list or a dict as one of its items.",
        path=path,
    )


def _members_in(like: Like) -> list[Any]:
    """The plain values and keys that are there, with sets and tuples opened."""
    given = list(like.shell.keys) if isinstance(like, LikeContainer) else [like.given]
    return leaves([list(each) if isinstance(each, set | frozenset) else each for each in given])


class ClassFinder:
    def __init__(self) -> None:
        self._samples: dict[int, _Samples] = {}
        """By the id of a container of the target."""

    def _samples_of(self, like: Like) -> _Samples:
        if isinstance(like.given, _Samples):
            return like.given
        if not isinstance(like, LikeContainer):
            return _Samples([], [])
        if id(like) not in self._samples:
            likes = [each for _, each in likes_in(like)]
            enums = {
                type(value): value for each in likes for value in _members_in(each) if isinstance(value, enum.Enum)
            }
            containers = [each for each in likes if isinstance(each, LikeContainer)]
            records = {type(each.given): each for each in containers if each.shell.kind in _RECORDS.values()}
            self._samples[id(like)] = _Samples(list(enums.values()), list(records.values()))
        return self._samples[id(like)]

    def like_for_gained(self, container: Like, node: Node) -> Like:
        """For a saved item that `container` lacks. Its other items lend their classes, at any depth."""
        samples = self._samples_of(container)
        if not isinstance(node, ContainerNode):
            return LikeAnything(samples.enums if _enums_in(node) else samples)
        kind, fields = _RECORDS.get(node.form.kind), tuple(node.without_attributes())
        fitting = [each for each in samples.records if (each.shell.kind, each.shell.keys) == (kind, fields)]
        return fitting[0] if len(fitting) == 1 else LikeAnything(samples)

    def checked(self, like: Like, node: Node, result: Result, path: Path) -> Result:
        """`result`, unless a class is missing in it. Enum keys get theirs from the items around them too."""
        for encoded in _enums_in(node):
            if not isinstance(values.decode(encoded, like.given), enum.Enum):
                raise _no_class(path, f"the enum {encoded[1]}.{encoded[2]}")
        if not (isinstance(node, ContainerNode) and isinstance(result, NewContainer)):
            return result
        if node.form.kind in _RECORDS and not isinstance(like, LikeContainer):
            raise _no_class(path, f"a namedtuple or a dataclass of the fields {list(node.without_attributes())}")
        saved = {values.plain_key(key): key for key in node.children if values.enum_keys_in(key)}
        if not saved:
            return result
        own = set(like.shell.keys) if isinstance(like, LikeContainer) else set()
        keys = [
            self._key(like, saved[key], path) if key in saved and key not in own else key for key in result.shell.keys
        ]
        return NewContainer(attrs.evolve(result.shell, keys=tuple(keys)), result.children, result.attributes)

    def _key(self, like: Like, stored: Any, path: Path) -> Any:
        enums = self._samples_of(like).enums
        for each in values.enum_keys_in(stored):
            if not isinstance(values.plain_key(each, enums), enum.Enum):
                raise _no_class(path, f"the enum {each.class_name}.{each.name} as a key")
        return values.plain_key(stored, enums)


def _enums_in(node: Node) -> list[list[Any]]:
    return list(values.tagged(node.encoded, "enum")) if isinstance(node, ValueNode) else []
