"""How a deferred tensor comes about. Each expression has a meta tensor that stands for its result."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs
import torch

from fmesh._checkpoint.formats.source import Source
from fmesh._state.outline import ArrayNode
from fmesh._tree.traversal import Path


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


Expression: TypeAlias = Stored | Given | Call


def map_arguments(f: Callable[[Any], Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """An operation's arguments may be lists, but go no deeper."""

    def each(value: Any) -> Any:
        return [f(item) for item in value] if isinstance(value, list | tuple) else f(value)

    return tuple(map(each, args)), {name: each(value) for name, value in kwargs.items()}


def inputs_of(expression: Expression) -> list[Expression]:
    found: list[Any] = []
    if isinstance(expression, Call):
        map_arguments(found.append, expression.args, expression.kwargs)
    return [each for each in found if isinstance(each, Expression)]


def all_within(roots: Iterable[Expression]) -> Iterator[Expression]:
    """Each once, in an order that depends only on how they were made."""
    seen: set[Expression] = set()
    stack = list(roots)
    while stack:
        if (expression := stack.pop()) not in seen:
            seen.add(expression)
            yield expression
            stack += inputs_of(expression)
