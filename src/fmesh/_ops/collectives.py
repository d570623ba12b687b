"""Collectives over one or more axes of a mesh, outside autograd. A result may be the input itself."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from fmesh._binding.handles import LiveAxis
from fmesh._torch import collectives

Along: TypeAlias = Sequence[LiveAxis]
"""The axes that a collective runs over, major first. It makes one call for each that has several ranks."""


def size_of(along: Along) -> int:
    return math.prod([axis.size for axis in along])


def name_axes(along: Along) -> str:
    return " and ".join([repr(axis.name) for axis in along])


def _reduced(along: Along, x: Tensor, reduction: str) -> Tensor:
    for axis in reversed(along):
        x = collectives.all_reduce(x, reduction, axis.group) if axis.size > 1 else x
    return x


def add_up(along: Along, x: Tensor) -> Tensor:
    return _reduced(along, x, "sum")


def largest(along: Along, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return _reduced(along, x, "max")
    # Whether gloo or NCCL keep a NaN depends on the order of the ranks, so it travels as a flag.
    top, is_nan = _reduced(along, torch.stack([x, x.isnan().to(x.dtype)]), "max").unbind()
    return top.masked_fill(is_nan > 0, math.nan)


def to_the_largest(along: Along, is_top: Tensor, gradient: Tensor) -> Tensor:
    """Gives the gradient of a maximum to the ranks that had it, in equal shares, as `torch.amax` does."""
    total, count = add_up(along, torch.stack([gradient, is_top.to(gradient.dtype)])).unbind()
    return total / count * is_top


def gather(along: Along, dim: int, x: Tensor) -> Tensor:
    x = x.movedim(dim, 0)
    for axis in reversed(along):
        x = collectives.all_gather(x, axis.size, axis.group) if axis.size > 1 else x
    return x.movedim(0, dim)


def scatter(along: Along, dim: int, x: Tensor) -> Tensor:
    x = x.movedim(dim, 0)
    for axis in along:
        x = collectives.reduce_scatter(x, axis.size, axis.group) if axis.size > 1 else x
    return x.movedim(0, dim)


def exchange(along: Along, split_dim: int, concat_dim: int, x: Tensor) -> Tensor:
    # The pieces are stacked in front, a dim for each axis. Their places say who gets them, and then who sent them.
    pieces = torch.unflatten(x, split_dim, (size_of(along), x.shape[split_dim] // size_of(along))).movedim(split_dim, 0)
    pieces = torch.unflatten(pieces, 0, [axis.size for axis in along])
    for at, axis in enumerate(along):
        if axis.size > 1:
            one_each = [1] * axis.size
            swapped = collectives.all_to_all(pieces.movedim(at, 0), one_each, one_each, "all_to_all", axis.group)
            pieces = swapped.movedim(0, at)
    return pieces.flatten(0, len(along) - 1).movedim(0, concat_dim).flatten(concat_dim, concat_dim + 1)


def permute(axis: LiveAxis, pairs: Sequence[tuple[int, ...]], x: Tensor) -> Tensor:
    known = set(pairs)
    sent = [int((axis.place, other) in known) for other in range(axis.size)]
    received = [int((other, axis.place) in known) for other in range(axis.size)]
    rows = x[None][: sum(sent)]
    if axis.size > 1:
        rows = collectives.all_to_all(rows, received, sent, f"ppermute {sorted(known)}", axis.group)
    return rows[0] if any(received) else torch.zeros_like(x)
