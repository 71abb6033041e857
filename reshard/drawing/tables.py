"""HTML tables whose cells wrap, so that the last column stays in view."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import NamedTuple

from reshard.drawing.text import clipped, columns_of, fragments_of, with_units_attached

_LONGEST_UNBROKEN, _LONGEST_CELL = 14, 240
_CELL_STYLE = "text-align:left;padding:2px 6px"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    sizes: Sequence[int] = ()
    """A number for each row, drawn as a bar behind its last cell."""
    rest: str = ""
    """A word on the rows that are left out."""


def table_html(table: Table) -> str:
    most = max(table.sizes, default=0) or 1
    bars = [_bar(100 * size // most) for size in table.sizes] or [""] * len(table.rows)
    lines = [_row("td", row, bar) for row, bar in zip(table.rows, bars, strict=True)]
    if table.rest:
        span, words = len(table.header), html.escape(with_units_attached(table.rest))
        lines.append(f'<tr><td colspan="{span}" style="{_CELL_STYLE}">{words}</td></tr>')
    return (
        '<table style="border-collapse:collapse;table-layout:auto;margin:0;font-size:12px">'
        f"<thead>{_row('th', table.header, '')}</thead><tbody>{''.join(lines)}</tbody></table>"
    )


def _bar(percent: int) -> str:
    return f";background:linear-gradient(to right,#56b4e966 {percent}%,transparent {percent}%)"


def _row(tag: str, cells: Sequence[str], last_style: str) -> str:
    *others, last = cells
    return f"<tr>{''.join(_cell(tag, c, '') for c in others)}{_cell(tag, last, last_style)}</tr>"


def _cell(tag: str, text: str, style: str) -> str:
    """A short cell never wraps. A long one wraps at spaces and punctuation, or else anywhere."""
    text = clipped(text, _LONGEST_CELL)
    if columns_of(text) <= _LONGEST_UNBROKEN:
        wrapping, inner = "white-space:nowrap", html.escape(text)
    else:
        wrapping = f"overflow-wrap:anywhere;min-width:{_LONGEST_UNBROKEN + 1}ch"
        inner = " ".join(map(_breakable, with_units_attached(text).split(" ")))
    return f'<{tag} style="{_CELL_STYLE};{wrapping}{style}">{inner}</{tag}>'


def _breakable(word: str) -> str:
    fragments = fragments_of(word) if columns_of(word) > _LONGEST_UNBROKEN else [word]
    return "<wbr/>".join(map(html.escape, fragments))
