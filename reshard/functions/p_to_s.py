"""Partial to Shard: a reduce-scatter."""

from collections.abc import Iterator

from reshard.functions import blocks
from reshard.functions.base import Described, ReshardFunction, change_of
from reshard.functions.p_to_r import reduces
from reshard.functions.step import Move, Step
from reshard.functions.suggestions import finer_layouts, pending_axes
from reshard.layout import dtypes
from reshard.layout.changes import change_between
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.placements import ReduceType
from reshard.layout.spec import TensorSpec, with_layout


class PToSReshardFunction(ReshardFunction):
    """Reduces along Partial axes and leaves each device its piece, in one `psum_scatter`."""

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        change = change_of(tensor, dist_attr)
        scatters = set(change.split_axes) == set(change.reduced) and not change.joined_axes
        return scatters and reduces(tensor, dist_attr)

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        if axes := pending_axes(spec, goal):
            end = with_layout(spec, goal)
            yield from finer_layouts(spec, end, axes)
            # In stages, an average would be divided twice and a narrow float rounded twice.
            exact = spec.geometry.reduce_type is not ReduceType.AVG and not dtypes.is_narrow_float(
                spec.dtype
            )
            for axis in axes if exact and len(axes) > 1 else ():
                yield from finer_layouts(spec, end, [axis])

    def step(self, move: Move) -> Step:
        change, row = change_between(move.source, move.target), move.target.block_shape
        pieces = blocks.Pieces(move.source, move.target, change.split)
        written = pieces.bytes_to_stack(row)
        return Step(
            move.reduce_scatter(change.split_axes, row),
            pack=lambda block: [pieces.split(block)],
            copied_bytes=written,
            scratch_bytes=written,
        )
