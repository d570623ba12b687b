"""`Keep`, the usual rules for which steps of a Series stay."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import SupportsIndex, TypeAlias, final

import attrs

from fmesh._checkpoint.series_root import Saved
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_int
from fmesh._core.text import brief, did_you_mean, some

KeepRule: TypeAlias = Callable[[tuple[Saved, ...]], Iterable[SupportsIndex | Saved]]


def _count(value: object, what: str) -> int:
    count = as_int(value, what)
    if count < 1:
        raise ValueError(f"{what} must be at least 1, but got {count}.")
    return count


def _counts(given: object, what: str) -> Mapping[str, int] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{what} maps metrics to how many steps stay, as in {{'loss': 2}}, but got {brief(given)}.")
    return {name: _count(count, f"{what}[{name!r}]") for name, count in given.items()}


def _is_nan(value: float) -> bool:
    """Whether a metric is NaN. `math.isnan` alone fails on an int that no float can hold."""
    return isinstance(value, float) and math.isnan(value)


def _best(steps: Sequence[Saved], metric: str, count: int, sign: int) -> Iterable[Saved]:
    """Returns the steps with the lowest `sign * metric`. A later step wins a tie, and a NaN is never chosen."""
    known = list({name: None for each in steps for name in each.metrics})
    if steps and metric not in known:
        raise CheckpointError(
            f"Keep ranks steps by the metric {metric!r}, but they have {some(list(map(repr, known))) or 'none'}."
            f"{did_you_mean(metric, known)}"
        )
    ranked = [each for each in steps if metric in each.metrics and not _is_nan(each.metrics[metric])]
    return sorted(ranked, key=lambda each: (sign * each.metrics[metric], -each.step))[:count]


@final
@attrs.frozen(init=False)
class Keep:
    """Which steps of a Series stay: those that any rule keeps, or all if there is no rule. Local.

    Args:
        last: so many of the newest.
        every: each multiple of this.
        lowest, highest: for each metric, so many of the steps where it is lowest, or highest.

    >>> steps = [fmesh.Saved(n, f"step-{n}", None, {"loss": abs(n - 2)}, False) for n in range(1, 8)]
    >>> fmesh.Keep(last=1, every=5, lowest={"loss": 1})(steps)
    (2, 5, 7)
    """

    last: int | None
    every: int | None
    lowest: Mapping[str, int] | None = attrs.field(hash=False)
    highest: Mapping[str, int] | None = attrs.field(hash=False)

    def __init__(
        self,
        *,
        last: SupportsIndex | None = None,
        every: SupportsIndex | None = None,
        lowest: Mapping[str, int] | None = None,
        highest: Mapping[str, int] | None = None,
    ) -> None:
        self.__attrs_init__(
            None if last is None else _count(last, "last"),
            None if every is None else _count(every, "every"),
            _counts(lowest, "lowest"),
            _counts(highest, "highest"),
        )

    def __call__(self, saved: Sequence[Saved]) -> tuple[int, ...]:
        """The steps that stay, ascending. A damaged one does not count."""
        steps = sorted((each for each in saved if not each.damaged), key=lambda each: each.step)
        kept = [] if self.last or self.every or self.lowest or self.highest else steps[:]
        kept += steps[-self.last :] if self.last else []
        kept += [each for each in steps if self.every and not each.step % self.every]
        for rules, sign in ((self.lowest, 1), (self.highest, -1)):
            for metric, count in (rules or {}).items():
                kept += _best(steps, metric, count, sign)
        return tuple(sorted({each.step for each in kept}))
