"""`Partition`: a graph with its mesh, and the layouts of its arguments, ops and results."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import attrs
import jax.numpy as jnp

from reshard.arrays import has_devices
from reshard.layout.dist_attr import as_dist_attr
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.placements import ReduceType
from reshard.layout.spec import TensorSpec, with_layout
from reshard.options import Options
from reshard.propagation.arguments import Argument, Plain
from reshard.propagation.factors import chains_of
from reshard.propagation.graph import Graph, Op, Value
from reshard.propagation.markers import pin_p
from reshard.propagation.meshes import layout_on, nearest_on, same_data_on
from reshard.propagation.offloading import offloaded_results
from reshard.propagation.preparing import prepared
from reshard.propagation.prices import only_narrows
from reshard.propagation.schedule import Move, Schedule
from reshard.propagation.solver import Solver
from reshard.propagation.strategies import laid, whole
from reshard.propagation.unit_axes import results_with_unit_axes, without_unit_axes
from reshard.storage.native import layout_of


@attrs.frozen(eq=False)
class Partition:
    """How a function runs on a mesh.

    Attributes:
        arguments: The layout in which each argument enters.
        arrivals: The moves that bring arguments from other meshes, by the arguments' numbers.
        results: The layout in which each result is made.
        departures: The moves that take results to other meshes, by the results' numbers.
        is_plain: For each result, whether it is handed back as a plain array.
        ignored: A sentence for each request in the function that is not followed.
    """

    mesh: ProcessMesh
    arguments: tuple[TensorSpec, ...]
    arrivals: Mapping[int, Move]
    schedule: Schedule
    results: tuple[TensorSpec, ...]
    departures: Mapping[int, Move]
    is_plain: tuple[bool, ...]
    ignored: tuple[str, ...]


def placed_results(graph: Graph) -> set[Value]:
    """Return the results that `out_attrs` gives a layout."""
    pins = (op for op in graph.ops if op.params.get("is_result"))
    return {op.outputs[0] for op in pins if not op.params.get("is_plain")}


def pinned_spec(op: Op, mesh: ProcessMesh) -> TensorSpec:
    """Return the spec that a pin asks for. Bare placements lie on `mesh`."""
    try:
        return with_layout(whole(op.inputs[0], mesh), as_dist_attr(op.params["target"], mesh))
    except ValueError as error:
        where = "In out_attrs" if op.params["is_result"] else f"At {op.source}"
        raise ValueError(f"{where}: {error}") from None


def partitioned(
    graph: Graph,
    arguments: Sequence[Argument],
    mesh: ProcessMesh,
    options: Options,
    *,
    first_mesh: ProcessMesh,
    strict: bool,
    is_transformed: bool,
    all_plain: bool,
    unasked: Sequence[int],
) -> Partition:
    """Choose every layout. Most keywords are those of `Program`.

    Args:
        first_mesh: The mesh that bare placements lie on.
        all_plain: Whether the results that are given no layout are to be plain arrays.
    """
    ignored: list[str] = []
    asked = {
        op.outputs[0]: pinned_spec(op, first_mesh) for op in graph.ops if op.params.get("is_result")
    }
    graph = prepared(_with_pins_on(mesh, graph, first_mesh, ignored), mesh, ignored)
    placed = placed_results(graph)
    entries = [_entry(v, a, mesh) for v, a in zip(graph.inputs, arguments, strict=True)]
    specs = [spec for spec, _ in entries]
    inputs = [*map(without_unit_axes, specs)]
    sums = {graph.inputs[n]: frozenset(inputs[n].geometry.partial_axes) for n in unasked}
    plain = [
        v.is_opaque or (v not in placed and (v in asked or (is_transformed and _is_scalar(v))))
        for v in graph.outputs
    ]
    ends = [whole(v, mesh) if p else None for v, p in zip(graph.outputs, plain, strict=True)]
    plain = [
        p or (all_plain and v not in placed) for v, p in zip(graph.outputs, plain, strict=True)
    ]
    solver = Solver(graph, mesh, options, strict, [*itertools.compress(graph.outputs, plain)])
    schedule = solver.solve(graph, inputs, {}, ends, sums)

    made = finished = [spec for _, spec in schedule.outputs]
    if all_plain:
        finished = [spec if v in placed else _as_jax_array(spec) for v, spec in schedule.outputs]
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
    rows = zip(finished, results_with_unit_axes(schedule, specs), plain, strict=True)
    results = tuple(f if is_plain else r for f, r, is_plain in rows)
    ignored += offloaded_results(graph)
    departures = {
        number: Move(v, results[number], asked[v], None, 0)
        for number, v in enumerate(graph.outputs)
        if not plain[number] and v in asked and asked[v].process_mesh != mesh
    }
    return Partition(
        mesh,
        tuple(specs),
        {number: move for number, (_, move) in enumerate(entries) if move},
        schedule,
        results,
        departures,
        tuple(plain),
        tuple(dict.fromkeys(ignored)),
    )


def _with_pins_on(
    mesh: ProcessMesh, graph: Graph, first_mesh: ProcessMesh, ignored: list[str]
) -> Graph:
    """Return the graph with each pin as a layout on the mesh that it runs on."""

    def on_mesh(op: Op) -> Op:
        if op.primitive is not pin_p:
            bodies = tuple(_with_pins_on(mesh, body, first_mesh, ignored) for body in op.bodies)
            return attrs.evolve(op, bodies=bodies) if bodies else op
        spec = pinned_spec(op, first_mesh)
        nearest = nearest_on(mesh, spec)
        is_lost = not spec.dist_attr.is_replicated() and same_data_on(mesh, spec) is None
        if is_lost and not op.params["is_result"]:
            ignored.append(
                f"At {op.source}, constrain asks for {spec.dist_attr} on the mesh "
                f"{describe_mesh(spec.process_mesh)}. The program runs on {describe_mesh(mesh)}, "
                f"where it uses {nearest.dist_attr} instead."
            )
        return attrs.evolve(op, params=op.params | {"target": nearest.dist_attr})

    return attrs.evolve(graph, ops=tuple(map(on_mesh, graph.ops)))


def _entry(value: Value, argument: Argument, mesh: ProcessMesh) -> tuple[TensorSpec, Move | None]:
    """Return the layout in which an argument enters, and the move to it if it lies otherwise."""
    spec = whole(value, mesh)
    if isinstance(argument, TensorSpec):
        source = argument
    elif argument.sharding is None or not (argument.is_cut or has_devices(argument.sharding)):
        return spec, None
    else:
        layout = layout_on(mesh, argument.sharding, value.ndim)
        if layout and not value.is_opaque and with_layout(spec, layout).geometry.is_plain:
            return with_layout(spec, layout), None
        source = with_layout(spec, layout_of(argument.sharding, value.ndim))
    entry = nearest_on(mesh, source)
    if isinstance(argument, Plain):
        # Only an array with devices can be read as storage, whatever its layout.
        if value.is_opaque or not (argument.sharding and has_devices(argument.sharding)):
            entry = spec
        return entry, Move(value, source, entry, None, 0)
    return entry, None if entry == source else Move(value, source, entry, None, 0)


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
