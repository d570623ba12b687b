"""Partial DTensors, whose value is a reduction of what the ranks hold. Trees of state go by that value."""

from typing import TypeAlias, TypeGuard

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from fmesh._torch.dtensor import local_of, waited, with_placements

Reductions: TypeAlias = tuple[tuple[int, str], ...]
"""The dims of a DeviceMesh along which a DTensor is Partial, each with the name of its operation."""

_NEUTRAL = {"sum": 0, "product": 1, "bxor": 0}
"""What all ranks but the first must hold. Under any other operation, such as "avg" or "max", all hold the value."""


def reductions_of(given: object) -> Reductions:
    """torch's subclasses of Partial are left out: they are steps within an operation, with state of their own."""
    if not is_partial(given):
        return ()
    return tuple([(dim, each.reduce_op) for dim, each in enumerate(given.placements) if type(each) is Partial])


def is_partial(given: object) -> TypeGuard[DTensor]:
    return isinstance(given, DTensor) and Partial in map(type, given.placements)


def as_replicated(tensor: DTensor, local: torch.Tensor) -> DTensor:
    """Returns a DTensor around `local` that is laid out as the value of `tensor` is."""
    return with_placements(tensor, local, [Replicate() if type(p) is Partial else p for p in tensor.placements])


def reduced(tensor: DTensor) -> DTensor:
    """Returns the value, in the same shards. Collective over the ranks of the tensor's mesh."""
    local = local_of(tensor).detach()
    if tensor.device_mesh.get_coordinate() is not None:
        # The shard is reduced as if it were whole, so that no plan of torch's for a packed tensor is needed.
        placements = [each if type(each) is Partial else Replicate() for each in tensor.placements]
        local = waited(DTensor.from_local(local.contiguous(), tensor.device_mesh, placements).full_tensor())
    return as_replicated(tensor, local)


def _neutral_for(tensor: DTensor, reductions: Reductions) -> int | None:
    """Returns what this rank must hold in the place of the value, if anything."""
    coordinate = tensor.device_mesh.get_coordinate()
    return next((_NEUTRAL[op] for dim, op in reductions if op in _NEUTRAL and coordinate and coordinate[dim]), None)


def as_partial(value: DTensor, reductions: Reductions) -> DTensor:
    """Returns a Partial DTensor with this value. Local."""
    local, neutral, ops = local_of(value), _neutral_for(value, reductions), dict(reductions)
    placements = [Partial(ops[dim]) if dim in ops else each for dim, each in enumerate(value.placements)]
    return with_placements(value, local if neutral is None else torch.full_like(local, neutral), placements)


def share_out(tensor: DTensor) -> None:
    """Makes a Partial DTensor have the value that every rank's local tensor was just filled with. Local."""
    if (neutral := _neutral_for(tensor, reductions_of(tensor))) is not None:
        local = local_of(tensor)
        with torch.inference_mode(local.is_inference()):
            local.detach().fill_(neutral)
