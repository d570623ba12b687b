"""A table as plain text and as HTML. Names come from files and users, so both forms escape them."""

import html
import unicodedata
from collections.abc import Sequence

from fmesh._core.text import printable

GAP = "..."

_CELL = "padding:3px 10px;border:2px solid transparent;background-clip:padding-box;white-space:nowrap;text-align:"


def shown(count: int, most: int) -> list[int | None]:
    """Returns which of `count` rows or columns to draw. None stands for those left out."""
    return list(range(count)) if count <= most else [*range(most - 3), None, count - 2, count - 1]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def as_text(rows: Sequence[Sequence[str]], *, centred: bool = False) -> str:
    """Formats rows in aligned columns. With `centred`, all columns but the first are centred."""
    safe = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*safe, strict=True)]

    def pad(cell: str, column: int) -> str:
        room = widths[column] - _width(cell)
        before = room // 2 if centred and column else 0
        return " " * before + cell + " " * (room - before)

    return "\n".join("  ".join(pad(cell, column) for column, cell in enumerate(row)).rstrip() for row in safe)


def as_html(title: str, rows: Sequence[Sequence[str]], hues: Sequence[Sequence[int | None]] | None = None) -> str:
    """Formats rows as HTML, with the first as the heading. With `hues` it is a grid whose cells have those colours."""

    def cell(row: int, column: int) -> str:
        hue = None if hues is None else hues[row][column]
        style = _CELL + ("center" if hues and column else "left")
        if hue is not None:
            style += f";color:#111;background-color:hsl({hue % 360},70%,84%)"
        tag = "td" if row and (column or not hues) else "th"
        return f'<{tag} style="{style}">{html.escape(printable(rows[row][column]))}</{tag}>'

    body = "".join(f"<tr>{''.join(cell(r, c) for c in range(len(row)))}</tr>" for r, row in enumerate(rows))
    heading = f"<div>{html.escape(printable(title))}</div>" if title else ""
    table = f'<table style="border-collapse:separate;border-spacing:0;font:inherit">{body}</table>'
    return f'<div style="font-family:monospace;overflow-x:auto">{heading}{table}</div>'
