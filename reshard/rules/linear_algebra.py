"""Rules for linear algebra and FFT, which work on their last dims and repeat along the others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jax import Array

from reshard.functions.blocks import with_padding
from reshard.ir.graph import Op
from reshard.rules.factors import Factor, Same
from reshard.rules.rule import Rule, Strategy

_STEPS = {
    **dict.fromkeys(["cholesky", "lu", "triangular_solve"], 1),
    **dict.fromkeys(["geqrf", "householder_product", "ormqr", "symmetric_product"], 2),
    **dict.fromkeys(["hessenberg", "qr", "tridiagonal"], 4),
    "eigh": 9,
    **dict.fromkeys(["eig", "schur", "svd"], 25),
}
"""The ops on matrices, each with about how many times n**3 operations it takes on one of n x n."""
MATRIX_OPS = frozenset(_STEPS)


def _leading(op: Op, rank: int) -> tuple[Factor, ...]:
    """Return a factor for each dim that the first operand has before its last `rank`."""
    tensors = range(len(op.inputs) + len(op.outputs))
    return tuple(Same(tuple((t, dim) for t in tensors)) for dim in range(op.inputs[0].ndim - rank))


def _with_zeros(op: Op, at: Strategy, *blocks: Array) -> Sequence[Array]:
    """An iteration may never end on what padding holds, and a library may pair up rows."""
    return op.bind(*map(with_padding, blocks, at.operands))


def _on_matrices(op: Op) -> Rule:
    factors = _leading(op, 2)
    if op.name == "triangular_solve":
        # Each right-hand side is solved on its own.
        dim = op.inputs[1].ndim - (1 if op.params["left_side"] else 2)
        factors += (Same(((1, dim), (2, dim))),)
    return Rule(factors, local=_with_zeros, flops=_matrix_flops)


def _matrix_flops(op: Op, at: Strategy) -> int:
    elements = math.prod(at.operands[op.name == "triangular_solve"].block_shape)
    return _STEPS[op.name] * elements * min(op.inputs[0].shape[-2:])


def _on_vectors(op: Op) -> Rule:
    return Rule(_leading(op, 1), local=_with_zeros)


def _fft(op: Op) -> Rule:
    factors = _leading(op, len(op.params["fft_lengths"]))
    return Rule(factors, linear=((0,),), local=_with_zeros, flops=_fft_flops)


def _fft_flops(op: Op, at: Strategy) -> int:
    stages = int(math.prod(op.params["fft_lengths"])).bit_length()
    return 5 * stages * min(math.prod(s.block_shape) for s in (*at.operands, *at.results))


RULES: dict[str, Callable[[Op], Rule]] = {
    **dict.fromkeys(_STEPS, _on_matrices),
    **dict.fromkeys(["lu_pivots_to_permutation", "tridiagonal_solve"], _on_vectors),
    "fft": _fft,
}
