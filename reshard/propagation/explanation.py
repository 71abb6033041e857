"""`Explanation`: the communication of a partitioned function, as data that prints and draws."""

from __future__ import annotations

import html
import os
from collections.abc import Mapping, Sequence

import attrs

from reshard.functions.edges import Edge
from reshard.options import Options
from reshard.planner.plan import TensorPlan
from reshard.planner.route import busiest_inbox
from reshard.planner.waves import form_waves
from reshard.propagation.graph import Op
from reshard.propagation.markers import pin_p
from reshard.propagation.partition import Partition
from reshard.propagation.passage import only_relabels
from reshard.propagation.rules.registry import has_rule
from reshard.propagation.schedule.schedule import Schedule
from reshard.propagation.schedule.steps import Compute, Move, communicates
from reshard.units import format_bytes, format_table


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
    """

    line: str
    needed_by: str
    plan: TensorPlan
    repeats: int
    requested: bool

    @property
    def received_bytes(self) -> int:
        return self.plan.received_bytes * self.repeats


@attrs.frozen(repr=False)
class Explanation:
    """What `spmd` adds to a function. A `while` counts one turn, and a `cond` every branch.

    Attributes:
        moves: The moves that communicate, in the order in which they run.
        local_moves: Those in which each device only slices or rearranges its own block.
        collectives: The name of each collective in the program, after moves are combined.
        replicated: The name and source line of each op that has no rule, and so runs replicated.
    """

    moves: tuple[InsertedMove, ...] = ()
    local_moves: tuple[InsertedMove, ...] = ()
    collectives: tuple[str, ...] = ()
    replicated: tuple[tuple[str, str], ...] = ()

    @property
    def received_bytes(self) -> int:
        """What the busiest device receives in one call."""
        return busiest_inbox(m.plan.route for m in self.moves for _ in range(m.repeats))

    def __repr__(self) -> str:
        rows = [row for row, _ in _rows(self.moves)]
        table = [format_table([_HEADER, *rows])] if rows else []
        return "\n".join([self._title(), *table, *(f"  {note}" for note in self._notes())])

    def _repr_html_(self) -> str:
        def cells(tag: str, row: Sequence[str]) -> str:
            style = "text-align:left;padding:2px 8px;white-space:nowrap"
            return "".join(f'<{tag} style="{style}">{html.escape(text)}</{tag}>' for text in row)

        rows = _rows(self.moves)
        most = max((size for _, size in rows), default=0) or 1
        lines = [
            f'<tr>{cells("td", row)}<td style="width:120px"><div style="height:0.8em;opacity:0.5;'
            f'background:currentColor;width:{max(120 * size // most, 1)}px"></div></td></tr>'
            for row, size in rows
        ]
        table = f"<table><tr>{cells('th', (*_HEADER, ''))}</tr>{''.join(lines)}</table>"
        notes = "".join(f"<div>{html.escape(note)}</div>" for note in self._notes())
        return f"<div><b>{html.escape(self._title())}</b>{table if rows else ''}{notes}</div>"

    def _title(self) -> str:
        if not self.moves:
            return "No communication"
        counts = (len(self.moves), "move"), (len(self.collectives), "collective")
        words = " in ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)
        return f"{words}, {format_bytes(self.received_bytes)} received per device"

    def _notes(self) -> list[str]:
        notes = [f"no rule, runs replicated: {n} at {_short(at)}" for n, at in self.replicated]
        return notes + ([f"local moves: {len(self.local_moves)}"] if self.local_moves else [])


_HEADER = ("line", "needed by", "tensor", "move", "collective", "times", "received")


def _short(line: str) -> str:
    return os.path.basename(line) or "-"


def _rows(moves: Sequence[InsertedMove]) -> list[tuple[tuple[str, ...], int]]:
    """Return a row and its bytes for each kind of move. A model's layers share their rows."""
    alike: dict[tuple[str, ...], list[InsertedMove]] = {}
    for move in moves:
        source, target = move.plan.source, move.plan.target
        steps = [f"{s.collective}({','.join(s.mesh_axes)})" for s in move.plan.steps if s.rounds]
        tensor = f"{source.dtype}{list(source.shape)}"
        route = f"{source.dist_attr} -> {target.dist_attr}"
        key = _short(move.line), move.needed_by, tensor, route, " ".join(steps)
        alike.setdefault(key, []).append(move)
    totals = [
        (sum(m.repeats for m in ms), sum(m.received_bytes for m in ms)) for ms in alike.values()
    ]
    return [
        ((*key, str(times), format_bytes(size)), size)
        for key, (times, size) in zip(alike, totals, strict=True)
    ]


def _collectives(edge: Edge) -> list[str]:
    """An exchange is one step of a plan, but a `ppermute` for each of its rounds."""
    name, rounds = edge.collective_name, edge.cost.rounds
    return [name] * (rounds if name == "ppermute" else bool(rounds))


def explained(partition: Partition, options: Options) -> Explanation:
    """Return the report of a whole program, and of the moves to its mesh and from it."""
    moves: list[InsertedMove] = []
    local: list[InsertedMove] = []
    collectives: list[str] = []
    replicated: dict[tuple[str, str], None] = {}

    def add_collectives(together: Sequence[Move]) -> None:
        for _, wave in form_waves([move.plan(options).route for move in together], options):
            for _, first in (stage.members[0] for stage in wave.stages):
                collectives.extend(_collectives(first))

    def add_passage(passage: Mapping[int, Move], name: str) -> None:
        real = [move for move in passage.values() if not only_relabels(move.source, move.target)]
        for plan in (move.plan(options) for move in real):
            inserted = InsertedMove("", name, plan, 1, requested=name == "result")
            (moves if communicates(plan) else local).append(inserted)
        add_collectives(real)

    def walk(schedule: Schedule, around: Op | None, repeats: int) -> None:
        makers = {value: c.op for c in schedule.computes for value in c.op.outputs}

        def described(move: Move) -> InsertedMove:
            op = move.reader or around
            requested = op is None or op.primitive is pin_p
            name = "result" if op is None or op.params.get("is_result") else op.name
            op = makers.get(move.value, op) if name == "result" else op
            line = op.source if op else ""
            return InsertedMove(line, name, move.plan(options), repeats, requested)

        for step in schedule.steps:
            if isinstance(step, Compute):
                op = step.op
                if not (has_rule(op) or op.bodies or op.keeps_layouts or op.primitive is pin_p):
                    replicated[op.name, op.source] = None
                for body in step.bodies:
                    walk(body, op, repeats * op.turns)
            elif communicates(step[0].plan(options)):
                moves.extend(map(described, step))
                add_collectives(step)
            elif step[0].value.constant is None:
                local.extend(map(described, step))

    add_passage(partition.arrivals, "argument")
    walk(partition.schedule, None, 1)
    add_passage(partition.departures, "result")
    return Explanation(tuple(moves), tuple(local), tuple(collectives), tuple(replicated))


def check_all_requested(explanation: Explanation) -> None:
    if unasked := [move for move in explanation.moves if not move.requested]:
        table = format_table([_HEADER, *(row for row, _ in _rows(unasked))])
        raise ValueError(
            f"strict=True, but the function needs communication that was not asked for:\n{table}\n"
            "Ask for each move with reshard.constrain or out_attrs, or lay the inputs out to fit."
        )
