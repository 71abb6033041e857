"""Partial to Replicated: an all-reduce."""

from collections.abc import Iterator, Sequence

from jax import Array

from reshard.collectives.base import GroupCollective
from reshard.collectives.reducers import all_reducers
from reshard.functions.staged import Move, StagedFunction, Work
from reshard.functions.suggestions import is_integer_average, pending_axes
from reshard.layout.changes import Change, with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec


class PToRReshardFunction(StagedFunction):
    """Reduces along Partial axes with `psum`, or the all-reduce that the options name."""

    _computes = True

    def _makes(self, change: Change, source: TensorSpec) -> bool:
        return reduces(change, source) and change.keeps_cuts

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        axes, elsewhere = pending_axes(spec, goal), goal.process_mesh != spec.process_mesh
        # Where the goal cuts along a reduced axis, a reduce-scatter moves half as much.
        if axes and (elsewhere or not any(goal.placements[axis].is_shard() for axis in axes)):
            yield with_placement(spec.dist_attr, axes)

    def _collectives(self, move: Move) -> Sequence[GroupCollective]:
        return all_reduces(move)

    def _unpack(self, received: list[Array], block: Array, move: Move) -> Array:
        return received[0]

    def _work(self, move: Move) -> Work:
        return Work()


def reduces(change: Change, source: TensorSpec) -> bool:
    """Whether the change reduces some axes, soundly, and starts no new reduction."""
    sound = change.reduced == source.geometry.partial_axes or not is_integer_average(source)
    return bool(change.reduced) and not change.deferred and sound


def all_reduces(move: Move) -> Sequence[GroupCollective]:
    group = move.group(move.change.reduced)
    return all_reducers(group, move.reduction(group), move.options)
