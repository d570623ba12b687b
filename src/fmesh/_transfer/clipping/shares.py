"""What one rank's gradients add to the norm, and the summaries by which their replicas are compared."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmesh._torch import foreach
from fmesh._transfer.clipping.gradients import Gradient, noted_in
from fmesh._transfer.clipping.replicas import MODULUS, WIDTH, Replicas, code_of, to_device

_SAMPLES = WIDTH // 2
_SAMPLE_STEP = 2_654_435_761
"""A prime, so that the samples lie all over a large tensor and leave out no element of a small one."""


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
def _positions(numel: int, device: torch.device) -> torch.Tensor:
    return torch.arange(_SAMPLES, device=device) * _SAMPLE_STEP % numel


def _samples(tensors: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """Some elements of each tensor, scaled to be about as long as its norm, and added up, so that no order counts."""
    device, sizes = tensors[0].device, [tensor.numel() for tensor in tensors]
    taken = torch.stack([tensor.take(_positions(size, device)) for tensor, size in zip(tensors, sizes, strict=True)])
    taken = taken.real + taken.imag if taken.is_complex() else taken
    return (to_device(sizes, device).pow(1 / order)[:, None] * taken).sum(0)


def own_share(gradients: Sequence[Gradient], order: float, device: torch.device, errors: list[Exception]) -> Share:
    zero, is_max = torch.zeros((), dtype=torch.float64, device=device), order == math.inf
    amounts: dict[Replicas, torch.Tensor] = {}
    samples: dict[Replicas, torch.Tensor] = {}

    def add(tensors: Sequence[torch.Tensor], replicas: Replicas) -> None:
        with noted_in(errors):
            norms, earlier = foreach.norms(tensors, order).double().to(device), amounts.get(replicas, zero)
            amounts[replicas] = earlier.maximum(norms.max()) if is_max else earlier + norms.pow(order).sum()
            if replicas.count > 1 and not is_max:  # The largest element is right, whoever holds what.
                samples[replicas] = samples.get(replicas, zero) + _samples(tensors, order).to(device)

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
        if replicas in samples:
            # The norm sees what the samples miss, and the samples tell apart gradients of like norms.
            norm = each.pow(1 / order).expand(WIDTH - _SAMPLES)
            weighted = replicas.weigh_floats(torch.cat([samples[replicas], norm]))
            sketch, energy = sketch + weighted, energy + weighted.square().sum()
    return Share(amount, sketch, energy)
