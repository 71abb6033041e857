"""The work of an op on one device: its floating-point operations, and its time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from reshard.hardware.machine import Machine
from reshard.ir.graph import REGION, Graph, Op
from reshard.rules import shapes
from reshard.rules.registry import rule_for
from reshard.rules.rule import OpCollective, Rule, Strategy
from reshard.rules.strategies import blank_of

SAME_BYTES = frozenset(
    {"constrain", "copy", "local_map_argument", "local_map_result", "name", "reshape", "squeeze"}
    | {"stop_gradient"}
)
VIEWS = SAME_BYTES | {"after", "broadcast_in_dim", "iota", "optimization_barrier", "transpose"}
"""Ops that XLA folds into their readers, at no cost."""
READS_A_PART = frozenset({"gather", "dynamic_slice", "slice"})
WRITES_A_PART = frozenset(
    {"dynamic_update_slice", "scatter", "scatter-add", "scatter-sub", "scatter-mul"}
    | {"scatter-min", "scatter-max"}
)


def is_matmul(op: Op, rule: Rule) -> bool:
    """Whether it does many operations for each element that it reads, as a matmul does."""
    return (
        op.name in ("dot_general", "conv_general_dilated")
        or bool(rule.flops)
        or REGION in op.params
    )


def is_reduction(op: Op) -> bool:
    return op.name.startswith(("reduce_", "argm")) and "axes" in op.params


def calls_of(op: Op, rule: Rule, at: Strategy) -> Sequence[OpCollective]:
    return rule.calls(op, at) if rule.calls else ()


def flops_of(op: Op, rule: Rule, at: Strategy) -> int:
    if rule.flops:
        return rule.flops(op, at)
    if REGION in op.params:
        return sum(times * flops_of(*inner) for times, inner in _inside(op.params[REGION], at))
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
    """Return an op's time by the roofline model. Only a matmul can be bound by its operations.

    A chain of elementwise ops is fused, so each is charged one pass and not all its operands.
    """
    if op.bodies or op.name in VIEWS:
        return 0
    if REGION in op.params:
        inside = _inside(op.params[REGION], at)
        return sum(times * work_seconds(*inner, machine) for times, inner in inside)
    specs = (*at.operands, *at.results)
    if op.name in READS_A_PART or op.name in WRITES_A_PART:
        specs = at.results if op.name in READS_A_PART else at.operands[1:]
    passing = max((spec.block_bytes for spec in specs), default=0) / machine.memory_bandwidth
    return max(passing, flops_of(op, rule, at) / machine.flops if is_matmul(op, rule) else 0)


def _inside(code: Graph, at: Strategy) -> Iterator[tuple[int, tuple[Op, Rule, Strategy]]]:
    """Yield how often each op of per-device code runs, with the op, its rule and its strategy."""
    for spec in (*at.operands, *at.results)[:1]:
        for op in code.ops:
            yield 1, (op, rule_for(op), blank_of(op.inputs, op.outputs, spec.process_mesh))
            for body in op.bodies:
                yield from ((op.turns * times, inner) for times, inner in _inside(body, at))
