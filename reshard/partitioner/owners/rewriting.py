"""A group of sections as one op, which each device runs on the matrices that it owns."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from reshard.functions.blocks import with_padding
from reshard.ir.arguments import Plain
from reshard.ir.graph import REGION, Graph, Op, Value, evaluate
from reshard.ir.reader import Reader, traced_at
from reshard.layout.geometry import Chain
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.owners.groups import Group
from reshard.partitioner.owners.matrices import is_matrix_op
from reshard.partitioner.owners.stacks import for_one_matrix
from reshard.rules.arithmetic import EXTREMES
from reshard.rules.linear_algebra import MATRIX_OPS
from reshard.rules.registry import BUILT_IN
from reshard.rules.rule import GIVEN_RULE, Rule, Strategy
from reshard.rules.strategies import laid, whole

on_owners_p = Primitive("matrix_owners")


def owned_spec(stack: Value, owners: Chain, mesh: ProcessMesh) -> TensorSpec:
    """Return the layout in which the first dim is cut by `owners`, and no other dim at all."""
    return laid(whole(stack, mesh), (owners, *[()] * (stack.ndim - 1)))


def owned_ops(group: Group, owners: Chain, mesh: ProcessMesh) -> list[Op]:
    """Return ops that stack the group's operands, work on them, and take the results apart."""
    first, ops = group.graph, list[Op]()
    near = next(op for op in first.all_ops() if is_matrix_op(op))
    operands, specs = [], []
    for number, value in enumerate(first.inputs):
        if group.is_shared(number):
            operands.append(value)
            specs.append(whole(value, mesh))
            continue
        parts = [section.graph.inputs[number] for section in group.sections]
        operands += Reader().inline_all(functools.partial(_stacked, group, value), parts, ops, near)
        specs.append(owned_spec(operands[-1], owners, mesh))
    # Its padding becomes False, which tells a device what it does not own.
    operands.append(Value((group.size,), np.dtype(bool), np.ones(group.size, bool)))
    specs.append(owned_spec(operands[-1], owners, mesh))

    results = tuple(Value((group.size, *group.row_shape(v)), v.dtype) for v in first.outputs)
    only = Strategy((*specs,), tuple(owned_spec(value, owners, mesh) for value in results))
    work = functools.partial(_on_own_matrices, group, specs[-1].geometry.cuts[0].is_padded)
    code = Reader().graph(traced_at(work, [Plain(s.block_shape, s.dtype) for s in specs]))
    params = {REGION: code, GIVEN_RULE: Rule(only=only, local=_run)}
    ops.append(Op(on_owners_p, params, (*operands,), results, near.source_info))
    for number, (value, stack) in enumerate(zip(first.outputs, results, strict=True)):
        parts = [section.graph.outputs[number] for section in group.sections]
        Reader().inline_all(functools.partial(_unstacked, group, value), [stack], ops, near, parts)
    return ops


def _run(op: Op, at: Strategy, *blocks: Array) -> list[Any]:
    return evaluate(op.params[REGION], [*map(with_padding, blocks, at.operands)], {})


def _stacked(group: Group, like: Value, *parts: Array) -> list[Array]:
    """Return one operand of all sections, with a row for each matrix."""
    if not group.places:
        return [jnp.stack(parts)]
    if like in group.places:
        rows = [jnp.moveaxis(x, group.places[like], 0) for x in parts]
    else:
        rows = [jnp.broadcast_to(x, (group.depth, *x.shape)) for x in parts]
    return [jnp.stack(rows).reshape(-1, *group.row_shape(like)) if rows[1:] else rows[0]]


def _unstacked(group: Group, like: Value, stack: Array) -> Sequence[Array]:
    if not group.places:
        return jnp.unstack(stack)
    count = len(group.sections)
    parts = jnp.unstack(stack.reshape(count, -1, *stack.shape[1:])) if count > 1 else [stack]
    return [jnp.moveaxis(x, 0, group.places[like]) for x in parts]


def _on_own_matrices(group: Group, is_padded: bool, *blocks: Array) -> list[Array]:
    """Return one device's results. The last block says which rows of the others are matrices."""
    first, places = group.graph, group.places
    graph = _as_jax_runs_it(for_one_matrix(first, places))
    rows = {n: blocks[n] for n in range(len(first.inputs)) if not group.is_shared(n)}

    def one(row: dict[int, Array]) -> list[Array]:
        operands = [
            jnp.expand_dims(row[n], places[value]) if value in places else row.get(n, blocks[n])
            for n, value in enumerate(first.inputs)
        ]
        pairs = zip(evaluate(graph, operands, {}), first.outputs, strict=True)
        return [jnp.squeeze(x, places[value]) if places else x for x, value in pairs]

    def nothing(_: dict[int, Array]) -> list[Array]:
        return [jnp.zeros(group.row_shape(value), value.dtype) for value in first.outputs]

    if all(_can_be_batched(op, is_padded) for op in graph.all_ops()):
        return jax.vmap(one)(rows)
    if not is_padded:
        return lax.map(one, rows)
    return lax.map(lambda pair: lax.cond(pair[0], one, nothing, pair[1]), (blocks[-1], rows))


def _can_be_batched(op: Op, is_padded: bool) -> bool:
    """Under `vmap` a `cond` would run all its branches, and an iteration on padding may not end."""
    if op.name in MATRIX_OPS:
        return not is_padded
    return op.name in BUILT_IN or op.name == "scan"


def _as_jax_runs_it(graph: Graph) -> Graph:
    """Take back the rules and the operands that `canonical_graph` has given some ops."""
    ops = (
        attrs.evolve(
            op,
            params={name: x for name, x in op.params.items() if name != GIVEN_RULE},
            inputs=op.inputs[:1] if op.name in EXTREMES else op.inputs,
            bodies=(*map(_as_jax_runs_it, op.bodies),),
        )
        for op in graph.ops
    )
    return attrs.evolve(graph, ops=(*ops,))
