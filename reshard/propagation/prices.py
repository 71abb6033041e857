"""What a move costs, as the planner sees it."""

from __future__ import annotations

import functools
import math

import attrs

from reshard.layout.changes import change_between
from reshard.layout.spec import TensorSpec
from reshard.options import Options
from reshard.planner.plan import TensorPlan
from reshard.planner.planning import ScratchLimitError, plan_move
from reshard.propagation.rule import Rule, Strategy

_TERMS_PER_WRITE = 32
"""Roughly how many terms a device adds up in the time that it takes to write one result."""


@functools.lru_cache(maxsize=8192)
def only_narrows(source: TensorSpec, target: TensorSpec) -> bool:
    """Whether each device gets its new block by keeping a part, or nothing, of its old one."""
    change = change_between(source, target)
    return not change.joined_axes and not change.reduced


def communicates(plan: TensorPlan) -> bool:
    return any(step.rounds or step.received_bytes for step in plan.steps)


@functools.lru_cache(maxsize=8192)
def work_of(rule: Rule, strategy: Strategy) -> int:
    """Return a device's share of an op, in bytes: those that it writes, and its reduction's."""
    written = sum(spec.block_bytes for spec in strategy.results)
    slots = [
        f.slots[0] for f in rule.reduced(len(strategy.operands)) if f.slots[-1][0] in rule.masked
    ]
    terms = math.prod(strategy.operands[tensor].block_shape[dim] for tensor, dim in slots)
    return written if rule.addends else written + written * terms // _TERMS_PER_WRITE


class Prices:
    """The price of each move that one program considers. Local copies, which fuse, are free."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._known: dict[tuple[TensorSpec, TensorSpec], float] = {}

    def __call__(self, source: TensorSpec, target: TensorSpec) -> float:
        if only_narrows(source, target):
            return 0
        if (source, target) not in self._known:
            try:
                plan = plan_move(source, target, self.options)
                costs = [attrs.evolve(step._edge.cost, copied_bytes=0) for step in plan.steps]
                scores = (cost.score(self.options.topology)[0] for cost in costs)
                self._known[source, target] = sum(scores) * plan.chunks
            except ScratchLimitError:
                self._known[source, target] = math.inf
        return self._known[source, target]

    def of_work(self, work: int) -> float:
        """Return the price of computing blocks. At latency 0, it only breaks ties."""
        topology = self.options.topology
        return work / topology._copy_bandwidth if topology.latency else 0
