"""Checks whose results are still on the device, and are read later so that nothing waits for it."""

from collections.abc import Callable, Hashable
from typing import TypeAlias

Check: TypeAlias = Callable[[], Exception | None]
"""It waits for its result, and gives the error of a call that was refused."""


class LateChecks:
    """A Backend's. Each series of calls has a key, and at most one check that nobody has read."""

    def __init__(self) -> None:
        self._unread: dict[Hashable, Check] = {}

    def put(self, key: Hashable, check: Check) -> None:
        self._unread[key] = check

    def read(self, key: Hashable) -> None:
        if key in self._unread and (error := self._unread.pop(key)()) is not None:
            raise error

    def take_errors(self) -> list[Exception]:
        """For when no further call may come. The caller must raise them."""
        checks, self._unread = self._unread, {}
        return [error for check in checks.values() if (error := check()) is not None]
