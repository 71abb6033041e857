"""A tied weight's gradient is added up on each stage that reads it, and joined after the loop."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import attrs
from jax import lax

from reshard.ir.building import emit
from reshard.ir.dead_code import live_steps
from reshard.ir.graph import CARRIED, Graph, Op, Value
from reshard.ir.microbatches import ADDITIONS, Uses, accumulators
from reshard.pipelines.dividing.homes import TINY
from reshard.pipelines.dividing.phases import Phase, Phases


def with_own_accumulators(
    loop: Op, phases: Phases, outer: Mapping[Value, Op]
) -> tuple[Op, list[Op]]:
    """Return the new loop, and the ops that are to follow it.

    Args:
        outer: The op that makes each value before the loop.
    """
    (body,), count, uses = loop.bodies, loop.carried, Uses(loop.bodies[0])
    ops, after, replaced = [*body.ops], list[Op](), set[int]()
    carries: list[tuple[Value, Value, Value, Value]] = []

    def new(like: Op, *operands: Value) -> Value:
        found = [phases.made_in[value] for value in operands if value in phases.made_in]
        ops.append(
            op := attrs.evolve(like, inputs=operands, outputs=(attrs.evolve(like.outputs[0]),))
        )
        if found:
            phases.put(op, max(found, key=Phase.order))
        else:
            phases.producers[op.outputs[0]] = op
            phases.varying.update(() if phases.varying.isdisjoint(operands) else op.outputs)
        return op.outputs[0]

    def terms(value: Value) -> dict[int | None, Value]:
        """Return a term from each stage."""
        phase, op = phases.made_in.get(value), uses.producers.get(value)
        parts = [*map(terms, uses.addends(value))] if op and not op.bodies else []
        if op is None or len(set().union(*parts) - {None}) < 2:
            return {phases.stage_of(phase) if phase else None: value}
        if op.name not in ADDITIONS:
            return {stage: new(op, term) for stage, term in parts[0].items()}
        first, second = parts
        return first | second | {s: new(op, first[s], second[s]) for s in first if s in second}

    for number, addition, term in accumulators(loop, uses):
        zeros = outer.get(first := loop.inputs[number])
        starts_at_zero = zeros and zeros.name == "broadcast_in_dim" and _is_zero(zeros.inputs[0])
        if not starts_at_zero or term.size <= TINY or len(parts := terms(term)) < 2:
            continue
        replaced.add(number)
        for part in parts.values():
            phases.varying.add(old := attrs.evolve(first))
            carries.append((first, old, new(addition, old, part), attrs.evolve(first)))
        sums = (carry[-1] for carry in carries[-len(parts) :])
        total = emit(after, addition, lambda *xs: functools.reduce(lax.add, xs), *sums)
        after.append(Op(lax.copy_p, {}, (total,), (loop.outputs[number],), addition.source_info))
    rows = zip(loop.inputs, body.inputs, body.outputs, loop.outputs, strict=False)
    carries += (row for number, row in enumerate(rows) if number not in replaced)
    firsts, olds, news, lasts = zip(*carries, strict=True) if carries else ((),) * 4
    turn = Graph((*olds, *body.inputs[count:]), (*live_steps(ops, news),), news)
    params, inputs = loop.params | {CARRIED: len(carries)}, (*firsts, *loop.inputs[count:])
    return attrs.evolve(loop, params=params, inputs=inputs, outputs=lasts, bodies=(turn,)), after


def _is_zero(value: Value) -> bool:
    return value.constant is not None and not value.constant.any()
