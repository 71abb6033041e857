"""Shard to Partial: each device pads its piece with the reduction's identity to make a term."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.reductions import AVG, SUM, identity
from reshard.collectives.wire import to_bits
from reshard.functions import blocks
from reshard.functions.base import Described, ReshardFunction, change_of
from reshard.functions.s_to_r import gathering
from reshard.functions.step import Move, Step
from reshard.layout.changes import change_between, with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec


class SToPReshardFunction(ReshardFunction):
    """Nothing is sent, unless the target is an avg. That gathers, as scaling could overflow."""

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        change = change_of(tensor, dist_attr)
        defers = change.deferred and set(change.deferred) == set(change.joined_axes)
        return bool(defers) and not change.split_axes and not change.reduced

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        if goal.process_mesh != spec.process_mesh or not goal.is_partial():
            return
        yield goal
        axes = [axis for axis in goal.partial_status if spec.placements[axis].is_shard()]
        # The terms only grow, so this is worth doing early only if R to P is all that is left.
        idle = [axis for axis in goal.partial_status if spec.placements[axis].is_replicated()]
        if axes and idle and spec.geometry.reduce_type in (None, goal.partial_status[axes[0]]):
            yield with_placement(spec.dist_attr, axes, goal.placements[axes[0]])

    def step(self, move: Move) -> Step:
        source, target, reduce_type = move.source, move.target, move.target.geometry.reduce_type
        assert reduce_type is not None
        if reduce_type is AVG:
            return gathering(move)
        pieces = blocks.Pieces(target, source, change_between(source, target).joined)

        def unpack(_: Sequence[Array], block: Array) -> Array:
            filler = to_bits(jnp.asarray(identity(reduce_type, source.dtype)))
            empty = jnp.full(np.multiply(pieces.counts, block.shape), filler)
            term = pieces.pack(lax.dynamic_update_slice(empty, block, pieces.own_start()))
            return term if reduce_type is SUM else blocks.with_padding(term, target)

        spreading = pieces.passes * pieces.count * source.block_bytes
        return Step(
            unpack=unpack,
            copied_bytes=target.block_bytes + source.block_bytes + spreading,
            scratch_bytes=spreading + target.block_bytes * bool(spreading),
            as_bits=True,
        )
