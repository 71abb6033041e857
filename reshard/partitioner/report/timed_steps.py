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
from reshard.partitioner.schedule.steps import AFTER, Compute, ScheduleStep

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
