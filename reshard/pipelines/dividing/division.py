"""`Division`: a traced step as a graph for each stage, given where its arguments lie."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import jax

from reshard.devices.arrays import is_key
from reshard.ir.building import NOWHERE, emit, renamed
from reshard.ir.dead_code import live_steps, pruned
from reshard.ir.graph import Graph, Op, Value
from reshard.ir.markers import pin_p
from reshard.ir.microbatches import is_microbatch_loop
from reshard.layout.dist_attr import TensorDistAttr
from reshard.pipelines.dividing.homes import Homes, without_branches
from reshard.pipelines.dividing.phases import Phase, Phases, without_wide_barriers
from reshard.pipelines.dividing.stacks import StackSplitter
from reshard.pipelines.dividing.stage_graphs import (
    StageGraph,
    StageGraphs,
    key_impl_of,
    owners_of_carries,
)
from reshard.pipelines.dividing.tied_gradients import with_own_accumulators
from reshard.pipelines.dividing.weight_gradients import with_weight_phases
from reshard.pipelines.schedules import INTERLEAVED, ZERO_BUBBLE, TaskKind
from reshard.pipelines.stages import Residence, Stages


class Division(NamedTuple):
    """The stages of one step.

    Attributes:
        results: Where each result is made: on one stage, or as a stack on all.
        gathered: The ops that need a large stack in one piece.
    """

    graphs: list[StageGraph]
    chunks: int
    microbatches: int
    results: list[Residence]
    gathered: list[Op]


class End(NamedTuple):
    """Where a result is to be made, and its layout there if it has one."""

    residence: Residence = Residence()
    layout_on: Callable[[int], TensorDistAttr] | None = None


def loop_of(graph: Graph) -> Op:
    """Return the one loop over microbatches, or refuse the graph."""
    loops = [op for op in graph.all_ops() if is_microbatch_loop(op)]
    if not loops:
        ops = sorted(graph.all_ops(), key=lambda op: not op.is_backward)
        line = next((f", as at {op.source}" for op in ops if op.source), "")
        raise ValueError(
            f"A pipeline needs microbatches, but this step works on its whole batch{line}. Write "
            "reshard.microbatched(jax.value_and_grad(loss), count) in place of the gradient."
        )
    if loops[1:] or loops[0] not in graph.ops:
        raise ValueError(
            f"At {loops[-1].source}, microbatched is called a second time, or inside a loop or a "
            "branch. A pipeline needs exactly one call of it, in the step itself."
        )
    return loops[0]


def with_keys_as_numbers(graph: Graph) -> Graph:
    """Return a graph that takes and returns the integers of its keys."""
    before: list[Op] = []
    inputs, names = [], {}
    for value in graph.inputs:
        if is_key(value.dtype):
            shape = jax.eval_shape(
                jax.random.key_data, jax.ShapeDtypeStruct(value.shape, value.dtype)
            )
            wrap = functools.partial(jax.random.wrap_key_data, impl=key_impl_of(value.dtype))
            key, value = value, Value(shape.shape, shape.dtype)
            names[key] = emit(before, NOWHERE, wrap, value)
        inputs.append(value)
    ops = [*before, *(renamed(op, names) for op in graph.ops)]
    made = (names.get(value, value) for value in graph.outputs)
    outputs = [emit(ops, NOWHERE, jax.random.key_data, v) if is_key(v.dtype) else v for v in made]
    return Graph((*inputs,), (*ops,), (*outputs,))


def divided(
    graph: Graph,
    stages: Stages,
    arguments: Sequence[Residence],
    ends: Sequence[End],
    schedule: str,
    names: Sequence[str],
) -> Division:
    """Divide a graph that has no keys for arguments or results, and no pins on its results.

    Args:
        names: Those of the arguments.
    """
    count, pairs = len(stages), [*zip(graph.inputs, arguments, strict=True)]
    stacks = [(value, at.layers) for value, at in pairs if at.layers]
    graph = pruned(graph)
    loop_of(graph)
    graph = attrs.evolve(graph, ops=(*without_branches(graph.ops, {v.shape for v, _ in stacks}),))
    splitter, on_stages = StackSplitter(graph, stacks), [dict[int, Value]() for _ in range(count)]
    paths, at_home = dict[Value, str](), dict[Value, int]()
    for number, (value, (home, layers)) in enumerate(pairs):
        for stage in range(count) if home is None else [home]:
            own = attrs.evolve(value, shape=(_block(layers), *value.shape[1:])) if layers else value
            on_stages[stage][number] = own
            paths[own] = repr(names[number]) if number < len(names) else "a closed-over array"
            at_home.update({own: stage} if layers or home is not None else {})
        if layers:
            splitter.add_argument(value, layers, [own[number] for own in on_stages])
    splitter.add_all(graph.ops)
    made: list[dict[int | None, Value]] = []
    residences = []
    for value, ((home, layers), _) in zip(graph.outputs, ends, strict=True):
        blocks: dict[int | None, Value] = {
            s: splitter.block(value, layers, s, _block(layers)) for s in range(count) if layers
        }
        made.append(blocks or {home: splitter.whole(value)})
        residences.append(Residence(home, layers))

    ops = live_steps(splitter.ops, [value for blocks in made for value in blocks.values()])
    place = ops.index(loop_of(Graph((), (*ops,), ())))
    homes = Homes(stages, [*paths], at_home)
    homes.add_all(ops[:place])
    loop, phases, joins = _placed_loop(ops[place], stages, homes, paths, schedule)
    homes.add_all([*joins, *ops[place + 1 :]])
    builder = StageGraphs(on_stages, homes, loop, phases)
    for op, stage in homes.effects:
        builder.add_effect(op, stage)
    for number, (blocks, end) in enumerate(zip(made, ends, strict=True)):
        for home, value in blocks.items():
            homes.complete(value)
            stage = homes.of.get(value, 0) if home is None else home
            builder.add_result(number, value, stage, functools.partial(_result, end, stage))
            if home is None:
                residences[number] = Residence(stage)
    return Division([*builder.graphs()], phases.chunks, loop.turns, residences, splitter.gathered)


def _block(layers: Sequence[Any]) -> int:
    """Return the most layers that a stage has."""
    return max(sum(b - a for a, b, stage in layers if stage == one.stage) for one in layers)


def _placed_loop(
    loop: Op, stages: Stages, homes: Homes, paths: Mapping[Value, str], schedule: str
) -> tuple[Op, Phases, list[Op]]:
    """Return the loop as it is to run, its phases, and the ops that join tied gradients."""
    for value in loop.reads:
        homes.complete(value)
    body = without_wide_barriers(loop.bodies[0], homes)
    phases = Phases(body, stages, homes, paths.__getitem__, schedule == INTERLEAVED)
    loop, joins = with_own_accumulators(attrs.evolve(loop, bodies=(body,)), phases, homes.producers)
    if schedule == ZERO_BUBBLE:
        loop = attrs.evolve(loop, bodies=(with_weight_phases(loop.bodies[0], phases),))
    for value, owner in zip(loop.outputs, owners_of_carries(loop, phases), strict=True):
        homes.of[value] = phases.stage_of(owner or Phase(TaskKind.FORWARD, 0))
    return loop, phases, joins


def _result(end: End, stage: int, value: Value) -> Op:
    result = attrs.evolve(value, constant=None)
    if end.layout_on is None:
        return attrs.evolve(NOWHERE, inputs=(value,), outputs=(result,))
    params = {"target": end.layout_on(stage), "is_result": True}
    return Op(pin_p, params, (value,), (result,), NOWHERE.source_info)
