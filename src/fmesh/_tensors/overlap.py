"""Finds tensors that share memory. Views into one fused weight, such as its column slices, share none."""

import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

_MOST_WORK: Any = 100_000  # numpy takes any limit, though its stubs do not.


def is_expanded(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def extent_of(tensor: torch.Tensor) -> int:
    """Returns the number of bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = [(size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return (1 + sum(steps)) * tensor.itemsize


def _may_overlap_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += (size - 1) * step
    return False


def _addresses(tensor: torch.Tensor) -> "np.ndarray[Any, Any]":
    """Returns an array that lies where the tensor does. It must not be read, since that may be on a GPU."""
    strides = tuple([step * tensor.itemsize for step in tensor.stride()])
    layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"|V{tensor.itemsize}", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout | {"data": (tensor.data_ptr(), True)}))


def overlapping_pairs(written: Sequence[torch.Tensor], read: Sequence[torch.Tensor] = ()) -> Iterator[tuple[int, int]]:
    """Yields each written tensor with each tensor that shares memory with it, as places in `[*written, *read]`.

    A tensor whose own elements overlap is paired with itself. A pair that is too hard to decide counts as sharing.
    """
    tensors, spans = [*written, *read], []
    for place, tensor in enumerate(tensors):
        if tensor.numel():
            spans.append((start := tensor.data_ptr(), start + extent_of(tensor), place))
            if place < len(written) and not tensor.is_contiguous() and _may_overlap_itself(tensor):
                yield place, place
    addresses = functools.cache(lambda place: _addresses(tensors[place]))
    open_spans: list[tuple[int, int]] = []
    for start, stop, place in sorted(spans):
        open_spans = [span for span in open_spans if span[0] > start]
        for _, earlier in open_spans:
            first, second = sorted([earlier, place])
            try:
                shares = first < len(written) and np.shares_memory(addresses(first), addresses(second), _MOST_WORK)
            except np.exceptions.TooHardError:
                shares = True
            if shares:
                yield first, second
        open_spans.append((stop, place))
