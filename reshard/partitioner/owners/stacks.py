"""A section that works on a stack of matrices, and that same section for one of them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from reshard.ir.graph import Graph, Op, Value
from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.owners.mapped_loops import tests_of_rows
from reshard.partitioner.owners.matrices import is_matrix
from reshard.partitioner.problem.dims import AlignedDims, ValueDim
from reshard.partitioner.problem.nodes import Node, Nodes, Role, flattened
from reshard.rules.factors import Same
from reshard.rules.indexing import SCATTERS
from reshard.rules.linear_algebra import MATRIX_OPS
from reshard.rules.registry import registered_for, rule_for
from reshard.rules.rule import Rule, einsum

_SHAPE_PARAMETERS = ("shape", "new_sizes", "limit_indices", "slice_sizes")
_RESIZABLE = frozenset(
    {"argmax", "argmin", "broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice"}
    | {"gather", "iota", "lu_pivots_to_permutation", "pad", "reshape", "slice", "split", "top_k"}
    | {*MATRIX_OPS, *SCATTERS}
)
"""Ops with per-device code of their own, which also run on a shorter stack as they are."""


def stack_dims(graph: Graph, mesh: ProcessMesh) -> Iterator[dict[Value, int]]:
    """Yield each dim along which all the work of a section repeats, as its place in each value."""
    nodes = Nodes(graph, mesh, rule_for, [None] * len(graph.inputs), [None] * len(graph.outputs))
    maps = [op for op in graph.all_ops() if op.name == "scan" and not op.carried]
    tests = {test for op in graph.all_ops() for test in tests_of_rows(op)}
    items = [node for node in flattened(nodes.items) if node.op not in tests]
    items += map(_across_turns, maps)
    dims = AlignedDims(items, Same)
    values = dict.fromkeys(value for node in items for value in (*node.reads, *node.writes))
    stacks = {(value, 0) for op in maps for value in (*op.inputs, *op.outputs)}
    ends = [*graph.outputs, *filter(is_matrix, graph.inputs)]
    for dim in (dim for dim, length in enumerate(ends[0].shape) if length > 1):
        root = dims.root((ends[0], dim))
        slots = [(v, d) for v in values for d in range(v.ndim) if dims.root((v, d)) == root]
        places = dict(slots)
        if (
            len(places) == len(slots)
            and all(value in places for value in ends)
            and all(value.constant is None for value in places)
            and all(_repeats_along(node, places, stacks) for node in items)
        ):
            yield places


def _across_turns(scan: Op) -> Node:
    """The turns of a scan without carries, as from `lax.map`, are independent."""
    labels = ([0, *[None] * (value.ndim - 1)] for value in (*scan.inputs, *scan.outputs))
    return Node(Role.LINK, scan.inputs, scan.outputs, Rule(einsum(*labels)))


def _repeats_along(node: Node, places: Mapping[Value, int], stacks: set[ValueDim]) -> bool:
    """Whether the node does the same for each index of a dim, and mixes none with another."""
    tensors = enumerate((*node.reads, *node.writes))
    slots = {(number, places[value]) for number, value in tensors if value in places}
    if not slots:
        return True
    if node.role in (Role.ROWS, Role.STACK):
        stack = node.reads[0] if node.role is Role.ROWS else node.writes[0]
        if places.get(stack) == 0:
            return (stack, 0) in stacks
    is_factor = any(isinstance(f, Same) and {*f.slots} == slots for f in node.rule.factors)
    if not is_factor or any(value not in places for value in node.writes):
        return False
    if (op := node.op) is None or node.rule.local is None:
        return True
    if op.name == "iota":
        return op.params["dimension"] != places[op.outputs[0]]
    if op.name in (*SCATTERS, "dynamic_update_slice"):
        # If what it writes lacks the dim, then an index chooses among the matrices.
        return op.inputs[2 if op.name in SCATTERS else 1] in places
    return op.name in _RESIZABLE and not registered_for(op)


def for_one_matrix(graph: Graph, places: Mapping[Value, int]) -> Graph:
    """Return the section with a length of 1 in a dim that `stack_dims` has found."""

    def shortened(shape: tuple[int, ...], value: Value) -> tuple[int, ...]:
        return tuple(1 if dim == places.get(value) else n for dim, n in enumerate(shape))

    @functools.cache
    def new(value: Value) -> Value:
        return (
            attrs.evolve(value, shape=shortened(value.shape, value)) if value in places else value
        )

    def parameters(op: Op) -> dict[str, Any]:
        if op.name == "scan":
            is_mapped = not op.carried and places.get(op.outputs[0]) == 0
            return op.params | {"length": 1} if is_mapped else op.params
        # A gather's sizes are those of its table. The other shapes are those of the result.
        like = op.inputs[0] if op.name == "gather" else op.outputs[0]
        shapes = (name for name in _SHAPE_PARAMETERS if name in op.params)
        return op.params | {name: shortened(op.params[name], like) for name in shapes}

    def resized(graph: Graph) -> Graph:
        ops = (
            attrs.evolve(
                op,
                params=parameters(op),
                inputs=(*map(new, op.inputs),),
                outputs=(*map(new, op.outputs),),
                bodies=(*map(resized, op.bodies),),
            )
            for op in graph.ops
        )
        return Graph((*map(new, graph.inputs),), (*ops,), (*map(new, graph.outputs),))

    return resized(graph)
