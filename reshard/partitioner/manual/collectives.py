"""The collectives in per-device code, with the bytes that a device receives in each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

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


def calls_in(graph: Graph, mesh: ProcessMesh, repeats: int = 1) -> Iterator[OpCollective]:
    """Yield each collective. A `while` counts one turn, and a `cond` every branch."""
    for op in graph.ops:
        for body in op.bodies:
            yield from calls_in(body, mesh, repeats * op.params.get("length", 1))
        if op.name not in _RECEIVED:
            continue
        axes, groups = _axes(op, mesh), op.params.get("axis_index_groups")
        count = max(map(len, groups)) if groups else math.prod(mesh.shape[a] for a in axes)
        if count > 1:
            received = math.ceil(_RECEIVED[op.name](count) * sum(map(_bytes, op.outputs)))
            name = "psum_scatter" if op.name == "reduce_scatter" else op.name
            yield OpCollective(name, axes, received, repeats)


def _axes(op: Op, mesh: ProcessMesh) -> tuple[int, ...]:
    named = op.params.get("axis_name", op.params.get("axes"))
    names = named if isinstance(named, tuple) else (named,)
    return tuple(mesh.dim_names.index(name) for name in names if name in mesh.dim_names)


def _bytes(value: Value) -> int:
    return value.size * value.dtype.itemsize
