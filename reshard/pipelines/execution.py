"""A pipeline's plan as the actions of one host, which has only its own stages' programs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from reshard.devices.arrays import absent, storage_from_shards
from reshard.devices.meshes import local_devices, storage_sharding
from reshard.devices.programs import launcher, outside_set_mesh
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.codegen import jitted
from reshard.partitioner.partition import Partition
from reshard.pipelines.boundary import Boundary
from reshard.pipelines.memory import Key
from reshard.pipelines.plan import PipelinePlan
from reshard.pipelines.simulation import Work
from reshard.pipelines.tasks import StageTask
from reshard.runtime.actions import ActionList, Constant, Load, View
from reshard.runtime.program import Program
from reshard.runtime.runner import Runner


def partition_of(task: StageTask, mesh: ProcessMesh) -> Partition:
    starts, ends = (tuple(s for _, s in side) for side in (task.plain.inputs, task.plain.outputs))
    return Partition(mesh, starts, task.schedule, ends, task.donated, plain=task.plain)


@outside_set_mesh
def lowered(task: StageTask, mesh: ProcessMesh) -> jax.stages.Lowered:
    shapes = [
        jax.ShapeDtypeStruct(
            spec.geometry.storage_shape, value.dtype, sharding=storage_sharding(spec)
        )
        for value, spec in task.plain.inputs
    ]
    return jitted(partition_of(task, mesh), [False] * len(task.writes)).lower(*shapes)


class Execution:
    """Compiles this host's tasks, and lists what it does in a step.

    Args:
        lower: Returns the lowered program of a task.
    """

    def __init__(
        self, plan: PipelinePlan, boundary: Boundary, lower: Callable[[StageTask], Any]
    ) -> None:
        self._plan, self._boundary, self._lower = plan, boundary, lower
        self._is_local = [bool(local_devices(mesh)) for mesh in plan.stages.meshes]
        self._actions = ActionList(len(boundary.arguments))
        self._loads: list[Callable[[Sequence[Any]], Array]] = []
        self._buffers: dict[tuple[int, Key], int] = {}
        self._program = functools.cache(self._compiled)
        self._absent = functools.cache(self._load_absent)
        self._add_arguments()
        for timed in plan.order:
            self._add(timed.work)
        self.runner = Runner(self._actions, self._results(), "pipeline")

    def run(self, arrays: Sequence[Any]) -> list[Array]:
        return self.runner.run(arrays, load=lambda number: self._loads[number](arrays))

    def _add_arguments(self) -> None:
        boundary, buffers = self._boundary, [*range(len(self._boundary.arguments))]
        moved = boundary.arrivals.add_to(self._actions, boundary.arriving)
        for number, buffer in zip(boundary.arriving, moved, strict=True):
            buffers[number] = buffer
        for stage, laid in enumerate(self._plan.laid):
            read = {
                *laid.tasks.sent.values(),
                *(h for t in laid.tasks.tasks.values() for h in t.reads),
            }
            for number, held in laid.tasks.arguments.items() if self._is_local[stage] else ():
                if held in read and boundary.arguments[number] is None:
                    self._buffers[stage, (held, None)] = self._load(
                        functools.partial(_placed, number, held.spec)
                    )
                elif held in read:
                    self._buffers[stage, (held, None)] = self._view(held.spec, [buffers[number]])

    def _add(self, work: Work) -> None:
        what, sides = work.what, [*work.events()]
        if not any(self._is_local[stage] for stage, _ in sides):
            return
        (source, reading), (target, writing) = sides[0], sides[-1]
        inputs = [self._buffer(source, key) for key in reading.keys(reading.reads)]
        if isinstance(what, StageTask):
            if what.takes_number:
                number = Constant(work.microbatch or 0, self._plan.stages.meshes[source])
                inputs += self._actions.add(number, results=1)
            outputs = self._actions.run(self._program(what), inputs)
        else:
            outputs = what.add_to(self._actions, inputs)
        self._buffers.update(
            zip(((target, key) for key in writing.keys(writing.writes)), outputs, strict=True)
        )

    def _results(self) -> list[int]:
        boundary, buffers = self._boundary, []
        for number, spec in enumerate(boundary.made):
            own = [
                self._buffer(stage, (laid.tasks.results[number], None))
                for stage, laid in enumerate(self._plan.laid)
                if self._is_local[stage] and number in laid.tasks.results
            ]
            # Each result is an array of its own, since the caller may donate one and keep another.
            buffers.append(self._view(spec, own) if own else self._load_absent(spec))
        moved = boundary.departures.add_to(self._actions, [buffers[n] for n in boundary.departing])
        for number, buffer in zip(boundary.departing, moved, strict=True):
            buffers[number] = buffer
        return buffers

    def _buffer(self, stage: int, key: Key) -> int:
        return self._buffers[stage, key] if self._is_local[stage] else self._absent(key[0].spec)

    def _view(self, spec: TensorSpec, buffers: Iterable[int]) -> int:
        return self._actions.add(
            View(spec.geometry.storage_shape, storage_sharding(spec)), buffers, 1
        )[0]

    def _load_absent(self, spec: TensorSpec) -> int:
        """Return the buffer of an array that lies wholly on other hosts."""
        return self._load(
            lambda _: absent(spec.geometry.storage_shape, spec.dtype, storage_sharding(spec))
        )

    def _load(self, make: Callable[[Sequence[Any]], Array]) -> int:
        self._loads.append(make)
        return self._actions.add(Load(len(self._loads) - 1), results=1)[0]

    def _compiled(self, task: StageTask) -> Program:
        mesh, compiled = self._plan.stages.meshes[task.stage], self._lower(task).compile()
        call = launcher(compiled, mesh) if mesh.size > 1 else outside_set_mesh(compiled)
        return Program(str(task.key), mesh, call, len(task.writes))


def _placed(number: int, spec: TensorSpec, arrays: Sequence[Any]) -> Array:
    """Return a plain argument on every device of a stage."""
    x = (
        arrays[number]
        if isinstance(arrays[number], Array)
        else np.asarray(arrays[number], spec.dtype)
    )
    return storage_from_shards(spec, lambda _: x)
