"""From a layout for each op to the moves between them, in an order that lets moves combine."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from reshard.layout.spec import TensorSpec
from reshard.machine import copy_rate, wants_fewest_bytes
from reshard.options import Options
from reshard.planner.plan import TensorPlan, plan_move
from reshard.propagation.graph import Graph, Op, Value
from reshard.propagation.markers import pin_p
from reshard.propagation.prices import Prices, communicates, only_narrows, work_of
from reshard.propagation.rule import Rule, Strategy
from reshard.propagation.strategies import laid

Copy: TypeAlias = tuple[Value, TensorSpec]
"""A value in one layout."""


@attrs.frozen(eq=False)
class Compute:
    """An op with its layouts.

    Attributes:
        reduced_for: The operands that are reduced here ahead of time, each with the pin that asks
            for the sum further on.
    """

    op: Op
    rule: Rule
    strategy: Strategy
    bodies: tuple[Schedule, ...] = ()
    reduced_for: Mapping[Value, Op] = attrs.field(factory=dict)

    @property
    def operands(self) -> list[Copy]:
        return [*zip(self.op.inputs, self.strategy.operands, strict=True)]

    @property
    def reads(self) -> list[Copy]:
        return [*self.operands, *(copy for body in self.bodies for copy in body.free)]

    @property
    def writes(self) -> list[Copy]:
        return [*zip(self.op.outputs, self.strategy.results, strict=True)]

    @property
    def turns(self) -> int:
        return self.op.params["length"] if self.op.name == "scan" else 1


@attrs.frozen(eq=False)
class Move:
    """A copy made from another. `reader` needs it; None stands for the graph's results."""

    value: Value
    source: TensorSpec
    target: TensorSpec
    reader: Op | None
    need: int
    """The place in the graph at which it is first read."""

    @property
    def reads(self) -> list[Copy]:
        return [(self.value, self.source)]

    @property
    def writes(self) -> list[Copy]:
        return [(self.value, self.target)]

    def plan(self, options: Options) -> TensorPlan:
        return plan_move(self.source, self.target, options)


@attrs.frozen(eq=False)
class Schedule:
    """A graph with every layout chosen.

    Attributes:
        free: What it reads from around it, and for whom.
        unasked: The axes along which each result is Partial although nobody asked for that.
    """

    inputs: tuple[Copy, ...]
    computes: tuple[Compute, ...]
    moves: tuple[Move, ...]
    outputs: tuple[Copy, ...]
    free: dict[Copy, Op | None]
    unasked: tuple[frozenset[int], ...]

    def cost(self, prices: Prices) -> tuple[float, int]:
        """Return the price of all moves, and the work of a device's ops."""
        price, work = sum(prices(move.source, move.target) for move in self.moves), 0
        for compute in self.computes:
            work += work_of(compute.rule, compute.strategy, prices.options.machine.backend)
            for inner_price, inner_work in (body.cost(prices) for body in compute.bodies):
                price += inner_price * compute.turns
                work += inner_work * compute.turns
        return price, work

    def steps(self, options: Options) -> Iterator[Compute | list[Move]]:
        """Yield ops, and moves that run together. A collective waits until nothing else can run."""
        nodes: list[Compute | Move] = [*self.computes, *self.moves]
        writers = {copy: n for n, node in enumerate(nodes) for copy in node.writes}
        waits = [{writers[copy] for copy in node.reads if copy in writers} for node in nodes]
        followers = collections.defaultdict(list)
        for number, before in enumerate(waits):
            for other in before:
                followers[other].append(number)
        ready: list[tuple[int, int]] = []
        held: dict[int, Move] = {}

        def release(number: int) -> None:
            node = nodes[number]
            if isinstance(node, Move) and communicates(node.plan(options)):
                held[number] = node
            else:
                heapq.heappush(ready, (node.need if isinstance(node, Move) else number, number))

        for number in (n for n, before in enumerate(waits) if not before):
            release(number)
        while ready or held:
            if ready:
                done = [heapq.heappop(ready)[1]]
                node = nodes[done[0]]
                yield node if isinstance(node, Compute) else [node]
            else:
                done = _companions(held, options)
                yield [held.pop(number) for number in done]
            for number in done:
                for follower in followers[number]:
                    waits[follower].remove(number)
                    if not waits[follower]:
                        release(follower)


def _companions(held: Mapping[int, Move], options: Options) -> list[int]:
    """Return the move that is needed first, and those that fit into its collective."""

    def kinds(move: Move) -> set[Hashable]:
        # A large gather or scatter goes alone: packing it row by row costs more than a round.
        is_all_reduce = (
            move.source.geometry.partial_axes
            and move.source.geometry.chains == move.target.geometry.chains
        )
        copying = (move.source.block_bytes + move.target.block_bytes) / copy_rate(machine)
        if (
            not (is_all_reduce or wants_fewest_bytes(machine))
            and machine.topology.latency < copying
        ):
            return set()
        steps = move.plan(options).steps
        return {(s.collective, s.mesh_axes, move.source.dtype) for s in steps if s.rounds}

    machine = options.machine
    first, *others = sorted(held, key=lambda number: held[number].need)
    found, room = [first], options.combine_bytes - held[first].target.block_bytes
    shared = kinds(held[first])
    for number in others:
        if held[number].target.block_bytes <= room and kinds(held[number]) & shared:
            found.append(number)
            room -= held[number].target.block_bytes
    return found


def scheduled(
    graph: Graph,
    inputs: Sequence[TensorSpec],
    computes: Sequence[Compute],
    outputs: Sequence[TensorSpec],
    unasked: Mapping[Value, frozenset[int]],
    prices: Prices,
) -> Schedule:
    """Return the graph with one move for each copy that is read and that no op writes."""
    given = tuple(zip(graph.inputs, inputs, strict=True))
    results = tuple(zip(graph.outputs, outputs, strict=True))
    computes = _with_scatters(given, computes, results)
    homes = dict([*given, *(copy for compute in computes for copy in compute.writes)])
    moves: list[Move] = []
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
                moves.append(Move(value, source, spec, *readers[spec]))
                made += [] if spec.geometry.partial_axes else [spec]
    left = tuple(unasked.get(v, frozenset()) & {*s.geometry.partial_axes} for v, s in results)
    return Schedule(given, tuple(computes), tuple(moves), results, free, left)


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
            found[value][spec] = op if op.primitive is pin_p else reader, first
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
