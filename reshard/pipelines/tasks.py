"""A stage's graph with its layouts, cut into one schedule for each task."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np
from jax import lax

from reshard.ir.building import NOWHERE
from reshard.ir.graph import Graph, Op, Value
from reshard.ir.microbatches import is_microbatch_loop
from reshard.layout.spec import TensorSpec
from reshard.partitioner.memory.peak import Peak, peak_of
from reshard.partitioner.overlap.rewriting import on_blocks, row_of
from reshard.partitioner.overlap.timing import time_of
from reshard.partitioner.schedule.laid_graph import LaidGraph, along
from reshard.partitioner.schedule.regather import Retention
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import Copy
from reshard.pipelines.dividing.stage_graphs import Message, StageGraph, TaskKey
from reshard.pipelines.schedules import TaskKind
from reshard.rules.strategies import whole

_FIRST = TaskKey(TaskKind.BEFORE, 0)


class Held(NamedTuple):
    """An array that lies on a stage between two tasks. A carry goes by the loop's result."""

    value: Value
    spec: TensorSpec
    is_per_microbatch: bool = False


@attrs.frozen(eq=False)
class StageTask:
    """One program of a stage.

    Attributes:
        plain: Its schedule before any collectives were hidden.
        reads: Its arguments. If `takes_number`, that of the microbatch comes after them.
        donated: The numbers of those whose memory its results take over.
    """

    stage: int
    key: TaskKey
    schedule: Schedule
    plain: Schedule
    reads: Sequence[Held]
    writes: Sequence[Held]
    donated: tuple[int, ...]
    takes_number: bool

    @functools.cached_property
    def peak(self) -> Peak:
        return peak_of(self.schedule, self.donated)

    @functools.cached_property
    def seconds(self) -> float:
        return time_of(self.schedule).seconds


class StageTasks(NamedTuple):
    """The tasks of one stage in order, and the arrays that enter and leave it."""

    tasks: Mapping[TaskKey, StageTask]
    arguments: Mapping[int, Held]
    results: Mapping[int, Held]
    received: Mapping[Message, Held]
    sent: Mapping[Message, Held]


def tasks_of_stage(
    stage: StageGraph,
    laid: LaidGraph,
    retention: Retention,
    kept: Collection[Value],
    donated: Collection[int],
) -> StageTasks:
    """Return the tasks of a stage. `donated` has the numbers of some of the step's arguments."""
    return _Cutter(stage, laid, retention, kept).cut(donated)


class _Cutter:
    """Builds the tasks from the last to the first, so that each knows what is wanted of it."""

    def __init__(
        self, stage: StageGraph, laid: LaidGraph, retention: Retention, kept: Collection[Value]
    ) -> None:
        self._stage, self._laid, self._retention, self._kept = stage, laid, retention, kept
        graph = laid.graph
        self._loop = loop = next(filter(is_microbatch_loop, graph.ops), None)
        self._body = loop.bodies[0] if loop else Graph((), (), ())
        self._ops: dict[TaskKey, list[Op]] = collections.defaultdict(list)
        place = graph.ops.index(loop) if loop else 0
        for ops in graph.ops[:place], self._body.ops, graph.ops[place + bool(loop) :]:
            self._share_out(ops)
        self._makers = {v: key for key, ops in self._ops.items() for op in ops for v in op.outputs}
        self._wanted: dict[TaskKey, dict[Held, Copy]] = collections.defaultdict(dict)
        rounds = (key.number for key in self._ops if key.kind is TaskKind.BEFORE)
        arrivals = (
            m.sender.number + 1
            for m in stage.received
            if m.sender and m.sender.kind is TaskKind.BEFORE
        )
        self._before_loop = TaskKey(TaskKind.BEFORE, max([0, *rounds, *arrivals]))
        self._inputs = {value: Held(value, laid.layout_of(value)) for value in graph.inputs}
        self._stacks: dict[Value, Value] = {}
        self._carries: dict[Value, tuple[Held, TaskKey]] = {}
        self._received: dict[Message, Held] = {}
        for message, value in zip(
            stage.received, graph.inputs[len(stage.arguments) :], strict=True
        ):
            spec = along(message.value, laid.layout_of(value))
            held = Held(message.value, spec, message.is_in_loop)
            self._received[message] = self._inputs[message.value] = held
        if loop:
            self._add_loop(loop)

    def _share_out(self, ops: Sequence[Op]) -> None:
        """An op that a rewrite has added belongs to the task of the op that follows it."""
        known = [
            next((self._stage.tasks[v] for v in op.outputs if v in self._stage.tasks), None)
            for op in ops
        ]
        key = next(filter(None, known[::-1]), None) or max(
            self._stage.tasks.values(), key=TaskKey.order, default=_FIRST
        )
        keys = [key := own or key for own in known[::-1]]
        for op, key in zip(ops, keys[::-1], strict=True):
            self._ops[key].append(op)

    def _add_loop(self, loop: Op) -> None:
        body, count = self._body, loop.carried
        rows = zip(body.inputs[count:], loop.inputs[count:], strict=True)
        self._stacks = {row: stack for row, stack in rows if row not in self._inputs}
        for first, old, new, last in zip(
            loop.inputs[:count], body.inputs, body.outputs, loop.outputs, strict=False
        ):
            held, owner = Held(last, self._laid.layout_of(old)), self._stage.carried_by[last]
            self._carries[old], self._inputs[last] = (held, owner), held
            self._wanted[self._before_loop][held] = first, held.spec
            self._wanted[owner][held] = new, held.spec

    def cut(self, donated: Collection[int]) -> StageTasks:
        stage, graph, count = self._stage, self._laid.graph, len(self._stage.results)
        ends = [*zip(graph.outputs, self._laid.ends, strict=True)]
        results = {
            n: self._from(key, Held(*end))
            for (n, key), end in zip(stage.results, ends, strict=False)
        }
        sent = {}
        for message, (_, spec) in zip(stage.sent, ends[count:], strict=True):
            held = Held(message.value, along(message.value, spec), message.is_in_loop)
            sent[message] = self._from(message.sender or _FIRST, held)
        arguments = {
            n: self._inputs[v] for n, v in zip(stage.arguments, graph.inputs, strict=False)
        }
        needed = {*results.values(), *(held for n, held in arguments.items() if n not in donated)}
        tasks: dict[TaskKey, StageTask] = {}
        while keys := (self._ops.keys() | self._wanted.keys()) - tasks.keys():
            key = max(keys, key=TaskKey.order)
            tasks[key] = self._task(key, needed)
            needed.update(tasks[key].reads)
        return StageTasks(dict([*tasks.items()][::-1]), arguments, results, self._received, sent)

    def _from(self, key: TaskKey, held: Held) -> Held:
        """Have a task write an array, unless it is there as it is."""
        if self._inputs.get(held.value) != held:
            self._wanted[key][held] = held.value, held.spec
        return held

    def _task(self, key: TaskKey, needed_later: Collection[Held]) -> StageTask:
        laid, ops, wanted = self._laid.copy(), self._ops[key], self._wanted[key]
        made = {value for op in ops for value in op.outputs}
        read = (*(value for op in ops for value in op.reads), *(v for v, _ in wanted.values()))
        taken: dict[Value, Held] = {}
        number, first_ops = Value((), np.dtype(np.int32)), list[Op]()
        for value in dict.fromkeys(v for v in read if v not in made and v.constant is None):
            if stack := self._stacks.get(value):
                spec = along(stack, laid.layout_of(value))
                taken[stack] = self._from(self._before_loop, Held(stack, spec))
                operands = [(stack, spec), (number, whole(number, laid.mesh))]
                row = on_blocks(
                    lax.dynamic_slice_p,
                    row_of,
                    operands,
                    (value, laid.layout_of(value)),
                    ops[0] if ops else NOWHERE,
                )
                first_ops.append(row.op)
                laid.computes[row.op] = row
            elif held := self._source_of(value, key):
                taken[value] = held
        laid.layouts.update((value, held.spec) for value, held in taken.items())
        inputs = (*taken, *[number] * bool(first_ops))
        graph = Graph(inputs, (*first_ops, *ops), tuple(value for value, _ in wanted.values()))
        laid = attrs.evolve(laid, graph=graph, ends=[spec for _, spec in wanted.values()])
        schedule = laid.schedule(self._retention, self._kept)
        # What is the same for all microbatches is brought into its layouts once, before the loop.
        free = [self._from(self._before_loop, Held(*copy)) for copy in schedule.free]
        starts = (*schedule.inputs[: len(taken)], *schedule.free, *schedule.inputs[len(taken) :])
        schedule = attrs.evolve(schedule, inputs=starts, free={})
        reads, writes = [*taken.values(), *free], [*wanted]
        if key.is_in_loop:
            donated = tuple(n for n, held in enumerate(reads) if held in wanted)
        else:
            is_last = key.kind is TaskKind.AFTER
            spent = [n for n, held in enumerate(reads) if is_last and held not in needed_later]
            donated = (*_with_heirs(spent, reads, writes),)
        return StageTask(
            self._stage.number, key, schedule, schedule, reads, writes, donated, bool(first_ops)
        )

    def _source_of(self, value: Value, key: TaskKey) -> Held | None:
        """Return the array that a task reads a value from, unless that is left to its schedule."""
        if value in self._carries:
            held, owner = self._carries[value]
            return held if owner == key else self._from(owner, Held(value, held.spec, True))
        maker = self._makers.get(value)
        is_outside = not maker.is_in_loop if maker else not self._inputs[value].is_per_microbatch
        if key.is_in_loop and is_outside and self._retention is not Retention.BRIEFLY:
            return None
        if maker is None:
            return self._inputs[value]
        return self._from(maker, Held(value, self._laid.stored_as(value), maker.is_in_loop))


def _with_heirs(
    spent: Sequence[int], reads: Sequence[Held], writes: Sequence[Held]
) -> Iterator[int]:
    """Yield those of some arguments for which there is a result of the same type and layout."""
    heirs = collections.Counter(held.spec for held in writes if not held.value.is_opaque)
    for number in spent:
        if heirs[reads[number].spec] and not reads[number].value.is_opaque:
            heirs[reads[number].spec] -= 1
            yield number
