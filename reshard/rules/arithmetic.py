"""Rules for elementwise ops, matmuls and reductions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.reductions import ALL, ANY, MAX, MIN, PROD, SUM
from reshard.ir.graph import Op, Value
from reshard.layout.dtypes import is_inexact
from reshard.layout.placements import ReduceType
from reshard.rules.factors import Factor
from reshard.rules.indices import global_indices
from reshard.rules.rule import EVERY_TYPE, SUMS, Rule, Scaling, Strategy, aligned, einsum, together

NONLINEAR = """
    abs acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt ceil clamp clz complex cos cosh cospi digamma eq eq_to erf erf_inv erfc exp exp2 exp2m1
    expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to
    lgamma log log1p log2 log2p1 logistic lt lt_to ne nextafter not one_minus_square philox2x32
    philox4x32 polygamma polynomial population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi threefry2x32 threefry4x32 xor
    zeta
"""
# A Partial passes only between equal dtypes, so a conversion that changes anything reduces first.
_COMMUTING: dict[str, frozenset[ReduceType]] = {
    **dict.fromkeys(["add", "add_any", "sub", "neg", "conj"], SUMS),
    **dict.fromkeys(["copy", "name", "stop_gradient", "convert_element_type"], EVERY_TYPE),
    "max": frozenset({MAX}),
    "min": frozenset({MIN}),
    "or": frozenset({ANY}),
    "and": frozenset({ALL}),
}
_REDUCTIONS = {
    "reduce_sum": SUM,
    "reduce_max": MAX,
    "reduce_min": MIN,
    "reduce_prod": PROD,
    "reduce_or": ANY,
    "reduce_and": ALL,
}
EXTREMES = {"argmax": MAX, "argmin": MIN}


def _elementwise(op: Op) -> Rule:
    if op.name in _COMMUTING:
        return Rule(aligned(op), linear=together(op), passes=_COMMUTING[op.name])
    return Rule(aligned(op))


def _is_known(value: Value, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    return isinstance(value.constant, np.ndarray) and bool(test(value.constant).any())


def _multiply(op: Op) -> Rule:
    # A term of 0 times infinity would be NaN.
    infinite = any(_is_known(value, np.isinf) for value in op.inputs)
    return Rule(aligned(op), linear=() if infinite else ((0,), (1,)), scaling=Scaling.PRODUCT)


def _divide(op: Op) -> Rule:
    exact = is_inexact(op.outputs[0].dtype) and not _is_known(op.inputs[1], lambda x: x == 0)
    return Rule(aligned(op), linear=((0,),) if exact else (), scaling=Scaling.QUOTIENT)


def _select(op: Op) -> Rule:
    return Rule(aligned(op), linear=together(op, 1), passes=EVERY_TYPE)


def _bitcast(op: Op) -> Rule:
    ranks = op.inputs[0].ndim, op.outputs[0].ndim
    return Rule(einsum(*([d if d < min(ranks) else None for d in range(n)] for n in ranks)))


def matmul_rule(factors: tuple[Factor, ...], **more: Any) -> Rule:
    """Return the rule of an op that contracts its first two operands, as a matmul does."""
    return Rule(factors, SUM, masked=(0, 1), linear=((0,), (1,)), scaling=Scaling.PRODUCT, **more)


def matmul_labels(op: Op, dimension_numbers: Any) -> list[list[tuple[str, int]]]:
    """Return a kind and a number for each dim of a matmul's two sides, and of its result."""
    contracted, batch = dimension_numbers
    sides: list[list[tuple[str, int]]] = []
    for side, value, summed, shared in zip("lr", op.inputs[:2], contracted, batch, strict=True):
        names = {dim: ("sum", n) for n, dim in enumerate(summed)}
        names |= {dim: ("batch", n) for n, dim in enumerate(shared)}
        sides.append([names.get(dim, (side, dim)) for dim in range(value.ndim)])
    result = [("batch", n) for n in range(len(batch[0]))]
    result += [label for labels in sides for label in labels if label[0] in ("l", "r")]
    return [*sides, result]


def _dot(op: Op) -> Rule:
    return matmul_rule(einsum(*matmul_labels(op, op.params["dimension_numbers"])))


def _kept(op: Op) -> list[int]:
    reduced = op.params["dimensions" if op.name == "reduce" else "axes"]
    return [dim for dim in range(op.inputs[0].ndim) if dim not in reduced]


def _along_kept_dims(op: Op) -> Rule:
    """A reduction that no type of Partial stands for. Its initial values are scalars."""
    kept = _kept(op)
    operands = ([dim if dim in kept else None for dim in range(v.ndim)] for v in op.inputs)
    return Rule(einsum(*operands, *[kept] * len(op.outputs)))


def _reduction(op: Op) -> Rule:
    kind, dims = _REDUCTIONS[op.name], range(op.inputs[0].ndim)
    if kind in (ANY, ALL) and op.inputs[0].dtype != np.bool_:
        return _along_kept_dims(op)
    passes = SUMS if kind is SUM else frozenset({kind})
    return Rule(einsum(dims, _kept(op)), kind, masked=(0,), linear=((0,),), passes=passes)


def extreme(x: Array, op: Op) -> Array:
    """Return the value that an argmax or argmin looks for."""
    return (jnp.max if EXTREMES[op.name] is MAX else jnp.min)(x, op.params["axes"])


def _arg_extreme(op: Op) -> Rule:
    """`canonical_graph` adds the extreme as a second operand. Its least index is the result."""
    factors = einsum(range(op.inputs[0].ndim), _kept(op), _kept(op))
    return Rule(factors, MIN, masked=(0,), mask_as=EXTREMES[op.name], local=_first_index)


def _first_index(op: Op, at: Strategy, x: jax.Array, best: jax.Array) -> list[Array]:
    (dim,), (index,), own = op.params["axes"], op.bind(x), extreme(x, op)
    if not at.operands[0].geometry.dim_axes[dim]:
        return [index]
    found = global_indices(at.operands[0], dim, index)
    never = jnp.full_like(found, np.iinfo(found.dtype).max)
    return [lax.select((own == best) | (own != own), found, never)]


def _cumulative(op: Op) -> Rule:
    return Rule(aligned(op, [op.params["axis"]]), linear=((0,),) if op.name == "cumsum" else ())


RULES: dict[str, Callable[[Op], Rule]] = {
    **dict.fromkeys([*NONLINEAR.split(), *_COMMUTING], _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(EXTREMES, _arg_extreme),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], _cumulative),
    "mul": _multiply,
    "mulhi": _elementwise,
    "div": _divide,
    "select_n": _select,
    "bitcast_convert_type": _bitcast,
    "dot_general": _dot,
    **dict.fromkeys(["reduce", "reduce_xor"], _along_kept_dims),
}
