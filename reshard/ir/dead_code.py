"""Dead code elimination, for a graph's ops and for whatever stands for them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs

from reshard.ir.graph import Graph, Op, Value

Item = TypeVar("Item")


def live_steps(
    steps: Sequence[Item],
    outputs: Iterable[Value],
    op_of: Callable[[Item], Op] = lambda op: op,  # type: ignore[assignment, return-value]
    trimmed: Callable[[Any, set[Value]], Item] = lambda step, _: step,
) -> list[Item]:
    """Return the steps that have effects, or that `outputs` need.

    Args:
        trimmed: Returns a step that stays, given the values that are needed after it.
    """
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if op_of(step).has_effects or needed.intersection(op_of(step).outputs):
            kept.append(trimmed(step, needed))
            needed.update(op_of(kept[-1]).reads)
    return kept[::-1]


def pruned(graph: Graph) -> Graph:
    """Also drop the stacks of a scan that no op reads. JAX leaves such residuals to XLA."""
    return attrs.evolve(
        graph, ops=tuple(live_steps(graph.ops, graph.outputs, trimmed=_pruned_loop))
    )


def _pruned_loop(op: Op, needed: set[Value]) -> Op:
    def only(values: tuple[Value, ...], flags: list[bool]) -> tuple[Value, ...]:
        return tuple(itertools.compress(values, flags))

    if not op.bodies or op.name != "scan":
        return op
    (body,), count = op.bodies, op.carried
    stays = [number < count or value in needed for number, value in enumerate(op.outputs)]
    body = pruned(attrs.evolve(body, outputs=only(body.outputs, stays)))
    read = {*body.outputs, *(value for inner in body.ops for value in inner.reads)}
    enters = [number < count or value in read for number, value in enumerate(body.inputs)]
    body = attrs.evolve(body, inputs=only(body.inputs, enters))
    return attrs.evolve(
        op, inputs=only(op.inputs, enters), outputs=only(op.outputs, stays), bodies=(body,)
    )
