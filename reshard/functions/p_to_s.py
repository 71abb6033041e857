"""Partial to Shard: a reduce-scatter."""

import math
from collections.abc import Iterator, Sequence

from jax import Array

from reshard.collectives.base import GroupCollective
from reshard.collectives.reducers import reduce_scatterers
from reshard.functions import blocks
from reshard.functions.p_to_r import reduces
from reshard.functions.staged import Move, StagedFunction, Work
from reshard.functions.suggestions import finer_layouts, pending_axes
from reshard.layout import dtypes
from reshard.layout.changes import Change
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.placements import ReduceType
from reshard.layout.spec import TensorSpec, with_layout


class PToSReshardFunction(StagedFunction):
    """Reduces along Partial axes and leaves each device its piece, in one `psum_scatter`."""

    _computes = True

    def _makes(self, change: Change, source: TensorSpec) -> bool:
        scatters = set(change.split_axes) == set(change.reduced) and not change.joined_axes
        return scatters and reduces(change, source)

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

    def _collectives(self, move: Move) -> Sequence[GroupCollective]:
        group = move.group(move.change.split_axes)
        return reduce_scatterers(group, move.reduction(group), move.options)

    def _row(self, move: Move) -> int:
        return math.prod(move.target.block_shape)

    def _pack(self, block: Array, move: Move) -> list[Array]:
        return [blocks.split(block, move.source, move.change.split, move.target.geometry.cuts)]

    def _unpack(self, received: list[Array], block: Array, move: Move) -> Array:
        return received[0].reshape(move.target.block_shape)

    def _work(self, move: Move) -> Work:
        source, target, axes = move.source, move.target, move.change.split
        passes = blocks.copies_to_rearrange(source, axes, target.geometry.cuts)
        passes += not blocks.rows_are_contiguous(source, axes, target.block_shape)
        written = passes * target.block_bytes * source.geometry.count(move.change.split_axes)
        return Work(written, written)
