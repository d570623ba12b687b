"""The other ranks, as a Session sees them."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Protocol, TypeAlias

import attrs

Ballots: TypeAlias = list[tuple[Sequence[int], str]]
"""Each distinct text with the ranks that sent it, ordered by lowest rank."""
Judge: TypeAlias = Callable[[Ballots], str]
GiveUp: TypeAlias = Callable[[list[int], Ballots], str]
"""Takes the absent ranks, and the ballots of the others."""


class StoreLost(Exception):
    """The job's store cannot be reached."""


class Peers(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def timeout(self) -> timedelta: ...
    @property
    def is_one_process(self) -> bool: ...

    def exchange(self, name: str, ballot: str, judge: Judge, give_up: GiveUp) -> str:
        """One round: every rank sends a text, and all get the verdict of `judge`, or after the timeout of `give_up`."""


@attrs.frozen
class OneProcess:
    """A world of one, or the fake backend, whose other ranks are imagined and agree with this one."""

    rank: int = 0
    world_size: int = 1
    timeout: timedelta = timedelta.max
    is_one_process = True

    def exchange(self, name: str, ballot: str, judge: Judge, give_up: GiveUp) -> str:
        return judge([(range(self.world_size), ballot)])
