"""A finished picture as HTML for a notebook, as a web page, or as one SVG file."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from typing import NamedTuple

from reshard.drawing import svg
from reshard.drawing.svg import Figure
from reshard.drawing.tables import Table, table_html
from reshard.drawing.text import clipped, with_units_attached

_INK = f'font-family="{svg.FONT}" font-size="{svg.NORMAL}" fill="currentColor"'
_MARGIN = 16


class Picture(NamedTuple):
    title: str
    panels: Sequence[Figure] = ()
    legend: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()


def to_html(picture: Picture) -> str:
    """Return a fragment that takes its colours from the page around it, and wraps to its width."""
    parts = [
        _line(picture.title, "font-weight:bold"),
        _wrapping(picture.panels, "18px 20px"),
        _wrapping(picture.legend, "4px 20px"),
        *map(table_html, picture.tables),
        *(_line(note, "font-size:12px") for note in picture.notes),
    ]
    # The classes keep MathJax from typesetting a name that has dollar signs in it.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="display:grid;gap:10px;padding:4px 0;'
        "grid-template-columns:minmax(0,1fr);justify-items:start;overflow-x:auto;"
        f'font:13px/1.4 {svg.FONT}">{"".join(parts)}</div>'
    )


def to_page(picture: Picture) -> str:
    """Return a whole HTML file, which follows the browser's light or dark theme."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f"<title>{html.escape(picture.title)}</title></head>\n"
        f'<body style="margin:{_MARGIN}px">{to_html(picture)}</body></html>\n'
    )


def to_svg(picture: Picture) -> str:
    """Return the title, panels and legend as a file with its own ground, legible on any page."""
    panels = svg.flow(picture.panels, math.inf, 28)
    legend = [svg.flow(picture.legend, panels.width, 20)] if picture.legend else []
    whole = svg.column([svg.label(picture.title, bold=True), panels, *legend], 14)
    width, height = whole.width + 2 * _MARGIN, whole.height + 2 * _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" {_INK}>\n'
        "<style>svg{color:#1f2328}rect{fill:#fff}"
        "@media(prefers-color-scheme:dark){svg{color:#e6edf3}rect{fill:#0d1117}}</style>\n"
        f'<rect width="{width}" height="{height}" rx="6"/>\n{whole.at(_MARGIN, _MARGIN)}\n</svg>\n'
    )


def _line(text: str, style: str) -> str:
    words = html.escape(with_units_attached(clipped(text, 400)))
    return f'<div style="overflow-wrap:anywhere;{style}">{words}</div>'


def _inline(figure: Figure) -> str:
    size = f'width="{figure.width}" height="{figure.height}"'
    style = "flex:none;max-width:none;overflow:visible"
    return f'<svg {size} {_INK} style="{style}">{figure.markup}</svg>'


def _wrapping(figures: Sequence[Figure], gap: str) -> str:
    opening = f'<div style="display:flex;flex-wrap:wrap;align-items:flex-start;gap:{gap}">'
    return f"{opening}{''.join(map(_inline, figures))}</div>" if figures else ""
