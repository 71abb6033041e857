"""Shard to Partial: each piece, set in a block that changes nothing, becomes a term."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array, lax

from reshard.collectives.base import GroupCollective
from reshard.collectives.moves import AllGather
from reshard.collectives.reductions import AVG, SUM, can_scale, identity
from reshard.collectives.wire import from_bits, to_bits
from reshard.functions import blocks
from reshard.functions.s_to_r import gather_work, gathered
from reshard.functions.staged import Move, StagedFunction, Work
from reshard.layout.changes import Change, with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec


class SToPReshardFunction(StagedFunction):
    """Nothing moves, except to an avg whose dtype could overflow when scaled: that gathers."""

    def _makes(self, change: Change, source: TensorSpec) -> bool:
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

    def _collectives(self, move: Move) -> Sequence[GroupCollective]:
        return [AllGather(move.group(move.change.joined_axes))] if _gathers(move) else ()

    def _unpack(self, received: list[Array], block: Array, move: Move) -> Array:
        if _gathers(move):
            return gathered(received[0], move)
        source, target, axes = move.source, move.target, move.change.joined
        assert target.geometry.reduce_type is not None
        if target.geometry.reduce_type is AVG:
            count = source.geometry.count(move.change.joined_axes)
            block = to_bits(from_bits(block, source.dtype) * count)
        sides = list(zip(axes, block.shape, strict=True))
        filler = to_bits(jnp.asarray(identity(target.geometry.reduce_type, source.dtype)))
        empty = jnp.full([source.geometry.count(group) * n for group, n in sides], filler)
        starts = [move.group(group).rank() * n for group, n in sides]
        term = blocks.pack(
            lax.dynamic_update_slice(empty, block, starts), target, axes, source.geometry.cuts
        )
        return (
            term if target.geometry.reduce_type in (SUM, AVG) else blocks.with_padding(term, target)
        )

    def _work(self, move: Move) -> Work:
        if _gathers(move):
            return gather_work(move)
        passes = blocks.copies_to_rearrange(
            move.target, move.change.joined, move.source.geometry.cuts
        )
        spread = (
            passes * move.source.block_bytes * move.source.geometry.count(move.change.joined_axes)
        )
        copied = move.target.block_bytes + move.source.block_bytes + spread
        return Work(copied, spread + move.target.block_bytes * bool(passes))


def _gathers(move: Move) -> bool:
    return move.target.geometry.reduce_type is AVG and not can_scale(move.target.dtype)
