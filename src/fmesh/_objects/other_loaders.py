"""Finds the state of a data loader that is not torchdata's, and that of any loader within another object's state.

Such a state may be a place in one rank's share of the data or in all of it, and nothing in it says which.
"""

import contextlib
import functools
import inspect
import io
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from fmesh._objects.loaders import tells_ranks_apart
from fmesh._objects.members import Member, near
from fmesh._tensors.per_rank import PerRank
from fmesh._tree.traversal import Path

_STATE_METHODS = ("state_dict", "get_state")
"""An iterator of grain's has the second."""
_DATA_CLASSES = (DataLoader, Dataset, Sampler)
_KEYS_OF_TRAINING = ("param_groups", "base_lrs", "_last_lr")
"""How keys begin that only the states of optimizers and schedulers have."""


def _gives_samples(cls: type) -> bool:
    is_iterable = hasattr(cls, "__iter__") or hasattr(cls, "__next__")
    return issubclass(cls, _DATA_CLASSES) or (
        is_iterable and not issubclass(cls, torch.nn.Module | torch.optim.Optimizer | Mapping)
    )


def _has_own_state(module: torch.nn.Module) -> bool:
    cls, base = type(module), torch.nn.Module
    return cls.get_extra_state is not base.get_extra_state or cls.state_dict is not base.state_dict


def _loader_methods_near(given: object) -> list[tuple[type, str]]:
    """Returns the classes of the loaders that an object refers to, each with a method that gives their state."""
    start = list(map(vars, filter(_has_own_state, given.modules()))) if isinstance(given, torch.nn.Module) else given
    classes = filter(_gives_samples, {type(each) for each in near(start) if each is not given})
    pairs = [(cls, name) for cls in classes for name in _STATE_METHODS]
    return [(cls, name) for cls, name in pairs if inspect.isfunction(inspect.getattr_static(cls, name, None))]


class _Listener:
    """Notes the states that loaders give to this thread, but not those that they take from their own parts."""

    def __init__(self) -> None:
        self.places: list[object] = []
        self._thread: int | None = threading.get_ident()

    @contextlib.contextmanager
    def on(self, cls: type, name: str) -> Iterator[None]:
        """Wraps the method of a class, since whatever was put on an instance could end up in a state."""
        method, own = getattr(cls, name), vars(cls).get(name)

        @functools.wraps(method)
        def noting(*arguments: Any, **options: Any) -> object:
            if (thread := self._thread) != threading.get_ident():
                return method(*arguments, **options)
            self._thread = None
            try:
                answer = method(*arguments, **options)
            finally:
                self._thread = thread
            if _is_a_place(cls, answer):
                self.places.append(answer)
            return answer

        setattr(cls, name, noting)
        try:
            yield
        finally:
            self._thread = None
            if vars(cls).get(name) is noting:  # Otherwise another thread has wrapped it again, and it stays, idle.
                delattr(cls, name) if own is None else setattr(cls, name, own)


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


def _is_only_epochs(state: object) -> bool:
    """A scheduler may keep just its `last_epoch`, as torchtitan's do. A loader has its place beside such a key."""
    if isinstance(state, Mapping):
        return bool(state) and all(key == "last_epoch" or _is_only_epochs(part) for key, part in state.items())
    return isinstance(state, list | tuple) and bool(state) and all(map(_is_only_epochs, state))


def _is_of_training(state: object) -> bool:
    """Whether a state has that of an optimizer or a scheduler. A group of those may be iterable, as a loader is."""
    keys = (key for _, part in _parts(state) if isinstance(part, Mapping) for key in part)
    return any(str(key).startswith(_KEYS_OF_TRAINING) for key in keys) or _is_only_epochs(state)


def _is_a_place(cls: type, state: object) -> bool:
    """Whether the state of something iterable needs a check."""
    return not tells_ranks_apart(state) and (issubclass(cls, _DATA_CLASSES) or not _is_of_training(state))


def _paths_of(answer: object, state: object) -> list[Path]:
    """Returns where an object's state has a loader's: as a dict, among other keys, or as a text or a pickle."""
    parts = list(_parts(state))
    packed = [(path, part) for path, part in parts if isinstance(part, str | bytes | io.BytesIO)]
    opaque = [path for path, part in packed if not isinstance(part, str)]
    if not isinstance(answer, Mapping):
        return [path for path, part in parts if part is answer] or opaque
    mappings = [(path, part) for path, part in parts if isinstance(part, Mapping) and part.keys() >= answer.keys()]
    if mappings or not answer:
        copies = [path for path, part in mappings if answer and len(part) == len(answer)]
        return copies or [(*path, key) for path, _ in mappings for key in answer]
    texts = [(path, str(part.getvalue() if isinstance(part, io.BytesIO) else part)) for path, part in packed]
    return [path for path, text in texts if all(str(key) in text for key in answer)] or opaque


def with_loader_paths(given: object, take_state: Callable[[], Member]) -> Member:
    """Takes an object's state, and notes in it the state of each loader that the object asks for one meanwhile."""
    listener = _Listener()
    with contextlib.ExitStack() as stack:
        for owner, name in _loader_methods_near(given):
            stack.enter_context(listener.on(owner, name))
        member = take_state()
    cls = given.__class__  # A weak proxy's own type is always iterable, but it gives its object's class.
    is_loader = issubclass(cls, _DATA_CLASSES) or (_gives_samples(cls) and not member.weights)
    if is_loader and _is_a_place(cls, member.state):
        member.loader_paths = [()]
    else:
        member.loader_paths = [path for place in listener.places for path in _paths_of(place, member.state)]
    return member
