"""The search for the fastest layouts whose peak fits a budget.

It uses constraint generation: it solves for time, finds the peak of that schedule, adds a limit on
the live set at that peak, and solves again. How much to recompute is one more choice in that
problem. On three mesh axes it uses block coordinate descent, which fixes one axis and solves for
the other two.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from reshard.ir.graph import Value
from reshard.partitioner.auto.candidates import AllCandidates
from reshard.partitioner.auto.clock import Clock, OutOfTime
from reshard.partitioner.auto.decisions import Decisions, Judge, Trial
from reshard.partitioner.auto.fitting import Fitting
from reshard.partitioner.auto.live_sets import LiveSet
from reshard.partitioner.problem.choices import Choices
from reshard.partitioner.problem.exposure import exposed_repeats
from reshard.partitioner.problem.nodes import Node
from reshard.partitioner.problem.problem import Answer, Floats, Limit, Problem, Sum
from reshard.partitioner.recompute.ladder import Ladder
from reshard.partitioner.schedule.regather import Retention
from reshard.partitioner.solver import milp, mini_bucket
from reshard.partitioner.solver.symmetry import Symmetry
from reshard.rules.rule import Strategy

MOST_AXES = 3
_MOST_LIMITS = 8
"""How many live sets are added as limits in a row, before the search gives up."""
_MOST_LEVELS = 24
_MARGIN = 0.01
_NEAR = 0.1
_PATIENCE = 2
"""Where nothing can fit, so many solves in a row may fail to lower the peak."""
_WORTH_OF_MEMORY = 0.02
"""The weight of memory in the cost. Saving all of it is worth this share of the time."""


class SearchResult(NamedTuple):
    """A trial with its price.

    Attributes:
        gap: By what share of that the solver could not rule out a better one.
        spare: By how much it may miss the budget, since a little more recomputation would do.
        is_squeezed: Whether the fastest layouts do not fit.
    """

    trial: Trial
    price: float
    gap: float
    spare: float
    is_squeezed: bool = False


class _Levels:
    """Some levels of one ladder, as the candidates of a choice."""

    def __init__(self, ladder: Ladder, judge: Judge) -> None:
        self.ladder, self.droppable = ladder, ladder.droppable()
        spread = np.linspace(ladder.quickest, ladder.last, _MOST_LEVELS).round().astype(int)
        self.levels = sorted({*spread.tolist(), max(ladder.last_on_device, ladder.quickest)})
        least, of_work = ladder.seconds[ladder.quickest], judge.chooser.cost_model.of_work
        self.prices = np.array([of_work(ladder.seconds[n] - least) for n in self.levels], float)

    def sizes(self, live_set: LiveSet, level: int) -> Floats:
        """Return the residuals' bytes at each level, in proportion to those in a live set."""
        own = self.ladder.sizes[level]
        share = live_set.dropped_bytes / own if own > 0 else 1
        rest = live_set.dropped_bytes - share * own
        return np.array([self.ladder.sizes[n] for n in self.levels]) * share + rest


class BudgetSearch:
    """Chooses all layouts of a graph that are not pinned.

    Args:
        returned: For each result that lies as an argument does, that argument.
        is_plain: Whether arguments must lie as a `NamedSharding` can say.
    """

    def __init__(self, judge: Judge, returned: Mapping[Value, Value], is_plain: bool) -> None:
        self._judge, self._chooser = judge, judge.chooser
        self._returned, self._is_plain = returned, is_plain
        self._repeats: Mapping[Value, float] = judge.chooser.nodes.repeats
        self._clock = Clock(0)
        self._live_sets: list[tuple[LiveSet, int]] = []
        """Those that did not fit, each with its level."""

    @functools.cached_property
    def _candidates(self) -> AllCandidates:
        chooser = self._chooser
        return AllCandidates(
            chooser.nodes, self._returned, chooser.cost_model, self._is_plain, self._check
        )

    def _check(self) -> None:
        self._clock.check()

    def best(self, budget: int, clock: Clock, rest: float | None) -> SearchResult | None:
        """Return the fastest trial that fits, or else the leanest, unless there is no time.

        Args:
            rest: As for `Fitting`.
        """
        self._rest = rest
        self._clock, self._live_sets, found = clock, [], list[SearchResult]()

        def rank(one: SearchResult) -> tuple[float, ...]:
            share = one.trial.peak.size / max(found[0].trial.peak.size, 1)
            return max(one.trial.peak.size - one.spare, budget), one.price * (
                1 + _WORTH_OF_MEMORY * share
            )

        stages = [*self._fixed_axes()]
        with contextlib.suppress(OutOfTime):
            for number, fixed in enumerate(stages):
                chosen = min(found, key=rank).trial.decisions.chosen if found else {}
                # While an axis is still idle, nothing need fit.
                is_idle, share = bool(fixed and not number), 1 / (len(stages) - number)
                for one in self._stage(fixed, chosen, budget, is_idle, clock.share(share)):
                    found.append(one)
                    clock.on_step()
        if not found:
            return None
        # Where an earlier schedule wins, the bound of the last solve holds for it too.
        is_squeezed = found[0].trial.peak.size > budget
        return min(found, key=rank)._replace(gap=found[-1].gap, is_squeezed=is_squeezed)

    def _fixed_axes(self) -> Iterator[Sequence[int]]:
        axes = [axis for axis, length in enumerate(self._chooser.mesh.shape) if length > 1]
        if len(axes) < MOST_AXES:
            return iter([()])
        return itertools.islice(itertools.cycle([axis] for axis in axes[:1] + axes[:0:-1]), 4)

    def _stage(
        self,
        fixed: Sequence[int],
        chosen: Mapping[Node, Strategy],
        budget: int,
        is_idle: bool,
        clock: Clock,
    ) -> Iterator[SearchResult]:
        """Yield ever leaner trials until one fits."""
        chooser, leaders = self._chooser, self._candidates.groups.leaders
        candidates = self._candidates.with_fixed(fixed, chosen)

        def solved(repeats: Mapping[Value, float]) -> tuple[Choices, Symmetry, Answer]:
            choices = Choices(candidates, leaders, repeats, chooser.cost_model, check=self._check)
            ties = Symmetry(choices.cost)
            return choices, ties, ties.untied(mini_bucket.solve(ties.tied(Problem(choices.cost))))

        is_first = not self._live_sets
        choices, ties, answer = solved(chooser.nodes.repeats if is_first else self._repeats)
        picks = answer.picks
        if is_first:
            # From here on, only the part of a move that no matmul hides has a price.
            plain, self._repeats = (choices, ties, picks), chooser.nodes.repeats
            exposed = exposed_repeats(chooser.nodes, choices, picks, chooser.cost_model)
            while exposed and exposed != self._repeats:
                self._repeats = exposed
                choices, ties, (picks, _) = solved(exposed)
                # At that price, the layouts may send more than the matmuls can hide.
                exposed = exposed_repeats(chooser.nodes, plain[0], picks, chooser.cost_model)
                if exposed is None:
                    (choices, ties, picks), self._repeats = plain, chooser.nodes.repeats
                else:
                    exposed = {value: max(n, self._repeats[value]) for value, n in exposed.items()}
            self._check()
            fitting = Fitting(self._judge, _decisions(choices, picks), self._rest)
            self._levels = _Levels(fitting.ladder, self._judge)
            guess = fitting.first_guess(budget)
            number = next(n for n, level in enumerate(self._levels.levels) if level >= guess)
            yield (first := self._result(choices, picks, number, 1))
            self._add_live_set(first.trial, choices, picks, number)
        peaks: list[int] = []
        for _ in range(0 if is_idle else _MOST_LIMITS):
            self._check()
            # New layouts may peak where no live set limits them, so each miss aims lower.
            aim = int(budget * (1 - _MARGIN * max(len(peaks) - 1, 0) ** 2))
            problem = self._problem(choices, ties, picks, aim)
            (*tied, number), bound = answer = milp.solve(problem, clock.left / 2)
            picks = ties.untied(Answer(tied)).picks
            gap = max(1 - bound / max(problem.cost.at(answer.picks), 1), 0)
            yield (found := self._result(choices, picks, number, gap))
            peaks.append(found.trial.peak.size)
            is_hopeless = any(limit.held.at(answer.picks) > limit.most for limit in problem.limits)
            earlier = min(peaks[:-_PATIENCE], default=math.inf)
            is_stuck = is_hopeless and min(peaks) > 0.98 * earlier
            if peaks[-1] - found.spare <= budget or is_stuck or clock.is_out():
                return
            self._add_live_set(found.trial, choices, picks, number)

    def _problem(self, choices: Choices, ties: Symmetry, picks: Sequence[int], aim: int) -> Problem:
        """Return the tied problem, with the level of recomputation as its last choice."""
        limits = [live_set.limit(choices, aim) for live_set, _ in self._live_sets]
        held = limits[0].held
        weight = _WORTH_OF_MEMORY * choices.cost.at(picks) / max(held.at(picks), 1)
        tied = ties.tied(Problem(choices.cost.plus(held, weight), limits))
        last = len(tied.sizes)

        def with_level(own: Sum, vector: Floats) -> Sum:
            return Sum({**own.vectors, last: vector}, own.tables)

        pairs = zip(tied.limits, self._live_sets, strict=True)
        return Problem(
            with_level(tied.cost, self._levels.prices),
            [Limit(with_level(own, self._levels.sizes(*at)), most) for (own, most), at in pairs],
        )

    def _add_live_set(self, trial: Trial, choices: Choices, picks: Sequence[int], n: int) -> None:
        live_set = LiveSet(trial.schedule, trial.peak, choices, picks, self._levels.droppable)
        self._live_sets.append((live_set, self._levels.levels[n]))

    def _result(self, choices: Choices, picks: Sequence[int], n: int, gap: float) -> SearchResult:
        recomputation = self._levels.ladder.at(self._levels.levels[n])
        trial = self._judge.trial(
            attrs.evolve(_decisions(choices, picks), recomputation=recomputation)
        )
        spare = min(
            max(self._levels.ladder.sizes[self._levels.levels[n]], 0) / 2, _NEAR * trial.peak.size
        )
        return SearchResult(trial, choices.cost.at(picks) + self._levels.prices[n], gap, spare)


def _decisions(choices: Choices, picks: Sequence[int]) -> Decisions:
    pairs = choices.shared.items()
    kept: Collection[Value] = {
        v for v, end in pairs if end.at(picks) != choices.produced[v].at(picks)
    }
    return Decisions(choices.chosen(picks), Retention.THROUGH_LOOPS, kept)
