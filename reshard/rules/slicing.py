"""Which slices of an op's operands give a slice of its result, as its sharding rule tells."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from reshard.ir.graph import Graph, Op, Value
from reshard.rules import (
    arithmetic,
    convolutions,
    indexing,
    linear_algebra,
    registry,
    shapes,
    windows,
)
from reshard.rules.factors import Same, Slot
from reshard.rules.rule import Rule

_SHAPE_PARAMETERS = {"reshape": "new_sizes", "broadcast_in_dim": "shape"}
_RESIZABLE = {*shapes.RULES, *arithmetic.RULES, "sort"} - {"iota"}
"""The ops that `resized` can run on a slice, wherever that lies. A lookup depends on where."""
_UPDATES = {"dynamic_update_slice": 1} | dict.fromkeys(indexing.SCATTERS, 2)
"""The ops that write to a table, each with the number of the operand that holds what is written."""
_ALIKE_ON_BLOCKS = {"gather", "top_k", *linear_algebra.RULES, *convolutions.RULES, *windows.RULES}
"""The ops whose per-device code is only there for padding, and for other factors than `Same`."""


def sliceable_dims(op: Op, rule: Rule) -> list[list[Slot]]:
    """Return the groups of dims along which slices of the operands give that slice of the results.

    For `x @ w`, one group is the rows of `x` and those of the result.
    """
    count = len(op.inputs) + len(op.outputs)
    # The rule of a maximum counts one more tensor, which spmd adds to the op.
    groups = [[s for s in f.slots if s[0] < count] for f in rule.factors if isinstance(f, Same)]
    is_alike = op.name in _RESIZABLE or op.name in _ALIKE_ON_BLOCKS
    if rule.local is None or is_alike or registry.registered_for(op):
        return groups
    return [slots for slots in groups if _UPDATES.get(op.name) in dict(slots)]


def operand_dims(op: Op, rule: Rule, dim: int) -> list[int | None] | None:
    """Return the dim of each operand that becomes `dim` of the result, if `resized` can slice it.

    An operand that is broadcast along that dim has None.
    """
    if op.name not in _RESIZABLE or len(op.outputs) > 1 or registry.registered_for(op):
        return None
    group = next((g for g in sliceable_dims(op, rule) if (len(op.inputs), dim) in g), None)
    return None if group is None else [*map(dict(group).get, range(len(op.inputs)))]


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
