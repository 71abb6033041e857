"""What a move costs, as the planner sees it."""

from __future__ import annotations

import functools
import math

from reshard.backends import Backend
from reshard.functions.step import Move
from reshard.layout.changes import change_between
from reshard.layout.spec import TensorSpec
from reshard.machine import copy_rate, wants_fewest_bytes
from reshard.options import Options
from reshard.planner.limit import least_cost
from reshard.planner.memory import ScratchLimitError
from reshard.planner.plan import TensorPlan
from reshard.planner.planning import context, route_of
from reshard.propagation.rule import Rule, Strategy
from reshard.propagation.strategies import FEW_AXES


@functools.lru_cache(maxsize=8192)
def only_narrows(source: TensorSpec, target: TensorSpec) -> bool:
    """Whether each device gets its new block by keeping a part, or nothing, of its old one."""
    change = change_between(source, target)
    return not change.joined_axes and not change.reduced


def communicates(plan: TensorPlan) -> bool:
    return any(step.rounds or step.received_bytes for step in plan.steps)


@functools.lru_cache(maxsize=8192)
def work_of(rule: Rule, strategy: Strategy, backend: Backend) -> int:
    """Return a device's share of an op, in bytes: those that it writes, and its reduction's."""
    written = sum(spec.block_bytes for spec in strategy.results)
    slots = [
        f.slots[0] for f in rule.reduced(len(strategy.operands)) if f.slots[-1][0] in rule.masked
    ]
    terms = math.prod(strategy.operands[tensor].block_shape[dim] for tensor, dim in slots)
    return written if rule.addends else written + written * terms // backend.terms_per_write


class Prices:
    """The price of each move that one program considers. Local copies, which fuse, are free."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._known: dict[tuple[TensorSpec, TensorSpec], float] = {}

    def __call__(self, source: TensorSpec, target: TensorSpec) -> float:
        if only_narrows(source, target):
            return 0
        if (source, target) not in self._known:
            is_small = sum(length > 1 for length in source.process_mesh.shape) <= FEW_AXES
            # Only the planner knows which moves keep within a limit.
            is_exact = is_small or self.options.max_scratch_bytes is not None
            price = self._planned if is_exact else self._estimated
            self._known[source, target] = price(source, target)
        return self._known[source, target]

    def _planned(self, source: TensorSpec, target: TensorSpec) -> float:
        try:
            route = route_of(Move(source, target, self.options), context())
        except ScratchLimitError:
            return math.inf
        return route.cost._replace(copied=0).score(self.options.machine)[0]

    def _estimated(self, source: TensorSpec, target: TensorSpec) -> float:
        """Price the bytes that any plan must move, since a search over many axes is slow."""
        change = change_between(source, target)
        rounds = bool(change.reduced) + bool(change.joined_axes)
        cost = least_cost(Move(source, target, self.options), rounds)
        return cost._replace(copied=0).score(self.options.machine)[0] if cost.total else 0

    def of_work(self, work: int) -> float:
        """Return the price of computing blocks. At latency 0, it only breaks ties."""
        machine = self.options.machine
        return 0 if wants_fewest_bytes(machine) else work / copy_rate(machine)
