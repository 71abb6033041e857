"""`Edge`: a function's step for one move, with its cost. Routes are made of edges."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import numpy as np

from reshard.collectives.cost import FullCost
from reshard.collectives.traffic import Sends, Traffic
from reshard.functions.adapter import as_written
from reshard.functions.base import ReshardFunction
from reshard.functions.step import Move, Step, changing_group, full_cost, links_in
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
        return type(as_written(self.function)).__name__

    @property
    def collective_name(self) -> str:
        return self.step.collective.collective.name if self.step.collective else "local"

    @property
    def mesh_axes(self) -> tuple[str, ...]:
        """The axes that its collective runs along, or else those whose placement changes."""
        call = self.step.collective
        return (call.collective.group if call else changing_group(self.move)).names

    @property
    def traffic(self) -> list[Traffic]:
        return list(self.step.collective.work.traffic) if self.step.collective else []

    @functools.cached_property
    def inbox(self) -> Ints:
        """The bytes that each position of the mesh that it runs on receives."""
        totals = np.zeros(links_in(self.move).mesh.size, np.int64)
        for one in self.traffic:
            if isinstance(one, Sends):
                np.add.at(totals, one.receivers, one.sizes)
            else:
                totals += one.received
        return totals


def edge_of(function: ReshardFunction, move: Move) -> Edge:
    step = function.step(move)
    if not isinstance(step, Step):
        raise TypeError(f"{type(function).__name__}.step must return a Step(...), got {step!r}.")
    return Edge(function, move, step, full_cost(step, move))
