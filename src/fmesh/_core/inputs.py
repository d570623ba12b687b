"""Turns arguments as people write them into plain ints, strs and tuples, or says what is wrong."""

import enum
import math
import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any, Protocol, SupportsIndex, TypeAlias

from fmesh._core.errors import AxisError, LayoutError
from fmesh._core.text import brief

MAX_WORLD_SIZE = 1 << 24
MAX_AXES = 64


class Array(Protocol):
    """A numpy array or a torch tensor."""

    def tolist(self) -> Any: ...


Ints: TypeAlias = Iterable[SupportsIndex] | Array


def _unwrap(value: object, what: str) -> object:
    """Converts an array, a tensor or a numpy scalar to Python lists and numbers."""
    if getattr(value, "is_meta", False):
        raise LayoutError(
            f"{what} must have values, but got a tensor on the meta device. "
            "Pass a list or a range, or make the tensor with device='cpu'."
        )
    tolist = getattr(value, "tolist", None)
    return value if tolist is None else tolist()


def as_int(value: object, what: str) -> int:
    if type(value) is int:
        return value
    plain = _unwrap(value, what)
    if isinstance(plain, bool) or not isinstance(plain, SupportsIndex):
        raise TypeError(f"{what} must be an int, but got {brief(value)} ({type(plain).__name__}).")
    return int(operator.index(plain))


def as_flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be True or False, but got {brief(value)}.")
    return value


def as_items(value: object, what: str, example: str) -> tuple[Any, ...]:
    """Returns the items of an ordered collection. A string or a set is never what the caller meant."""
    if type(value) is tuple:
        return value
    plain = _unwrap(value, what)
    is_view = isinstance(plain, type({}.keys()))
    if not isinstance(plain, Iterable) or (isinstance(plain, str | bytes | Set | Mapping) and not is_view):
        raise TypeError(f"{what} must be a tuple or list such as {example}, but got {brief(value)}.")
    return tuple(plain)


def as_ints(value: object, what: str) -> tuple[int, ...]:
    items = as_items(value, what, "(2, 4)")
    return tuple([item if type(item) is int else as_int(item, f"each of {what}") for item in items])


def plain_str(text: str) -> str:
    """Converts a str subclass to a plain str. `str()` of a `(str, Enum)` member would give its Python name instead."""
    if type(text) is str:
        return text
    # `torch.compile` cannot trace `str.__str__`, so the common cases do without it.
    if isinstance(text, enum.Enum) and type(text.value) is str and text.value == text:
        return text.value
    return str.__str__(text)


def as_name(name: object) -> Any:
    """Checks an axis name. Enum members are kept, so that `axis_names` holds the type that its annotation promises."""
    if not isinstance(name, str):
        raise TypeError(f"an axis name must be a str, but got {brief(name)} ({type(name).__name__}).")
    if not name:
        raise AxisError("an axis name must not be empty, but got ''.")
    return name if isinstance(name, enum.Enum) else plain_str(name)


def as_names(value: object) -> tuple[Any, ...]:
    example = f"({plain_str(value)!r},)" if isinstance(value, str) else "('dp', 'tp')"
    names = tuple(map(as_name, as_items(value, "axis names", example)))
    if not names:
        raise AxisError("a mesh needs at least one axis name, but got none.")
    if len(names) > MAX_AXES:
        raise LayoutError(f"a mesh may have at most {MAX_AXES} axes, but got {len(names)}.")
    if len(set(names)) != len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise AxisError(
            f"axis names must differ, but {plain_str(twice)!r} occurs twice in {tuple(map(plain_str, names))}."
        )
    return names


def as_sizes(value: object, count: int, total: int | None) -> tuple[int, ...]:
    """Checks the sizes of `count` axes. If `total` is given, they must multiply to it, and one may be -1."""
    sizes = as_ints(value, "the axis sizes")
    if len(sizes) != count:
        raise LayoutError(f"each axis needs one size and one name, but got sizes {brief(sizes)} for {count} names.")
    if any(size < 1 and size != -1 for size in sizes):
        raise LayoutError(f"axis sizes must be positive, but got {sizes}.")
    known = math.prod(map(abs, sizes))
    check_world_size(known)
    if total is None:
        if -1 in sizes:
            raise LayoutError(
                f"axis sizes must be positive, but got {sizes}. "
                "A size of -1 is worked out from `ranks`; pass ranks=range(world_size)."
            )
        return sizes
    if sizes.count(-1) > 1:
        raise LayoutError(f"at most one axis size may be -1, but got {sizes}.")
    if total % known or (known != total and -1 not in sizes):
        raise LayoutError(f"axis sizes must multiply to the number of ranks, {total}, but got {sizes}.")
    return tuple(total // known if size == -1 else size for size in sizes)


def check_world_size(count: int) -> None:
    if count > MAX_WORLD_SIZE:
        shown = f"{count:,}" if count.bit_length() < 100 else "far more"
        raise LayoutError(f"fmesh supports worlds of up to {MAX_WORLD_SIZE:,} ranks, but this needs {shown}.")
