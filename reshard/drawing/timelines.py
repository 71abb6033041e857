"""Lanes of spans along one clock, with memory under them, as a picture and as text.

Neither grows with the number of spans. Spans that are too short to draw one by one are drawn by
the share of the time that each kind takes.
"""

from __future__ import annotations

import collections
import itertools
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from reshard.drawing import svg
from reshard.drawing.page import Picture, to_html
from reshard.drawing.svg import Figure
from reshard.drawing.text import clipped, columns_of
from reshard.utils.units import format_bytes, format_seconds

TEXT_WIDTH = 100
_LONGEST_NAME = 16
_LANE, _TALL_CURVE, _GAP = 18, 54, 4
_THIN = 3
"""Spans of fewer pixels than this are summed up in columns of this width."""
_MOST_TALL_CURVES = 2
_TALL_ROWS = 4
_TICK_PIXELS, _TICK_CHARACTERS = 90, 14
_SLACK = 1e-6
"""The share of a column that is put down to rounding."""


class Span(NamedTuple):
    """What a lane does from one time to another. Its label is shown if there is room."""

    start: float
    end: float
    kind: str
    label: str = ""


class Lane(NamedTuple):
    """A row of spans that do not overlap. Where it has none, it is idle."""

    name: str
    spans: Sequence[Span]


class Curve(NamedTuple):
    """Memory over time. Each point is a time, and the bytes that are held from then on."""

    name: str
    points: Sequence[tuple[float, int]]

    @property
    def peak(self) -> int:
        return max((size for _, size in self.points), default=0)


@attrs.frozen(repr=False)
class Timeline:
    """What happens from time 0 on. It prints as text, and draws itself in a notebook.

    Attributes:
        kinds: Each kind of span, with the character that stands for it in text. They take the
            colours of `svg.COLOURS` in this order.
        curves: They share one scale, and the points of each are in the order of time.
        limit: The memory that there is. It is drawn if a curve reaches half of it.
        format_time: Writes a time, for a clock that does not count seconds.

    >>> first = Lane("stage 0", [Span(0, 1, "forward", "0"), Span(4, 6, "backward", "0")])
    >>> last = Lane("stage 1", [Span(1, 2, "forward", "0"), Span(2, 4, "backward", "0")])
    >>> kinds = {"forward": "F", "backward": "B"}
    >>> print(timeline_text(Timeline("One microbatch", [first, last], kinds), width=40))
    One microbatch
      stage 0 |F0FF            B0BBBBBB|
      stage 1 |    F0FFB0BBBBBB        |
               0                   5 s
      F forward, B backward
    """

    title: str
    lanes: Sequence[Lane]
    kinds: Mapping[str, str]
    curves: Sequence[Curve] = ()
    limit: int | None = None
    notes: Sequence[str] = ()
    format_time: Callable[[float], str] = format_seconds

    def __repr__(self) -> str:
        return timeline_text(self)

    def _repr_html_(self) -> str:
        return to_html(timeline_picture(self))


def timeline_picture(timeline: Timeline, width: int = svg.CELL_WIDTH) -> Picture:
    """Return a picture that is `width` pixels wide, for `to_html`, `to_page` or `to_svg`."""
    names, peaks = _names(timeline), [format_bytes(curve.peak) for curve in timeline.curves]
    left = svg.width_of(names, svg.SMALL) + 2 * _GAP
    right = svg.width_of(peaks, svg.SMALL) + _GAP
    length, end = max(width - left - right, _THIN) // _THIN * _THIN, _end(timeline)
    colours = dict(zip(timeline.kinds, itertools.cycle(svg.COLOURS)))
    rows = [_lane_figure(lane, colours, end, length) for lane in timeline.lanes]
    rows += [_curve_figure(curve, timeline, end, length) for curve in timeline.curves]
    named = [
        Figure(
            left + length + right,
            row.height,
            svg.text(0, row.height // 2, name, size=svg.SMALL) + row.at(left, 0),
        )
        for name, row in zip(names, rows, strict=True)
    ]
    axis = _axis_figure(timeline, end, length)
    panel = svg.column([*named, Figure(left + length, axis.height, axis.at(left, 0))], _GAP)
    legend = [_key(kind, _filled(svg.box(0, 1, 18, 12), colours[kind])) for kind in _used(timeline)]
    if limit := _shown_limit(timeline):
        line = svg.stroke("M0 7.5h18", dashed=True)
        legend.append(_key(f"limit of {format_bytes(limit)}", line))
    return Picture(timeline.title, [panel], legend, notes=timeline.notes)


def timeline_text(timeline: Timeline, width: int = TEXT_WIDTH) -> str:
    """Return the same as text, with rows of at most `width` characters."""
    names, end = _names(timeline), _end(timeline)
    left = max(map(columns_of, names), default=0)
    right = max((len(format_bytes(curve.peak)) + 1 for curve in timeline.curves), default=0)
    length = _even_length(timeline, end, max(width - left - right - len("   ||"), 1))
    blocks = [[f"|{_lane_text(lane, timeline.kinds, end, length)}|"] for lane in timeline.lanes]
    blocks += [_curve_text(curve, timeline, end, length) for curve in timeline.curves]
    lines = [timeline.title]
    for name, block in zip(names, blocks, strict=True):
        lines.append(f"  {name}{' ' * (left - columns_of(name))} {block[0]}")
        lines += [" " * (left + 3) + row for row in block[1:]]
    axis = ""
    for time, words in _ticks(timeline, end, length // _TICK_CHARACTERS + 1):
        place = round(time / end * length)
        if place + len(words) <= length + 1 and (not axis or place > len(axis)):
            axis = axis.ljust(place) + words
    lines.append(" " * (left + 4) + axis)
    notes = [", ".join(f"{timeline.kinds[kind]} {kind}" for kind in _used(timeline))]
    if len(timeline.curves) > _MOST_TALL_CURVES:
        notes.append(f"Memory is in ninths of {format_bytes(_top(timeline))}, rounded up.")
    if limit := _shown_limit(timeline):
        notes.append(f"The limit is {format_bytes(limit)}.")
    for note in (*notes, *timeline.notes):
        lines += textwrap.wrap(note, width, initial_indent="  ", subsequent_indent="  ")
    return "\n".join(lines)


# What both forms share.


def _spans(timeline: Timeline) -> Iterator[Span]:
    return (span for lane in timeline.lanes for span in lane.spans)


def _names(timeline: Timeline) -> list[str]:
    names = [lane.name for lane in timeline.lanes] + [curve.name for curve in timeline.curves]
    return [clipped(name, _LONGEST_NAME) for name in names]


def _end(timeline: Timeline) -> float:
    ends = (curve.points[-1][0] for curve in timeline.curves if curve.points)
    return max(itertools.chain((span.end for span in _spans(timeline)), ends), default=0) or 1


def _used(timeline: Timeline) -> list[str]:
    used = {span.kind for span in _spans(timeline) if span.end > span.start}
    return [kind for kind in timeline.kinds if kind in used]


def _shown_limit(timeline: Timeline) -> int:
    limit = timeline.limit or 0
    return limit if any(2 * curve.peak >= limit for curve in timeline.curves) else 0


def _top(timeline: Timeline) -> int:
    return max(1, _shown_limit(timeline), *(curve.peak for curve in timeline.curves))


def _ticks(timeline: Timeline, end: float, most: int) -> list[tuple[float, str]]:
    """Return round times in at most `most` steps, each with its words."""
    least = end / max(most, 1)
    power = 10 ** math.floor(math.log10(least))
    step = next(n * power for n in (1, 2, 5, 10) if n * power >= least * (1 - _SLACK))
    times = (n * step for n in range(1, int(end / step + _SLACK) + 1))
    return [(0, "0"), *((time, timeline.format_time(time)) for time in times)]


def _shares(spans: Iterable[Span], end: float, count: int) -> list[dict[str, float]]:
    """Return the share of each of `count` columns that each kind fills."""
    columns: list[dict[str, float]] = [{} for _ in range(count)]
    for span in spans:
        start, stop = span.start / end * count, span.end / end * count
        for number in range(max(int(start), 0), min(math.ceil(stop), count)):
            share = min(stop, number + 1) - max(start, number)
            columns[number][span.kind] = columns[number].get(span.kind, 0) + share
    return columns


def _levels(curve: Curve, end: float, count: int) -> list[int]:
    """Return the most that is held in each of `count` columns, however briefly."""
    levels = [0] * count
    for (start, size), (stop, _) in itertools.pairwise([*curve.points, (end, 0)]):
        first = min(int(start / end * count + _SLACK), count - 1)
        for number in range(first, max(math.ceil(stop / end * count - _SLACK), first + 1)):
            levels[number] = max(levels[number], size)
    return levels


# The picture.


def _filled(path: str, colour: str) -> str:
    return f'<path d="{path}" fill="{colour}" fill-opacity=".65"/>'


def _key(words: str, mark: str) -> Figure:
    label = svg.label(clipped(words, 40))
    return Figure(24 + label.width, label.height, mark + label.at(24, 0))


def _lane_figure(lane: Lane, colours: Mapping[str, str], end: float, length: int) -> Figure:
    boxes: dict[str, list[str]] = collections.defaultdict(list)
    thin, labels = [], []
    for span in lane.spans:
        x, width = span.start / end * length, (span.end - span.start) / end * length
        if width < _THIN:
            thin.append(span)
            continue
        # A hairline sets it apart from the next span.
        boxes[span.kind].append(svg.box(round(x, 1), 0, round(width - 0.6, 1), _LANE))
        label = clipped(span.label, 40)
        if label and svg.width_of([label], svg.SMALL) < width - 1:
            labels.append(svg.text(round(x + width / 2), _LANE // 2, label, "middle", svg.SMALL))
    stacks = (_stack(shares, colours) for shares in _shares(thin, end, length // _THIN))
    x = 0
    for stack, alike in itertools.groupby(stacks):
        width = _THIN * len([*alike])
        for kind, top, height in stack:
            boxes[kind].append(svg.box(x, top, width, height))
        x += width
    ground = f'<path d="{svg.box(0, 0, length, _LANE)}" opacity=".06"/>'
    fills = [_filled("".join(paths), colours[kind]) for kind, paths in boxes.items()]
    return Figure(length, _LANE, f'<g class="lane">{ground}{"".join(fills + labels)}</g>')


def _stack(shares: Mapping[str, float], kinds: Iterable[str]) -> list[tuple[str, float, float]]:
    """Return the top and the height of each kind in a column, from the bottom up."""
    stack, filled, bottom = [], 0.0, float(_LANE)
    for kind in kinds:
        filled += shares.get(kind, 0)
        if (top := max(_LANE - round(2 * filled * _LANE) / 2, 0)) < bottom:
            stack.append((kind, top, bottom - top))
            bottom = top
    return stack


def _curve_figure(curve: Curve, timeline: Timeline, end: float, length: int) -> Figure:
    height = _TALL_CURVE if len(timeline.curves) <= _MOST_TALL_CURVES else _LANE
    top = _top(timeline)

    def y_of(size: int) -> int:
        return height - round(size / top * height)

    runs = itertools.groupby(map(y_of, _levels(curve, end, length)))
    outline = "".join(f"V{y}h{len([*alike])}" for y, alike in runs)
    drawn = svg.tinted(f"M0 {height}{outline}V{height}z", svg.COLOURS[-1])
    if limit := _shown_limit(timeline):
        drawn += svg.stroke(f"M0 {y_of(limit) + 0.5}h{length}", dashed=True)
    y = min(max(y_of(curve.peak), svg.SMALL // 2), height - svg.SMALL // 2)
    drawn += svg.text(length + _GAP, y, format_bytes(curve.peak), size=svg.SMALL)
    return Figure(length, height, f'<g class="curve">{drawn}</g>')


def _axis_figure(timeline: Timeline, end: float, length: int) -> Figure:
    path, labels = f"M0 .5h{length}", []
    for time, words in _ticks(timeline, end, length // _TICK_PIXELS + 1):
        x = round(time / end * length)
        path += f"M{x} 0v4"
        fits = x + svg.width_of([words], svg.SMALL) / 2 <= length
        labels.append(svg.text(x, 11, words, "middle" if fits else "end", svg.SMALL))
    return Figure(length, 17, svg.stroke(path, 0.6) + "".join(labels))


# The text.


def _even_length(timeline: Timeline, end: float, most: int) -> int:
    """If all times are multiples of the shortest span, each such takes as many characters."""
    unit = min((s.end - s.start for s in _spans(timeline) if s.end > s.start), default=end)
    times = (time / unit for span in _spans(timeline) for time in (span.start, span.end))
    if end / unit > most + _SLACK or any(abs(time - round(time)) > _SLACK for time in times):
        return most
    return most - most % round(end / unit)


def _lane_text(lane: Lane, symbols: Mapping[str, str], end: float, length: int) -> str:
    """Of the kinds in a column, the one that is owed most is written. So none is always outdone."""
    owed: dict[str, float] = collections.defaultdict(float)
    row = []
    for shares in _shares(lane.spans, end, length):
        parts = [*((symbols[k], share) for k, share in shares.items())]
        parts.append((" ", 1 - sum(shares.values())))
        for symbol, share in parts:
            owed[symbol] += share
        row.append(max((s for s, share in parts if share > _SLACK), key=owed.__getitem__))
        owed[row[-1]] -= 1
    for span in (span for span in lane.spans if span.label):
        first, stop = round(span.start / end * length), round(span.end / end * length)
        if stop - first < 2:
            continue
        words = symbols[span.kind] + clipped(span.label, 40)
        if len(words) == columns_of(words) <= stop - first and words.isprintable():
            row[first : first + len(words)] = words
    return "".join(row)


def _curve_text(curve: Curve, timeline: Timeline, end: float, length: int) -> list[str]:
    """A few curves are bars of some rows, in which `.` is half a row. Many are a row of digits."""
    is_tall = len(timeline.curves) <= _MOST_TALL_CURVES
    steps, top = 2 * _TALL_ROWS if is_tall else 9, _top(timeline)
    heights = [math.ceil(size * steps / top) for size in _levels(curve, end, length)]
    rows = [
        "".join(" .:"[min(max(height - floor, 0), 2)] for height in heights)
        for floor in range(steps - 2, -1, -2)
    ]
    rows = [f"|{row}|" for row in (rows if is_tall else ["".join(map(str, heights))])]
    highest = next((n for n, row in enumerate(rows) if row.strip("| ")), -1)
    rows[highest] += f" {format_bytes(curve.peak)}"
    return rows
