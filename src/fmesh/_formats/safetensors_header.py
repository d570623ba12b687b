"""The header of a safetensors file: its length in 8 bytes, then JSON that says where each tensor lies."""

import math
import struct
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring_ascii
from typing import Any

from fmesh._core.errors import CheckpointError
from fmesh._sharding.boxes import Shape
from fmesh._storage import json_text
from fmesh._tensors.dtypes import Element

MAX_HEADER = 100_000_000
"""safetensors' own limit."""
LENGTH = struct.Struct("<Q")


def encode_header(
    metadata: Mapping[str, str], tensors: Iterable[tuple[str, Element, Shape]], alignment: int = 4096
) -> bytes:
    """For tensors stored in this order. It is padded so that their data starts at a multiple of `alignment`."""
    kinds: dict[tuple[Any, ...], tuple[str, int]] = {}
    members, offset = [], 0
    for name, element, shape in tensors:
        key = element.code, element.last_dim, shape
        if key not in kinds:
            dims = ",".join(map(str, (*shape, *element.last_dim)))
            kinds[key] = (
                f':{{"dtype":"{element.code}","shape":[{dims}],"data_offsets":[',
                math.prod(shape) * element.size // (2 if element.code == "F4" else 1),
            )
        middle, size = kinds[key]
        members.append(f",{encode_basestring_ascii(name)}{middle}{offset},{offset + size}]}}")
        offset += size
    text = f'{{"__metadata__":{json_text.dumps(metadata)}{"".join(members)}}}'.encode()
    text += b" " * (-(len(text) + LENGTH.size) % alignment)
    if len(text) > MAX_HEADER:
        raise CheckpointError(
            f"a safetensors header may have {MAX_HEADER:,} bytes, but this one needs {len(text):,}. "
            "Store long lists inside a PerRank as tensors or numpy arrays."
        )
    return LENGTH.pack(len(text)) + text
