"""`Schedule`: a graph with every layout chosen, and the moves between them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence

import attrs

from reshard.hardware.options import Options
from reshard.ir.graph import Graph, Op, Value
from reshard.ir.markers import pin_p
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.cost_model import CostModel, only_narrows
from reshard.partitioner.schedule.order import ordered
from reshard.partitioner.schedule.steps import AFTER, Compute, Copy, ScheduledMove, ScheduleStep
from reshard.rules.registry import rule_for
from reshard.rules.rule import Strategy
from reshard.rules.strategies import blank_of, laid


@attrs.frozen(eq=False)
class Schedule:
    """A graph with every layout chosen.

    Attributes:
        free: What it reads from around it, and for whom.
    """

    inputs: tuple[Copy, ...]
    computes: tuple[Compute, ...]
    moves: tuple[ScheduledMove, ...]
    outputs: tuple[Copy, ...]
    free: dict[Copy, Op | None]
    options: Options

    @functools.cached_property
    def steps(self) -> tuple[ScheduleStep, ...]:
        return tuple(ordered(self.computes, self.moves, self.options))


def scheduled(
    graph: Graph,
    inputs: Sequence[TensorSpec],
    computes: Sequence[Compute],
    outputs: Sequence[TensorSpec],
    prices: CostModel,
) -> Schedule:
    """Return the graph with one move for each copy that is read and that no op writes."""
    given = tuple(zip(graph.inputs, inputs, strict=True))
    results = tuple(zip(graph.outputs, outputs, strict=True))
    computes = _with_scatters(given, computes, results)
    homes = dict([*given, *(copy for compute in computes for copy in compute.writes)])
    moves: list[ScheduledMove] = []
    free: dict[Copy, Op | None] = {}
    for value, readers in _readers(computes, results).items():
        if value not in homes and value.constant is None:
            free |= {(value, spec): reader for spec, (reader, _) in readers.items()}
            continue
        home = homes.get(value) or laid(next(iter(readers)), ((),) * value.ndim)
        made: list[TensorSpec] = []
        # The largest first, since the others may be mere slices of it.
        for spec in sorted(readers, key=lambda spec: -spec.block_bytes):
            if spec != home:
                # A sum is taken only once, so that all copies of it have the same bits.
                is_reduced = made and home.geometry.partial_axes and not spec.geometry.partial_axes
                source = min(made if is_reduced else [home, *made], key=lambda s: prices(s, spec))
                moves.append(ScheduledMove(value, source, spec, *readers[spec]))
                made += [] if spec.geometry.partial_axes else [spec]
    return Schedule(given, tuple(computes), tuple(moves), results, free, prices.options)


def as_it_stands(code: Graph, mesh: ProcessMesh, options: Options) -> Schedule:
    """Return the schedule of per-device code, whose values are blocks already."""
    computes = [
        Compute(
            op,
            rule_for(op),
            blank_of(op.inputs, op.outputs, mesh),
            tuple(as_it_stands(body, mesh, options) for body in op.bodies),
        )
        for op in code.ops
    ]
    inputs, outputs = blank_of(code.inputs, code.outputs, mesh)
    return scheduled(code, inputs, computes, outputs, CostModel(options))


def _readers(
    computes: Sequence[Compute], results: Sequence[Copy]
) -> dict[Value, dict[TensorSpec, tuple[Op | None, int]]]:
    """Return the layouts that each value is read in: by whom, a pin if any, and where first."""
    found: dict[Value, dict[TensorSpec, tuple[Op | None, int]]] = collections.defaultdict(dict)
    for place, compute in enumerate(computes):
        own = [(copy, compute.reduced_for.get(copy[0])) for copy in compute.operands]
        inner = [pair for body in compute.bodies for pair in body.free.items()]
        for (value, spec), op in (*own, *inner):
            op = op or compute.op
            reader, first = found[value].get(spec, (op, place))
            is_clearer = op.primitive is pin_p or (reader and reader.name == AFTER)
            found[value][spec] = op if is_clearer else reader, first
    for value, spec in results:
        found[value].setdefault(spec, (None, len(computes)))
    return found


def _with_scatters(
    given: Sequence[Copy], computes: Sequence[Compute], results: Sequence[Copy]
) -> list[Compute]:
    """Turn each pinned all-reduce, whose only use is each device's own slice, into a scatter."""
    homes = dict([*given, *(copy for compute in computes for copy in compute.writes)])
    readers, changed = _readers(computes, results), []
    for compute in computes:
        if compute.op.primitive is pin_p and compute.op.inputs[0] in homes:
            home, (pinned,) = homes[compute.op.inputs[0]], compute.strategy.results
            use, *others = readers[compute.op.outputs[0]]
            reduced = set(home.geometry.partial_axes) - set(pinned.geometry.partial_axes)
            is_cut = any(use.placements[axis].is_shard() for axis in reduced)
            if not others and is_cut and only_narrows(pinned, use):
                compute = attrs.evolve(compute, strategy=Strategy((use,), (use,)))
        changed.append(compute)
    return changed
