"""What one rank's gradients add to the norm, and the summaries by which their replicas are compared."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmesh._ops.gradients import Gradient, noted_in
from fmesh._ops.replicas import MODULUS, WIDTH, Replicas, code_of, to_device
from fmesh._torch import foreach

_SUMS = WIDTH // 2
_PRIME = 2**31 - 1


class Share(NamedTuple):
    """In float64, on the Backend's device."""

    amount: torch.Tensor
    """What this rank adds to the norm's power, or for the infinity norm its largest element."""
    sketch: torch.Tensor
    """Weighted summaries of the values, which cancel between equal replicas."""
    energy: torch.Tensor
    """The sum of the squares of those summaries, against which what is left over is measured."""


def shapes_code(gradients: Sequence[Gradient]) -> int:
    """The codes cancel between replicas that have gradients of the same shapes, and the Partial ones in one order."""
    codes, partials = collections.Counter[Replicas](), collections.Counter[Replicas]()
    for given, replicas, is_partial in gradients:
        partials[replicas] += is_partial
        codes[replicas] += code_of(*given.shape, partials[replicas] if is_partial else 0)
    return sum(replicas.weigh_integer(code) for replicas, code in codes.items()) % MODULUS


@functools.lru_cache(maxsize=1024)
def _row_weights(rows: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Numbers that look random, with a mean square of about 1. They are the same on every rank."""
    scrambled = (torch.arange(rows, device=device) + 1_234_567_891) * 950_706_376 % _PRIME
    return ((scrambled * scrambled % _PRIME / _PRIME - 0.5) * math.sqrt(12)).to(dtype)


def _column_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Of its elements, laid out in rows of _SUMS with a weight for each row. They are about as long as its 2-norm."""
    flat = (tensor.real + tensor.imag if tensor.is_complex() else tensor).reshape(-1)
    if len(flat) % _SUMS:
        flat = torch.nn.functional.pad(flat, (0, -len(flat) % _SUMS))
    return _row_weights(len(flat) // _SUMS, flat.dtype, flat.device) @ flat.view(-1, _SUMS)


def _summary(tensors: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """Every element counts in it. Each tensor's sums are scaled to about its norm, and added, so no order counts."""
    scales = to_device([math.sqrt(_SUMS) * each.numel() ** (1 / order - 0.5) for each in tensors], tensors[0].device)
    with torch.autocast(tensors[0].device.type, enabled=False):
        return (scales[:, None] * torch.stack(list(map(_column_sums, tensors)))).sum(0)


def own_share(gradients: Sequence[Gradient], order: float, device: torch.device, errors: list[Exception]) -> Share:
    zero, is_max = torch.zeros((), dtype=torch.float64, device=device), order == math.inf
    amounts: dict[Replicas, torch.Tensor] = {}
    summaries: dict[Replicas, torch.Tensor] = {}

    def add(tensors: Sequence[torch.Tensor], replicas: Replicas) -> None:
        with noted_in(errors):
            norms, earlier = foreach.norms(tensors, order).double().to(device), amounts.get(replicas, zero)
            amounts[replicas] = earlier.maximum(norms.max()) if is_max else earlier + norms.pow(order).sum()
            if replicas.count > 1 and not is_max:  # The largest element is right, whoever holds what.
                summaries[replicas] = summaries.get(replicas, zero) + _summary(tensors, order).to(device)

    groups: dict[tuple[Replicas, torch.device, torch.dtype], list[torch.Tensor]] = {}
    for gradient in gradients:
        if not (local := gradient.elements()).numel():
            continue
        if gradient.is_partial:  # Its reduced copy is not kept.
            add([local], gradient.replicas)
        else:
            groups.setdefault((gradient.replicas, local.device, local.dtype), []).append(local)
    for (replicas, _, _), tensors in groups.items():
        add(tensors, replicas)

    amount, sketch, energy = zero, zero.expand(WIDTH), zero
    for replicas, each in amounts.items():
        amount = amount.maximum(each) if is_max else amount + each / replicas.count
        if replicas in summaries:
            # The sums tell apart gradients of like norms.
            norm = each.pow(1 / order).expand(WIDTH - _SUMS)
            weighted = replicas.weigh_floats(torch.cat([summaries[replicas], norm]))
            sketch, energy = sketch + weighted, energy + weighted.square().sum()
    return Share(amount, sketch, energy)
