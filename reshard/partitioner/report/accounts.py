"""From a partition to its explanation: every step is counted, as often as it runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard.functions.edges import Edge
from reshard.ir.graph import Op, Value
from reshard.ir.markers import pin_p
from reshard.partitioner.memory.kernels import Buffer
from reshard.partitioner.memory.peak import peak_of
from reshard.partitioner.meshes.boundary_moves import only_relabels
from reshard.partitioner.overlap.timing import Time, time_of, time_of_moves
from reshard.partitioner.partition import Partition
from reshard.partitioner.problem.work import calls_of, flops_of, is_matmul
from reshard.partitioner.report.explanation import (
    Explanation,
    InnerCollective,
    InsertedMove,
    LiveValue,
)
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import AFTER, Compute, ScheduledMove, communicates
from reshard.planner.waves import form_waves
from reshard.rules.rule import GIVEN_RULE


class Names(NamedTuple):
    """What the caller calls the arguments and the results, for messages."""

    arguments: Sequence[str] = ()
    results: Sequence[str] = ()
    argument_paths: Sequence[str] = ()
    """With dots, as `Rules` spell them."""
    result_paths: Sequence[str] = ()


def explained(partition: Partition, names: Names) -> Explanation:
    """Return the report of a program, and of the moves to its mesh and from it."""
    account, peak = _Account(partition, names), peak_of(partition.schedule, partition.donated)
    account.add_passage(partition.arrivals, "argument")
    account.add_schedule(partition.schedule, None, 1)
    account.add_passage(partition.departures, "result")
    time = time_of(partition.schedule).plus(account.passages)
    held = sorted((buffer for buffer in peak.held if buffer.size), key=lambda b: -b.size)
    return Explanation(
        moves=tuple(account.moves),
        local_moves=tuple(account.local_moves),
        collectives=tuple(account.collectives),
        replicated=tuple(account.replicated),
        inner_collectives=tuple(account.inner),
        arguments=tuple(zip(names.argument_paths, partition.arguments, strict=False)),
        peak_bytes=peak.size,
        live=tuple(map(account.live_value, held)),
        memory_bytes=partition.schedule.options.machine.memory_bytes,
        flops=account.flops,
        seconds=time.seconds,
        compute_seconds=time.computing,
    )


class _Account:
    def __init__(self, partition: Partition, names: Names) -> None:
        self._mesh = (partition.refinement or partition).mesh
        self._options = partition.schedule.options
        plain = partition.plain or partition.schedule
        self._names = _value_names(plain, names.argument_paths, names.result_paths)
        self._origins = dict(_origins(partition.schedule))
        self._names |= {new: self._names[v] for new, v in self._origins.items() if v in self._names}
        self._producers = dict(_producers(plain))
        self.moves: list[InsertedMove] = []
        self.local_moves: list[InsertedMove] = []
        self.inner: list[InnerCollective] = []
        self.collectives: list[str] = []
        self.replicated: dict[tuple[str, str], None] = {}
        self.flops, self.passages = 0, Time()

    def live_value(self, buffer: Buffer) -> LiveValue:
        name = self._names.get(buffer.value, "") if buffer.value else ""
        return LiveValue(name, buffer.op.source if buffer.op else "", buffer.spec, buffer.size)

    def add_passage(self, passage: Mapping[int, ScheduledMove], needed_by: str) -> None:
        real = [move for move in passage.values() if not only_relabels(move.source, move.target)]
        for move in real:
            plan, name = move.plan(self._options), self._names.get(move.value, "")
            inserted = InsertedMove("", needed_by, plan, 1, needed_by == "result", name)
            (self.moves if communicates(plan) else self.local_moves).append(inserted)
        self._add_collectives(real)
        self.passages = self.passages.plus(time_of_moves(real, self._options))

    def add_schedule(self, schedule: Schedule, around: Op | None, repeats: int) -> None:
        def described(move: ScheduledMove) -> InsertedMove:
            op = move.reader or around
            requested = op.primitive is pin_p if op else not move.value.ndim
            needed_by = "result" if op is None or op.params.get("is_result") else op.name
            origin = self._origins.get(move.value, move.value)
            op = self._producers.get(origin, op) if needed_by == "result" else op
            plan, name = move.plan(self._options), self._names.get(move.value, "")
            return InsertedMove(op.source if op else "", needed_by, plan, repeats, requested, name)

        for step in schedule.steps:
            if isinstance(step, Compute):
                self._add_compute(step, repeats)
            elif communicates(step[0].plan(self._options)):
                self.moves.extend(map(described, step))
                self._add_collectives(step)
            elif step[0].value.constant is None:
                self.local_moves.extend(map(described, step))

    def _add_compute(self, step: Compute, repeats: int) -> None:
        op, rule, at = step.op, step.rule, step.strategy
        if step.lacks_a_rule:
            self.replicated[op.name, op.source] = None
        self.flops += repeats * flops_of(op, rule, at)
        for call in calls_of(op, rule, at):
            times, axes = repeats * call.repeats, [self._mesh.dim_names[a] for a in call.axes]
            size, requested = times * call.received_bytes, GIVEN_RULE in op.params
            self.inner.append(
                InnerCollective(
                    op.source, op.name, call.collective, (*axes,), times, size, requested
                )
            )
            self.collectives.append(call.collective)
        for body in step.bodies:
            self.add_schedule(body, op, repeats * op.turns)

    def _add_collectives(self, together: Sequence[ScheduledMove]) -> None:
        options = self._options
        for _, wave in form_waves(
            [move.plan(options).route for move in together], options, in_one_program=True
        ):
            for stage in wave.stages:
                self.collectives += _collectives(stage.members[0][1])


def _origins(schedule: Schedule) -> Iterator[tuple[Value, Value]]:
    yield from schedule.origins.items()
    for compute in schedule.computes:
        for body in compute.bodies:
            yield from _origins(body)


def _producers(schedule: Schedule) -> Iterator[tuple[Value, Op]]:
    for compute in schedule.computes:
        yield from ((value, compute.op) for value in compute.op.outputs)
        for body in compute.bodies:
            yield from _producers(body)


def _collectives(edge: Edge) -> list[str]:
    """An exchange is one step of a plan, but a `ppermute` for each of its rounds."""
    name, rounds = edge.collective_name, edge.cost.rounds
    return [name] * (rounds if name == "ppermute" else bool(rounds))


def _value_names(
    schedule: Schedule, arguments: Sequence[str], results: Sequence[str]
) -> dict[Value, str]:
    """Return a name for each value that has one.

    A weight keeps its path when it is cast, transposed or taken from a stack. A value of the size
    of the result that it goes into, as a gradient is, is "for" that result.
    """
    found = {value: name for (value, _), name in zip(schedule.inputs, arguments, strict=False)}
    links = [*_links(schedule)]
    for before, after, is_the_same in links:
        if is_the_same and before in found:
            found.setdefault(after, found[before])
    ends = {value: name for (value, _), name in zip(schedule.outputs, results, strict=False)}
    for before, after, _ in reversed(links):
        if after in ends:
            ends[before] = min(ends.get(before, ends[after]), ends[after], key=len)
    return {value: f"for {name}" for value, name in ends.items() if value.ndim and name} | found


def _links(schedule: Schedule) -> Iterator[tuple[Value, Value, bool]]:
    """Yield values and those of their size that they go into, and whether nothing else does."""
    for compute in schedule.computes:
        op = compute.op
        for body in compute.bodies:
            passed = op.inputs[op.name == "cond" :]
            for number, (value, _) in enumerate(body.inputs):
                yield passed[number], value, op.name == "cond" or number >= op.carried
            yield from _links(body)
        if op.bodies:
            pairs = zip(compute.bodies[-1].outputs, op.outputs, strict=True)
            yield from ((value, result, False) for (value, _), result in pairs)
        elif op.keeps_layouts or op.name == AFTER:
            yield from ((a, b, True) for a, b in zip(op.inputs, op.outputs, strict=False))
        elif not is_matmul(op, compute.rule):
            pairs_of_op = ((v, result) for result in op.outputs for v in op.inputs)
            yield from ((a, b, len(op.inputs) == 1) for a, b in pairs_of_op if a.size == b.size)
