"""Phrases shared by error messages and pictures."""

import difflib
import heapq
import itertools
from collections.abc import Iterable, Sequence

_MOST_RUNS = 8
_MOST_CHOICES = 200


def rank_list(ranks: Iterable[int]) -> str:
    """Formats ranks as runs in the order given, such as `0-2, 5`, and cuts a long list short."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:_MOST_RUNS])
    hidden = sum(last - first + 1 for first, last in runs[_MOST_RUNS:])
    return f"{shown} and {hidden} more" if hidden else shown


def name_ranks(ranks: Iterable[int]) -> str:
    """Formats ranks as `rank 3` or `ranks 0-2`."""
    ordered = sorted(ranks)
    return f"rank{'' if len(ordered) == 1 else 's'} {rank_list(ordered)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def some(items: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """Joins the first few items, and counts the rest."""
    rest = len(items) - most
    return separator.join(items[:most]) + (f" and {rest} more" if rest > 0 else "")


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    def shared_ends(choice: str) -> int:
        pairs = zip(name, choice, strict=False), zip(reversed(name), reversed(choice), strict=False)
        return sum(len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], each))) for each in pairs)

    # difflib would take seconds over the keys of a large model.
    close = difflib.get_close_matches(name, heapq.nlargest(_MOST_CHOICES, choices, key=shared_ends), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def name_path(path: Sequence[object]) -> str:
    return repr(dotted(path)) if path else "the root"


def brief(value: object, most: int = 80) -> str:
    try:
        text = repr(value)
    except ValueError:  # Python refuses to write out an int of thousands of digits.
        text = f"<a very long {type(value).__name__}>"
    return text if len(text) <= most else text[: most - 3] + "..."


def printable(text: str) -> str:
    """Escapes control characters, so that the text cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode("ascii") for c in text)


def byte_size(count: int) -> str:
    if count < 1000:
        return f"{count} B"
    for power, unit in enumerate(("kB", "MB", "GB"), start=1):
        if count < 1000 ** (power + 1):
            return f"{count / 1000**power:.1f} {unit}"
    return f"{count // 10**11 / 10:.1f} TB"
