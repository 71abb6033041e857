"""`Explanation`: what a partitioned function moves, holds and computes, as data that prints."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import attrs

from reshard.drawing.page import Picture, to_html
from reshard.drawing.tables import Table
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.planner.axis_names import axes_in_words
from reshard.planner.plan import TensorPlan
from reshard.planner.route import busiest_inbox
from reshard.utils.units import counted, format_bytes, format_flops, format_seconds, format_table

_SHOWN_VALUES = 5
_LAYER_NUMBER = re.compile(r"(?<=[._])(?<!result\.)\d+\b")


@attrs.frozen
class InsertedMove:
    """One move of a partitioned function.

    Attributes:
        line: The source line that needs it, as "file:line:column (function)".
        needed_by: The primitive there; "constrain", "result" for what is returned, or "argument"
            for what lies on another mesh than the program runs on.
        plan: The planner's plan, with the source and the target.
        repeats: How often it runs, which inside a `scan` is more than once.
        requested: Whether `constrain` or `out_attrs` asked for it.
        name: The path of the argument that moves, or "for" and that of a result, or nothing.
    """

    line: str
    needed_by: str
    plan: TensorPlan
    repeats: int
    requested: bool
    name: str = ""

    @property
    def received_bytes(self) -> int:
        return self.plan.received_bytes * self.repeats


@attrs.frozen
class InnerCollective:
    """A collective inside an op, such as per-device code or a convolution that exchanges halos.

    Attributes:
        received_bytes: What the busiest device receives, over all repeats.
    """

    line: str
    needed_by: str
    collective: str
    mesh_axes: tuple[str, ...]
    repeats: int
    received_bytes: int
    requested: bool


@attrs.frozen
class LiveValue:
    """Something that a device holds at the peak. Without a spec, it is the scratch of a step."""

    name: str
    line: str
    spec: TensorSpec | None
    held_bytes: int


class SearchSummary(NamedTuple):
    """What `auto_parallel` adds: its mesh, and by what share a better plan is not ruled out."""

    mesh: ProcessMesh
    gap: float


class _RankedTable(NamedTuple):
    """A table in which each row has a size in bytes, for sorting and for drawing a bar."""

    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[tuple[str, ...], int]]
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        return format_table([self.header, *(row for row, _ in self.rows)])

    def lines(self) -> list[str]:
        return [self.title, *[str(self)] * bool(self.rows), *(f"  {note}" for note in self.notes)]

    def picture(self) -> Picture:
        grid = Table(self.header, [row for row, _ in self.rows], [size for _, size in self.rows])
        return Picture(self.title, tables=[grid] * bool(self.rows), notes=self.notes)


@attrs.frozen(repr=False)
class Explanation:
    """What a function does on its busiest device. A `while` counts one turn, a `cond` every branch.

    Attributes:
        moves: The moves that communicate, in the order in which they run.
        local_moves: Those in which each device only slices or rearranges its own block.
        collectives: The name of each collective in the program, after moves are combined.
        replicated: The name and source line of each op that has no rule, and so runs replicated.
        inner_collectives: Those of the collectives that belong to an op, and not to a move.
        arguments: The path and the spec of each.
        peak_bytes: Arguments, results and temporaries at their most, less what is donated.
        live: What is held then, the largest first.
        memory_bytes: The memory that the machine has.
        flops: The floating-point operations of a call.
        seconds: Its modelled time: computing, and the communicating that is not hidden behind it.
        compute_seconds: The part of that which is computing.
        choice: What is known of layouts that `auto_parallel` chose.
    """

    moves: tuple[InsertedMove, ...] = ()
    local_moves: tuple[InsertedMove, ...] = ()
    collectives: tuple[str, ...] = ()
    replicated: tuple[tuple[str, str], ...] = ()
    inner_collectives: tuple[InnerCollective, ...] = ()
    arguments: tuple[tuple[str, TensorSpec], ...] = ()
    peak_bytes: int = 0
    live: tuple[LiveValue, ...] = ()
    memory_bytes: int = 0
    flops: int = 0
    seconds: float = 0
    compute_seconds: float = 0
    choice: SearchSummary | None = None

    @property
    def received_bytes(self) -> int:
        """What the busiest device receives in one call."""
        moved = busiest_inbox(m.plan.route for m in self.moves for _ in range(m.repeats))
        return moved + sum(inner.received_bytes for inner in self.inner_collectives)

    def __repr__(self) -> str:
        return "\n".join(line for table in self._tables() for line in table.lines())

    def _repr_html_(self) -> str:
        return f"<div>{''.join(to_html(table.picture()) for table in self._tables())}</div>"

    def _tables(self) -> list[_RankedTable]:
        moves = _table_of_moves(self.moves, self.inner_collectives)
        if moves.rows:
            words = [counted(len(self.moves), "move")] if self.moves else []
            counts = " in ".join([*words, counted(len(self.collectives), "collective")])
            size = format_bytes(self.received_bytes)
            moves = moves._replace(title=f"{counts}, {size} received per device")
        peak, memory = format_bytes(self.peak_bytes), format_bytes(self.memory_bytes)
        excess = f", which exceeds the machine's {memory}" * (self.peak_bytes > self.memory_bytes)
        title = (
            f"{format_flops(self.flops)} per device. A call takes about "
            f"{format_seconds(self.seconds)}, of which {format_seconds(self.compute_seconds)} is "
            f"computing.\nPeak memory is {peak} per device{excess}. The most is held by:"
        )
        tables = [moves._replace(notes=self._notes())]
        tables += [table_of_values(self.live)._replace(title=title)] * bool(self.live)
        if self.choice:
            title = (
                f"Layouts on the mesh {describe_mesh(self.choice.mesh)}, within {memory} per "
                f"device. The gap to the solver's bound is {self.choice.gap:.1%}."
            )
            tables.insert(0, _table_of_arguments(self.arguments)._replace(title=title))
        return tables

    def _notes(self) -> list[str]:
        notes = [f"no rule, runs replicated: {n} at {_short(at)}" for n, at in self.replicated]
        return notes + ([f"local moves: {len(self.local_moves)}"] if self.local_moves else [])


def check_all_requested(explanation: Explanation) -> None:
    moves = [move for move in explanation.moves if not move.requested]
    inner = [call for call in explanation.inner_collectives if not call.requested]
    if moves or inner:
        raise ValueError(
            "strict=True, but the function needs communication that was not asked for:\n"
            f"{_table_of_moves(moves, inner)}\n"
            "Ask for each move with reshard.constrain or out_attrs, or lay the inputs out to fit."
        )


def _short(line: str) -> str:
    """Return "file:line:column (function)" without the folders and the enclosing functions."""
    return re.sub(r"\(.*<locals>\.", "(", os.path.basename(line)) or "-"


def _kind(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


Item = TypeVar("Item")


def _folded(rows: Iterable[tuple[Hashable, str, Item]]) -> list[tuple[str, list[Item]]]:
    """Group items whose keys are equal and whose names differ only in a number, as layers do."""
    groups: dict[tuple[Hashable, str], tuple[str, list[Item]]] = {}
    for key, name, item in rows:
        pattern = _LAYER_NUMBER.sub("*", name)
        known, items = groups.get((key, pattern), (name, []))
        items.append(item)
        groups[key, pattern] = name if name == known else pattern, items
    return [*groups.values()]


def _table_of_moves(
    moves: Sequence[InsertedMove], inner: Sequence[InnerCollective]
) -> _RankedTable:
    totals: dict[tuple[str, ...], tuple[int, int]] = {}

    def add(row: tuple[str, ...], item: InsertedMove | InnerCollective) -> None:
        times, size = totals.get(key := (_short(item.line), item.needed_by, *row), (0, 0))
        totals[key] = times + item.repeats, size + item.received_bytes

    for name, group in _folded(((m.line, m.plan.source, m.plan.target), m.name, m) for m in moves):
        plan = group[0].plan
        steps = [
            f"{edge.collective_name}({axes_in_words(edge, plan.target.process_mesh)})"
            for edge in plan.route.edges
            if edge.cost.rounds
        ]
        route = f"{plan.source.dist_attr} -> {plan.target.dist_attr}"
        for move in group:
            add((f"{_kind(plan.source)} {name}".strip(), route, " ".join(steps)), move)
    for call in inner:
        add(("-", "inside the op", f"{call.collective}({','.join(call.mesh_axes)})"), call)
    return _RankedTable(
        "No communication",
        ("line", "needed by", "tensor", "move", "collective", "times", "received"),
        [((*key, str(times), format_bytes(size)), size) for key, (times, size) in totals.items()],
    )


def _table_of_arguments(arguments: Sequence[tuple[str, TensorSpec]]) -> _RankedTable:
    rows = []
    for name, specs in _folded((spec, path, spec) for path, spec in arguments):
        spec, size = specs[0], len(specs) * specs[0].block_bytes
        row = name, _kind(spec), str(spec.dist_attr), str(len(specs)), format_bytes(size)
        rows.append((row, size))
    return _RankedTable("", ("argument", "tensor", "layout", "count", "held"), rows)


def table_of_values(live: Sequence[LiveValue]) -> _RankedTable:
    rows = []
    for name, group in _folded(((value.line, value.spec), value.name, value) for value in live):
        spec, size = group[0].spec, sum(value.held_bytes for value in group)
        tensor, layout = (
            (f"{_kind(spec)} {name}", str(spec.dist_attr)) if spec else ("scratch", "-")
        )
        row = _short(group[0].line), tensor.strip(), layout, str(len(group)), format_bytes(size)
        rows.append((row, size))
    rows.sort(key=lambda row: -row[1])
    return _RankedTable("", ("line", "tensor", "layout", "count", "held"), rows[:_SHOWN_VALUES])
