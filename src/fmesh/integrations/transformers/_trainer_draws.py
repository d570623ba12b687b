"""`Draws`: makes a resumed Trainer draw the random numbers that an unbroken one would.

The state at the save is not enough. Some samplers shuffle by the state at the epoch's start. And accelerate fetches one
batch ahead, so a collator that masks at random has made the next batch already, before the saved step's forward.
"""

from collections.abc import Iterator, Sequence

import attrs
import torch

from fmesh.integrations._training_state import Randomness, randomness, set_randomness


@attrs.frozen
class _Moments:
    now: Randomness
    at_epoch_start: Randomness | None
    at_last_fetch: Randomness | None


class Draws:
    """Follows one rank's generators through one call of `train`."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._at_epoch_start: Randomness | None = None
        self._at_last_fetch: Randomness | None = None
        self._saved: _Moments | None = None
        self._lead = self._replayed = 0

    def state(self) -> dict[str, Randomness | None]:
        moments = _Moments(randomness(self._devices), self._at_epoch_start, self._at_last_fetch)
        return attrs.asdict(moments, recurse=False)

    def resume_from(self, state: dict[str, Randomness]) -> None:
        self._saved = _Moments(**state)

    def begin_epoch(self, *, is_midway: bool) -> None:
        if (saved := self._saved) is not None:
            set_randomness((is_midway and saved.at_epoch_start) or saved.now, self._devices)
        self._at_epoch_start = randomness(self._devices)

    def plan_replay(self, batches_done: int, batches_per_step: int) -> int:
        """Returns how many of the batches that are done `before_fetch` will fetch again, and drop."""
        if self._saved is not None:
            # An iterator's first batch takes two fetches, so one more batch goes before the saved step's.
            self._lead, self._replayed = int(batches_done > batches_per_step), batches_per_step
        return self._lead + self._replayed

    def before_fetch(self, batches: Iterator[object]) -> None:
        if (saved := self._saved) is not None and self._replayed:
            for count, state in [(self._lead, saved.at_last_fetch), (self._replayed, saved.now)]:
                for _ in range(count):
                    next(batches, None)
                set_randomness(state or saved.now, self._devices)
            self._saved = None
        self._at_last_fetch = randomness(self._devices)

    def finish_resume(self) -> None:
        """Restores the state at the save, unless a replay has done so and gone on from there."""
        if self._saved is not None:
            set_randomness(self._saved.now, self._devices)
            self._saved = None
