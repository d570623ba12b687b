"""The errors that fmesh raises. A value of the wrong Python type is a plain TypeError."""

from collections.abc import Iterable
from typing import Any


class FmeshError(Exception):
    """Base of every error that fmesh defines.

    Attributes:
        path: the keys that lead to the place in a tree that it is about, or None if it is about no one place.
        ranks: in a collective call, the ranks that failed, disagreed or were absent, ascending.
    """

    def __init__(self, *args: object, path: tuple[Any, ...] | None = None, ranks: Iterable[int] = ()) -> None:
        # `torch.compile` cannot trace `super().__init__`, and would report that instead of this error.
        self.args = args
        self.path = path
        self.ranks = tuple(sorted(set(ranks)))


class LayoutError(FmeshError, ValueError):
    """Sizes, strides or ranks that do not describe a mesh or a shard of one."""


class AxisError(FmeshError, KeyError):
    """An axis name that is unknown, empty or used twice."""

    def __str__(self) -> str:
        # KeyError would print the repr of the message, quotes and all.
        return Exception.__str__(self)


class TreeError(FmeshError, ValueError):
    """A tree that is cyclic or too deep, lacks a path, or does not match another."""


class BindError(FmeshError, RuntimeError):
    """A value that cannot be attached to, or detached from, the running job."""


class CheckpointError(FmeshError, RuntimeError):
    """Stored data that cannot be written, or cannot be read as asked."""


class CheckpointNotFound(CheckpointError):
    """The path holds no checkpoint."""


class CheckpointDamaged(CheckpointError):
    """A checkpoint's files are not as they were written: changed, cut short, swapped or missing.

    In a series' step, a missing or short file is a plain CheckpointError, since it may only be out of reach.
    """


class LocalTierFailed(CheckpointError):
    """A save could not use a host's folder, or copy to another host. Nothing is wrong with its tree."""


class LocalTierStuck(LocalTierFailed):
    """On some rank, that has outlasted the timeout. All ranks must learn of it, since all stop making local saves."""


class MissingZone(CheckpointError):
    """A saved time zone that this host does not know. That is no damage to the checkpoint."""


def with_causes(error: BaseException) -> list[BaseException]:
    """Returns an error and the errors that led to it, each once."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return chain
