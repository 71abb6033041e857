"""Partial to Partial of another reduce type."""

from collections.abc import Iterator

from reshard.collectives.reductions import AVG, SUM, divided
from reshard.functions.base import Described, ReshardFunction, change_of
from reshard.functions.r_to_p import deferred
from reshard.functions.step import Move, Step
from reshard.layout import dtypes
from reshard.layout.changes import change_between, with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.placements import Partial
from reshard.layout.spec import TensorSpec


class PToPReshardFunction(ReshardFunction):
    """From avg to sum, wide floats are divided in place. Any other change reduces first."""

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        change = change_of(tensor, dist_attr)
        return bool(change.reduced) and change.reduced == change.deferred and change.keeps_cuts

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        wanted = next(iter(goal.partial_status.values()), None)
        if wanted and spec.geometry.reduce_type not in (None, wanted):
            yield with_placement(spec.dist_attr, spec.geometry.partial_axes, Partial(wanted))

    def step(self, move: Move) -> Step:
        source, target = move.source, move.target
        axes, size = change_between(source, target).reduced, target.block_bytes
        is_wide = dtypes.is_inexact(source.dtype) and not dtypes.is_narrow_float(source.dtype)
        if not is_wide or (source.geometry.reduce_type, target.geometry.reduce_type) != (AVG, SUM):
            return Step(
                move.all_reduce(axes),
                unpack=lambda received, _: deferred(received[0], move),
                copied_bytes=size,
                scratch_bytes=size,
            )
        count = source.geometry.count(axes)
        return Step(unpack=lambda _, block: divided(block, count), copied_bytes=size)
