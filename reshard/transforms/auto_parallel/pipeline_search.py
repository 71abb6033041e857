"""The best pipeline of one call: its stages, its microbatches and its schedule.

A rough time puts the candidates in order. Only the first few are planned in full, and none whose
matmuls alone would take longer than the best plan so far.
"""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from reshard.hardware.links import links_of
from reshard.hardware.machine import stream_rate
from reshard.ir.cotangents import gradients_among
from reshard.ir.graph import Graph
from reshard.ir.markers import pin_p
from reshard.ir.microbatches import is_microbatch_loop
from reshard.ir.sharding_hints import hint_p
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.auto.clock import Clock
from reshard.partitioner.auto.fitting import Fitting
from reshard.partitioner.auto.records import record_of
from reshard.partitioner.report.entries import LiveValue
from reshard.partitioner.traced_function import TracedFunction
from reshard.pipelines.borders import (
    Unit,
    best_borders,
    even_borders,
    residences_of,
    shard_of,
    units_of,
)
from reshard.pipelines.boundary import spec_of
from reshard.pipelines.plan import PipelinePlan
from reshard.pipelines.program import prepared
from reshard.pipelines.report import stage_report
from reshard.pipelines.schedules import INTERLEAVED, ONE_F_ONE_B, ZERO_BUBBLE
from reshard.pipelines.search import Deciding, OpenPipeline
from reshard.pipelines.stages import AXIS, Stages, as_stages
from reshard.transforms.auto_parallel.chosen import Chosen, layout_text
from reshard.transforms.auto_parallel.step import AXIS_NAMES, SearchTask, Step, traced
from reshard.transforms.flat_function import FlatFunction

_MOST_STAGES = 32
_MOST_PLANNED = 4
_HOPE = 0.9
_SHARING = 0.2
"""What each doubling of the devices that share a row adds to the time of its matmuls."""
_ROUNDS = {ONE_F_ONE_B: 1, ZERO_BUBBLE: 1, INTERLEAVED: 2}
_BUBBLES = {ONE_F_ONE_B: 1, ZERO_BUBBLE: 1 / 3, INTERLEAVED: 1 / 2}
"""For each stage but one, the microbatches' worth of time that a schedule is idle."""
LEAST_GAIN = 0.03
"""More stages, or any at all, must save this share of the time."""


class Candidate(NamedTuple):
    stages: Stages
    microbatches: int
    schedule: str = ONE_F_ONE_B


class FoundPipeline(NamedTuple):
    """A planned candidate, with what `Found` has."""

    candidate: Candidate
    plan: PipelinePlan
    layouts: Sequence[TensorDistAttr]
    aim: int

    @property
    def microbatches(self) -> int:
        return self.candidate.microbatches

    @property
    def peak(self) -> int:
        return max(peak.size for peak in self.plan.peaks)

    @property
    def size(self) -> int:
        return sum(1 for stage in self.plan.laid for _ in stage.judge.chooser.graph.all_ops())

    def rank(self, budget: int) -> tuple[float, ...]:
        handicap = (1 + LEAST_GAIN) ** math.log2(len(self.candidate.stages))
        return max(self.peak, budget), self.plan.seconds * handicap, self.peak

    def refitted(self, budget: int, clock: Clock) -> FoundPipeline:
        """Return the best plan with the same layouts, for another budget."""
        found, aim = self, budget
        for _ in range(2):
            laid = []
            for stage in self.plan.laid:
                decisions = Fitting(stage.judge, stage.decisions).best(aim, clock).trial.decisions
                laid.append(
                    stage._replace(decisions=decisions, tasks=stage.judge.tasks(decisions, aim))
                )
            found = self._replace(plan=attrs.evolve(self.plan, laid=laid), aim=aim)
            # A stage is fitted before the times of its transfers are known.
            if (aim := aim - found.peak + budget) >= found.aim or aim < 1:
                break
        return found

    def chosen(self, _: int) -> Chosen:
        plan, (stages, count, schedule) = self.plan, self.candidate
        records = [record_of(stage.judge.chooser, stage.decisions) for stage in plan.laid]
        texts = [layout_text(layout, stages) for layout in self.layouts]
        return Chosen(
            stages.whole,
            count,
            texts,
            records,
            self.aim,
            self.peak,
            plan.seconds,
            pipeline=schedule,
        )

    def live(self) -> Sequence[LiveValue]:
        fullest = [peak.size for peak in self.plan.peaks].index(self.peak)
        return stage_report(self.plan, fullest, {}, self.plan.seconds).live


class PipelineSearch:
    """Searches the pipelines of one call.

    Args:
        counts: The numbers of microbatches that the step can have.
    """

    def __init__(self, step: Step, task: SearchTask, counts: Sequence[int], clock: Clock) -> None:
        self._step, self._task, self._counts, self._clock = step, task, counts, clock
        self._machine, self._trace = step.options.machine, functools.cache(self._traced)

    def _traced(self, count: int) -> tuple[FlatFunction, TracedFunction]:
        start = time.monotonic()
        found = traced(self._step, self._task, count)
        self._clock.add(time.monotonic() - start)
        return found

    def best(self, budget: int, rival: float) -> FoundPipeline | None:
        """Return the fastest pipeline that fits, or else the leanest, if any may beat a time."""
        found: list[FoundPipeline] = []

        def attempt(candidate: Candidate) -> None:
            fitting = [one for one in found if one.peak <= budget]
            best = min([rival / (1 + LEAST_GAIN), *(one.plan.seconds for one in fitting)])
            # It is unlikely to beat the rough time by much more than the others have.
            shares = (one.plan.seconds / self._rough_seconds(one.candidate) for one in fitting)
            hoped = _HOPE * min(shares, default=0) * self._rough_seconds(candidate)
            if max(self._least_seconds(candidate), hoped) >= best:
                return
            if (found or rival < math.inf) and self._clock.is_out():
                return
            clock = self._clock.share(1 / 2)
            found.extend(filter(None, [self._planned(candidate, budget, clock)]))

        pairs = itertools.product(self._stages, self._counts)
        candidates = sorted(itertools.starmap(Candidate, pairs), key=self._rough_seconds)
        # A stage's memory falls with the number of stages, and with that of the microbatches.
        spread = 0
        for candidate in sorted(candidates, key=_spread)[::-1][:1] if budget <= 1 else candidates:
            if len(found) < _MOST_PLANNED and _spread(candidate) >= min(
                spread, max(map(_spread, candidates))
            ):
                attempt(candidate)
                if found and all(one.peak > budget for one in found):
                    spread = 2 * _spread(found[-1].candidate)
        if not found:
            return None
        best = min(found, key=lambda one: one.rank(budget))
        for schedule in (ZERO_BUBBLE, INTERLEAVED) if best.peak <= budget else ():
            attempt(best.candidate._replace(schedule=schedule))
        return min(found, key=lambda one: one.rank(budget))

    @functools.cached_property
    def _stages(self) -> list[Stages]:
        """Each stage gets devices that follow one another, and so whole hosts or a part of one."""
        mesh, wanted = self._task.mesh, self._step.stages
        if AXIS in mesh.dim_names:
            return [as_stages(mesh)] * (mesh.get_dim_size(AXIS) > 1)
        host, found = links_of(mesh, self._machine).devices_per_host, []
        for count in [wanted] if wanted else range(2, min(mesh.size, _MOST_STAGES) + 1):
            size = mesh.size // count
            if mesh.size % count == 0 and (wanted or size % host == 0 or host % size == 0):
                inner = (
                    math.gcd(size, host)
                    if size > host
                    else size // 2
                    if size >= 8 and size % 2 == 0
                    else size
                )
                shape = (count, size) if inner in (1, size) else (count, size // inner, inner)
                names = (AXIS, *AXIS_NAMES[3 - len(shape) :])
                found.append(as_stages(ProcessMesh(np.reshape(mesh.process_ids, shape), names)))
        return [one for one in found if wanted or len(one) <= len(self._units)]

    @functools.cached_property
    def _units(self) -> list[Unit]:
        """Those of the fewest microbatches."""
        return units_of(self._trace(self._counts[0])[1].graph, self._machine)

    def _borders(self, units: Sequence[Unit], candidate: Candidate) -> list[int] | None:
        chunks = len(candidate.stages) * _ROUNDS[candidate.schedule]
        if candidate.schedule == INTERLEAVED and any(unit.layer is not None for unit in units):
            return even_borders(units, chunks)
        return best_borders(units, chunks, 1 / self._rate(candidate.stages.whole))

    def _rate(self, mesh: ProcessMesh) -> float:
        topology = self._machine.topology
        return (
            topology.host_bandwidth
            if links_of(mesh, self._machine).spans_hosts
            else topology.bandwidth
        )

    def _least_seconds(self, candidate: Candidate) -> float:
        """Return the time of its matmuls, and of its bubble."""
        stages, count, schedule = candidate
        total = sum(unit.seconds for unit in self._units) * self._counts[0] / stages.whole.size
        return total * (1 + _BUBBLES[schedule] * (len(stages) - 1) / count)

    def _rough_seconds(self, candidate: Candidate) -> float:
        """Add the reduction of the gradients, and what each microbatch costs whatever its size."""
        (stages, count, _), machine = candidate, self._machine
        graph, mesh = self._trace(self._counts[0])[1].graph, stages.meshes[0]
        weights = (graph.inputs[n] for n in {n for unit in self._units for n in unit.weights})
        size = sum(value.size * value.dtype.itemsize for value in weights) / len(stages)
        rows = max(self._counts) // count if self._counts[1:] else mesh.size
        # Where a stage has more devices than a microbatch has rows, they must share the weights.
        sharing = max(mesh.size / rows, 1)
        host = min(mesh.size, links_of(mesh, machine).devices_per_host)
        reduction = 2 * size * (1 - sharing / mesh.size) / self._rate(mesh) / host
        each = 3 * size / sharing / stream_rate(machine) + 4 * machine.topology.host_latency
        passing = (
            2
            * (len(stages) - 1)
            * max(unit.entering for unit in self._units)
            * self._counts[0]
            / count
        )
        ramp = passing / mesh.size / self._rate(stages.whole)
        # That is slow where it reaches beyond a host.
        slowness = (1 + _SHARING * math.log2(sharing)) * max(sharing / host, 1)
        return self._least_seconds(candidate) * slowness + reduction + count * each + ramp

    def _planned(self, candidate: Candidate, budget: int, clock: Clock) -> FoundPipeline | None:
        step, task, (stages, count, schedule) = self._step, self._task, candidate
        flat, function = self._trace(count)
        graph, targets, _ = prepared(function, stages, step.options)
        if (borders := self._borders(units := units_of(graph, self._machine), candidate)) is None:
            return None
        weights = residences_of(units, borders, len(stages))
        if not all(shard_of(at.layers, len(stages)) for at in weights.values() if at.layers):
            return None
        specs = [*map(spec_of, function.arguments, graph.inputs)]
        given = [
            None if n in task.undecided or not spec else stages.nearest(spec)
            for n, spec in enumerate(specs)
        ]
        plain = {number for number, spec in enumerate(specs) if spec is None}
        gradients = gradients_among(function.graph, *flat.names()[2:])
        follows = {r: a for r, a in gradients.items() if not targets[r]} | flat.follows
        follows = {
            r: a for r, a in follows.items() if graph.outputs[r].shape == graph.inputs[a].shape
        }
        settings = given, plain, targets, follows, {*flat.donated} - plain, step.can_recompute
        pipeline = OpenPipeline(graph, stages, schedule, step.options, *settings)
        plan, layouts = pipeline.planned(weights, Deciding(budget, clock, len(stages)))
        found = FoundPipeline(candidate, plan, layouts, budget)
        return found.refitted(budget, clock) if budget < found.peak < 1.2 * budget else found


def _spread(candidate: Candidate) -> int:
    return len(candidate.stages) * candidate.microbatches


def obstacle(step: Step, task: SearchTask, graph: Graph, counts: Sequence[int]) -> str | None:
    """Return why a call cannot be made a pipeline, if it cannot."""
    mesh, loops = task.mesh, sum(map(is_microbatch_loop, graph.all_ops()))
    is_decided = any(
        isinstance(a, TensorSpec) and n not in task.undecided
        for n, a in enumerate(task.call.arguments)
    )
    is_pinned = any(
        op.primitive is hint_p
        or op.name == "shard_map"
        or (op.primitive is pin_p and not op.params["is_result"])
        for op in graph.all_ops()
    )
    if step.is_plain:
        return "jax_compatible=True rules that out, since plain JAX runs a step on one mesh."
    if not counts or loops != 1 or not any(map(is_microbatch_loop, graph.ops)):
        return (
            "That takes a step which calls reshard.microbatched once, with at least 2 microbatches."
        )
    if AXIS in mesh.dim_names:
        length = mesh.get_dim_size(AXIS)
        return (
            None
            if step.stages in (None, length)
            else f"The axis {AXIS!r} of the mesh has the length {length}."
        )
    if is_decided or is_pinned:
        return f"in_attrs or the step name layouts on the mesh, so it needs an axis {AXIS!r}."
    return (
        None if mesh.size % (step.stages or 1) == 0 else f"They do not divide {mesh.size} devices."
    )
