"""Shard to Replicated: an all-gather."""

from collections.abc import Iterator

from reshard.functions import blocks
from reshard.functions.base import Described, ReshardFunction, change_of
from reshard.functions.step import Move, Step
from reshard.functions.suggestions import stray_axes
from reshard.layout.changes import change_between, with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec, with_layout


class SToRReshardFunction(ReshardFunction):
    """Gathers along the axes that make the finest cuts of their dims, in one `all_gather`."""

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        change = change_of(tensor, dist_attr)
        return bool(change.joined_axes) and not change.split_axes and change.keeps_terms

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        cutting = sum(spec.geometry.dim_axes, ())
        if not cutting:
            return
        if goal.process_mesh == spec.process_mesh:
            unwanted = change_between(spec, with_layout(spec, goal)).joined_axes
            if unwanted:
                yield with_placement(spec.dist_attr, unwanted)
            for axes in filter(None, spec.geometry.dim_axes):
                if axes[-1] in unwanted:
                    yield with_placement(spec.dist_attr, axes[-1:])
        elif not spec.geometry.partial_axes:
            yield with_placement(spec.dist_attr, cutting)
            if stray := stray_axes(spec, with_layout(spec, goal)):
                yield with_placement(spec.dist_attr, stray)
            # Joined inside a host, blocks cross in fewer rounds. The last axis is the likeliest.
            if (last := spec.process_mesh.ndim - 1) in cutting:
                yield with_placement(spec.dist_attr, [last])

    def step(self, move: Move) -> Step:
        return gathering(move)


def gathering(move: Move) -> Step:
    change = change_between(move.source, move.target)
    pieces = blocks.Pieces(move.target, move.source, change.joined)
    written = pieces.bytes_to_stack(move.source.block_shape)
    return Step(
        move.all_gather(change.joined_axes),
        unpack=lambda received, _: pieces.join(received[0]),
        copied_bytes=written,
        scratch_bytes=written,
        as_bits=True,
    )
