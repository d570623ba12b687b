"""Finds the state of a data loader that is not torchdata's, and that of any loader within another object's state.

Such a state may be a place in one rank's share of the data or in all of it, and nothing in it says which.
"""

import contextlib
import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from fmesh._objects.loaders import tells_ranks_apart
from fmesh._objects.members import Member, near
from fmesh._tensors.per_rank import PerRank
from fmesh._tree.traversal import Path

_NAME_OF_A_LOADER = re.compile("[Ll]oader|Data[Ss]et")
_STATE_METHODS = ("state_dict", "get_state")
"""An iterator of grain's has the second."""


def _items(value: object) -> list[object]:
    return list(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value])


def _gives_samples(given: object) -> bool:
    cls = type(given)
    if issubclass(cls, DataLoader | Dataset | Sampler):
        return True
    is_iterable = hasattr(cls, "__iter__") or hasattr(cls, "__next__")
    if issubclass(cls, torch.nn.Module | Mapping) or not (is_iterable or _NAME_OF_A_LOADER.search(cls.__name__)):
        return False
    held = [type(item) for value in getattr(given, "__dict__", {}).values() for item in _items(value)]
    return not any(issubclass(each, torch.optim.Optimizer | LRScheduler) for each in set(held))  # It groups those.


@attrs.frozen(eq=False)
class _Listener:
    """Stands in for a loader's method, and notes what that returns. It pickles, since the loader may be pickled."""

    method: Any
    answers: list[object]

    def __call__(self, *arguments: Any, **options: Any) -> object:
        self.answers.append(answer := self.method(*arguments, **options))
        return answer


@contextlib.contextmanager
def _listening(loader: object, name: str, answers: list[object]) -> Iterator[None]:
    attributes = vars(loader)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = _Listener(getattr(loader, name), answers)
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(own)


def _loader_methods_near(given: object) -> list[tuple[object, str]]:
    """Returns the loaders that an object refers to, each with the name of a method that gives its state."""
    others = [each for each in near(given) if each is not given]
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
    """Returns where a loader's state has gone in an object's: to a dict like it, or into bytes, or else anywhere."""
    parts, keys = list(_parts(state)), answer.keys() if isinstance(answer, Mapping) else None
    copies = [path for path, part in parts if part is answer or (isinstance(part, Mapping) and part.keys() == keys)]
    return copies or [path for path, part in parts if isinstance(part, bytes | io.BytesIO)] or [()]


def with_loader_paths(given: Any) -> Member:
    """Takes an object's state. That holds the state of each loader that the object asks for one meanwhile."""
    answers: list[object] = []
    with contextlib.ExitStack() as stack:
        for loader, name in _loader_methods_near(given):
            stack.enter_context(_listening(loader, name, answers))
        member = Member(given, given.state_dict())
    if _gives_samples(given) and not member.weights:
        answers = [member.state]
    member.loader_paths = [
        path for answer in answers if not tells_ranks_apart(answer) for path in _paths_of(answer, member.state)
    ]
    return member
