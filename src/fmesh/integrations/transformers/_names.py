"""Names of weights, as `skip` selects them and as messages list them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import fmesh

Skip: TypeAlias = Iterable[str | Sequence[Any] | re.Pattern[str]] | re.Pattern[str]


def some(names: Iterable[str], most: int = 5) -> str:
    listed = [repr(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def selected_by(skip: Skip, spellings: Mapping[str, Collection[str]]) -> set[str]:
    """Returns the keys that `skip` names by any of their spellings. It reads `skip` as `restore_into` does."""
    found: set[str] = set()
    for entry in skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]:
        pattern = _as_pattern(entry)
        if not (named := {key for key, names in spellings.items() if any(map(pattern.search, names))}):
            raise fmesh.CheckpointError(
                f"skip must name weights of the model, but {entry!r} names none. It takes the start of a name, up to "
                f"a dot, or a compiled pattern. The model's names end with {some(list(spellings)[-3:])}."
            )
        found |= named
    return found


def _as_pattern(entry: object) -> re.Pattern[str]:
    if isinstance(entry, re.Pattern) and isinstance(entry.pattern, str):
        return entry
    if isinstance(entry, str | tuple | list) and entry:
        text = entry if isinstance(entry, str) else ".".join(map(str, entry))
        return re.compile(rf"^{re.escape(text)}(\.|$)")
    raise TypeError(f"skip takes names, such as 'classifier' or re.compile('lora_'), but got {entry!r}.")
