"""`Ladder`: the ways to recompute in one graph, from nothing to as much as saves memory.

Each level changes one segment. The steps come in the order of the time that they cost for a byte.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reshard.hardware.machine import chip_of, stream_rate
from reshard.ir.graph import Op, Value
from reshard.partitioner.memory.fusion import HASHES
from reshard.partitioner.problem.cost_model import PER_SECOND
from reshard.partitioner.problem.work import calls_of, is_matmul, work_seconds
from reshard.partitioner.recompute.min_cut import Cut, Network, best_cuts
from reshard.partitioner.recompute.rewriting import Recomputation
from reshard.partitioner.recompute.segments import Segment, can_be_repeated, loop_pairs
from reshard.partitioner.schedule.laid_graph import LaidGraph

_FUSED = 1 / 4
"""On an accelerator, an elementwise op adds this share of a pass to the kernel that it is in."""
_PASSES_OF_A_STACK = 3
"""A stack is filled with zeros, then written, and read again."""
_PASSES_OF_A_HASH = 16
_LEAST_OFFLOADED = 1 << 20


class _Step(NamedTuple):
    """A segment goes on to its next cut, or else offloads some values."""

    segment: int
    cut: Cut
    offloaded: tuple[Value, ...]
    saved: float
    seconds: float


class Ladder:
    """Level 0 recomputes nothing.

    Attributes:
        sizes: For each level, the bytes of its residuals beyond those of `last_on_device`.
        seconds: The time that it adds. That is below 0 where keeping a value costs more.
        quickest, last_on_device: The level that adds the least, and the last before any offloads.
    """

    def __init__(self, laid: LaidGraph, segments: Sequence[Segment]) -> None:
        self._laid, self._machine = laid, laid.cost_model.options.machine
        self._segments = segments
        self._values = [_values_of(segment) for segment in self._segments]
        numbers = range(len(self._segments))
        steps = [*heapq.merge(*map(self._steps_of, numbers), key=lambda s: s.seconds / s.saved)]
        on_device = [step for step in steps if not step.offloaded]
        self._steps = [*on_device, *(step for step in steps if step.offloaded)]
        self.last_on_device, self.last = len(on_device), len(steps)
        total = sum(step.saved for step in on_device)
        self.sizes = [*itertools.accumulate((-s.saved for s in self._steps), initial=total)]
        self.seconds = [*itertools.accumulate((s.seconds for s in self._steps), initial=0.0)]
        self.quickest = self.seconds.index(min(self.seconds))

    def at(self, level: int) -> Recomputation:
        cuts = {step.segment: step.cut for step in self._steps[:level]}
        groups = (
            tuple(self._segments[number].ops[op].outputs[0] for op in cut.ops)
            for number, cut in sorted(cuts.items())
        )
        offloaded = (value for step in self._steps[:level] for value in step.offloaded)
        return Recomputation(tuple(filter(None, groups)), frozenset(offloaded))

    def level_for(self, size: float) -> int:
        """Return the quickest level that has no more than this size, or else the last."""
        levels = range(self.quickest, self.last + 1)
        return next((level for level in levels if self.sizes[level] <= size), self.last)

    def droppable(self) -> set[Value]:
        """Return the values, and the stacks of values, that some level recomputes."""
        groups = self.at(self.last_on_device).groups
        firsts, ops = {value for group in groups for value in group}, [*self._laid.graph.all_ops()]
        found = {v for op in ops if op.outputs and op.outputs[0] in firsts for v in op.outputs}
        pairs = (
            (loop.inputs[n], row) for _, loop, rows in loop_pairs(ops) for n, row in rows.items()
        )
        return found | {stack for stack, row in pairs if row in found}

    def _steps_of(self, number: int) -> Iterator[_Step]:
        segment, values = self._segments[number], self._values[number]
        cuts, rate = best_cuts(self._network(segment, values)), chip_of(self._machine).host_rate
        last = cuts[0]
        for cut in cuts[1:]:
            saved = (last.size - cut.size) * segment.copies
            seconds = (cut.seconds - last.seconds) * segment.repeats
            if rate and (cut.seconds - last.seconds) > 2 * (last.size - cut.size) / rate:
                break
            yield _Step(number, cut, (), saved, seconds)
            last = cut
        read = (values[n] for n in last.kept)
        kept = [v for v in read if not self._is_given(v, segment) and self._can_offload(v)]
        if rate and kept:
            size = sum(self._laid.stored_as(value).block_bytes for value in kept)
            yield _Step(
                number, last, (*kept,), size * segment.copies, 2 * size / rate * segment.repeats
            )

    def _is_given(self, value: Value, segment: Segment) -> bool:
        """Whether it would stay on the device all the same, as a weight does."""
        if segment.is_stacked:
            return value in segment.held
        return value in self._given

    @functools.cached_property
    def _given(self) -> set[Value]:
        graphs = [self._laid.graph, *(b for op in self._laid.graph.all_ops() for b in op.bodies)]
        ends = {value for graph in graphs for value in (*graph.inputs, *graph.outputs)}
        scans = (op for op in self._laid.graph.all_ops() if op.bodies)
        return ends | {value for op in scans for value in op.outputs[op.carried :]}

    def _can_offload(self, value: Value) -> bool:
        spec = self._laid.stored_as(value)
        is_plain = not (value.is_opaque or value.is_offloaded or spec.geometry.partial_axes)
        return is_plain and spec.block_bytes >= _LEAST_OFFLOADED

    def _network(self, segment: Segment, values: Sequence[Value]) -> Network:
        numbers = {value: number for number, value in enumerate(values)}
        producers = {value: n for n, op in enumerate(segment.ops) for value in op.outputs}
        sizes = [
            0 if v in segment.held or v.is_offloaded else self._laid.stored_as(v).block_bytes
            for v in values
        ]
        is_copied = segment.is_stacked and self._machine.backend.launches_kernels
        per_byte = is_copied * _PASSES_OF_A_STACK / stream_rate(self._machine)
        weights = set(segment.held)
        for op in segment.ops:
            weights.update(op.outputs if len(op.inputs) == 1 and op.inputs[0] in weights else ())
        return Network(
            tuple(
                self._seconds_of(op, weights)
                if can_be_repeated(op) and segment.held.isdisjoint(op.outputs)
                else None
                for op in segment.ops
            ),
            tuple(tuple(numbers[v] for v in op.reads if v in numbers) for op in segment.ops),
            tuple(map(producers.get, values)),
            (*sizes,),
            tuple(size * per_byte for size in sizes),
            tuple(numbers[value] for value in segment.needed),
        )

    def _seconds_of(self, op: Op, weights: set[Value]) -> float:
        """Return the time of an op with its moves. The backward pass gathers `weights` anyway."""
        if op.bodies:
            inside = (self._seconds_of(one, weights) for body in op.bodies for one in body.ops)
            return op.turns * sum(inside)
        laid, machine, compute = self._laid, self._machine, self._laid.compute(op)
        seconds = work_seconds(op, compute.rule, compute.strategy, machine)
        if op.name in HASHES:
            seconds *= _PASSES_OF_A_HASH
        elif machine.backend.launches_kernels and not is_matmul(op, compute.rule):
            seconds *= _FUSED
        calls = calls_of(op, compute.rule, compute.strategy)
        price = sum(laid.cost_model.of_call(call, laid.mesh) for call in calls)
        price += sum(laid.cost_model(spec, laid.stored_as(v)) for v, spec in compute.writes)
        operands = ((v, s) for v, s in compute.operands if v not in weights and v.constant is None)
        price += sum(laid.cost_model(laid.stored_as(v), spec) for v, spec in operands)
        return seconds + price / PER_SECOND


def _values_of(segment: Segment) -> list[Value]:
    found = (value for op in segment.ops for value in (*op.reads, *op.outputs))
    return [v for v in dict.fromkeys([*found, *segment.needed]) if v.constant is None]
