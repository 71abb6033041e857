"""What an op asks of one device: operations, and the time for them or for its memory's traffic."""

from __future__ import annotations

import math
from collections.abc import Sequence

from reshard.machine import Machine
from reshard.propagation.graph import Op
from reshard.propagation.rule import Call, Rule, Strategy
from reshard.propagation.rules import shapes

VIEWS = frozenset(
    {"broadcast_in_dim", "constrain", "copy", "iota", "name", "optimization_barrier", "reshape"}
    | {"after", "squeeze", "stop_gradient", "transpose"}
)
"""Ops that XLA folds into their readers, at no cost."""
READS_A_PART = frozenset({"gather", "dynamic_slice", "slice"})
WRITES_A_PART = frozenset(
    {"dynamic_update_slice", "scatter", "scatter-add", "scatter-sub", "scatter-mul"}
    | {"scatter-min", "scatter-max"}
)


def is_product(op: Op, rule: Rule) -> bool:
    """Whether it does many operations for each element that it reads, as a matmul does."""
    return op.name in ("dot_general", "conv_general_dilated") or rule.flops is not None


def calls_of(op: Op, rule: Rule, at: Strategy) -> Sequence[Call]:
    return rule.calls(op, at) if rule.calls else ()


def flops_of(op: Op, rule: Rule, at: Strategy) -> int:
    if rule.flops:
        return rule.flops(op, at)
    if op.name == "dot_general":
        (summed, _), _ = op.params["dimension_numbers"]
        terms = math.prod(at.operands[0].block_shape[dim] for dim in summed)
    elif op.name == "conv_general_dilated":
        kernel, (_, *dims) = at.operands[1].block_shape, op.params["dimension_numbers"].rhs_spec
        terms = math.prod(kernel[dim] for dim in dims)
    elif op.bodies or op.name in VIEWS or op.name in shapes.RULES or op.name in READS_A_PART:
        return 0
    else:
        specs = at.operands[1:] if op.name in WRITES_A_PART else (*at.operands, *at.results)
        return max((math.prod(spec.block_shape) for spec in specs), default=0)
    return 2 * terms * math.prod(at.results[0].block_shape)


def work_seconds(op: Op, rule: Rule, at: Strategy, machine: Machine) -> float:
    """Return a product's operations over their rate, or else the largest block over the memory's.

    A chain of elementwise ops is fused, so each is charged one pass and not all its operands.
    """
    if op.bodies or op.name in VIEWS:
        return 0
    specs = (*at.operands, *at.results)
    if op.name in READS_A_PART or op.name in WRITES_A_PART:
        specs = at.results if op.name in READS_A_PART else at.operands[1:]
    passing = max((spec.block_bytes for spec in specs), default=0) / machine.memory_bandwidth
    return max(passing, flops_of(op, rule, at) / machine.flops if is_product(op, rule) else 0)
