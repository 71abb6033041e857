"""Pictures of plans: a tensor's layouts step by step, or the costliest tensors of a tree."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.drawing import svg, tensors
from reshard.drawing.model import DrawnStep, DrawnTensor, Totals
from reshard.drawing.owners import BlockOwners
from reshard.drawing.page import Picture
from reshard.drawing.sheets import Limits, face_of
from reshard.drawing.svg import Figure
from reshard.drawing.tables import Table
from reshard.drawing.text import clipped
from reshard.drawing.traffic import traffic_figure
from reshard.utils.units import counted, format_bytes, format_ratio, format_seconds

_FEW, _MANY = Limits(sheets=4, rows=12, columns=16), Limits(sheets=2, rows=4, columns=8)
_SHEET_SIZE, _BAR_WIDTH, _MOST_HOLE = (192, 104), 220, 48
_BLUE, _ORANGE, _GREEN, *_, _GREY = svg.COLOURS


def ranking(header: Sequence[str], rows: Sequence[tuple[Sequence[str], int]], most: int) -> Table:
    """Return the costliest rows, with those that differ only in their first cell as one.

    Each row comes with the bytes that it receives. The header's first word is the noun for a row.
    """
    alike: dict[tuple[tuple[str, ...], int], list[str]] = {}
    for (name, *cells), size in sorted(rows, key=lambda row: -row[1]):
        if size:
            alike.setdefault((tuple(cells), size), []).append(name)
    kinds = list(alike.items())
    top = [
        (names[0] + f" (+{len(names) - 1:,} alike)" * (len(names) > 1), *cells, format_bytes(size))
        for (cells, size), names in kinds[:most]
    ]
    notes = []
    if rest := [size for (_, size), names in kinds[most:] for _ in names]:
        notes.append(
            f"{counted(len(rest), f'other {header[0]}')}, {format_bytes(sum(rest))} in all"
        )
    if still := sum(not size for _, size in rows):
        notes.append(f"{counted(still, header[0])} with nothing to send")
    sizes = [size for (_, size), _ in kinds[:most]]
    return Table((*header, "received"), top, sizes, "; ".join(notes))


def move_picture(
    title: str, layouts: Sequence[DrawnTensor], steps: Sequence[DrawnStep], totals: Totals
) -> Picture:
    """Draw a move, given the tensor before the first step and after each one.

    The source and each step have a panel of their own, so that they can wrap on a narrow page.
    """
    face, blocks = face_of(layouts), [BlockOwners(tensor) for tensor in layouts]
    limits = _FEW if max(t.layout.grid.ids.size for t in layouts) <= 32 else _MANY
    drawn = [tensors.blocks_figure(b, face, limits, _SHEET_SIZE, svg.PHONE_WIDTH) for b in blocks]
    headings = [_heading("Source", "" if steps else "nothing to do", layouts[0])]
    for n, step in enumerate(steps, start=1):
        name = f"\N{RIGHTWARDS ARROW} {n}. {step.function}"
        headings.append(_heading(name, step.action, layouts[n]))
    tops = [svg.column(pair, 10) for pair in zip(_level(headings), drawn, strict=True)]
    summary = _headed("Totals, busiest device", svg.column(_totals_figures(totals), 12))
    costs = [summary, *map(_step_costs, steps)]
    panels = [svg.column(pair, 10) for pair in zip(_level(tops), costs, strict=True)]
    return Picture(title, panels, tensors.legend(blocks))


def tree_picture(title: str, totals: Totals, rankings: Sequence[Table]) -> Picture:
    names = "Bytes, busiest device", "Memory, busiest device", "Time"
    panels = list(map(_headed, names, _totals_figures(totals)))
    return Picture(title, panels, tables=[table for table in rankings if table.rows])


def memory_words(totals: Totals) -> list[str]:
    """Return what the peak is made of. The text and the picture both say this.

    >>> memory_words(Totals(0, 0, 0, 16, 32, 80, 0, 0))
    ['64 B data + 16 B likely scratch', '(at most 32 B scratch)']
    """
    data = format_bytes(totals.peak - totals.likely_scratch)
    likely, most = format_bytes(totals.likely_scratch), format_bytes(totals.most_scratch)
    if not totals.most_scratch:
        return [f"{data} data, no scratch"]
    if totals.likely_scratch == totals.most_scratch:
        return [f"{data} data", f"+ at most {most} scratch"]
    return [f"{data} data + {likely} likely scratch", f"(at most {most} scratch)"]


def _totals_figures(totals: Totals) -> list[Figure]:
    """Return bars for the bytes against their bound, a bar for the memory, and the time."""
    most, scratch = max(totals.received, totals.bound), totals.likely_scratch
    ratio = f" ({format_ratio(totals.received / totals.bound)} the bound)" if totals.bound else ""
    traffic = [
        svg.paragraph(f"received {format_bytes(totals.received)}{ratio}", size=svg.SMALL),
        _bar([(totals.received, _BLUE)], most),
        svg.label(f"lower bound {format_bytes(totals.bound)}", size=svg.SMALL),
        _bar([(totals.bound, _GREEN)], most),
    ]
    if totals.cross_host:
        crossing = f"between hosts {format_bytes(totals.cross_host)} in all"
        traffic.append(svg.label(crossing, size=svg.SMALL))
    memory = [
        svg.label(f"peak memory {format_bytes(totals.peak)}", size=svg.SMALL),
        _bar([(totals.peak - scratch, _GREY), (scratch, _ORANGE)], totals.peak),
        svg.paragraph(*memory_words(totals), size=svg.SMALL),
    ]
    times = [f"modelled time {format_seconds(totals.seconds)}"]
    if totals.limit_seconds:
        times.append(f"limit of the links {format_seconds(totals.limit_seconds)}")
    return [svg.column(traffic, 3), svg.column(memory, 3), svg.label(*times, size=svg.SMALL)]


def _headed(heading: str, body: Figure) -> Figure:
    return svg.column([svg.paragraph(heading, bold=True), body], 6)


def _heading(name: str, action: str, tensor: DrawnTensor) -> Figure:
    layout = tensor.layout
    where = f"{clipped(','.join(layout.placements), 60)} on {clipped(layout.grid.title, 60)}"
    parts = [
        svg.paragraph(clipped(name, 60), bold=True),
        svg.paragraph(clipped(action, 120), size=svg.SMALL),
        svg.paragraph(where),
    ]
    return svg.column(parts, 2)


def _step_costs(step: DrawnStep) -> Figure:
    cost = f"{format_bytes(step.received)} in {counted(step.rounds, 'round')}"
    return _headed(f"Receives {cost}" if step.rounds else "Local", traffic_figure(step))


def _level(figures: Sequence[Figure]) -> list[Figure]:
    """Make figures of about one height equal, so that what follows them lines up.

    A much lower one stays as it is: where panels wrap, it would only have a hole below it.
    """
    height = max(figure.height for figure in figures)
    return [f._replace(height=height) if height - f.height <= _MOST_HOLE else f for f in figures]


def _bar(parts: Sequence[tuple[int, str]], whole: int) -> Figure:
    x, drawn = 0.5, []
    for size, colour in parts:
        length = round(_BAR_WIDTH * size / max(whole, 1), 1)
        drawn.append(svg.tinted(svg.box(x, 0.5, length, 11), colour, 0.6))
        x += length
    return Figure(_BAR_WIDTH + 1, 12, "".join(drawn))
