"""Rules for slices whose start is computed, such as reads and writes of a cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.reductions import ANY, SUM
from reshard.ir.graph import Op
from reshard.layout.spec import TensorSpec
from reshard.rules.indices import clamped, global_indices, held_before, held_or_zero, local_places
from reshard.rules.rule import EVERY_TYPE, Rule, Strategy, einsum


def _labels(whole: Sequence[int], window: Sequence[int]) -> tuple[range, list[int | None]]:
    """Along a dim that is taken whole, every start is clamped to 0, on a block too."""
    return range(len(whole)), [dim if n == whole[dim] else None for dim, n in enumerate(window)]


def _slice(op: Op) -> Rule:
    """Where the window moves along a cut dim, each device gives what it holds and zeros else."""
    whole, window = _labels(op.inputs[0].shape, op.outputs[0].shape)
    return Rule(
        einsum(whole, *[()] * len(whole), window),
        ANY if op.inputs[0].dtype == np.bool_ else SUM,
        linear=((0,),),
        passes=EVERY_TYPE,
        local=_slice_block,
    )


def _update(op: Op) -> Rule:
    whole, window = _labels(op.inputs[0].shape, op.inputs[1].shape)
    factors = einsum(whole, window, *[()] * len(whole), whole)
    return Rule(factors, linear=((0, 1),), passes=EVERY_TYPE, local=_update_block)


def _crossed(spec: TensorSpec, window: Sequence[int]) -> list[int]:
    """Return the cut dims along which the window moves."""
    return [d for d, n in enumerate(window) if n < spec.shape[d] and spec.geometry.chains[d]]


def _around(
    block: Array, spec: TensorSpec, window: Sequence[int], starts: Sequence[Array]
) -> tuple[Array, list[Array], list[Array]]:
    """Return a part of the block with all that it holds of a window, and where both start."""
    starts = [clamped(start, n - w) for start, n, w in zip(starts, spec.shape, window, strict=True)]
    sizes, places = [*map(min, window, block.shape)], [*starts]
    for dim in _crossed(spec, window):
        places[dim] = clamped(held_before(spec, dim, starts[dim]), block.shape[dim] - sizes[dim])
    return lax.dynamic_slice(block, places, sizes, allow_negative_indices=False), places, starts


def _along(dim: int, mask: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(mask, like.shape, [dim])


def _slice_block(op: Op, at: Strategy, block: Array, *given: Array) -> Sequence[Array]:
    spec, window = at.operands[0], op.outputs[0].shape
    if not (dims := _crossed(spec, window)):
        return op.bind(block, *given, slice_sizes=at.results[0].block_shape)
    part, places, starts = _around(block, spec, window, given)
    for dim in dims:
        found, is_held = local_places(spec, dim, starts[dim] + jnp.arange(window[dim]))
        part = jnp.take(part, found - places[dim], dim, mode="clip")
        part = held_or_zero(_along(dim, is_held, part), part)
    return [part]


def _update_block(op: Op, at: Strategy, block: Array, new: Array, *given: Array) -> Sequence[Array]:
    spec, window = at.operands[0], op.inputs[1].shape
    if not (dims := _crossed(spec, window)):
        return op.bind(block, new, *given)
    part, places, starts = _around(block, spec, window, given)
    is_written = jnp.ones(part.shape, bool)
    for dim in dims:
        rows = global_indices(spec, dim, places[dim] + jnp.arange(part.shape[dim])) - starts[dim]
        new = jnp.take(new, rows, dim, mode="clip")
        is_written &= _along(dim, (rows >= 0) & (rows < window[dim]), part)
    return op.bind(block, lax.select(is_written, new, part), *places)


RULES: dict[str, Callable[[Op], Rule]] = {"dynamic_slice": _slice, "dynamic_update_slice": _update}
