"""Sees the torch operations that someone else's code runs in this thread."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fmesh._torch.dispatch import by_name


class Operation(NamedTuple):
    """One call that is about to run. A DTensor or another subclass is an argument as a whole."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def written(self) -> list[torch.Tensor]:
        """Returns the tensors that the operation changes in place."""
        declared, given = self.op._schema.arguments, by_name(self.op, self.args, self.kwargs)
        changed = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        return [tensor for each in changed for tensor in tensors_among(each)]


def tensors_among(value: object) -> list[torch.Tensor]:
    """Returns the tensors in an operation's argument or result, which may be a list."""
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, torch.Tensor)]


class Watch(TorchDispatchMode):
    """A dispatch mode that passes each operation to `handle`, which must run it."""

    def __init__(self, handle: Callable[[Operation], Any]) -> None:
        base: Any = super()  # torch leaves its `__init__` untyped.
        base.__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Returns False, or torch would import its compiler for the first operation, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(Operation(func, tuple(args), kwargs or {}))
