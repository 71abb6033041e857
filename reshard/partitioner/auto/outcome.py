"""The best plan for a graph on one mesh: a simple one, or whatever the search finds to beat it."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Mapping, Sequence

import attrs

from reshard.hardware.options import Options
from reshard.ir.graph import Graph
from reshard.layout.changes import without_trivial_axes
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec
from reshard.partitioner.auto.clock import Clock
from reshard.partitioner.auto.decisions import Decisions, Judge, Trial
from reshard.partitioner.auto.fitting import Fitting, Outcome
from reshard.partitioner.auto.search import BudgetSearch
from reshard.partitioner.auto.simple import fully_cut, quick_decisions
from reshard.partitioner.chooser import Chooser
from reshard.partitioner.overlap.timing import time_of
from reshard.partitioner.problem.work import flops_of, is_matmul
from reshard.rules.factors import chains_of
from reshard.rules.rule import Strategy
from reshard.rules.strategies import blank_of, laid, nearest_plain, settled

_NEXT_TO_NOTHING = 5e-4
_GOOD_ENOUGH = 0.04
"""A large graph is not searched if its simple plan is within this share of the ideal time."""
_FEW_NODES = 3000
"""In a larger graph, of two plans that are likely to be close, only the likelier is worked out."""
_CLOSE = 0.02
"""The share of the time within which two plans are close."""


def open_chooser(
    graph: Graph,
    mesh: ProcessMesh,
    options: Options,
    arguments: Sequence[TensorSpec | None],
    is_plain: bool,
) -> Chooser:
    """Return the chooser of a graph in which the arguments that are None have no layouts yet."""
    pinned = {op.outputs[0] for op in graph.ops if op.params.get("is_result")}
    end = nearest_plain if is_plain else settled
    inputs = [spec and without_trivial_axes(spec) for spec in arguments]
    return Chooser(
        graph, mesh, options, inputs, [None if v in pinned else end for v in graph.outputs]
    )


class MeshSearch:
    """Finds the fastest outcome that fits a budget, or else the leanest.

    Args:
        arguments: The layout of each, or None for one that is to be chosen.
        follows: For each result that is to lie as an argument does, the number of that argument.
        is_plain: Whether arguments must lie as a `NamedSharding` can say.
    """

    def __init__(
        self,
        judge: Judge,
        arguments: Sequence[TensorSpec | None],
        follows: Mapping[int, int],
        is_plain: bool,
    ) -> None:
        self.judge, self._arguments, self._is_plain = judge, arguments, is_plain
        graph = judge.chooser.graph
        pairs = (
            (graph.outputs[r], graph.inputs[a]) for r, a in follows.items() if not arguments[a]
        )
        self._returned = {result: value for result, value in pairs if result.shape == value.shape}
        self._search = BudgetSearch(judge, self._returned, is_plain)
        self._is_large = len(judge.chooser.nodes.repeats) > _FEW_NODES
        self._fitting_seconds = 0.0
        self._simple_outcomes: dict[int, Outcome] = {}

    @functools.cached_property
    def _simple(self) -> list[Fitting]:
        cut = fully_cut(self.judge.chooser, self._is_plain)
        return self._quick(
            [given or spec for given, spec in zip(self._arguments, cut, strict=True)]
        )

    def _quick(self, arguments: Sequence[TensorSpec]) -> list[Fitting]:
        found = quick_decisions(self.judge.chooser, arguments, self._returned)
        return [Fitting(self.judge, one) for one in found[: 1 if self._is_large else None]]

    def simple(self, budget: int, clock: Clock) -> Outcome:
        """Return the outcome of the simple plan. It is worked out even if there is no time."""
        fittings, start = self._simple, time.monotonic()
        outcomes = [
            one.best(budget, clock) for n, one in enumerate(fittings) if not n or not clock.is_out()
        ]
        self._fitting_seconds = (time.monotonic() - start) / len(outcomes)
        best = self._simple_outcomes[budget] = min(outcomes, key=lambda one: one.rank(budget))
        return best

    def searched(self, budget: int, clock: Clock, rival: Outcome | None = None) -> Outcome | None:
        """Return the outcome of the search among all layouts, unless there is no time for one.

        Args:
            rival: The best outcome of an earlier mesh. For a large graph, layouts that neither
                compute nor communicate less than it does are not worked out.
        """
        simple = self._simple_outcomes.get(budget)
        if simple and self.is_good_enough(simple, budget):
            return simple._replace(gap=self._gap_to_the_ideal(simple))
        rest = simple.rest if simple else None
        if not (found := self._search.best(budget, clock.share(1, self._fitting_seconds), rest)):
            return None
        is_further = self._is_large and not simple
        if is_further and rival and rival.peak <= budget and not _saves(found.trial, rival):
            return None
        decisions = self._with_batch_cut(found.trial.decisions, found.price)
        outcomes = [Fitting(self.judge, decisions, rest).best(budget, clock)]
        # The quick solver tries Partials and scatters that the search leaves out.
        specs = [spec for _, spec in outcomes[0].trial.schedule.inputs]
        if not self._is_large and not clock.is_out(3 * self._fitting_seconds):
            outcomes += [fitting.best(budget, clock) for fitting in self._quick(specs)]
        best = min(outcomes, key=lambda outcome: outcome.rank(budget))
        return best._replace(gap=found.gap, is_squeezed=best.is_squeezed or found.is_squeezed)

    def is_good_enough(self, outcome: Outcome, budget: int) -> bool:
        """Whether a further search would take long, and could gain little on an outcome."""
        is_due = self._is_large and outcome.peak <= budget
        return is_due and self._gap_to_the_ideal(outcome) < _GOOD_ENOUGH

    def _with_batch_cut(self, decisions: Decisions, price: float) -> Decisions:
        """Cut the rows of all but the state where that is free, so that no host loads them all."""
        chooser, chosen = self.judge.chooser, dict(decisions.chosen)
        states, reads = {*self._returned.values(), *chooser.stacks}, collections.defaultdict(set)
        for node, at in chosen.items():
            for value, spec in zip(node.reads, at.operands, strict=True):
                reads[value].add(spec)
        for node, given in zip(chooser.nodes.arguments, self._arguments, strict=True):
            (value,), (old,) = node.writes, chosen[node].results
            if given or value in states or not value.ndim or value.is_opaque:
                continue
            for axis in old.geometry.replicated_axes:
                (rows, *others), new = chains_of(old), old
                if old.geometry.is_plain and old.block_shape[0] % chooser.mesh.shape[axis] == 0:
                    new = laid(
                        old, (tuple(sorted([*rows, (axis, Shard(0))], key=lambda c: c[0])), *others)
                    )
                cost = sum(
                    chooser.cost_model(new, s) - chooser.cost_model(old, s) for s in reads[value]
                )
                if new.block_bytes < old.block_bytes and cost <= _NEXT_TO_NOTHING * price:
                    chosen[node], old = Strategy((), (new,)), new
        return attrs.evolve(decisions, chosen=chosen)

    def _gap_to_the_ideal(self, outcome: Outcome) -> float:
        """Return the share of the time in which a device waits, or does the work of another."""
        mesh, chosen = self.judge.chooser.mesh, outcome.trial.decisions.chosen
        own = total = 0
        for node, at in chosen.items():
            if node.op and is_matmul(node.op, node.rule):
                blank = blank_of(node.reads, node.writes, mesh)
                own += node.repeats * flops_of(node.op, node.rule, at)
                total += node.repeats * flops_of(node.op, node.rule, blank)
        computing = time_of(outcome.trial.schedule).computing
        return max(1 - computing / outcome.seconds * total / mesh.size / max(own, 1), 0)


def _saves(trial: Trial, rival: Outcome) -> bool:
    ours, theirs = time_of(trial.schedule), time_of(rival.trial.schedule)
    saved = max(theirs.computing - ours.computing, theirs.communicating - ours.communicating)
    return saved > _CLOSE * rival.seconds
