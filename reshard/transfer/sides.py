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

from reshard.layout.bound import lower_bound
from reshard.layout.changes import with_axis_split, without_trivial_axes
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.options import Options
from reshard.propagation.choosing import Chooser
from reshard.propagation.factors import chains_of
from reshard.propagation.graph import Graph, Op, Value
from reshard.propagation.memory.bound import most_scratch
from reshard.propagation.preparing import prepared
from reshard.propagation.problem.prices import Prices, only_narrows
from reshard.propagation.rule import Strategy
from reshard.propagation.rules.registry import rule_for
from reshard.propagation.schedule.schedule import Schedule, scheduled
from reshard.propagation.schedule.steps import Compute, communicates
from reshard.propagation.strategies import blank_of, strategies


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


class _Cost(NamedTuple):
    received: int = 0
    sent: int = 0
    """The size of the values. A head that several devices need is best repeated by those."""
    tensors: int = 0

    def plus(self, other: _Cost) -> _Cost:
        return _Cost(*(a + b for a, b in zip(self, other, strict=True)))


class _Choice(NamedTuple):
    """How a value gets to the target's mesh: by an op there, or else by being sent."""

    cost: _Cost
    strategy: Strategy | None = None


_IMPOSSIBLE = _Cost(1 << 80)


class Splitter:
    """Splits one expression, whose inputs lie as `sources` say."""

    def __init__(
        self, graph: Graph, sources: Sequence[TensorSpec], target: TensorSpec, options: Options
    ) -> None:
        self.graph, self.target = prepared(graph, target.process_mesh, []), target
        self.options = attrs.evolve(options, max_scratch_bytes=None)
        self.sources = dict(zip(graph.inputs, sources, strict=True))
        self.makers = {value: op for op in self.graph.ops for value in op.outputs}
        self.homes = dict(self.sources)
        """The layout of each value that can be made on the mesh of its sources."""
        self.tolls: collections.Counter[Value] = collections.Counter()
        """The bytes that a device receives there in order to make it."""
        self.computes: dict[ProcessMesh, Sequence[Compute]] = {}
        for mesh in dict.fromkeys(spec.process_mesh for spec in sources):
            self._solve_on(mesh)
        self._choices: dict[tuple[Value, TensorSpec], _Choice] = {}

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
        self.computes[mesh], homes = schedule.computes, dict(schedule.inputs)
        for compute in schedule.computes:
            reads = {(v, spec) for v, spec in compute.reads if v in homes}
            toll = sum(self.tolls[v] + lower_bound(homes[v], spec).busiest for v, spec in reads)
            homes.update(compute.writes)
            for value, spec in compute.writes:
                if value in own and not value.is_opaque:
                    self.homes[value], self.tolls[value] = spec, toll

    def cheapest(self) -> Split:
        """Return the split that sends the fewest bytes."""
        (result,) = self.graph.outputs
        target = min(
            self._targets(),
            key=lambda spec: self._choice(result, without_trivial_axes(spec)).cost[:2],
        )
        return self._split(target, lambda value, spec: self._choice(value, spec).strategy)

    def sending_one(self) -> Split | None:
        """Return the split that sends a single value and only casts it after, if there is one."""
        value, casts = self.graph.outputs[0], set()
        while (op := self.makers.get(value)) and op.name == "convert_element_type":
            is_widening = op.inputs[0].dtype.itemsize <= value.dtype.itemsize
            is_reduced = (
                op.inputs[0] in self.homes and self.homes[op.inputs[0]].geometry.partial_axes
            )
            if self.target.geometry.partial_axes or not is_widening or is_reduced:
                break
            casts.add(value)
            value = op.inputs[0]
        if value not in self.homes:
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
            op.inputs[0] in self.homes and op.inputs[0].size < op.outputs[0].size for op in repeats
        ):
            for axis, length in enumerate(self.target.process_mesh.shape):
                for size in range(2, length):
                    if split := with_axis_split(self.target, axis, size):
                        yield split

    def _choice(self, value: Value, wanted: TensorSpec) -> _Choice:
        if (value, wanted) not in self._choices:
            choices = [_Choice(self._sending(value, wanted))]
            if op := self.makers.get(value):
                for strategy in _local_strategies(op, value, wanted):
                    cost = _Cost()
                    for operand, spec in dict.fromkeys(
                        zip(op.inputs, strategy.operands, strict=True)
                    ):
                        cost = cost.plus(self._choice(operand, spec).cost)
                    choices.append(_Choice(cost, strategy))
            self._choices[value, wanted] = min(choices, key=lambda choice: choice.cost)
        return self._choices[value, wanted]

    def _sending(self, value: Value, wanted: TensorSpec) -> _Cost:
        if value.constant is not None or self._is_at_hand(value, wanted):
            return _Cost()
        if value not in self.homes:
            return _IMPOSSIBLE
        received = lower_bound(self.homes[value], wanted).busiest + self.tolls[value]
        return _Cost(received, value.size * value.dtype.itemsize, 1)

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

        @functools.cache
        def arrived(value: Value, wanted: TensorSpec) -> Value:
            if (strategy := strategy_of(value, wanted)) is not None:
                op = self.makers[value]
                operands = tuple(map(arrived, op.inputs, strategy.operands))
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
        made = arrived(result, without_trivial_axes(target))
        by_mesh = collections.defaultdict(list)
        for new, (value, _) in sent.items():
            by_mesh[self.homes[value].process_mesh].append(new)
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
            tuple((self.homes[sent[new][0]], sent[new][1]) for new in order),
            self._side(reads, inputs, computes, [made], [target]),
        )

    def _departure(self, mesh: ProcessMesh, values: list[Value], numbers: dict[Value, int]) -> Side:
        needed, computes = set(values), []
        for compute in reversed(self.computes[mesh]):
            if needed.intersection(compute.op.outputs):
                needed.update(compute.op.inputs)
                computes.append(compute)
        inputs = {value: spec for value, spec in self.sources.items() if value in needed}
        results = [self.homes[value] for value in values]
        return self._side(
            [numbers[value] for value in inputs], inputs, computes[::-1], values, results
        )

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
        schedule = scheduled(graph, given, computes, made, Prices(self.options))
        return Side((*reads,), (*inputs.values(),), schedule, (*results,), self.options)


def _local_strategies(op: Op, value: Value, wanted: TensorSpec) -> list[Strategy]:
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
