"""The layouts inside each stage, chosen one stage after another.

Whichever of two stages comes first fixes the layout of what passes between them. If their meshes
have the same shape, a transfer is then a copy from each device to its counterpart.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from reshard.hardware.machine import can_overlap
from reshard.hardware.options import Options
from reshard.ir.graph import Graph, Op, Value
from reshard.layout.changes import without_trivial_axes
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr
from reshard.layout.dtypes import is_inexact
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.auto.clock import Clock
from reshard.partitioner.auto.decisions import Decisions, Judge, Trial
from reshard.partitioner.auto.fitting import Fitting
from reshard.partitioner.chooser import Chooser
from reshard.partitioner.memory.peak import Peak
from reshard.partitioner.overlap.choice import Way, overlapped
from reshard.partitioner.partition import graph_on
from reshard.partitioner.pins import pinned_spec, with_pins
from reshard.partitioner.problem.cost_model import CostModel
from reshard.partitioner.recompute.ladder import Ladder
from reshard.partitioner.recompute.rewriting import Recomputation, recomputing
from reshard.partitioner.recompute.segments import loop_pairs
from reshard.partitioner.schedule.laid_graph import LaidGraph, along
from reshard.partitioner.schedule.regather import Retention
from reshard.partitioner.schedule.schedule import Schedule
from reshard.pipelines.dividing.division import Division, loop_of
from reshard.pipelines.dividing.stage_graphs import Message, StageGraph
from reshard.pipelines.memory import memory_of_stage, runs_of, with_likely_transfers
from reshard.pipelines.schedules import TaskKind, Visit, orders_of
from reshard.pipelines.stages import Stages
from reshard.pipelines.tasks import StageTasks, tasks_of_stage
from reshard.rules.factors import axes_of, chains_of
from reshard.rules.strategies import laid, settled, whole


@attrs.frozen(eq=False, kw_only=True, slots=False)
class StageJudge(Judge):
    """Works out what decisions for one stage lead to, with its microbatches in flight.

    Attributes:
        given: The layout of each input of its graph, or None for one that is to be chosen.
        follows: For each of its outputs that is to lie as an input does, the number of that.
    """

    stage: StageGraph
    order: Sequence[Visit]
    given: Sequence[TensorSpec | None]
    follows: Mapping[int, int]

    @functools.cached_property
    def _tasks(self) -> Callable[[Decisions, bool], StageTasks]:
        @functools.lru_cache(maxsize=8)
        def tasks(decisions: Decisions, is_hidden: bool) -> StageTasks:
            if not is_hidden:
                laid = decisions.rewritten(self.chooser.laid_graph(decisions.chosen))
                kept = decisions.kept_in(laid)
                return tasks_of_stage(self.stage, laid, decisions.retention, kept, self.donated)
            plain = tasks(decisions, False)
            hidden = {
                key: attrs.evolve(task, schedule=overlapped(task.plain, task.donated, sys.maxsize))
                for key, task in plain.tasks.items()
            }
            return plain._replace(tasks=hidden)

        return tasks

    def _peak(self, tasks: StageTasks) -> Peak:
        return memory_of_stage(tasks, with_likely_transfers(tasks, runs_of(tasks, self.order)))[0]

    def trial(self, decisions: Decisions) -> Trial:
        peak = self._peak(self._tasks(decisions, False))
        return Trial(decisions, decisions.schedule(self.chooser), peak)

    def _ways(self, decisions: Decisions, like: Schedule) -> Iterator[tuple[Way, StageTasks]]:
        for is_hidden in (False, True)[: 1 + can_overlap(like.options.machine)]:
            tasks = self._tasks(decisions, is_hidden)
            seconds = sum(run.task.seconds for run in runs_of(tasks, self.order) if run.task)
            yield Way(like, self._peak(tasks).size, seconds), tasks

    def ways(self, trial: Trial, budget: int) -> list[Way]:
        return [way for way, _ in self._ways(trial.decisions, trial.schedule)]

    def tasks(self, decisions: Decisions, budget: int) -> StageTasks:
        """Return the tasks, with their collectives hidden if that fits."""
        blank = Schedule((), (), (), (), {}, self.chooser.cost_model.options)
        return min(self._ways(decisions, blank), key=lambda pair: pair[0].rank(budget))[1]

    def ladder(self, laid: LaidGraph) -> Ladder:
        """What passes from task to task is in device memory, so nothing is offloaded."""
        ladder = Judge.ladder(self, laid)
        ladder.last = ladder.last_on_device
        return ladder


Decide = Callable[[StageJudge], tuple[Decisions, int]]
"""Returns the decisions for a stage, and the memory that they are for."""


class LaidStage(NamedTuple):
    judge: StageJudge
    decisions: Decisions
    tasks: StageTasks


def by_the_quick_solver(judge: StageJudge) -> tuple[Decisions, int]:
    memory = judge.chooser.cost_model.options.machine.memory_bytes
    fitting = Fitting(judge, Decisions(judge.chooser.solution.chosen, Retention.BY_LAYER))
    return fitting.best(memory, Clock(math.inf)).trial.decisions, memory


@attrs.frozen
class StageSolver:
    """Lays the stages out.

    Attributes:
        follows: For each result that is to lie as an argument does, the number of that argument.
        stacks: The numbers of the arguments that are cut among the stages.
        ignored: Gains a sentence for each request in the function that is not followed.
    """

    stages: Stages
    options: Options
    schedule: str
    donated: Collection[int]
    can_recompute: bool = False
    follows: Mapping[int, int] = attrs.Factory(dict)
    stacks: Collection[int] = ()
    ignored: list[str] = attrs.Factory(list)

    def laid_out(
        self, division: Division, layouts: Mapping[tuple[int, int], TensorDistAttr], decide: Decide
    ) -> list[LaidStage]:
        """Return the stages, given the layouts of some arguments by their numbers and stages.

        Any other argument gets one layout on all of its stages, which the first of them chooses.
        """
        orders = orders_of(self.schedule, len(self.stages), division.chunks, division.microbatches)
        chosen: dict[int, TensorDistAttr] = {}
        passing: dict[Message, tuple[TensorSpec, set[int]]] = {}
        found = []
        for stage, mesh, order in zip(division.graphs, self.stages.meshes, orders, strict=True):
            given = []
            for number, value in zip(stage.arguments, stage.graph.inputs, strict=False):
                layout = layouts.get((number, stage.number)) or chosen.get(number)
                own = layout and TensorDistAttr(mesh, layout.placements)
                given.append(with_layout(whole(value, mesh), own) if own else None)
            judge = self._judge(stage, given, passing, order)
            decisions, memory = decide(judge)
            found.append(LaidStage(judge, decisions, tasks := judge.tasks(decisions, memory)))
            chosen = {n: held.spec.dist_attr for n, held in tasks.arguments.items()} | chosen
            idle = _idle_axes(mesh, [held.spec for held in tasks.arguments.values()])
            for message, held in (*tasks.received.items(), *tasks.sent.items()):
                passing.setdefault(message, (held.spec, idle))
        return found

    def _judge(
        self,
        stage: StageGraph,
        arguments: Sequence[TensorSpec | None],
        passing: Mapping[Message, tuple[TensorSpec, set[int]]],
        order: Sequence[Visit],
    ) -> StageJudge:
        mesh, graph = self.stages.meshes[stage.number], stage.graph
        idle = _idle_axes(mesh, arguments)

        def end_of(message: Message, value: Value, is_received: bool) -> TensorSpec | None:
            if message not in passing:
                return None
            spec, idle_there = passing[message]
            if spec.process_mesh.shape != mesh.shape:
                if not is_received:
                    return None
                spec, idle_there = whole(message.value, mesh), set()
            spec = with_layout(spec, TensorDistAttr(mesh, spec.placements))
            rows = idle - idle_there if is_received and message.is_in_loop else set()
            return along(value, _with_rows_cut(spec, rows))

        received = zip(stage.received, graph.inputs[len(arguments) :], strict=True)
        given = [*arguments, *(end_of(message, value, True) for message, value in received)]
        sent = zip(stage.sent, graph.outputs[len(stage.results) :], strict=True)
        wires = [end_of(message, value, False) or settled for message, value in sent]
        places = {number: place for place, number in enumerate(stage.arguments)}
        models = enumerate(self.follows.get(result) for result, _ in stage.results)
        follows = {n: places[model] for n, model in models if model is not None and model in places}
        known = {graph.outputs[n]: spec for n, place in follows.items() if (spec := given[place])}

        def pinned_to(pin: Op) -> TensorDistAttr:
            spec = known.get(pin.outputs[0])
            return spec.dist_attr if spec else self._pinned(stage.number, pin)

        graph = with_pins(graph, pinned_to)
        graph = graph_on(mesh, graph, mesh, self.options, self.ignored)
        pinned = {op.outputs[0] for op in graph.ops if op.params.get("is_result")}
        ends = [None if v in pinned else settled for v in graph.outputs[: len(stage.results)]]
        inputs = [spec and without_trivial_axes(spec) for spec in given]
        stacks = {graph.inputs[place] for number, place in places.items() if number in self.stacks}
        chooser = Chooser(graph, mesh, self.options, inputs, [*ends, *wires], stacks=stacks)
        return StageJudge(
            chooser,
            self.donated,
            self.can_recompute,
            _in_flight(order),
            stage=stage,
            order=order,
            given=given,
            follows=follows,
        )

    def _pinned(self, stage: int, pin: Op) -> TensorDistAttr:
        """Bare placements are for the stage's mesh, or else for that of all stages."""
        target, mesh = pin.params["target"], self.stages.meshes[stage]
        if not isinstance(target, TensorDistAttr):
            with contextlib.suppress(ValueError):
                return as_dist_attr(target, mesh)
            target = pinned_spec(pin, self.stages.whole).dist_attr
        is_over_all = self.stages.axis_in(target.process_mesh) is not None
        return self.stages.layout_on(target, stage) if is_over_all else target


def _in_flight(order: Sequence[Visit]) -> int:
    """Return how many microbatches a stage holds the residuals of, at most."""
    last = TaskKind.WEIGHTS if any(v.kind is TaskKind.WEIGHTS for v in order) else TaskKind.BACKWARD
    changes = ((visit.kind is TaskKind.FORWARD) - (visit.kind is last) for visit in order)
    return -(-max(itertools.accumulate(changes)) // len({visit.chunk for visit in order}))


def _idle_axes(mesh: ProcessMesh, arguments: Sequence[TensorSpec | None]) -> set[int]:
    """Return the axes that cut no argument of floats, and so are there for the batch."""
    weights = (spec for spec in arguments if spec and is_inexact(spec.dtype))
    return {*range(mesh.ndim)}.difference(*(axes_of(chains_of(spec)) for spec in weights))


def _with_rows_cut(spec: TensorSpec, axes: Collection[int]) -> TensorSpec:
    for axis in sorted(axes):
        count, (*chains,) = spec.process_mesh.shape[axis], chains_of(spec)
        if chains and axis in spec.geometry.replicated_axes and spec.block_shape[0] >= count > 1:
            with contextlib.suppress(ValueError):
                spec = laid(spec, ((*chains[0], (axis, Shard(0))), *chains[1:]))
    return spec


def with_weights_cast_again(graph: Graph, mesh: ProcessMesh, options: Options) -> Graph:
    """Let a backward scan cast its weights itself, or each microbatch would keep a copy of them."""
    (body,) = loop_of(graph).bodies
    varying, groups = {*body.inputs}, []
    for op in body.ops:
        varying.update(() if varying.isdisjoint(op.reads) else op.outputs)
    for forward, _, _ in loop_pairs(body.ops):
        rows = [*zip(forward.bodies[0].inputs, forward.inputs, strict=True)][forward.carried :]
        weights, group = {row for row, stack in rows if stack not in varying}, list[Value]()
        for op in forward.bodies[0].ops:
            if len(op.reads) == len(op.outputs) == 1 and op.reads[0] in weights and not op.bodies:
                weights.update(op.outputs)
                group += op.outputs
        groups += [(*group,)] * bool(group)
    blank = LaidGraph(graph, mesh, CostModel(options), (), {}, {})
    return recomputing(blank, Recomputation((*groups,))).graph
