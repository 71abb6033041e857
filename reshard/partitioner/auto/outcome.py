"""The best plan for a graph on one mesh: a simple one, or whatever the search finds to beat it."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence

from reshard.hardware.options import Options
from reshard.ir.graph import Graph
from reshard.layout.changes import without_trivial_axes
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.auto.clock import Clock
from reshard.partitioner.auto.decisions import Judge
from reshard.partitioner.auto.fitting import Fitting, Outcome
from reshard.partitioner.auto.search import BudgetSearch
from reshard.partitioner.auto.simple import fully_cut, quick_decisions
from reshard.partitioner.chooser import Chooser
from reshard.rules.strategies import nearest_plain, settled

_FEW_NODES = 3000
"""In a larger graph, of two plans that are likely to be close, only the likelier is worked out."""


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

    @functools.cached_property
    def _simple(self) -> list[Fitting]:
        chooser = self.judge.chooser
        cut = fully_cut(chooser.graph, chooser.mesh, self._is_plain)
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
        return min(outcomes, key=lambda outcome: outcome.rank(budget))

    def searched(self, budget: int, clock: Clock) -> Outcome | None:
        """Return the outcome of the search among all layouts, unless there is no time for one."""
        if not (found := self._search.best(budget, clock.share(1, self._fitting_seconds))):
            return None
        outcomes = [Fitting(self.judge, found.trial.decisions).best(budget, clock)]
        # The quick solver tries Partials and scatters that the search leaves out.
        specs = [spec for _, spec in found.trial.schedule.inputs]
        if not self._is_large and not clock.is_out(3 * self._fitting_seconds):
            outcomes += [fitting.best(budget, clock) for fitting in self._quick(specs)]
        best = min(outcomes, key=lambda outcome: outcome.rank(budget))
        return best._replace(gap=found.gap, is_squeezed=best.is_squeezed or found.is_squeezed)
