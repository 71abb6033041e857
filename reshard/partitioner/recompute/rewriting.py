"""A graph whose backward pass computes some values again, or fetches them from host memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
from jax import lax

from reshard.ir.dead_code import pruned
from reshard.ir.graph import Graph, Op, Value
from reshard.ir.markers import RECOMPUTED
from reshard.ir.offloading import transfer
from reshard.partitioner.problem.work import is_matmul, is_reduction
from reshard.partitioner.recompute.segments import can_be_repeated, loop_pairs
from reshard.partitioner.schedule.laid_graph import LaidGraph

_LEAST_SHRINKING = 8
"""A larger gradient has a collective that is worth hiding, and that holds it in its place."""


class Recomputation(NamedTuple):
    """Any choice of these leaves the results as they are.

    Attributes:
        groups: The ops that are recomputed together, each named by its first result.
        offloaded: The residuals that wait in host memory.
    """

    groups: tuple[tuple[Value, ...], ...] = ()
    offloaded: frozenset[Value] = frozenset()


def recomputing(laid: LaidGraph, choice: Recomputation) -> LaidGraph:
    if not choice.groups and not choice.offloaded:
        return laid
    new = laid.copy()
    groups = {value: number for number, group in enumerate(choice.groups) for value in group}
    return attrs.evolve(new, graph=_Rewriter(new, groups, choice.offloaded).graph(laid.graph))


@attrs.frozen
class _Rewriter:
    laid: LaidGraph
    groups: Mapping[Value, int]
    offloaded: frozenset[Value]

    def graph(self, graph: Graph) -> Graph:
        ops = {
            op: attrs.evolve(op, bodies=tuple(map(self.graph, op.bodies)))
            if op.bodies and not op.is_backward
            else op
            for op in graph.ops
        }
        for forward, backward, rows in loop_pairs(graph.ops):
            ops[forward], ops[backward] = self._loops(ops[forward], ops[backward], rows)
        if not any(op.is_backward for op in ops):
            return attrs.evolve(graph, ops=(*ops.values(),))
        straight = _Straight(self, [*ops.values()])
        return pruned(attrs.evolve(graph, ops=(*straight.rewritten(),)))

    def chosen(self, ops: Sequence[Op]) -> dict[Value, Op]:
        """Return the values that are recomputed, with the ops that make them."""
        found = (op for op in ops if op.outputs and op.outputs[0] in self.groups)
        return {v: op for op in found if can_be_repeated(op) for v in op.outputs}

    def clones(
        self, value: Value, chosen: Mapping[Value, Op], names: dict[Value, Value]
    ) -> Iterator[Op]:
        """Yield the ops that make a value again. `names` has all else that they read."""
        waiting = [value]
        while waiting:
            if waiting[-1] in names:
                waiting.pop()
            elif lacking := [
                v for v in chosen[waiting[-1]].reads if v in chosen and v not in names
            ]:
                waiting += lacking[::-1]
            else:
                op = chosen[waiting.pop()]
                scope = op.source_info.name_stack.extend(RECOMPUTED)
                yield self.laid.cloned(op, names, op.source_info.replace(name_stack=scope))

    def moved(self, value: Value, near: Op) -> Op:
        """Return the op that takes a value to host memory, or back."""
        laid = self.laid
        new = laid.new_value(value, laid.stored_as(value), is_offloaded=not value.is_offloaded)
        return transfer(value, new, near.source_info)

    def _loops(self, forward: Op, backward: Op, rows: Mapping[int, Value]) -> tuple[Op, Op]:
        """Return two scans with other stacks. Those that nothing reads are pruned later."""
        laid, (body,), (back,) = self.laid, forward.bodies, backward.bodies
        chosen, made = self.chosen(body.ops), {v for op in body.ops for v in op.outputs}
        dropped = {back.inputs[n]: v for n, v in rows.items() if v in chosen or v in self.offloaded}
        if not dropped:
            return forward, backward
        names = {v: back.inputs[n] for n, v in rows.items() if back.inputs[n] not in dropped}
        given = dict([*zip(body.inputs, forward.inputs, strict=True)][forward.carried :])
        rows_of = dict([*zip(backward.inputs, back.inputs, strict=True)][backward.carried :])
        sending, fetching = list[Op](), list[Op]()
        stacked: dict[Value, Value] = {}
        taken: dict[Value, Value] = {}
        for value in dict.fromkeys([*dropped.values(), *_operands(chosen)]):
            if value in names or value in chosen or not (value in made or value in body.inputs):
                continue
            kept, layout = value, laid.stored_as(value)
            if value in self.offloaded and value not in given:
                sending.append(self.moved(value, forward))
                (kept,) = sending[-1].outputs
            if (stack := given.get(value)) is None:
                stack = laid.new_value(kept, layout, shape=(forward.turns, *value.shape))
                stacked[stack] = kept
            if (row := rows_of.get(stack)) is None:
                taken[row := laid.new_value(kept, layout)] = stack
            names[value] = row
            if kept is not value:
                fetching.append(self.moved(row, backward))
                (names[value],) = fetching[-1].outputs

        def restored(values: Sequence[Value]) -> Iterator[Op]:
            for value in filter(dropped.__contains__, values):
                yield from self.clones(dropped[value], chosen, names)
                renames[value] = names[dropped[value]]

        renames: dict[Value, Value] = {}
        ops = [*fetching]
        for op in back.ops:
            ops += [*restored(op.reads)]
            ops.append(laid.renamed(op, renames))
        ops += restored(back.outputs)
        ends = tuple(renames.get(value, value) for value in back.outputs)
        body = Graph(body.inputs, (*body.ops, *sending), (*body.outputs, *stacked.values()))
        return (
            attrs.evolve(forward, outputs=(*forward.outputs, *stacked), bodies=(body,)),
            attrs.evolve(
                backward,
                inputs=(*backward.inputs, *taken.values()),
                bodies=(Graph((*back.inputs, *taken), (*ops,), ends),),
            ),
        )


def _operands(chosen: Mapping[Value, Op]) -> list[Value]:
    """Return what some ops read from others."""
    read = (v for op in chosen.values() for v in op.reads if v not in chosen and v.constant is None)
    return [*dict.fromkeys(read)]


class _Straight:
    """Recomputes each group just before the first op of the backward pass that needs it.

    What the group reads passes a barrier together with a gradient. Or else XLA would merge the ops
    with their first run, or run them early.

    On an accelerator, XLA also puts off whatever nothing waits for: the gradient of a weight, or a
    copy to the host. All that those read would stay in memory, so they pass the next barrier too.
    """

    def __init__(self, rewriter: _Rewriter, ops: Sequence[Op]) -> None:
        self._rewriter, self._laid, self._ops = rewriter, rewriter.laid, ops
        self._chosen = rewriter.chosen([op for op in ops if not op.is_backward])
        self._groups: dict[int, dict[Value, Op]] = {}
        for value, op in self._chosen.items():
            self._groups.setdefault(rewriter.groups[op.outputs[0]], {})[value] = op
        self._made: set[Value] = set()
        self._of_groups: dict[int, tuple[dict[Value, Op], dict[Value, Value]]] = {}
        """For each group that has started: its ops, and the names of what they read and make."""
        self._names: dict[Value, Value] = {}
        """What the backward pass reads in place of a value."""
        self._on_host: dict[Value, Value] = {}
        self._last_reads = {v: n for n, op in enumerate(ops) if op.is_backward for v in op.reads}
        self._gradients: list[Value] = []
        self._depths: dict[Value, int] = {}
        """The length of the longest chain of backward ops that leads to each value."""
        is_eager = self._laid.cost_model.options.machine.backend.runs_breadth_first
        self._side_ops = set() if is_eager or not self._chosen else _side_ops(self._laid, ops)
        self._due: dict[Value, Value] = {}
        """The values that the next barrier is to write, each with what it is to read for that."""
        self._delayed: list[Op] = []
        """The ops that read those, and so come after that barrier."""
        self._unwritten: set[Value] = set()

    def rewritten(self) -> Iterator[Op]:
        sent: list[Value] = []
        for place, op in enumerate(self._ops):
            if op.is_backward:
                for value in op.reads:
                    yield from self._restored(value, place)
                yield from self._backward(op)
                continue
            yield from self._barrier([], op)
            offloaded = [*filter(self._rewriter.offloaded.__contains__, op.outputs)]
            if offloaded and sent and not op.bodies:
                yield self._before_barrier(op)
                yield from self._barrier(sent, op)
                sent = []
            else:
                yield op
            self._made.update(op.outputs)
            for value in offloaded:
                yield (sending := self._rewriter.moved(value, op))
                (self._on_host[value],) = sending.outputs
                sent += sending.outputs
        yield from self._barrier([], self._ops[-1])

    def _backward(self, op: Op) -> Iterator[Op]:
        if op.has_effects:
            yield from self._barrier([], op)
        renamed = self._laid.renamed(op, self._names)
        depth = 1 + max((self._depths.get(value, 0) for value in op.reads), default=0)
        self._depths.update(dict.fromkeys(op.outputs, depth))
        if not self._unwritten.isdisjoint(op.reads):
            self._delayed.append(renamed)
            self._unwritten.update(op.outputs)
        elif op in self._side_ops:
            yield self._before_barrier(renamed)
        else:
            yield renamed
            self._gradients += (value for value in op.outputs if value.is_inexact and value.size)

    def _before_barrier(self, op: Op) -> Op:
        """Return an op with new results, which the next barrier turns into its own."""
        new = self._laid.cloned(op, {})
        self._due.update(zip(op.outputs, new.outputs, strict=True))
        self._unwritten.update(op.outputs)
        return new

    def _restored(self, value: Value, place: int) -> Iterator[Op]:
        if value not in self._chosen:
            yield from self._fetched(value, place)
            return
        number = self._rewriter.groups[self._chosen[value].outputs[0]]
        if value not in self._of_groups.get(number, ((), {}))[0]:
            # Some ops of a group may come only after a part of the backward pass.
            group = {v: op for v, op in self._groups[number].items() if v in self._made}
            operands = _operands(group)
            for operand in operands:
                yield from self._fetched(operand, place)
            if operands:
                yield from self._barrier([*operands, *self._anchor(place)], self._ops[place])
            self._of_groups[number] = group, {v: self._names[v] for v in operands}
        group, names = self._of_groups[number]
        yield from self._rewriter.clones(value, group, names)
        self._names[value] = names[value]

    def _fetched(self, value: Value, place: int) -> Iterator[Op]:
        if (on_host := self._on_host.pop(value, None)) is not None:
            yield from self._barrier([on_host, *self._anchor(place)], self._ops[place])
            yield (fetching := self._rewriter.moved(self._names[on_host], self._ops[place]))
            (self._names[value],) = fetching.outputs

    def _anchor(self, place: int) -> list[Value]:
        """Return the gradient that is ready last, of those that are still to be read.

        The newest would not do. It may be the zeros of a `where`, which wait for nothing.
        """
        self._gradients = [v for v in self._gradients if self._last_reads.get(v, -1) >= place]
        return sorted(self._gradients, key=self._depths.__getitem__)[-1:]

    def _barrier(self, values: Sequence[Value], near: Op) -> Iterator[Op]:
        """Yield a barrier for some values and those that are due, and the ops that wait for it."""
        laid, values = self._laid, [*dict.fromkeys(values)]
        if not values and not self._due:
            return
        inputs = (*(self._names.get(value, value) for value in values), *self._due.values())
        outputs = [laid.new_value(value, laid.stored_as(value)) for value in values]
        self._names.update(zip(values, outputs, strict=True))
        yield Op(lax.optimization_barrier_p, {}, inputs, (*outputs, *self._due), near.source_info)
        yield from self._delayed
        self._due, self._delayed, self._unwritten = {}, [], set()


def _side_ops(laid: LaidGraph, ops: Sequence[Op]) -> set[Op]:
    """Return the backward ops that sum much up into little, and that no matmul waits for."""
    found, awaited = set[Op](), set[Value]()
    for op in reversed([op for op in ops if op.is_backward]):
        if op.bodies or not awaited.isdisjoint(op.outputs):
            awaited.update(op.reads)
            continue
        compute = laid.compute(op)
        if is_heavy := is_matmul(op, compute.rule):
            awaited.update(op.reads)
        if is_heavy or is_reduction(op):
            read, made = (sum(spec.block_bytes for spec in side) for side in compute.strategy)
            found.update([op] if made * _LEAST_SHRINKING <= read else [])
    return found
