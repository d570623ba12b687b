"""Where ranks that save one path may differ."""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import attrs

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief
from fmesh._tree.selection import Selection, as_selection
from fmesh._tree.traversal import Path

OnMismatch: TypeAlias = Literal["error", "first"] | Mapping[Any, str]

RULE = "ranks that save one path must save the same thing"
CURES = (
    "If it is meant to differ, wrap it in fmesh.PerRank(value, over=...) or give each its own key; "
    "to keep the lowest rank's, pass on_mismatch={'the.whole.path': 'first'}, the same with re.compile('a part'), or "
    "on_mismatch='first' for all. Pipeline stages should instead keep the names that their layers have in the whole "
    "model."
)


@attrs.frozen
class MismatchPolicy:
    is_strict: bool = True
    exceptions: Selection = attrs.Factory(Selection)
    """Where a strict policy keeps the lowest rank's."""

    def must_agree(self, path: Path) -> bool:
        return self.is_strict and not (self.exceptions.entries and self.exceptions.covers(path))

    def __str__(self) -> str:
        """Equal for equal policies."""
        if not self.exceptions:
            return "error" if self.is_strict else "first"
        texts = [
            f"re.compile({entry.pattern!r}, {entry.flags})" if isinstance(entry, re.Pattern) else repr(entry)
            for entry in self.exceptions.entries
        ]
        return f"first for {', '.join(sorted(texts))}"


def as_policy(on_mismatch: object) -> MismatchPolicy:
    if isinstance(on_mismatch, Mapping) and all(choice == "first" for choice in on_mismatch.values()):
        return MismatchPolicy(True, as_selection(on_mismatch, "the keys of on_mismatch are paths"))
    if on_mismatch not in ("error", "first"):
        raise CheckpointError(
            "on_mismatch must be 'error' or 'first', or a mapping from paths or patterns to 'first', "
            f"but got {brief(on_mismatch)}."
        )
    return MismatchPolicy(on_mismatch == "error")
