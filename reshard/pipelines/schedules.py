"""Schedules as data: the order in which each stage runs its tasks.

All four follow one rule: a stage runs forward passes until it is a set number of microbatches
ahead, and then alternates with backward passes. The orders are played with a forward pass of one
unit of time and a backward pass of two. Since that has run to its end, they cannot deadlock.
"""

from __future__ import annotations

import enum
import itertools
from typing import Any, NamedTuple

from reshard.utils.caches import cached

NAMES = GPIPE, ONE_F_ONE_B, INTERLEAVED, ZERO_BUBBLE = "gpipe", "1f1b", "interleaved", "zero-bubble"


class TaskKind(enum.Enum):
    BEFORE = "before"
    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHTS = "weights"
    AFTER = "after"


class Visit(NamedTuple):
    """One microbatch in one chunk of the model."""

    kind: TaskKind
    chunk: int
    microbatch: int


def schedule_named(name: Any) -> str:
    known = (
        name.strip().lower().replace("_", "-").replace(" ", "-") if isinstance(name, str) else ""
    )
    if known not in NAMES:
        raise ValueError(f"schedule is one of {', '.join(map(repr, NAMES))}, got {name!r}.")
    return known


@cached(64)
def orders_of(schedule: str, stages: int, chunks: int, microbatches: int) -> list[list[Visit]]:
    """Return the order of each stage.

    >>> [f"{v.kind.name[0]}{v.microbatch}" for v in orders_of("1f1b", 2, 2, 3)[0]]
    ['F0', 'F1', 'B0', 'F2', 'B1', 'B2']
    """
    rounds = -(-chunks // stages)
    queues = [_Queues(schedule, stage, stages, rounds, microbatches) for stage in range(stages)]
    ends: dict[Visit, int] = {}
    free_at, last = [0] * stages, rounds * stages - 1

    def is_ready(visit: Visit, now: int) -> bool:
        kind, chunk, microbatch = visit
        if kind is TaskKind.FORWARD:
            before = Visit(kind, chunk - 1, microbatch) if chunk else None
        elif kind is TaskKind.WEIGHTS:
            before = Visit(TaskKind.BACKWARD, chunk, microbatch)
        else:
            before = (
                Visit(kind, chunk + 1, microbatch)
                if chunk < last
                else visit._replace(kind=TaskKind.FORWARD)
            )
        return before is None or ends.get(before, now + 1) <= now

    for now in itertools.count():
        if not any(one.has_work for one in queues):
            break
        # With a last group of fewer microbatches than stages, a stage may have to hold one more.
        for is_stuck in False, True:
            for stage, one in enumerate(queues):
                if free_at[stage] <= now:
                    ready = (v for v in one.candidates(is_stuck) if is_ready(v, now))
                    if visit := next(ready, None):
                        free_at[stage] = ends[visit] = now + one.run(visit)
            if max(free_at) > now:
                break
    return [one.order for one in queues]


class _Queues:
    """What one stage has still to do."""

    def __init__(self, schedule: str, stage: int, stages: int, rounds: int, count: int) -> None:
        def queue(kind: TaskKind, direction: int) -> list[Visit]:
            groups = (range(first, min(first + stages, count)) for first in range(0, count, stages))
            chunks = range(stage, rounds * stages, stages)[::direction]
            return [Visit(kind, c, n) for group in groups for c in chunks for n in group][::-1]

        self._is_split, self.order = schedule == ZERO_BUBBLE, list[Visit]()
        self._queues = {
            TaskKind.BACKWARD: queue(TaskKind.BACKWARD, -1),
            TaskKind.FORWARD: queue(TaskKind.FORWARD, 1),
            TaskKind.WEIGHTS: queue(TaskKind.WEIGHTS, -1) if self._is_split else [],
        }
        later = stages - 1 - stage
        ahead = later + 1 if rounds == 1 else 2 * later + (rounds - 1) * stages + 1
        self._most_ahead = rounds * count if schedule == GPIPE else ahead
        # A later stage holds fewer microbatches, and so has room to put off more weight gradients.
        self._most_put_off = stage

    @property
    def has_work(self) -> bool:
        return any(self._queues.values())

    def candidates(self, is_stuck: bool) -> list[Visit]:
        """Return the visit whose turn it is and, if no stage can go on, the others after it."""
        backward, forward, weights = self._queues.values()
        if len(weights) - len(backward) > self._most_put_off:
            in_turn = weights
        elif forward and len(backward) - len(forward) < self._most_ahead:
            in_turn = forward
        else:
            in_turn = backward or weights
        return in_turn[-1:] + (backward[-1:] + forward[-1:] if is_stuck else [])

    def run(self, visit: Visit) -> int:
        """Return the time that a visit takes."""
        self.order.append(self._queues[visit.kind].pop())
        return 2 if visit.kind is TaskKind.BACKWARD and not self._is_split else 1
