"""`Partition`: a graph with its mesh, and the layouts of its arguments, ops and results."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs

from reshard.devices.arrays import has_devices
from reshard.hardware.options import Options
from reshard.ir.arguments import Argument, Plain
from reshard.ir.constant_sinking import with_constants_sunk
from reshard.ir.dead_code import pruned
from reshard.ir.graph import Graph, Value
from reshard.ir.markers import pin_p
from reshard.ir.offloading import offloaded_results
from reshard.layout.changes import with_placement, without_trivial_axes
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Partial, ReduceType
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.canonical_graph import canonical_graph
from reshard.partitioner.chooser import Chooser, Scheduler
from reshard.partitioner.mesh_choice import layout_on, nearest_on
from reshard.partitioner.meshes.refinement import Refinement, refinements
from reshard.partitioner.meshes.unit_axes import results_with_unit_axes
from reshard.partitioner.overlap.choice import overlapped
from reshard.partitioner.owners.choice import quickest_with_owners
from reshard.partitioner.pins import pinned_spec, placed_results, with_pins_on
from reshard.partitioner.problem.cost_model import only_narrows
from reshard.partitioner.problem.nodes import LayoutConstraint, flattened
from reshard.partitioner.problem.partial_guard import PartialGuard, Partials
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import ScheduledMove
from reshard.rules.strategies import nearest_plain, settled, whole
from reshard.storage.native import layout_of
from reshard.utils.units import format_bytes

_MUCH_GATHERED = 1 << 20


@attrs.frozen(eq=False)
class Partition:
    """How a function runs on a mesh.

    Attributes:
        arguments: The layout in which each argument enters.
        arrivals: The moves that bring arguments from other meshes, by the arguments' numbers.
        results: The layout in which each result is made.
        departures: The moves that take results to other meshes, by the results' numbers.
        is_plain: For each result, whether it is handed back as a plain array.
        ignored: A sentence for each request in the function that is not followed, and for each
            op that gathers much for want of a rule.
        refinement: Leads to the mesh of the schedule, if that is a finer one.
        plain: The schedule before its collectives were hidden, which has the function's own values.
    """

    mesh: ProcessMesh
    arguments: tuple[TensorSpec, ...]
    schedule: Schedule
    results: tuple[TensorSpec, ...]
    donated: tuple[int, ...]
    arrivals: Mapping[int, ScheduledMove] = attrs.field(factory=dict)
    departures: Mapping[int, ScheduledMove] = attrs.field(factory=dict)
    is_plain: tuple[bool, ...] = ()
    ignored: tuple[str, ...] = ()
    refinement: Refinement | None = None
    plain: Schedule | None = None


def partitioned(
    graph: Graph,
    arguments: Sequence[Argument],
    mesh: ProcessMesh,
    options: Options,
    *,
    first_mesh: ProcessMesh | None = None,
    strict: bool = False,
    is_transformed: bool = False,
    all_plain: bool = False,
    gradients: Mapping[int, int] | None = None,
    donated: Collection[int] = (),
    scheduler: Scheduler | None = None,
) -> Partition:
    """Choose every layout. Most keywords are those of `SpmdProgram`.

    Args:
        first_mesh: The mesh that bare placements lie on, if that is another.
        all_plain: Whether the results that are given no layout are to be plain arrays.
        gradients: The results that are gradients, each with the number of its argument.
    """
    ignored: list[str] = []
    first_mesh = first_mesh or mesh
    asked = {
        op.outputs[0]: pinned_spec(op, first_mesh) for op in graph.ops if op.params.get("is_result")
    }
    graph = graph_on(mesh, graph, first_mesh, options, ignored)
    placed = placed_results(graph)
    entries = [entry_of(v, a, mesh) for v, a in zip(graph.inputs, arguments, strict=True)]
    specs = [spec for spec, _ in entries]
    inputs = [*map(without_trivial_axes, specs)]
    scalars = {v for v in graph.outputs if is_transformed and not v.shape and v.is_inexact}
    as_arrays = {*asked, *scalars} - placed
    plain = [v.is_opaque or v in as_arrays for v in graph.outputs]
    hidden = [n for n, a in enumerate(arguments) if isinstance(a, Plain) and a.is_hidden]
    keeps_prod = not is_transformed or any(
        spec.geometry.reduce_type is ReduceType.PROD for spec in specs
    )
    models = {result: specs[n] for result, n in (gradients or {}).items() if n not in hidden}

    def end(
        value: Value, is_plain: bool, by_default: TensorSpec | LayoutConstraint
    ) -> TensorSpec | LayoutConstraint | None:
        if is_plain:
            return whole(value, mesh)
        if value in placed:
            return None
        if scheduler:
            return settled
        return nearest_plain if all_plain and callable(by_default) else by_default

    defaults = open_results(graph, mesh, specs, models, keeps_prod)
    wanted = [*map(end, graph.outputs, plain, defaults)]
    ends = [without_trivial_axes(x) if isinstance(x, TensorSpec) else x for x in wanted]
    plain = [
        p or (all_plain and v not in placed) for v, p in zip(graph.outputs, plain, strict=True)
    ]
    chooser = Chooser(graph, mesh, options, inputs, ends, strict=strict)
    chosen = scheduler.schedule(chooser) if scheduler else None
    schedule = _entering_as_read(chosen or quickest_with_owners(chooser, donated), hidden)
    for number in hidden:
        specs[number] = schedule.inputs[number][1]
    refinement = None
    if not chosen and (refined := _refined(chooser, specs, ends)):
        refinement, chooser = refined
        schedule = quickest_with_owners(chooser, donated)
    made = [spec for _, spec in schedule.outputs]
    marked = results_with_unit_axes(
        schedule, [*map(refinement.spec, specs)] if refinement else specs
    )
    results = tuple(
        a if is_plain else b for a, b, is_plain in zip(made, marked, plain, strict=True)
    )
    results = tuple(map(refinement.coarse_spec, results)) if refinement else results
    # The solver has not seen the mesh's axes of size 1.
    results = tuple(
        x(spec) if callable(x) else x or spec for spec, x in zip(results, wanted, strict=True)
    )
    ignored += [*offloaded_results(graph), *_gathers_without_a_rule(schedule)]
    departures = {
        number: ScheduledMove(v, results[number], asked[v])
        for number, v in enumerate(graph.outputs)
        if not plain[number] and v in asked and asked[v].process_mesh != mesh
    }
    return Partition(
        mesh,
        tuple(specs),
        overlapped(schedule, donated, scheduler.memory_bytes)
        if scheduler
        else chooser.overlapped(schedule, (*donated,)),
        results,
        tuple(donated),
        {number: move for number, (_, move) in enumerate(entries) if move},
        departures,
        tuple(plain),
        tuple(dict.fromkeys(ignored)),
        refinement,
        schedule,
    )


def graph_on(
    mesh: ProcessMesh, graph: Graph, first_mesh: ProcessMesh, options: Options, ignored: list[str]
) -> Graph:
    """Return the graph whose layouts are chosen. What it leaves out is added to `ignored`."""
    if options.machine.backend.launches_kernels:
        graph = with_constants_sunk(graph)
    return canonical_graph(
        with_pins_on(mesh, pruned(graph), first_mesh, ignored), mesh, options, ignored
    )


def _refined(
    coarse: Chooser,
    arguments: Sequence[TensorSpec],
    ends: Sequence[TensorSpec | LayoutConstraint | None],
) -> tuple[Refinement, Chooser] | None:
    """Return the finer mesh on which the function is cheapest, if it is cheaper on any."""
    best, least = None, coarse.solution.price
    for refinement in refinements(flattened(coarse.nodes.items), coarse.solution.naturals):
        # Two axes cannot make every cut that one does.
        with contextlib.suppress(ValueError):
            fine = Chooser(
                refinement.graph(coarse.graph),
                refinement.mesh,
                coarse.cost_model.options,
                [without_trivial_axes(refinement.spec(spec)) for spec in arguments],
                [*map(refinement.end, ends)],
                strict=coarse.strict,
            )
            if fine.solution.price < least:
                best, least = (refinement, fine), fine.solution.price
    return best


def _gathers_without_a_rule(schedule: Schedule) -> Iterator[str]:
    gains = {
        (m.value, m.target): m.target.block_bytes - m.source.block_bytes for m in schedule.moves
    }
    for compute in schedule.computes:
        op, size = compute.op, sum(gains.get(copy, 0) for copy in compute.operands)
        if size >= _MUCH_GATHERED and compute.lacks_a_rule and not op.has_effects:
            yield (
                f"At {op.source}, {op.name} has no rule, so every device gathers "
                f"{format_bytes(size)} and runs all of it. Give it a rule with register_spmd_rule, "
                "or run it under local_map."
            )
        for body in compute.bodies:
            yield from _gathers_without_a_rule(body)


def entry_of(
    value: Value, argument: Argument, mesh: ProcessMesh
) -> tuple[TensorSpec, ScheduledMove | None]:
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
        return entry, ScheduledMove(value, source, entry)
    return entry, None if entry == source else ScheduledMove(value, source, entry)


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
    if not entries:
        return schedule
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


def open_results(
    graph: Graph,
    mesh: ProcessMesh,
    arguments: Sequence[TensorSpec],
    gradients: Mapping[int, TensorSpec],
    keeps_prod: bool,
) -> list[TensorSpec | LayoutConstraint]:
    """Return the layout of each result, or the function that gives it from the one it is made in.

    A gradient lies like its argument. Any other result keeps its cuts. It stays Partial only along
    the axes on which the caller passed a Partial or asked for one. A scalar is replicated unless it
    is pinned otherwise, so that one host can read it alone.

    Args:
        gradients: The layouts of their arguments, by the numbers of the results.
        keeps_prod: Whether a result may be `Partial("prod")`, which no gradient passes.
    """
    terms = PartialGuard(graph, mesh).callers_terms(arguments)
    pinned = {op.outputs[0] for op in graph.ops if op.primitive is pin_p}
    ends: list[TensorSpec | LayoutConstraint] = []
    for number, value in enumerate(graph.outputs):
        reaching = terms.get(value, ()) if value.ndim or value in pinned else ()
        kept = [(axis, p) for axis, p in reaching if keeps_prod or p != Partial("prod")]
        follows = number in gradients and value.ndim and value not in pinned
        ends.append(gradients[number] if follows else _OnlyPartials(frozenset(kept)))
    return ends


@attrs.frozen
class _OnlyPartials:
    """Gives a layout with the same cuts, and with only these of its Partial axes."""

    partials: Partials

    def __call__(self, spec: TensorSpec) -> TensorSpec:
        others = [
            a for a in spec.geometry.partial_axes if (a, spec.placements[a]) not in self.partials
        ]
        return with_layout(spec, with_placement(spec.dist_attr, others)) if others else spec
