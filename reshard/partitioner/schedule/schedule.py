"""`Schedule`: a graph with every layout chosen, the moves between them, and the order of both."""

from __future__ import annotations

import collections
import functools
import heapq
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from reshard.hardware.machine import copy_rate, wants_fewest_bytes
from reshard.hardware.options import Options
from reshard.ir.graph import Graph, Op, Value
from reshard.ir.markers import pin_p
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.cost_model import CostModel, only_narrows
from reshard.partitioner.schedule.steps import (
    AFTER,
    Compute,
    Copy,
    ScheduledMove,
    ScheduleStep,
    Tie,
    communicates,
)
from reshard.planner.plan import plan_move
from reshard.planner.waves import shared_collectives
from reshard.rules.registry import rule_for
from reshard.rules.rule import Strategy
from reshard.rules.strategies import blank_of, laid
from reshard.utils.caches import cached


class Order(NamedTuple):
    """Steps in an order in which collectives run behind computing.

    Attributes:
        ties: The barriers before each step by its number, and those after the last.
        hidden: The seconds of each collective that pass behind computing, by its first move.
    """

    steps: tuple[ScheduleStep, ...]
    ties: Mapping[int, Sequence[Tie]]
    hidden: Mapping[Compute | ScheduledMove, float]


@attrs.frozen(eq=False)
class Schedule:
    """A graph with every layout chosen.

    Attributes:
        free: The copies that it reads from the schedules around it, each with its reader.
        order: Is set if collectives run behind computing.
        origins: For each value that overlap has added, the one that it stands for.
    """

    inputs: tuple[Copy, ...]
    computes: tuple[Compute, ...]
    moves: tuple[ScheduledMove, ...]
    outputs: tuple[Copy, ...]
    free: dict[Copy, Op | None]
    options: Options
    order: Order | None = None
    origins: Mapping[Value, Value] = attrs.field(factory=dict)

    @property
    def steps_and_ties(self) -> Iterator[ScheduleStep | Tie]:
        ties = self.order.ties if self.order else {}
        for number, step in enumerate(self.steps):
            yield from (*ties.get(number, ()), step)
        yield from ties.get(len(self.steps), ())

    @functools.cached_property
    def steps(self) -> tuple[ScheduleStep, ...]:
        if self.order:
            return self.order.steps
        return tuple(ordered(self.computes, self.moves, self.options))


def scheduled(
    graph: Graph,
    inputs: Sequence[TensorSpec],
    computes: Sequence[Compute],
    outputs: Sequence[TensorSpec],
    cost_model: CostModel,
) -> Schedule:
    """Return the graph with one move for each copy that is read and that no op writes."""
    given = tuple(zip(graph.inputs, inputs, strict=True))
    results = tuple(zip(graph.outputs, outputs, strict=True))
    computes = _with_scatters(given, computes, results)
    producer_layouts = dict([*given, *(copy for compute in computes for copy in compute.writes)])
    moves: list[ScheduledMove] = []
    free: dict[Copy, Op | None] = {}
    for value, readers in _readers(computes, results).items():
        if value not in producer_layouts and value.constant is None:
            free |= {(value, spec): reader for spec, (reader, _) in readers.items()}
            continue
        produced = producer_layouts.get(value) or laid(next(iter(readers)), ((),) * value.ndim)
        made: list[TensorSpec] = []
        # The largest first, since the others may be mere slices of it.
        for spec in sorted(readers, key=lambda spec: -spec.block_bytes):
            if spec != produced:
                # A sum is taken only once, so that all copies of it have the same bits.
                is_reduced = produced.geometry.partial_axes and not spec.geometry.partial_axes
                sources = made if made and is_reduced else [produced, *made]
                source = min(sources, key=lambda s: cost_model(s, spec))
                moves.append(ScheduledMove(value, source, spec, *readers[spec]))
                made += [] if spec.geometry.partial_axes else [spec]
    return Schedule(given, tuple(computes), tuple(moves), results, free, cost_model.options)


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
    producer_layouts = dict([*given, *(copy for compute in computes for copy in compute.writes)])
    readers, changed = _readers(computes, results), []
    for compute in computes:
        if compute.op.primitive is pin_p and compute.op.inputs[0] in producer_layouts:
            produced, (pinned,) = producer_layouts[compute.op.inputs[0]], compute.strategy.results
            use, *others = readers[compute.op.outputs[0]]
            reduced = set(produced.geometry.partial_axes) - set(pinned.geometry.partial_axes)
            is_cut = any(use.placements[axis].is_shard() for axis in reduced)
            if not others and is_cut and only_narrows(pinned, use):
                compute = attrs.evolve(compute, strategy=Strategy((use,), (use,)))
        changed.append(compute)
    return changed


def ordered(
    computes: Sequence[Compute], moves: Sequence[ScheduledMove], options: Options
) -> Iterator[ScheduleStep]:
    """Yield ops, and moves that run together, by list scheduling.

    A collective waits for companions until nothing else can run. But sums that wait hold their
    terms, so they run as soon as there are enough to fill a collective.
    """
    nodes: list[Compute | ScheduledMove] = [*computes, *moves]
    writers = {copy: n for n, node in enumerate(nodes) for copy in node.writes}
    waits = [{writers[copy] for copy in node.reads if copy in writers} for node in nodes]
    followers = collections.defaultdict(list)
    for number, before in enumerate(waits):
        for other in before:
            followers[other].append(number)
    ready: list[tuple[int, int]] = []
    held: dict[int, ScheduledMove] = {}
    sums: dict[int, ScheduledMove] = {}
    room = options.combine_bytes

    def release(number: int) -> None:
        nonlocal room
        node = nodes[number]
        if isinstance(node, Compute):
            heapq.heappush(ready, (number, number))
        elif only_narrows(node.source, node.target) or not communicates(node.plan(options)):
            heapq.heappush(ready, (node.need, number))
        elif not node.source.geometry.partial_axes:
            held[number] = node
        else:
            held[number] = sums[number] = node
            is_alone = not _shareable(node.source, node.target, options)
            room -= options.combine_bytes if is_alone else node.source.block_bytes

    for number in (n for n, before in enumerate(waits) if not before):
        release(number)
    while ready or held:
        if ready and (room > 0 or not sums):
            done = [heapq.heappop(ready)[1]]
            node = nodes[done[0]]
            yield node if isinstance(node, Compute) else [node]
        else:
            if ready:
                first = max(sums, key=lambda number: sums[number].source.block_bytes)
            else:
                first = _most_urgent(held, sums, options)
            done = _with_companions(first, held, options)
            yield [held.pop(number) for number in done]
            sums = {number: move for number, move in sums.items() if number in held}
            room = options.combine_bytes - sum(move.source.block_bytes for move in sums.values())
        for number in done:
            for follower in followers[number]:
                waits[follower].remove(number)
                if not waits[follower]:
                    release(follower)


def _most_urgent(held: Mapping[int, ScheduledMove], sums: Container[int], options: Options) -> int:
    """Return the move that is needed first. A sum lets small moves pass, to gain companions."""
    first, *others = sorted(held, key=lambda number: held[number].need)
    small = (
        n for n in others if n not in sums and _shareable(held[n].source, held[n].target, options)
    )
    return next(small, first) if first in sums else first


def _with_companions(first: int, held: Mapping[int, ScheduledMove], options: Options) -> list[int]:
    """Return a move, and those that fit into its collective."""
    found, room = [first], options.combine_bytes - held[first].target.block_bytes
    if shared := _shareable(held[first].source, held[first].target, options):
        for number, move in sorted(held.items(), key=lambda item: item[1].need):
            is_fit = number != first and move.target.block_bytes <= room
            if is_fit and _shareable(move.source, move.target, options) & shared:
                found.append(number)
                room -= move.target.block_bytes
    return found


@cached(4096)
def _shareable(source: TensorSpec, target: TensorSpec, options: Options) -> frozenset[Hashable]:
    """Return the collectives of a move that others may share."""
    if not _can_share(source, target, options):
        return frozenset()
    return shared_collectives(plan_move(source, target, options).route)


def _can_share(source: TensorSpec, target: TensorSpec, options: Options) -> bool:
    """Whether a move is worth packing into one collective with others."""
    machine, old, new = options.machine, source.geometry, target.geometry
    if not options.combine_count or target.block_bytes > options.combine_bytes:
        return False
    # A large gather or scatter goes alone: packing it row by row costs more than a round.
    is_all_reduce = bool(old.partial_axes) and old.chains == new.chains
    copying = (source.block_bytes + target.block_bytes) / copy_rate(machine)
    return is_all_reduce or wants_fewest_bytes(machine) or copying <= machine.topology.latency
