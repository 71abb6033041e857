"""Dims that run through ops unchanged, so that a part of a result needs just that part."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from reshard.propagation.factors import Same
from reshard.propagation.graph import Graph, Op, Value
from reshard.propagation.rule import Rule
from reshard.propagation.rules import arithmetic, registry, shapes

_SHAPE_PARAMETERS = {"reshape": "new_sizes", "broadcast_in_dim": "shape"}
_KEEPING = {*shapes.RULES, *arithmetic.RULES, "sort"} - {"empty", "iota"}
"""The ops that do the same to every part of such a dim. A lookup or an update depends on where."""


def operand_dims(op: Op, rule: Rule, dim: int) -> list[int | None] | None:
    """Return the dim of each operand that becomes `dim` of the result, if the op keeps it apart.

    An operand that is broadcast along that dim has None.
    """
    if op.name not in _KEEPING or len(op.outputs) > 1 or registry.registered_for(op):
        return None
    factor = next((f for f in rule.factors if (len(op.inputs), dim) in f.slots), None)
    return (
        [*map(dict(factor.slots).get, range(len(op.inputs)))] if isinstance(factor, Same) else None
    )


def resized(op: Op, result: Value) -> Op:
    """Return an op whose result has other lengths in dims that it keeps apart."""
    params = dict(op.params)
    if op.name in _SHAPE_PARAMETERS:
        params[_SHAPE_PARAMETERS[op.name]] = result.shape
    elif op.name == "slice":
        rows = zip(params["limit_indices"], op.outputs[0].shape, result.shape, strict=True)
        params["limit_indices"] = tuple(stop if old == new else new for stop, old, new in rows)
    return attrs.evolve(op, params=params, outputs=(result,))


def with_length(graph: Graph, dim: int, length: int) -> tuple[Graph, Sequence[int | None]] | None:
    """Return a graph with another length in a dim of its one result, and that dim of each input.

    There is none unless every op keeps that dim apart.
    """
    dims: dict[Value, int | None] = {graph.outputs[0]: dim}
    for op in reversed(graph.ops):
        own = next((dims[value] for value in op.outputs if value in dims), None)
        found = (
            [None] * len(op.inputs) if own is None else operand_dims(op, registry.rule_for(op), own)
        )
        if found is None:
            return None
        for value, its_dim in zip(op.inputs, found, strict=True):
            is_fixed = value.constant is not None and its_dim is not None
            if is_fixed or dims.setdefault(value, its_dim) != its_dim:
                return None
    new = {
        value: attrs.evolve(value, shape=(*value.shape[:at], length, *value.shape[at + 1 :]))
        for value, at in dims.items()
        if at is not None
    }
    ops = [resized(op, new[op.outputs[0]]) if op.outputs[0] in new else op for op in graph.ops]
    ops = [attrs.evolve(op, inputs=tuple(new.get(v, v) for v in op.inputs)) for op in ops]
    inputs = tuple(new.get(value, value) for value in graph.inputs)
    return Graph(inputs, tuple(ops), (new[graph.outputs[0]],)), [*map(dims.get, graph.inputs)]
