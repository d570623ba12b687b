"""How a deferred tensor comes about. Each expression has a meta tensor that stands for its result."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import attrs
import torch

from fmesh._formats.source import Source
from fmesh._outline.nodes import ArrayNode
from fmesh._tree.traversal import Path

aten = torch.ops.aten
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.isin, aten.bucketize, aten.searchsorted}


@attrs.frozen(eq=False)
class Stored:
    meta: torch.Tensor
    source: Source
    array: ArrayNode
    path: Path


@attrs.frozen(eq=False)
class Given:
    """A real tensor."""

    meta: torch.Tensor
    tensor: torch.Tensor


@attrs.frozen(eq=False)
class Call:
    meta: torch.Tensor
    op: Any
    args: tuple[Any, ...]
    """With expressions for its tensors, and so are `kwargs`."""
    kwargs: Mapping[str, Any]
    output: int | None
    """Which of the results it is, if the operation has several."""
    default_dtype: torch.dtype
    """torch's default dtype when the call was made."""
    depth: int
    """The number of calls in the longest chain that ends with this one."""


Expression: TypeAlias = Stored | Given | Call


def map_arguments(f: Callable[[Any], Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """An operation's arguments may be lists, but go no deeper."""

    def each(value: Any) -> Any:
        return [f(item) for item in value] if isinstance(value, list | tuple) else f(value)

    return tuple(map(each, args)), {name: each(value) for name, value in kwargs.items()}


def flat_arguments(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    found: list[Any] = []
    map_arguments(found.append, args, kwargs)
    return found


def inputs_of(expression: Expression) -> list[Expression]:
    if not isinstance(expression, Call):
        return []
    return [each for each in flat_arguments(expression.args, expression.kwargs) if isinstance(each, Expression)]


def depth_of(value: object) -> int:
    return value.depth if isinstance(value, Call) else 0


def all_within(roots: Iterable[Expression]) -> list[Expression]:
    """Each once, and after its inputs."""
    found: dict[Expression, None] = {}
    stack = list(roots)
    while stack:
        if (expression := stack.pop()) not in found:
            found[expression] = None
            stack += inputs_of(expression)
    return sorted(found, key=depth_of)


def promoted_dtype(call: Call) -> torch.dtype | None:
    """The floating dtype in which the call works on integers, if torch took that from its default dtype."""
    given = flat_arguments(call.args, call.kwargs)
    tensors = [each.meta for each in given if isinstance(each, Expression)]
    if any(map(_is_inexact, tensors)) or any(isinstance(each, torch.dtype) for each in given):
        return None
    if _is_inexact(call.meta):
        return call.meta.dtype.to_real()
    compares_with_float = call.op.overloadpacket in _COMPARISONS and any(type(each) is float for each in given)
    return call.default_dtype if compares_with_float else None


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
