"""How much of a schedule's communication to hide, by its modelled time and its memory."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import attrs

from reshard.hardware.machine import can_overlap
from reshard.ir.graph import Value
from reshard.partitioner.memory.peak import peak_of
from reshard.partitioner.overlap.halves import can_be_halved, in_halves
from reshard.partitioner.overlap.order import order_of
from reshard.partitioner.overlap.rewriting import rebuilt, with_weights_released
from reshard.partitioner.overlap.rotation import Chain, Rotated, gather_chain, rotated, sum_chain
from reshard.partitioner.overlap.tasks import Task, TaskRole, tasks_of
from reshard.partitioner.overlap.timing import carried_by, time_of
from reshard.partitioner.overlap.windows import OverlapWindows
from reshard.partitioner.problem.dims import ValueDim
from reshard.partitioner.problem.work import is_matmul
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import Compute, ScheduledMove

_LEAST_GAIN = 0.01
"""Barriers and rewrites must each save this share of the time."""
_LEAST_LATENCIES = 4
"""They must also save so many latencies, since XLA merges small collectives if it is let."""
_WORTH_OF_MEMORY = 1 / 7
"""The exponent of memory beside time. Twice the memory has to save a tenth of the time."""
_LITTLE_MORE = 1.05
"""For no more than this times the memory, less effort is not tried."""
_MOST_ROTATIONS = 3


class _Effort(NamedTuple):
    """Whether schedules are rewritten, and for how many matmuls a copy may wait in memory."""

    rewrites: bool
    reach: int


_EFFORTS = _Effort(True, 12), _Effort(False, 2)


class Way(NamedTuple):
    """A way to run a program, with its peak and its modelled time."""

    schedule: Schedule
    peak: int
    seconds: float

    def rank(self, memory: int) -> tuple[float, float, int]:
        """Return what to minimise. What fits comes first, and then what is quick and lean."""
        return max(self.peak, memory), self.seconds * self.peak**_WORTH_OF_MEMORY, self.peak


def way_of(schedule: Schedule, donated: Collection[int]) -> Way:
    return Way(schedule, peak_of(schedule, donated).size, time_of(schedule).seconds)


def rank_of(schedule: Schedule, donated: Collection[int]) -> tuple[float, float, int]:
    return way_of(schedule, donated).rank(schedule.options.machine.memory_bytes)


def overlapped(schedule: Schedule, donated: Collection[int], memory: int | None = None) -> Schedule:
    """Return the best way to run a program. If none saves enough time, XLA is left to order it."""
    memory = memory or schedule.options.machine.memory_bytes
    ways = ways_to_overlap(schedule, donated, memory)
    return min(ways, key=lambda way: way.rank(memory)).schedule if ways else schedule


def ways_to_overlap(schedule: Schedule, donated: Collection[int], memory: int) -> list[Way]:
    """Return the schedule as it is and with collectives hidden, or nothing if none can be."""
    ways: list[Way] = []
    for effort in _EFFORTS if can_overlap(schedule.options.machine) else ():
        if (new := _with_overlap(schedule, None, effort)) is schedule:
            break
        ways = [*(ways or [way_of(schedule, donated)]), way := way_of(new, donated)]
        if way.rank(memory) < ways[0].rank(memory) and way.peak <= _LITTLE_MORE * ways[0].peak:
            break
    return ways


class _Trial(NamedTuple):
    """One schedule with its windows. `seconds` is the time of one run."""

    schedule: Schedule
    tasks: list[Task]
    windows: OverlapWindows
    seconds: float

    def exposed(self, role: TaskRole) -> Iterator[tuple[float, ScheduledMove]]:
        """Yield the moves of a role that are not hidden, with the seconds that they are not."""
        for task in self.tasks:
            seconds = task.link_seconds - self.windows.hidden.get(task, 0)
            if task.role is role and not isinstance(task.step, Compute) and seconds > 0:
                yield from ((seconds / len(task.step), move) for move in task.step)

    def beats(self, seconds: float) -> bool:
        latency = self.schedule.options.topology.latency
        return seconds - self.seconds > max(_LEAST_GAIN * seconds, _LEAST_LATENCIES * latency)

    def ordered(self) -> Schedule:
        return attrs.evolve(self.schedule, order=order_of(self.tasks, self.windows))


def _trial(schedule: Schedule, carried: int | None, effort: _Effort) -> _Trial:
    tasks = tasks_of(schedule, carried)
    ways = (False, True) if any(task.role is TaskRole.BLOCKING for task in tasks) else (False,)
    windows = max(
        (OverlapWindows(tasks, way, effort.reach) for way in ways),
        key=lambda w: sum(w.hidden.values()),
    )
    total = sum(task.seconds + task.link_seconds for task in tasks)
    return _Trial(schedule, tasks, windows, total - sum(windows.hidden.values()))


def _with_overlap(schedule: Schedule, carried: int | None, effort: _Effort) -> Schedule:
    """Return a schedule with its bodies and its own steps overlapped, where that pays."""
    outer = _with_bodies(schedule, effort)
    if trial := _best_trial(outer, carried, effort):
        return trial.ordered()
    return schedule if outer is schedule else _trial(outer, carried, effort).ordered()


def _best_trial(schedule: Schedule, carried: int | None, effort: _Effort) -> _Trial | None:
    if not schedule.moves or not schedule.computes:
        return None
    best = plain = _trial(with_weights_released(schedule, carried), carried, effort)
    exposed = [*plain.exposed(TaskRole.BLOCKING)]
    if effort.rewrites and sum(seconds for seconds, _ in exposed) > 2 * _LEAST_GAIN * plain.seconds:
        for rows, count in _ways_to_halve(plain.schedule, exposed):
            trial = _trial(in_halves(plain.schedule, rows, count), carried, effort)
            best = trial if trial.beats(best.seconds) else best
    # The loops inside are no measure of what its own collectives are worth.
    loops = sum(task.seconds for task in plain.tasks if task.is_exclusive)
    serial = plain.seconds + sum(plain.windows.hidden.values())
    return best if best._replace(seconds=best.seconds - loops).beats(serial - loops) else None


def _ways_to_halve(
    schedule: Schedule, exposed: list[tuple[float, ScheduledMove]]
) -> Iterator[tuple[ValueDim, int]]:
    """Yield the first dims of the most exposed move, each with how many of the ops to halve.

    A backward pass has the gradients of its weights to hide behind, and may be best left whole.
    """
    most, move = max(exposed, key=lambda pair: pair[0])
    last = max(one.need for seconds, one in exposed if seconds > most / 2)
    later = (n for n, c in enumerate(schedule.computes) if n >= last and is_matmul(c.op, c.rule))
    total = len(schedule.computes)
    counts = [total, *(n + 1 for n in itertools.islice(later, 1) if n < 0.75 * total)]
    dims = (d for d in range(move.value.ndim - 1) if can_be_halved(d, move.source, move.target))
    return (((move.value, dim), count) for dim in itertools.islice(dims, 2) for count in counts)


def _with_bodies(schedule: Schedule, effort: _Effort) -> Schedule:
    computes: list[Compute] = []
    origins: dict[Value, Value] = {}
    for compute in schedule.computes:
        if compute.op.name == "scan" and compute.bodies:
            found = _scan(compute, effort)
            computes += [*found.before, found.loop, *found.after]
            origins |= found.origins
            continue
        bodies = tuple(_with_overlap(b, carried_by(compute, b), effort) for b in compute.bodies)
        computes.append(
            attrs.evolve(compute, bodies=bodies) if bodies != compute.bodies else compute
        )
    return schedule if computes == [*schedule.computes] else rebuilt(schedule, computes, origins)


def _scan(loop: Compute, effort: _Effort) -> Rotated:
    """Rotate the moves that stay exposed, then those that this exposes, and so on."""
    body, turns = _with_bodies(loop.bodies[0], effort), loop.op.turns
    if not (trial := _best_trial(body, loop.op.carried, effort)):
        return Rotated(
            [], loop if body is loop.bodies[0] else attrs.evolve(loop, bodies=(body,)), [], {}
        )
    loop = attrs.evolve(loop, bodies=(trial.schedule,))
    best, result = trial, Rotated([], loop, [], {})
    moves = {(move.value, move.target): move for move in trial.schedule.moves}
    gathers: dict[ScheduledMove, Chain] = {}
    sums: dict[ScheduledMove, Chain] = {}
    outside = 0.0
    for _ in range(_MOST_ROTATIONS if effort.rewrites and turns > 1 else 0):
        count = len(gathers) + len(sums)
        for role, chain_of, chains in (
            (TaskRole.LEADING, gather_chain, gathers),
            (TaskRole.TRAILING, sum_chain, sums),
        ):
            for seconds, move in trial.exposed(role):
                own = moves.get((move.value, move.target))
                if (
                    own
                    and seconds * turns > 2 * (whole := own.plan(body.options).seconds)
                    and (chain := chain_of(loop, own))
                ):
                    chains[own], outside = chain, outside + whole * (own not in chains)
        if len(gathers) + len(sums) == count:
            break
        found = rotated(loop, gathers.values(), sums.values())
        trial = _trial(found.loop.bodies[0], found.loop.op.carried, effort)
        # Each rotated move runs once more, outside the loop.
        trial = trial._replace(seconds=trial.seconds + outside / turns)
        if trial.beats(best.seconds):
            best, result = trial, found
    return result._replace(loop=attrs.evolve(result.loop, bodies=(best.ordered(),)))
