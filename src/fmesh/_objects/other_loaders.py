"""Finds the state of a data loader that is not torchdata's, and that of any loader within another object's state.

Such a state may be a place in one rank's share of the data or in all of it, and nothing in it says which.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from fmesh._objects.loaders import tells_ranks_apart
from fmesh._objects.members import Member, near
from fmesh._tensors.per_rank import PerRank
from fmesh._tree.traversal import Path

_STATE_METHODS = ("state_dict", "get_state")
"""An iterator of grain's has the second."""


def _items(value: object) -> list[object]:
    return list(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value])


def _gives_samples(given: object) -> bool:
    cls = type(given)
    if issubclass(cls, DataLoader | Dataset | Sampler):
        return True
    if issubclass(cls, torch.nn.Module | Mapping) or not (hasattr(cls, "__iter__") or hasattr(cls, "__next__")):
        return False
    held = [type(item) for value in getattr(given, "__dict__", {}).values() for item in _items(value)]
    return not any(issubclass(each, torch.optim.Optimizer | LRScheduler) for each in set(held))  # It groups those.


class _Listener:
    """Notes the states that loaders give within a `with` block, by hiding their methods behind instance attributes."""

    def __init__(self, methods: Sequence[tuple[object, str]]) -> None:
        self._methods = [(loader, name, vars(loader).get(name)) for loader, name in methods]
        self.answers: list[object] = []

    def __enter__(self) -> Self:
        for loader, name, _ in self._methods:
            vars(loader)[name] = functools.partial(self._ask, loader, name)  # Unlike a closure, this pickles.
        return self

    def __exit__(self, *details: object) -> None:
        for loader, name, own in self._methods:
            vars(loader).pop(name, None)
            vars(loader).update({} if own is None else {name: own})

    def _ask(self, loader: object, name: str, /, *arguments: Any, **options: Any) -> object:
        self.__exit__()  # A loader may give all its attributes as its state.
        try:
            self.answers.append(answer := getattr(loader, name)(*arguments, **options))
        finally:
            self.__enter__()
        return answer


def _has_own_state(module: torch.nn.Module) -> bool:
    cls, base = type(module), torch.nn.Module
    return cls.get_extra_state is not base.get_extra_state or cls.state_dict is not base.state_dict


def _loader_methods_near(given: object) -> list[tuple[object, str]]:
    """Returns the loaders that an object refers to, each with the name of a method that gives its state."""
    start = list(map(vars, filter(_has_own_state, given.modules()))) if isinstance(given, torch.nn.Module) else given
    others = [each for each in near(start) if each is not given]
    names = {cls: [name for name in _STATE_METHODS if hasattr(cls, name)] for cls in set(map(type, others))}
    found = [(each, name) for each in others for name in names[type(each)]]
    return [(each, name) for each, name in found if hasattr(each, "__dict__") and _gives_samples(each)]


def _parts(state: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    """Yields all that lies in a state, with its path as far as that leads through mappings."""
    yield path, state
    if isinstance(state, PerRank):
        yield from _parts(state.value, path)
    elif isinstance(state, Mapping):
        for key, value in state.items():
            yield from _parts(value, (*path, key))
    elif isinstance(state, list | tuple):
        yield from ((path, part) for item in state for _, part in _parts(item))


def _paths_of(answer: object, state: object) -> list[Path]:
    """Returns where an object's state has a loader's, or a copy of it."""
    keys = answer.keys() if isinstance(answer, Mapping) else None
    return [path for path, part in _parts(state) if isinstance(part, Mapping) and part.keys() == keys]


def with_loader_paths(given: object, take_state: Callable[[], Member]) -> Member:
    """Takes an object's state, and notes in it the state of each loader that the object asks for one meanwhile."""
    with _Listener(_loader_methods_near(given)) as listener:
        member = take_state()
    if _gives_samples(given) and not member.weights:
        member.loader_paths = [] if tells_ranks_apart(member.state) else [()]
    else:
        found = [_paths_of(answer, member.state) for answer in listener.answers if not tells_ranks_apart(answer)]
        member.loader_paths = [path for paths in found for path in paths]
        member.hides_loader = not all(found) and not tells_ranks_apart(member.state)
    return member
