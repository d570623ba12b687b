"""Checks whose results are still on the device, and are read later so that nothing waits for it."""

import sys
from collections.abc import Callable, Hashable
from typing import TypeAlias

import torch

from fmesh._job import exit_code

Check: TypeAlias = Callable[[], Exception | None]
"""A function that waits for a result from the device, and returns the call's error if the call was refused."""

_with_unread: set["LateChecks"] = set()
"""This set keeps unread checks alive, so that they are still read at exit if their Backend is dropped."""


def costs_a_wait(device: torch.device) -> bool:
    return device.type != "cpu"


class LateChecks:
    """The unread checks of one Backend. Each series of calls has a key, and at most one unread check."""

    def __init__(self) -> None:
        self._unread: dict[Hashable, Check] = {}

    def put(self, key: Hashable, check: Check) -> None:
        self._unread[key] = check
        _with_unread.add(self)
        exit_code.check_at_exit(_errors_at_exit)

    def read(self, key: Hashable) -> None:
        if key in self._unread and (error := self._unread.pop(key)()) is not None:
            raise error

    def take_errors(self) -> list[Exception]:
        """Reads all remaining checks, when no further call may come. The caller must raise the errors."""
        checks, self._unread = self._unread, {}
        _with_unread.discard(self)
        return [error for check in checks.values() if (error := check()) is not None]


def _errors_at_exit() -> list[Exception]:
    if hasattr(sys, "last_value"):  # The program has failed already, and its collectives may never end.
        return []
    return [error for checks in list(_with_unread) for error in checks.take_errors()]
