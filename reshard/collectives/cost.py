"""What a step asks of its busiest device and link, and what the planner minimises."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import attrs

from reshard.hardware.machine import Machine, copy_rate, wants_fewest_bytes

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


Score: TypeAlias = tuple[float, ...]
"""What the planner minimises, followed by what breaks ties."""


class FullCost(NamedTuple):
    """A cost on a given machine. The costs of things that run in turn add up field by field."""

    rounds: int = 0
    received: int = 0
    """The bytes that the busiest device receives."""
    copied: int = 0
    """The bytes that it writes to its own memory, apart from those."""
    scratch: int = 0
    total: int = 0
    """The bytes that all devices together receive."""
    total_inter_host: int = 0
    """The part of those that passes between hosts."""
    waiting: float = 0
    """The seconds that do not depend on the size."""
    sending: float = 0
    """The seconds that the busiest link is busy, at its sending or its receiving end."""
    sending_inter_host: float = 0
    """The same, for the links between hosts alone."""
    contention: float = 0
    """The seconds that one host's link would need for `total_inter_host`."""

    def seconds(self, machine: Machine) -> float:
        return self.waiting + self.sending + self.copied / copy_rate(machine)

    def score(self, machine: Machine) -> Score:
        """Return what the planner minimises.

        Hosts share their network with each other and with other jobs. So bytes between hosts
        count even where they miss the busiest link, and a plan that spreads more of them loses.
        """
        if wants_fewest_bytes(machine):
            # A slow link's time counts as the bytes that a fast one would carry meanwhile.
            seconds = self.waiting + self.sending_inter_host + self.contention
            inter_host = round(seconds * machine.topology.bandwidth)
            return self.received + inter_host, self.total, self.rounds, self.copied
        return self.seconds(machine) + self.contention, self.total, 0, 0


def total_cost(costs: Iterable[FullCost]) -> FullCost:
    return FullCost(*map(sum, zip(*costs, strict=True)))


def plus(a: Score, b: Score) -> Score:
    return tuple(map(operator.add, a, b))
