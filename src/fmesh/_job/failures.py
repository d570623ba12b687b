"""An error on its way to the other ranks, with its kind, its path and its ranks."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import attrs

from fmesh._core.errors import CheckpointDamaged, CheckpointNotFound, FmeshError, LocalTierFailed, LocalTierStuck
from fmesh._core.text import name_ranks, sentence, some
from fmesh._job.messages import message

K = TypeVar("K")

_KINDS = {kind.__name__: kind for kind in (CheckpointDamaged, CheckpointNotFound, LocalTierStuck, LocalTierFailed)}
"""The error types that callers tell apart. Any other error arrives as the usual error type of its call."""


class OutOfStep(FmeshError):
    """Shows that the ranks are at different calls of the program. The Backend then refuses to go on."""


@message
@attrs.frozen
class Failure:
    text: str
    kind: str | None = None
    path: Sequence[Any] | None = None
    ranks: Sequence[int] = ()
    is_out_of_step: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
        if not isinstance(error, FmeshError):
            return cls(f"{type(error).__name__}: {error}{notes}")
        kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), None)
        return cls(
            f"{error}{notes}", kind, error.path and path_to_json(error.path), error.ranks, isinstance(error, OutOfStep)
        )

    def as_error(self, usual: type[FmeshError]) -> FmeshError:
        path = None if self.path is None else path_from_json(self.path)
        return (_KINDS[self.kind] if self.kind else usual)(self.text, path=path, ranks=self.ranks)


def path_to_json(path: Sequence[Any]) -> list[Any]:
    """Converts a path to JSON. A key that JSON cannot hold becomes its text."""
    return [
        path_to_json(key) if type(key) is tuple else key if isinstance(key, str | int | float | None) else str(key)
        for key in path
    ]


def path_from_json(keys: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([path_from_json(key) if type(key) is list else key for key in keys])


def ranks_by(pairs: Iterable[tuple[Sequence[int], K]]) -> dict[K, list[int]]:
    """Joins the lists of ranks that are paired with equal keys. The keys stay in order."""
    found: dict[K, list[int]] = {}
    for ranks, key in pairs:
        found.setdefault(key, []).extend(ranks)
    return found


def combined(verb: str, failures: Sequence[tuple[Sequence[int], Failure]]) -> Failure:
    """Merges the failures of several ranks into one, which keeps their kind only if all have the same."""
    by_text = ranks_by((ranks, failure.text) for ranks, failure in failures)
    first, failed = failures[0][1], [rank for ranks in by_text.values() for rank in ranks]
    causes = [f"{sentence(name_ranks(ranks))}: {text}" for text, ranks in by_text.items()]
    detail = first.text if len(by_text) == 1 else "\n" + some(causes, 4, "\n")
    kinds = {failure.kind for _, failure in failures}
    if LocalTierStuck.__name__ in kinds:  # The partners of a stuck rank fail because of it.
        kinds.discard(LocalTierFailed.__name__)
    kind = kinds.pop() if len(kinds) == 1 else None
    is_out_of_step = any(failure.is_out_of_step for _, failure in failures)
    return Failure(f"{verb} failed on {name_ranks(failed)}: {detail}", kind, first.path, failed, is_out_of_step)
