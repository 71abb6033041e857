"""Where the arguments and the results of a pipeline lie, and the moves to and from its stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from reshard.devices.arrays import has_devices
from reshard.ir.arguments import Argument, Plain
from reshard.ir.graph import Graph, Value
from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.pins import pinned_spec
from reshard.pipelines.dividing.division import End
from reshard.pipelines.plan import PipelinePlan
from reshard.pipelines.stages import Stages
from reshard.pipelines.transfers import Moves
from reshard.rules.strategies import whole
from reshard.storage.native import layout_of


class Boundary(NamedTuple):
    """The ends of a pipeline.

    Attributes:
        arguments: The layout in which each comes, or None for one that is on the host.
        arriving, departing: The numbers of the arguments and of the results that have to move.
        made, results: The layout in which each result is made, and that in which it is returned.
    """

    arguments: Sequence[TensorSpec | None]
    arriving: Sequence[int]
    arrivals: Moves
    made: Sequence[TensorSpec]
    results: Sequence[TensorSpec]
    departing: Sequence[int]
    departures: Moves


def spec_of(argument: Argument, value: Value) -> TensorSpec | None:
    """Return how an argument lies. `value` stands for it, or for a key's integers."""
    if not isinstance(argument, Plain):
        return argument
    if argument.sharding is None or not has_devices(argument.sharding):
        return None
    return TensorSpec(value.shape, value.dtype, layout_of(argument.sharding, value.ndim))


def without_result_pins(
    graph: Graph, stages: Stages, first_mesh: ProcessMesh
) -> tuple[Graph, list[TensorDistAttr | None], list[bool]]:
    """Also return the layout that is asked of each result, and whether it is a plain array."""
    pins = {op.outputs[0]: op for op in graph.ops if op.params.get("is_result")}
    targets: list[TensorDistAttr | None] = []
    for pin in map(pins.get, graph.outputs):
        layout = pinned_spec(pin, first_mesh).dist_attr if pin else None
        is_bare = pin and not isinstance(pin.params["target"], TensorDistAttr)
        targets.append(
            replicated(stages.whole) if layout and is_bare and layout.is_replicated() else layout
        )
    are_plain = [
        value in pins and bool(pins[value].params.get("is_plain")) for value in graph.outputs
    ]
    outputs = tuple(pins[value].inputs[0] if value in pins else value for value in graph.outputs)
    return attrs.evolve(graph, outputs=outputs), targets, are_plain


def end_at(stages: Stages, target: TensorSpec | None) -> End:
    """One that lies on all stages is made on one and sent, so that its replicas are the same."""
    if target is None:
        return End()
    near = stages.nearest(target)
    return End(stages.residence(near), lambda stage: stages.on_stage(near, stage).dist_attr)


def boundary_of(
    plan: PipelinePlan,
    arguments: Sequence[TensorSpec | None],
    outputs: Sequence[Value],
    targets: Sequence[TensorSpec | None],
) -> Boundary:
    stages, made, results = plan.stages, [], []
    for number, (value, target) in enumerate(zip(outputs, targets, strict=True)):
        (stage, layers), near = plan.division.results[number], target and stages.nearest(target)
        if near and layers:
            made.append(near)
        elif near:
            made.append(stages.on_stage(near, stage or 0))
        else:
            made.append(plan.laid[stage or 0].tasks.results[number].spec)
        # Every host can read a scalar.
        results.append(target or (made[-1] if value.ndim else whole(value, stages.whole)))
    entries = {n: (spec, stages.nearest(spec)) for n, spec in enumerate(arguments) if spec}
    exits = dict(enumerate(zip(made, results, strict=True)))
    arriving, departing = (
        {n: ends for n, ends in side.items() if ends[0] != ends[1]} for side in (entries, exits)
    )
    arrivals, departures = (
        Moves((*side.values(),), plan.options) for side in (arriving, departing)
    )
    return Boundary(arguments, [*arriving], arrivals, made, results, [*departing], departures)
