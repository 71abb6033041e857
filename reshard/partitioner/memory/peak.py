"""The most memory that a schedule holds on one device, and what it holds then."""

from __future__ import annotations

import collections
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

import attrs

from reshard.partitioner.memory.kernels import Buffer, Kernel, Kernels
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import Compute, ScheduledMove, ScheduleStep, Tie, members_of
from reshard.planner.liveness import LiveRange, changes_of, not_placed_in, peak_of_ranges

_GAPS = 1 / 8
"""Temporaries of different sizes and lives leave gaps, which add this share to them."""
_GAPS_ON_ACCELERATORS = 0.19
"""There the scheduler also moves kernels apart, to fill the time of a collective."""


class Peak(NamedTuple):
    """The bytes of arguments, results and temporaries, less donations, and their buffers."""

    size: int
    held: list[Buffer]


@attrs.define(eq=False)
class _Allocation(LiveRange):
    """Memory that is in use from one time to another, by buffers that overwrite each other."""

    buffers: list[tuple[int, Buffer]]

    def at(self, time: int) -> Buffer:
        return next((b for t, b in reversed(self.buffers) if t <= time), self.buffers[0][1])


class MemoryUse(NamedTuple):
    """The peak, and what it takes to tell how much is held at other times.

    Attributes:
        fixed: The bytes of arguments and results, which are held throughout.
        gaps: The share that is added to the temporaries.
        steps: The step that runs at each time, if that is known.
    """

    peak: Peak
    fixed: int
    temporaries: Sequence[LiveRange]
    gaps: float
    steps: Sequence[ScheduleStep | Tie | None]

    def levels(
        self, among: Container[Compute | ScheduledMove]
    ) -> dict[Compute | ScheduledMove | None, int]:
        """Return the most that is held during each of some steps, and under None before them all.

        Moves that run together go by their first. What runs at any other step counts for the last
        of these before it.
        """
        changes = changes_of(self.temporaries)
        levels: dict[Compute | ScheduledMove | None, int] = {}
        held, last = 0, None
        for time, step in enumerate(self.steps):
            held += changes[time]
            if step and not isinstance(step, Tie) and members_of(step)[0] in among:
                last = members_of(step)[0]
            levels[last] = max(levels.get(last, 0), self.fixed + held + int(held * self.gaps))
        return levels


def peak_of(schedule: Schedule, donated: Collection[int] = ()) -> Peak:
    """Return the peak of a whole program, of which some arguments are donated."""
    return memory_use(schedule, donated).peak


def memory_use(schedule: Schedule, donated: Collection[int] = ()) -> MemoryUse:
    program = Kernels(schedule)
    timeline = _Timeline(schedule.options.machine.backend.runs_breadth_first)
    allocations = timeline.add(program)
    arguments = [*program.inputs]
    spare = collections.defaultdict(list)
    for number in donated:
        spare[arguments[number].size].append(arguments[number])

    # The memory of a result is set aside from the start, and holds temporaries until it is written.
    results, idle = [], []
    for buffer in program.outputs:
        allocation = allocations.get(buffer)
        if allocation in timeline.allocations:
            del timeline.allocations[allocation]
        first = allocation.first if allocation else 0
        if not spare[buffer.size]:
            results.append(buffer)
            idle.append(LiveRange(buffer.size, 0, first - 1))
        elif (free := timeline.last_reads.get(spare[buffer.size].pop(0), 0) + 1) < first:
            idle.append(LiveRange(buffer.size, free, first - 1))
        elif allocation and allocation.buffers[1:]:
            # What the result is made of cannot lie in an argument that is still to be read.
            earlier = _Allocation(
                allocation.size, first, allocation.buffers[-1][0], allocation.buffers[:-1]
            )
            timeline.allocations[earlier] = None
    temporaries = [*not_placed_in(timeline.allocations, idle)]
    most, time = peak_of_ranges(temporaries)
    held = [*arguments, *results, *(p.at(time) for p in temporaries if p.first <= time <= p.last)]
    gaps = _GAPS_ON_ACCELERATORS if schedule.options.machine.backend.overlaps else _GAPS
    fixed = sum(buffer.size for buffer in (*arguments, *results))
    peak = Peak(sum(buffer.size for buffer in held) + int(most * gaps), held)
    return MemoryUse(peak, fixed, temporaries, gaps, timeline.steps)


class _Timeline:
    """The kernels of a program and of its bodies on one clock."""

    def __init__(self, is_breadth_first: bool) -> None:
        self._is_breadth_first, self.now = is_breadth_first, 0
        self.allocations: dict[_Allocation, None] = {}
        self.last_reads: dict[Buffer, int] = {}
        self.steps: list[ScheduleStep | Tie | None] = [None]

    def add(self, program: Kernels) -> dict[Buffer, _Allocation]:
        kernels = _by_depth(program.kernels) if self._is_breadth_first else program.kernels
        last = {buffer: kernel for kernel in kernels for buffer in kernel.reads}
        last.update(dict.fromkeys(program.outputs, Kernel((), ())))
        allocations: dict[Buffer, _Allocation] = {}
        for kernel in kernels:
            self.now = start = self.now + 1
            self.steps.append(kernel.step)
            for body in kernel.bodies:
                self._add_body(body)
            for buffer in kernel.reads:
                self.last_reads[buffer] = self.now
                if buffer in allocations:
                    allocations[buffer].last = self.now
            free = {b: None for b in kernel.in_place if b in allocations and last.get(b) is kernel}
            for buffer in kernel.writes:
                if old := next((b for b in free if b.size == buffer.size), None):
                    del free[old]
                    allocations[buffer] = allocations[old]
                    allocations[buffer].buffers.append((start, buffer))
                else:
                    allocations[buffer] = self._allocate(buffer, start)
            if kernel.scratch > 0 and kernel.writes:
                self._allocate(
                    Buffer(kernel.scratch, kernel.writes[0].value, None, kernel.writes[0].op), start
                )
        return allocations

    def _add_body(self, body: Kernels) -> None:
        """What a body returns is written into the results of the op around it."""
        allocations = self.add(body)
        # A new carry needs memory of its own for as long as the old one is still read.
        olds = body.inputs if body.is_turn and not self._is_breadth_first else []
        ends = {
            new: self.last_reads.get(old, 0) for old, new in zip(olds, body.outputs, strict=False)
        }
        for buffer in body.outputs:
            if buffer in allocations and allocations[buffer].buffers[-1][0] < ends.get(buffer, 0):
                allocations[buffer].last = max(allocations[buffer].last, ends[buffer])
            elif buffer in allocations:
                self.allocations.pop(allocations[buffer], None)

    def _allocate(self, buffer: Buffer, start: int) -> _Allocation:
        allocation = _Allocation(buffer.size, start, self.now, [(start, buffer)])
        if buffer.size:
            self.allocations[allocation] = None
        return allocation


def _by_depth(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return the kernels such that each runs as soon as those that it reads have run."""
    depths: dict[Kernel, int] = {}
    written: dict[Buffer, int] = {}
    for kernel in kernels:
        depths[kernel] = depth = 1 + max((written.get(b, 0) for b in kernel.reads), default=0)
        written.update(dict.fromkeys(kernel.writes, depth))
    return sorted(kernels, key=depths.__getitem__)
