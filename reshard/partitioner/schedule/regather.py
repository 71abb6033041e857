"""Whether a gathered weight is kept until its next use, or gathered again then.

XLA merges two equal gathers, and may run one as early as it can. So each gather is made to wait for
the operand of the matmul before its own, which still lets it overlap with that matmul.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Iterator, Sequence

import attrs

from reshard.ir.dead_code import live_steps
from reshard.ir.graph import BARRIER, Graph, Op, Value
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.work import VIEWS, is_matmul
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import Compute, Copy, after_p
from reshard.rules.rule import Rule, Strategy

_LONGEST_PAUSE = 3
"""A copy is kept while no more matmuls than this run between two of its readers."""
_LEAST_BYTES = 1 << 16
"""A smaller copy is always kept."""
_REMADE = (VIEWS | {"convert_element_type"}) - {BARRIER}


class Retention(enum.IntEnum):
    """For how long gathered copies are kept. Each way holds less than the one before."""

    ALWAYS = enum.auto()
    BY_LAYER = enum.auto()
    """As `THROUGH_LOOPS`, but a copy made in a scan's turn or a remat is kept until that ends."""
    THROUGH_LOOPS = enum.auto()
    """A copy is kept for consecutive readers. What a loop reads is gathered once, before it."""
    BRIEFLY = enum.auto()


def is_gathered(produced: TensorSpec, copy: TensorSpec) -> bool:
    is_larger = copy.block_bytes > max(1.5 * produced.block_bytes, _LEAST_BYTES)
    return is_larger and not copy.geometry.partial_axes


def gathered_bytes(schedule: Schedule) -> int:
    """Return the size of all gathered copies, with those of a loop counted for one turn."""
    own = sum(m.target.block_bytes for m in schedule.moves if is_gathered(m.source, m.target))
    return own + sum(gathered_bytes(body) for c in schedule.computes for body in c.bodies)


def of_one_layer(graph: Graph, rows: Sequence[Value]) -> set[Value]:
    """Return some rows of stacks and what remats take in, with the views of those."""
    found = set(rows)
    for op in graph.ops:
        if op.name == BARRIER or (op.name in _REMADE and found.intersection(op.inputs)):
            found.update(op.outputs)
    return found


def gathering_again(
    computes: Sequence[Compute],
    producer_layout: Callable[[Value], TensorSpec | None],
    outputs: Sequence[Value],
) -> list[Compute]:
    """Return the ops of a graph such that each run of readers has gathered copies of its own.

    Args:
        home_of: Returns the layout in which a value is made, or None if it is to be left alone.
    """
    rewriter = _Rewriter(producer_layout)
    found = [new for compute in computes for new in rewriter.rewritten(compute)]
    # Only a view may have lost its readers, to the copies of it that were made again.
    others = (v for compute in found if compute not in rewriter.views for v in compute.op.outputs)
    needed = [*outputs, *others]
    return live_steps(found, needed, lambda compute: compute.op)


class _Rewriter:
    """A view of a gathered copy, such as its transpose, is made again with the copy."""

    def __init__(self, producer_layout: Callable[[Value], TensorSpec | None]) -> None:
        self._producer_layout, self._matmuls = producer_layout, 0
        self.views: set[Compute] = set()
        self._producers: dict[Value, Compute] = {}
        self._ages: collections.Counter[Value] = collections.Counter()
        self._current: dict[Copy, tuple[Value, int]] = {}
        self._anchor: Copy | None = None

    def rewritten(self, compute: Compute) -> Iterator[Compute]:
        op, gathered = compute.op, [*map(self._is_gathered, compute.operands)]
        self._ages.update(dict.fromkeys(op.outputs, len(self._ages) + 1))
        if op.name in _REMADE and gathered == [True] and not op.params.get("is_result"):
            self.views.add(compute)
            self._producers[op.outputs[0]] = compute
            yield compute
            return
        others = [copy for copy, is_so in zip(compute.operands, gathered, strict=True) if not is_so]
        usable = (copy for copy in others if copy[0].size and not copy[0].is_opaque)
        newest = max(usable, key=lambda copy: self._ages[copy[0]], default=None)
        added: list[Compute] = []
        if any(gathered) and not op.bodies and (anchor := self._anchor or newest):
            pairs = zip(compute.operands, gathered, strict=True)
            inputs = [self._fresh(c, anchor, op, added) if is_so else c[0] for c, is_so in pairs]
            names = dict(zip(op.inputs, inputs, strict=True))
            reduced_for = {names[value]: pin for value, pin in compute.reduced_for.items()}
            op = attrs.evolve(op, inputs=(*inputs,))
            compute = attrs.evolve(compute, op=op, reduced_for=reduced_for)
        yield from (*added, compute)
        if op.bodies:
            self._matmuls += _LONGEST_PAUSE + 1
            self._anchor = None
        elif is_matmul(op, compute.rule):
            self._matmuls += 1
            self._anchor = newest

    def _is_gathered(self, copy: Copy) -> bool:
        value, spec = copy
        if value in self._producers:
            return spec == self._producers[value].strategy.results[0]
        produced = self._producer_layout(value)
        return bool(produced and not produced.geometry.partial_axes and is_gathered(produced, spec))

    def _fresh(self, copy: Copy, anchor: Copy, reader: Op, added: list[Compute]) -> Value:
        """Return the value to read in place of a gathered one, and add the ops that make it."""
        value = copy[0]
        new, last_read = self._current.get(copy, (None, 0))
        if new is None or self._matmuls - last_read > _LONGEST_PAUSE:
            new = attrs.evolve(value)
            if view := self._producers.get(value):
                operand = self._fresh(view.operands[0], anchor, reader, added)
                op = attrs.evolve(view.op, inputs=(operand,), outputs=(new,))
                added.append(attrs.evolve(view, op=op))
            else:
                produced = self._producer_layout(value)
                assert produced is not None
                op = Op(after_p, {}, (value, anchor[0]), (new,), reader.source_info)
                added.append(Compute(op, Rule(), Strategy((produced, anchor[1]), (produced,))))
        self._current[copy] = new, self._matmuls
        return new
