"""The one line that a save or a restore logs."""

import logging
import time
from collections.abc import Iterable, Sequence

from fmesh._core.text import byte_size

_log = logging.getLogger("fmesh")


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._last = time.monotonic()

    def lap(self, phase: str) -> None:
        """Adds the time since the last lap to a phase."""
        now = time.monotonic()
        self._seconds[phase] = self._seconds.get(phase, 0) + now - self._last
        self._last = now

    def log(self, what: str, size: int, work: str, milliseconds: Iterable[tuple[Sequence[int], int]]) -> None:
        """Logs the phases and the slowest rank. `milliseconds` are the ranks' times for `work`, such as "writing"."""
        ranks, longest = max(milliseconds, key=lambda pair: pair[1])
        phases = ", ".join(f"{phase} {seconds:.3f} s" for phase, seconds in self._seconds.items())
        total = sum(self._seconds.values())
        line = "%s: %s in %.3f s (%s); slowest was rank %d, %s for %.3f s"
        _log.info(line, what, byte_size(size), total, phases, ranks[0], work, longest / 1000)


def milliseconds_since(start: float) -> int:
    return round((time.monotonic() - start) * 1000)
