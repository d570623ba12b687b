"""Which class a saved container comes back as, and which of its keys goes with which of `like`'s."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._state import values
from fmesh._state.forms import CONTAINERS, FACTORIES, ContainerForm
from fmesh._state.outline import ContainerNode, Keeps
from fmesh._state.plan import NewContainer, Result
from fmesh._tree.containers import Kind, Shell
from fmesh._tree.traversal import Path

_PLAIN_CLASSES = {cls for cls, _ in CONTAINERS.values()}
_INT = re.compile(r"0|-?[1-9][0-9]{0,18}")


def plain_shell(form: ContainerForm, keys: Iterable[Any]) -> Shell:
    cls, kind = CONTAINERS[form.kind]
    setting = FACTORIES[form.setting] if isinstance(form.setting, str) else form.setting
    return Shell(cls, kind, tuple([values.plain_key(key) for key in keys]), setting, {})


def saved_keys(like: Shell, node: ContainerNode, keeps: Keeps) -> list[Any]:
    """The checkpoint's key for each of `like`'s, whether or not it was saved."""
    saved = node.children
    # Tuples, lists and namedtuples stand in for one another by position. Two namedtuples match by name.
    by_position = like.kind is Kind.SEQUENCE or (like.kind is Kind.NAMEDTUPLE and node.form.kind != "namedtuple")
    if by_position and not node.form.is_mapping:
        return list(itertools.islice(itertools.chain(saved, itertools.count(len(saved))), len(like.keys)))
    keys = list(like.keys)
    if any(type(key) is not str for key in keys) or not all(map(saved.__contains__, keys)):
        enums = {_live_key(key, like): key for key in saved if values.enum_keys_in(key)}
        keys = [enums[key] if key in enums else _stored_key(key, saved) for key in keys]
    return keys if keeps.key_types else [key if key in saved else str(key) for key in keys]


def _live_key(key: Any, like: Shell) -> Any:
    try:
        return values.plain_key(key, like.keys)
    except ValueError as error:
        raise CheckpointError(f"cannot restore a key: {error}.") from None


def _stored_key(key: Any, saved: Mapping[Any, object]) -> Any:
    """An enum also stands for its value, where that was saved."""
    try:
        stored = values.as_key(key)
    except ValueError:
        return key
    return plain if (plain := values.plain_key(stored)) in saved else stored


def in_class_of(
    like: Shell,
    node: ContainerNode,
    keeps: Keeps,
    children: Mapping[Any, Result],
    attributes: Result | None,
    path: Path,
) -> NewContainer:
    """A container of the saved `children`, in `like`'s class where that adds to the saved one."""
    form, like_keys = node.form, dict(zip(saved_keys(like, node, keeps), like.keys, strict=True))
    if like.kind in (Kind.FIELDS, Kind.NAMEDTUPLE):
        if like_keys.keys() != children.keys():
            raise CheckpointError(
                f"there is a {like.cls.__name__} with the fields {list(like.keys)} at {name_path(path)}, but "
                f"the checkpoint has {list(children)}. Put None there to get a plain container.",
                path=path,
            )
        return NewContainer(like, [children[key] for key in like_keys], attributes)
    if not keeps.key_types and {type(key) for key in like.keys} == {int}:
        like_keys = {key: int(key) for key in children if _INT.fullmatch(str(key))} | like_keys
    keys = tuple([like_keys[key] if key in like_keys else _live_key(key, like) for key in children])
    is_subclass = like.cls not in _PLAIN_CLASSES and like.kind is CONTAINERS[form.kind][1]
    shell = attrs.evolve(like, keys=keys) if is_subclass else plain_shell(form, keys)
    return NewContainer(shell, list(children.values()), attributes)
