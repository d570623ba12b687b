"""Refuses targets whose memory is another target's or a source's. Views into one fused weight share none."""

import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._tree.traversal import Path

_MOST_WORK: Any = 100_000  # numpy takes any limit, though its stubs do not.
_CURE = "Clone one of them, or pass donate=False."


class Use(NamedTuple):
    tensor: torch.Tensor
    path: Path
    is_target: bool
    contents: object
    """Equal for a source and a target that are the same shard of the same array."""


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (
        1 + sum([(size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)])
    ) * tensor.itemsize


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += (size - 1) * step
    return False


def _addresses(tensor: torch.Tensor) -> "np.ndarray[Any, Any]":
    """An array that lies where the tensor does. It must not be read, since that may be on a GPU."""
    strides = tuple([step * tensor.itemsize for step in tensor.stride()])
    layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"|V{tensor.itemsize}", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout | {"data": (tensor.data_ptr(), True)}))


def _clash(first: Use, second: Use) -> bool:
    a, b = first.tensor, second.tensor
    is_same_view = (a.data_ptr(), a.dtype, a.shape, a.stride()) == (b.data_ptr(), b.dtype, b.shape, b.stride())
    if is_same_view and first.is_target != second.is_target and first.contents == second.contents:
        return False  # It stays as it is.
    try:
        return bool(np.shares_memory(_addresses(a), _addresses(b), _MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def check_apart(uses: Sequence[Use]) -> None:
    spans = []
    for number, (tensor, path, is_target, _) in enumerate(uses):
        if is_target and not tensor.is_contiguous() and _overlaps_itself(tensor):
            text = (
                f"cannot fill {name_path(path)} in `like`: its elements share memory. Clone it, or pass donate=False."
            )
            raise CheckpointError(text, path=path)
        if tensor.numel():
            spans.append((start := tensor.data_ptr(), start + _extent(tensor), number))
    open_spans: list[tuple[int, int]] = []
    for start, stop, number in sorted(spans):
        open_spans = [span for span in open_spans if span[0] > start]
        for _, earlier in open_spans:
            other, target = sorted([uses[earlier], uses[number]], key=lambda use: use.is_target)
            if target.is_target and _clash(other, target):
                raise CheckpointError(
                    f"{name_path(target.path)} in `like` shares memory with {name_path(other.path)} in "
                    f"{'`like`' if other.is_target else 'the tree'}, which filling it would spoil. {_CURE}",
                    path=target.path,
                )
        open_spans.append((stop, number))
