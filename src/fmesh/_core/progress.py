"""How long work reports its progress, and the bar that shows it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

import tqdm

Progress: TypeAlias = Callable[[int, int], None]
"""A callback that takes the number of bytes just done, and the total."""


@contextlib.contextmanager
def progress_bar(verb: str) -> Iterator[Progress]:
    """Shows a bar if stderr is a terminal."""
    if not getattr(sys.stderr, "isatty", bool)():
        yield lambda done, total: None  # Even a disabled bar would start a thread in the caller's process.
        return
    with tqdm.tqdm(desc=verb, unit="B", unit_scale=True, leave=False) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done)

        yield advance
