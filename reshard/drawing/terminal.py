"""The pictures as plain ASCII, for `print`."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence

from reshard.drawing import meshes, tensors
from reshard.drawing.model import DrawnTensor, Grid, Tile
from reshard.drawing.numbers import lines_of, written
from reshard.drawing.owners import BlockOwners, shape_text
from reshard.drawing.sheets import Limits, Sheet, edge_indices, face_of, sheets_of
from reshard.drawing.tables import Table
from reshard.drawing.text import GAP, clipped, shown
from reshard.utils.units import format_table

_LIMITS = Limits(sheets=4, rows=12, columns=24)
_MOST_CHARACTERS = 96


def mesh_text(grid: Grid) -> str:
    table = meshes.table_of(grid, 64, 10)
    rows = [[name, *[GAP] * len(table.columns)] for name in table.row_names]
    for (r, c), position in table.positions.items():
        rows[r][1 + c] = str(grid.ids.flat[position])
    return f"{meshes.mesh_title(grid)}\n{format_table([('', *table.column_names), *rows])}"


def tensor_text(tensor: DrawnTensor) -> str:
    blocks = BlockOwners(tensor)
    sheets, more = sheets_of(blocks, face_of([tensor]), _LIMITS, _fits)
    lines = [line for sheet in sheets for line in _sheet(sheet)] + tensors.remarks(blocks, more)
    table = meshes.axes_table(tensor.layout)
    axes = [[clipped(cell, 100) for cell in row] for row in (table.header, *table.rows)]
    parts = format_table(axes), textwrap.indent("\n".join(lines), "  "), _holdings(blocks)
    return tensors.tensor_title(tensor) + "\n" + "\n\n".join(parts)


def ranking_text(ranking: Table) -> list[str]:
    if not ranking.rows:
        return []
    rows = [[clipped(cell, 60) for cell in row] for row in ranking.rows]
    table = format_table([ranking.header, *rows])
    return [table, f"  ... and {ranking.rest}"] if ranking.rest else [table]


def _fits(sheet: Sheet) -> bool:
    return max(map(len, _sheet(sheet))) <= _MOST_CHARACTERS


def _sheet(sheet: Sheet) -> list[str]:
    """Return a grid of blocks with an index at each edge. `#` is the border of fused sections."""
    across = edge_indices(sheet.columns) if sheet.column_dim is not None else {}
    down = edge_indices(sheet.rows) if sheet.row_dim is not None else {}
    contents = {at: _lines(tile) for at, tile in sheet.cells.items()}
    columns = range(len(sheet.columns))
    grid = [[contents.get((r, c), [GAP]) for c in columns] for r in range(len(sheet.rows))]
    widths = [
        max(len(across.get(c, "")) - 2, *(len(line) for row in grid for line in row[c]))
        for c in columns
    ]
    walls = ["#" if span and span.opens_section else "|" for span in sheet.columns]
    margin = max(map(len, down.values()), default=-1) + 1

    def rule(edge: int, fill: str) -> str:
        index = f"{down[edge]} " if down else ""
        return f"{index:>{margin}}{''.join('+' + fill * (width + 2) for width in widths)}+"

    dims = {"down": sheet.row_dim, "across": sheet.column_dim}
    names = [f"dim {dim} {way}" for way, dim in dims.items() if dim is not None]
    ticks = "".join(across.get(c, "").ljust(width + 3) for c, width in enumerate([*widths, 0]))
    lines = [f"{sheet.heading} {', '.join(names)}".strip(), (" " * margin + ticks).rstrip()]
    for r, span in enumerate(sheet.rows):
        lines.append(rule(r, "#" if span and span.opens_section else "-"))
        for cells in itertools.zip_longest(*grid[r], fillvalue=""):
            inner = (f"{wall} {c:^{w}} " for wall, c, w in zip(walls, cells, widths, strict=True))
            lines.append(f"{'':{margin}}{''.join(inner)}|")
    return [*filter(None, lines), rule(len(sheet.rows), "-")]


def _lines(tile: Tile) -> list[str]:
    """Without bold type, owners above numbers need a word to tell them apart."""
    first, *others = tile.owners
    return [f"on {first}" if tile.numbers else first, *others, *tile.numbers]


def _holdings(blocks: BlockOwners) -> str:
    ids, numbers = blocks.layout.grid.ids.ravel(), blocks.tensor.numbers
    # The sheets show only what the terms reduce to.
    terms = numbers.blocks if numbers and blocks.layout.operator else {}
    rows: list[Sequence[object]] = [("process", "holds", "shape", "")]
    for position in shown(len(ids), 16, 6):
        if position is None:
            rows.append((GAP, "", "", ""))
            continue
        pieces, process = blocks.pieces_at(position), int(ids[position])
        look, shape = blocks.look(pieces), shape_text(blocks.shape(pieces))
        if look.empty:
            rows.append((process, "nothing", shape, "empty"))
            continue
        note = ", ".join(blocks.roles(position) + ["short"] * look.short)
        if process in terms:
            note += ": " + clipped(" / ".join(filter(None, lines_of(written(terms[process])))), 48)
        rows.append((process, blocks.index(pieces), shape, note))
    return format_table(rows)
