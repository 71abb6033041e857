"""The steps of a schedule as tasks, with what each waits for and how freely it can be placed."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator

import attrs

from reshard.partitioner.overlap.timing import step_times
from reshard.partitioner.problem.work import is_matmul
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import Compute, Copy, ScheduleStep, communicates, members_of


class TaskRole(enum.Enum):
    LAZY = "runs just before its first reader, as the elementwise ops before a matmul do"
    KERNEL = "a matmul, a loop, or the last of some ops that no such waits for"
    BLOCKING = "a collective between matmuls, such as a sum under tensor parallelism"
    LEADING = "a collective that waits for no matmul, such as the gather of a weight"
    TRAILING = "a collective that no matmul waits for, such as the sum of a gradient"
    TAIL = "waits for a trailing collective, as an optimizer does"


@attrs.define(eq=False)
class Task:
    """One step.

    Attributes:
        link_seconds: The time of its collective, if that could run behind other work.
        is_heavy: Whether it is a matmul or a loop. XLA fuses those with nothing.
        is_exclusive: Whether it has collectives inside, so that no other can run meanwhile.
        before, after: The tasks that it waits for, and those that wait for it.
    """

    step: ScheduleStep
    seconds: float
    link_seconds: float
    is_heavy: bool
    is_exclusive: bool
    role: TaskRole = TaskRole.LAZY
    before: list[Task] = attrs.Factory(list)
    after: list[Task] = attrs.Factory(list)

    @property
    def reads(self) -> list[Copy]:
        return [copy for one in members_of(self.step) for copy in one.reads]

    @property
    def writes(self) -> list[Copy]:
        return [copy for one in members_of(self.step) for copy in one.writes]


def tasks_of(schedule: Schedule, carried: int | None) -> list[Task]:
    """Return the tasks in the order of the program, with each move just before its first reader."""
    tasks = {}
    for step, time in zip(schedule.steps, step_times(schedule, carried), strict=True):
        plans = [] if isinstance(step, Compute) else [m.plan(schedule.options) for m in step]
        # A move in chunks is a loop.
        is_free = any(map(communicates, plans)) and all(plan.chunks == 1 for plan in plans)
        is_exclusive = not is_free and time.communicating > 0
        is_heavy = isinstance(step, Compute) and (
            bool(step.bodies) or is_matmul(step.op, step.rule)
        )
        seconds, link = (time.computing, time.communicating) if is_free else (time.seconds, 0.0)
        task = Task(step, seconds, link, is_heavy or is_exclusive, is_exclusive)
        tasks[members_of(step)[0]] = task
    writers = {copy: task for task in tasks.values() for copy in task.writes}
    for task in tasks.values():
        task.before = [*dict.fromkeys(writers[copy] for copy in task.reads if copy in writers)]
    effects = [tasks[compute] for compute in schedule.computes if compute.op.has_effects]
    for earlier, later in itertools.pairwise(effects):
        later.before += [earlier] * (earlier not in later.before)
    done: set[Task] = set()
    roots = [*map(tasks.__getitem__, schedule.computes), *tasks.values()]
    found = [task for root in roots for task in with_ancestors(root, done)]
    for task in found:
        for other in task.before:
            other.after.append(task)
    _assign_roles(found, {*schedule.inputs[: carried or 0]}, {*schedule.outputs[: carried or 0]})
    return found


def with_ancestors(root: Task, done: set[Task]) -> Iterator[Task]:
    """Yield what a task waits for and then the task, but none that is in `done`. It adds them."""
    stack = [(root, iter(root.before))] if root not in done else []
    while stack:
        task, waiting = stack[-1]
        if (other := next((one for one in waiting if one not in done), None)) is not None:
            stack.append((other, iter(other.before)))
        else:
            done.add(stack.pop()[0])
            yield task


def _assign_roles(tasks: list[Task], carried_in: set[Copy], carried_out: set[Copy]) -> None:
    """What passes from turn to turn of a loop counts as coming from a matmul, and going to one."""
    late = _reached(
        tasks, lambda t: t.before, lambda t: t.is_heavy or not carried_in.isdisjoint(t.reads)
    )
    early = _reached(
        tasks[::-1], lambda t: t.after, lambda t: t.is_heavy or not carried_out.isdisjoint(t.writes)
    )
    sent = _reached(tasks, lambda t: t.before, lambda t: t.link_seconds > 0)
    for task in tasks:
        if any(other.role in (TaskRole.TRAILING, TaskRole.TAIL) for other in task.before):
            task.role = TaskRole.TAIL
        elif not task.link_seconds:
            is_kernel = task.is_heavy or (task.seconds > 0 and task in late and task not in early)
            task.role = TaskRole.KERNEL if is_kernel else TaskRole.LAZY
        elif task not in early:
            task.role = TaskRole.TRAILING
        else:
            is_first = task not in late and sent.isdisjoint(task.before)
            task.role = TaskRole.LEADING if is_first else TaskRole.BLOCKING


def _reached(
    tasks: list[Task],
    neighbours: Callable[[Task], Iterable[Task]],
    is_start: Callable[[Task], bool],
) -> set[Task]:
    found: set[Task] = set()
    for task in tasks:
        if is_start(task) or not found.isdisjoint(neighbours(task)):
            found.add(task)
    return found
