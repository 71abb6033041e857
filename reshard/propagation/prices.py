"""What a move costs, as the planner sees it."""

from __future__ import annotations

import functools
import math

import attrs
import numpy as np

from reshard.devices import hosts_of
from reshard.layout.bound import lower_bound
from reshard.layout.changes import change_between
from reshard.layout.spec import TensorSpec
from reshard.options import Options
from reshard.planner.plan import TensorPlan
from reshard.planner.planning import ScratchLimitError, plan_move
from reshard.propagation.rule import Rule, Strategy
from reshard.propagation.strategies import FEW_AXES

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
            is_small = sum(length > 1 for length in source.process_mesh.shape) <= FEW_AXES
            # Only the planner knows which moves keep within a limit.
            is_exact = is_small or self.options.max_scratch_bytes is not None
            price = self._planned if is_exact else self._estimated
            self._known[source, target] = price(source, target)
        return self._known[source, target]

    def _planned(self, source: TensorSpec, target: TensorSpec) -> float:
        try:
            plan = plan_move(source, target, self.options)
        except ScratchLimitError:
            return math.inf
        costs = [attrs.evolve(step._edge.cost, copied_bytes=0) for step in plan.steps]
        return sum(cost.score(self.options.topology)[0] for cost in costs) * plan.chunks

    def _estimated(self, source: TensorSpec, target: TensorSpec) -> float:
        """Price the bytes that any plan must move, since a search over many axes is slow."""
        topology, mesh = self.options.topology, source.process_mesh
        size, change = lower_bound(source, target).busiest, change_between(source, target)
        rounds = bool(change.reduced) + bool(change.joined_axes) if size else 0
        hosts = hosts_of(mesh, topology).reshape(mesh.shape)
        is_far = any(np.diff(hosts, axis=a).any() for a in (*change.reduced, *change.joined_axes))
        latency = topology.host_latency if is_far else topology.latency
        seconds = rounds * latency + size / (
            topology.host_bandwidth if is_far else topology.bandwidth
        )
        # At latency 0, prices are in bytes.
        return seconds if topology.latency else seconds * topology.bandwidth

    def of_work(self, work: int) -> float:
        """Return the price of computing blocks. At latency 0, it only breaks ties."""
        topology = self.options.topology
        return work / topology._copy_bandwidth if topology.latency else 0
