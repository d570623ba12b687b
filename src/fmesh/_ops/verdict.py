"""The all-reduce that gives the norm, and what the same all-reduce shows to be wrong with the call."""

import math
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fmesh._binding.bound import BoundMesh
from fmesh._ops.replicas import MODULUS, to_device
from fmesh._ops.shares import Share
from fmesh._torch.dispatch import is_simulating_ranks

T = TypeVar("T")

_TOLERANCE = 0.01
"""Each replica may lie this far from their mean, relative to its norm. Ranks that each compute a gradient for
themselves, as for a layer outside TP, can differ by rounding in bfloat16."""


class Claims(NamedTuple, Generic[T]):
    """What a rank knows of its call on the host. These are added up over the ranks."""

    has_partial: T
    has_parameters: T
    got_iterator: T
    got_used_generator: T
    arguments_code: T
    shapes_code: T


class Verdict(NamedTuple, Generic[T]):
    """It is the same on every rank."""

    any_failed: T
    arguments_differ: T
    is_used_up: T
    shapes_differ: T
    values_differ: T
    any_partial: T


def all_reduce(
    share: Share, claims: Claims[int], order: float, bound: BoundMesh[Any], *, has_failed: bool
) -> tuple[torch.Tensor, Verdict[torch.Tensor]]:
    """The norm and the verdict, both on the device."""
    amount = share.amount
    sums = torch.cat([to_device([has_failed, *claims], amount.device), share.energy[None], share.sketch])
    # Simulated ranks all write to the real process's slot. Their job is fake, so no check needs the sum.
    op = dist.ReduceOp.MAX if order == math.inf and is_simulating_ranks() else dist.ReduceOp.SUM
    for axis, size in bound.mesh.shape.items():
        if size > 1:
            # Each rank's amount has a slot to itself, so that a sum also serves the infinity norm.
            vector = torch.cat([sums, sums.new_zeros(size)])
            sums, amounts = vector.split([len(sums), size])
            amounts[bound.group(axis).rank()] = amount
            dist.all_reduce(vector, op, bound.group(axis))
            amount = amounts.max() if order == math.inf else amounts.sum()
    failures, counts, energy, sketch = sums.split([1, len(claims), 1, len(share.sketch)])
    total = Claims(*counts)
    verdict = Verdict(
        any_failed=failures[0] > 0,
        arguments_differ=total.arguments_code % MODULUS != 0,
        is_used_up=(total.got_used_generator > 0) | ((total.got_iterator > 0) & (total.has_parameters == 0)),
        shapes_differ=total.shapes_code % MODULUS != 0,
        # With a NaN or an infinity this is false, and the norm shows it.
        values_differ=sketch.square().sum() > _TOLERANCE**2 * energy[0],
        any_partial=total.has_partial > 0,
    )
    return (amount if order == math.inf else amount.pow(1 / order)), verdict
