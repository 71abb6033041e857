"""The best layouts of a traced function on one mesh: the search's, or else the quick solver's."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from reshard.hardware.options import Options
from reshard.ir.graph import Op
from reshard.layout.changes import without_trivial_axes
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.auto.layouts import ChosenLayouts, chosen_layouts
from reshard.partitioner.auto.search import BudgetSearch
from reshard.partitioner.chooser import Chooser, Scheduler
from reshard.partitioner.partition import Partition, entry_of, graph_on, partitioned
from reshard.partitioner.pins import with_pins
from reshard.partitioner.report.accounts import Names, explained
from reshard.partitioner.report.explanation import Explanation
from reshard.partitioner.traced_function import TracedFunction
from reshard.rules.strategies import settled

_FAR_SLOWER = 1.25
"""If the quick solver's price is so many times the search's, its plan is not worked out."""


class Outcome(NamedTuple):
    """The layouts of the arguments and of the ops, and what they lead to."""

    arguments: Sequence[str]
    layouts: ChosenLayouts
    gap: float
    report: Explanation

    def rank(self, budget: int) -> tuple[float, ...]:
        return max(self.report.peak_bytes, budget), self.report.seconds, self.report.peak_bytes


def outcome_of(
    traced: TracedFunction,
    mesh: ProcessMesh,
    undecided: Collection[int],
    follows: Mapping[int, int],
    donated: Collection[int],
    names: Names,
    options: Options,
    seconds: float,
    on_solve: Callable[[], object],
) -> Outcome:
    """Return the fastest outcome that fits the machine's memory, or else the leanest.

    Args:
        undecided: The arguments whose layouts are to be chosen.
        follows: For each result that is to lie as an argument does, the number of that argument.
    """
    budget, deadline = options.machine.memory_bytes, time.monotonic() + seconds
    graph = graph_on(mesh, traced.graph, mesh, options, [])
    given = [entry_of(v, a, mesh)[0] for v, a in zip(graph.inputs, traced.arguments, strict=True)]
    inputs = [None if n in undecided else without_trivial_axes(s) for n, s in enumerate(given)]
    pairs = ((graph.outputs[r], graph.inputs[a]) for r, a in follows.items() if a in undecided)
    returned = {result: value for result, value in pairs if result.shape == value.shape}
    pinned = {op.outputs[0] for op in graph.ops if op.params.get("is_result")}
    ends = [None if value in pinned else settled for value in graph.outputs]
    chooser = Chooser(graph, mesh, options, inputs, ends)
    found = BudgetSearch(chooser, returned, donated, on_solve).best(budget, deadline)
    rows = enumerate(zip(found.schedule.inputs, given, strict=True))
    specs = [chosen if n in undecided else spec for n, ((_, chosen), spec) in rows]
    texts = [str(spec.dist_attr) for spec in specs]
    layouts = chosen_layouts(chooser.nodes, found.chosen, found.kept, found.schedule)
    made = tuple(spec for _, spec in found.schedule.outputs)
    report = explained(Partition(mesh, (*specs,), found.schedule, made, (*donated,)), names)

    own = Outcome(texts, layouts, found.gap, report)

    targets = dict(zip(graph.inputs, specs, strict=True))

    def pinned_anew(pin: Op) -> TensorDistAttr:
        argument = returned.get(pin.outputs[0]) if pin.params["is_result"] else None
        return targets[argument].dist_attr if argument else pin.params["target"]

    if report.peak_bytes <= budget:
        entries = [*map(without_trivial_axes, specs)]
        rival = Chooser(with_pins(graph, pinned_anew), mesh, options, entries, ends)
        if rival.solution.price > _FAR_SLOWER * found.price:
            return own
    arguments = [specs[n] if n in undecided else a for n, a in enumerate(traced.arguments)]
    placed, scheduler = with_pins(traced.graph, pinned_anew), Scheduler(mesh)
    quick = partitioned(placed, arguments, mesh, options, donated=donated, scheduler=scheduler)
    other = own._replace(layouts=layouts._replace(layouts=[]), report=explained(quick, names))
    return min(own, other, key=lambda outcome: outcome.rank(budget))
