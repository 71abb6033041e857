"""The collectives in per-device code: the bytes that they receive, and where results differ.

JAX's `check_vma` would tell the latter, but refuses `axis_index_groups` and a plain `all_gather`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from reshard.ir.graph import Graph, Op, Value
from reshard.layout.mesh import ProcessMesh
from reshard.rules.rule import OpCollective

_RECEIVED: dict[str, Callable[[int], float]] = {
    **dict.fromkeys(["psum", "pmax", "pmin"], lambda count: 2 * (count - 1) / count),
    **dict.fromkeys(["all_gather", "all_to_all"], lambda count: (count - 1) / count),
    **dict.fromkeys(["ppermute", "pbroadcast", "ragged_all_to_all"], lambda count: 1),
    "reduce_scatter": lambda count: count - 1,
}
"""For a group of so many devices, what one of them receives for each byte of its result."""

AxisNames: TypeAlias = frozenset[str]

_SAME_AFTER = ("psum", "pmax", "pmin", "all_gather")
_DIFFERENT_AFTER = ("axis_index", "ppermute", "all_to_all", "ragged_all_to_all", "reduce_scatter")


def calls_in(graph: Graph, mesh: ProcessMesh, repeats: int = 1) -> Iterator[OpCollective]:
    """Yield each collective. A `while` counts one turn, and a `cond` every branch."""
    for op in graph.ops:
        for body in op.bodies:
            yield from calls_in(body, mesh, repeats * op.params.get("length", 1))
        if op.name not in _RECEIVED:
            continue
        axes = tuple(mesh.dim_names.index(n) for n in _axis_names(op) if n in mesh.dim_names)
        groups = op.params.get("axis_index_groups")
        count = max(map(len, groups)) if groups else math.prod(mesh.shape[a] for a in axes)
        if count > 1:
            received = math.ceil(_RECEIVED[op.name](count) * sum(map(_bytes, op.outputs)))
            name = "psum_scatter" if op.name == "reduce_scatter" else op.name
            yield OpCollective(name, axes, received, repeats)


def _axis_names(op: Op) -> tuple[str, ...]:
    named = op.params.get("axis_name", op.params.get("axes", ()))
    return named if isinstance(named, tuple) else (named,)


def _bytes(value: Value) -> int:
    return value.size * value.dtype.itemsize


def varying_axes(
    graph: Graph, inputs: Sequence[AxisNames], outer: dict[Value, AxisNames]
) -> list[AxisNames]:
    """Return, for each result, the mesh axes along which it may differ between devices."""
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
    names = set(_axis_names(op))
    if op.name in _SAME_AFTER and op.params["axis_index_groups"] is None:
        axes -= names
    elif op.name in _SAME_AFTER + _DIFFERENT_AFTER:
        axes |= names
    return [axes] * len(op.outputs)
