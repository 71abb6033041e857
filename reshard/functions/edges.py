"""`Edge`: a function's step for one move, with its cost. Routes are made of edges."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import numpy as np

from reshard.collectives.cost import Cost, FullCost
from reshard.collectives.traffic import Traffic, link_cost
from reshard.functions.base import ReshardFunction
from reshard.functions.step import Move, Step, full_cost, links_in
from reshard.layout.changes import change_between
from reshard.layout.cuts import Ints
from reshard.layout.spec import TensorSpec


@attrs.frozen(eq=False)
class Edge:
    function: ReshardFunction
    move: Move
    step: Step
    cost: FullCost

    def __reduce__(self) -> tuple[Any, ...]:
        return edge_of, (self.function, self.move)  # A step's code cannot be pickled.

    @property
    def source(self) -> TensorSpec:
        return self.move.source

    @property
    def target(self) -> TensorSpec:
        return self.move.target

    @property
    def name(self) -> str:
        return type(self.function).__name__

    @property
    def collective_name(self) -> str:
        if call := self.step.collective:
            return call.collective.name
        return "custom" if is_opaque(self.function) else "local"

    @property
    def mesh_axes(self) -> tuple[str, ...]:
        """The axes that its collective runs along, or else those whose placement changes."""
        if call := self.step.collective:
            return call.collective.group.names
        old, new = self.source.dist_attr, self.target.dist_attr
        if old.process_mesh != new.process_mesh:
            return links_in(self.move).mesh.dim_names
        axes = zip(old.process_mesh.dim_names, old.placements, new.placements, strict=True)
        return tuple(name for name, before, after in axes if before != after)

    @property
    def traffic(self) -> list[Traffic]:
        return list(self.step.collective.work.traffic) if self.step.collective else []

    @functools.cached_property
    def inbox(self) -> Ints:
        """The bytes that each position of the mesh that it runs on receives."""
        links = links_in(self.move)
        if not self.traffic:
            return np.full(links.mesh.size, self.cost.received)
        return np.sum([traffic.inbox(links) for traffic in self.traffic], axis=0)


def edge_of(function: ReshardFunction, move: Move) -> Edge:
    if is_opaque(function):
        return _adapted(function, move)
    step = function.step(move)
    if not isinstance(step, Step):
        raise TypeError(f"{type(function).__name__}.step must return a Step(...), got {step!r}.")
    return Edge(function, move, step, full_cost(step, move))


def is_opaque(function: ReshardFunction) -> bool:
    """Whether it has its own `cost` or `apply`, so that what it sends cannot be seen."""
    return (type(function).cost, type(function).apply) != (
        ReshardFunction.cost,
        ReshardFunction.apply,
    )


def _adapted(function: ReshardFunction, move: Move) -> Edge:
    """Return an edge that runs `apply`, with every device as busy as `cost` says of the busiest."""
    source, target, links = move.source, move.target, links_in(move)
    arguments = source, target.dist_attr, move.options
    given = function.cost(*arguments)
    if not isinstance(given, Cost):
        raise TypeError(f"A reshard function's cost must return a Cost(...), got {given!r}.")
    crowd = links.mesh.size
    if source.process_mesh == target.process_mesh:
        change = change_between(source, target)
        crowd = source.geometry.count([*change.joined_axes, *change.reduced])
    cost = link_cost(links, given.rounds, given.received_bytes, crowd)
    step = Step(unpack=lambda _, block: function.apply(block, *arguments))
    return Edge(function, move, step, cost._replace(scratch=given.scratch_bytes))
