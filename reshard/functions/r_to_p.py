"""Replicated to Partial: the value becomes the terms of a reduction that gives it back."""

from collections.abc import Iterator

from jax import Array

from reshard.collectives.reductions import PROD, as_terms
from reshard.functions.blocks import with_padding
from reshard.functions.staged import Move, StagedFunction, Work
from reshard.layout.changes import Change
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec


class RToPReshardFunction(StagedFunction):
    """For sum and prod, coordinate 0 keeps the value; for the rest, all do. Nothing moves."""

    _computes = True

    def _makes(self, change: Change, source: TensorSpec) -> bool:
        return bool(change.deferred) and not change.reduced and change.keeps_cuts

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        if goal.is_partial():
            yield goal

    def _unpack(self, received: list[Array], block: Array, move: Move) -> Array:
        return deferred(block, move)

    def _work(self, move: Move) -> Work:
        return Work(move.target.block_bytes)


def deferred(block: Array, move: Move) -> Array:
    """Return this device's term of a value that all of the new Partial axes hold."""
    reduce_type = move.target.geometry.reduce_type
    assert reduce_type is not None
    term = as_terms(block, reduce_type, move.group(move.change.deferred).rank())
    return with_padding(term, move.target) if reduce_type is PROD else term
