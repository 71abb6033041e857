"""From a partition to its explanation: every step is counted, as often as it runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard.functions.edges import Edge
from reshard.ir.graph import Op, Value
from reshard.ir.markers import pin_p
from reshard.layout.spec import TensorSpec
from reshard.partitioner.memory.kernels import Buffer
from reshard.partitioner.memory.peak import memory_use
from reshard.partitioner.meshes.boundary_moves import only_relabels
from reshard.partitioner.overlap.timing import Time, time_of, time_of_moves
from reshard.partitioner.partition import Partition
from reshard.partitioner.problem.cost_model import seconds_of
from reshard.partitioner.problem.work import calls_of, flops_of, is_matmul
from reshard.partitioner.report.deferred import Deferred
from reshard.partitioner.report.entries import InnerCollective, InsertedMove, LiveValue
from reshard.partitioner.report.explanation import Explanation
from reshard.partitioner.report.places import Location, Place
from reshard.partitioner.report.timed_steps import (
    TimedStep,
    offloaded_values,
    recomputed_ops,
    timed_steps,
    with_hidden,
)
from reshard.partitioner.report.timeline import timeline_of
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import AFTER, Compute, ScheduledMove, communicates
from reshard.planner.plan import TensorPlan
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
    schedule, times = partition.schedule, dict[Schedule, list[Time]]()
    time, memory = time_of(schedule, record=times), memory_use(schedule, partition.donated)
    account, machine = _Account(partition, names, times), schedule.options.machine
    arrivals = account.add_passage(partition.arrivals, "argument")
    account.add_schedule(schedule, None, 1)
    departures = account.add_passage(partition.departures, "result")
    steps = Deferred(
        lambda: [*arrivals, *timed_steps(schedule, times, account.collectives), *departures]
    )
    time = time.plus(account.passages)
    held = sorted((buffer for buffer in memory.peak.held if buffer.size), key=lambda b: -b.size)
    return Explanation(
        moves=tuple(account.moves),
        local_moves=tuple(account.local_moves),
        collectives=tuple(itertools.chain.from_iterable(account.collectives.values())),
        replicated=tuple(account.replicated),
        inner_collectives=tuple(account.inner),
        arguments=tuple(zip(names.argument_paths, partition.arguments, strict=False)),
        peak_bytes=memory.peak.size,
        live=tuple(map(account.live_value, held)),
        memory_bytes=machine.memory_bytes,
        flops=account.flops,
        seconds=time.seconds,
        compute_seconds=time.computing,
        recomputed=Deferred(lambda: recomputed_ops(steps.get())),
        offloaded=Deferred(lambda: offloaded_values(steps.get(), account.names)),
        timeline=Deferred(
            lambda: timeline_of(steps.get(), memory, machine.backend.runs_breadth_first)
        ),
    )


class _Account:
    def __init__(
        self, partition: Partition, names: Names, times: Mapping[Schedule, Sequence[Time]]
    ) -> None:
        self._mesh, self._times = (partition.refinement or partition).mesh, times
        self._options = partition.schedule.options
        plain = partition.plain or partition.schedule
        self.names = _value_names(plain, names.argument_paths, names.result_paths)
        self._origins = dict(_origins(partition.schedule))
        self.names |= {new: self.names[v] for new, v in self._origins.items() if v in self.names}
        self._producers = {value: op for op, _ in _ops(plain) for value in op.outputs}
        self._readers: dict[tuple[Value | None, TensorSpec | None], Op | None] = {}
        self._schedules = plain, partition.schedule
        self.moves: list[InsertedMove] = []
        self.local_moves: list[InsertedMove] = []
        self.inner: list[InnerCollective] = []
        self.collectives: dict[Compute | ScheduledMove, list[str]] = {}
        self.replicated: dict[tuple[str, str], None] = {}
        self.flops, self.passages = 0, Time()

    @functools.cached_property
    def _arounds(self) -> dict[int, tuple[Op, ...]]:
        """The loops around each op as it was traced. Copies of an op share its `source_info`."""
        found: dict[int, tuple[Op, ...]] = {}
        for op, around in (pair for schedule in self._schedules for pair in _ops(schedule)):
            found.setdefault(id(op.source_info), around)
        return found

    def _location(self, op: Op | None) -> Deferred[Location]:
        """The reader of a move may be inside a loop that the move itself is not in."""
        if op is None:
            return Deferred(Location)
        return Deferred(lambda: Place(op, self._arounds.get(id(op.source_info), ())).location())

    def live_value(self, buffer: Buffer) -> LiveValue:
        """A moved copy of what no op computes, such as a gathered weight, is at its reader."""
        name, op = self.names.get(buffer.value, "") if buffer.value else "", buffer.op
        if op is None or op.keeps_layouts or op.name == AFTER:
            op = self._readers.get((buffer.value, buffer.spec), op)
        return LiveValue(self._location(op), name, buffer.spec, buffer.size)

    def add_passage(self, passage: Mapping[int, ScheduledMove], needed_by: str) -> list[TimedStep]:
        real = [move for move in passage.values() if not only_relabels(move.source, move.target)]
        plans = [move.plan(self._options) for move in real]
        time = time_of_moves(real, self._options)
        time = time if any(map(communicates, plans)) else Time(time.seconds)
        for move, plan, share in zip(real, plans, _shares(plans), strict=True):
            name, seconds = self.names.get(move.value, ""), share * time.communicating
            inserted = InsertedMove(
                self._location(None),
                needed_by,
                plan,
                1,
                needed_by == "result",
                name,
                seconds,
                seconds,
            )
            (self.moves if communicates(plan) else self.local_moves).append(inserted)
        self.passages = self.passages.plus(time)
        return [TimedStep(real, time, (), 1, self._add_collectives(real))] if real else []

    def add_schedule(self, schedule: Schedule, around: Op | None, repeats: int) -> None:
        for step, time in zip(schedule.steps, self._times[schedule], strict=True):
            if isinstance(step, Compute):
                self._add_compute(step, repeats)
            else:
                self._add_moves(step, with_hidden(time, step, schedule), around, repeats)

    def _add_moves(
        self, step: list[ScheduledMove], time: Time, around: Op | None, repeats: int
    ) -> None:
        plans = [move.plan(self._options) for move in step]

        def described(move: ScheduledMove, plan: TensorPlan, share: float) -> InsertedMove:
            op = move.reader or around
            requested = op.primitive is pin_p if op else not move.value.ndim
            needed_by = "result" if op is None or op.params.get("is_result") else op.name
            origin = self._origins.get(move.value, move.value)
            op = self._producers.get(origin, op) if needed_by == "result" else op
            self._readers[move.value, move.target] = move.reader
            return InsertedMove(
                self._location(op),
                needed_by,
                plan,
                repeats,
                requested,
                self.names.get(move.value, ""),
                seconds=repeats * share * time.communicating,
                exposed_seconds=repeats * share * (time.communicating - time.hidden),
            )

        if communicates(plans[0]):
            self.moves.extend(map(described, step, plans, _shares(plans)))
            self._add_collectives(step)
        elif step[0].value.constant is None:
            self.local_moves.extend(map(described, step, plans, _shares(plans)))

    def _add_compute(self, step: Compute, repeats: int) -> None:
        op, rule, at = step.op, step.rule, step.strategy
        if step.lacks_a_rule:
            self.replicated[op.name, Place(op).line()] = None
        self.flops += repeats * flops_of(op, rule, at)
        for call in calls_of(op, rule, at):
            times, axes = repeats * call.repeats, [self._mesh.dim_names[a] for a in call.axes]
            mesh = next((spec.process_mesh for spec in (*at.operands, *at.results)), None)
            self.inner.append(
                InnerCollective(
                    self._location(op),
                    op.name,
                    call.collective,
                    (*axes,),
                    times,
                    times * call.received_bytes,
                    requested=GIVEN_RULE in op.params,
                    seconds=times * seconds_of(call, mesh, self._options.machine) if mesh else 0,
                )
            )
            self.collectives.setdefault(step, []).append(call.collective)
        for body in step.bodies:
            self.add_schedule(body, op, repeats * op.turns)

    def _add_collectives(self, together: Sequence[ScheduledMove]) -> list[str]:
        options, names = self._options, []
        for _, wave in form_waves(
            [move.plan(options).route for move in together], options, in_one_program=True
        ):
            for stage in wave.stages:
                names += _collectives(stage.members[0][1])
        self.collectives.setdefault(together[0], []).extend(names)
        return names


def _shares(plans: Sequence[TensorPlan]) -> list[float]:
    """Moves that run together share their time by what each would take alone."""
    weights = [plan.seconds * communicates(plan) for plan in plans]
    total = sum(weights)
    return [weight / total if total else 0 for weight in weights]


def _origins(schedule: Schedule) -> Iterator[tuple[Value, Value]]:
    yield from schedule.origins.items()
    for compute in schedule.computes:
        for body in compute.bodies:
            yield from _origins(body)


def _ops(schedule: Schedule, around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """Yield every op, with the loops and branches around it."""
    for compute in schedule.computes:
        yield compute.op, around
        for body in compute.bodies:
            yield from _ops(body, (*around, compute.op))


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
