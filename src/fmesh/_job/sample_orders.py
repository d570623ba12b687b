"""The orders of samples that a run has from `batches`. Its checkpoints carry them to the job that resumes it.

A step stands for a place in the data only within one order. So until a resumed run has asked for each of its orders
again, a late start in an unknown one is taken for a mistake. All this is noted for the process, since a save or a
restore may have no Backend.
"""

import os
import re
from collections.abc import Iterable

_MOST_ORDERS = 256
"""A run whose data keeps growing has ever new orders. Only the latest are kept."""

_current: list[str] = []
"""The orders that the next save records, the latest last."""
_recorded: set[str] = set()
"""The orders that the run's checkpoints have."""
_awaited: set[str] = set()
"""The restored orders that this process has not asked for yet."""
for _each in (_current, _recorded, _awaited):
    os.register_at_fork(after_in_child=_each.clear)


def order_text(size: int, batch_size: int, seed: int | None) -> str:
    """Names an order. Manifests hold this text, so it must never change."""
    return f"size={size}, batch_size={batch_size}, seed={seed}"


def _without_batch_size(order: str) -> str:
    return re.sub(r"batch_size=\d+", "", order)


def note_restored(orders: Iterable[str]) -> None:
    _recorded.update(restored := set(orders))
    _awaited.update(restored)


def note_used(order: str, *, starts_late: bool) -> None:
    """A late start in a new batch size takes the place of the old one, as in a ramp."""
    replaced = {order}
    if starts_late and order not in _recorded:
        data = _without_batch_size(order)
        replaced |= {each for each in (*_current, *_awaited) if _without_batch_size(each) == data}
    _awaited.difference_update(replaced)
    _current[:] = [*(each for each in _current if each not in replaced), order][-_MOST_ORDERS:]


def at_odds_with(order: str) -> list[str]:
    """Returns the restored orders for which a late start in this one may be a mistake."""
    return [] if order in _recorded else sorted(_awaited)


def record() -> list[str]:
    """Returns the orders for a save. Those that are awaited are among them, since they may not be due yet."""
    _recorded.update(_current)
    return [*sorted(_awaited.difference(_current)), *_current][-_MOST_ORDERS:]
