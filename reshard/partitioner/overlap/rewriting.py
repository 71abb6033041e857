"""What the rewrites of a schedule share: ops on blocks, and putting the moves in again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from jax import Array, lax
from jax.extend.core import Primitive

from reshard.ir.graph import BARRIER, Graph, Op, Value
from reshard.partitioner.problem.cost_model import CostModel
from reshard.partitioner.schedule.schedule import Schedule, scheduled
from reshard.partitioner.schedule.steps import AFTER, Compute, Copy
from reshard.rules.rule import Rule, Strategy


def on_blocks(
    primitive: Primitive, code: Callable[..., Any], reads: Sequence[Copy], write: Copy, near: Op
) -> Compute:
    """Return a step that runs some code on each device, and is priced as `primitive` is."""
    op = Op(primitive, {}, tuple(value for value, _ in reads), (write[0],), near.source_info)
    rule = Rule(local=lambda _, __, *blocks: [code(*blocks)])
    return Compute(op, rule, Strategy(tuple(spec for _, spec in reads), (write[1],)))


def on_copies(compute: Compute, reads: Sequence[Copy], writes: Sequence[Copy]) -> Compute:
    """Return the same step with other operands and results."""
    inputs, outputs = (tuple(value for value, _ in side) for side in (reads, writes))
    specs = (tuple(spec for _, spec in side) for side in (reads, writes))
    op = attrs.evolve(compute.op, inputs=inputs, outputs=outputs)
    return Compute(op, compute.rule, Strategy(*specs), compute.bodies)


def rebuilt(
    old: Schedule,
    computes: Sequence[Compute],
    origins: Mapping[Value, Value],
    inputs: Sequence[Copy] | None = None,
    outputs: Sequence[Copy] | None = None,
) -> Schedule:
    """Return a schedule with other ops. Each move names the reader of the move it stands for."""
    inputs, outputs = (
        old.inputs if inputs is None else inputs,
        old.outputs if outputs is None else outputs,
    )
    origins = {**old.origins, **{new: old.origins.get(v, v) for new, v in origins.items()}}
    graph = Graph(tuple(v for v, _ in inputs), (), tuple(v for v, _ in outputs))
    starts, ends = ([spec for _, spec in side] for side in (inputs, outputs))
    new = scheduled(graph, starts, computes, ends, CostModel(old.options))
    readers = {
        (origins.get(move.value, move.value), move.target.dist_attr): move.reader
        for schedule in (old, *(body for compute in old.computes for body in compute.bodies))
        for move in schedule.moves
    }
    moves = tuple(
        attrs.evolve(
            m, reader=readers.get((origins.get(m.value, m.value), m.target.dist_attr), m.reader)
        )
        for m in new.moves
    )
    free = {copy: old.free.get(copy, reader) for copy, reader in new.free.items()}
    return attrs.evolve(new, moves=moves, free=free, origins=origins)


def with_weights_released(schedule: Schedule, carried: int | None) -> Schedule:
    """Let the gather of a weight start at any time, since the ties will say when.

    A remat's barrier, and the step that keeps two gathers of one weight apart, also make it wait
    for the computing before. In their place, each weight passes through a barrier of its own.
    """
    weights = {value for value, _ in (*schedule.inputs[carried or 0 :], *schedule.free)}
    moved = {move.value for move in schedule.moves}
    for compute in reversed(schedule.computes):
        if len(compute.op.inputs) == 1 and moved.intersection(compute.op.outputs):
            moved.update(compute.op.inputs)
    computes = []
    for compute in schedule.computes:
        op, pairs = compute.op, [*zip(compute.operands, compute.writes, strict=False)]
        if op.name not in (BARRIER, AFTER):
            if len(op.inputs) == 1 and op.inputs[0] in weights and not op.bodies:
                weights.update(op.outputs)
            computes.append(compute)
            continue
        barrier = attrs.evolve(compute, op=attrs.evolve(op, primitive=lax.optimization_barrier_p))
        apart = [p for p in pairs if op.name == AFTER or (p[0][0] in weights and p[1][0] in moved)]
        weights.update(new[0] for old, new in pairs if old[0] in weights and (old, new) in apart)
        computes += [on_copies(barrier, [old], [new]) for old, new in apart]
        if rest := [pair for pair in pairs if pair not in apart]:
            computes.append(on_copies(barrier, *zip(*rest, strict=True)))
    return rebuilt(schedule, computes, {})


def row_of(stack: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)
