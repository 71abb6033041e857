"""Replicated to Shard: each device keeps its own piece."""

from collections.abc import Iterator, Sequence

from jax import Array, lax

from reshard.functions import blocks
from reshard.functions.base import Described, ReshardFunction, change_of
from reshard.functions.step import Move, Step
from reshard.functions.suggestions import finer_layouts, goal_cuts, idle_axes, pending_axes
from reshard.layout.changes import change_between, with_cuts
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec, with_layout


class RToSReshardFunction(ReshardFunction):
    """Slices along replicated axes. Nothing moves."""

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        change = change_of(tensor, dist_attr)
        return bool(change.split_axes) and not change.joined_axes and change.keeps_terms

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        idle, end = idle_axes(spec), with_layout(spec, goal)
        if wanted := goal_cuts(spec, end, spec.geometry.replicated_axes):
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

    def step(self, move: Move) -> Step:
        source, target = move.source, move.target
        pieces = blocks.Pieces(source, target, change_between(source, target).split)

        def unpack(_: Sequence[Array], block: Array) -> Array:
            spread, start = pieces.spread(block), pieces.own_start()
            return lax.dynamic_slice(
                spread, start, target.block_shape, allow_negative_indices=False
            )

        spreading = pieces.passes * pieces.count * target.block_bytes
        return Step(
            unpack=unpack,
            copied_bytes=target.block_bytes + spreading,
            scratch_bytes=spreading,
            as_bits=True,
        )
