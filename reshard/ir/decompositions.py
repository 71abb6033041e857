"""The primitives that are defined by other JAX code, which `spmd` partitions in their place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.sharding import get_abstract_mesh

from reshard.utils import compat


class Decomposition(NamedTuple):
    jaxpr: Any
    operands: Sequence[int]
    """The numbers of the primitive's operands that it takes."""


def _traced(function: Callable[..., Sequence[Array]], eqn: Any) -> Decomposition:
    """Trace a function of an equation's operands, as it would have been where that stands."""
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        mesh = get_abstract_mesh()
        axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        jaxpr = jax.make_jaxpr(function, axis_env=axes)(*(atom.aval for atom in eqn.invars))
    return Decomposition(jaxpr, range(len(eqn.invars)))


def _parameter(name: str) -> Callable[[Any], Decomposition]:
    return lambda eqn: Decomposition(eqn.params[name], range(len(eqn.invars)))


def _linear_solve(eqn: Any) -> Decomposition:
    """The operands are the constants of four functions, of which one solves, and the right side."""
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    operands = [*range(start, start + lengths.solve), *range(sum(lengths), len(eqn.invars))]
    return Decomposition(eqn.params["jaxprs"].solve, operands)


def _scaled_dot(eqn: Any) -> Decomposition:
    dims = eqn.params["dimension_numbers"]

    def scaled(x: Array, scale: Array, contracted: Sequence[int]) -> Array:
        for dim in contracted:
            scale = jnp.repeat(scale, x.shape[dim] // scale.shape[dim], dim)
        return x.astype(jnp.bfloat16) * scale.astype(jnp.bfloat16)

    def matmul(left: Array, right: Array, left_scale: Array, right_scale: Array) -> list[Array]:
        left, right = map(scaled, (left, right), (left_scale, right_scale), dims[0])
        return [lax.dot_general(left, right, dims, None, eqn.outvars[0].aval.dtype)]

    return _traced(matmul, eqn)


def _empty(eqn: Any) -> Decomposition:
    """An uninitialised array, such as a residual of a branch not taken, becomes zeros."""
    (result,) = eqn.outvars
    return _traced(lambda: [jnp.zeros(result.aval.shape, result.aval.dtype)], eqn)


def _custom_partitioning(eqn: Any) -> Decomposition | None:
    return _parameter("call")(eqn) if eqn.params["sharding_rule"] is None else None


HIGH_CALLS: dict[str, Callable[[Any], Decomposition | None]] = {
    compat.HIGH_CALL: lambda eqn: _traced(compat.lowered_form(eqn), eqn)
}
DECOMPOSITIONS = HIGH_CALLS | {
    "composite": lambda eqn: Decomposition(compat.composite_body(eqn), range(len(eqn.invars))),
    "custom_linear_solve": _linear_solve,
    "custom_partitioning": _custom_partitioning,
    "empty": _empty,
    "empty2": _empty,
    "linear_call": _parameter("callee"),
    "remat_opt": _parameter("fwd_jaxpr"),
    "scaled_dot": _scaled_dot,
}
