"""The best plan of one call, among some meshes and numbers of microbatches."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from reshard.ir.microbatches import is_microbatch_loop, open_batches
from reshard.partitioner.auto.clock import Clock
from reshard.partitioner.auto.decisions import Judge
from reshard.partitioner.auto.fitting import Fitting, Outcome
from reshard.partitioner.auto.outcome import MeshSearch, open_chooser
from reshard.partitioner.auto.records import record_of
from reshard.partitioner.partition import Partition, entry_of, graph_on
from reshard.partitioner.report.accounts import explained
from reshard.partitioner.report.explanation import LiveValue
from reshard.transforms.auto_parallel.chosen import Chosen
from reshard.transforms.auto_parallel.pipeline_search import FoundPipeline, PipelineSearch, obstacle
from reshard.transforms.auto_parallel.step import SearchTask, Step, traced

_NEARLY = 1.3
"""Where a simple plan takes no more than this times the budget, a search may still make it fit."""


class _OnMesh:
    """One trace on one mesh. The time that tracing takes is added to the clock."""

    def __init__(self, step: Step, task: SearchTask, count: int | None, clock: Clock) -> None:
        start, self.mesh, self.count = time.monotonic(), task.mesh, count
        self.flat, function = traced(step, task, count)
        clock.add(time.monotonic() - start)
        self.graph = graph = graph_on(task.mesh, function.graph, task.mesh, step.options, [])
        pairs = enumerate(zip(graph.inputs, function.arguments, strict=True))
        self.given = [None if n in task.undecided else entry_of(*a, task.mesh)[0] for n, a in pairs]
        chooser = open_chooser(graph, task.mesh, step.options, self.given, step.is_plain)
        judge = Judge(chooser, self.flat.donated, step.can_recompute)
        self.search = MeshSearch(judge, self.given, self.flat.follows, step.is_plain)


class Found(NamedTuple):
    """An outcome, with the trace and the mesh that it is for."""

    problem: _OnMesh
    outcome: Outcome

    @property
    def peak(self) -> int:
        return self.outcome.peak

    @property
    def microbatches(self) -> int | None:
        return self.problem.count

    @property
    def size(self) -> int:
        """How many ops there are to compile."""
        return sum(1 for _ in self.problem.graph.all_ops())

    def rank(self, budget: int) -> tuple[float, ...]:
        return self.outcome.rank(budget)

    def refitted(self, budget: int, clock: Clock) -> Found:
        """Return the best outcome with the same layouts, for another budget."""
        fitting = Fitting(
            self.problem.search.judge, self.outcome.trial.decisions, self.outcome.rest
        )
        return Found(self.problem, fitting.best(budget, clock)._replace(gap=self.outcome.gap))

    def chosen(self, aim: int) -> Chosen:
        problem, (trial, peak, seconds, *_, gap) = self.problem, self.outcome
        pairs = zip(problem.given, trial.schedule.inputs, strict=True)
        arguments = [str((given or spec).dist_attr) for given, (_, spec) in pairs]
        record = record_of(problem.search.judge.chooser, trial.decisions)
        return Chosen(problem.mesh, problem.count, arguments, [record], aim, peak, seconds, gap)

    def live(self) -> Sequence[LiveValue]:
        """Return what is held at the peak."""
        schedule, flat = self.outcome.trial.schedule, self.problem.flat
        starts, ends = (tuple(s for _, s in side) for side in (schedule.inputs, schedule.outputs))
        partition = Partition(self.problem.mesh, starts, schedule, ends, (*flat.donated,))
        return explained(partition, flat.names()).live


class StepSearch:
    """Searches one call on some meshes. It keeps its traces, for the next budget."""

    def __init__(self, step: Step, tasks: Sequence[SearchTask], clock: Clock) -> None:
        self._step, self._tasks, self._clock = step, tasks, clock
        self._problem = functools.cache(lambda n, count: _OnMesh(step, tasks[n], count, clock))

    @functools.cached_property
    def counts(self) -> list[int | None]:
        """The numbers of microbatches to try, each about twice the one before."""
        rows = math.gcd(*open_batches(self._problem(0, None).graph))
        found = [1]
        for count in (n for n in range(2, rows + 1) if rows % n == 0):
            found += [count] * (count >= 1.5 * found[-1])
        return [None, *found[1:]]

    def simple(self, budget: int) -> list[Found]:
        """Return simple plans with ever more microbatches, until one fits or more do not help."""
        clock, counts, found = self._clock, self.counts, list[Found]()
        rows, number = counts[-1] or 1, 0
        while True:
            problem = self._problem(0, counts[number])
            found.append(last := Found(problem, problem.search.simple(budget, clock)))
            has_stalled = found[1:] and last.peak > 0.9 * found[-2].peak
            if last.peak <= budget or number == len(counts) - 1 or has_stalled:
                return found
            if found[1:] and clock.is_out():
                return found
            # All but the arguments and their gradients shrinks with the rows of a microbatch.
            fixed = 1.3 * sum(spec.block_bytes for _, spec in last.outcome.trial.schedule.inputs)
            needed = (problem.count or 1) * (last.peak - fixed) / max(budget - fixed, 1)
            needed = min(needed, rows // problem.mesh.size)
            later = range(number + 1, len(counts))
            number = next((n for n in later if (counts[n] or 1) >= needed), later[-1])

    @functools.cached_property
    def _pipelines(self) -> PipelineSearch | None:
        step, task = self._step, self._tasks[0]
        if step.stages == 1:
            return None
        graph, counts = self._problem(0, None).graph, [*filter(None, self.counts)]
        if not counts:
            counts = [op.turns for op in graph.ops if is_microbatch_loop(op) and op.turns > 1]
        elif not any(map(is_microbatch_loop, graph.all_ops())):
            graph = self._problem(0, counts[0]).graph
        if not (reason := obstacle(step, task, graph, counts)):
            return PipelineSearch(step, task, counts, self._clock)
        if step.stages:
            raise ValueError(f"There can be no {step.stages} pipeline stages. {reason}")
        return None

    def best(self, budget: int) -> Found | FoundPipeline:
        """Return the fastest plan that fits, or else the leanest."""
        if self._pipelines is None:
            return self._on_one_mesh(budget, 1)
        found: list[Found | FoundPipeline] = []
        found += [] if self._step.stages else [self._on_one_mesh(budget, 1 / 2)]
        rival = min((one.rank(budget)[1] for one in found if one.peak <= budget), default=math.inf)
        found += filter(None, [self._pipelines.best(budget, rival)])
        if not found:
            raise ValueError(
                f"There can be no {self._step.stages} pipeline stages, since the model does not "
                "have weights for so many."
            )
        return min(found, key=lambda one: one.rank(budget))

    def _on_one_mesh(self, budget: int, share_of_time: float) -> Found:
        found, counts = self.simple(budget), self.counts
        clock = self._clock.share(share_of_time)

        def best() -> Found:
            return min(found, key=lambda one: one.rank(budget))

        def search(task: int, count: int | None, share: float) -> None:
            if not clock.is_out():
                problem, rival = self._problem(task, count), best().outcome
                # While nothing fits, time must be left to look for the leanest plan of all.
                share *= 1 / 2 if rival.peak > budget > 1 else 1
                if outcome := problem.search.searched(budget, clock.share(share), rival):
                    found.append(Found(problem, outcome))

        count, simple = best().problem.count, [*found]
        further = len(counts) > 1
        for task in range(len(self._tasks)):
            search(task, count, 1 / (len(self._tasks) - task + further))
            if best().problem.search.is_good_enough(best().outcome, budget):
                break
        task = [one.mesh for one in self._tasks].index(best().problem.mesh)
        for one in simple:
            if budget < one.peak <= _NEARLY * budget and one.problem.count != count:
                search(task, one.problem.count, 1 / 2)
        # More microbatches may be quicker than to recompute, or to gather again.
        for more in counts[counts.index(count) + 1 :]:
            if not best().outcome.is_squeezed or best().peak > budget:
                break
            search(task, more, 1 / 2)
            if best().problem.count != more:
                break
        # Where the simple plan wins, the bound of the search holds for it too.
        problem, outcome = best()
        gap = min(one.outcome.gap for one in found if one.problem is problem)
        return Found(problem, outcome._replace(gap=float(gap)))
