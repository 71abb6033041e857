"""Dead code in loops. JAX stacks residuals that nothing reads, for XLA to drop them."""

from __future__ import annotations

import itertools

import attrs

from reshard.propagation.graph import Graph, Op, Value


def pruned(graph: Graph) -> Graph:
    """Return the graph without the stacks that no op reads, and without what only they need."""
    needed, kept = set(graph.outputs), []
    for op in reversed(graph.ops):
        if op.has_effects or needed.intersection(op.outputs):
            kept.append(_pruned_loop(op, needed) if op.bodies and op.name == "scan" else op)
            needed.update(kept[-1].reads)
    return attrs.evolve(graph, ops=tuple(reversed(kept)))


def _pruned_loop(op: Op, needed: set[Value]) -> Op:
    def only(values: tuple[Value, ...], flags: list[bool]) -> tuple[Value, ...]:
        return tuple(itertools.compress(values, flags))

    (body,), count = op.bodies, op.carried
    stays = [number < count or value in needed for number, value in enumerate(op.outputs)]
    body = pruned(attrs.evolve(body, outputs=only(body.outputs, stays)))
    read = {*body.outputs, *(value for inner in body.ops for value in inner.reads)}
    enters = [number < count or value in read for number, value in enumerate(body.inputs)]
    body = attrs.evolve(body, inputs=only(body.inputs, enters))
    return attrs.evolve(
        op, inputs=only(op.inputs, enters), outputs=only(op.outputs, stays), bodies=(body,)
    )
