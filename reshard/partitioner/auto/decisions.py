"""`Decisions`: all that is chosen for one graph on one mesh, and the schedule that follows."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import attrs

from reshard.ir.graph import Value
from reshard.layout.spec import TensorSpec
from reshard.partitioner.chooser import Chooser
from reshard.partitioner.memory.peak import Peak, peak_of
from reshard.partitioner.overlap.choice import Way, ways_to_overlap
from reshard.partitioner.overlap.timing import time_of
from reshard.partitioner.problem.nodes import Node
from reshard.partitioner.recompute.ladder import Ladder
from reshard.partitioner.recompute.rewriting import Recomputation, recomputing
from reshard.partitioner.recompute.segments import segments_of
from reshard.partitioner.schedule.deferred_sums import with_sums_deferred
from reshard.partitioner.schedule.laid_graph import LaidGraph
from reshard.partitioner.schedule.regather import Retention
from reshard.partitioner.schedule.schedule import Schedule
from reshard.rules.rule import Strategy


@attrs.frozen(eq=False)
class Decisions:
    """The strategy of each node, and how memory is traded for time.

    Attributes:
        kept: The values whose gathered copies are kept, whatever `retention` says.
        keeps_clones: Whether that also holds for what is recomputed, until its last reader.
        defers_all: Whether every gradient stays Partial over the microbatches. Otherwise only those
            do that take no more memory so.
    """

    chosen: Mapping[Node, Strategy]
    retention: Retention
    kept: Collection[Value] = ()
    keeps_clones: bool = True
    recomputation: Recomputation = attrs.Factory(Recomputation)
    defers_all: bool = False

    def rewritten(self, plain: LaidGraph) -> LaidGraph:
        return recomputing(with_sums_deferred(plain, self.defers_all), self.recomputation)

    def kept_in(self, laid: LaidGraph) -> set[Value]:
        return {*self.kept, *(laid.origins if self.keeps_clones else ())}

    def schedule(self, chooser: Chooser, ends: Sequence[TensorSpec] | None = None) -> Schedule:
        laid = self.rewritten(chooser.laid_graph(self.chosen, ends))
        return laid.schedule(self.retention, self.kept_in(laid))


class Trial(NamedTuple):
    """Some decisions with their schedule, whose collectives are not hidden yet."""

    decisions: Decisions
    schedule: Schedule
    peak: Peak


@attrs.frozen(eq=False)
class Judge:
    """Works out what decisions for one graph lead to."""

    chooser: Chooser
    donated: Collection[int]
    can_recompute: bool
    in_flight: int = 1
    """How many microbatches have their residuals in memory at once."""

    def trial(self, decisions: Decisions) -> Trial:
        schedule = decisions.schedule(self.chooser)
        return Trial(decisions, schedule, peak_of(schedule, self.donated))

    def ways(self, trial: Trial, budget: int) -> list[Way]:
        """Return the ways to run a trial, with more or less of its communication hidden."""
        found = ways_to_overlap(trial.schedule, self.donated, budget)
        return found or [Way(trial.schedule, trial.peak.size, time_of(trial.schedule).seconds)]

    def ladder(self, laid: LaidGraph) -> Ladder:
        return Ladder(laid, segments_of(laid, self.in_flight) if self.can_recompute else [])
