"""`PipelineProgram`: a function of whole arrays, divided among stages and ready to run."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from reshard.devices.arrays import is_key, is_traced
from reshard.devices.compile_only import check_can_run
from reshard.devices.hosts.agreement import Agreement, agreement_on
from reshard.devices.hosts.facts import Fact, option_facts, tensor_facts, value_facts
from reshard.hardware.options import Options
from reshard.ir.cotangents import gradients_among
from reshard.ir.fingerprint import code_facts
from reshard.ir.graph import Graph
from reshard.layout.dist_attr import replicated
from reshard.layout.spec import TensorSpec
from reshard.partitioner.plain_arguments import as_it_lies
from reshard.partitioner.program import unshared
from reshard.partitioner.report.accounts import Names
from reshard.partitioner.traced_function import TracedFunction
from reshard.pipelines.boundary import boundary_of, end_at, spec_of, without_result_pins
from reshard.pipelines.dividing.division import divided, with_keys_as_numbers
from reshard.pipelines.dividing.stage_graphs import key_impl_of
from reshard.pipelines.execution import Execution, lowered
from reshard.pipelines.layouts import (
    Decide,
    StageSolver,
    by_the_quick_solver,
    with_weights_cast_again,
)
from reshard.pipelines.plan import PipelinePlan
from reshard.pipelines.report import PipelineExplanation, explained_pipeline
from reshard.pipelines.stages import Residence, Stages
from reshard.utils import compat
from reshard.utils.caches import cached
from reshard.utils.garbage_collection import without_collection


class Prepared(NamedTuple):
    """A graph that can be divided.

    Attributes:
        targets: The layout that is asked of each result, if any is.
        are_plain: Whether each is to be a plain array.
    """

    graph: Graph
    targets: list[TensorSpec | None]
    are_plain: list[bool]


def prepared(traced: TracedFunction, stages: Stages, options: Options) -> Prepared:
    tensors = (a.process_mesh for a in traced.arguments if isinstance(a, TensorSpec))
    graph, layouts, are_plain = without_result_pins(
        traced.graph, stages, next(tensors, stages.whole)
    )
    are_plain = [plain or v.is_opaque for plain, v in zip(are_plain, graph.outputs, strict=True)]
    graph = with_keys_as_numbers(with_weights_cast_again(graph, stages.whole, options))
    layouts = [
        one or (replicated(stages.whole) if plain else None)
        for one, plain in zip(layouts, are_plain, strict=True)
    ]
    targets = [
        TensorSpec(v.shape, v.dtype, one) if one else None
        for v, one in zip(graph.outputs, layouts, strict=True)
    ]
    return Prepared(graph, targets, are_plain)


class PipelineProgram:
    """Takes and returns flat lists, as `SpmdProgram` does.

    Args:
        decide: Chooses the layouts inside a stage.

    Attributes:
        results: The spec of each result, or None for one that is a plain array.
    """

    holds_tracers = False

    @without_collection()
    def __init__(
        self,
        traced: TracedFunction,
        stages: Stages,
        schedule: str,
        options: Options,
        donated: Collection[int],
        names: Names,
        decide: Decide = by_the_quick_solver,
    ) -> None:
        check_not_traced(traced.closure)
        self._traced, self._names = traced, names
        graph, targets, are_plain = prepared(traced, stages, options)
        specs = [*map(spec_of, traced.arguments, graph.inputs)]
        self._donated = tuple(sorted(n for n in donated if specs[n]))
        for result, number in gradients_among(traced.graph, *names[2:]).items():
            targets[result] = targets[result] or specs[number]
        entries = [spec and stages.nearest(spec) for spec in specs]
        residences = [stages.residence(spec) if spec else Residence() for spec in entries]
        ends = [end_at(stages, target) for target in targets]
        division = divided(graph, stages, residences, ends, schedule, names.argument_paths)
        layouts = {
            (number, one.number): stages.on_stage(spec, one.number).dist_attr
            if (spec := entries[number])
            else replicated(stages.meshes[one.number])
            for one in division.graphs
            for number in one.arguments
        }
        solver = StageSolver(stages, options, schedule, self._donated)
        self.plan = PipelinePlan(
            stages, schedule, options, division, solver.laid_out(division, layouts, decide)
        )
        self._boundary = boundary_of(self.plan, specs, graph.outputs, targets)
        pairs = zip(self._boundary.results, are_plain, strict=True)
        self.results = [None if is_plain else spec for spec, is_plain in pairs]
        self._lowered = functools.cache(lambda task: lowered(task, stages.meshes[task.stage]))
        gathered = (
            f"At {op.source}, {op.name} cannot run on each stage's layers apart, so one stage gets "
            "the whole stack."
            for op in division.gathered
        )
        for sentence in dict.fromkeys([*solver.ignored, *gathered]):
            warnings.warn(sentence, stacklevel=1)

    @functools.cached_property
    @without_collection()
    def explanation(self) -> PipelineExplanation:
        return explained_pipeline(self.plan, self._boundary, self._names)

    def lower(self) -> list[dict[str, jax.stages.Lowered]]:
        """Return the programs of each stage, by the names of their tasks."""
        tasks = (stage.tasks.tasks for stage in self.plan.laid)
        return [{str(key): self._lowered(task) for key, task in own.items()} for own in tasks]

    @functools.cached_property
    def execution(self) -> Execution:
        check_can_run()
        return Execution(self.plan, self._boundary, self._lowered)

    def __call__(self, given: Sequence[Any]) -> Sequence[Array]:
        check_not_traced(given)
        arrays = [
            *unshared(
                [
                    *map(
                        self._entered,
                        range(len(self._traced.arguments)),
                        (*given, *self._traced.closure),
                    )
                ],
                self._donated,
            )
        ]
        execution, has_started = self.execution, []

        def work() -> list[Array]:
            has_started.append(True)
            results = execution.run(arrays)
            # A failure on the devices has to show here, for the other hosts to hear of it.
            return jax.block_until_ready(results) if self._agreement else results

        try:
            if self._agreement is None:
                results = work()
            else:
                names, specs = self._names.arguments, self._boundary.arguments
                own = (
                    (f"argument {n}", x)
                    for n, x, spec in zip(names, given, specs, strict=False)
                    if not spec
                )
                results = self._agreement.run(work, value_facts(own), ends_together=True)
        finally:
            # Each stage has taken over its part of these. Nothing may read what is left of them.
            for number in self._donated if has_started else ():
                arrays[number].delete()
        rows = zip(results, self._traced.graph.outputs, self._traced.weak_results, strict=True)
        return [
            jax.random.wrap_key_data(x, impl=_impl_of(value.dtype))
            if is_key(value.dtype)
            else compat.weakly_typed(x)
            if is_weak
            else x
            for x, value, is_weak in rows
        ]

    def _entered(self, number: int, x: Any) -> Any:
        argument, spec = self._traced.arguments[number], self._boundary.arguments[number]
        x = jax.random.key_data(x) if is_key(argument.dtype) else x
        return x if spec is None or spec is argument else as_it_lies(x, spec)

    @functools.cached_property
    def _agreement(self) -> Agreement | None:
        return agreement_on([self.plan.stages.whole], self._facts)

    def _facts(self) -> Iterator[Fact]:
        plan, names, boundary = self.plan, self._names, self._boundary
        yield "the call", "a pipeline"
        yield "the stages", str([mesh.mesh.tolist() for mesh in plan.stages.meshes])
        yield "the schedule", plan.schedule
        for name, spec in zip(names.arguments, boundary.arguments, strict=False):
            yield from tensor_facts("argument", [name], [spec] if spec else [])
        yield from option_facts(plan.options)
        yield from tensor_facts("result", names.results, boundary.results)
        yield from code_facts(self._traced.graph, with_constants=True)
        closed = self._traced.closure
        yield from value_facts(
            (f"array {n} that the function closes over", x) for n, x in enumerate(closed)
        )
        for number, one in enumerate(plan.transfers):
            yield f"transfer {number}", f"{one.moves.ends}, direct: {one.is_direct}"


_impl_of = cached(16)(key_impl_of)


def check_not_traced(arrays: Sequence[Any]) -> None:
    if any(map(is_traced, arrays)):
        raise ValueError(
            "A pipeline runs as several programs on different devices, so it cannot be traced by "
            "jax.jit, grad, vmap or scan. Take the gradient inside it, and call it as it is."
        )
