"""The mesh axes along which each result of per-device code may differ between devices.

JAX's own `check_vma` would do, but it refuses `axis_index_groups` and a plain `all_gather`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from reshard.ir.graph import Graph, Op, Value

AxisNames: TypeAlias = frozenset[str]

_SAME_AFTER = ("psum", "pmax", "pmin", "all_gather")
_DIFFERENT_AFTER = ("axis_index", "ppermute", "all_to_all", "ragged_all_to_all", "reduce_scatter")


def varying_axes(
    graph: Graph, inputs: Sequence[AxisNames], outer: dict[Value, AxisNames]
) -> list[AxisNames]:
    known = outer | dict(zip(graph.inputs, inputs, strict=True))
    for op in graph.ops:
        operands = [known.get(value, frozenset()) for value in op.inputs]
        known.update(zip(op.outputs, _after(op, operands, known), strict=True))
    return [known.get(value, frozenset()) for value in graph.outputs]


def _after(op: Op, operands: list[AxisNames], known: dict[Value, AxisNames]) -> list[AxisNames]:
    if op.keeps_layouts:
        return operands
    if op.bodies and op.name == "cond":
        branches = [varying_axes(body, operands[1:], known) for body in op.bodies]
        return [operands[0].union(*results) for results in zip(*branches, strict=True)]
    if op.bodies:
        *tests, body = op.bodies
        while True:
            exits = [varying_axes(test, operands, known)[0] for test in tests]
            results = varying_axes(body, operands, known)
            carry = [operands[n].union(results[n], *exits) for n in range(op.carried)]
            if carry == operands[: op.carried]:
                return carry + results[op.carried :]
            operands = carry + operands[op.carried :]
    axes: AxisNames = frozenset().union(*operands)
    named = op.params.get("axis_name", op.params.get("axes", ()))
    names = set(named if isinstance(named, tuple) else [named])
    if op.name in _SAME_AFTER and op.params["axis_index_groups"] is None:
        axes -= names
    elif op.name in _SAME_AFTER + _DIFFERENT_AFTER:
        axes |= names
    return [axes] * len(op.outputs)
