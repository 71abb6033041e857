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
from reshard.partitioner.schedule.regather import (
    Retention,
    gathered_bytes,
    gathering_again,
    of_one_layer,
)
from reshard.partitioner.schedule.schedule import Compute, Schedule, scheduled
from reshard.partitioner.solver import mini_bucket
from reshard.rules.factors import Chains, chains_of
from reshard.rules.rule import Strategy
from reshard.rules.strategies import laid, whole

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
    ) -> None:
        self.graph, self.mesh, self.strict = graph, mesh, strict
        self.cost_model, self.guard = CostModel(options), PartialGuard(graph, mesh)
        self.rule_of = self.guard.rule_of
        self.nodes = Nodes(graph, mesh, self.rule_of, inputs, ends)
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
        memory = self.cost_model.options.machine.memory_bytes
        schedule = ScheduleBuilder(self, chosen, Retention.ALWAYS).build()
        if self.strict or gathered_bytes(schedule) <= memory * _SHARE_FOR_COPIES:
            return schedule
        peaks = {}
        for retention in Retention.BY_LAYER, Retention.THROUGH_LOOPS, Retention.BRIEFLY:
            schedule = ScheduleBuilder(self, chosen, retention).build()
            peaks[schedule] = peak_of(schedule, donated).size
            if peaks[schedule] <= memory:
                break
        return min(peaks, key=peaks.__getitem__)


class Scheduler(NamedTuple):
    """The mesh and layouts that `auto_parallel` has chosen. They leave no result Partial."""

    mesh: ProcessMesh
    schedule: Callable[[Chooser], Schedule | None] = lambda _: None
    """Returns the schedule of its graph, or None to leave that to the quick solver."""


class ScheduleBuilder:
    """Puts the nodes, each with its chosen strategy, back together as a graph and its bodies.

    Args:
        kept: The values whose gathered copies are kept, whatever `retention` says.
    """

    def __init__(
        self,
        chooser: Chooser,
        chosen: Mapping[Node, Strategy],
        retention: Retention,
        kept: Collection[Value] = (),
    ) -> None:
        self._chosen = chosen
        self._chooser, self._retention, self._kept = chooser, retention, kept
        self._strategies = {node.op: at for node, at in chosen.items() if node.op}
        self._produced = {
            value: spec
            for node, at in chosen.items()
            for value, spec in zip(node.writes, at.results, strict=True)
        }

    def build(self, ends: Sequence[TensorSpec] | None = None) -> Schedule:
        """Return the schedule. `ends` are the results' layouts, if no nodes give them."""
        graph, results = self._chooser.graph, self._chooser.nodes.results
        ends = ends or [
            self._chosen[results[number]].operands[0]
            if number in results
            else self._layout_of(value)
            for number, value in enumerate(graph.outputs)
        ]
        return self._schedule(graph, ends)

    def _layout_of(self, value: Value) -> TensorSpec:
        """Return the layout in which a value is made."""
        return self._produced.get(value) or whole(value, self._chooser.mesh)

    def _schedule(
        self, graph: Graph, ends: Sequence[TensorSpec], rows: Sequence[Value] = ()
    ) -> Schedule:
        inputs, computes = [*map(self._layout_of, graph.inputs)], [*map(self._compute, graph.ops)]
        if self._retention is not Retention.ALWAYS:
            left = {*self._kept, *(() if self._retention is Retention.BRIEFLY else graph.free)}
            left |= of_one_layer(graph, rows) if self._retention is Retention.BY_LAYER else set()
            computes = gathering_again(
                computes, lambda v: None if v in left else self._produced.get(v), graph.outputs
            )
        return scheduled(graph, inputs, computes, ends, self._chooser.cost_model)

    def _compute(self, op: Op) -> Compute:
        rule, results = self._chooser.rule_of(op), tuple(map(self._layout_of, op.outputs))
        if at := self._strategies.get(op):
            return Compute(op, rule, at, reduced_for=self._reduced_for(op, at))
        if not op.bodies:
            return Compute(op, rule, Strategy(results, results))
        mesh, inside = self._chooser.mesh, [*map(self._layout_of, op.bodies[-1].inputs)]
        if op.name == "cond":
            at = Strategy((whole(op.inputs[0], mesh), *inside), results)
            return Compute(op, rule, at, tuple(self._schedule(body, results) for body in op.bodies))
        *tests, body = op.bodies
        operands = map(self._along, op.inputs, inside)
        checks = [self._schedule(test, [whole(test.outputs[0], mesh)]) for test in tests]
        turn = self._schedule(
            body, [*map(self._along, body.outputs, results)], body.inputs[op.carried :]
        )
        return Compute(op, rule, Strategy((*operands,), results), (*checks, turn))

    def _along(self, value: Value, other: TensorSpec) -> TensorSpec:
        """Return a value in the layout of another, of which it may be the stack or a row."""
        chains: Chains = ((), *chains_of(other))[other.ndim + 1 - value.ndim :]
        spec, geometry = whole(value, self._chooser.mesh), other.geometry
        return laid(spec, chains, geometry.partial_axes, geometry.reduce_type)

    def _reduced_for(self, op: Op, at: Strategy) -> dict[Value, Op]:
        """Return the operands whose only move is a reduction that a later pin asks for."""
        found = {}
        for value, spec in zip(op.inputs, at.operands, strict=True):
            produced = self._layout_of(value)
            if produced.geometry.partial_axes and (pin := self._chooser.guard.pin_after(op, value)):
                change = change_between(produced, spec)
                if not change.joined_axes and reduced_axes(pin, change.reduced) == {
                    *change.reduced
                }:
                    found[value] = pin
        return found
