"""From the windows of the collectives to an order of all steps, and barriers that hold XLA to it.

A tie opens each window, and another closes it. Between the two, XLA's scheduler finds only one
collective and the matmuls that are to hide it. What passes through a tie is a buffer in any case,
such as the result of a matmul, so no fusion is lost.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator

from reshard.partitioner.overlap.tasks import Task, TaskRole, with_ancestors
from reshard.partitioner.overlap.windows import OverlapWindows
from reshard.partitioner.schedule.schedule import Order
from reshard.partitioner.schedule.steps import Compute, Copy, Tie, members_of

_EPILOGUES = frozenset({"add", "add_any", "transpose"})
"""What a matmul can do to its own result."""
_SMALL = 1 << 20


def order_of(tasks: list[Task], windows: OverlapWindows) -> Order:
    builder = _Builder(tasks, windows)
    hidden = {members_of(task.step)[0]: seconds for task, seconds in windows.hidden.items()}
    return Order(tuple(task.step for task in builder.places), dict(builder.ties), hidden)


class _Builder:
    """Runs through the slots, and adds each task with the lazy ones before it.

    Attributes:
        places: The place of each task in the order.
        ties: The ties before each place.
    """

    def __init__(self, tasks: list[Task], windows: OverlapWindows) -> None:
        self.places: dict[Task, int] = {}
        self.ties: dict[int, list[Tie]] = collections.defaultdict(list)
        self._writers = {copy: task for task in tasks for copy in task.writes}
        self._unread = collections.Counter(copy for task in tasks for copy in task.reads)
        self._read_inside = {*self._unread}
        self._done: set[Task] = set()
        self._waiting: list[Task] = []
        self._buffers: set[Copy] = set()
        self._recent: list[Copy] = []
        """The buffers that were written since the last tie."""
        self._tie, self._tie_place = Tie([], ()), 0
        self._open: Task | None = None
        self._has_window = {slot.starts for slot in windows.slots}
        self._passed: set[Task] = set()
        for slot in windows.slots:
            collective = slot.starts or (slot.task if slot.task.link_seconds else None)
            if collective or not slot.is_taken or slot.task.is_exclusive:
                self._close()
                self._catch_up()
            if slot.starts:
                self._run_exposed_before(slot.task)
            self._run(collective or slot.task)
            self._run(slot.task)
        self._close()
        self._catch_up()
        for task in tasks:
            self._run(task)
        self._close()

    def _run(self, task: Task) -> None:
        """Add a task after all that it waits for. Of those, a collective has nothing behind it."""
        if task in self._done:
            return
        self._run_exposed_before(task)
        for one in [*with_ancestors(task, self._done)]:
            self._add(one)
        while (
            task in self.places
            and not self._buffers.isdisjoint(task.writes)
            and not task.link_seconds
        ):
            if (
                not (epilogue := _epilogue_of(task))
                or not self._done.issuperset(epilogue.before)
                or epilogue in self._done
            ):
                break
            self._done.add(task := epilogue)
            self._add(task, is_buffer=True)

    def _run_exposed_before(self, task: Task) -> None:
        pending = [*with_ancestors(task, self._done)]
        self._done.difference_update(pending)
        for other in pending[:-1]:
            if other.link_seconds and other not in self._has_window:
                self._run(other)
                self._close()

    def _add(self, task: Task, is_buffer: bool = False) -> None:
        if task.link_seconds and task.role is not TaskRole.TAIL:
            self._close()
            self._add_tie(task.reads, task.reads)
            self._open = task
        elif task.is_heavy:
            if task.is_exclusive:  # Or XLA may put off until after a loop what frees memory.
                self._add_tie([], [])
            self._hold_back(task)
        self.places[task] = len(self.places)
        self._unread.subtract(task.reads)
        self._waiting += task.after
        if task.is_heavy or task.link_seconds or is_buffer:
            self._buffers.update(task.writes)
            self._recent += task.writes
        elif task.role in (TaskRole.KERNEL, TaskRole.TAIL) and task.seconds:
            # Such as the loss. If XLA put it off, all that it is made from would stay.
            self._recent += (copy for copy in task.writes if copy[1].block_bytes <= _SMALL)

    def _close(self) -> None:
        if self._open:
            self._add_tie(self._open.writes, [])
            self._open = None

    def _add_tie(self, copies: list[Copy], sent: list[Copy]) -> None:
        """It also takes the newest buffers that are still to be read, or else the last tie's."""

        def live(among: list[Copy]) -> list[Copy]:
            return [c for c in among if self._unread[c] or c not in self._read_inside]

        anchors = live(self._recent) or live(self._tie.copies)
        copies = [*dict.fromkeys(filter(_can_be_tied, [*copies, *anchors]))]
        self._tie, self._tie_place, self._recent = (
            Tie(copies, [*filter(_can_be_tied, sent)]),
            len(self.places),
            [],
        )
        self.ties[self._tie_place].append(self._tie)

    def _hold_back(self, task: Task) -> None:
        """Tie an operand of a matmul that would otherwise be free to run before the last tie."""
        earlier = [*self._read_since_tie(task)]
        if {*self._tie.copies}.isdisjoint(earlier):
            written = (c for c in task.reads if c in self._writers and self._writers[c].seconds)
            operands = [] if _is_batched(task) else [*written]
            own = (copy for copy in earlier if copy in self._buffers or copy in operands)
            self._tie.copies.extend([*filter(_can_be_tied, own)][:1])

    def _read_since_tie(self, task: Task) -> Iterator[Copy]:
        """Yield the copies from before the last tie that a task reads, also by way of others."""
        stack, seen = [task], {task}
        while stack:
            for copy in stack.pop().reads:
                writer = self._writers.get(copy)
                if writer is None or self.places[writer] < self._tie_place:
                    yield copy
                elif writer not in seen:
                    seen.add(writer)
                    stack.append(writer)

    def _catch_up(self) -> None:
        """Run what frees memory: a sum that nothing hides, and whatever takes a sum's result."""
        while self._waiting:
            task = self._waiting.pop()
            if task in self._done or task in self._has_window:
                continue
            if task.role is TaskRole.LAZY and task not in self._passed and self._is_ready(task):
                self._passed.add(task)
                self._waiting += task.after
            elif task.role in (TaskRole.TAIL, TaskRole.TRAILING) and self._is_ready(task):
                self._run(task)
                self._close()

    def _is_ready(self, task: Task) -> bool:
        """Whether it waits only for lazy tasks."""
        stack, seen = [*task.before], set()
        while stack:
            if (other := stack.pop()) not in self._done and other not in seen:
                if other.role is not TaskRole.LAZY:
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


def _can_be_tied(copy: Copy) -> bool:
    value = copy[0]
    return value.constant is None and not value.is_opaque and not value.is_offloaded
