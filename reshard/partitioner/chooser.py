"""From a graph to its schedule: state the problem, solve it, and put the moves in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from reshard.hardware.options import Options
from reshard.ir.graph import Graph, Op, Value
from reshard.layout.changes import change_between
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.memory.peak import peak_of
from reshard.partitioner.overlap.choice import overlapped, rank_of
from reshard.partitioner.problem.candidates import candidates_of
from reshard.partitioner.problem.choices import Choices
from reshard.partitioner.problem.cost_model import CostModel
from reshard.partitioner.problem.exposure import exposed_repeats
from reshard.partitioner.problem.nodes import LayoutConstraint, Node, Nodes
from reshard.partitioner.problem.partial_guard import PartialGuard, reduced_axes
from reshard.partitioner.problem.problem import Problem
from reshard.partitioner.schedule.deferred_sums import with_sums_deferred
from reshard.partitioner.schedule.laid_graph import LaidGraph
from reshard.partitioner.schedule.regather import (
    Retention,
    gathered_bytes,
)
from reshard.partitioner.schedule.schedule import Compute, Schedule
from reshard.partitioner.solver import mini_bucket
from reshard.rules.rule import Strategy
from reshard.rules.strategies import whole

_SHARE_FOR_COPIES = 1 / 32
"""Gathered copies are all kept while they take no more of a device's memory than this."""


class Solution(NamedTuple):
    chosen: Mapping[Node, Strategy]
    price: float
    naturals: Mapping[Value, TensorSpec]
    """The layout that each value has if every op keeps its operands' cuts."""
    if_hidden: Mapping[Node, Strategy] | None = None
    """Other strategies, if those are cheaper when only the exposed part of a move counts."""


class Chooser:
    """Chooses the layouts of one graph.

    Args:
        inputs: The layout of each argument, or None for one that is to be chosen.
        ends: The layout of each result, a function that gives it, or None for any.
        strict: Avoid at any price the communication that nobody asked for.
        stacks: The arguments whose first dims are to stay whole, if their layouts are chosen.
    """

    def __init__(
        self,
        graph: Graph,
        mesh: ProcessMesh,
        options: Options,
        inputs: Sequence[TensorSpec | None],
        ends: Sequence[TensorSpec | LayoutConstraint | None],
        *,
        strict: bool = False,
        stacks: Collection[Value] = (),
    ) -> None:
        self.stacks = stacks
        self.graph, self.mesh, self.ends, self.strict = graph, mesh, ends, strict
        self.cost_model, self.guard = CostModel(options), PartialGuard(graph, mesh)
        self.rule_of = self.guard.rule_of
        self.nodes = Nodes(graph, mesh, self.rule_of, inputs, ends, stacks)
        self.overlapped = functools.cache(overlapped)

    @functools.cached_property
    def solution(self) -> Solution:
        """What the quick solver finds."""
        candidates, naturals = candidates_of(self.nodes, self.guard, self.cost_model, self.strict)

        def solved(repeats: Mapping[Value, float]) -> tuple[Choices, Sequence[int]]:
            choices = Choices(candidates, {}, repeats, self.cost_model, self.strict)
            return choices, mini_bucket.solve(Problem(choices.cost)).picks

        def chosen(choices: Choices, picks: Sequence[int]) -> dict[Node, Strategy]:
            found = choices.chosen(picks)
            for node in self.nodes.results.values():
                # A result stays as it is made, although another reader's copy may cost as little.
                if node.constraint and (produced := choices.produced.get(node.reads[0])):
                    at = Strategy((node.constraint(produced.at(picks)),), ())
                    found[node] = at if at in candidates[node].strategies else found[node]
            return found

        choices, picks = solved(self.nodes.repeats)
        solution = Solution(chosen(choices, picks), choices.cost.at(picks), naturals)
        if self.strict or not (
            exposed := exposed_repeats(self.nodes, choices, picks, self.cost_model)
        ):
            return solution
        other = chosen(*solved(exposed))
        return solution if other == solution.chosen else solution._replace(if_hidden=other)

    def quickest(self, donated: Collection[int] = ()) -> Schedule:
        """Return the schedule of the quick solver, given the arguments that are donated."""
        schedule = self._with_retention(self.solution.chosen, donated)
        if not self.solution.if_hidden:
            return schedule
        both = schedule, self._with_retention(self.solution.if_hidden, donated)
        return min(both, key=lambda one: rank_of(self.overlapped(one, (*donated,)), donated))

    def _with_retention(
        self, chosen: Mapping[Node, Strategy], donated: Collection[int]
    ) -> Schedule:
        memory, peaks = self.cost_model.options.machine.memory_bytes, dict[Schedule, int]()
        plain = self.laid_graph(chosen)
        rich, lean = (with_sums_deferred(plain, may_grow) for may_grow in (True, False))
        schedule = (lean if self.strict else rich).schedule(Retention.ALWAYS)
        has_grown = rich.layouts != lean.layouts
        if self.strict or (
            not has_grown and gathered_bytes(schedule) <= memory * _SHARE_FOR_COPIES
        ):
            return schedule
        if has_grown:
            is_little = gathered_bytes(schedule) <= memory * _SHARE_FOR_COPIES
            schedule = schedule if is_little else rich.schedule(Retention.BY_LAYER)
            if peak_of(schedule, donated).size <= memory:
                return schedule
        for retention in Retention.BY_LAYER, Retention.THROUGH_LOOPS, Retention.BRIEFLY:
            schedule = lean.schedule(retention)
            peaks[schedule] = peak_of(schedule, donated).size
            if peaks[schedule] <= memory:
                break
        return min(peaks, key=peaks.__getitem__)

    def laid_graph(
        self, chosen: Mapping[Node, Strategy], ends: Sequence[TensorSpec] | None = None
    ) -> LaidGraph:
        """Return the graph with some strategies. `ends` are the results' layouts, if no nodes'."""
        layouts = {
            value: spec
            for node, at in chosen.items()
            for value, spec in zip(node.writes, at.results, strict=True)
        }
        computes = {
            op: Compute(op, node.rule, at, reduced_for=self._reduced_for(op, at, layouts))
            for node, at in chosen.items()
            if (op := node.op)
        }
        results = self.nodes.results
        ends = ends or [
            chosen[results[n]].operands[0]
            if n in results
            else layouts.get(v) or whole(v, self.mesh)
            for n, v in enumerate(self.graph.outputs)
        ]
        return LaidGraph(self.graph, self.mesh, self.cost_model, ends, layouts, computes)

    def _reduced_for(
        self, op: Op, at: Strategy, layouts: Mapping[Value, TensorSpec]
    ) -> dict[Value, Op]:
        """Return the operands whose only move is a reduction that a later pin asks for."""
        found = {}
        for value, spec in zip(op.inputs, at.operands, strict=True):
            produced = layouts.get(value)
            if produced and produced.geometry.partial_axes:
                pin, change = self.guard.pin_after(op, value), change_between(produced, spec)
                is_asked = pin and reduced_axes(pin, change.reduced) == {*change.reduced}
                if pin and is_asked and not change.joined_axes:
                    found[value] = pin
        return found


class Scheduler(NamedTuple):
    """The mesh and layouts that `auto_parallel` has chosen. They leave no result Partial.

    Attributes:
        schedule: Returns the schedule of its graph, or None to leave that to the quick solver.
        memory_bytes: The memory that hiding its collectives may fill.
    """

    mesh: ProcessMesh
    schedule: Callable[[Chooser], Schedule | None]
    memory_bytes: int
