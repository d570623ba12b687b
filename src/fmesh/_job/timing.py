"""The one line that a save, a restore or a reshard logs."""

import logging
import time
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from fmesh._core.text import byte_size

LoggedCall: TypeAlias = Literal["save", "restore", "reshard", "send", "receive"]

_log = logging.getLogger("fmesh")
_DONE = {
    "save": "saved",
    "restore": "restored",
    "reshard": "resharded",
    "send": "sent over",
    "receive": "received over",
}
_DOING = {"save": "writing", "restore": "reading", "reshard": "moving", "send": "moving", "receive": "moving"}


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._last = time.monotonic()

    def lap(self, phase: str) -> None:
        """Adds the time since the last lap to a phase."""
        now = time.monotonic()
        self._seconds[phase] = self._seconds.get(phase, 0) + now - self._last
        self._last = now

    def log(
        self, call: LoggedCall, location: str | None, size: int, milliseconds: Iterable[tuple[Sequence[int], int]]
    ) -> None:
        """Logs the phases and the slowest rank, as text and as attributes. `milliseconds` are the ranks' times."""
        ranks, longest = max(milliseconds, key=lambda pair: pair[1])
        total, slowest = sum(self._seconds.values()), longest / 1000
        figures = {
            "call": call,
            "location": location,
            "nbytes": size,
            "seconds": total,
            "phases": dict(self._seconds),
            "slowest_rank": ranks[0],
            "slowest_seconds": slowest,
        }
        what = _DONE[call] if location is None else f"{_DONE[call]} {location}"
        phases = ", ".join(f"{phase} {seconds:.3f} s" for phase, seconds in self._seconds.items())
        line = "%s: %s in %.3f s (%s); slowest was rank %d, %s for %.3f s"
        _log.info(line, what, byte_size(size), total, phases, ranks[0], _DOING[call], slowest, extra=figures)


def milliseconds_since(start: float) -> int:
    return round((time.monotonic() - start) * 1000)
