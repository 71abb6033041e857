"""`StageGraph`: all that one stage runs, as one graph whose ops each belong to a task.

It has its own loop over microbatches, so that the partitioner can lay the stage out as a whole.
What the stage receives in each turn is a row of an input, and what it sends is a row of an output.
Those stacks never exist.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import jax

from reshard.ir.building import NOWHERE, cloned, emit, producers_first, renamed, stack_of
from reshard.ir.graph import CARRIED, Graph, Op, Value
from reshard.pipelines.dividing.homes import Homes
from reshard.pipelines.dividing.phases import Phase, Phases
from reshard.pipelines.schedules import TaskKind


class TaskKey(NamedTuple):
    """A task of one stage. Its number is its chunk, or outside the loop its round."""

    kind: TaskKind
    number: int

    @property
    def is_in_loop(self) -> bool:
        return self.kind not in (TaskKind.BEFORE, TaskKind.AFTER)

    def order(self) -> tuple[int, ...]:
        if self.is_in_loop:
            return 1, *Phase(*self).order()
        return 2 * (self.kind is TaskKind.AFTER), self.number

    def __str__(self) -> str:
        return f"{self.kind.value} {self.number}"


@attrs.frozen(eq=False)
class Message:
    """A value that one stage sends to another, once or for each microbatch.

    Attributes:
        sender: The task after which it is there. An argument has none.
        near: The op that needs it.
    """

    value: Value
    source: int
    target: int
    sender: TaskKey | None
    near: Op

    @property
    def is_in_loop(self) -> bool:
        return self.sender is not None and self.sender.is_in_loop


@attrs.frozen(eq=False)
class StageGraph:
    """One stage.

    Attributes:
        arguments, received: What the graph's inputs are, in this order. An argument has its number.
        results, sent: The same for its outputs. A result has its number and its task.
        tasks: The task that makes each value.
        carried_by: For each result of the loop, the task that carries it from turn to turn.
    """

    number: int
    graph: Graph
    arguments: Sequence[int]
    received: Sequence[Message]
    results: Sequence[tuple[int, TaskKey]]
    sent: Sequence[Message]
    tasks: dict[Value, TaskKey]
    carried_by: dict[Value, TaskKey]


class _Stage:
    """What has been collected for one stage so far."""

    def __init__(self) -> None:
        self.ops: dict[TaskKey, list[Op]] = collections.defaultdict(list)
        self.there: dict[Value, TaskKey | None] = {}
        """The values that it has, each with the first task that can read it."""
        self.received: dict[Message, Value] = {}
        self.sent: dict[Message, Value] = {}
        self.results: dict[int, tuple[Value, TaskKey]] = {}
        self.carries: dict[int, TaskKey] = {}
        self.rows: dict[int, None] = {}


class StageGraphs:
    """Collects for each stage what it needs, starting from the loop and from the results.

    Args:
        arguments: For each stage, the arguments that lie there, by their numbers.
    """

    def __init__(
        self, arguments: Sequence[dict[int, Value]], homes: Homes, loop: Op, phases: Phases
    ) -> None:
        self._arguments, self._homes, self._loop, self._phases = arguments, homes, loop, phases
        self._stages = [_Stage() for _ in arguments]
        self._body = loop.bodies[0]
        self._numbers = {value: number for number, value in enumerate(self._body.inputs)}
        for stage, own in zip(self._stages, arguments, strict=True):
            stage.there.update(dict.fromkeys(own.values()))
        self._owners = owners_of_carries(loop, phases)
        by_phase: dict[Phase, list[Op]] = {Phase(TaskKind.FORWARD, 0): []}
        for op in self._body.ops:
            if phase := phases.of.get(op):
                by_phase.setdefault(phase, []).append(op)
        self._first_tasks: dict[int, TaskKey] = {}
        for phase in sorted(by_phase, key=Phase.order):
            self._add_phase(phase, by_phase[phase])

    def _add_phase(self, phase: Phase, ops: Sequence[Op]) -> None:
        number, task = self._phases.stage_of(phase), TaskKey(*phase)
        stage, names = self._stages[number], dict[Value, Value]()
        self._first_tasks.setdefault(number, task)
        for op in ops:
            for value in op.reads:
                self._provide_inside(value, number, task, names, op)
            self._append(stage, task, renamed(op, names))
        for carry, owner in enumerate(self._owners):
            # A carry that needs no activation, such as a count, ends up on the first stage.
            if (owner or Phase(TaskKind.FORWARD, 0)) == phase:
                self._carry(carry, number, task, self._loop)

    def _provide_inside(
        self, value: Value, number: int, task: TaskKey, names: dict[Value, Value], near: Op
    ) -> None:
        """Have a value there for a task of the loop.

        Each task makes its own copy, under `names`, of what is the same for all microbatches. Or
        else a cast weight would be kept for each microbatch in flight.
        """
        stage, phases = self._stages[number], self._phases

        def floating(one: Value) -> Op | None:
            return None if one in phases.made_in else phases.producers.get(one)

        for op in producers_first(value, floating, lambda v: v in stage.there or v in names):
            for operand in op.reads:
                if not floating(operand):
                    self._provide_inside(operand, number, task, names, op)
            is_varying = op.outputs[0] in phases.varying
            if op.outputs[0] not in stage.there:  # A carry that it reads may have brought it along.
                self._append(stage, task, renamed(op, names) if is_varying else cloned(op, names))
        if value.constant is not None or value in stage.there or value in names:
            return
        if phase := phases.made_in.get(value):
            self._send(Message(value, phases.stage_of(phase), number, TaskKey(*phase), near), task)
        elif value not in self._numbers:
            self._provide(value, number, TaskKind.BEFORE, near)
        elif (index := self._numbers[value]) >= self._loop.carried:
            stage.rows[index], stage.there[value] = None, task
            self._provide(self._loop.inputs[index], number, TaskKind.BEFORE, near)
        elif (owner := self._owners[index]) is None:
            self._carry(index, number, self._first_tasks[number], near)
        elif phases.stage_of(owner) == number and owner.order() <= Phase(*task).order():
            self._carry(index, number, TaskKey(*owner), near)
        else:
            raise ValueError(
                f"At {near.source}, a microbatch reads state that a later part of the model "
                "changes in the one before. In a pipeline, that one has not got so far yet."
            )

    def _carry(self, index: int, number: int, task: TaskKey, near: Op) -> None:
        stage, (old, new) = (
            self._stages[number],
            (self._body.inputs[index], self._body.outputs[index]),
        )
        if index not in stage.carries:
            stage.carries[index] = stage.there[old] = task
            self._provide(self._loop.inputs[index], number, TaskKind.BEFORE, near)
            names: dict[Value, Value] = {}
            if self._owners[index] is None:
                self._provide_inside(new, number, task, names, near)
            if new in names:
                self._append(
                    stage, task, attrs.evolve(NOWHERE, inputs=(names[new],), outputs=(new,))
                )

    def _provide(self, value: Value, number: int, kind: TaskKind, near: Op) -> TaskKey:
        """Have a value from around the loop on a stage. Return the first task that has it."""
        homes, waiting = self._homes, [(value, number, near)]
        while waiting:
            one, at, reader = waiting[-1]
            stage, home, op = self._stages[at], homes.of.get(one, at), homes.producers.get(one)
            if one.constant is not None or one in stage.there:
                waiting.pop()
            elif home != at and one not in self._stages[home].there:
                waiting.append((one, home, reader))
            elif home != at:
                sender = self._stages[home].there[one]
                turn = sender.number + 1 if sender and sender.kind is kind else 0
                self._send(Message(one, home, at, sender, reader), TaskKey(kind, turn))
            elif op is None:
                stage.there[one] = TaskKey(TaskKind.AFTER, 0)  # The loop makes it.
            elif lacking := [v for v in op.reads if v.constant is None and v not in stage.there]:
                waiting += ((v, at, op) for v in lacking[::-1])
            else:
                self._append(stage, self._first_with(stage, op.reads, kind), op)
        return self._first_with(self._stages[number], [value], kind)

    def _first_with(self, stage: _Stage, values: Sequence[Value], kind: TaskKind) -> TaskKey:
        tasks = (stage.there.get(value) for value in values)
        return TaskKey(kind, max((t.number for t in tasks if t and t.kind is kind), default=0))

    def _append(self, stage: _Stage, task: TaskKey, op: Op) -> None:
        stage.ops[task].append(op)
        stage.there.update(dict.fromkeys(op.outputs, task))

    def _send(self, message: Message, receiver: TaskKey) -> None:
        source, target = self._stages[message.source], self._stages[message.target]
        sent = taken = value = message.value
        if value.is_opaque:  # Keys travel as their integers.
            task = message.sender or TaskKey(TaskKind.BEFORE, 0)
            ops: list[Op] = []
            sent = taken = emit(ops, message.near, jax.random.key_data, value)
            for op in ops:
                self._append(source, task, op)
            message, impl = attrs.evolve(message, value=sent, sender=task), key_impl_of(value.dtype)
            ops = []
            wrapped = emit(
                ops, message.near, lambda x: jax.random.wrap_key_data(x, impl=impl), taken
            )
            for op in (*ops, attrs.evolve(NOWHERE, inputs=(wrapped,), outputs=(value,))):
                self._append(target, receiver, op)
        source.sent[message], target.received[message] = sent, taken
        target.there[taken] = receiver

    def add_effect(self, op: Op, number: int) -> None:
        if op not in {one for ops in self._stages[number].ops.values() for one in ops}:
            for value in op.reads:
                self._provide(value, number, TaskKind.AFTER, op)
            stage = self._stages[number]
            self._append(stage, self._first_with(stage, op.reads, TaskKind.AFTER), op)

    def add_result(
        self, result: int, value: Value, number: int, pin: Callable[[Value], Op]
    ) -> None:
        """Have a stage return a value, as the output of the op that `pin` gives."""
        task = self._provide(
            value, number, TaskKind.AFTER, self._homes.producers.get(value, NOWHERE)
        )
        self._append(stage := self._stages[number], task, op := pin(value))
        stage.results[result] = op.outputs[0], task

    def graphs(self) -> Iterator[StageGraph]:
        return map(self._graph, range(len(self._stages)))

    def _graph(self, number: int) -> StageGraph:
        stage, loop, body = self._stages[number], self._loop, self._body
        keys = sorted(stage.ops, key=TaskKey.order)
        before, inside, after = (
            [op for key in keys if key.order()[0] == part for op in stage.ops[key]]
            for part in range(3)
        )
        received, sent = (
            {m: stack_of(v, loop.turns) if m.is_in_loop else v for m, v in side.items()}
            for side in (stage.received, stage.sent)
        )
        coming, going = ([m for m in side if m.is_in_loop] for side in (received, sent))
        numbers = [*stage.carries, *stage.rows]
        turn = Graph(
            (*(body.inputs[n] for n in numbers), *(m.value for m in coming)),
            (*inside,),
            (*(body.outputs[n] for n in stage.carries), *(m.value for m in going)),
        )
        lasts = {n: loop.outputs[n] for n in stage.carries}
        lasts = {n: v if self._homes.of[v] == number else attrs.evolve(v) for n, v in lasts.items()}
        own = attrs.evolve(
            loop,
            params=loop.params | {CARRIED: len(stage.carries)},
            inputs=(*(loop.inputs[n] for n in numbers), *map(received.__getitem__, coming)),
            outputs=(*lasts.values(), *map(sent.__getitem__, going)),
            bodies=(turn,),
            has_effects=any(op.has_effects for op in inside),
        )
        ops = [*before, *[own] * bool(turn.outputs or inside), *after]
        arguments = self._arguments[number]
        outputs = (*(value for value, _ in stage.results.values()), *sent.values())
        return StageGraph(
            number,
            Graph((*arguments.values(), *received.values()), (*ops,), outputs),
            [*arguments],
            [*received],
            [(result, task) for result, (_, task) in stage.results.items()],
            [*sent],
            {value: key for key in keys for op in stage.ops[key] for value in op.outputs},
            {lasts[n]: task for n, task in stage.carries.items()},
        )


def owners_of_carries(loop: Op, phases: Phases) -> list[Phase | None]:
    """Return the phase that makes each carry, or None for one that each stage can make itself."""
    return [phases.made_in.get(value) for value in loop.bodies[0].outputs]


def key_impl_of(dtype: Any) -> Any:
    found = []
    jax.eval_shape(
        lambda key: found.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), dtype)
    )
    return found[0]
