"""Where to split an expression: which ops run before its values are sent, and which after.

An op runs before if its operands lie so that it needs no communication there. It runs after if
operands can be received in layouts that need none. Of all such splits, the one that sends the
fewest bytes wins, so a narrowing cast comes before and a widening one after.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs

from reshard.hardware.options import Options
from reshard.ir.dead_code import live_steps
from reshard.ir.graph import Graph, Op, Value
from reshard.layout.bound import lower_bound
from reshard.layout.changes import with_axis_split, without_trivial_axes
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.canonical_graph import canonical_graph
from reshard.partitioner.chooser import Chooser
from reshard.partitioner.memory.bound import most_scratch
from reshard.partitioner.problem.cost_model import CostModel, only_narrows
from reshard.partitioner.schedule.schedule import Schedule, scheduled
from reshard.partitioner.schedule.steps import Compute, communicates
from reshard.rules.factors import chains_of
from reshard.rules.registry import rule_for
from reshard.rules.rule import Strategy
from reshard.rules.strategies import blank_of, strategies
from reshard.utils.recursion import Recursion, without_stack


@attrs.frozen(eq=False)
class Side:
    """The part of an expression that runs on one mesh.

    Attributes:
        reads: The number of each input. A job numbers its sources, and then what it has sent.
        inputs, results: Their specs. The schedule's own may lack the mesh's axes of size 1.
    """

    reads: tuple[int, ...]
    inputs: tuple[TensorSpec, ...]
    schedule: Schedule
    results: tuple[TensorSpec, ...]
    options: Options

    @property
    def mesh(self) -> ProcessMesh:
        return self.results[0].process_mesh

    @property
    def is_idle(self) -> bool:
        """Whether its results are its inputs."""
        return not self.schedule.computes and self.inputs == self.results

    @functools.cached_property
    def moves(self) -> list[tuple[TensorSpec, TensorSpec]]:
        """The communication that it needs for itself, such as that of a sum over a cut dim."""
        moves = (move for move in self.schedule.moves if communicates(move.plan(self.options)))
        return [(move.source, move.target) for move in moves]

    @functools.cached_property
    def communicates(self) -> bool:
        """Whether it has moves, or an op that runs collectives itself, as a swap of borders."""
        own = (c.rule.calls(c.op, c.strategy) for c in self.schedule.computes if c.rule.calls)
        return bool(self.moves) or any(own)

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """The most that a device holds besides the inputs and the results."""
        return most_scratch(self.schedule)


@attrs.frozen(eq=False)
class Split:
    """An expression in three parts.

    Attributes:
        departures: What runs on the meshes of the sources. Their results are what is sent.
        crossings: The source and the target of each value that is sent, in the same order.
        arrival: What runs on the mesh of the result.
    """

    departures: tuple[Side, ...]
    crossings: tuple[tuple[TensorSpec, TensorSpec], ...]
    arrival: Side


class _Volume(NamedTuple):
    received: int = 0
    sent: int = 0
    """The size of the values. A head that several devices need is best repeated by those."""
    tensors: int = 0

    def plus(self, other: _Volume) -> _Volume:
        return _Volume(*(a + b for a, b in zip(self, other, strict=True)))


class _Option(NamedTuple):
    """How a value gets to the target's mesh: by an op there, or else by being sent."""

    cost: _Volume
    strategy: Strategy | None = None


_IMPOSSIBLE = _Volume(1 << 80)


class Splitter:
    """Splits one expression, whose inputs lie as `sources` say."""

    def __init__(
        self, graph: Graph, sources: Sequence[TensorSpec], target: TensorSpec, options: Options
    ) -> None:
        self.graph, self.target = canonical_graph(graph, target.process_mesh, options, []), target
        self.options = attrs.evolve(options, max_scratch_bytes=None)
        self.sources = dict(zip(graph.inputs, sources, strict=True))
        self.makers = {value: op for op in self.graph.ops for value in op.outputs}
        self.producer_layouts = dict(self.sources)
        """The layout of each value that can be made on the mesh of its sources."""
        self.received_bytes: collections.Counter[Value] = collections.Counter()
        """The bytes that a device receives there in order to make it."""
        self.computes: dict[ProcessMesh, Sequence[Compute]] = {}
        for mesh in dict.fromkeys(spec.process_mesh for spec in sources):
            self._solve_on(mesh)
        self._options: dict[tuple[Value, TensorSpec], _Option] = {}

    def _solve_on(self, mesh: ProcessMesh) -> None:
        inputs = [value for value, spec in self.sources.items() if spec.process_mesh == mesh]
        own, foreign, ops = set(inputs), set(self.sources) - set(inputs), []
        for op in self.graph.ops:
            if foreign.intersection(op.inputs):
                foreign.update(op.outputs)
                continue
            ops.append(op)
            own.update(op.outputs if own.intersection(op.inputs) else ())
        graph, specs = (
            Graph((*inputs,), (*ops,), ()),
            [without_trivial_axes(self.sources[v]) for v in inputs],
        )
        schedule = Chooser(graph, mesh, self.options, specs, []).quickest()
        self.computes[mesh], producer_layouts = schedule.computes, dict(schedule.inputs)
        for compute in schedule.computes:
            reads = {(v, spec) for v, spec in compute.reads if v in producer_layouts}
            received = sum(
                self.received_bytes[v] + lower_bound(producer_layouts[v], spec).busiest
                for v, spec in reads
            )
            producer_layouts.update(compute.writes)
            for value, spec in compute.writes:
                if value in own and not value.is_opaque:
                    self.producer_layouts[value], self.received_bytes[value] = spec, received

    def cheapest(self) -> Split:
        """Return the split that sends the fewest bytes."""
        (result,) = self.graph.outputs
        target = min(
            self._targets(),
            key=lambda spec: self._best_option(result, without_trivial_axes(spec)).cost[:2],
        )
        return self._split(target, lambda value, spec: self._best_option(value, spec).strategy)

    def sending_one(self) -> Split | None:
        """Return the split that sends a single value and only casts it after, if there is one."""
        value, casts = self.graph.outputs[0], set()
        while (op := self.makers.get(value)) and op.name == "convert_element_type":
            is_widening = op.inputs[0].dtype.itemsize <= value.dtype.itemsize
            is_reduced = (
                op.inputs[0] in self.producer_layouts
                and self.producer_layouts[op.inputs[0]].geometry.partial_axes
            )
            if self.target.geometry.partial_axes or not is_widening or is_reduced:
                break
            casts.add(value)
            value = op.inputs[0]
        if value not in self.producer_layouts:
            return None

        def strategy(value: Value, spec: TensorSpec) -> Strategy | None:
            if value not in casts:
                return None
            operand = TensorSpec(spec.shape, self.makers[value].inputs[0].dtype, spec.dist_attr)
            return Strategy((operand,), (spec,))

        return self._split(self.target, strategy, always_sends=True)

    def _targets(self) -> Iterator[TensorSpec]:
        """Yield the target. If values are repeated, also yield it with each axis seen as two.

        With 2 KV heads for 8 devices, only a mesh of 2x4 can say who needs which head.
        """
        yield self.target
        repeats = (op for op in self.graph.ops if op.name in ("broadcast_in_dim", "tile"))
        if any(
            op.inputs[0] in self.producer_layouts and op.inputs[0].size < op.outputs[0].size
            for op in repeats
        ):
            for axis, length in enumerate(self.target.process_mesh.shape):
                for size in range(2, length):
                    if split := with_axis_split(self.target, axis, size):
                        yield split

    def _best_option(self, value: Value, wanted: TensorSpec) -> _Option:
        return without_stack(self._option(value, wanted))

    def _option(self, value: Value, wanted: TensorSpec) -> Recursion[_Option]:
        if (value, wanted) not in self._options:
            found = [_Option(self._sending(value, wanted))]
            op = self.makers.get(value)
            for strategy in local_strategies(op, value, wanted) if op else ():
                assert op
                cost = _Volume()
                for operand in dict.fromkeys(zip(op.inputs, strategy.operands, strict=True)):
                    cost = cost.plus((yield self._option(*operand)).cost)
                found.append(_Option(cost, strategy))
            self._options[value, wanted] = min(found, key=lambda option: option.cost)
        return self._options[value, wanted]

    def _sending(self, value: Value, wanted: TensorSpec) -> _Volume:
        if value.constant is not None or self._is_at_hand(value, wanted):
            return _Volume()
        if value not in self.producer_layouts:
            return _IMPOSSIBLE
        received = (
            lower_bound(self.producer_layouts[value], wanted).busiest + self.received_bytes[value]
        )
        return _Volume(received, value.size * value.dtype.itemsize, 1)

    def _is_at_hand(self, value: Value, wanted: TensorSpec) -> bool:
        source = self.sources.get(value)
        if source is None or source.process_mesh != wanted.process_mesh:
            return False
        return only_narrows(without_trivial_axes(source), wanted)

    def _split(
        self,
        target: TensorSpec,
        strategy_of: Callable[[Value, TensorSpec], Strategy | None],
        always_sends: bool = False,
    ) -> Split:
        """Build the arrival backwards from the result. A value gets a copy for each layout."""
        computes: list[Compute] = []
        at_hand: dict[Value, None] = {}
        sent: dict[Value, tuple[Value, TensorSpec]] = {}

        copies: dict[tuple[Value, TensorSpec], Value] = {}

        def arrived(value: Value, wanted: TensorSpec) -> Recursion[Value]:
            if (strategy := strategy_of(value, wanted)) is not None:
                op = self.makers[value]
                pairs = [*zip(op.inputs, strategy.operands, strict=True)]
                for pair in pairs:
                    if pair not in copies:
                        copies[pair] = yield arrived(*pair)
                operands = tuple(copies[pair] for pair in pairs)
                copy = attrs.evolve(
                    op, inputs=operands, outputs=tuple(map(attrs.evolve, op.outputs))
                )
                computes.append(Compute(copy, rule_for(copy), strategy))
                return copy.outputs[op.outputs.index(value)]
            if value.constant is not None:
                return value
            if self._is_at_hand(value, wanted) and not always_sends:
                at_hand[value] = None
                return value
            # What is sent as the result itself takes the very layout of the target.
            sent[new := attrs.evolve(value)] = value, target if value is result else wanted
            return new

        (result,), numbers = self.graph.outputs, {value: n for n, value in enumerate(self.sources)}
        made = without_stack(arrived(result, without_trivial_axes(target)))
        by_mesh = collections.defaultdict(list)
        for new, (value, _) in sent.items():
            by_mesh[self.producer_layouts[value].process_mesh].append(new)
        order = [new for group in by_mesh.values() for new in group]
        departures = [
            self._departure(mesh, [sent[new][0] for new in group], numbers)
            for mesh, group in by_mesh.items()
        ]
        inputs = {value: self.sources[value] for value in at_hand} | {
            new: sent[new][1] for new in order
        }
        reads = [
            *map(numbers.__getitem__, at_hand),
            *range(len(numbers), len(numbers) + len(order)),
        ]
        return Split(
            tuple(departures),
            tuple((self.producer_layouts[sent[new][0]], sent[new][1]) for new in order),
            self._side(reads, inputs, computes, [made], [target]),
        )

    def _departure(self, mesh: ProcessMesh, values: list[Value], numbers: dict[Value, int]) -> Side:
        computes = live_steps(self.computes[mesh], values, lambda compute: compute.op)
        needed = {*values, *(value for compute in computes for value in compute.op.inputs)}
        inputs = {value: spec for value, spec in self.sources.items() if value in needed}
        results = [self.producer_layouts[value] for value in values]
        return self._side([numbers[value] for value in inputs], inputs, computes, values, results)

    def _side(
        self,
        reads: Sequence[int],
        inputs: dict[Value, TensorSpec],
        computes: Sequence[Compute],
        outputs: Sequence[Value],
        results: Sequence[TensorSpec],
    ) -> Side:
        graph = Graph((*inputs,), tuple(compute.op for compute in computes), (*outputs,))
        given, made = ([*map(without_trivial_axes, specs)] for specs in (inputs.values(), results))
        schedule = scheduled(graph, given, computes, made, CostModel(self.options))
        return Side((*reads,), (*inputs.values(),), schedule, (*results,), self.options)


def local_strategies(op: Op, value: Value, wanted: TensorSpec) -> list[Strategy]:
    """Return the ways to run an op without Partial after which each device has its block of it."""
    number = op.outputs.index(value)
    seeds = ((len(op.inputs) + number, chains_of(wanted)),) if any(chains_of(wanted)) else ()
    found = strategies(rule_for(op), blank_of(op.inputs, op.outputs, wanted.process_mesh), seeds)
    return [
        strategy
        for strategy in found
        if not any(spec.geometry.partial_axes for spec in (*strategy.operands, *strategy.results))
        and only_narrows(strategy.results[number], wanted)
    ]
