"""Partial to Replicated: an all-reduce."""

from collections.abc import Iterator

from reshard.functions.base import Described, ReshardFunction, change_of, specs_of
from reshard.functions.step import Move, Step
from reshard.functions.suggestions import is_integer_average, pending_axes
from reshard.layout.changes import change_between, with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec


class PToRReshardFunction(ReshardFunction):
    """Reduces along Partial axes with `psum`, or the all-reduce that the options name."""

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        change = change_of(tensor, dist_attr)
        return change.keeps_cuts and reduces(tensor, dist_attr)

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        axes, elsewhere = pending_axes(spec, goal), goal.process_mesh != spec.process_mesh
        # Where the goal cuts along a reduced axis, a reduce-scatter moves half as much.
        if axes and (elsewhere or not any(goal.placements[axis].is_shard() for axis in axes)):
            yield with_placement(spec.dist_attr, axes)

    def step(self, move: Move) -> Step:
        return Step(move.all_reduce(change_between(move.source, move.target).reduced))


def reduces(tensor: Described, dist_attr: TensorDistAttr) -> bool:
    """Whether the move reduces some axes, soundly, and starts no new reduction."""
    change, (source, _) = change_of(tensor, dist_attr), specs_of(tensor, dist_attr)
    sound = change.reduced == source.geometry.partial_axes or not is_integer_average(source)
    return bool(change.reduced) and not change.deferred and sound
