"""How each kind of container is taken apart and put together again."""

import argparse
import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from fmesh._core.value import Opaque
from fmesh._torch.tracing import attributes_of, is_traced, new_namedtuple, not_traced

MISSING: Any = object()

_ATTRS_HASH = "_attrs_cached_hash"
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


class Kind(enum.Enum):
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()
    NAMEDTUPLE = enum.auto()
    FIELDS = enum.auto()
    NAMESPACE = enum.auto()
    """Only checkpoints look inside a namespace. To `fmesh.tree` it is a leaf."""


# torch 2.11 cannot trace `hasattr` on the class of a value that compiled code has made.
@not_traced
def _is_namedtuple(cls: type) -> bool:
    return hasattr(cls, "_fields")


@not_traced
def _has_fields(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or attrs.has(cls)


def _kind_of(cls: type) -> Kind | None:
    if issubclass(cls, Opaque):
        return None
    if issubclass(cls, dict):
        return Kind.MAPPING
    if issubclass(cls, tuple):
        # Other tuple classes, torch.Size for one, have constructors and invariants of their own.
        return Kind.SEQUENCE if cls is tuple else Kind.NAMEDTUPLE if _is_namedtuple(cls) else None
    if issubclass(cls, list | collections.deque):
        return Kind.SEQUENCE
    if issubclass(cls, enum.Enum):
        return None
    return Kind.FIELDS if _has_fields(cls) else None


_cached_kind_of = functools.lru_cache(maxsize=1024)(_kind_of)


def kind_of(node: object) -> Kind | None:
    """Returns the kind of container that `node` is, or None for a leaf."""
    cls: Any = type(node)
    # `torch.compile` would pass over the cache too, but with a warning.
    return _kind_of(cls) if is_traced() else _cached_kind_of(cls)


def saved_kind_of(node: object) -> Kind | None:
    """Returns the kind of container that `node` is in a checkpoint, which also looks inside namespaces."""
    kind = kind_of(node)
    return Kind.NAMESPACE if kind is None and isinstance(node, _NAMESPACES) else kind


def _field_names(node: Any) -> list[str]:
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else attrs.fields(type(node))
    return [field.name for field in fields if hasattr(node, field.name)]


def entries(node: Any, kind: Kind) -> tuple[Collection[Any], Collection[Any]]:
    """Returns the keys and the children of a container, in its own order."""
    if kind is Kind.MAPPING:
        return node.keys(), node.values()
    if kind is Kind.SEQUENCE:
        return range(len(node)), node
    if kind is Kind.NAMEDTUPLE:
        return node._fields, node
    names = list(vars(node)) if kind is Kind.NAMESPACE else _field_names(node)
    return names, [getattr(node, name) for name in names]


def _add_attributes(node: Any, attributes: dict[str, Any]) -> None:
    # torch 2.11 cannot trace `update` on a `__dict__`.
    for name, value in attributes.items():
        node.__dict__[name] = value


@attrs.frozen(init=False)
class Shell:
    """A container without its children. Two are equal if they have the same class and keys."""

    cls: Any
    kind: Kind
    keys: tuple[Any, ...]
    setting: Any = attrs.field(eq=False)
    """A defaultdict's factory or a deque's maxlen."""
    attributes: dict[str, Any] | None = attrs.field(eq=False)
    """Instance attributes that are not children, such as a state dict's `_metadata`."""
    mirrored: Collection[str] | None = attrs.field(eq=False)
    """The keys of a mapping that are attributes too, or None if the mapping is its own `__dict__`."""

    def __init__(
        self,
        cls: Any,
        kind: Kind,
        keys: tuple[Any, ...],
        setting: Any = None,
        attributes: dict[str, Any] | None = None,
        mirrored: Collection[str] | None = (),
    ) -> None:
        object.__setattr__(self, "cls", cls)
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "keys", keys)
        object.__setattr__(self, "setting", setting)
        object.__setattr__(self, "attributes", attributes)
        object.__setattr__(self, "mirrored", mirrored)

    def fill(self, children: Sequence[Any]) -> Any:
        """Builds a container of the same class. Its `__init__` is not run, since that may reject or alter children."""
        cls = self.cls
        if cls is dict:
            return dict(zip(self.keys, children, strict=True))
        if cls is list or cls is tuple:
            return cls(children)
        if cls is collections.deque:
            return collections.deque(children, self.setting)
        node = new_namedtuple(cls, children) if self.kind is Kind.NAMEDTUPLE else cls.__new__(cls)
        if self.attributes:
            _add_attributes(node, self.attributes)
        if self.kind is Kind.MAPPING:
            self._fill_mapping(node, children)
        elif self.kind is Kind.NAMESPACE:
            vars(node).update(zip(self.keys, children, strict=True))
        elif self.kind is Kind.FIELDS:
            for name, child in zip(self.keys, children, strict=True):
                object.__setattr__(node, name, child)
            if attrs.has(cls) and (hasattr(cls, _ATTRS_HASH) or _ATTRS_HASH in (self.attributes or ())):
                object.__setattr__(node, _ATTRS_HASH, None)
        elif isinstance(node, collections.deque):
            collections.deque.__init__(node, children, self.setting)
        elif isinstance(node, list):
            list.extend(node, children)
        return node

    def _fill_mapping(self, node: Any, children: Sequence[Any]) -> None:
        base: Any = collections.OrderedDict if isinstance(node, collections.OrderedDict) else dict
        for key, child in zip(self.keys, children, strict=True):
            base.__setitem__(node, key, child)
        if isinstance(node, collections.defaultdict):
            node.default_factory = self.setting
        if self.mirrored is None:
            object.__setattr__(node, "__dict__", node)
        elif self.mirrored:
            _add_attributes(node, {key: node[key] for key in self.mirrored if key in node})


# Stored pickles name this module. They also rest on the order of Shell's fields and on the numbers of Kind.
Kind.__module__ = Shell.__module__ = "fmesh._containers"


def shell_of(node: Any, kind: Kind, keys: Collection[Any]) -> Shell:
    cls = type(node)
    if cls is dict or cls is list or cls is tuple or kind is Kind.NAMESPACE:
        return Shell(cls, kind, tuple(keys))
    setting: Any = None
    if isinstance(node, collections.defaultdict):
        setting = node.default_factory
    elif isinstance(node, collections.deque):
        setting = node.maxlen
    state = attributes_of(node, keys)
    if type(state) is cls and state is node:
        return Shell(cls, kind, tuple(keys), setting, None, None)
    mirrored: Collection[str] = ()
    if kind is Kind.MAPPING:
        mirrored = [name for name in state if name in node and node[name] is state[name]]
    own = keys if kind is Kind.FIELDS else mirrored
    attributes = {name: value for name, value in state.items() if name not in own}
    return Shell(cls, kind, tuple(keys), setting, attributes, mirrored)


def place_of(node: Any, kind: Kind, key: Any) -> int | None:
    """Returns the place of `key` among the children, or None. Tuples and lists also take negative indices."""
    keys = list(entries(node, kind)[0])
    if kind in (Kind.SEQUENCE, Kind.NAMEDTUPLE) and type(key) is int:
        return key % len(keys) if -len(keys) <= key < len(keys) else None
    return keys.index(key) if key in keys else None


def child_at(node: Any, key: Any) -> Any:
    kind = kind_of(node)
    if kind is None:
        return MISSING
    if kind is Kind.MAPPING:
        # Indexing would add the key to a defaultdict, and find a 0 in a Counter.
        return node.get(key, MISSING)
    if kind is Kind.SEQUENCE and type(key) is int:
        return node[key] if -len(node) <= key < len(node) else MISSING
    place = place_of(node, kind, key)
    return MISSING if place is None else list(entries(node, kind)[1])[place]
