"""Plain values as JSON, exactly.

JSON holds only strings, small ints, bools and null as themselves. The rest is `[tag, ...]`, with floats as
text, so that a tool which re-saves the manifest cannot change them. Decoding imports nothing.
"""

import datetime
import enum
import itertools
import json
import pathlib
import zoneinfo
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import torch

from fmesh._core.errors import MissingZone
from fmesh._core.inputs import plain_str
from fmesh._core.text import brief
from fmesh._mesh.encoding import mesh_from_json, mesh_to_json
from fmesh._mesh.mesh import Mesh
from fmesh._sharding.boxes import as_shape
from fmesh._sharding.spec import NamedSharding, P, written
from fmesh._tensors.dtypes import numpy_dtype
from fmesh._tree.traversal import MAX_DEPTH

SCALARS = frozenset({type(None), bool, int, float, str})
_EXACT = 1 << 53
_COLLECTIONS = {cls.__name__: cls for cls in (tuple, list, set, frozenset)}
_PATHS = {cls.__name__: cls for cls in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class UnknownType(ValueError):
    """A value of a type that a checkpoint does not hold."""


@attrs.frozen
class ToBind:
    """A BoundMesh, as it is stored."""

    mesh: Mesh[Any]


def encode(value: Any, depth: int = 0) -> Any:
    """Returns a value as JSON. Raises ValueError for one that would not come back as it is, even given its class."""
    kind = type(value)
    if value is None or kind is str or kind is bool or (kind is int and -_EXACT < value < _EXACT):
        return value
    if kind is float:
        return ["float", repr(value)]
    if depth >= MAX_DEPTH:
        raise ValueError(f"a value may nest {MAX_DEPTH} levels deep, but this one goes deeper")
    if kind is tuple or kind is list:
        return [kind.__name__, *[encode(item, depth + 1) for item in value]]
    if kind is set or kind is frozenset:
        # Ranks iterate over equal sets in different orders.
        return [kind.__name__, *sorted([encode(item, depth + 1) for item in value], key=json.dumps)]
    if kind is dict:
        return ["dict", *[[encode(key, depth + 2), encode(item, depth + 2)] for key, item in value.items()]]
    if isinstance(value, enum.Enum):
        return ["enum", kind.__name__, value.name, encode(value.value, depth + 1)]
    if isinstance(value, np.generic):
        array = np.asarray(value)  # An empty string scalar has a dtype of size 0, but its array does not.
        return ["numpy", numpy_dtype(array.dtype.str).str, array.tobytes().hex()]
    if kind is int:
        return ["int", hex(value)]
    if isinstance(value, str | int):
        if attributes := list(getattr(value, "__dict__", ())):
            raise ValueError(f"a {kind.__name__} comes back without attributes, but this one has {attributes}")
        return ["subclass", kind.__name__, encode(_base_value(value))]
    return _encode_other(value)


def _base_value(value: str | int) -> str | int:
    return plain_str(value) if isinstance(value, str) else int.__int__(value)


def _encode_other(value: Any) -> list[Any]:
    kind = type(value)
    if kind is complex:
        return ["complex", repr(value.real), repr(value.imag)]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is range:
        return ["range", *map(encode, (value.start, value.stop, value.step))]
    if kind in _PATHS.values():
        return ["path", kind.__name__, str(value)]
    if kind is datetime.datetime or kind is datetime.time:
        return _encode_moment(value)
    if kind is datetime.date:
        return ["date", value.isoformat()]
    if kind is datetime.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind is torch.dtype or kind is torch.device:
        return [kind.__name__, str(value)]
    if kind is torch.Size:
        return ["size", *as_shape(value)]
    if kind is EnumKey:
        return ["enum", value.class_name, value.name, encode(value.value)]
    if kind is Mesh:
        return ["mesh", mesh_to_json(value)]
    if kind is ToBind:
        return ["bound_mesh", mesh_to_json(value.mesh)]
    if kind is P:
        return ["spec", written(value)]
    if kind is NamedSharding:
        return ["sharding", mesh_to_json(value.mesh), written(value.spec)]
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    raise UnknownType(f"a tree of state cannot hold an instance of {name}")


def _encode_moment(value: datetime.datetime | datetime.time) -> list[Any]:
    zone = value.tzinfo
    if zone is not None and value.utcoffset() is None:
        raise ValueError(f"{brief(value)} has a time zone but no offset from UTC. Give it a date")
    if isinstance(value, datetime.datetime) and isinstance(zone, zoneinfo.ZoneInfo) and zone.key is not None:
        return ["zoned", value.isoformat(), value.fold, zone.key]
    if zone is not None and zone.utcoffset(None) is None:  # Only a zone with one offset can give it without a date.
        raise ValueError(
            f"a time zone whose offset changes goes by its name, so it must be a zoneinfo.ZoneInfo, but got "
            f"{brief(zone)}. Convert the time with astimezone(zoneinfo.ZoneInfo(name))"
        )
    return [type(value).__name__, value.isoformat(), value.fold]


def _decode_zoned(text: str, fold: int, name: str) -> datetime.datetime:
    saved = datetime.datetime.fromisoformat(text)
    try:
        zone = zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, OSError):
        raise MissingZone(
            f"there is a time in the zone {brief(name)}, which this host does not know. "
            "Install or upgrade the package tzdata."
        ) from None
    found = saved.replace(tzinfo=zone, fold=fold)
    # If the zone's rules have changed since the save, the instant stays and the clock time gives way.
    return found if found.utcoffset() == saved.utcoffset() else saved.astimezone(zone)


def tagged(encoded: Any, tag: str) -> Iterator[list[Any]]:
    """Yields the outermost stored values with this tag: `encoded` itself, or those at any depth within it."""
    if type(encoded) is not list:
        return
    if encoded[0] == tag:
        yield encoded
    elif encoded[0] in _COLLECTIONS or encoded[0] in ("dict", "enum"):
        for item in itertools.chain(*encoded[1:]) if encoded[0] == "dict" else encoded[1:]:
            yield from tagged(item, tag)


@attrs.frozen(repr=False)
class EnumKey:
    """An enum as a mapping's key, as it is stored. In a path it reads as its value."""

    class_name: str
    name: str | None
    value: Any

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


def as_key(key: Any) -> Any:
    """Returns a mapping's key as it is stored. An instance of a subclass of str or int becomes a plain one."""
    if type(key) is str or type(key) is int:
        return key
    if isinstance(key, frozenset):
        raise ValueError("a tree of state cannot hold a frozenset")  # Its text differs between ranks.
    return tuple(map(as_key, key)) if type(key) is tuple else decode_key(encode(key))


def decode_key(data: Any) -> Any:
    if type(data) is list and data[:1] == ["tuple"]:
        return tuple(map(decode_key, data[1:]))
    value = decode(data)
    return EnumKey(data[1], data[2], value) if type(data) is list and data[0] == "enum" else value


def plain_key(key: Any, like: object = None) -> Any:
    """Returns a stored key as a loaded tree has it. Its enums take their classes from `like`."""
    if type(key) is tuple:
        return tuple([plain_key(item, like) for item in key])
    return _member(key.class_name, key.name, key.value, like) if type(key) is EnumKey else key


def enum_keys_in(key: Any) -> list[EnumKey]:
    """Returns the enums in a stored key, which may be a tuple."""
    if type(key) is tuple:
        return [each for item in key for each in enum_keys_in(item)]
    return [key] if type(key) is EnumKey else []


def decode(data: Any, like: object = None) -> Any:
    """Decodes a value. Enums and subclasses of str and int take their classes from `like`, or else come back plain."""
    if type(data) is not list:
        if type(data) not in SCALARS or type(data) is float:
            raise ValueError(f"a {type(data).__name__} is not a stored value")
        return data
    match data:
        case ["float", str(text)]:
            return float(text)
        case [str(name), *items] if name in _COLLECTIONS:
            return _COLLECTIONS[name]([decode(item, like) for item in items])
        case ["dict", *pairs]:
            return {decode(key, like): decode(item, like) for key, item in pairs}
        case ["enum", str(class_name), str() | None as name, value]:
            return _member(class_name, name, decode(value), like)
        case ["subclass", str(class_name), value] if type(plain := decode(value)) in (str, int):
            base: Any = type(plain)
            lent = (cls for cls in _classes_in(like) if cls.__name__ == class_name and issubclass(cls, base))
            return base.__new__(next((cls for cls in lent if not issubclass(cls, enum.Enum | bool)), base), plain)
    return _decode_other(data)


def _classes_in(like: object) -> Iterator[type]:
    if isinstance(like, tuple | list | set | frozenset):
        for item in like:
            yield from _classes_in(item)
    else:
        yield type(like)


def _member(class_name: str, name: str | None, value: object, like: object) -> object:
    """Finds an enum's member by name before trying its value, since `enum.auto()` renumbers when one is added."""
    classes = [cls for cls in dict.fromkeys(_classes_in(like)) if issubclass(cls, enum.Enum)]
    for cls in classes:
        if cls.__name__ == class_name:
            names = (name or "").split("|")  # A combination of flags has such a name.
            if all(each in cls.__members__ for each in names):
                first, *rest = (cls.__members__[each] for each in names)
                return cls(sum(flag.value for flag in {first, *rest})) if rest else first
            try:
                return cls(value)
            except ValueError:
                raise ValueError(f"the value is {class_name}.{name}, but that enum no longer has it") from None
    # The class may have been renamed.
    same = (cls.__members__[name] for cls in classes if name is not None and name in cls.__members__)
    return next((member for member in same if member.value == value), value)


def _decode_other(data: list[Any]) -> Any:
    match data:
        case ["int", str(text)]:
            return int(text, 16)
        case ["complex", str(real), str(imag)]:
            return complex(float(real), float(imag))
        case ["bytes", str(text)]:
            return bytes.fromhex(text)
        case ["numpy", str(dtype), str(text)]:
            (scalar,) = np.frombuffer(bytes.fromhex(text), numpy_dtype(dtype))
            return scalar
        case ["range", start, stop, step]:
            return range(decode(start), decode(stop), decode(step))
        case ["path", str(name), str(text)]:
            return _PATHS[name](text)
        case ["datetime", str(text), int(fold)]:
            return datetime.datetime.fromisoformat(text).replace(fold=fold)
        case ["zoned", str(text), int(fold), str(name)]:
            return _decode_zoned(text, fold, name)
        case ["time", str(text), int(fold)]:
            return datetime.time.fromisoformat(text).replace(fold=fold)
        case ["date", str(text)]:
            return datetime.date.fromisoformat(text)
        case ["timedelta", int(days), int(seconds), int(microseconds)]:
            return datetime.timedelta(days, seconds, microseconds)
        case ["dtype", str(name)]:
            return _DTYPES[name]
        case ["device", str(text)]:
            try:
                return torch.device(text)
            except RuntimeError:
                raise ValueError(f"torch knows no device {brief(text)}") from None
        case ["size", *sizes]:
            return torch.Size(as_shape(sizes))
        case ["mesh", state]:
            return mesh_from_json(state)
        case ["bound_mesh", state]:
            return ToBind(mesh_from_json(state))
        case ["spec", [*partitions]]:
            return P(*partitions)
        case ["sharding", state, [*partitions]]:
            return NamedSharding(mesh_from_json(state), P(*partitions))
    raise ValueError(f"a stored value has the unknown form {str(data)[:60]}")
