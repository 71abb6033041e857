"""Tracing a function until each `local_map` in it has taken its arguments as they lie.

A value lies as it would if every op before it kept the cuts of its operands. That depends on the
arguments of the function, and not on what comes later.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from reshard.hardware.options import Options
from reshard.ir.arguments import Argument
from reshard.ir.graph import Graph, Value
from reshard.ir.markers import noted_layout
from reshard.ir.reader import Reader, traced_at
from reshard.layout.changes import without_trivial_axes
from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.canonical_graph import canonical_graph
from reshard.partitioner.manual.layout_probes import (
    Layouts,
    Site,
    Trial,
    UnknownLayoutError,
    current_trial,
    probe_p,
)
from reshard.partitioner.mesh_choice import nearest_on
from reshard.partitioner.partition import open_results
from reshard.partitioner.pins import with_pins_on
from reshard.partitioner.problem.candidates import candidates_of
from reshard.partitioner.problem.cost_model import CostModel
from reshard.partitioner.problem.nodes import Nodes
from reshard.partitioner.problem.partial_guard import PartialGuard
from reshard.rules.factors import chains_of
from reshard.rules.registry import registered
from reshard.rules.strategies import laid, whole
from reshard.utils import compat

_MOST_CHANGES = 4
"""How often the layouts of one call may change, before they count as never settling."""
_MOST_FAILURES = 32
"""How many traces may end in an error inside a loop or a call, where no probe can be read."""


def traced_with_layouts(
    function: Callable[..., Sequence[Any]],
    types: Sequence[Argument],
    arguments: Sequence[Argument],
    options: Options,
) -> Any:
    """Return what `traced_at` does for `types`, with layouts that follow from `arguments`."""
    is_undecided = False

    def plainly(*arrays: Any) -> Sequence[Any]:
        nonlocal is_undecided
        try:
            return function(*arrays)
        finally:
            is_undecided = any(noted_layout(x) is None for x in arrays)

    try:
        with current_trial(None):
            return traced_at(plainly, types)
    except UnknownLayoutError:
        # Under `auto_parallel`, the layouts of the arguments are yet to be chosen themselves.
        if is_undecided:
            raise
    return _by_trials(function, types, arguments, options)


def _by_trials(
    function: Callable[..., Sequence[Any]],
    types: Sequence[Argument],
    arguments: Sequence[Argument],
    options: Options,
) -> Any:
    trial = Trial([a for a in arguments if isinstance(a, TensorSpec)])
    changes, failures = collections.Counter[Site](), list[Exception]()
    while True:
        jaxpr, error = _traced_until_error(function, types, trial := trial.again())
        found = _probed_layouts(jaxpr, [*trial.used], arguments, options)
        trial.known.update(found)
        if wrong := [site for site, layouts in found.items() if layouts != trial.used[site]]:
            changes.update(wrong)
            if changes[wrong[0]] > _MOST_CHANGES:
                raise UnknownLayoutError(wrong[0].names[0], "has a layout that does not settle")
            failures.clear()
            continue
        if error is None:
            return jaxpr
        guessed = [site for site in trial.used if site not in trial.known]
        if not guessed:
            raise error
        failures.append(error)
        if trial.used[guessed[-1]] is None:
            del trial.skipped[guessed[-1]]
        left = [site for site in guessed if trial.used[site]]
        if not left or len(failures) > _MOST_FAILURES:
            hint = UnknownLayoutError(guessed[0].names[0], "has no layout yet, so one was guessed")
            failures[0].add_note(str(hint))
            raise failures[0]
        trial.skipped[left[-1]] += 1


def _traced_until_error(
    function: Callable[..., Sequence[Any]], types: Sequence[Argument], trial: Trial
) -> tuple[Any, Exception | None]:
    """A wrong guess may end in any error. Then the jaxpr returns all that was made until then."""
    errors: list[Exception] = []

    def caught(*arrays: Any) -> Sequence[Any]:
        try:
            return function(*arrays)
        except Exception as error:
            if compat.missing_mesh_type(error):
                raise
            errors.append(error)
            return []

    with current_trial(trial):
        jaxpr = traced_at(caught, types)
    return (compat.returning_everything(jaxpr), errors[0]) if errors else (jaxpr, None)


def _probed_layouts(
    jaxpr: Any, sites: Sequence[Site], arguments: Sequence[Argument], options: Options
) -> dict[Site, Layouts]:
    """Return how the arguments lie, for each call that has probes in the jaxpr."""
    reader = Reader(is_program=True, ruled={entry.primitive for entry in registered()})
    graph = reader.graph(jaxpr)
    if not (probes := [op for op in graph.all_ops() if op.primitive is probe_p]):
        return {}
    graph = attrs.evolve(graph, inputs=(*graph.inputs, *reader.captured))
    given = [*arguments, *(array.spec for array in reader.captured.values())]
    specs = _as_they_lie([op.inputs[0] for op in probes], graph, given, sites[0].mesh, options)
    seen: dict[Site, dict[int, TensorDistAttr]] = collections.defaultdict(dict)
    for op, spec in zip(probes, specs, strict=True):
        site, number = sites[op.params["site"]], op.params["number"]
        layout = _without_mapped_dims(spec, site.shapes[number])
        # JAX traces a function under `jit` or `remat` once, however often it is called.
        if (first := seen[site].setdefault(number, layout)) != layout:
            reason = f"has the layout {first} in one call and {layout} in another"
            raise UnknownLayoutError(site.names[number], reason)
    return {
        site: tuple(layouts.get(n, replicated(site.mesh)) for n in range(len(site.names)))
        for site, layouts in seen.items()
    }


def _as_they_lie(
    values: Sequence[Value],
    graph: Graph,
    given: Sequence[Argument | None],
    mesh: ProcessMesh,
    options: Options,
) -> Iterator[TensorSpec]:
    """As outside `spmd`, a plain array is whole, and a sum is reduced unless it came as terms."""
    graph = canonical_graph(with_pins_on(mesh, graph, mesh, []), mesh, options, [])
    inputs = [
        without_trivial_axes(nearest_on(mesh, a)) if isinstance(a, TensorSpec) else whole(v, mesh)
        for v, a in zip(graph.inputs, given, strict=True)
    ]
    guard = PartialGuard(graph, mesh)
    nodes = Nodes(graph, mesh, guard.rule_of, inputs, [None] * len(graph.outputs))
    naturals = candidates_of(nodes, guard, CostModel(options), strict=False)[1]
    ends = open_results(attrs.evolve(graph, outputs=(*values,)), mesh, inputs, {}, keeps_prod=True)
    for value, end in zip(values, ends, strict=True):
        yield end(naturals.get(value) or whole(value, mesh)) if callable(end) else end


def _without_mapped_dims(spec: TensorSpec, shape: tuple[int, ...]) -> TensorDistAttr:
    """Under `vmap`, a probed value has more leading dims than the code sees."""
    row, geometry = whole(Value(shape, spec.dtype), spec.process_mesh), spec.geometry
    chains = chains_of(spec)[spec.ndim - len(shape) :]
    return laid(row, chains, geometry.partial_axes, geometry.reduce_type).dist_attr
