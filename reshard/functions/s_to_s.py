"""Shard to Shard of another dim: an all-to-all."""

import math
from collections.abc import Iterator, Sequence

from jax import Array

from reshard.collectives.base import GroupCollective
from reshard.collectives.moves import AllToAll
from reshard.functions import blocks
from reshard.functions.staged import Move, StagedFunction, Work
from reshard.functions.suggestions import goal_cuts, plain_shard, stray_axes
from reshard.layout.changes import Change, change_between, with_cuts, with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec, with_layout


class SToSReshardFunction(StagedFunction):
    """Moves the finest cuts of some dims to other dims, in one `all_to_all`."""

    def _makes(self, change: Change, source: TensorSpec) -> bool:
        same_axes = change.joined_axes and set(change.joined_axes) == set(change.split_axes)
        apart = not any(a and b for a, b in zip(change.joined, change.split, strict=True))
        return bool(same_axes) and apart and change.keeps_terms

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        end = with_layout(spec, goal)
        if goal.process_mesh != spec.process_mesh:
            # Cut like the goal, blocks cross to the other mesh in few rounds.
            stray = stray_axes(spec, end)
            for dim in (dim for dim, axes in enumerate(end.geometry.dim_axes) if axes and stray):
                lifted = with_placement(spec.dist_attr, stray)
                yield with_cuts(lifted, [(axis, plain_shard(dim)) for axis in stray])
            return
        change = change_between(spec, end)
        if wanted := goal_cuts(spec, end, change.joined_axes):
            yield with_cuts(spec.dist_attr, wanted)
        needy = [dim for dim, axes in enumerate(change.split) if axes]
        for old, axes in enumerate(change.joined):
            for moving in (axes[start:] for start in range(len(axes))):
                lifted = with_placement(spec.dist_attr, moving)
                for new in (dim for dim in needy if dim != old):
                    order = (*end.geometry.dim_axes[new], *moving)
                    cuts = [(axis, plain_shard(new)) for axis in sorted(moving, key=order.index)]
                    yield with_cuts(lifted, cuts)

    def _collectives(self, move: Move) -> Sequence[GroupCollective]:
        return [AllToAll(move.group(move.change.split_axes))]

    def _row(self, move: Move) -> int:
        sides = zip(
            move.change.split, move.source.block_shape, move.target.block_shape, strict=True
        )
        return math.prod(new if axes else old for axes, old, new in sides)

    def _pack(self, block: Array, move: Move) -> list[Array]:
        return [blocks.split(block, move.source, move.change.split, move.target.geometry.cuts)]

    def _unpack(self, received: list[Array], block: Array, move: Move) -> Array:
        rows, change = received[0], move.change
        if change.split_axes != change.joined_axes:
            sizes = [move.source.geometry.count([axis]) for axis in change.split_axes]
            order = list(map(change.split_axes.index, change.joined_axes))
            rows = rows.reshape(*sizes, -1).transpose(*order, len(order)).reshape(rows.shape)
        return blocks.join(rows, move.target, change.joined, move.source.geometry.cuts)

    def _work(self, move: Move) -> Work:
        source, target, change = move.source, move.target, move.change
        payload = self._row(move) * source.dtype.itemsize * source.geometry.count(change.split_axes)
        passes = 2 + blocks.copies_to_rearrange(source, change.split, target.geometry.cuts)
        passes += blocks.copies_to_rearrange(target, change.joined, source.geometry.cuts)
        return Work(passes * payload, passes * payload)
