"""The tensors of `like` that a plan reads into."""

import torch
from torch.distributed.tensor import DTensor

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._plan.like import LIKE
from fmesh._plan.plan import Plan
from fmesh._tensors.subclasses import drop_caches, plain_in, storages_of
from fmesh._torch import modules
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


def check_is_not_gathered(tensor: object, path: Path) -> None:
    """DTensor gathers a sharded dim before it slices that, and then calls the result a view all the same."""
    if not isinstance(tensor, DTensor) or not isinstance(base := modules.viewed_by(tensor), DTensor):
        return
    own = storages_of(each for each in plain_in(tensor) if each.numel())
    if own and own.isdisjoint(storages_of([base])):
        raise CheckpointError(
            f"cannot read into {name_path(path)}: it was cut from a sharded dim of a DTensor, which gives a gathered "
            "copy, so that DTensor would stay as it is. Cut its local tensor and wrap each piece in an "
            "fmesh.LocalShard. Or clone the piece, and copy the result into place yourself.",
            path=path,
        )


def check_not_fsdp_copies(plan: Plan) -> None:
    gathered = modules.gathered_weights() if plan.donations else []
    copies = storages_of(tensor for each in gathered for tensor in each.copies())
    for wanted, local, _ in plan.donations if copies else ():
        if local.untyped_storage() in copies:
            raise CheckpointError(
                f"cannot read into {name_path(plan.wanted[wanted].path)}: it is a copy that FSDP2 gathered for a "
                "forward, as `named_parameters()` gives after one, so the shards would keep their old values. Take "
                "the model's state_dict(), or pass the model itself to fmesh.restore_into.",
                path=plan.wanted[wanted].path,
            )


def _drop_fsdp_copies(tensors: list[torch.Tensor]) -> None:
    """The next forward would go on using what FSDP2 gathered of these shards before."""
    gathered = modules.gathered_weights() if tensors else []
    storages = storages_of(tensors) if gathered else set()
    for each in gathered:
        if not storages.isdisjoint(storages_of(each.shards())):
            each.drop()


def take_donations(plan: Plan) -> dict[int, torch.Tensor]:
    """The memory for each donated box. Writes go past torch, so this invalidates what others have kept of it."""
    tensors = [local for _, local, _ in plan.donations]
    _drop_fsdp_copies(tensors)
    outer = [given for _, local, given in plan.donations if given is not local and isinstance(given, torch.Tensor)]
    for tensor in outer:
        drop_caches(tensor)
    torch.autograd.graph.increment_version(tensors + outer)
    return {wanted: local.detach() if local.requires_grad else local for wanted, local, _ in plan.donations}
