"""One pipeline of `auto_parallel`: where each argument lies, and what is decided in each stage."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import attrs

from reshard.hardware.options import Options
from reshard.ir.graph import Graph
from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.placements import Placement, Replicated, Shard
from reshard.layout.spec import TensorSpec
from reshard.partitioner.auto.clock import Clock
from reshard.partitioner.auto.decisions import Decisions
from reshard.partitioner.auto.fitting import Fitting
from reshard.partitioner.auto.outcome import MeshSearch
from reshard.partitioner.auto.records import Record, record_of
from reshard.pipelines.borders import shard_of
from reshard.pipelines.boundary import end_at
from reshard.pipelines.dividing.division import Division, End, divided, loop_of
from reshard.pipelines.dividing.stacks import layer_dims
from reshard.pipelines.layouts import StageJudge, StageSolver
from reshard.pipelines.plan import PipelinePlan
from reshard.pipelines.stages import Residence, Stages
from reshard.rules.rule import Strategy


def recorded(judge: StageJudge, record: Record) -> Decisions | None:
    """Return the decisions of a record for a stage, if its graph is the same."""
    if (found := record.decisions(judge.chooser)) is None:
        return None
    results = judge.chooser.nodes.results
    ends = {node: Strategy((found[1][number],), ()) for number, node in results.items()}
    return attrs.evolve(found[0], chosen={**found[0].chosen, **ends})


class Deciding:
    """Searches each stage in its turn. A stage that is like the one before takes its layouts."""

    def __init__(self, budget: int, clock: Clock, stages: int, is_quick: bool = False) -> None:
        self._budget, self._clock, self._stages, self._is_quick = budget, clock, stages, is_quick
        self._last: Record | None = None

    def __call__(self, judge: StageJudge) -> tuple[Decisions, int]:
        budget, clock = self._budget, self._clock
        if self._last and (known := recorded(judge, self._last)):
            return Fitting(judge, known).best(budget, clock).trial.decisions, budget
        search = MeshSearch(judge, judge.given, judge.follows, is_plain=False)
        outcomes = [search.simple(budget, clock)]
        # Most stages in the middle need no search.
        share = 1 / min(self._stages - judge.stage.number, 3)
        if not (self._is_quick and outcomes[0].peak <= budget) and not clock.is_out():
            outcomes += filter(None, [search.searched(budget, clock.share(share))])
        decisions = min(outcomes, key=lambda outcome: outcome.rank(budget)).trial.decisions
        self._last = record_of(judge.chooser, decisions)
        return decisions, budget


class OpenPipeline(NamedTuple):
    """A graph that is ready to be divided, and what the user has decided.

    Attributes:
        given, targets: The layout of each argument and of each result, or None.
        plain: The arguments that are no tensors, and so are whole on every stage.
        follows: For each result that is to lie as an argument does, the number of that argument.
    """

    graph: Graph
    stages: Stages
    schedule: str
    options: Options
    given: Sequence[TensorSpec | None]
    plain: Collection[int]
    targets: Sequence[TensorSpec | None]
    follows: Mapping[int, int]
    donated: Collection[int]
    can_recompute: bool

    def planned(
        self, weights: Mapping[int, Residence], deciding: Deciding
    ) -> tuple[PipelinePlan, list[TensorDistAttr]]:
        """Return the plan with the weights in these places, and the layout of every argument."""
        stages, residences = self.stages, self._residences(weights)
        stacks = {number for number, at in enumerate(residences) if at.layers}
        solver = StageSolver(
            stages,
            self.options,
            self.schedule,
            self.donated,
            self.can_recompute,
            self.follows,
            stacks,
        )
        division, layouts, batch = self._divided(residences), {}, self._batch()
        for number, at in enumerate(residences):
            for stage in range(len(stages)):
                if spec := self.given[number]:
                    layouts[number, stage] = stages.on_stage(spec, at.stage or stage).dist_attr
                elif at == Residence():
                    layouts[number, stage] = self._on_every_stage(number, stage, number in batch)
        laid = solver.laid_out(division, layouts, deciding)
        found = []
        for number, (home, layers) in enumerate(residences):
            layout = laid[home or 0].tasks.arguments[number].spec.dist_attr
            along = shard_of(layers, len(stages)) if layers else Replicated()
            layout = layout if home is not None or not along else stages.layout_over(layout, along)
            found.append(spec.dist_attr if (spec := self.given[number]) else layout)
        return PipelinePlan(stages, self.schedule, self.options, division, laid), found

    def _residences(self, weights: Mapping[int, Residence]) -> list[Residence]:
        """The optimizer's state lies where it is read, which is with its weight."""
        graph, dims = self.graph, layer_dims(self.graph)
        cuts = {dims.root((graph.inputs[n], 0)): at for n, at in weights.items() if at.layers}
        found, batch = [], self._batch()
        for number, (value, spec) in enumerate(zip(graph.inputs, self.given, strict=True)):
            at = weights.get(number) or cuts.get(dims.root((value, 0))) or Residence()
            is_open = number not in self.plain and number not in batch
            found.append(self.stages.residence(spec) if spec else at if is_open else Residence())
        readers: dict[int, list[int]] = collections.defaultdict(list)
        for stage in self._divided(found).graphs:
            read = {value for op in stage.graph.ops for value in op.reads}
            for number, value in zip(stage.arguments, stage.graph.inputs, strict=False):
                readers[number] += [stage.number] * (value in read and value.ndim > 0)
        for number, stages in readers.items():
            is_open = not self.given[number] and number not in self.plain and number not in batch
            if is_open and found[number] == Residence() and len(stages) == 1:
                found[number] = Residence(stages[0])
        return found

    def _batch(self) -> set[int]:
        """Return the arguments whose rows the loop takes."""
        loop = loop_of(self.graph)
        needed = {*loop.inputs[loop.carried :]}
        for op in reversed(self.graph.ops):
            needed.update(op.reads if op is not loop and needed.intersection(op.outputs) else ())
        return {number for number, value in enumerate(self.graph.inputs) if value in needed}

    def _on_every_stage(self, number: int, stage: int, is_batch: bool) -> TensorDistAttr:
        """The rows of a batch are cut as far as those of a microbatch divide."""
        mesh, value = self.stages.meshes[stage], self.graph.inputs[number]
        if number in self.plain or not is_batch or not value.ndim:
            return replicated(mesh)
        rows, placements = value.shape[0] // loop_of(self.graph).turns, list[Placement]()
        for count in mesh.shape:
            is_cut = count > 1 and rows > 0 and rows % count == 0
            placements.append(Shard(0) if is_cut else Replicated())
            rows //= count if is_cut else 1
        return TensorDistAttr(mesh, placements)

    def _divided(self, residences: Sequence[Residence]) -> Division:
        def blank(stage: int) -> TensorDistAttr:
            return replicated(self.stages.meshes[stage])

        ends = [
            End(residences[self.follows[n]], blank)
            if n in self.follows
            else end_at(self.stages, target)
            for n, target in enumerate(self.targets)
        ]
        return divided(self.graph, self.stages, residences, ends, self.schedule, ())
