"""Plain values as JSON, exactly.

JSON holds only strings, small ints, bools and null as themselves. The rest is `[tag, ...]`, with floats as
text, so that a tool which re-saves the manifest cannot change them.
"""

from typing import Any

import attrs
import numpy as np
import torch

from fmesh._mesh.encoding import mesh_from_json, mesh_to_json
from fmesh._mesh.mesh import Mesh
from fmesh._sharding.boxes import as_shape
from fmesh._sharding.spec import NamedSharding, P
from fmesh._tensors.dtypes import numpy_dtype
from fmesh._tree.traversal import MAX_DEPTH

SCALARS = frozenset({type(None), bool, int, float, str})
_EXACT = 1 << 53


class UnknownType(ValueError):
    """A value of a type that a checkpoint does not hold."""


@attrs.frozen
class ToBind:
    """A BoundMesh, as it is stored."""

    mesh: Mesh[Any]


def encode(value: Any, depth: int = 0) -> Any:
    """Raises ValueError for anything that would not come back as it is, subclasses included."""
    kind = type(value)
    if value is None or kind is str or kind is bool or (kind is int and -_EXACT < value < _EXACT):
        return value
    if kind is float:
        return ["float", repr(value)]
    if (kind is tuple or kind is list) and depth < MAX_DEPTH:
        return [kind.__name__, *[encode(item, depth + 1) for item in value]]
    if kind is int:
        return ["int", hex(value)]
    if kind is complex:
        return ["complex", repr(value.real), repr(value.imag)]
    if kind is bytes:
        return ["bytes", value.hex()]
    if isinstance(value, np.generic):
        array = np.asarray(value)  # An empty string scalar has a dtype of size 0, but its array does not.
        return ["numpy", numpy_dtype(array.dtype.str).str, array.tobytes().hex()]
    if kind is torch.Size:
        return ["size", *as_shape(value)]
    if kind is Mesh:
        return ["mesh", mesh_to_json(value)]
    if kind is ToBind:
        return ["bound_mesh", mesh_to_json(value.mesh)]
    if kind is P:
        return ["spec", value.partitions]
    if kind is NamedSharding:
        return ["sharding", mesh_to_json(value.mesh), value.spec.partitions]
    raise UnknownType(f"a checkpoint cannot hold a {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""))


def decode(data: Any) -> Any:
    if type(data) is not list:
        if type(data) not in SCALARS or type(data) is float:
            raise ValueError(f"a {type(data).__name__} is not a stored value")
        return data
    match data:
        case ["float", str(text)]:
            return float(text)
        case ["tuple", *items]:
            return tuple(map(decode, items))
        case ["list", *items]:
            return list(map(decode, items))
        case ["int", str(text)]:
            return int(text, 16)
        case ["complex", str(real), str(imag)]:
            return complex(float(real), float(imag))
        case ["bytes", str(text)]:
            return bytes.fromhex(text)
        case ["numpy", str(dtype), str(text)]:
            (scalar,) = np.frombuffer(bytes.fromhex(text), numpy_dtype(dtype))
            return scalar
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
