"""Partial to Partial of another reduce type."""

from collections.abc import Iterator, Sequence

from jax import Array

from reshard.collectives.base import GroupCollective
from reshard.collectives.reductions import AVG, SUM, divided
from reshard.functions.p_to_r import all_reduces
from reshard.functions.r_to_p import deferred
from reshard.functions.staged import Move, StagedFunction, Work
from reshard.layout import dtypes
from reshard.layout.changes import Change, with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.placements import Partial
from reshard.layout.spec import TensorSpec


class PToPReshardFunction(StagedFunction):
    """Between sum and avg, wide floats are scaled in place. Any other change reduces first."""

    _computes = True

    def _makes(self, change: Change, source: TensorSpec) -> bool:
        return bool(change.reduced) and change.reduced == change.deferred and change.keeps_cuts

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        wanted = next(iter(goal.partial_status.values()), None)
        if wanted and spec.geometry.reduce_type not in (None, wanted):
            yield with_placement(spec.dist_attr, spec.geometry.partial_axes, Partial(wanted))

    def _collectives(self, move: Move) -> Sequence[GroupCollective]:
        return () if _scales(move) else all_reduces(move)

    def _unpack(self, received: list[Array], block: Array, move: Move) -> Array:
        if not _scales(move):
            return deferred(received[0], move)
        count = move.source.geometry.count(move.change.reduced)
        return block * count if move.target.geometry.reduce_type is AVG else divided(block, count)

    def _work(self, move: Move) -> Work:
        return Work(move.target.block_bytes, 0 if _scales(move) else move.target.block_bytes)


def _scales(move: Move) -> bool:
    dtype = move.source.dtype
    wide = dtypes.is_inexact(dtype) and not dtypes.is_narrow_float(dtype)
    return wide and {move.source.geometry.reduce_type, move.target.geometry.reduce_type} == {
        SUM,
        AVG,
    }
