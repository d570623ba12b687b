"""Typed messages between ranks, as JSON text.

A message is an attrs class marked with `@message`. Its fields hold JSON, meshes, shardings, rank orders and other
messages. A tuple arrives as a list, so such a field is declared as a Sequence. Equal messages give equal text.
"""

import json
import weakref
from typing import Any, TypeVar

import attrs

from fmesh._mesh import rank_order
from fmesh._mesh.encoding import mesh_from_json, mesh_to_json
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.rank_order import Listed, Strided
from fmesh._sharding.spec import NamedSharding, P, written

T = TypeVar("T", bound=type)

_TAG = "$"
_texts: weakref.WeakKeyDictionary[Mesh[Any], str] = weakref.WeakKeyDictionary()
_sent: weakref.WeakValueDictionary[str, Mesh[Any]] = weakref.WeakValueDictionary()
"""Most meshes that a rank hears of are ones that it has sent, and those need not be built and checked again."""


def _mesh_to_text(mesh: Mesh[Any]) -> str:
    if (text := _texts.get(mesh)) is None:
        text = _texts[mesh] = encode(mesh_to_json(mesh))
        if all(type(name) is str for name in mesh.axis_names + mesh.root.axis_names):  # An enum must arrive as text.
            _sent[text] = mesh
    return text


def _mesh_from_text(text: str) -> Mesh[Any]:
    mesh = _sent.get(text)
    return mesh_from_json(json.loads(text)) if mesh is None else mesh


_makers: dict[str, Any] = {"Mesh": _mesh_from_text, "RankOrder": rank_order.from_state}
_makers["NamedSharding"] = lambda mesh, spec: NamedSharding(mesh, P(*spec))
_fields: dict[type, list[str]] = {}


def message(cls: T) -> T:
    if _makers.setdefault(cls.__name__, cls) is not cls:
        raise TypeError(f"two messages are named {cls.__name__}.")
    _fields[cls] = [field.name for field in attrs.fields(cls)]
    return cls


def _to_json(value: object) -> dict[str, list[Any]]:
    if isinstance(value, Mesh):
        return {_TAG: ["Mesh", _mesh_to_text(value)]}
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
    """ASCII without line breaks."""
    return _encoder.encode(value)


def decode(text: str) -> Any:
    return _decoder.decode(text)
