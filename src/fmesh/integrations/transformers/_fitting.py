"""Changes a live model's tensors where `from_pretrained` would give others: it unties them, or makes them float32."""

import collections
import gc
from collections.abc import Iterable, Mapping, Sequence

import attrs
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import fmesh
from fmesh.integrations.transformers._names import some
from fmesh.integrations.transformers._skeleton import Slot

_COMPARED_AT_ONCE = 1 << 20
"""The number of elements, which bounds the memory that a comparison takes."""


@attrs.frozen
class Replacement:
    """A new tensor for some slots, sharded as their old one is. The load then fills it."""

    slots: Sequence[Slot]
    dtype: torch.dtype
    unties: bool

    def apply(self) -> None:
        old = self.slots[0].tensor
        # FSDP2 learns of a new parameter when `restore_into` gives it memory.
        new = torch.empty_like(old, dtype=self.dtype, device="meta" if _is_fsdp2s(self.slots[0]) else old.device)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        if not self.unties and isinstance(old, nn.Parameter):  # An optimizer may hold the parameter already.
            torch.utils.swap_tensors(old, new)
            return
        for slot in self.slots:
            setattr(slot.module, slot.attribute, new)


@attrs.frozen
class Fitted:
    values: Mapping[str, torch.Tensor]
    """What goes into the live model, by its names. The names of a tie that stays have one tensor."""
    replacements: Sequence[Replacement]


def ties_among(slots: Iterable[Slot]) -> list[list[Slot]]:
    """Groups the slots that hold one tensor. A slot that is tied to none is a group of its own."""
    groups = collections.defaultdict(list)
    for slot in slots:
        groups[id(slot.tensor)].append(slot)
    return list(groups.values())


def fit(values: Mapping[Slot, torch.Tensor]) -> Fitted:
    """Plans how the slots take these values. It changes nothing."""
    fitted: dict[str, torch.Tensor] = {}
    replacements = []
    for tie in ties_among(values):
        for number, slots in enumerate(_with_equal_values(tie, values)):
            value = values[slots[0]]
            dtype = _dtype_for(slots[0], value)
            fitted |= dict.fromkeys([slot.name for slot in slots], value if value.dtype == dtype else value.to(dtype))
            if number or dtype != slots[0].tensor.dtype:
                _check_can_replace(slots[0], "untie" if number else "widen")
                if number:
                    _check_has_no_optimizer(slots[0])
                replacements.append(Replacement(slots, dtype, unties=number > 0))
    return Fitted(fitted, replacements)


def _with_equal_values(tie: Sequence[Slot], values: Mapping[Slot, torch.Tensor]) -> list[list[Slot]]:
    groups: list[list[Slot]] = []
    for slot in tie:
        if (group := next((each for each in groups if _are_equal(values[each[0]], values[slot])), None)) is None:
            groups.append(group := [])
        group.append(slot)
    return groups


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares two deferred tensors of one shape, some rows at a time."""
    if first is second or not first.numel():
        return True
    first, second = torch.atleast_1d(first, second)
    rows = max(1, _COMPARED_AT_ONCE * len(first) // first.numel())
    parts = (fmesh.load([first[at : at + rows], second[at : at + rows]]) for at in range(0, len(first), rows))
    return all(torch.equal(*pair) for pair in parts)


def _is_fsdp2s(slot: Slot) -> bool:
    return isinstance(slot.tensor, DTensor) and isinstance(slot.tensor, nn.Parameter) and slot.is_under(FSDPModule)


def _dtype_for(slot: Slot, value: torch.Tensor) -> torch.dtype:
    """Returns the value's dtype, which is the slot's unless transformers keeps this weight in float32."""
    own = slot.tensor.dtype
    if value.dtype == own or not _is_fsdp2s(slot):
        return value.dtype
    if not _are_equal(value, value.to(own).to(value.dtype)):
        raise fmesh.CheckpointError(
            f"transformers keeps {slot.name!r} in {value.dtype}, but FSDP2 has sharded it as {own}, which would round "
            "the stored values. Build the model in float32, and give fully_shard a MixedPrecisionPolicy.",
            path=(slot.name,),
        )
    return own


def _check_can_replace(slot: Slot, verb: str) -> None:
    if isinstance(slot.tensor, nn.Parameter) and slot.is_under(nn.parallel.DistributedDataParallel):
        raise fmesh.CheckpointError(
            f"to give what from_pretrained gives, the load must {verb} {some([slot.name])}, but "
            "DistributedDataParallel would go on reducing the old parameter. Load first, and wrap the model then.",
            path=(slot.name,),
        )


def _check_has_no_optimizer(slot: Slot) -> None:
    """A parameter does not know its optimizers, so this looks through all objects. Few models ever need it."""
    gc.collect()
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
    groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
    if any(parameter is slot.tensor for group in groups for parameter in group["params"]):
        raise fmesh.CheckpointError(
            f"the files have values of their own for {slot.name!r}, so the load must untie it, but an optimizer has "
            "been made already and would never train it. Load first, and make the optimizer then.",
            path=(slot.name,),
        )
