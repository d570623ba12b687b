"""What fmesh needs of a ZeroRedundancyOptimizer. Its module is slow to import, so that is left to the program."""

import gc
import sys
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_owners: Any = WeakIdKeyDictionary()
"""For each optimizer that was looked up, a weak reference to the one whose inner `optim` it is, or None."""


def _zero_class() -> Any:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return getattr(module, "ZeroRedundancyOptimizer", None)


def zero_behind(optimizer: torch.optim.Optimizer) -> Any:
    """Returns the ZeroRedundancyOptimizer that `optimizer` is, or whose inner `optim` it is, or else None.

    A subclass that makes or loads its state in its own way does not count.
    """
    if (cls := _zero_class()) is None:
        return None
    zero = optimizer if isinstance(optimizer, cls) else _owner_of(optimizer, cls)
    is_stock = all(getattr(type(zero), name, None) is getattr(cls, name) for name in ("state_dict", "load_state_dict"))
    return zero if is_stock else None


def _owner_of(optimizer: torch.optim.Optimizer, cls: type) -> Any:
    """Nothing leads from an inner optimizer to its owner, so the collector's objects are searched.

    A program may have an optimizer for each parameter, so one search settles all those of this one's class.
    """
    if optimizer not in _owners:
        found = _instances(cls, optimizer)
        owners = {id(getattr(each, "optim", None)): weakref.ref(each) for each in found if isinstance(each, cls)}
        for each in (optimizer, *found):
            _owners[each] = owners.get(id(each))
    return None if (reference := _owners[optimizer]) is None else reference()


def _instances(cls: type, peer: object) -> list[Any]:
    """Returns the instances of a class and of `peer`'s, which refer to those. `peer` is as old as those that matter."""
    classes = [cls]
    for each in classes:
        classes += each.__subclasses__()
    classes.append(type(peer))
    found = gc.get_referrers(*classes)
    if gc.get_freeze_count() and not any(each is peer for each in found):  # `gc.freeze` has hidden it.
        gc.unfreeze()
        found = gc.get_referrers(*classes)
        gc.freeze()
    return [each for each in found if type(each) in classes]


def overlaps_with_ddp(zero: Any) -> bool:
    return bool(zero._overlap_with_ddp)


def has_state_hooks(optimizer: Any) -> bool:
    return bool(
        optimizer._optimizer_state_dict_pre_hooks
        or optimizer._optimizer_state_dict_post_hooks
        or optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )
