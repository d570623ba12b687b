"""The paths that `restore` leaves out."""

import itertools
from collections.abc import Iterable
from typing import Any

from fmesh._core.text import brief, dotted
from fmesh._tree.traversal import Path


def _prefixes(text: str) -> Iterable[str]:
    return itertools.accumulate(text.split("."), "{}.{}".format)


class Skips:
    """Dotted strings or tuples of keys. A state dict's keys are flat, so an entry may end at a dot within a key."""

    def __init__(self, skip: object = ()) -> None:
        given: list[Any] = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
        if not all(isinstance(each, str | tuple | list) and each for each in given):
            raise TypeError(f"skip takes paths, such as ['optimizer', ('model', 'head')], but got {brief(skip)}.")
        self.entries = {each if isinstance(each, str) else tuple(each) for each in given}

    def __bool__(self) -> bool:
        return bool(self.entries)

    def _matching(self, path: Path) -> set[str | Path]:
        if not (self.entries and path):
            return set()
        lasts = _prefixes(path[-1]) if isinstance(path[-1], str) else path[-1:]
        spellings = [path[:-1] + (last,) for last in lasts]
        return self.entries.intersection([*spellings, *map(dotted, spellings)])

    def __contains__(self, path: Path) -> bool:
        return bool(self._matching(path))

    def found_among(self, paths: Iterable[Path]) -> set[str | Path]:
        return {entry for path in paths for entry in self._matching(path)} if self.entries else set()

    def reach_into(self, path: Path) -> bool:
        """Whether an entry goes on below `path`."""
        prefix = f"{dotted(path)}." if path else ""
        return any((entry if isinstance(entry, str) else dotted(entry)).startswith(prefix) for entry in self.entries)
