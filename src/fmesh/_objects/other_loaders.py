"""Finds the state of a data loader that is not torchdata's, and that of any loader within another object's state.

Such a state may be a place in one rank's share of the data or in all of it, and nothing in it says which.
"""

import contextlib
import functools
import inspect
import io
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from fmesh._objects.loaders import tells_ranks_apart
from fmesh._objects.members import Member, ObjectGroup, has_state_dict, near
from fmesh._tensors.per_rank import PerRank
from fmesh._tree.traversal import Path

_STATE_METHODS = ("state_dict", "get_state")
"""An iterator of grain's has the second."""
_DATA_CLASSES = (DataLoader, Dataset, Sampler)
_KEYS_OF_TRAINING = ("param_groups", "base_lrs", "_last_lr")
"""Keys that only the states of optimizers and schedulers have. A flat state has them within its own."""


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
        def noting(loader: object, /, *arguments: Any, **options: Any) -> object:
            if (thread := self._thread) != threading.get_ident():
                return method(loader, *arguments, **options)
            self._thread = None
            try:
                answer = method(loader, *arguments, **options)
            finally:
                self._thread = thread
            if _is_a_place(loader, answer):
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


def _attributes(given: object) -> Mapping[str, Any]:
    return getattr(given, "__dict__", {})


def _is_for_optimizing(given: object) -> bool:
    """Whether something is an optimizer or a scheduler. A scheduler need not be of torch's class."""
    return any(isinstance(each, torch.optim.Optimizer) for each in (given, _attributes(given).get("optimizer")))


def _is_group(given: object) -> bool:
    """Whether an object holds a list or a dict of nothing but optimizers and schedulers."""
    held = [each for each in _attributes(given).values() if type(each) in (list, tuple, dict) and each]
    return any(all(map(_is_for_optimizing, each.values() if type(each) is dict else each)) for each in held)


def _is_of_training(part: object) -> bool:
    """Whether a part of a state is a model, an optimizer or a scheduler, or the state of one of the last two."""
    if isinstance(part, Mapping):
        return any(word in str(key) for key in part for word in _KEYS_OF_TRAINING)
    return isinstance(part, torch.nn.Module | ObjectGroup) or _is_for_optimizing(part)


def _is_a_place(given: object, state: object) -> bool:
    """Whether the state of something iterable needs a check. A trainer or a group of schedulers may be iterable too."""
    if tells_ranks_apart(state):
        return False
    return isinstance(given, _DATA_CLASSES) or not (
        _is_group(given) or any(_is_of_training(part) for _, part in _parts(state))
    )


def is_loader_with_fields(given: object, fields: Iterable[object]) -> bool:
    """Whether a container, such as a dataclass, is a loader. Its fields then hold its place."""
    is_like_a_loader = _gives_samples(type(given)) and not isinstance(given, Sequence) and has_state_dict(given)
    return is_like_a_loader and _is_a_place(given, list(fields))


def _paths_of(answer: object, state: object) -> list[Path]:
    """Returns where an object's state has a loader's: as it is, among other keys, or as a text or a pickle.

    In any other form it could be anywhere, so the whole state then counts.
    """
    parts = list(_parts(state))
    if not (isinstance(answer, Mapping) and answer):
        is_empty = answer is None or isinstance(answer, Mapping)
        return [path for path, part in parts if part is answer] or ([] if is_empty else [()])
    if mappings := [(path, part) for path, part in parts if isinstance(part, Mapping) and part.keys() >= answer.keys()]:
        copies = [path for path, part in mappings if len(part) == len(answer)]
        return copies or [(*path, key) for path, _ in mappings for key in answer]
    packed = [(path, part) for path, part in parts if isinstance(part, str | bytes | io.BytesIO)]
    texts = [(path, str(part.getvalue() if isinstance(part, io.BytesIO) else part)) for path, part in packed]
    return [path for path, text in texts if all(str(key) in text for key in answer)] or [()]


def with_loader_paths(given: object, take_state: Callable[[], Member]) -> Member:
    """Takes an object's state, and notes in it the state of each loader that the object asks for one meanwhile."""
    listener = _Listener()
    with contextlib.ExitStack() as stack:
        for owner, name in _loader_methods_near(given):
            stack.enter_context(listener.on(owner, name))
        member = take_state()
    cls = given.__class__  # A weak proxy's own type is always iterable, but it gives its object's class.
    is_loader = issubclass(cls, _DATA_CLASSES) or (_gives_samples(cls) and not member.weights)
    if is_loader and _is_a_place(given, member.state):
        member.loader_paths = [()]
    else:
        member.loader_paths = [path for place in listener.places for path in _paths_of(place, member.state)]
    return member
