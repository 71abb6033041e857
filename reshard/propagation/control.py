"""Layouts through `scan`, `while` and `cond`, whose bodies must agree on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.propagation.factors import Chains, chains_of
from reshard.propagation.graph import Graph, Op, Value
from reshard.propagation.pending import NO_AXES, Unasked
from reshard.propagation.prices import Prices, only_narrows
from reshard.propagation.rule import Strategy
from reshard.propagation.schedule import Schedule
from reshard.propagation.strategies import laid, whole


class BodySolver(Protocol):
    mesh: ProcessMesh
    prices: Prices

    def sites(self, graph: Graph) -> Mapping[Value, frozenset[Value]]: ...

    def solve(
        self,
        graph: Graph,
        inputs: Sequence[TensorSpec],
        outer: Mapping[Value, TensorSpec],
        outputs: Sequence[TensorSpec | None],
        unasked: Unasked,
    ) -> Schedule: ...


def through_control_flow(
    solver: BodySolver,
    op: Op,
    operands: list[TensorSpec],
    outer: Mapping[Value, TensorSpec],
    unasked: Unasked,
) -> tuple[Strategy, tuple[Schedule, ...]]:
    """Return the layouts around an op, and its bodies. Every device takes the same path."""
    passed = op.inputs[1:] if op.name == "cond" else op.inputs
    inside = {value: unasked.get(value, NO_AXES) for body in op.bodies for value in body.free}
    for body in op.bodies:
        inside.update(zip(body.inputs, (unasked.get(v, NO_AXES) for v in passed), strict=True))
    return (_cond if op.name == "cond" else _loop)(solver, op, operands, outer, inside)


def _ends(schedule: Schedule) -> list[TensorSpec]:
    return [spec for _, spec in schedule.outputs]


def _cond(
    solver: BodySolver,
    op: Op,
    operands: list[TensorSpec],
    outer: Mapping[Value, TensorSpec],
    unasked: Unasked,
) -> tuple[Strategy, tuple[Schedule, ...]]:
    anywhere = [None] * len(op.outputs)
    free = [solver.solve(body, operands[1:], outer, anywhere, unasked) for body in op.bodies]
    results = tuple(
        min(specs, key=lambda target: sum(solver.prices(spec, target) for spec in specs))
        for specs in zip(*map(_ends, free), strict=True)
    )
    bodies = tuple(solver.solve(body, operands[1:], outer, results, unasked) for body in op.bodies)
    return Strategy((whole(op.inputs[0], solver.mesh), *operands[1:]), results), bodies


def _loop(
    solver: BodySolver,
    op: Op,
    operands: list[TensorSpec],
    outer: Mapping[Value, TensorSpec],
    unasked: Unasked,
) -> tuple[Strategy, tuple[Schedule, ...]]:
    *tests, body = op.bodies
    count, sites = op.carried, {graph: solver.sites(graph) for graph in op.bodies}

    def like(value: Value, chains: Chains, spec: TensorSpec) -> TensorSpec:
        return laid(
            whole(value, solver.mesh), chains, spec.geometry.partial_axes, spec.geometry.reduce_type
        )

    def entering(number: int, spec: TensorSpec) -> TensorSpec:
        """What a turn would have to reduce is reduced before the turn begins."""
        reduced = any(found[graph.inputs[number]] for graph, found in sites.items())
        return laid(spec, chains_of(spec)) if reduced else spec

    operands = [entering(number, spec) for number, spec in enumerate(operands)]
    carry, stacks = operands[:count], operands[count:]
    rows = [like(v, chains_of(s)[1:], s) for v, s in zip(body.inputs[count:], stacks, strict=True)]
    # A carry that starts replicated, as zeros do, takes on the cuts that the body gives it.
    while True:
        free = solver.solve(body, carry + rows, outer, [None] * len(body.outputs), unasked)
        ends = _ends(free)
        after = [entering(number, spec) for number, spec in enumerate(ends[:count])]
        finer = [b if only_narrows(a, b) else a for a, b in zip(carry, after, strict=True)]
        grown = {
            value: unasked[value] | axes
            for graph in op.bodies
            for value, axes in zip(graph.inputs[:count], free.unasked[:count], strict=True)
            if not axes <= unasked[value]
        }
        if finer == carry and not grown:
            break
        carry, unasked = finer, {**unasked, **grown}
    results = [*carry, *[None] * (len(ends) - count)]
    turn = solver.solve(body, carry + rows, outer, results, unasked)
    checks = [
        solver.solve(test, carry, outer, [whole(test.outputs[0], solver.mesh)], unasked)
        for test in tests
    ]

    def stacked(values: Sequence[Value], specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        return [like(v, ((), *chains_of(s)), s) for v, s in zip(values, specs, strict=True)]

    strategy = Strategy(
        (*carry, *stacked(op.inputs[count:], rows)),
        (*carry, *stacked(op.outputs[count:], _ends(turn)[count:])),
    )
    return strategy, (*checks, turn)
