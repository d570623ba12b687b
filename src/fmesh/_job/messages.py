"""Typed messages between ranks, as JSON text.

A message is an attrs class marked with `@message`. Its fields hold JSON, meshes, shardings, rank orders and other
messages. A tuple arrives as a list, so such a field is declared as a Sequence. Equal messages give equal text.
"""

import json
from typing import Any, TypeVar

import attrs
from xxhash import xxh3_128_hexdigest

from fmesh._mesh import rank_order
from fmesh._mesh.encoding import mesh_from_message, mesh_to_message
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.rank_order import Listed, Strided
from fmesh._sharding.spec import NamedSharding, P, written

T = TypeVar("T", bound=type)

_TAG = "$"
_makers: dict[str, Any] = {"Mesh": mesh_from_message, "RankOrder": rank_order.from_state}
_makers["NamedSharding"] = lambda mesh, spec: NamedSharding(mesh, P(*spec))
_fields: dict[type, list[str]] = {}


def message(cls: T) -> T:
    if _makers.setdefault(cls.__name__, cls) is not cls:
        raise TypeError(f"two messages are named {cls.__name__}.")
    _fields[cls] = [field.name for field in attrs.fields(cls)]
    return cls


def _to_json(value: object) -> dict[str, list[Any]]:
    if isinstance(value, Mesh):
        return {_TAG: ["Mesh", *mesh_to_message(value)]}
    if isinstance(value, NamedSharding):
        return {_TAG: ["NamedSharding", value.mesh, written(value.spec)]}
    if isinstance(value, Strided | Listed):
        return {_TAG: ["RankOrder", value.state()]}
    return {_TAG: [type(value).__name__, *[getattr(value, name) for name in _fields[type(value)]]]}


def _from_json(data: dict[str, Any]) -> Any:
    tagged = data.get(_TAG)
    return data if tagged is None else _makers[tagged[0]](*tagged[1:])


_encoder = json.JSONEncoder(separators=(",", ":"), default=_to_json, check_circular=False)
_decoder = json.JSONDecoder(object_hook=_from_json)


def encode(value: object) -> str:
    """Returns a message as ASCII text without line breaks."""
    return _encoder.encode(value)


def decode(text: str) -> Any:
    return _decoder.decode(text)


def digest(value: object) -> str:
    """Returns a short hash of anything that a message can hold."""
    return xxh3_128_hexdigest(encode(value).encode())[:24]
