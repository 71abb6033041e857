"""From the windows of the collectives to an order of all steps, and barriers that hold XLA to it.

A tie stands before each collective. Between two ties, XLA's scheduler finds one collective and the
kernels that are to hide it. Only buffers that exist anyway pass through a tie, such as the results
of matmuls, so that no fusion is lost.
"""

from __future__ import annotations

from collections.abc import Iterator

from reshard.partitioner.overlap.tasks import Role, Task, with_ancestors
from reshard.partitioner.overlap.windows import Windows
from reshard.partitioner.schedule.schedule import Order
from reshard.partitioner.schedule.steps import Compute, Copy, ScheduledMove, Tie, members_of

_EPILOGUES = frozenset({"add", "add_any", "transpose"})
"""What a matmul can do to its own result."""


def order_of(tasks: list[Task], windows: Windows) -> Order:
    ordered = [*_ordered(tasks, windows)]
    hidden = {members_of(task.step)[0]: seconds for task, seconds in windows.hidden.items()}
    return Order(tuple(task.step for task in ordered), _ties(ordered), hidden)


def _ordered(tasks: list[Task], windows: Windows) -> Iterator[Task]:
    done: set[Task] = set()
    has_window = {slot.starts for slot in windows.slots}
    waiting: list[Task] = []

    def run(task: Task) -> Iterator[Task]:
        for one in with_ancestors(task, done):
            yield one
            waiting.extend(one.after)
        if task.is_heavy:
            while (epilogue := _epilogue_of(task)) and done.issuperset(epilogue.before):
                task = epilogue
                yield from with_ancestors(task, done)
                waiting.extend(task.after)

    def catch_up() -> Iterator[Task]:
        """Run what ends a life: a sum that nothing can hide, and what takes its result."""
        while waiting:
            task = waiting.pop()
            is_due = task.role is Role.TAIL or (
                task.role is Role.TRAILING and task not in has_window
            )
            if task not in done and _is_ready(task, done):
                if is_due:
                    yield from run(task)
                elif task.role is Role.LAZY and task not in seen:
                    seen.add(task)
                    waiting.extend(task.after)

    seen: set[Task] = set()
    for slot in windows.slots:
        if slot.starts or slot.task.link_seconds or not slot.is_taken:
            yield from catch_up()
        if slot.starts:
            yield from run(slot.starts)
        yield from run(slot.task)
    for task in tasks:
        yield from with_ancestors(task, done)


def _is_ready(task: Task, done: set[Task]) -> bool:
    """Whether all that it waits for has run, or is lazy and could."""
    stack, seen = [*task.before], set()
    while stack:
        if (other := stack.pop()) not in done and other not in seen:
            if other.role is not Role.LAZY:
                return False
            seen.add(other)
            stack += other.before
    return True


def _epilogue_of(task: Task) -> Task | None:
    """Return the only reader of a product of two matrices, if XLA may fold it into that."""
    reader = task.after[0].step if len(task.after) == 1 and not _is_batched(task) else None
    return task.after[0] if isinstance(reader, Compute) and reader.op.name in _EPILOGUES else None


def _is_batched(task: Task) -> bool:
    """XLA rearranges the operands and results of such a matmul, within the kernels around it."""
    op = task.step.op if isinstance(task.step, Compute) else None
    return bool(op and op.name == "dot_general" and op.params["dimension_numbers"][1][0])


def _ties(ordered: list[Task]) -> dict[Compute | ScheduledMove, Tie]:
    """Each takes what is sent next, and the results of matmuls and collectives since the last."""
    places = {task: number for number, task in enumerate(ordered)}
    last_reads = {copy: places[task] for task in ordered for copy in task.reads}
    writers = {copy: task for task in ordered for copy in task.writes}
    buffers: set[Copy] = set()
    recent: list[Copy] = []
    ties: dict[Compute | ScheduledMove, Tie] = {}
    tie, start = Tie([], ()), 0
    for place, task in enumerate(ordered):
        if task.link_seconds and task.role is not Role.TAIL:
            live = (
                copy
                for copy in recent
                if last_reads.get(copy, place) >= place or writers[copy].link_seconds
            )
            copies = [*dict.fromkeys(filter(_can_be_tied, [*task.reads, *live]))]
            sent = [*filter(_can_be_tied, task.reads)]
            is_trailing = task.role is Role.TRAILING and sent == task.reads
            tie = ties[members_of(task.step)[0]] = Tie(copies, sent, is_trailing)
            recent, start = [], place
        if task.is_heavy and {*tie.copies}.isdisjoint(
            earlier := [*_read_since(task, start, writers, places)]
        ):
            # It would be free to run before the collective that it is to hide.
            operands = (
                [] if _is_batched(task) else [c for c in task.reads if _is_computed(writers.get(c))]
            )
            own = (copy for copy in earlier if copy in buffers or copy in operands)
            tie.copies.extend([*filter(_can_be_tied, own)][:1])
        previous = ordered[place - 1]
        is_epilogue = not buffers.isdisjoint(previous.writes) and _epilogue_of(previous) is task
        if task.is_heavy or task.link_seconds or is_epilogue:
            buffers.update(task.writes)
            recent += task.writes
    return ties


def _is_computed(writer: Task | None) -> bool:
    return writer is not None and writer.seconds > 0


def _read_since(
    task: Task, start: int, writers: dict[Copy, Task], places: dict[Task, int]
) -> Iterator[Copy]:
    """Yield the copies from before a place that a task reads, also by way of later tasks."""
    stack, seen = [task], {task}
    while stack:
        for copy in stack.pop().reads:
            if (writer := writers.get(copy)) is None or places[writer] < start:
                yield copy
            elif writer not in seen:
                seen.add(writer)
                stack.append(writer)


def _can_be_tied(copy: Copy) -> bool:
    value = copy[0]
    return value.constant is None and not value.is_opaque and not value.is_offloaded
