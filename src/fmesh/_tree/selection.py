"""Paths as people write them: dotted strings or tuples of keys.

A state dict's keys are flat and hold dots themselves, so a written path may end at a dot within a key.
"""

import itertools
from collections.abc import Iterable
from typing import Any, TypeAlias

from fmesh._core.text import brief, dotted
from fmesh._tree.traversal import Path

Written: TypeAlias = str | Path


def _prefixes(text: str) -> Iterable[str]:
    return itertools.accumulate(text.split("."), "{}.{}".format)


class Selection:
    """Some written paths, to be matched against those of a tree."""

    def __init__(self, entries: Iterable[Written] = ()) -> None:
        self.entries = frozenset(entries)
        self._texts = {entry if isinstance(entry, str) else dotted(entry) for entry in self.entries}

    def __bool__(self) -> bool:
        return bool(self.entries)

    def matching(self, path: Path) -> frozenset[Written]:
        """The entries that name `path`, or the start of its last key."""
        if not (self.entries and path):
            return frozenset()
        lasts = _prefixes(path[-1]) if isinstance(path[-1], str) else path[-1:]
        spellings = [path[:-1] + (last,) for last in lasts]
        return self.entries.intersection([*spellings, *map(dotted, spellings)])

    def __contains__(self, path: Path) -> bool:
        return bool(self.matching(path))

    def names_exactly(self, path: Path) -> bool:
        return dotted(path) in self._texts

    def reaches_into(self, path: Path) -> bool:
        """Whether an entry goes on below `path`."""
        prefix = f"{dotted(path)}." if path else ""
        return any(text.startswith(prefix) for text in self._texts)


def as_skips(skip: object) -> Selection:
    given: list[Any] = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(each, str | tuple | list) and each for each in given):
        raise TypeError(f"skip takes paths, such as ['optimizer', ('model', 'head')], but got {brief(skip)}.")
    return Selection(each if isinstance(each, str) else tuple(each) for each in given)
