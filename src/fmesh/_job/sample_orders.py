"""The orders of samples that this process has asked `batches` for. Its checkpoints carry them to the next job.

A step stands for a place in the data only within one order. So between a restore and the next save, `batches` starts
late only in an order that is known. They are noted for the process, since a save or a restore may have no Backend.
"""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_MOST_ORDERS = 256
"""A job whose data keeps growing has ever new orders. Only the latest count."""

_used: list[str] = []
_restored: set[str] = set()
os.register_at_fork(after_in_child=_used.clear)
os.register_at_fork(after_in_child=_restored.clear)


class OrdersToSave(NamedTuple):
    used: Sequence[str]
    restored: Sequence[str]
    """These are stored if no rank has used any, as when a job saves again before it has trained."""


def order_text(size: int, batch_size: int, seed: int | None) -> str:
    """Names an order. Manifests hold this text, so it must never change."""
    return f"size={size}, batch_size={batch_size}, seed={seed}"


def note_restored(orders: Iterable[str]) -> None:
    _restored.update(orders)


def note_used(order: str) -> None:
    _used[:] = [*(each for each in _used if each != order), order][-_MOST_ORDERS:]


def expected_instead_of(order: str) -> list[str]:
    """Returns the restored orders, unless this one is known."""
    return [] if order in _used or order in _restored else sorted(_restored)


def take_for_save() -> OrdersToSave:
    """Once a job has trained and saved, the run is under way, and its program may go on to any order."""
    if _used:
        _restored.clear()
    return OrdersToSave(sorted(_used), sorted(_restored))
