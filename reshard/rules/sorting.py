"""Rules for sorting, and for top-k, where each device puts forward its own best candidates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.moves import AllGather
from reshard.collectives.wire import from_bits, to_bits
from reshard.functions.blocks import resized
from reshard.hardware.links import links_of
from reshard.hardware.machine import Machine
from reshard.ir.graph import Op
from reshard.rules.factors import Chains, Factor, Seed, Sizes, cut_by
from reshard.rules.halos import is_in_order
from reshard.rules.indices import by_rank, global_indices, group_along
from reshard.rules.rule import OpCollective, Rule, Strategy, aligned


@attrs.frozen(cache_hash=True)
class _TopKFactor(Factor):
    """The dim that is searched, in the first slot, and those of the `k` best, which are whole."""

    length: int
    k: int

    def spread(self, seeds: Sequence[Seed], mesh: Sizes) -> Iterator[Chains]:
        for place, chain in self.given(seeds):
            if not place and (cut := cut_by(self.length, chain, mesh)) and cut.block > self.k:
                yield chain, (), ()


def _top_k(op: Op) -> Rule:
    dim = op.params["axis"]
    searched = _TopKFactor(((0, dim), (1, dim), (2, dim)), op.inputs[0].shape[dim], op.params["k"])
    return Rule(
        (*aligned(op, [dim]), searched), local=_top_k_block, needs_machine=True, calls=_gathers
    )


def _gathers(op: Op, at: Strategy) -> list[OpCollective]:
    group = group_along(at.operands[0], op.params["axis"])
    sizes = [(group.size - 1) * spec.block_bytes for spec in at.results]
    return [OpCollective("all_gather", group.axes, size) for size in sizes if group.axes]


def _top_k_block(op: Op, at: Strategy, block: Array, *, machine: Machine) -> Sequence[Array]:
    (spec,), dim, k = at.operands, op.params["axis"], op.params["k"]
    group, cut = group_along(spec, dim), spec.geometry.cuts[dim]
    if not group.axes:
        return op.bind(block)
    shape, gather = (
        at.results[0].block_shape,
        AllGather(group, links_of(group.mesh, machine)),
    )

    def best(size: int, block: Array) -> list[Array]:
        """No value is sure to lose against all others, so padding is left out and not masked."""
        found = op.bind(lax.slice_in_dim(block, 0, max(size, 1), axis=dim), k=min(max(size, 1), k))
        return [resized(x, shape) for x in found]

    def from_all(x: Array) -> Array:
        rows = from_bits(gather.run(to_bits(x))[0], x.dtype)
        joined = lax.collapse(jnp.moveaxis(rows, 0, dim), dim, dim + 2)
        is_real = np.arange(k) < cut.sizes[:, None]
        return joined if is_real.all() else jnp.take(joined, np.flatnonzero(is_real), dim)

    values, places = by_rank(group, cut.sizes.tolist(), best, block)
    values, indices = from_all(values), from_all(global_indices(spec, dim, places))
    if not is_in_order(cut):
        # Of equal values the first wins, which must be the one with the least index.
        indices, values = lax.sort((indices, values), dim)
    values, winners = op.bind(values)
    return [values, jnp.take_along_axis(indices, winners, dim, mode="clip")]


def _approx_top_k(op: Op) -> Rule:
    """What it misses depends on the length that it searches, so that dim stays whole."""
    return Rule(aligned(op, [op.params["reduction_dimension"] % op.inputs[0].ndim]))


RULES: dict[str, Callable[[Op], Rule]] = {
    "sort": lambda op: Rule(aligned(op, [op.params["dimension"]])),
    "top_k": _top_k,
    "approx_top_k": _approx_top_k,
}
