"""Finds the tensors in an object's state that belong to a model or an optimizer which the object only wraps."""

import contextlib
import gc
import inspect
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fmesh._tensors.subclasses import memory_key, storages_in, storages_of
from fmesh._tree.traversal import leaves

# An object may hold a whole data set. What lies beyond these bounds only costs a copy.
_DEPTH, _BREADTH = 6, 100_000
_CLOSED = (torch.Tensor, torch.nn.Module, type, types.ModuleType, types.FunctionType)


def _near(given: Any) -> Iterator[Any]:
    """What an object or its `state_dict` refers to, nearest first. Modules and optimizer states stay closed."""
    level, seen = [given], set[int]()
    # A Generator has no such method. Another object's may be a builtin, or name a variable that is unset.
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        variables = inspect.getclosurevars(given.state_dict)
        level += [*variables.nonlocals.values(), *variables.globals.values()]
    for _ in range(_DEPTH):
        level = list({id(each): each for each in level if id(each) not in seen}.values())
        seen.update(map(id, level))
        yield from level
        for each in level:
            if issubclass(type(each), torch.optim.Optimizer):
                seen.update(id(getattr(each, name, None)) for name in ("state", "param_groups"))
        # Unlike `vars`, this runs none of the objects' code, and it sees into containers and slots alike.
        referred = gc.get_referents(*[each for each in level if not issubclass(type(each), _CLOSED)])
        level = list(itertools.islice(filter(gc.is_tracked, referred), _BREADTH))


def loose_tensors(given: object) -> list[torch.Tensor]:
    """The tensors that an object holds outside any module and any optimizer's state."""
    return [each for each in _near(given) if issubclass(type(each), torch.Tensor)]


def wrapped_tensors(given: object, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those of `tensors`, which are the object's state, that are a weight of a module or the state of an optimizer."""
    owned: dict[int, torch.Tensor] = {}
    attributes: list[torch.Tensor] = []
    for each in _near(given) if tensors else ():
        if issubclass(type(each), torch.nn.Module):
            owned |= {id(weight): weight for weight in (*each.parameters(), *each.buffers())}
        elif issubclass(type(each), torch.optim.Optimizer):
            owned |= {id(leaf): leaf for leaf in leaves(getattr(each, "state", None)) if torch.is_tensor(leaf)}
        elif issubclass(type(each), torch.Tensor):
            attributes.append(each)
    # What the object keeps for itself, such as the best weights so far, may start as a view of the model's.
    in_state = set(map(id, tensors))
    kept = storages_of(each for each in attributes if id(each) in in_state or id(each) not in owned)
    keys = set(map(memory_key, owned.values()))
    return [each for each in tensors if memory_key(each) in keys and kept.isdisjoint(storages_in(each))]
