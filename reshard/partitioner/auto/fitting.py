"""For given layouts, the quickest recomputation and the longest-lived copies that fit a budget."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from reshard.partitioner.auto.clock import Clock
from reshard.partitioner.auto.decisions import Decisions, Judge, Trial
from reshard.partitioner.schedule.deferred_sums import with_sums_deferred
from reshard.partitioner.schedule.regather import Retention

_MOST_TRIALS = 5
_LEAST_SLACK = 0.02
"""For less than this share of the budget, a quicker level is not tried."""


class Outcome(NamedTuple):
    """A trial with its peak and its modelled time, once its collectives are hidden.

    Attributes:
        is_squeezed: Whether it gives up time for memory.
        gap: By what share of its cost the solver could not rule out better layouts.
    """

    trial: Trial
    peak: int
    seconds: float
    is_squeezed: bool
    gap: float = 1

    def rank(self, budget: int) -> tuple[float, ...]:
        return max(self.peak, budget), self.seconds, self.peak


class Fitting:
    """Varies all decisions but the layouts."""

    def __init__(self, judge: Judge, decisions: Decisions) -> None:
        self._judge, laid = judge, judge.chooser.laid_graph(decisions.chosen)
        self.ladder = judge.ladder(laid)
        self._arguments = sum(laid.layout_of(value).block_bytes for value in laid.graph.inputs)
        self.trial = functools.cache(self._trial)
        self._own, rich = decisions, list[Decisions]()
        all_terms, some_terms = (with_sums_deferred(laid, grows) for grows in (True, False))
        if all_terms.layouts != some_terms.layouts:
            rich.append(attrs.evolve(decisions, defers_all=True))
        self._keeping_all = attrs.evolve(next(iter(rich), decisions), retention=Retention.ALWAYS)
        self._rich = rich
        self._lean = [
            attrs.evolve(decisions, retention=retention, kept=(), keeps_clones=False)
            for retention in (Retention.THROUGH_LOOPS, Retention.BRIEFLY)
        ]

    def _trial(self, decisions: Decisions, level: int) -> Trial:
        return self._judge.trial(attrs.evolve(decisions, recomputation=self.ladder.at(level)))

    def first_guess(self, budget: int) -> int:
        """Return the level that would fit, if nothing but arguments and residuals took memory."""
        return self.ladder.level_for(budget - self._arguments)

    def best(self, budget: int, clock: Clock) -> Outcome:
        """Return the quickest outcome that fits, or else the leanest."""
        return min(self._outcomes(budget, clock), key=lambda outcome: outcome.rank(budget))

    def _outcomes(self, budget: int, clock: Clock) -> Iterator[Outcome]:
        ladder = self.ladder
        for decisions in *self._rich, self._own, *self._lean:
            level = self._level(decisions, budget, clock)
            trial, is_last = self.trial(decisions, level), decisions is self._lean[-1]
            if trial.peak.size > budget:
                # Hidden collectives would only take more, so they are not worked out.
                yield Outcome(trial, trial.peak.size, sys.float_info.max, True)
                if is_last or (decisions not in self._rich and clock.is_out()):
                    return
                continue
            is_free = level == ladder.quickest and decisions not in self._lean
            # The quick solver has not chosen which copies to keep.
            if is_free and decisions.retention is Retention.BY_LAYER and not clock.is_out():
                other = self.trial(self._keeping_all, level)
                trial = other if other.peak.size <= budget else trial
            outcome, wanted = self._outcome(trial, budget, not is_free or self._is_lean(decisions))
            yield outcome
            if wanted > budget and not clock.is_out():
                # It may pay to recompute more, and to hide more with the memory that this frees.
                leaner = self._level(decisions, budget - wanted + trial.peak.size, clock)
                if (
                    other := self.trial(decisions, leaner)
                ) is not trial and other.peak.size <= budget:
                    yield self._outcome(other, budget, True)[0]
            if is_free or decisions not in self._rich or clock.is_out():
                return

    def _is_lean(self, decisions: Decisions) -> bool:
        return bool(self._rich) and not decisions.defers_all

    def _outcome(self, trial: Trial, budget: int, is_squeezed: bool) -> tuple[Outcome, int]:
        """Also return the peak that it would have with all the memory that it could use."""
        ways = self._judge.ways(trial, budget)
        best = min(ways, key=lambda way: way.rank(budget))
        wanted = min(ways, key=lambda way: way.rank(sys.maxsize))
        return Outcome(trial, best.peak, best.seconds, is_squeezed), wanted.peak

    def _level(self, decisions: Decisions, budget: int, clock: Clock) -> int:
        """Return the quickest level that fits, or else the last. It uses the secant method."""
        ladder, level = self.ladder, self.first_guess(budget)
        too_rich, fitting = ladder.quickest - 1, ladder.last
        for number in range(_MOST_TRIALS):
            slack: float = budget - self.trial(decisions, level).peak.size
            clock.on_step()
            too_rich, fitting = (level, fitting) if slack < 0 else (too_rich, level)
            # Each miss in a row aims lower.
            slack *= 1 + number / 2 if slack < 0 and fitting == ladder.last else 1
            level = max(ladder.level_for(ladder.sizes[level] + slack), too_rich + 1)
            if level >= fitting or 0 <= slack < _LEAST_SLACK * budget or clock.is_out():
                break
        return fitting
