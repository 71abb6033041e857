"""Broadcasts and masks go into the loops that read them, as they do under XLA on accelerators.

JAX hoists them out of a scan. Left there, they would be whole arrays in memory, and would keep the
kernels that read them from being fused.
"""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from reshard.ir.dead_code import live_steps
from reshard.ir.graph import Graph, Op, Value

_OF_MASKS = frozenset(
    {"add", "and", "broadcast_in_dim", "convert_element_type", "eq", "ge", "gt", "iota", "le", "lt"}
    | {"ne", "not", "or", "reshape", "select_n", "sub", "transpose"}
)


def with_constants_sunk(graph: Graph, outer: Mapping[Value, Op] | None = None) -> Graph:
    """Return the graph with its own copy of each such value that it reads from `outer`."""
    producers, names, ops = dict(outer or {}), dict[Value, Value](), list[Op]()

    known: set[Value] = set()

    def own(value: Value) -> Value:
        if outer and value in outer and value not in names:
            inputs, names[value] = tuple(map(own, outer[value].inputs)), attrs.evolve(value)
            ops.append(attrs.evolve(outer[value], inputs=inputs, outputs=(names[value],)))
        return names.get(value, value)

    for op in graph.ops:
        is_known = all(v in known or (v.constant is not None and v.size == 1) for v in op.inputs)
        if op.name in _OF_MASKS and is_known:
            known.update(op.outputs)
            producers[op.outputs[0]] = op
        elif op.name == "broadcast_in_dim":
            producers[op.outputs[0]] = op
        inputs = tuple(map(own, op.inputs))
        bodies = tuple(with_constants_sunk(body, producers) for body in op.bodies)
        is_same = inputs == op.inputs and not bodies
        ops.append(op if is_same else attrs.evolve(op, inputs=inputs, bodies=bodies))
    outputs = tuple(map(own, graph.outputs))
    return Graph(graph.inputs, tuple(live_steps(ops, outputs)), outputs)
