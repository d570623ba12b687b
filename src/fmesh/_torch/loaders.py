"""What resuming needs of torchdata's loaders, which are known by their classes' names so that it is never imported.

Such a loader only notes a state that it is given, and acts on it at the next `iter`. fmesh must leave it so, because a
program calls `set_epoch` on its sampler in between.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

Guard: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]


def is_in_use() -> bool:
    return "torchdata" in sys.modules


def _classes(given: object) -> set[str]:
    """Returns the names of torchdata's classes among those of `given`. Its protocol `Stateful` is anyone's."""
    return {cls.__name__ for cls in type(given).__mro__ if str(cls.__module__).startswith("torchdata.")} - {"Stateful"}


def is_torchdatas(given: object) -> bool:
    return bool(_classes(given))


def noted_state(loader: Any) -> object:
    """Returns the state that a StatefulDataLoader was given and has yet to act on, or None."""
    is_stock = "StatefulDataLoader" in _classes(loader) and loader.state_dict.__module__.startswith("torchdata.")
    return loader.next_iter_state if is_stock else None


@contextlib.contextmanager
def left_unstarted(loader: Any) -> Iterator[None]:
    """Drops the iterator that a StatefulDataLoader makes if it is asked for its state within the block.

    Its next `iter` would return that one, whose order was fixed before `set_epoch`.
    """
    is_unstarted = "StatefulDataLoader" in _classes(loader) and loader._iterator is None
    before = dict(vars(loader)) if is_unstarted else {}
    try:
        yield
    finally:
        if before:
            vars(loader).update(before)


def prepare_to_resume(loader: Any, guard: Guard) -> None:
    """Has a loader that was just given a state find its place under `guard`, when its next `iter` comes."""
    classes = _classes(loader)
    if "StatefulDataLoader" in classes and loader.next_iter_state is not None:
        _guard_next_call(loader, "_get_iterator", lambda: _with_spare_generator(loader, guard))
    elif "Loader" in classes and loader._next_iter_state_dict is not None:
        # A `nodes.Loader` that was asked for its state before its first `iter` would ignore the one that it was given.
        loader._it, loader._iter_for_state_dict = None, False
        _guard_next_call(loader.root, "reset", guard)


@contextlib.contextmanager
def _with_spare_generator(loader: Any, guard: Guard) -> Iterator[None]:
    """Each new iterator draws a seed for its workers, even one that then takes that seed from a saved state."""
    own, loader.generator = loader.generator, torch.Generator()
    has_ended = (loader.next_iter_state or {}).get("_iterator_finished")
    try:
        with guard():
            yield
        # After an epoch's end the loader drops this iterator unused. Its sampler would skip the whole next epoch.
        for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)) if has_ended else ():
            if "StatefulDistributedSampler" in _classes(sampler):
                vars(sampler)["next_yielded"] = None
    finally:
        loader.generator = own


def _guard_next_call(instance: Any, method: str, guard: Guard) -> None:
    """Hides a method of this one instance until it is called."""

    def once(*arguments: Any, **options: Any) -> Any:
        delattr(instance, method)
        with guard():
            return getattr(instance, method)(*arguments, **options)

    setattr(instance, method, once)
