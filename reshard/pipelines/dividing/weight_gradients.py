"""Under zero-bubble, a backward phase leaves for later all that no other stage waits for."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

import attrs

from reshard.ir.building import cloned_body, stack_of
from reshard.ir.dead_code import live_steps
from reshard.ir.graph import CARRIED, Graph, Op, Value
from reshard.pipelines.dividing.phases import Phase, Phases
from reshard.pipelines.schedules import TaskKind


def with_weight_phases(body: Graph, phases: Phases) -> Graph:
    """Move ops into phases of the kind `WEIGHTS`, and return the body with its scans split."""
    readers: dict[Value, set[Phase | None]] = collections.defaultdict(set)
    ops: list[Op] = []
    for op in reversed(body.ops):
        found, phase = [op], phases.of.get(op)
        if phase and phase.kind is TaskKind.BACKWARD and not op.has_effects:
            later = Phase(TaskKind.WEIGHTS, phase.chunk)
            urgent = [value for value in op.outputs if readers[value] - {later}]
            if not urgent:
                phases.put(op, later)
            elif op.name == "scan" and op.bodies and (two := _in_two(op, urgent)):
                found = [*two]
                phases.put(two[0], phase)
                phases.put(two[1], later)
        for one in reversed(found):
            ops.append(one)
            for value in one.reads:
                readers[value].add(phases.of.get(one))
    return attrs.evolve(body, ops=(*ops[::-1],))


def _in_two(loop: Op, urgent: Collection[Value]) -> tuple[Op, Op] | None:
    """Return a scan for the carries and the urgent stacks, and one for the other stacks."""
    (body,), count = loop.bodies, loop.carried
    pairs = [*zip(loop.outputs, body.outputs, strict=True)]
    first = {new: row for n, (new, row) in enumerate(pairs) if n < count or new in urgent}
    second = {new: row for new, row in pairs if new not in first}
    early = live_steps(body.ops, first.values())
    made = {*body.inputs[:count], *(value for op in early for value in op.outputs)}
    rest = [op for op in body.ops if made.isdisjoint(op.outputs)]
    if not (late := live_steps(rest, second.values())):
        return None
    read = dict.fromkeys([*(value for op in late for value in op.reads), *second.values()])
    handed = {stack_of(value, loop.turns): value for value in read if value in made}
    rows = zip(loop.inputs[count:], body.inputs[count:], strict=True)
    taken = [*handed.items(), *((stack, row) for stack, row in rows if row in read)]
    first |= handed

    def with_body(inputs: Sequence[Value], turn: Graph, outputs: Collection[Value], n: int) -> Op:
        params = loop.params | {CARRIED: n}
        return attrs.evolve(
            loop, params=params, inputs=(*inputs,), outputs=(*outputs,), bodies=(turn,)
        )

    turn = cloned_body(Graph(tuple(row for _, row in taken), (*late,), (*second.values(),)), {})
    return (
        with_body(loop.inputs, Graph(body.inputs, (*early,), (*first.values(),)), first, count),
        with_body([stack for stack, _ in taken], turn, second, 0),
    )
