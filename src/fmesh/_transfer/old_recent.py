"""What the last few calls have worked out."""

from typing import Generic, TypeVar

T = TypeVar("T")

_KEPT = 12


class Recent(Generic[T]):
    """By a token that the leader derives from all ranks' arguments, so one rank's change gives a new token on all."""

    def __init__(self) -> None:
        self._entries: dict[str, T] = {}

    def tokens(self) -> list[str]:
        return sorted(self._entries)

    def get(self, token: str) -> T:
        self._entries[token] = found = self._entries.pop(token)
        return found

    def add(self, token: str, value: T) -> None:
        self._entries[token] = value
        if len(self._entries) > _KEPT:
            del self._entries[next(iter(self._entries))]
