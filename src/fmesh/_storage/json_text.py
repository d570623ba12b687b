"""JSON from files that may be damaged or hostile."""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

from fmesh._core.errors import CheckpointDamaged, FmeshError, MissingZone
from fmesh._sharding.boxes import Shape, as_shape

DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, FmeshError)
"""The errors that reading bad JSON, or JSON of the wrong structure, can raise."""


def dumps(value: object, *, sort_keys: bool = False) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=sort_keys, check_circular=False)


def loads(raw: bytes) -> Any:
    """Parses UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return json.loads(raw)


def require(condition: object, what: str) -> None:
    """Raises a ValueError unless the condition holds, which `reading` reports as damage."""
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
    except RecursionError:
        raise CheckpointDamaged(f"{file} is damaged: it nests too deeply.") from None
    except DAMAGE as error:
        cause = str(error) if isinstance(error, ValueError | FmeshError) else f"{type(error).__name__}: {error}"
        raise CheckpointDamaged(f"{file} is damaged: {cause[:300].rstrip('.')}.") from error
