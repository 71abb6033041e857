"""Replicated to Partial: the value becomes the terms of a reduction that gives it back."""

from collections.abc import Iterator

from jax import Array

from reshard.collectives.group import Group
from reshard.collectives.reductions import PROD, as_terms
from reshard.functions import blocks
from reshard.functions.base import Described, ReshardFunction, change_of
from reshard.functions.step import Move, Step
from reshard.layout.changes import change_between
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec


class RToPReshardFunction(ReshardFunction):
    """For sum and prod, coordinate 0 keeps the value; for the rest, all do. Nothing moves."""

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        change = change_of(tensor, dist_attr)
        return bool(change.deferred) and not change.reduced and change.keeps_cuts

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        if goal.is_partial():
            yield goal

    def step(self, move: Move) -> Step:
        size = move.target.block_bytes
        return Step(unpack=lambda _, block: deferred(block, move), copied_bytes=size)


def deferred(block: Array, move: Move) -> Array:
    """Return this device's term of a value that all of the new Partial axes hold."""
    target = move.target
    assert target.geometry.reduce_type is not None
    group = Group(target.process_mesh, change_between(move.source, target).deferred)
    term = as_terms(block, target.geometry.reduce_type, group.rank())
    return blocks.with_padding(term, target) if target.geometry.reduce_type is PROD else term
