"""New ops for a graph: traced from JAX code, or copied from others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
from jax import lax
from jax.extend.source_info_util import new_source_info

from reshard.ir.graph import Graph, Op, Value
from reshard.ir.reader import Reader

NOWHERE = Op(lax.copy_p, {}, (), (), new_source_info())
"""Stands for the place of ops that come from no line of the user's."""


def emit(ops: list[Op], near: Op, code: Callable[..., Any], *operands: Value) -> Value:
    """Add the ops of `code(*operands)` at the source line of another, and return the result."""
    return Reader().inline_all(lambda *xs: [code(*xs)], operands, ops, near)[0]


def named(values: Iterable[Value], names: Mapping[Value, Value]) -> tuple[Value, ...]:
    return tuple([names.get(value, value) for value in values])


def renamed(op: Op, names: Mapping[Value, Value]) -> Op:
    """Return an op that reads other values, in its bodies too."""
    if names.keys().isdisjoint(op.reads):
        return op
    bodies = tuple(
        Graph(body.inputs, tuple(renamed(x, names) for x in body.ops), named(body.outputs, names))
        for body in op.bodies
    )
    return attrs.evolve(op, inputs=named(op.inputs, names), bodies=bodies)


def cloned(op: Op, names: dict[Value, Value]) -> Op:
    """Return an op that reads by `names`, and makes values of its own, which it adds there."""
    inputs, bodies = named(op.inputs, names), tuple(cloned_body(b, names) for b in op.bodies)
    return attrs.evolve(op, inputs=inputs, bodies=bodies, outputs=_fresh(op.outputs, names))


def cloned_body(body: Graph, names: dict[Value, Value]) -> Graph:
    inputs, ops = _fresh(body.inputs, names), tuple(cloned(op, names) for op in body.ops)
    return Graph(inputs, ops, named(body.outputs, names))


def _fresh(values: Sequence[Value], names: dict[Value, Value]) -> tuple[Value, ...]:
    names.update((value, attrs.evolve(value)) for value in values)
    return named(values, names)


def stack_of(row: Value, turns: int) -> Value:
    return attrs.evolve(row, shape=(turns, *row.shape), constant=None)


def producers_first(
    value: Value, producer_of: Callable[[Value], Op | None], is_made: Callable[[Value], bool]
) -> Iterator[Op]:
    """Yield the ops that a value is made by, each after those that it reads from.

    Args:
        is_made: Must hold for the results of each op once that has been yielded.
    """
    waiting = [value]
    while waiting:
        if is_made(waiting[-1]) or (op := producer_of(waiting[-1])) is None:
            waiting.pop()
        elif lacking := [v for v in op.reads if not is_made(v) and producer_of(v)]:
            waiting += lacking[::-1]
        else:
            waiting.pop()
            yield op
