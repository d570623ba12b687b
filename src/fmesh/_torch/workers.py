"""Tells a DataLoader's worker from any other forked child, before it has run any code of its own."""

import inspect
from typing import Any

from torch.utils.data import dataloader

_module: Any = dataloader


def is_forking_a_worker() -> bool:
    """Returns whether a loader's iterator, torch's or one derived from it, is among this call's callers."""
    frame = inspect.currentframe()
    while frame is not None:
        is_init = frame.f_code.co_name == "__init__"
        if is_init and isinstance(frame.f_locals.get("self"), _module._BaseDataLoaderIter):
            return True
        frame = frame.f_back
    return False
