"""`Partition`: a graph with its mesh, and the layouts of its arguments, ops and results."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs
import jax.numpy as jnp

from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import ReduceType
from reshard.layout.spec import TensorSpec, with_layout
from reshard.options import Options
from reshard.propagation.arguments import Argument, Plain
from reshard.propagation.factors import chains_of
from reshard.propagation.graph import Graph, Value
from reshard.propagation.offloading import offloaded_results
from reshard.propagation.preparing import prepared
from reshard.propagation.prices import only_narrows
from reshard.propagation.schedule import Move, Schedule
from reshard.propagation.shardings import layout_on, own_layout
from reshard.propagation.solver import Solver
from reshard.propagation.strategies import laid, whole
from reshard.propagation.unit_axes import results_with_unit_axes, without_unit_axes


@attrs.frozen(eq=False)
class Partition:
    """How a function runs on a mesh.

    Attributes:
        arguments: The layout in which each argument enters.
        arrivals: The moves that bring plain arrays from other arrangements of devices.
        results: The layout in which each result leaves.
        is_plain: For each result, whether it is handed back as a plain array.
        ignored: A sentence for each request in the function that is not followed.
    """

    mesh: ProcessMesh
    arguments: tuple[TensorSpec, ...]
    arrivals: tuple[Move, ...]
    schedule: Schedule
    results: tuple[TensorSpec, ...]
    is_plain: tuple[bool, ...]
    ignored: tuple[str, ...]


def placed_results(graph: Graph) -> set[Value]:
    """Return the results that `out_attrs` gives a layout."""
    return {op.outputs[0] for op in graph.ops if op.params.get("is_result")}


def partitioned(
    graph: Graph,
    arguments: Sequence[Argument],
    mesh: ProcessMesh,
    options: Options,
    *,
    strict: bool,
    is_transformed: bool,
    all_plain: bool,
    unasked: Sequence[int],
) -> Partition:
    """Choose every layout. The keywords are those of `Program`; `all_plain` wants only arrays."""
    ignored: list[str] = []
    graph, placed = prepared(graph, mesh, ignored), placed_results(graph)
    entries = [_entry(v, a, mesh) for v, a in zip(graph.inputs, arguments, strict=True)]
    specs = [spec for spec, _ in entries]
    inputs = [*map(without_unit_axes, specs)]
    sums = {graph.inputs[n]: frozenset(inputs[n].geometry.partial_axes) for n in unasked}
    plain = [
        v.is_opaque or (is_transformed and _is_scalar(v) and v not in placed) for v in graph.outputs
    ]
    ends = [whole(v, mesh) if p else None for v, p in zip(graph.outputs, plain, strict=True)]
    plain = [all_plain or is_plain for is_plain in plain]
    solver = Solver(graph, mesh, options, strict, [*itertools.compress(graph.outputs, plain)])
    schedule = solver.solve(graph, inputs, {}, ends, sums)

    made = finished = [spec for _, spec in schedule.outputs]
    if all_plain:
        finished = [*map(_as_jax_array, made)]
    elif is_transformed and not strict and not any(map(_is_product, specs)):
        # No gradient passes through a pending product, so none is left that was not asked for.
        finished = [
            laid(spec, chains_of(spec)) if _is_product(spec) and v not in placed else spec
            for v, spec in schedule.outputs
        ]
    if finished != made:
        schedule = solver.solve(graph, inputs, {}, finished, sums)

    hidden = [n for n, a in enumerate(arguments) if isinstance(a, Plain) and a.is_hidden]
    schedule = _entering_as_read(schedule, hidden)
    for number in hidden:
        specs[number] = schedule.inputs[number][1]
    results = results_with_unit_axes(schedule, specs)
    ignored += offloaded_results(graph)
    return Partition(
        mesh,
        tuple(specs),
        tuple(move for _, move in entries if move),
        schedule,
        tuple(f if p else r for f, r, p in zip(finished, results, plain, strict=True)),
        tuple(plain),
        tuple(dict.fromkeys(ignored)),
    )


def _entry(value: Value, argument: Argument, mesh: ProcessMesh) -> tuple[TensorSpec, Move | None]:
    """Return the layout in which an argument enters, and the move to it if it lies otherwise."""
    if isinstance(argument, TensorSpec):
        return argument, None
    spec = whole(value, mesh)
    if argument.sharding is None:
        return spec, None
    layout = layout_on(mesh, argument.sharding, value.ndim)
    if layout and not value.is_opaque and with_layout(spec, layout).geometry.is_plain:
        return with_layout(spec, layout), None
    source = with_layout(spec, own_layout(argument.sharding, value.ndim))
    return spec, Move(value, source, spec, None, 0)


def _entering_as_read(schedule: Schedule, numbers: Sequence[int]) -> Schedule:
    """Let some replicated arguments enter already cut, if only their blocks are ever read.

    An array that already lies so then stays where it is, and a replicated one is merely sliced.
    """
    read = {*schedule.outputs, *(copy for compute in schedule.computes for copy in compute.reads)}
    unread = {schedule.inputs[number] for number in numbers} - read
    targets: dict[Value, list[TensorSpec]] = {}
    for move in schedule.moves:
        if (move.value, move.source) in unread:
            targets.setdefault(move.value, []).append(move.target)
    entries = {}
    for value, specs in targets.items():
        largest = max(specs, key=lambda spec: spec.block_bytes)
        if largest.geometry.is_plain and all(only_narrows(largest, spec) for spec in specs):
            entries[value] = largest
    moves = [
        attrs.evolve(m, source=entries.get(m.value, m.source))
        if (m.value, m.source) in unread
        else m
        for m in schedule.moves
    ]
    return attrs.evolve(
        schedule,
        inputs=tuple((value, entries.get(value, spec)) for value, spec in schedule.inputs),
        moves=tuple(move for move in moves if move.source != move.target),
    )


def _as_jax_array(spec: TensorSpec) -> TensorSpec:
    """Return the nearest layout that JAX can express: no Partial, and only even, plain cuts."""
    pairs = zip(chains_of(spec), spec.geometry.cuts, strict=True)
    return laid(spec, tuple(chain if cut.is_plain else () for chain, cut in pairs))


def _is_product(spec: TensorSpec) -> bool:
    return spec.geometry.reduce_type is ReduceType.PROD


def _is_scalar(value: Value) -> bool:
    return not value.shape and jnp.issubdtype(value.dtype, jnp.inexact)
