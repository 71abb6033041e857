"""The modelled time of a schedule, and of each of its steps."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from reshard.hardware.machine import chip_of, copy_rate, stream_rate
from reshard.hardware.options import Options
from reshard.ir.graph import BARRIER, TRANSFER
from reshard.partitioner.memory.fusion import Fusion, FusionKind, loads_of
from reshard.partitioner.problem.cost_model import seconds_of
from reshard.partitioner.problem.work import WRITES_A_PART, calls_of, is_matmul, work_seconds
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import (
    AFTER,
    Compute,
    Copy,
    ScheduledMove,
    ScheduleStep,
    communicates,
    members_of,
)
from reshard.planner.waves import form_waves

_ROW = 64
_SCALARS = 64
"""The bytes up to which a kernel counts as one of scalars."""


class Time(NamedTuple):
    """Seconds of computing, of communicating, and of communicating that passes behind computing."""

    computing: float = 0
    communicating: float = 0
    hidden: float = 0

    @property
    def seconds(self) -> float:
        return self.computing + self.communicating - self.hidden

    def plus(self, other: Time, times: int = 1) -> Time:
        return Time(*(a + times * b for a, b in zip(self, other, strict=True)))


def time_of(
    schedule: Schedule, carried: int | None = None, record: dict[Schedule, list[Time]] | None = None
) -> Time:
    """Return the time of a program, or of one turn of a loop with so many carries.

    `record` receives the times of its steps, and those of the steps of every body.
    """
    total = Time(hidden=sum(schedule.order.hidden.values()) if schedule.order else 0)
    for time in step_times(schedule, carried, record):
        total = total.plus(time)
    return total


def step_times(
    schedule: Schedule, carried: int | None, record: dict[Schedule, list[Time]] | None = None
) -> list[Time]:
    """Return the time of each step. On an accelerator, fused ones count in the kernel's last."""
    options = schedule.options
    kernels = (
        _kernel_seconds(schedule, carried) if options.machine.backend.launches_kernels else None
    )

    def time(step: ScheduleStep) -> Time:
        if not isinstance(step, Compute):
            if communicates(step[0].plan(options)):
                return time_of_moves(step, options)
            return Time(kernels[step[0]] if kernels else 0)
        op, rule, at = step.op, step.rule, step.strategy
        mesh = next((spec.process_mesh for spec in (*at.operands, *at.results)), None)
        calls = calls_of(op, rule, at)
        found = Time(
            kernels[step] if kernels else work_seconds(op, rule, at, options.machine),
            sum(c.repeats * seconds_of(c, mesh, options.machine) for c in calls if mesh),
        )
        for body in step.bodies:
            found = found.plus(time_of(body, carried_by(step, body), record), op.turns)
        return found

    times = [*map(time, schedule.steps)]
    if record is not None:
        record[schedule] = times
    return times


def carried_by(step: Compute, body: Schedule) -> int | None:
    """Return how many of a body's results pass to the next turn, if it is that of a loop."""
    return step.op.carried if step.op.name != "cond" and body is step.bodies[-1] else None


def time_of_moves(together: Sequence[ScheduledMove], options: Options) -> Time:
    """Where collectives can be hidden, the copies around them count as computing."""
    routes = [move.plan(options).route for move in together]
    seconds = sum(wave.seconds for _, wave in form_waves(routes, options, in_one_program=True))
    if not options.machine.backend.overlaps:
        return Time(0, seconds)
    copying = sum(route.cost.copied for route in routes) / copy_rate(options.machine)
    return Time(copying, seconds - copying)


def _kernel_seconds(
    schedule: Schedule, carried: int | None
) -> dict[Compute | ScheduledMove, float]:
    """A kernel takes the time to read the buffers that it is fused from, and to write its own."""
    steps = [one for step in schedule.steps for one in members_of(step)]
    fusion, machine = Fusion(steps, schedule, carried), schedule.options.machine
    stored = fusion.stored | {*schedule.outputs}
    fused: dict[Copy, dict[Copy, int]] = {}
    seconds = dict.fromkeys(steps, 0.0)
    at_hand: dict[tuple[int, ...], set[Copy]] = collections.defaultdict(set)
    for step in steps:
        way, name = fusion.ways[step], step.op.name if isinstance(step, Compute) else ""
        if way is FusionKind.ALONE:
            at_hand.clear()
        if way is FusionKind.ALONE and isinstance(step, ScheduledMove):
            continue
        if isinstance(step, Compute) and step.bodies:
            seconds[step] = _stacking_bytes(step) / stream_rate(machine)
            continue
        if isinstance(step, Compute) and (name == TRANSFER or is_matmul(step.op, step.rule)):
            seconds[step] = work_seconds(step.op, step.rule, step.strategy, machine)
            continue
        loads = loads_of(step, fused)
        is_transposed = name == "transpose" and step.reads[0] in stored
        if name in (BARRIER, AFTER) or (is_transposed and step.reads[0][0].ndim == 2):
            continue
        written = sum(spec.block_bytes for _, spec in step.writes)
        if way is FusionKind.ALIAS or (way is FusionKind.CHEAP and stored.isdisjoint(step.writes)):
            fused.update(dict.fromkeys(step.writes, loads))
            continue
        if way is FusionKind.CHEAP and written * _ROW < sum(loads.values()):
            loads = {}  # The sum of each row comes with the kernel that reads those rows anyway.
        if name in WRITES_A_PART:
            loads.pop(step.reads[0], None)
            written = max(spec.block_bytes for _, spec in step.reads[1:])
        elif way is FusionKind.CHEAP:
            # Neighbours of one shape are one kernel with several results, as in an optimizer.
            shared = at_hand[step.writes[0][1].block_shape]
            loads = {copy: size for copy, size in loads.items() if copy not in shared}
            shared.update(loads, step.writes)
        size = sum(loads.values()) + written
        # XLA merges the kernels of scalars into others.
        launch = chip_of(machine).launch_seconds * (size > _SCALARS)
        seconds[step] = launch + size / stream_rate(machine)
    return seconds


def _stacking_bytes(loop: Compute) -> int:
    """A scan's stacks start as zeros, and a row that a matmul makes or reads is copied in."""
    if loop.op.name != "scan":
        return 0
    (body,), count = loop.bodies, loop.op.carried
    steps = [one for step in body.steps for one in members_of(step)]
    fusion, given = Fusion(steps, body, count), {*body.inputs[count:]}
    pairs = zip(body.outputs[count:], loop.writes[count:], strict=True)
    return sum(
        stack.block_bytes * (3 if row in fusion.stored else 1)
        for row, (_, stack) in pairs
        if fusion.origin(row) not in given
    )
