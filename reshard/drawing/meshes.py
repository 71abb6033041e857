"""Pictures of a mesh: its ids alone, or a card for each device that says what it holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from reshard.drawing import svg
from reshard.drawing.model import Grid, Layout, Look, Tile
from reshard.drawing.owners import Owners
from reshard.drawing.page import Picture
from reshard.drawing.sheets import in_bands
from reshard.drawing.svg import Figure
from reshard.drawing.tables import Table
from reshard.drawing.text import GAP, clipped, shown
from reshard.utils.units import counted

_SPACE, _GAP_SIZE, _PADDING = 4, 18, 8
_NO_COLOUR = Look(len(svg.COLOURS) - 1)


class FlatMesh(NamedTuple):
    """A mesh in two dims: its last axis across and the others down. None is a part left out."""

    rows: list[int | None]
    columns: list[int | None]
    row_names: list[str]
    column_names: list[str]
    positions: dict[tuple[int, int], int]
    """The mesh position at each (row, column) that is shown."""


def table_of(grid: Grid, whole_up_to: int, side: int) -> FlatMesh:
    """Return all of a mesh of up to `whole_up_to` processes, or about `side` rows and columns."""
    *leading, across = grid.ids.shape
    most = grid.ids.size if grid.ids.size <= whole_up_to else side
    rows, columns = shown(math.prod(leading), most), shown(across, most)
    *names, last = (clipped(name, 16) for name in grid.names)

    def row_name(row: int) -> str:
        coordinates = np.unravel_index(row, leading) if leading else ()
        return " ".join(f"{name}={at}" for name, at in zip(names, coordinates, strict=True))

    return FlatMesh(
        rows,
        columns,
        [GAP if row is None else clipped(row_name(row), 48) for row in rows],
        [GAP if column is None else f"{last}={column}" for column in columns],
        {
            (r, c): row * across + column
            for r, row in enumerate(rows)
            for c, column in enumerate(columns)
            if row is not None and column is not None
        },
    )


def mesh_picture(grid: Grid) -> Picture:
    figure = cards_figure(grid, table_of(grid, 64, 12), lambda _: Tile(_NO_COLOUR))
    return Picture(mesh_title(grid), [figure])


def mesh_title(grid: Grid) -> str:
    return f"mesh {grid.title}: {counted(grid.ids.size, 'process', 'processes')}"


def layout_picture(layout: Layout) -> Picture:
    owners = Owners(layout)

    def card(position: int) -> Tile:
        pieces = owners.pieces_at(position)
        parts = [f"dim {dim} part {piece}" for dim, piece in pieces.items()] or ["all indices"]
        return Tile(owners.look(pieces), [*parts, *owners.roles(position)])

    cards = cards_figure(layout.grid, table_of(layout.grid, 32, 4), card)
    marks = Look(0, copied=owners.copies > 1, partial=layout.operator is not None)
    return Picture(layout_title(layout), [cards], legend(marks), [axes_table(layout)])


def layout_title(layout: Layout) -> str:
    return f"{clipped(','.join(layout.placements), 120)} on {layout.grid.title}"


def axes_table(layout: Layout) -> Table:
    sizes = map(str, layout.grid.ids.shape)
    rows = zip(layout.grid.names, sizes, layout.placements, layout.meanings, strict=True)
    return Table(("axis", "size", "placement", "what it does"), list(rows))


def legend(marks: Look) -> list[Figure]:
    """Return a key to each of these marks."""
    keys = [
        (marks.copied, Look(_NO_COLOUR.number, copied=True), "replicas: a=b hold the same"),
        (marks.partial, Look(_NO_COLOUR.number, partial=True), "Partial: terms yet to be reduced"),
        (marks.short, Look(_NO_COLOUR.number, short=True), "uneven: short of the largest block"),
        (marks.empty, Look(0, empty=True), "empty: holds nothing"),
    ]
    return [key(svg.ground(24, 16, look), words) for present, look, words in keys if present]


def key(swatch: str, words: str) -> Figure:
    return Figure(
        30 + svg.width_of([words], svg.SMALL), 16, swatch + svg.text(30, 8, words, size=svg.SMALL)
    )


def cards_figure(grid: Grid, table: FlatMesh, card_at: Callable[[int], Tile]) -> Figure:
    """Return the devices in their places. Columns that do not fit go on in a band below."""
    cards = {
        place: card_at(position)._replace(owners=[str(grid.ids.flat[position])])
        for place, position in table.positions.items()
    }
    inner = max(
        max(svg.width_of(card.owners), svg.width_of([*card.lines, *card.numbers], svg.SMALL))
        for card in cards.values()
    )
    width = max(inner + 2 * _PADDING, svg.width_of(table.column_names, svg.SMALL) + 2, 32)
    rule = 23 + svg.SMALL_LINE * max(len(card.lines) for card in cards.values())
    numbers = max(len(card.numbers) for card in cards.values())
    height = rule + (svg.SMALL_LINE * numbers + 9 if numbers else 3)
    left = svg.width_of(table.row_names, svg.SMALL) + 6 if grid.ids.ndim > 1 else 0

    def band(columns: Sequence[int]) -> Figure:
        drawn, x, y = [], left, 0
        for c in columns:
            y, wide = svg.LINE, _GAP_SIZE if table.columns[c] is None else width
            drawn.append(svg.text(x + wide // 2, 6, table.column_names[c], "middle", svg.SMALL))
            for r, row in enumerate(table.rows):
                high = _GAP_SIZE if row is None else height
                if c == columns[0] and left:
                    name = table.row_names[r]
                    drawn.append(svg.text(left - 6, y + high // 2, name, "end", svg.SMALL))
                if (r, c) in cards:
                    card = svg.tile("device", cards[r, c], width, height, rule, svg.SMALL)
                    drawn.append(card.at(x, y))
                else:
                    drawn.append(svg.text(x + wide // 2, y + high // 2 - 3, GAP, "middle"))
                y += high + _SPACE
            x += wide + _SPACE
        return Figure(x - _SPACE, y - _SPACE, "".join(drawn))

    bands = in_bands(len(table.columns), band, lambda figure: figure.width <= svg.CELL_WIDTH)
    return svg.column(bands, 10)
