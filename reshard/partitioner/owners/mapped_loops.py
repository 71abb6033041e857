"""A `while_loop` over matrices under `vmap`, rewritten as a loop that can be partitioned.

Under `vmap` its test has one result for each row, and such a loop has no rule. Shampoo's iteration
for an inverse root is one. The loop that replaces it runs while any row is active, and leaves the
other rows as they are, which is what JAX itself compiles.
"""

from __future__ import annotations

import functools
from typing import Any

import attrs
from jax import Array, lax

from reshard.ir.graph import Op
from reshard.ir.reader import Reader
from reshard.partitioner.owners.matrices import is_matrix_op, must_stay
from reshard.rules.registry import can_be_cut, registered_for
from reshard.utils import compat

_MAPPED = "is_mapped"


def as_plain_loop(op: Op) -> list[Op]:
    """Return the ops that stand for such a loop, or none for any other op."""
    if op.name != "while" or op.bodies or not can_be_cut(op) or registered_for(op):
        return []
    code = (Reader().graph(op.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    inner = [inner for graph in code for inner in graph.all_ops()]
    if not any(map(is_matrix_op, inner)) or any(map(must_stay, (op, *inner))):
        return []
    ops: list[Op] = []
    Reader().inline_all(functools.partial(_run, op), op.inputs, ops, op, op.outputs)
    last = max(number for number, new in enumerate(ops) if new.name == "while")
    ops[last] = attrs.evolve(ops[last], params=ops[last].params | {_MAPPED: True})
    return ops


def tests_of_rows(op: Op) -> tuple[Op, ...]:
    """Return the ops that ask whether any row is active. They may ask it of only some rows."""
    return op.bodies[0].ops if _MAPPED in op.params else ()


def _run(op: Op, *operands: Array) -> list[Array]:
    first = op.params["cond_nconsts"]
    end = first + op.params["body_nconsts"]

    def called(name: str, *arguments: Array) -> list[Array]:
        return compat.eval_jaxpr(*compat.opened(op.params[name]), *arguments)

    def with_test(values: list[Array]) -> tuple[Array, list[Array]]:
        return called("cond_jaxpr", *operands[:first], *values)[0], values

    def turn(carry: tuple[Array, list[Array]]) -> Any:
        is_active, old = carry
        new = called("body_jaxpr", *operands[first:end], *old)
        masks = (lax.broadcast_in_dim(is_active, x.shape, range(is_active.ndim)) for x in old)
        return with_test([*map(lax.select, masks, new, old)])

    return lax.while_loop(lambda carry: carry[0].any(), turn, with_test([*operands[end:]]))[1]
