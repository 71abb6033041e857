"""The search for the fastest layouts whose peak fits a budget.

It uses constraint generation: it solves for time, finds the peak of that schedule, adds a limit on
the live set at that peak, and solves again. On three mesh axes it uses block coordinate descent,
which fixes one axis and solves for the other two.
"""

from __future__ import annotations

import collections
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from reshard.ir.graph import Value
from reshard.partitioner.auto.candidates import AllCandidates
from reshard.partitioner.chooser import Chooser, ScheduleBuilder
from reshard.partitioner.memory.peak import Peak, peak_of
from reshard.partitioner.problem.choices import Choices, Endpoint, Layouts
from reshard.partitioner.problem.exposure import exposed_repeats
from reshard.partitioner.problem.nodes import Node
from reshard.partitioner.problem.problem import Answer, Floats, Limit, PairCosts, Problem, Sum
from reshard.partitioner.schedule.regather import Retention
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import AFTER
from reshard.partitioner.solver import milp, mini_bucket
from reshard.partitioner.solver.symmetry import Symmetry
from reshard.rules.rule import Strategy
from reshard.utils.caches import cached

MOST_AXES = 3
_MOST_LIMITS = 8
"""How many live sets are added as limits in a row, before the search gives up."""
_MARGIN = 0.01
_PATIENCE = 2
"""Where nothing can fit, so many solves in a row may fail to lower the peak."""
_WORTH_OF_MEMORY = 0.02
"""The weight of memory in the cost. Saving all of it is worth this share of the time."""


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
        self._repeats: Mapping[Value, float] = chooser.nodes.repeats
        self._candidates = AllCandidates(chooser.nodes, returned, chooser.cost_model)

    def best(self, budget: int, deadline: float) -> SearchResult:
        """Return the fastest schedule that fits, or else the leanest that was found."""
        live_sets: list[LiveSet] = []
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
                fixed, chosen, live_sets, None if fixed and not number else budget, until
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
        live_sets: list[LiveSet],
        budget: int | None,
        deadline: float,
    ) -> Iterator[SearchResult]:
        """Yield ever leaner schedules until one fits. It adds to `live_sets` those that did not."""
        chooser, leaders = self._chooser, self._candidates.groups.leaders
        candidates = self._candidates.with_fixed(fixed, chosen)

        def solved(repeats: Mapping[Value, float]) -> tuple[Choices, Symmetry, Answer]:
            choices = Choices(candidates, leaders, repeats, chooser.cost_model)
            ties = Symmetry(choices.cost)
            return choices, ties, ties.untied(mini_bucket.solve(ties.tied(Problem(choices.cost))))

        choices, ties, answer = solved(self._repeats)
        is_first = not live_sets
        if is_first and (
            exposed := exposed_repeats(chooser.nodes, choices, answer.picks, chooser.cost_model)
        ):
            # From here on, only the part of a move that no matmul hides has a price.
            self._repeats = exposed
            choices, ties, answer = solved(exposed)
        if is_first:
            yield (first := self._found(choices, answer, 1))
            live_sets.append(LiveSet(first.schedule, first.peak, choices, answer.picks))
        if budget is None:
            return
        peaks: list[int] = []
        for _ in range(_MOST_LIMITS):
            # New layouts may peak where no live set limits them, so each miss aims lower.
            aim = budget * (1 - _MARGIN * max(len(peaks) - 1, 0) ** 2)
            limits = [live_set.limit(choices, int(aim)) for live_set in live_sets]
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
            live_sets.append(LiveSet(found.schedule, found.peak, choices, answer.picks))

    def _found(self, choices: Choices, answer: Answer, gap: float) -> SearchResult:
        picks, chosen = answer.picks, choices.chosen(answer.picks)
        kept = {
            v for v, end in choices.shared.items() if end.at(picks) != choices.produced[v].at(picks)
        }
        schedule = ScheduleBuilder(self._chooser, chosen, Retention.THROUGH_LOOPS, kept).build()
        peak = peak_of(schedule, self._donated)
        self._on_solve()
        return SearchResult(chosen, kept, schedule, peak, choices.cost.at(picks), gap)


class _LiveCopies(NamedTuple):
    """A number of copies of a value, in its producer's layout, the shared one, or a reader's."""

    value: Value
    copies: float
    is_shared: bool = False
    reader: tuple[Node, int] | None = None


class LiveSet:
    """The buffers that are live at a schedule's peak, with their sizes as a sum over the choices.

    It assumes that the same values are live at that point under any other choice of layouts.
    The bytes that depend on no choice are a constant.
    """

    def __init__(
        self, schedule: Schedule, peak: Peak, choices: Choices, picks: Sequence[int]
    ) -> None:
        origins = dict(_origins(schedule))
        readers = collections.defaultdict(list)
        for node in choices.reads:
            for number, read in enumerate(node.reads):
                readers[read].append((node, number))
        self._copies: list[_LiveCopies] = []
        self._rest = peak.size
        for buffer in peak.held:
            value = origins.get(buffer.value, buffer.value) if buffer.value else None
            if value is None or value not in choices.produced or not buffer.size:
                continue
            ways = [_LiveCopies(value, 0), _LiveCopies(value, 0, is_shared=True)]
            ways += [_LiveCopies(value, 0, reader=reader) for reader in readers[value]]
            specs = [_end(way, choices).at(picks) for way in ways]
            # The scratch of a move grows with the larger of its ends.
            spec = buffer.spec or max(specs, key=lambda spec: spec.block_bytes)
            if spec in specs:
                count = buffer.size / spec.block_bytes
                self._copies.append(ways[specs.index(spec)]._replace(copies=count))
                self._rest -= buffer.size

    def limit(self, choices: Choices, budget: int) -> Limit:
        as_produced = {one.value for one in self._copies if not one.is_shared and not one.reader}
        vectors: dict[int, Floats] = {}
        tables = []
        for one in self._copies:
            produced, end = choices.produced[one.value], _end(one, choices)
            if one.value in as_produced and end.choice != produced.choice:
                # A copy in the very layout that is held anyway takes no memory.
                entries = _sizes_if_other(produced.layouts, end.layouts, one.copies)
                tables.append(PairCosts(produced.choice, end.choice, entries))
            else:
                vectors[end.choice] = vectors.get(end.choice, 0) + one.copies * _sizes(end.layouts)
        return Limit(Sum(vectors, tables), budget - self._rest)


def _end(copies: _LiveCopies, choices: Choices) -> Endpoint:
    if copies.reader:
        return choices.reads[copies.reader[0]][copies.reader[1]]
    produced = choices.produced[copies.value]
    return choices.shared.get(copies.value, produced) if copies.is_shared else produced


@cached(1024)
def _sizes(layouts: Layouts) -> Floats:
    return np.array([spec.block_bytes for spec in layouts.specs], float)


@cached(256)
def _sizes_if_other(produced: Layouts, copies: Layouts, count: float) -> Floats:
    is_other = [[produced != copy for copy in copies.specs] for produced in produced.specs]
    return count * _sizes(copies) * np.array(is_other)


def _origins(schedule: Schedule) -> Iterator[tuple[Value, Value]]:
    """Yield each value that stands for another, which is gathered again, with that other."""
    for compute in schedule.computes:
        if compute.op.name == AFTER:
            yield compute.op.outputs[0], compute.op.inputs[0]
        for body in compute.bodies:
            yield from _origins(body)
