"""Making XLA finish one value before it starts on other work.

An optimization barrier does that, unless the backend drops it. The work is then made to depend on
a condition that is never true, which XLA cannot know without the value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from reshard.devices.programs import per_device
from reshard.hardware.backends import Backend
from reshard.layout.spec import TensorSpec
from reshard.utils import compat


def drops_barriers(backend: Backend) -> bool:
    return compat.CPU_DROPS_BARRIERS and backend.platform == "cpu"


def block_after(anchor: Array, block: Array, backend: Backend) -> Array:
    """In per-device code, return `block` such that it can be used only once `anchor` is made."""
    if not drops_barriers(backend):
        return lax.optimization_barrier((block, anchor))[0]
    return lax.select(_never(anchor), jnp.zeros_like(block), block)


def materialised(block: Array, backend: Backend) -> Array:
    """In per-device code, return `block` such that XLA computes it once for all of its readers."""

    def behind_condition(block: Array) -> Array:
        return lax.cond(_never(block), jnp.zeros_like, lambda block: block, block)

    if not compat.CPU_DROPS_BARRIERS:
        return lax.optimization_barrier(block)
    if drops_barriers(backend):
        return behind_condition(block)
    # Values depend on it, so it must also hold where a plan for an accelerator is tried on CPU.
    return lax.platform_dependent(block, cpu=behind_condition, default=lax.optimization_barrier)


def run_after(
    anchor: Array,
    spec: TensorSpec,
    program: Callable[..., Sequence[Array]],
    operands: Sequence[Array],
    backend: Backend,
) -> Sequence[Array]:
    """Trace `program` to run once a tensor's storage is made. No operand is copied for that."""
    if not drops_barriers(backend):
        return program(*lax.optimization_barrier((operands, anchor))[0])

    def zeros(*operands: Array) -> Sequence[Array]:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(program, *operands))

    never = per_device(_never, spec.process_mesh, spec, jax.P())(anchor)
    return lax.cond(never, zeros, program, *operands)


def _never(block: Array) -> Array:
    """No element is both NaN and 0. XLA knows that of integers, so a barrier hides the 0."""
    first = block[(0,) * block.ndim]
    if jnp.issubdtype(first.dtype, jnp.inexact):
        return (first != first) & (first == jnp.zeros_like(first))
    return lax.optimization_barrier(jnp.bool_(False)) & (first != 0)
