"""`Cost`: what a step asks of its busiest device, and how long that takes."""

from __future__ import annotations

import attrs

from reshard.layout.changes import change_between
from reshard.layout.mesh import union_mesh
from reshard.layout.spec import TensorSpec
from reshard.options import Topology

_NOT_NEGATIVE = attrs.validators.ge(0)


@attrs.frozen
class Cost:
    """What one step asks of its busiest device.

    Args:
        rounds: How many times it waits for a collective.
        received_bytes: What it receives from other devices, padding included.
        scratch_bytes: The memory that it needs beyond the step's own source and result.
    """

    rounds: int = attrs.field(default=0, validator=_NOT_NEGATIVE)
    received_bytes: int = attrs.field(default=0, validator=_NOT_NEGATIVE)
    scratch_bytes: int = attrs.field(default=0, validator=_NOT_NEGATIVE)


@attrs.frozen(kw_only=True)
class FullCost(Cost):
    """A cost with the finer figures that the built-in functions know."""

    sent_bytes: int = 0
    host_bytes: int = 0
    """What the busiest device receives from other hosts."""
    copied_bytes: int = 0
    """What it writes to its own memory, apart from what it receives."""
    total_bytes: int = 0
    """What all devices together receive."""
    crowd: int = 2
    """How many devices wait for each other in a round, where they are threads."""

    def waiting(self, topology: Topology) -> float:
        """Return the seconds that do not depend on the size."""
        latency = topology.host_latency if self.host_bytes else topology._latency_of(self.crowd)
        return self.rounds * latency

    def seconds(self, topology: Topology) -> float:
        slow_sending = max(self.sent_bytes - self.received_bytes, 0) / topology.bandwidth
        copying = self.copied_bytes / topology._copy_bandwidth
        return (
            self.waiting(topology)
            + self.link_bytes(topology) / topology.bandwidth
            + (slow_sending + copying)
        )

    def link_bytes(self, topology: Topology) -> int:
        """Return the bytes received, with those from other hosts weighted by their slowness."""
        penalty = self.host_bytes * (topology.bandwidth / topology.host_bandwidth - 1)
        return round(self.received_bytes + penalty)

    def score(self, topology: Topology) -> Score:
        """Return what the planner minimises. At latency 0, rounds and copies only break ties."""
        if topology.latency:
            return self.seconds(topology), self.total_bytes, 0, 0
        waiting = self.rounds * topology.host_latency * topology.bandwidth * bool(self.host_bytes)
        first = self.link_bytes(topology) + round(waiting)
        return first, self.total_bytes, self.rounds, self.copied_bytes


Score = tuple[float, float, float, float]


def in_full(cost: Cost, source: TensorSpec, target: TensorSpec) -> FullCost:
    """Return `cost` with its finer figures, taking every device to be as busy as the busiest."""
    if isinstance(cost, FullCost):
        return cost
    if not isinstance(cost, Cost):
        raise TypeError(f"A reshard function's cost must return a Cost(...), got {cost!r}.")
    crowd = devices = union_mesh(source.process_mesh, target.process_mesh).size
    if source.process_mesh == target.process_mesh:
        change = change_between(source, target)
        crowd = source.geometry.count([*change.joined_axes, *change.reduced])
    return FullCost(
        *attrs.astuple(cost)[:3], total_bytes=cost.received_bytes * devices, crowd=crowd
    )
