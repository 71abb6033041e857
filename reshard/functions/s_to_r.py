"""Shard to Replicated: an all-gather."""

from collections.abc import Iterator, Sequence

from jax import Array

from reshard.collectives.base import GroupCollective
from reshard.collectives.moves import AllGather
from reshard.functions import blocks
from reshard.functions.staged import Move, StagedFunction, Work
from reshard.functions.suggestions import stray_axes
from reshard.layout.changes import Change, change_between, with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec, with_layout


class SToRReshardFunction(StagedFunction):
    """Gathers along the axes that make the finest cuts of their dims, in one `all_gather`."""

    def _makes(self, change: Change, source: TensorSpec) -> bool:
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

    def _collectives(self, move: Move) -> Sequence[GroupCollective]:
        return [AllGather(move.group(move.change.joined_axes))]

    def _unpack(self, received: list[Array], block: Array, move: Move) -> Array:
        return gathered(received[0], move)

    def _work(self, move: Move) -> Work:
        return gather_work(move)


def gathered(rows: Array, move: Move) -> Array:
    """Return the target block, given the source blocks of the group."""
    rows = rows.reshape(-1, *move.source.block_shape)
    return blocks.join(rows, move.target, move.change.joined, move.source.geometry.cuts)


def gather_work(move: Move) -> Work:
    axes, source = move.change.joined, move.source
    passes = blocks.copies_to_rearrange(move.target, axes, source.geometry.cuts)
    passes += not blocks.rows_are_contiguous(move.target, axes, source.block_shape)
    written = passes * source.block_bytes * source.geometry.count(move.change.joined_axes)
    return Work(written, written)
