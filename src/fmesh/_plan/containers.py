"""Which class a saved container comes back as, and which of its keys goes with which of `like`'s."""

import enum
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from fmesh._core.errors import CheckpointError
from fmesh._core.text import did_you_mean, name_path, some
from fmesh._outline import values
from fmesh._outline.nodes import (
    ATTRIBUTES,
    CONTAINERS,
    FACTORIES,
    ArrayNode,
    ContainerForm,
    ContainerNode,
    Keeps,
    Node,
    Outline,
    ValueNode,
    Words,
    leaf_nodes,
)
from fmesh._plan.like import (
    ANYTHING,
    Like,
    LikeAnything,
    LikeContainer,
    LikeInfo,
    LikeTensor,
    Template,
    asks_for_tensors,
    is_mapping,
    likes_in,
)
from fmesh._plan.plan import JobRank, NewContainer, Result
from fmesh._tree.containers import Kind, Shell
from fmesh._tree.traversal import Path, leaves, leaves_with_path

_PLAIN_CLASSES = {cls for cls, _ in CONTAINERS.values()}
_INT = re.compile(r"0|-?[1-9][0-9]{0,18}")


def plain_shell(form: ContainerForm, keys: Iterable[Any]) -> Shell:
    cls, kind = CONTAINERS[form.kind]
    setting = FACTORIES[form.setting] if isinstance(form.setting, str) else form.setting
    return Shell(cls, kind, tuple([values.plain_key(key) for key in keys]), setting, {})


def saved_keys(like: Shell, node: ContainerNode, keeps: Keeps) -> list[Any]:
    """Returns the outline's key for each of `like`'s, whether or not it was saved."""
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
        raise CheckpointError(f"a key cannot come back: {error}.") from None


def _stored_key(key: Any, saved: Mapping[Any, object]) -> Any:
    """An enum also stands for its value, where that was saved."""
    try:
        stored = values.as_key(key)
    except ValueError:
        return key
    return plain if (plain := values.plain_key(stored)) in saved else stored


def in_class_of(
    like: Like, node: ContainerNode, outline: Outline, results: dict[Any, Result], path: Path, *, is_exact: bool
) -> NewContainer:
    """Returns a container of `results`, which go by saved key, in `like`'s class where that adds to the saved one.

    With `is_exact`, a mapping or a namespace always has `like`'s class, though a plain dict admits any kind of dict.
    """
    children, keeps = {key: each for key, each in results.items() if key is not ATTRIBUTES}, outline.keeps
    form, attributes = node.form, results.get(ATTRIBUTES)
    if not isinstance(like, LikeContainer):
        return NewContainer(plain_shell(form, children), list(children.values()), attributes)
    own = like.shell
    like_keys = dict(zip(saved_keys(own, node, keeps), own.keys, strict=True))
    if own.kind in (Kind.FIELDS, Kind.NAMEDTUPLE):
        if like_keys.keys() != children.keys():
            raise CheckpointError(
                f"there is a {own.cls.__name__} with the fields {list(own.keys)} at {name_path(path)}, but "
                f"{outline.words.source} has {list(children)}. Put None there to get a plain container.",
                path=path,
            )
        return NewContainer(own, [children[key] for key in like_keys], attributes)
    if not keeps.key_types and {type(key) for key in own.keys} == {int}:
        like_keys = {key: int(key) for key in children if _INT.fullmatch(str(key))} | like_keys
    keys = tuple([like_keys[key] if key in like_keys else _live_key(key, own) for key in children])
    is_subclass = own.cls not in _PLAIN_CLASSES and own.kind is CONTAINERS[form.kind][1]
    admits_saved = own.cls is dict and CONTAINERS[form.kind][1] is Kind.MAPPING
    has_own_class = is_subclass or (is_exact and is_mapping(own) and form.is_mapping and not admits_saved)
    if has_own_class and own.kind is Kind.NAMESPACE and (odd := [key for key in keys if not isinstance(key, str)]):
        raise CheckpointError(
            f"the namespace at {name_path(path)} cannot take the key {odd[0]!r} that {outline.words.source} has there. "
            "Put a dict there.",
            path=path,
        )
    shell = attrs.evolve(own, keys=keys) if has_own_class else plain_shell(form, keys)
    return NewContainer(shell, list(children.values()), attributes)


_RECORDS = {"namedtuple": Kind.NAMEDTUPLE, "fields": Kind.FIELDS}


@attrs.frozen
class _Samples:
    """One instance of each class that a container holds. It stands in `like` for what that container has gained."""

    enums: list[enum.Enum]
    records: list[LikeContainer]


def _members_in(like: Like) -> list[Any]:
    """Returns the plain values or the keys that `like` has, with sets and tuples opened."""
    given = list(like.shell.keys) if isinstance(like, LikeContainer) else [like.given]
    return leaves([list(each) if isinstance(each, set | frozenset) else each for each in given])


class ClassFinder:
    """Finds the classes of saved enums, namedtuples and dataclasses among what a template holds nearby."""

    def __init__(self, words: Words) -> None:
        self._words = words
        self._samples: dict[int, _Samples] = {}
        """The samples of each container of the template, by its id."""

    def _no_class(self, path: Path, what: str) -> CheckpointError:
        return CheckpointError(
            f"{name_path(path)} was {self._words.saved} with {what}, but the target has none of that class there, and "
            "fmesh imports nothing. Start with any instance of the class in that place, or in a list or a dict as "
            "one of its items.",
            path=path,
        )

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
        """Returns a `like` for a saved item that `container` lacks. Its other items lend their classes."""
        if container is ANYTHING:
            return ANYTHING
        samples = self._samples_of(container)
        if not isinstance(node, ContainerNode):
            return LikeAnything(samples.enums if _enums_in(node) else samples)
        kind, fields = _RECORDS.get(node.form.kind), tuple(node.without_attributes())
        fitting = [each for each in samples.records if (each.shell.kind, each.shell.keys) == (kind, fields)]
        return fitting[0] if len(fitting) == 1 else LikeAnything(samples)

    def checked(self, like: Like, node: Node, result: Result, path: Path) -> Result:
        """Returns a target's `result`, unless a class is missing in it. Enum keys get theirs from items nearby."""
        for encoded in _enums_in(node):
            if not isinstance(values.decode(encoded, like.given), enum.Enum):
                raise self._no_class(path, f"the enum {encoded[1]}.{encoded[2]}")
        if not (isinstance(node, ContainerNode) and isinstance(result, NewContainer)):
            return result
        if node.form.kind in _RECORDS and not isinstance(like, LikeContainer):
            raise self._no_class(path, f"a namedtuple or a dataclass of the fields {list(node.without_attributes())}")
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
                raise self._no_class(path, f"the enum {each.class_name}.{each.name} as a key")
        return values.plain_key(stored, enums)


def _enums_in(node: Node) -> list[list[Any]]:
    return list(values.tagged(node.encoded, "enum")) if isinstance(node, ValueNode) else []


def _may_fit(like: Like, node: Node) -> bool:
    """Returns False if `node` is a tensor or holds some, and none has the shape that `like` wants."""
    shapes = {each.form.shape for each in leaf_nodes(node) if isinstance(each, ArrayNode)}
    return not (isinstance(like, LikeTensor | LikeInfo) and shapes) or like.shape in shapes


def _is_of_same_layer(key: Any, other: Any) -> bool:
    """Returns True for such names as "conv.weight_g", "conv.weight" and "conv.parametrizations.weight.original0"."""
    return str(key).startswith(f"{layer}.") if (layer := str(other).rpartition(".")[0]) else "." not in str(key)


def may_be_dropped(like: Like, keeps: Keeps) -> bool:
    """Returns whether `like` holds nothing but empty containers, and the format drops those."""
    return not keeps.empty_containers and not leaves_with_path(like.given)


def not_saved(
    template: Template, words: Words, like: Like, parent: ContainerNode, path: Path, like_keys: Iterable[Any]
) -> CheckpointError:
    """`like` is what the template has at `path`, and `like_keys` are all the template's keys in `parent`."""
    rename = f"rename or convert that {words.how_to_rename}"
    saved, taken = parent.without_attributes(), set(like_keys)
    spare = {key: node for key, node in saved.items() if key not in taken}
    hint = did_you_mean(str(path[-1]), [key for key in spare if isinstance(key, str) and _may_fit(like, spare[key])])
    tensors = [key for key, node in spare.items() if isinstance(node, ArrayNode) and isinstance(like, LikeTensor)]
    # To skip a weight that is there under another name would leave it random.
    if related := [key for key in tensors if _is_of_same_layer(path[-1], key) or _may_fit(like, spare[key])]:
        related.sort(key=lambda key: not _is_of_same_layer(path[-1], key))
        hint += f" If it was {words.saved} as {some([repr(key) for key in related], 3, ' or ')}, {rename}."
    else:
        hint += f" If it is made of other {words.saved} tensors, {rename}." if tensors else ""
        if template.is_target or (isinstance(template.reader, JobRank) and not asks_for_tensors(like)):
            hint += " If it is new, and should keep the value that it has, name it in `skip`."
    return CheckpointError(
        f"{template.subject} has {name_path(path)}, which is not in {words.source}: {name_path(path[:-1])} holds "
        f"{some([repr(key) for key in saved]) or 'nothing'}.{hint}",
        path=path,
    )
