"""The tensors of `like` that a plan reads into."""

import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._state.like import LIKE
from fmesh._state.plan import Plan
from fmesh._tensors.subclasses import drop_caches
from fmesh._tree.traversal import Path


def is_expanded(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _cure(plan: Plan) -> str:
    return f"Clone it in {plan.subject}{', or pass donate=False' if plan.subject == LIKE else ''}."


def _extent(plan: Plan, tensor: torch.Tensor, path: Path) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    steps = [(size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    if is_expanded(tensor):
        text = f"cannot read into {name_path(path)}: it is expanded, so its elements share memory. {_cure(plan)}"
        raise CheckpointError(text, path=path)
    return (1 + sum(steps)) * tensor.itemsize


def may_overlap(plan: Plan) -> list[int]:
    """The wanted boxes whose donated tensors may share memory.

    Only the values can settle it: column slices of one tensor share none, and `w` and `w.T` may be consistent.
    """
    places = []
    for wanted, local, _ in plan.donations:
        size = local.nbytes
        extent = size if local.is_contiguous() else _extent(plan, local, plan.wanted[wanted].path)
        if size:
            start = local.data_ptr()
            places.append((start, start + extent, wanted, extent < size))
    places.sort()
    found, reach = [], 0
    for following, (start, stop, wanted, overlaps_itself) in enumerate(places, start=1):
        if start < reach or overlaps_itself or (following < len(places) and places[following][0] < stop):
            found.append(wanted)
        reach = max(reach, stop)
    return found


def cannot_share(plan: Plan, path: Path) -> CheckpointError:
    return CheckpointError(
        f"{name_path(path)} shares memory within {plan.subject}, but was saved with values of its own, so they "
        f"cannot all be there. {_cure(plan)}",
        path=path,
    )


def take_donations(plan: Plan) -> dict[int, torch.Tensor]:
    """The memory for each donated box. Writes go past torch, so this invalidates what autograd has saved of it."""
    tensors = [local for _, local, _ in plan.donations]
    outer = [given for _, local, given in plan.donations if given is not local and isinstance(given, torch.Tensor)]
    for tensor in outer:
        drop_caches(tensor)
    torch.autograd.graph.increment_version(tensors + outer)
    return {wanted: local.detach() if local.requires_grad else local for wanted, local, _ in plan.donations}
