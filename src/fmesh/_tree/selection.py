"""Paths as people write them: dotted strings, tuples of keys, or patterns that are searched in the dotted path.

A state dict's keys are flat and hold dots themselves, so a written path may end at a dot within a key.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from fmesh._core.text import brief, dotted
from fmesh._tree.traversal import Path

Written: TypeAlias = str | Path | re.Pattern[str]
Skips: TypeAlias = Iterable[str | Sequence[Any] | re.Pattern[str]] | re.Pattern[str]


def _prefixes(text: str) -> Iterable[str]:
    return itertools.accumulate(text.split("."), "{}.{}".format)


class Selection:
    """A set of paths as the user wrote them, to be matched against the paths of a tree."""

    def __init__(self, entries: Iterable[Written] = ()) -> None:
        self.entries = frozenset(entries)
        self._patterns = [entry for entry in self.entries if isinstance(entry, re.Pattern)]
        self._texts = {e if isinstance(e, str) else dotted(e) for e in self.entries if not isinstance(e, re.Pattern)}

    def __bool__(self) -> bool:
        return bool(self.entries)

    def matching(self, path: Path) -> frozenset[Written]:
        """Returns the entries that name `path` or the start of its last key, and the patterns that occur in it."""
        if not (self.entries and path):
            return frozenset()
        lasts = _prefixes(path[-1]) if isinstance(path[-1], str) else path[-1:]
        spellings = [path[:-1] + (last,) for last in lasts]
        patterns = [pattern for pattern in self._patterns if pattern.search(dotted(path))]
        return self.entries.intersection([*spellings, *map(dotted, spellings), *patterns])

    def covers(self, path: Path) -> bool:
        """Returns whether an entry names `path` or a container above it."""
        return any(self.matching(path[:length]) for length in range(len(path), 0, -1))

    def __contains__(self, path: Path) -> bool:
        return bool(self.matching(path))

    def reaches_into(self, path: Path) -> bool:
        """Returns whether an entry may name something below `path`."""
        prefix = f"{dotted(path)}." if path else ""
        return bool(self._patterns) or any(text.startswith(prefix) for text in self._texts)


def as_selection(entries: Iterable[Any], rule: str) -> Selection:
    """Checks the entries and makes a Selection of them. `rule` starts the error for an entry that is not a path."""
    given = list(entries)
    for each in given:
        is_pattern = isinstance(each, re.Pattern) and isinstance(each.pattern, str)
        if not (is_pattern or (isinstance(each, str | tuple | list) and each)):
            raise TypeError(
                f"{rule}, such as 'optimizer', ('model', 'head') or re.compile('lora_'), but got {brief(each)}."
            )
    return Selection(tuple(each) if isinstance(each, list) else each for each in given)


def as_skips(skip: object) -> Selection:
    entries = skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    return as_selection(entries, "skip takes paths")
