"""The picture of a tensor: cut into blocks with their owners, beside what each device holds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from reshard.drawing import meshes, svg
from reshard.drawing.model import DrawnTensor, Look, Tile
from reshard.drawing.numbers import lines_within, written
from reshard.drawing.owners import BlockOwners, shape_text
from reshard.drawing.page import Picture
from reshard.drawing.sheets import Limits, Sheet, Span, edge_indices, face_of, sheets_of
from reshard.drawing.svg import Figure
from reshard.drawing.text import GAP, listed, wrapped
from reshard.utils.units import counted, format_bytes

LIMITS = Limits(sheets=8, rows=24, columns=24)
_MOST_CARD_LINES, _MOST_CARD_CHARACTERS = 16, 10_000
_CARD_LINE = 60
"""The characters in a line of numbers, which make a card about half as wide as a cell."""
_SPACE, _SECTION_SPACE, _GAP_SIZE = 2, 9, 22


def tensor_picture(tensor: DrawnTensor) -> Picture:
    blocks = BlockOwners(tensor)
    whole = blocks_figure(blocks, face_of([tensor]), LIMITS, (280, 160), svg.CELL_WIDTH)
    panels = [
        svg.column([svg.label("The tensor, and who holds each block"), whole], 6),
        svg.column([svg.label("The mesh, and what each process holds"), _cards(blocks)], 6),
    ]
    return Picture(tensor_title(tensor), panels, legend([blocks]))


def tensor_title(tensor: DrawnTensor) -> str:
    return (
        f"{tensor.dtype}{[dim.length for dim in tensor.dims]}: "
        f"{meshes.layout_title(tensor.layout)}, {format_bytes(tensor.block_bytes)} per device"
    )


def legend(layouts: Sequence[BlockOwners]) -> list[Figure]:
    """Return a key to the marks that any of these layouts has."""
    marks = zip(*(blocks.features() for blocks in layouts), strict=True)
    keys = meshes.legend(Look(*map(any, marks)))
    if any(len(dim.borders) for blocks in layouts for dim in blocks.tensor.dims):
        keys.append(meshes.key(svg.stroke("M12 0v16", width=3), "border of fused sections"))
    return keys


def blocks_figure(
    blocks: BlockOwners, face: Sequence[int], limits: Limits, size: tuple[int, int], width: int
) -> Figure:
    """Return a tensor's sheets within `width`, each about `size` unless its labels need more."""
    sheets, more = sheets_of(blocks, face, limits, lambda s: _sheet(s, size).width <= width)
    if not sheets:
        return svg.label("no elements", size=svg.SMALL)
    if len(sheets) > 1:
        size = (size[0] // 2, size[1] // 3)
    figures = [svg.flow([_sheet(sheet, size) for sheet in sheets], width, 18)]
    if notes := remarks(blocks, more):
        figures.append(svg.paragraph(*notes, size=svg.SMALL))
    return svg.column(figures, 6)


def remarks(blocks: BlockOwners, more_sheets: int) -> list[str]:
    """Return what the sheets cannot show."""
    idle = blocks.idle()
    notes = [
        (more_sheets, f"and {counted(more_sheets, 'more slice')}"),
        (blocks.copies > 4, f"{blocks.copies:,} replicas of each block"),
        (blocks.terms > 4, f"{blocks.terms:,} terms in each block"),
        (len(idle), f"empty on {listed(idle)}" + f" ({len(idle):,} in all)" * (len(idle) > 4)),
    ]
    for n, dim in enumerate(blocks.tensor.dims):
        notes.append((len(dim.borders), f"{len(dim.borders) + 1:,} fused sections in dim {n}"))
    return [note for needed, note in notes if needed]


def _sheet(sheet: Sheet, size: tuple[int, int]) -> Figure:
    if any(cell.numbers for cell in sheet.cells.values()):
        size = (0, 0)
    elif sheet.columns.count(None) > 1:  # With so much left out, widths are not to scale anyway.
        size = (0, size[1])
    widths, heights = [_GAP_SIZE] * len(sheet.columns), [_GAP_SIZE] * len(sheet.rows)
    for (r, c), cell in sheet.cells.items():
        widths[c] = max(widths[c], svg.width_of([*cell.owners, *cell.numbers]) + 12)
        lines, padding = len(cell.owners) + len(cell.numbers), 13 if cell.numbers else 9
        heights[r] = max(heights[r], svg.LINE * lines + padding)
    across, down = edge_indices(sheet.columns), edge_indices(sheet.rows)
    index_width = svg.width_of(across.values(), svg.SMALL) + 6
    if sheet.has_every_index:
        widths = [max(width, index_width) for width in widths]
    has_rows, has_columns = sheet.row_dim is not None, sheet.column_dim is not None
    left = svg.width_of(down.values(), svg.SMALL) + 20 if has_rows else 4
    top = 28 * has_columns
    xs = _places(sheet.columns, widths, size[0] if has_columns else 0, left)
    ys = _places(sheet.rows, heights, size[1] if has_rows else 0, top)
    right, bottom = sum(xs[-1]), sum(ys[-1])

    drawn = []
    for (r, (y, height)), (c, (x, width)) in itertools.product(enumerate(ys), enumerate(xs)):
        if block := sheet.cells.get((r, c)):
            rule = 6 + svg.LINE * len(block.owners)
            drawn.append(svg.tile("block", block, width, height, rule, svg.NORMAL).at(x, y))
        else:
            drawn.append(svg.text(x + width // 2, y + height // 2 - 3, GAP, "middle"))
    for span, (x, _) in zip(sheet.columns, xs, strict=True):
        if span and span.opens_section:
            drawn.append(svg.stroke(f"M{x - _SECTION_SPACE / 2} {top}V{bottom + 3}", width=3))
    for span, (y, _) in zip(sheet.rows, ys, strict=True):
        if span and span.opens_section:
            drawn.append(svg.stroke(f"M{left} {y - _SECTION_SPACE / 2}H{right + 3}", width=3))
    if has_columns:
        edges = _edges(xs)
        kept = across if sheet.has_every_index else _spaced(sheet.columns, edges, index_width)
        ticks = (svg.text(edges[n], 20, across[n], "middle", svg.SMALL) for n in kept)
        drawn.append(f'<g class="columns">{"".join(ticks)}</g>')
        drawn.append(
            svg.text((left + right) // 2, 6, f"dim {sheet.column_dim}", "middle", svg.SMALL)
        )
    if has_rows:
        edges = [top + 4, *_edges(ys)[1:]]  # The first keeps clear of the other dim's 0.
        ticks = (svg.text(left - 4, edges[n], tick, "end", svg.SMALL) for n, tick in down.items())
        name = svg.text(-(top + bottom) // 2, 6, f"dim {sheet.row_dim}", "middle", svg.SMALL)
        drawn.append(f'<g class="rows">{"".join(ticks)}</g><g transform="rotate(-90)">{name}</g>')
    overhang = svg.width_of(across.values(), svg.SMALL) // 2
    figure = Figure(right + overhang, bottom + 5, "".join(drawn))
    if sheet.heading:
        figure = svg.column([svg.paragraph(sheet.heading, size=svg.SMALL, bold=True), figure], 0)
    return figure._replace(markup=f'<g class="sheet">{figure.markup}</g>')


def _places(
    spans: Sequence[Span | None], least: Sequence[int], total: int, start: int
) -> list[tuple[int, int]]:
    """Return where each span starts and its size: its share of `total`, or what its text needs."""
    lengths = [span.stop - span.start if span else 0 for span in spans]
    # Without numbers to set their sizes, equal spans should look equal whatever their labels.
    needs = [
        max(least) if total and span else need for span, need in zip(spans, least, strict=True)
    ]
    places: list[tuple[int, int]] = []
    for span, length, need in zip(spans, lengths, needs, strict=True):
        space = _SECTION_SPACE if span and span.opens_section else _SPACE
        at = sum(places[-1]) + space if places else start
        places.append((at, max(need, total * length // sum(lengths))))
    return places


def _edges(places: Sequence[tuple[int, int]]) -> list[int]:
    between = ((sum(before) + after[0]) // 2 for before, after in itertools.pairwise(places))
    return [places[0][0], *between, sum(places[-1])]


def _spaced(spans: Sequence[Span | None], edges: Sequence[int], space: int) -> list[int]:
    """Return the edges with room for an index: first the ends, then the borders of sections."""
    borders = [n for n, span in enumerate(spans) if span and span.opens_section]
    kept: list[int] = []
    for n in (0, len(spans), *borders, *range(len(spans))):
        if all(abs(edges[n] - edges[other]) >= space for other in kept):
            kept.append(n)
    return sorted(kept)


def _cards(blocks: BlockOwners) -> Figure:
    grid, numbers = blocks.layout.grid, blocks.tensor.numbers
    table = meshes.table_of(grid, 32, 4)
    local = {}
    if numbers and grid.ids.size <= 32:
        filled = {p: block for p, block in numbers.blocks.items() if block.size}
        local = {p: lines_within(written(block), _CARD_LINE) for p, block in filled.items()}
    characters = sum(len(line) for lines in local.values() for line in lines)
    if characters > _MOST_CARD_CHARACTERS or any(len(x) > _MOST_CARD_LINES for x in local.values()):
        local = {}

    def card(position: int) -> Tile:
        pieces = blocks.pieces_at(position)
        look, shape = blocks.look(pieces), f"shape {shape_text(blocks.shape(pieces))}"
        if look.empty:
            return Tile(look, ["empty", shape])
        index = wrapped(blocks.index(pieces), 22)
        lines = [*([*index, shape] if blocks.tensor.dims else ["scalar"]), *blocks.roles(position)]
        return Tile(look, lines, local.get(int(grid.ids.flat[position]), ()))

    return meshes.cards_figure(grid, table, card)
