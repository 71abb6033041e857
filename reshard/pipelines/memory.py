"""What a stage holds while it works through its tasks and transfers."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from reshard.partitioner.memory.kernels import Buffer
from reshard.partitioner.memory.peak import Peak
from reshard.pipelines.dividing.stage_graphs import TaskKey
from reshard.pipelines.schedules import TaskKind, Visit
from reshard.pipelines.tasks import Held, StageTask, StageTasks

Key: TypeAlias = tuple[Held, int | None]
"""An array, with the number of its microbatch if it has one."""


class Event(NamedTuple):
    """One run of a task, or else one end of a transfer."""

    reads: Sequence[Held]
    writes: Sequence[Held]
    microbatch: int | None
    task: StageTask | None = None

    def keys(self, arrays: Iterable[Held]) -> list[Key]:
        return [(held, self.microbatch if held.is_per_microbatch else None) for held in arrays]


def runs_of(stage: StageTasks, order: Sequence[Visit]) -> list[Event]:
    """Return all that a stage computes in one step, in order."""

    def once(kind: TaskKind) -> Iterator[tuple[StageTask, None]]:
        return ((task, None) for key, task in stage.tasks.items() if key.kind is kind)

    visits = ((stage.tasks.get(TaskKey(kind, chunk)), number) for kind, chunk, number in order)
    runs = (*once(TaskKind.BEFORE), *visits, *once(TaskKind.AFTER))
    return [Event(task.reads, task.writes, number, task) for task, number in runs if task]


def with_likely_transfers(stage: StageTasks, runs: Sequence[Event]) -> list[Event]:
    """Add transfers to some runs, earlier and later than they are likely to be."""
    coming, going = {*stage.received.values()}, {*stage.sent.values()}
    first = Event((), [held for held in coming if not held.is_per_microbatch], None)
    placed: list[tuple[float, Event]] = [(-3, first)]
    for place, run in enumerate(runs):
        arriving = [held for held in run.reads if held in coming and held.is_per_microbatch]
        placed += [(place - 1.5, Event((), arriving, run.microbatch)), (place, run)]
        placed.append((place + 2.5, Event([*going.intersection(run.writes)], (), run.microbatch)))
    return [event for _, event in sorted(placed, key=lambda pair: pair[0])]


def _beyond_arguments(task: StageTask) -> int:
    return task.peak.size - sum(held.spec.block_bytes for held in task.reads)


def memory_of_stage(
    stage: StageTasks,
    events: Sequence[Event],
) -> tuple[Peak, list[int]]:
    """Return the peak, and the most that is held during each event."""
    lasts = {
        key: n
        for n, event in enumerate(events)
        for key in event.keys((*event.reads, *event.writes))
    }
    staying = {*stage.arguments.values(), *stage.results.values()}
    there: dict[Key, int] = {(one, None): one.spec.block_bytes for one in stage.arguments.values()}
    total, levels, extras = sum(there.values()), list[int](), functools.cache(_beyond_arguments)
    highest: tuple[int, dict[Key, int], StageTask | None] = total, dict(there), None
    for number, event in enumerate(events):
        new = {key: key[0].spec.block_bytes for key in event.keys(event.writes) if key not in there}
        levels.append(total + (extras(event.task) if event.task else sum(new.values())))
        if levels[-1] > highest[0]:
            highest = levels[-1], dict(there), event.task
        there |= new
        total += sum(new.values())
        given = {event.reads[n] for n in event.task.donated} - {*event.writes} if event.task else ()
        for key in event.keys((*event.reads, *event.writes)):
            if key[0] in given or (lasts[key] == number and key[0] not in staying):
                total -= there.pop(key, 0)
    size, arrays, task = highest
    sizes = collections.Counter[Held]()
    for (held, _), one in arrays.items():
        sizes[held] += one
    inside = task.peak.held[len(task.schedule.inputs) :] if task else []
    return Peak(
        size, [*(Buffer(n, held.value, held.spec) for held, n in sizes.items()), *inside]
    ), levels
