"""Replicated to Shard: each device keeps its own piece."""

from collections.abc import Iterator

from jax import Array, lax

from reshard.functions import blocks
from reshard.functions.staged import Move, StagedFunction, Work
from reshard.functions.suggestions import finer_layouts, goal_cuts, pending_axes
from reshard.layout.changes import Change, with_cuts
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec, with_layout


class RToSReshardFunction(StagedFunction):
    """Slices along replicated axes. Nothing moves."""

    def _makes(self, change: Change, source: TensorSpec) -> bool:
        return bool(change.split_axes) and not change.joined_axes and change.keeps_terms

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        idle, end = spec.geometry.replicated_axes, with_layout(spec, goal)
        if wanted := goal_cuts(spec, end, idle):
            yield with_cuts(spec.dist_attr, wanted)
        if idle and pending_axes(spec, goal):
            # An idle axis can take a share of a reduction.
            yield from finer_layouts(spec, end, idle)
            for axis in idle if len(idle) > 1 else ():
                yield from finer_layouts(spec, end, [axis])
        elif idle and goal.process_mesh == spec.process_mesh and any(spec.geometry.chains):
            # It can also thin out an all-to-all.
            cutting = [axis for axis in idle if not goal.placements[axis].is_replicated()]
            yield from finer_layouts(spec, end, cutting)

    def _unpack(self, received: list[Array], block: Array, move: Move) -> Array:
        axes, shape = move.change.split, move.target.block_shape
        pieces = blocks.spread(block, move.source, axes, move.target.geometry.cuts)
        starts = [move.group(group).rank() * n for group, n in zip(axes, shape, strict=True)]
        return lax.dynamic_slice(pieces, starts, shape, allow_negative_indices=False)

    def _work(self, move: Move) -> Work:
        passes = blocks.copies_to_rearrange(
            move.source, move.change.split, move.target.geometry.cuts
        )
        spread = (
            passes * move.target.block_bytes * move.source.geometry.count(move.change.split_axes)
        )
        return Work(move.target.block_bytes + spread, spread)
