"""The tables of an explanation, in which equal layers share a row."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from reshard.drawing.page import Picture
from reshard.drawing.tables import Table
from reshard.drawing.text import clipped
from reshard.layout.spec import TensorSpec
from reshard.partitioner.report.entries import (
    Entry,
    InnerCollective,
    InsertedMove,
    LiveValue,
    OffloadedValue,
    RecomputedOp,
)
from reshard.planner.axis_names import axes_in_words
from reshard.utils.units import counted, format_bytes, format_seconds, format_table

_SHOWN_VALUES, _SHOWN_PLACES, _SHOWN_OPS = 5, 10, 3
_LONGEST_SCOPE = 64
_NUMBER_IN_A_PATH = re.compile(r"(?<=[._])(?<!result\.)(\d+)\b")
_NUMBER_IN_A_SCOPE = re.compile(r"(\d+)\b")
_JOINED = {"scope": "line, scope", "collective": "move"}
"""In a picture, each of these columns joins the one before it, under this header."""

Item = TypeVar("Item")
Located = TypeVar("Located", bound=Entry)


class RankedTable(NamedTuple):
    """A table in which each row has a size, for sorting and for drawing a bar."""

    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[tuple[str, ...], float]]
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        return format_table(self._cells())

    def lines(self) -> list[str]:
        return [self.title, *[str(self)] * bool(self.rows), *(f"  {note}" for note in self.notes)]

    def picture(self) -> Picture:
        columns: list[tuple[str, ...]] = []
        for header, *cells in zip(*self._cells(), strict=True):
            if header in _JOINED:
                pairs = zip(columns.pop()[1:], cells, strict=True)
                header, cells = _JOINED[header], [f"{a} {b}".removesuffix(" -") for a, b in pairs]
            columns.append((header, *cells))
        headers, *rows = zip(*columns, strict=True)
        most = max((size for _, size in self.rows), default=0) or 1
        grid = Table(headers, rows, [round(100 * size / most) for _, size in self.rows])
        return Picture(self.title, tables=[grid] * bool(self.rows), notes=self.notes)

    def _cells(self) -> list[tuple[str, ...]]:
        """A function that has no scopes gets no column for them."""
        columns = zip(self.header, *(row for row, _ in self.rows), strict=True)
        kept = (c for c in columns if c[0] != "scope" or any(cell != "-" for cell in c[1:]))
        return [*zip(*kept, strict=True)]


def short(line: str) -> str:
    """Return "file:line:column (function)" without the folders and the enclosing functions."""
    return re.sub(r"\(.*<locals>\.", "(", os.path.basename(line)) or "-"


def table_of_moves(moves: Sequence[InsertedMove], inner: Sequence[InnerCollective]) -> RankedTable:
    rows = []

    def add(group: Sequence[InsertedMove | InnerCollective], *what: str) -> None:
        exposed = sum(one.exposed_seconds for one in group)
        totals = (
            str(sum(one.repeats for one in group)),
            format_bytes(sum(one.received_bytes for one in group)),
            format_seconds(sum(one.seconds for one in group)),
            format_seconds(exposed),
        )
        rows.append(((*_place(group), group[0].needed_by, *what, *totals), exposed))

    def kind_of(move: InsertedMove) -> Hashable:
        return move.needed_by, move.plan.source, move.plan.target, _any_layer(move.name)

    for group in _layers(moves, kind_of):
        plan = group[0].plan
        steps = [
            f"{edge.collective_name}({axes_in_words(edge, plan.target.process_mesh)})"
            for edge in plan.route.edges
            if edge.cost.rounds
        ]
        route = f"{plan.source.dist_attr} -> {plan.target.dist_attr}"
        add(group, _tensor(plan.source, [move.name for move in group]), route, " ".join(steps))
    for calls in _layers(inner, lambda call: (call.needed_by, call.collective, call.mesh_axes)):
        add(calls, "-", "inside the op", f"{calls[0].collective}({','.join(calls[0].mesh_axes)})")
    what = "needed by", "tensor", "move", "collective"
    header = "line", "scope", *what, "times", "received", "time", "exposed"
    return RankedTable("No communication", header, rows)


def table_of_arguments(arguments: Sequence[tuple[str, TensorSpec]]) -> RankedTable:
    rows = []
    for group in _grouped(arguments, lambda argument: (_any_layer(argument[0]), argument[1])):
        name, spec = _folded([path for path, _ in group], _NUMBER_IN_A_PATH), group[0][1]
        size = len(group) * spec.block_bytes
        row = name, _tensor(spec), str(spec.dist_attr), str(len(group)), format_bytes(size)
        rows.append((row, size))
    return RankedTable("", ("argument", "tensor", "layout", "count", "held"), rows)


def table_of_values(live: Sequence[LiveValue]) -> RankedTable:
    rows = []
    for group in _layers(live, lambda value: (value.spec, _any_layer(value.name))):
        spec, size = group[0].spec, sum(value.held_bytes for value in group)
        names = [value.name for value in group]
        what = (_tensor(spec, names), str(spec.dist_attr)) if spec else ("scratch", "-")
        rows.append(((*_place(group), *what, str(len(group)), format_bytes(size)), size))
    rows.sort(key=lambda row: -row[1])
    header = "line", "scope", "tensor", "layout", "count", "held"
    return RankedTable("", header, rows[:_SHOWN_VALUES])


def table_of_recomputed(ops: Sequence[RecomputedOp]) -> RankedTable:
    rows = []
    for group in _layers(ops, lambda one: one.by):
        seconds, count = sum(one.seconds for one in group), sum(one.repeats for one in group)
        cells = group[0].by, _slowest(group), str(count), format_seconds(seconds)
        rows.append(((*_place(group), *cells), seconds))
    count, seconds = sum(one.repeats for one in ops), sum(one.seconds for one in ops)
    title = f"Recomputed: {counted(count, 'op')}, in about {format_seconds(seconds)}"
    header = "line", "scope", "by", "ops", "count", "time"
    return _largest(RankedTable(title, header, rows), format_seconds)


def table_of_offloaded(values: Sequence[OffloadedValue]) -> RankedTable:
    rows = []
    for group in _layers(values, lambda value: (value.spec, _any_layer(value.name))):
        spec, size = group[0].spec, sum(value.offloaded_bytes for value in group)
        what = _tensor(spec, [value.name for value in group]), str(spec.dist_attr)
        count = sum(value.repeats for value in group)
        rows.append(((*_place(group), *what, str(count), format_bytes(size)), size))
    title = f"Offloaded to host memory: {format_bytes(sum(size for _, size in rows))} per device"
    header = "line", "scope", "tensor", "layout", "count", "offloaded"
    return _largest(RankedTable(title, header, rows), format_bytes)


def _largest(table: RankedTable, written: Callable[[float], str]) -> RankedTable:
    """Return the largest rows, with a note on what the others add up to."""
    rows = sorted(table.rows, key=lambda row: -row[1])
    rest = [size for _, size in rows[_SHOWN_PLACES:]]
    notes = [f"and {counted(len(rest), 'more row')}, with {written(sum(rest))}"] if rest else []
    return table._replace(rows=rows[:_SHOWN_PLACES], notes=notes)


def _slowest(ops: Sequence[RecomputedOp]) -> str:
    seconds: dict[str, float] = collections.defaultdict(float)
    for one in ops:
        seconds[one.op] += one.seconds
    names = sorted(seconds, key=lambda name: -seconds[name])
    rest = len(names) - _SHOWN_OPS
    return ", ".join(names[:_SHOWN_OPS]) + f" and {rest} more" * (rest > 0)


def _tensor(spec: TensorSpec, names: Sequence[str] = ("",)) -> str:
    return f"{spec.dtype}{list(spec.shape)} {_folded(names, _NUMBER_IN_A_PATH)}".strip()


def _place(group: Sequence[Entry]) -> tuple[str, str]:
    scope = _folded([entry.scope for entry in group], _NUMBER_IN_A_SCOPE)
    return short(group[0].line), clipped(scope, _LONGEST_SCOPE) or "-"


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> Iterable[list[Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def _layers(
    entries: Iterable[Located], kind_of: Callable[[Located], Hashable]
) -> Iterable[list[Located]]:
    """Group entries of one kind and line, whose scopes differ only in numbers, as layers do."""
    return _grouped(
        entries, lambda e: (e.line, _any_layer(e.scope, _NUMBER_IN_A_SCOPE), kind_of(e))
    )


def _any_layer(name: str, number: re.Pattern[str] = _NUMBER_IN_A_PATH) -> tuple[str, ...]:
    return tuple(number.split(name)[::2])


def _folded(names: Sequence[str], number: re.Pattern[str]) -> str:
    """Return names as one, with a star for each number in which they differ.

    >>> _folded(["block_0/Dense_1", "block_1/Dense_1"], _NUMBER_IN_A_SCOPE)
    'block_*/Dense_1'
    """
    parts = zip(*map(number.split, names), strict=True)
    return "".join(part[0] if len({*part}) == 1 else "*" for part in parts)
