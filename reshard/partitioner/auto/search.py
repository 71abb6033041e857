"""The search for the fastest layouts whose peak fits a budget.

It solves for time, reads the peak of that schedule, adds what is held then as a limit, and solves
again. On three mesh axes, it frees two at a time.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard.ir.graph import Value
from reshard.partitioner.auto.candidates import AllCandidates
from reshard.partitioner.auto.live_set import LiveSet
from reshard.partitioner.chooser import Chooser
from reshard.partitioner.memory.peak import Peak, peak_of
from reshard.partitioner.problem.choices import Choices
from reshard.partitioner.problem.nodes import Node
from reshard.partitioner.problem.problem import Answer, Problem
from reshard.partitioner.schedule.regather import Retention
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.solver import milp, mini_bucket
from reshard.partitioner.solver.symmetry import Symmetry
from reshard.rules.rule import Strategy

MOST_AXES = 3
_MOST_LIMITS = 8
"""How many moments are added in a row, before the search gives up."""
_MARGIN = 0.01
_PATIENCE = 2
"""Where nothing can fit, so many solves in a row may fail to lower the peak."""
_WORTH_OF_MEMORY = 0.02
"""The share of the time that is given up to do without all of the memory."""


class SearchResult(NamedTuple):
    """A schedule, with what led to it.

    Attributes:
        kept: The values whose gathered copies are kept, and not gathered again.
        gap: By what share of its cost the solver could not rule out a better one.
    """

    chosen: Mapping[Node, Strategy]
    kept: set[Value]
    schedule: Schedule
    peak: Peak
    price: float
    gap: float


class BudgetSearch:
    """Chooses all layouts of a graph that `chooser` does not pin.

    Args:
        returned: For each result that lies as an argument does, that argument.
        on_solve: Is called after each solve, to show progress.
    """

    def __init__(
        self,
        chooser: Chooser,
        returned: Mapping[Value, Value],
        donated: Collection[int],
        on_solve: Callable[[], object],
    ) -> None:
        self._chooser, self._donated, self._on_solve = chooser, donated, on_solve
        self._candidates = AllCandidates(chooser.nodes, returned, chooser.prices)

    def best(self, budget: int, deadline: float) -> SearchResult:
        """Return the fastest schedule that fits, or else the leanest that was found."""
        moments: list[LiveSet] = []
        found: list[SearchResult] = []

        def rank(one: SearchResult) -> tuple[float, ...]:
            share = one.peak.size / max(found[0].peak.size, 1)
            return max(one.peak.size, budget), one.price * (1 + _WORTH_OF_MEMORY * share)

        stages = [*self._fixed_axes()]
        for number, fixed in enumerate(stages):
            now = time.monotonic()
            if number >= 2 and now > deadline:
                break
            chosen = min(found, key=rank).chosen if found else {}
            until = now + (deadline - now) / (len(stages) - number)
            # While an axis is still idle, nothing need fit.
            found += self._stage(
                fixed, chosen, moments, None if fixed and not number else budget, until
            )
        # Where an earlier schedule wins, the bound of the last solve holds for it too.
        return min(found, key=rank)._replace(gap=found[-1].gap)

    def _fixed_axes(self) -> Iterator[Sequence[int]]:
        axes = [axis for axis, length in enumerate(self._chooser.mesh.shape) if length > 1]
        if len(axes) < MOST_AXES:
            return iter([()])
        return itertools.islice(itertools.cycle([axis] for axis in axes[:1] + axes[:0:-1]), 4)

    def _stage(
        self,
        fixed: Sequence[int],
        chosen: Mapping[Node, Strategy],
        moments: list[LiveSet],
        budget: int | None,
        deadline: float,
    ) -> Iterator[SearchResult]:
        """Yield ever leaner schedules until one fits. It adds to `moments` those that did not."""
        chooser, leaders = self._chooser, self._candidates.groups.leaders
        candidates = self._candidates.with_fixed(fixed, chosen)
        choices = Choices(candidates, leaders, chooser.nodes.repeats, chooser.prices)
        ties = Symmetry(choices.cost)
        answer = ties.untied(mini_bucket.solve(ties.tied(Problem(choices.cost))))
        if not moments:
            yield (first := self._found(choices, answer, 1))
            moments.append(LiveSet(first.schedule, first.peak, choices, answer.picks))
        if budget is None:
            return
        peaks: list[int] = []
        for _ in range(_MOST_LIMITS):
            # Other picks may hold what no moment knows of, so each further miss aims lower.
            aim = budget * (1 - _MARGIN * max(len(peaks) - 1, 0) ** 2)
            limits = [moment.limit(choices, int(aim)) for moment in moments]
            held = limits[0].held
            weight = (
                _WORTH_OF_MEMORY * choices.cost.at(answer.picks) / max(held.at(answer.picks), 1)
            )
            problem = Problem(choices.cost.plus(held, weight), limits)
            seconds = (deadline - time.monotonic()) / 2
            answer = ties.untied(milp.solve(ties.tied(problem), seconds))
            gap = 1 - answer.bound / max(problem.cost.at(answer.picks), 1)
            yield (found := self._found(choices, answer, max(gap, 0)))
            peaks.append(found.peak.size)
            is_hopeless = any(limit.held.at(answer.picks) > limit.most for limit in limits)
            earlier = min(peaks[:-_PATIENCE], default=math.inf)
            is_stuck = is_hopeless and min(peaks) > 0.98 * earlier
            if found.peak.size <= budget or is_stuck or time.monotonic() > deadline:
                return
            moments.append(LiveSet(found.schedule, found.peak, choices, answer.picks))

    def _found(self, choices: Choices, answer: Answer, gap: float) -> SearchResult:
        picks, chosen = answer.picks, choices.chosen(answer.picks)
        kept = {
            v for v, end in choices.shared.items() if end.at(picks) != choices.homes[v].at(picks)
        }
        schedule = self._chooser.schedule(chosen, Retention.THROUGH_LOOPS, kept)
        peak = peak_of(schedule, self._donated)
        self._on_solve()
        return SearchResult(chosen, kept, schedule, peak, choices.cost.at(picks), gap)
