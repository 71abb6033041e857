"""The best layouts of a traced function on one mesh: the search's, or else the quick solver's."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from reshard.hardware.machine import can_overlap
from reshard.hardware.options import Options
from reshard.ir.graph import Op, Value
from reshard.layout.changes import without_trivial_axes
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import with_layout
from reshard.partitioner.auto.search import BudgetSearch
from reshard.partitioner.chooser import Chooser, ScheduleBuilder, Scheduler
from reshard.partitioner.overlap.choice import overlapped
from reshard.partitioner.partition import Partition, entry_of, graph_on, partitioned
from reshard.partitioner.pins import with_pins
from reshard.partitioner.problem.nodes import Node, Nodes, flattened
from reshard.partitioner.report.accounts import Names, explained
from reshard.partitioner.report.explanation import Explanation
from reshard.partitioner.schedule.regather import Retention
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.traced_function import TracedFunction
from reshard.rules.rule import Strategy
from reshard.rules.strategies import settled, whole

_FAR_SLOWER = 1.25
"""If the quick solver's price is so many times the search's, its plan is not worked out."""


class ChosenLayouts(NamedTuple):
    """The layouts of every op, as numbers and text that another trace or host can take up.

    Attributes:
        code: A digest of the nodes that they were chosen for.
        layouts: Those of each node's operands and results. Without any, the quick solver chooses.
        starts, ends: Those of the function's arguments, and of its results.
        kept: The nodes whose results keep their gathered copies, by their numbers.
    """

    code: str
    layouts: list[list[str]]
    starts: list[str]
    ends: list[str]
    kept: list[int]

    def is_for(self, chooser: Chooser) -> bool:
        """Whether they were chosen for this code, with its arguments in these layouts."""
        given = [str(spec.dist_attr) for node in chooser.nodes.arguments for _, spec in node.given]
        return given == self.starts and _code(_inner(chooser.nodes)) == self.code

    def schedule(self, chooser: Chooser) -> Schedule | None:
        """Return the schedule with these layouts, if there are any and the code is the same."""
        nodes = _inner(chooser.nodes)
        if not self.layouts or _code(nodes) != self.code:
            return None
        attrs = {
            text: TensorDistAttr(chooser.mesh, text)
            for text in set().union(self.ends, *self.layouts)
        }
        chosen = {}
        for node, texts in zip(nodes, self.layouts, strict=True):
            pairs = zip((*node.reads, *node.writes), texts, strict=True)
            specs = tuple(with_layout(whole(v, chooser.mesh), attrs[text]) for v, text in pairs)
            count = len(node.reads)
            chosen[node] = node.rule.only or Strategy(specs[:count], specs[count:])
        ends = []
        for number, (value, text) in enumerate(zip(chooser.graph.outputs, self.ends, strict=True)):
            ends.append(spec := with_layout(whole(value, chooser.mesh), attrs[text]))
            if end := chooser.nodes.results.get(number):
                ends[-1] = end.constraint(spec) if end.constraint else end.given[0][1]
        kept = {value for number in self.kept for value in nodes[number].writes}
        return ScheduleBuilder(chooser, chosen, Retention.THROUGH_LOOPS, kept).build(ends)


def chosen_layouts(
    nodes: Nodes, chosen: Mapping[Node, Strategy], kept: Collection[Value], schedule: Schedule
) -> ChosenLayouts:
    inner = _inner(nodes)
    specs = [(*chosen[node].operands, *chosen[node].results) for node in inner]
    texts = {spec: str(spec.dist_attr) for spec in set().union(*specs)}
    return ChosenLayouts(
        _code(inner),
        [[texts[spec] for spec in row] for row in specs],
        [str(spec.dist_attr) for _, spec in schedule.inputs],
        [str(spec.dist_attr) for _, spec in schedule.outputs],
        [number for number, node in enumerate(inner) if any(v in kept for v in node.writes)],
    )


def _inner(nodes: Nodes) -> list[Node]:
    results = set(nodes.results.values())
    return [node for node in flattened(nodes.items) if node not in results]


def _code(nodes: list[Node]) -> str:
    """Return a digest of all that decides whether a strategy is right for each node."""
    digest, texts = hashlib.sha256(), {}
    for node in nodes:
        values = tuple([(value.shape, value.dtype) for value in (*node.reads, *node.writes)])
        key = values, node.op and (node.op.name, node.rule.factors, node.rule.reduce)
        if key not in texts:
            texts[key] = repr(key).encode()
        digest.update(texts[key])
    return digest.hexdigest()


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
    schedule = overlapped(found.schedule, donated)
    partition = Partition(mesh, (*specs,), schedule, made, (*donated,), plain=found.schedule)
    report = explained(partition, names)

    own = Outcome(texts, layouts, found.gap, report)

    targets = dict(zip(graph.inputs, specs, strict=True))

    def pinned_anew(pin: Op) -> TensorDistAttr:
        argument = returned.get(pin.outputs[0]) if pin.params["is_result"] else None
        return targets[argument].dist_attr if argument else pin.params["target"]

    if report.peak_bytes <= budget:
        entries = [*map(without_trivial_axes, specs)]
        rival = Chooser(with_pins(graph, pinned_anew), mesh, options, entries, ends)
        if not can_overlap(options.machine) and rival.solution.price > _FAR_SLOWER * found.price:
            return own
    arguments = [specs[n] if n in undecided else a for n, a in enumerate(traced.arguments)]
    placed, scheduler = with_pins(traced.graph, pinned_anew), Scheduler(mesh)
    quick = partitioned(placed, arguments, mesh, options, donated=donated, scheduler=scheduler)
    other = own._replace(layouts=layouts._replace(layouts=[]), report=explained(quick, names))
    return min(own, other, key=lambda outcome: outcome.rank(budget))
