"""A schedule with the modelled time of each step, and what it recomputes and offloads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard.ir.graph import TRANSFER, Op, Value
from reshard.ir.markers import pin_p
from reshard.partitioner.overlap.timing import Time
from reshard.partitioner.report.deferred import Deferred
from reshard.partitioner.report.entries import OffloadedValue, RecomputedOp
from reshard.partitioner.report.places import Place
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import (
    AFTER,
    Compute,
    ScheduledMove,
    ScheduleStep,
    members_of,
)

ROUNDING = 1e-9
"""A time is put down to rounding if it is less than this share of another."""


class TimedStep(NamedTuple):
    """A step of a schedule.

    Attributes:
        time: That of one run, with its bodies.
        around: The loops and branches that it is in, the outermost first.
        repeats: How often it runs.
        collectives: The names of its own.
    """

    step: ScheduleStep
    time: Time
    around: tuple[Op, ...]
    repeats: int
    collectives: Sequence[str] = ()
    bodies: Sequence[Sequence[TimedStep]] = ()

    @property
    def own_time(self) -> Time:
        """That of one run, without its bodies."""
        if not isinstance(self.step, Compute) or not self.bodies:
            return self.time
        inside = sum(inner.time.computing for body in self.bodies for inner in body)
        own = self.time.computing - self.step.op.turns * inside
        return Time(own if own > ROUNDING * self.time.computing else 0)


def timed_steps(
    schedule: Schedule,
    times: Mapping[Schedule, Sequence[Time]],
    collectives: Mapping[Compute | ScheduledMove, Sequence[str]],
    around: tuple[Op, ...] = (),
    repeats: int = 1,
) -> list[TimedStep]:
    """Return the steps of a schedule. In `collectives`, several moves go by their first."""
    found = []
    for step, time in zip(schedule.steps, times[schedule], strict=True):
        bodies = []
        if isinstance(step, Compute):
            inside = (*around, step.op), repeats * step.op.turns
            bodies = [timed_steps(body, times, collectives, *inside) for body in step.bodies]
        else:
            time = with_hidden(time, step, schedule)
        names = collectives.get(members_of(step)[0], ())
        found.append(TimedStep(step, time, around, repeats, names, bodies))
    return found


def with_hidden(time: Time, moves: Sequence[ScheduledMove], schedule: Schedule) -> Time:
    """Return the time of some moves, with the part that their schedule hides."""
    hidden = schedule.order.hidden.get(moves[0], 0) if schedule.order else 0
    return time._replace(hidden=min(hidden, time.communicating))


def all_steps(steps: Sequence[TimedStep]) -> Iterator[TimedStep]:
    for timed in steps:
        yield timed
        for body in timed.bodies:
            yield from all_steps(body)


def recomputed_ops(steps: Sequence[TimedStep]) -> tuple[RecomputedOp, ...]:
    """Return the ops that run a second time, other than those that only hand a value on."""
    found = []
    for timed in all_steps(steps):
        if not isinstance(timed.step, Compute):
            continue
        op, place = timed.step.op, Place(timed.step.op, timed.around)
        only_hands_on = op.keeps_layouts or op.name in (AFTER, pin_p.name)
        if not only_hands_on and (by := place.recomputed_by()):
            location, seconds = Deferred(place.location), timed.repeats * timed.own_time.computing
            found.append(RecomputedOp(location, op.name, by, timed.repeats, seconds))
    return tuple(found)


def offloaded_values(
    steps: Sequence[TimedStep], names: Mapping[Value, str]
) -> tuple[OffloadedValue, ...]:
    """Return each at the op that makes it, since a remat policy's own ops have no place."""
    found, makers = [], dict[Value, Place]()
    for step, _, around, repeats, *_ in all_steps(steps):
        if not isinstance(step, Compute):
            continue
        op, place = step.op, Place(step.op, around)
        if op.name in (TRANSFER, "reduce_precision"):
            place = makers.get(op.inputs[0], place)
        makers.update(dict.fromkeys(op.outputs, place))
        for value, spec in step.writes if op.name == TRANSFER else ():
            if value.is_offloaded:
                name, size = names.get(value, ""), repeats * spec.block_bytes
                found.append(OffloadedValue(Deferred(place.location), name, spec, repeats, size))
    return tuple(found)
