"""A tensor of any rank as flat sheets of blocks.

Two dims are a sheet's rows and columns. Any other dim that is cut adds sheets, one for each of its
ranges; with numbers, every leading index has a sheet, as when NumPy prints an array.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from reshard.drawing.model import Dim, DrawnTensor, Ints, Tile
from reshard.drawing.numbers import MOST_MATRICES, MOST_PER_DIM, lines_of, written
from reshard.drawing.owners import BlockOwners
from reshard.drawing.text import shown


class Span(NamedTuple):
    """Neighbouring indices of one dim that lie in one piece and one fused section."""

    start: int
    stop: int
    piece: int
    opens_section: bool


class Sheet(NamedTuple):
    """A grid of blocks. None stands for the rows or columns that are left out."""

    heading: str
    row_dim: int | None
    column_dim: int | None
    rows: list[Span | None]
    columns: list[Span | None]
    cells: dict[tuple[int, int], Tile]
    has_every_index: bool


class Limits(NamedTuple):
    """The most that is shown of a tensor, if there is the width for it."""

    sheets: int
    rows: int
    columns: int
    numbers: int = MOST_PER_DIM
    """In one line of one block."""
    has_every_index: bool = True
    """Whether columns are made wide enough for an index at each of their edges."""


T = TypeVar("T")

_NO_DIM = Span(0, 1, 0, False)
_KEPT = 4
_KEPT_OF_SECTIONS = 8
_MOST_LABEL_LINES = 256
"""Bounds the size of a picture. Hatching takes about as many bytes as one more line."""


def face_of(tensors: Sequence[DrawnTensor]) -> tuple[int, ...]:
    """Return the dims to draw one tensor's layouts by: the two that are cut the finest."""
    dims = range(len(tensors[0].dims))
    if not tensors[0].numbers:
        finest = sorted(dims, key=lambda n: max(len(t.dims[n].runs) for t in tensors))
        return tuple(sorted(finest[-2:]))
    return tuple(dims[-2:])


def sheets_of(
    blocks: BlockOwners, face: Sequence[int], limits: Limits, fits: Callable[[Sheet], bool]
) -> tuple[list[Sheet], int]:
    """Return the fullest sheets that are narrow enough to fit, and how many more there are.

    With numbers, blocks that do not fit go on in a band below, and a block that is too wide by
    itself leaves out its middle columns. Without numbers, some of the indices along the top go
    first, and then the middle blocks: of each fused section, or else of the whole dim.
    """
    if blocks.tensor.numbers:
        across = blocks.padded_shape[-1] if blocks.padded_shape else 1
        attempts = [limits._replace(numbers=n) for n in range(across, 0, -1)]
    else:
        attempts = [limits, limits._replace(has_every_index=False)]
        if face and len(blocks.tensor.dims[face[-1]].borders):
            counts = range(min(limits.columns, _KEPT_OF_SECTIONS), 2, -1)
            attempts += [limits._replace(columns=n, has_every_index=False) for n in counts]
        attempts += [limits._replace(columns=n) for n in range(_KEPT, 0, -1)]
    for attempt in attempts:
        sheets, more = _sheets(blocks, face, attempt)
        if blocks.tensor.numbers:
            banded = (in_bands(len(s.columns), functools.partial(_band, s), fits) for s in sheets)
            sheets = [band for bands in banded for band in bands]
        if all(map(fits, sheets)):
            break
    return sheets, more


def in_bands(columns: int, band: Callable[[range], T], fits: Callable[[T], bool]) -> list[T]:
    """Split columns into the fewest bands of even width that fit, or else into single columns."""
    for count in range(1, columns + 1):
        runs = np.array_split(np.arange(columns), count)
        bands = [band(range(run[0], run[-1] + 1)) for run in runs]
        if all(map(fits, bands)):
            break
    return bands


def _band(sheet: Sheet, run: range) -> Sheet:
    cells = {(r, c - run.start): cell for (r, c), cell in sheet.cells.items() if c in run}
    return sheet._replace(columns=sheet.columns[run.start : run.stop], cells=cells)


def _sheets(blocks: BlockOwners, face: Sequence[int], limits: Limits) -> tuple[list[Sheet], int]:
    """Return the sheets within `limits`, and how many are left out. An empty tensor has none."""
    dims, numbers = blocks.tensor.dims, blocks.tensor.numbers
    if 0 in blocks.padded_shape:
        return [], 0
    starts = [
        np.arange(dim.length) if numbers and n not in face else _starts(dim)
        for n, dim in enumerate(dims)
    ]
    row_dim, column_dim = (None, None, *face)[-2:]

    def spans(n: int | None, most: int) -> list[Span | None]:
        if n is None:
            return [_NO_DIM]
        if not numbers and len(dims[n].borders) and 2 < most < len(starts[n]):
            chosen = _around_borders(dims[n], starts[n], min(most, _KEPT_OF_SECTIONS))
        else:
            chosen = shown(len(starts[n]), MOST_PER_DIM if numbers else most, min(most, _KEPT))
        return [None if at is None else _span(dims[n], starts[n], at) for at in chosen]

    last = blocks.label(blocks.pieces_at(int(blocks.layout.grid.ids.argmax())))
    most_cells = _MOST_LABEL_LINES // (len(last) + bool(blocks.layout.operator))
    columns = spans(column_dim, limits.columns)
    rows = spans(row_dim, min(limits.rows, max(most_cells // len(columns), _KEPT)))

    others = [n for n in range(len(dims)) if n not in face]
    counts = [len(starts[n]) for n in others]
    affordable = most_cells // (len(rows) * len(columns))
    most = MOST_MATRICES if numbers else min(limits.sheets, affordable)
    total, sheets = math.prod(counts), []
    words = written(numbers.whole) if numbers else None
    for number in range(total if total <= most else min(most, 2) or 1):
        at = zip(others, np.unravel_index(number, counts) if others else (), strict=True)
        fixed = {n: _span(dims[n], starts[n], int(i)) for n, i in at}
        cells = {}
        for r, c in np.ndindex(len(rows), len(columns)):
            if (row := rows[r]) and (column := columns[c]):
                on_face = {row_dim: row, column_dim: column}
                box = [fixed.get(n) or on_face[n] for n in range(len(dims))]
                pieces = {n: span.piece for n, span in enumerate(box)}
                inside = tuple(slice(span.start, span.stop) for span in box)
                lines = [] if words is None else lines_of(np.asarray(words[inside]), limits.numbers)
                cells[r, c] = Tile(blocks.look(pieces), (), lines, blocks.label(pieces))
        grid = row_dim, column_dim, rows, columns, cells
        sheets.append(
            Sheet(_heading(dims, fixed), *grid, limits.has_every_index or None in columns)
        )
    return sheets, total - len(sheets)


def edge_indices(spans: Sequence[Span | None]) -> dict[int, str]:
    """Return the index at each edge, counted from the one before the first span."""
    present = ((n, span) for n, span in enumerate(spans) if span)
    return {n + side: str(at) for n, span in present for side, at in enumerate(span[:2])}


def _around_borders(dim: Dim, starts: Ints, most: int) -> list[int | None]:
    """Return at most `most` spans, such that the fused sections still show. None is a gap.

    Those are the first and the last span of each section, or else only the first. Of too many
    sections, the middle ones are left out.
    """
    firsts, last = [0, *np.searchsorted(starts, np.sort(dim.borders)).tolist()], len(starts) - 1
    kept = {*firsts, *(first - 1 for first in firsts[1:]), last}
    if len(kept) > most:
        kept = {*firsts[: most - 2], firsts[-1], last}
    chosen: list[int | None] = [0]
    for before, at in itertools.pairwise(sorted(kept)):
        chosen += [at] if at == before + 1 else [None, at]
    return chosen


def _starts(dim: Dim) -> Ints:
    return np.union1d(dim.runs[:, 0], dim.borders)


def _span(dim: Dim, starts: Ints, at: int) -> Span:
    start = int(starts[at])
    stop = int(starts[at + 1]) if at + 1 < len(starts) else dim.length
    piece = int(dim.runs[np.searchsorted(dim.runs[:, 0], start, "right") - 1, 1])
    return Span(start, stop, piece, start in dim.borders)


def _heading(dims: Sequence[Dim], fixed: dict[int, Span]) -> str:
    """Return the part of the tensor that a sheet shows, as an index."""
    index = [":"] * len(dims)
    for n, span in fixed.items():
        if span.stop - span.start == 1:
            index[n] = str(span.start)
        elif span.stop - span.start < dims[n].length:
            index[n] = f"{span.start}:{span.stop}"
    return f"[{', '.join(index)}]" if set(index) - {":"} else ""
