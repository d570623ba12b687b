"""JSON from files that may be damaged or hostile."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from fmesh._core.errors import CheckpointDamaged, FmeshError, MissingZone
from fmesh._sharding.boxes import Shape, as_shape

MAX_NESTING = 128
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, FmeshError)
"""What reading well-formed JSON of the wrong structure can raise."""

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_SQUARE = bytes.maketrans(b"{}", b"[]")
_OTHER = bytes(byte for byte in range(256) if byte not in b'[]{}"')


def dumps(value: object, *, sort_keys: bool = False) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=sort_keys, check_circular=False)


def _check_nesting(text: bytes) -> None:
    """Python's parser recurses, so the depth is measured first, at the speed of bytes operations."""
    marks = (_ESCAPE.sub(b"", text) if b"\\" in text else text).translate(_SQUARE, _OTHER)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    for _ in range(MAX_NESTING):
        if b"[" * MAX_NESTING in brackets:
            break
        inner = brackets.replace(b"[]", b"")
        if len(inner) == len(brackets):
            return
        brackets = inner
    raise ValueError(f"it nests deeper than the limit of {MAX_NESTING} levels")


def loads(raw: bytes) -> Any:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    encoding = json.detect_encoding(raw)
    text = raw.decode(encoding)
    _check_nesting(raw if encoding == "utf-8" else text.encode())
    return json.loads(text)


def require(condition: object, what: str) -> None:
    """For use within `reading`."""
    if not condition:
        raise ValueError(what)


def checked_shape(shape: object) -> Shape:
    sizes = as_shape(shape)
    require(len(sizes) <= 64 and math.prod(size or 1 for size in sizes) < 1 << 56, f"the shape {sizes} is too large")
    return sizes


@contextlib.contextmanager
def reading(file: object) -> Iterator[None]:
    """Reports whatever is wrong with a file's contents as damage to that file."""
    try:
        yield
    except MissingZone:
        raise
    except DAMAGE as error:
        cause = str(error) if isinstance(error, ValueError | FmeshError) else f"{type(error).__name__}: {error}"
        raise CheckpointDamaged(f"{file} is damaged: {cause[:300].rstrip('.')}.") from error
