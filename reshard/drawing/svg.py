"""Small SVG figures that know their size, and ways to put them together.

Ink is `currentColor` and fills are translucent, so one picture suits a light page and a dark one.
Nothing has an id or a style sheet, which would reach the other outputs of a notebook.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reshard.drawing.model import Look, Tile
from reshard.drawing.text import NO_BREAK, columns_of, wrapped

FONT = "ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"
NORMAL, SMALL = 12, 10
LINE, SMALL_LINE = 15, 13
CELL_WIDTH = 780
"""The widest that a figure may be. A JupyterLab cell shows 813 px in a window of 1280 px."""
PHONE_WIDTH = 356
"""The same for a figure of a plan, which a page must also show on a screen of 390 px."""
TEXT_WIDTH = 252
"""Where the words under a figure wrap. Three such columns fit into a cell."""
_CHARACTER_WIDTH = 0.61
# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#0072b2", "#d55e00", "#999")


class Figure(NamedTuple):
    width: int
    height: int
    markup: str

    def at(self, x: int, y: int) -> str:
        return f'<g transform="translate({x} {y})">{self.markup}</g>' if x or y else self.markup


def width_of(lines: Iterable[str], size: int = NORMAL) -> int:
    """Return the width of the longest line in a monospaced font."""
    return round(max(map(columns_of, lines), default=0) * size * _CHARACTER_WIDTH)


def text(
    x: int, y: int, words: str, anchor: str = "start", size: int = NORMAL, bold: bool = False
) -> str:
    """Return one line of text whose middle is at height `y`."""
    style = f' text-anchor="{anchor}"' * (anchor != "start")
    style += f' font-size="{size}"' * (size != NORMAL) + ' font-weight="bold"' * bold
    return f'<text x="{x}" y="{y + size // 3}"{style}>{html.escape(words)}</text>'


def label(*lines: str, size: int = NORMAL, bold: bool = False) -> Figure:
    step = size + 3
    drawn = (text(0, n * step + step // 2, s, size=size, bold=bold) for n, s in enumerate(lines))
    return Figure(width_of(lines, size), step * len(lines), "".join(drawn))


def paragraph(*sentences: str, size: int = NORMAL, bold: bool = False) -> Figure:
    """Return a label in which each sentence starts a line, and wraps at `TEXT_WIDTH`."""
    most = int(TEXT_WIDTH / (size * _CHARACTER_WIDTH))
    return label(*(line for s in sentences for line in wrapped(s, most)), size=size, bold=bold)


def stroke(path: str, opacity: float = 1, width: int = 1, dashed: bool = False) -> str:
    style = f' opacity="{opacity}"' * (opacity != 1) + f' stroke-width="{width}"' * (width != 1)
    style += ' stroke-dasharray="4 3"' * dashed
    return f'<path d="{path}" fill="none" stroke="currentColor"{style}/>'


def box(x: float, y: float, width: float, height: float) -> str:
    """Return the path of a rectangle."""
    return f"M{x:g} {y:g}h{width:g}v{height:g}h{-width:g}z"


def tinted(path: str, colour: str, opacity: float = 0.3) -> str:
    """Return a shape with a translucent fill and an outline."""
    fill = f'fill="{colour}" fill-opacity="{opacity}"'
    return f'<path d="{path}" {fill} stroke="currentColor" stroke-opacity=".6"/>'


def ground(width: int, height: int, look: Look) -> str:
    """Return the ground of a block or a device, with a mark for each thing that sets it apart."""
    outline = box(0.5, 0.5, width - 1, height - 1)
    if look.empty:
        return stroke(outline, 0.7, dashed=True)
    count = len(COLOURS)
    marks = [tinted(outline, COLOURS[(look.number + look.number // count * 3) % count])]
    if look.partial:
        marks.append(stroke(_hatching(width, height), 0.17))
    if look.copied:
        marks.append(stroke(box(2.5, 2.5, width - 5, height - 5), 0.6))
    if look.short:
        marks.append(f'<path d="M{width} {height}h-9l9-9z" opacity=".8"/>')
    return "".join(marks)


def tile(kind: str, content: Tile, width: int, height: int, rule: int, size: int) -> Figure:
    """Return a block or a device. Its numbers have this `size`, below a line at height `rule`."""
    look, lines, numbers, owners = content
    middle, drawn = width // 2, [ground(width, height, look)]
    top = 12 if lines or numbers else (height - LINE * (len(owners) - 1)) // 2
    drawn += [text(middle, top + LINE * n, s, "middle", bold=True) for n, s in enumerate(owners)]
    drawn += [text(middle, 27 + SMALL_LINE * n, s, "middle", SMALL) for n, s in enumerate(lines)]
    if numbers:
        rows = (
            text(middle, rule + size - 1 + n * (size + 3), s.replace(" ", NO_BREAK), "middle", size)
            for n, s in enumerate(numbers)
        )
        drawn.append(stroke(f"M6 {rule + 0.5}H{width - 6}", 0.45))
        drawn.append(f'<g class="numbers">{"".join(rows)}</g>')
    return Figure(width, height, f'<g class="{kind}">{"".join(drawn)}</g>')


def column(figures: Sequence[Figure], gap: int) -> Figure:
    y, drawn = 0, []
    for figure in figures:
        drawn.append(figure.at(0, y))
        y += figure.height + gap
    return Figure(max(figure.width for figure in figures), y - gap, "".join(drawn))


def flow(figures: Sequence[Figure], width: float, gap: int) -> Figure:
    """Return figures from left to right, going on below where `width` is used up."""
    x, y, right, bottom, drawn = 0, 0, 0, 0, []
    for figure in figures:
        if x and x + figure.width > width:
            x, y = 0, bottom + gap // 2
        drawn.append(figure.at(x, y))
        right, bottom = max(right, x + figure.width), max(bottom, y + figure.height)
        x += figure.width + gap
    return Figure(right, bottom, "".join(drawn))


def _hatching(width: int, height: int) -> str:
    strokes = []
    for reach in range(7, width + height, 7):
        x, y = min(reach, width), max(reach - width, 0)
        length = min(x, height - y)
        strokes.append(f"M{x} {y}l-{length} {length}")
    return "".join(strokes)
