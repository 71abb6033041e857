"""The work of an op on one device: its floating-point operations, and its time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import lax

from reshard.hardware.machine import Machine, chip_of, stream_rate
from reshard.ir.graph import REGION, TRANSFER, Graph, Op
from reshard.layout.spec import TensorSpec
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

_NARROW = ("BF16_BF16_F32", "BF16_BF16_BF16", "F16_F16_F32", "F16_F16_F16")
_FORMATS = {"ANY": "float8", "TF32": "tf32", "F32": "float32", "F64": "float64"}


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
    if op.name == TRANSFER and (rate := chip_of(machine).host_rate):
        return at.results[0].block_bytes / rate
    specs = (*at.operands, *at.results)
    if op.name in READS_A_PART or op.name in WRITES_A_PART:
        specs = at.results if op.name in READS_A_PART else at.operands[1:]
    sizes = [stored_bytes(spec, machine) for spec in specs]
    if not is_matmul(op, rule):
        return max(sizes, default=0) / stream_rate(machine)
    chip = chip_of(machine)
    if narrows_operands(op) and chip.matmul_speeds:
        # The kernels that write its operands narrow them.
        sizes[:2] = (
            n * 2 // max(s.dtype.itemsize, 2) for n, s in zip(sizes[:2], specs, strict=False)
        )
    passing = sum(sizes) if machine.backend.launches_kernels else max(sizes, default=0)
    rate = machine.flops * chip.matmul_share * _speed(op, machine)
    flops = flops_of(op, rule, at) * _padding_of_tiles(op, at, machine)
    return chip.matmul_seconds + max(passing / stream_rate(machine), flops / rate)


def _speed(op: Op, machine: Machine) -> float:
    """Return how much faster than in bfloat16 a matmul runs, by its dtypes and its precision."""
    speeds, precision = chip_of(machine).matmul_speeds, op.params.get("precision")
    if not speeds or not op.inputs:
        return 1
    dtype = max((v.dtype for v in op.inputs[:2]), key=lambda dtype: dtype.itemsize)
    if isinstance(precision, lax.DotAlgorithmPreset) and precision.name != "DEFAULT":
        # Its name gives the operands' format first, and the number of passes last.
        words = precision.name.split("_")
        passes = int(words[-1][1:]) if words[-1].startswith("X") else 1
        return speeds.get(_FORMATS.get(words[0], ""), 1) / passes
    levels = precision if isinstance(precision, tuple) else (precision,)
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    size = dtype.itemsize // (1 + is_complex)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return speeds.get("int8" if size == 1 else "float32", 1)
    if size == 4 and lax.Precision.HIGHEST not in levels:
        name = "high" if lax.Precision.HIGH in levels and "high" in speeds else "tf32"
    else:
        name = f"float{8 * size}"
    return speeds.get(name, 1) / (4 if is_complex else 1)


def _padding_of_tiles(op: Op, at: Strategy, machine: Machine) -> float:
    """Return how many times its own operations a matmul takes, if it works on whole tiles."""
    if not (tile := chip_of(machine).tile) or op.name != "dot_general":
        return 1
    (summed, _), (batch, _) = op.params["dimension_numbers"]
    left, right = (spec.block_shape for spec in at.operands)
    terms, alike = (math.prod(left[dim] for dim in dims) for dims in (summed, batch))
    short, long = sorted(math.prod(shape) // max(terms * alike, 1) for shape in (left, right))
    sides = (terms, tile[1]), (long, tile[1]), (short, tile[0])
    return math.prod(math.ceil(n / step) * step / n for n, step in sides if n)


def stored_bytes(spec: TensorSpec, machine: Machine) -> int:
    """Return the memory of a block. With tiles, XLA puts the two dims last that pad the least."""
    shape, size = spec.block_shape, spec.block_bytes
    if not (tile := chip_of(machine).tile) or not shape or not size:
        return size
    rows = tile[0] * max(4 // spec.dtype.itemsize, 1)
    pairs = itertools.permutations(shape, 2) if shape[1:] else [(1, *shape)]
    # Fewer rows than a tile has get a flatter tile.
    steps = ((m, n, min(rows, 1 << (m - 1).bit_length())) for m, n in pairs)
    return min(
        size // (m * n) * math.ceil(m / step) * step * math.ceil(n / tile[1]) * tile[1]
        for m, n, step in steps
    )


def _inside(code: Graph, at: Strategy) -> Iterator[tuple[int, tuple[Op, Rule, Strategy]]]:
    """Yield how often each op of per-device code runs, with the op, its rule and its strategy."""
    for spec in (*at.operands, *at.results)[:1]:
        for op in code.ops:
            yield 1, (op, rule_for(op), blank_of(op.inputs, op.outputs, spec.process_mesh))
            for body in op.bodies:
                yield from ((op.turns * times, inner) for times, inner in _inside(body, at))


def narrows_operands(op: Op) -> bool:
    """Whether it is a matmul whose algorithm takes 16 bits of each operand, or fewer."""
    precision = op.params.get("precision")
    return isinstance(precision, lax.DotAlgorithmPreset) and precision.name in _NARROW
