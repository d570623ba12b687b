"""The base classes of fmesh's own values, which are leaves of a tree and are pickled with a version."""

from typing import Any

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief

PICKLE_VERSION = 1


class Opaque:
    """Marks an attrs class that `fmesh.tree` must not look inside."""

    __slots__ = ()


class Value(Opaque):
    """A frozen attrs value whose pickle is `(version, *fields)` and is validated like any other input.

    Subclasses pass `getstate_setstate=False` to attrs, whose own `__setstate__` skips validation.
    """

    __slots__ = ()

    def _fields(self) -> tuple[Any, ...]:
        """Returns the fields to pickle, without ranges, slices, frozensets or enums, which `weights_only` refuses."""
        raise NotImplementedError

    def _load(self, *fields: Any) -> None:
        """Validates and sets what `_fields` returned."""
        raise NotImplementedError

    def __getstate__(self) -> tuple[Any, ...]:
        return (PICKLE_VERSION, *self._fields())

    def __setstate__(self, state: object) -> None:
        kind = type(self).__name__
        if not (isinstance(state, tuple) and state and type(state[0]) is int and state[0] >= 1):
            raise CheckpointError(f"a pickled {kind} starts with its format version, but got {brief(state)}.")
        if state[0] > PICKLE_VERSION:
            raise CheckpointError(
                f"this {kind} was pickled in format version {state[0]}, and this fmesh reads up to version "
                f"{PICKLE_VERSION}. To load it, upgrade fmesh."
            )
        try:
            self._load(*state[1:])
        except TypeError as error:
            raise CheckpointError(f"a pickled {kind} is damaged: {error}") from error

    def _set(self, **fields: object) -> None:
        for name, field in fields.items():
            object.__setattr__(self, name, field)
