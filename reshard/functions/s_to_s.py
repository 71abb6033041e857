"""Shard to Shard of another dim: an all-to-all."""

import math
from collections.abc import Iterator, Sequence

from jax import Array

from reshard.functions import blocks
from reshard.functions.base import Described, ReshardFunction, change_of
from reshard.functions.step import Move, Step
from reshard.functions.suggestions import goal_cuts, plain_shard, stray_axes
from reshard.layout.changes import change_between, with_cuts, with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec, with_layout


class SToSReshardFunction(ReshardFunction):
    """Moves the finest cuts of some dims to other dims, in one `all_to_all`."""

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        change = change_of(tensor, dist_attr)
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

    def step(self, move: Move) -> Step:
        source, target = move.source, move.target
        change = change_between(source, target)
        leaving = blocks.Pieces(source, target, change.split)
        arriving = blocks.Pieces(target, source, change.joined)

        def unpack(received: Sequence[Array], _: Array) -> Array:
            (rows,) = received
            if change.split_axes != change.joined_axes:
                sizes = [source.process_mesh.shape[axis] for axis in change.split_axes]
                order = list(map(change.split_axes.index, change.joined_axes))
                rows = rows.reshape(*sizes, -1).transpose(*order, len(order)).reshape(rows.shape)
            return arriving.join(rows)

        sides = zip(change.split, source.block_shape, target.block_shape, strict=True)
        row = [new if axes else old for axes, old, new in sides]
        payload = leaving.count * math.prod(row) * source.dtype.itemsize
        written = (2 + leaving.passes + arriving.passes) * payload
        copied = written
        if not move.options.machine.backend.splits_all_to_all:
            copied = leaving.bytes_to_stack(row) + arriving.bytes_to_stack(row)
        return Step(
            move.all_to_all(change.split_axes, row),
            pack=lambda block: [leaving.split(block)],
            unpack=unpack,
            copied_bytes=copied,
            scratch_bytes=written,
            as_bits=True,
        )
