"""The generations that this process has written, restored, or found damaged. A Series saves over no other unasked."""

import os

_generations: set[str] = set()
os.register_at_fork(after_in_child=_generations.clear)  # A child may be the start of another job.


def note(generation: str) -> None:
    _generations.add(generation)


def knows(generation: str) -> bool:
    return generation in _generations
