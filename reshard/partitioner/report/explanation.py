"""`Explanation`: what a partitioned function moves, holds and computes, as data that prints."""

from __future__ import annotations

from typing import Any

import attrs

from reshard.drawing.page import to_html
from reshard.drawing.timelines import Timeline, timeline_picture
from reshard.layout.mesh import describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.report.deferred import Deferred
from reshard.partitioner.report.entries import (
    InnerCollective,
    InsertedMove,
    LiveValue,
    OffloadedValue,
    RecomputedOp,
    SearchSummary,
    as_data,
)
from reshard.partitioner.report.tables import (
    RankedTable,
    short,
    table_of_arguments,
    table_of_moves,
    table_of_offloaded,
    table_of_recomputed,
    table_of_values,
)
from reshard.planner.route import busiest_inbox
from reshard.utils.units import counted, format_bytes, format_flops, format_seconds

__all__ = ["Explanation", "SearchSummary", "check_all_requested", "table_of_values"]

_ON_TIMES = "Times are modelled. The exposed part is that which no computing hides."
_AS_THEY_ARE = """
    seconds compute_seconds flops received_bytes peak_bytes memory_bytes choice collectives moves
    local_moves inner_collectives recomputed offloaded live
"""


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
    _recomputed: Deferred[tuple[RecomputedOp, ...]] = attrs.field(default=Deferred(tuple), eq=False)
    _offloaded: Deferred[tuple[OffloadedValue, ...]] = attrs.field(
        default=Deferred(tuple), eq=False
    )
    _timeline: Deferred[Timeline] = attrs.field(
        default=Deferred(lambda: Timeline("Nothing runs", (), {})), eq=False
    )

    @property
    def recomputed(self) -> tuple[RecomputedOp, ...]:
        """The ops of the forward pass that run again in the backward pass."""
        return self._recomputed.get()

    @property
    def offloaded(self) -> tuple[OffloadedValue, ...]:
        """The values that are put into host memory."""
        return self._offloaded.get()

    @property
    def timeline(self) -> Timeline:
        """The call over its modelled time, with memory under it. It prints, and draws itself."""
        return attrs.evolve(self._timeline.get(), limit=self.memory_bytes)

    @property
    def received_bytes(self) -> int:
        """What the busiest device receives in one call."""
        moved = busiest_inbox(m.plan.route for m in self.moves for _ in range(m.repeats))
        return moved + sum(inner.received_bytes for inner in self.inner_collectives)

    def to_dict(self) -> dict[str, Any]:
        """Return all but the timeline as plain data, ready for JSON."""
        return {name: as_data(getattr(self, name)) for name in _AS_THEY_ARE.split()} | {
            "arguments": [{"name": name, "spec": as_data(spec)} for name, spec in self.arguments],
            "replicated": [{"op": name, "line": line} for name, line in self.replicated],
        }

    def __repr__(self) -> str:
        lines = [line for table in self._tables() for line in table.lines()]
        return "\n".join([*lines, str(self.timeline)] if self.seconds else lines)

    def _repr_html_(self) -> str:
        pictures = [table.picture() for table in self._tables()]
        pictures += [timeline_picture(self.timeline)] if self.seconds else []
        return f"<div>{''.join(map(to_html, pictures))}</div>"

    def _tables(self) -> list[RankedTable]:
        moves = table_of_moves(self.moves, self.inner_collectives)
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
        tables += [table_of_recomputed(self.recomputed)] if self.recomputed else []
        tables += [table_of_offloaded(self.offloaded)] if self.offloaded else []
        tables += [table_of_values(self.live)._replace(title=title)] * bool(self.live)
        if choice := self.choice:
            parts = f", in {choice.microbatches} microbatches" * (choice.microbatches > 1)
            ending = " The time limit ended the search." * choice.is_out_of_time
            title = (
                f"Layouts on the mesh {describe_mesh(choice.mesh)}{parts}, within {memory} per "
                f"device.{ending} The gap to the solver's bound is {choice.gap:.1%}."
            )
            tables.insert(0, table_of_arguments(self.arguments)._replace(title=title))
        return tables

    def _notes(self) -> list[str]:
        notes = [f"no rule, runs replicated: {n} at {short(at)}" for n, at in self.replicated]
        notes += [_ON_TIMES] * bool(self.moves or self.inner_collectives)
        return notes + ([f"local moves: {len(self.local_moves)}"] if self.local_moves else [])


def check_all_requested(explanation: Explanation) -> None:
    moves = [move for move in explanation.moves if not move.requested]
    inner = [call for call in explanation.inner_collectives if not call.requested]
    if moves or inner:
        raise ValueError(
            "strict=True, but the function needs communication that was not asked for:\n"
            f"{table_of_moves(moves, inner)}\n"
            "Ask for each move with reshard.constrain or out_attrs, or lay the inputs out to fit."
        )
