"""Pictures of plans: a tensor's layouts step by step, or the costliest tensors of a tree."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from reshard.drawing import svg, tensors
from reshard.drawing.elision import clipped
from reshard.drawing.holdings import Blocks
from reshard.drawing.model import Step, Tensor, Totals
from reshard.drawing.page import Picture, Table
from reshard.drawing.sheets import Limits, face_of
from reshard.drawing.svg import Figure
from reshard.drawing.traffic import traffic_figure
from reshard.units import counted, format_bytes, format_seconds

_FEW, _MANY = Limits(sheets=4, rows=12, characters=72), Limits(sheets=2, rows=4, characters=56)
_PAGE_WIDTH, _BAR_WIDTH = 940, 220
_BLUE, _ORANGE, _GREEN, *_, _GREY = svg.COLOURS


class Ranking(NamedTuple):
    """The rows of a table that receive the most, each with its bytes, and a word on the rest."""

    header: Sequence[str]
    rows: Sequence[tuple[Sequence[str], int]]
    rest: str


def ranking(header: Sequence[str], rows: Sequence[tuple[Sequence[str], int]], most: int) -> Ranking:
    """Return the costliest rows, with those that differ only in their first cell as one.

    The first word of the header is the noun for a row.
    """
    alike: dict[tuple[tuple[str, ...], int], list[str]] = {}
    for (name, *cells), size in sorted(rows, key=lambda row: -row[1]):
        if size:
            alike.setdefault((tuple(cells), size), []).append(name)
    kinds = list(alike.items())
    top = [
        ((names[0] + f" (+{len(names) - 1:,} alike)" * (len(names) > 1), *cells), size)
        for (cells, size), names in kinds[:most]
    ]
    notes = []
    if rest := [size for (_, size), names in kinds[most:] for _ in names]:
        notes.append(
            f"{counted(len(rest), f'other {header[0]}')}, {format_bytes(sum(rest))} in all"
        )
    if still := sum(not size for _, size in rows):
        notes.append(f"{counted(still, header[0])} with nothing to send")
    return Ranking(header, top, "; ".join(notes))


def move_picture(
    title: str, layouts: Sequence[Tensor], steps: Sequence[Step], totals: Totals
) -> Picture:
    """Draw a move, given the tensor before the first step and after each one.

    The steps run from left to right if they fit across a page, and otherwise down it.
    """
    face, blocks = face_of(layouts), [Blocks(tensor) for tensor in layouts]
    limits = _FEW if max(t.layout.grid.ids.size for t in layouts) <= 32 else _MANY
    drawn = [tensors.blocks_figure(each, face, limits, (216, 104), 380) for each in blocks]
    costs = [totals_figure(totals, beside=False), *map(_step_costs, steps)]

    def headed(arrow: str) -> list[Figure]:
        headings = [_heading("Source", "" if steps else "nothing to do", layouts[0])]
        for n, step in enumerate(steps, start=1):
            action = f"{step.collective} on {','.join(step.axes)}" if step.axes else step.collective
            headings.append(_heading(f"{arrow} {n}. {step.function}", action, layouts[n]))
        return [svg.column(pair, 10) for pair in zip(_level(headings), drawn, strict=True)]

    tops = _level(headed("\N{RIGHTWARDS ARROW}"))
    panels = [svg.column(pair, 10) for pair in zip(tops, costs, strict=True)]
    if svg.row(panels, 28).width > _PAGE_WIDTH:
        lefts = headed("\N{DOWNWARDS ARROW}")
        width = max(left.width for left in lefts)
        pairs = zip((left._replace(width=width) for left in lefts), costs, strict=True)
        panels = [svg.column([svg.row(pair, 28) for pair in pairs], 22)]
    return Picture(title, panels, tensors.legend(blocks))


def tree_picture(title: str, totals: Totals, rankings: Sequence[Ranking]) -> Picture:
    tables = [_ranked(each) for each in rankings if each.rows]
    return Picture(title, [totals_figure(totals, beside=True)], tables=tables)


def totals_figure(totals: Totals, beside: bool) -> Figure:
    """Return bars for the bytes against their bound and for the memory, with the time."""
    most = max(totals.received, totals.bound)
    ratio = f" ({totals.received / totals.bound:.2f}x the bound)" if totals.bound else ""
    held, scratch = totals.peak - totals.scratch, format_bytes(totals.scratch)
    traffic = [
        svg.label(f"received {format_bytes(totals.received)}{ratio}", size=svg.SMALL),
        _bar([(totals.received, _BLUE)], most),
        svg.label(f"lower bound {format_bytes(totals.bound)}", size=svg.SMALL),
        _bar([(totals.bound, _GREEN)], most),
    ]
    memory = [
        svg.label(f"peak memory {format_bytes(totals.peak)}", size=svg.SMALL),
        _bar([(held, _GREY), (totals.scratch, _ORANGE)], totals.peak),
        svg.label(f"{format_bytes(held)} data + {scratch} scratch", size=svg.SMALL),
    ]
    notes = [f"modelled time {format_seconds(totals.seconds)}"]
    if totals.limit_seconds:
        notes.append(f"limit of the links {format_seconds(totals.limit_seconds)}")
    if totals.cross_host:
        notes.append(f"between hosts {format_bytes(totals.cross_host)} in all")
    parts = [svg.column(traffic, 3), svg.column(memory, 3), svg.label(*notes, size=svg.SMALL)]
    body = svg.row(parts, 28) if beside else svg.column(parts, 12)
    return svg.column([svg.label("Totals, busiest device", bold=True), body], 6)


def _heading(name: str, action: str, tensor: Tensor) -> Figure:
    layout = tensor.layout
    lines = textwrap.wrap(clipped(action, 120), 42) or [""]
    where = f"{clipped(','.join(layout.placements), 60)} on {clipped(layout.grid.title, 60)}"
    parts = [
        svg.label(clipped(name, 40), bold=True),
        svg.label(*lines, size=svg.SMALL),
        svg.label(*textwrap.wrap(where, 38)),
    ]
    return svg.column(parts, 2)


def _step_costs(step: Step) -> Figure:
    cost = f"{format_bytes(step.received)} in {counted(step.rounds, 'round')}"
    heading = svg.label(f"Receives {cost}" if step.rounds else "Local", bold=True)
    return svg.column([heading, traffic_figure(step)], 6)


def _level(figures: Sequence[Figure]) -> list[Figure]:
    height = max(figure.height for figure in figures)
    return [figure._replace(height=height) for figure in figures]


def _bar(parts: Sequence[tuple[int, str]], whole: int, width: int = _BAR_WIDTH) -> Figure:
    x, drawn = 0.5, []
    for size, colour in parts:
        length = round(width * size / max(whole, 1), 1)
        drawn.append(svg.tinted(svg.box(x, 0.5, length, 11), colour, 0.6))
        x += length
    return Figure(width + 1, 12, "".join(drawn))


def _ranked(ranking: Ranking) -> Table:
    most = ranking.rows[0][1]
    rows: list[Sequence[str | Figure]] = [(*ranking.header, "received", "")]
    rows += [
        (*cells, format_bytes(size), _bar([(size, _BLUE)], most, 90))
        for cells, size in ranking.rows
    ]
    return [*rows, [ranking.rest]] if ranking.rest else rows
