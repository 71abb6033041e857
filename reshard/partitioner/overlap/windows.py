"""Which kernels each collective runs behind. XLA runs one collective at a time.

List scheduling first orders the kernels, and gives each blocking collective those that do not wait
for it. The leading and trailing ones then take the runs of kernels that are left, longest first.
"""

from __future__ import annotations

import copy
import heapq
import math
from collections.abc import Iterator, Sequence

import attrs

from reshard.partitioner.overlap.tasks import Task, TaskRole, with_ancestors

_LEAST_USE = 0.1
"""A blocking collective takes no kernel of which it would cover less than this share."""
_MOST_AHEAD = 4
"""For how many blocking collectives a kernel may be put off, if none of them needs it."""
_MOST_TRIES = 4
_WASTE, _DISTANCE = 0.05, 0.002
"""A run of kernels loses these shares of the time that it has to spare, and of that to the user."""


@attrs.define(eq=False)
class Slot:
    """A place in the order: a kernel, or the start of a blocking collective.

    Attributes:
        seconds: Its time with the lazy tasks before it, if ties can hold it between two places.
        is_taken: Whether the links are busy meanwhile.
        starts: The leading or trailing collective that starts just before it.
    """

    task: Task
    seconds: float
    is_taken: bool
    starts: Task | None = None


class OverlapWindows:
    """The kernels in order, with the collectives that run behind them.

    Args:
        saves_kernels: Whether a kernel that no blocking collective needs, such as the gradient of
            a weight, waits for the next of those so as to hide it.
        reach: How many matmuls ahead of its reader a collective may run, or behind its writer.

    Attributes:
        hidden: The seconds of each collective that kernels cover.
    """

    def __init__(self, tasks: Sequence[Task], saves_kernels: bool, reach: int) -> None:
        self._tasks, self._reach = tasks, reach
        self.hidden: dict[Task, float] = {}
        self.slots = [*self._with_blocking(saves_kernels)]
        self._place_the_others()

    def _with_blocking(self, saves_kernels: bool) -> Iterator[Slot]:
        blocking, priorities = _priorities(self._tasks, saves_kernels)
        waits = {task: len(task.before) for task in self._tasks}
        ready: list[tuple[tuple[int, int], Task]] = []
        done: set[Task] = set()

        def release(tasks: list[Task]) -> None:
            """Queue the kernels among some tasks that wait no more. The others take no turn."""
            while tasks:
                if (task := tasks.pop()).role is TaskRole.KERNEL:
                    heapq.heappush(ready, (priorities[task], task))
                elif task.role in (TaskRole.LAZY, TaskRole.LEADING):
                    tasks += freed_by(task)

        def freed_by(task: Task) -> list[Task]:
            for other in task.after:
                waits[other] -= 1
            return [other for other in task.after if not waits[other]]

        def next_kernel(is_taken: bool) -> Slot:
            _, kernel = heapq.heappop(ready)
            release(freed_by(kernel))
            seconds = sum(task.seconds for task in with_ancestors(kernel, done))
            return Slot(kernel, seconds * kernel.is_heavy, is_taken or kernel.is_exclusive)

        release([task for task in self._tasks if not task.before])
        for number, collective in enumerate(blocking):
            while waits[collective] or (ready and ready[0][0][0] < number):
                yield next_kernel(False)
            done.update([*with_ancestors(collective, done)])
            yield Slot(collective, 0, True)
            left = collective.link_seconds
            while (
                ready and not ready[0][1].is_exclusive and left > _LEAST_USE * ready[0][1].seconds
            ):
                yield (slot := next_kernel(True))
                left -= slot.seconds
            self.hidden[collective] = collective.link_seconds - max(left, 0)
            release(freed_by(collective))
        while ready:
            yield next_kernel(False)

    def _place_the_others(self) -> None:
        places = {slot.task: number for number, slot in enumerate(self.slots)}
        made: dict[Task, int] = {}
        needed: dict[Task, int] = {}
        for task in self._tasks:
            made[task] = places.get(task, max(map(made.__getitem__, task.before), default=-1))
        for task in reversed(self._tasks):
            first = min(map(needed.__getitem__, task.after), default=len(self.slots))
            needed[task] = places.get(task, first)
        outwards = {
            task: range(needed[task] - 1, -1, -1)
            if task.role is TaskRole.LEADING
            else range(made[task] + 1, len(self.slots))
            for task in self._tasks
            if task.role in (TaskRole.LEADING, TaskRole.TRAILING)
        }
        order, tries = sorted(outwards, key=lambda task: -task.link_seconds), []
        blank, hidden = self.slots, self.hidden
        for _ in range(_MOST_TRIES):
            self.slots, self.hidden = [*map(copy.copy, blank)], dict(hidden)
            for task in order:
                self._place(task, outwards[task])
            tries.append((self.slots, self.hidden))
            # Those that came off badly get the first pick in the next try.
            following = sorted(order, key=lambda t: self.hidden[t] > 0.75 * t.link_seconds)
            if following == order:
                break
            order = following
        self.slots, self.hidden = max(tries, key=lambda one: sum(one[1].values()))

    def _place(self, task: Task, outwards: range) -> None:
        """Give a collective the best run of free slots, of those from its own place outwards."""
        best, most, distance, matmuls = range(0), 0.0, 0.0, 0
        for count, first in enumerate(outwards):
            covered, length = 0.0, 0
            for number in outwards[count:]:
                if self.slots[number].is_taken or covered >= task.link_seconds:
                    break
                covered, length = covered + self.slots[number].seconds, length + 1
                hidden = min(covered, task.link_seconds)
                worth = hidden - _WASTE * min(covered - hidden, 4 * hidden) - _DISTANCE * distance
                if worth > most:
                    best, most = outwards[count : count + length], worth
            passed = self.slots[first]
            distance, matmuls = distance + passed.seconds, matmuls + passed.task.is_heavy
            if (
                matmuls > self._reach
                or passed.task.is_exclusive
                or _DISTANCE * distance > task.link_seconds - most
            ):
                break
        for number in best:
            self.slots[number].is_taken = True
        if best:
            self.slots[min(best)].starts = task
        self.hidden[task] = min(sum(self.slots[n].seconds for n in best), task.link_seconds)


def _priorities(
    tasks: Sequence[Task], saves_kernels: bool
) -> tuple[list[Task], dict[Task, tuple[int, int]]]:
    """Return the blocking collectives as the matmuls ask for them, and a priority for each task.

    That is the number of the first of those collectives that needs it, and then its own place. So
    of two halves, one runs on until it has to wait, and the other is left to fill that time.
    """
    blocking: list[Task] = []
    done: set[Task] = set()
    passed = {}
    for task in tasks:
        if task.is_heavy:
            blocking += [one for one in with_ancestors(task, done) if one.role is TaskRole.BLOCKING]
        passed[task] = len(blocking)
    blocking += [task for task in tasks if task.role is TaskRole.BLOCKING and task not in done]
    numbers = {task: number for number, task in enumerate(blocking)}
    goals: dict[Task, float] = {}
    priorities = {}
    for place, task in reversed([*enumerate(tasks)]):
        goals[task] = numbers.get(task, min(map(goals.__getitem__, task.after), default=math.inf))
        # What is needed only much later, or never, keeps near its place in the program.
        latest = passed[task] + (_MOST_AHEAD if goals[task] < math.inf else saves_kernels)
        priorities[task] = int(min(goals[task], latest)), place
    return blocking, priorities
