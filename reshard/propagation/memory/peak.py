"""The most memory that a schedule holds on one device, and what it holds then."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import attrs

from reshard.propagation.memory.kernels import Buffer, Kernel, Kernels
from reshard.propagation.schedule.schedule import Schedule

_GAPS = 1 / 8
"""Temporaries of different sizes and lives leave gaps, which add this share to them."""


class Peak(NamedTuple):
    """It counts arguments, results and temporaries, less what is donated."""

    size: int
    held: list[Buffer]


@attrs.define(eq=False)
class _Place:
    """Memory that is in use from one time to another, by buffers that overwrite each other."""

    buffers: list[tuple[int, Buffer]]
    first: int
    last: int

    @property
    def size(self) -> int:
        return self.buffers[0][1].size

    def at(self, time: int) -> Buffer:
        return next((b for t, b in reversed(self.buffers) if t <= time), self.buffers[0][1])


def peak_of(schedule: Schedule, donated: Collection[int] = ()) -> Peak:
    """Return the peak of a whole program, of which some arguments are donated."""
    program = Kernels(schedule)
    timeline = _Timeline(schedule.options.machine.backend.runs_breadth_first)
    places = timeline.add(program)
    arguments = [*program.inputs]
    spare = collections.defaultdict(list)
    for number in donated:
        spare[arguments[number].size].append(arguments[number])

    # The memory of a result is set aside from the start, and holds temporaries until it is written.
    results, hosts = [], []
    for buffer in program.outputs:
        place = places.get(buffer)
        if place in timeline.places:
            del timeline.places[place]
        first = place.first if place else 0
        if not spare[buffer.size]:
            results.append(buffer)
            hosts.append((buffer.size, 0, first))
        elif (free := timeline.last_reads.get(spare[buffer.size].pop(0), 0) + 1) < first:
            hosts.append((buffer.size, free, first))
        elif place and place.buffers[1:]:
            # What the result is made of cannot lie in an argument that is still to be read.
            timeline.places[_Place(place.buffers[:-1], first, place.buffers[-1][0])] = None
    temporaries = [*_not_hosted(timeline.places, hosts)]
    changes = [0] * (timeline.now + 2)
    for place in temporaries:
        changes[place.first] += place.size
        changes[place.last + 1] -= place.size
    time, most = max(enumerate(itertools.accumulate(changes)), key=lambda pair: pair[1])
    held = [*arguments, *results, *(p.at(time) for p in temporaries if p.first <= time <= p.last)]
    return Peak(sum(buffer.size for buffer in held) + int(most * _GAPS), held)


def _not_hosted(places: Collection[_Place], hosts: list[tuple[int, int, int]]) -> Iterator[_Place]:
    """Yield the places that no host has room for. A host is its size, and when it is free."""
    hosts.sort(reverse=True)
    for place in sorted(places, key=lambda place: -place.size):
        for number, (size, start, stop) in enumerate(hosts):
            if size < place.size:
                yield place
                break
            if start <= place.first and place.last < stop:
                gaps = (size, start, place.first), (size, place.last + 1, stop)
                hosts[number : number + 1] = [gap for gap in gaps if gap[1] < gap[2]]
                break
        else:
            yield place


class _Timeline:
    """The kernels of a program and of its bodies on one clock."""

    def __init__(self, is_breadth_first: bool) -> None:
        self._is_breadth_first, self.now = is_breadth_first, 0
        self.places: dict[_Place, None] = {}
        self.last_reads: dict[Buffer, int] = {}

    def add(self, program: Kernels) -> dict[Buffer, _Place]:
        kernels = _by_depth(program.kernels) if self._is_breadth_first else program.kernels
        last = {buffer: kernel for kernel in kernels for buffer in kernel.reads}
        last.update(dict.fromkeys(program.outputs, Kernel((), ())))
        places: dict[Buffer, _Place] = {}
        for kernel in kernels:
            self.now = start = self.now + 1
            for body in kernel.bodies:
                self._add_body(body)
            for buffer in kernel.reads:
                self.last_reads[buffer] = self.now
                if buffer in places:
                    places[buffer].last = self.now
            free = {b: None for b in kernel.in_place if b in places and last.get(b) is kernel}
            for buffer in kernel.writes:
                if old := next((b for b in free if b.size == buffer.size), None):
                    del free[old]
                    places[buffer] = places[old]
                    places[buffer].buffers.append((start, buffer))
                else:
                    places[buffer] = self._place(buffer, start)
            if kernel.scratch > 0 and kernel.writes:
                self._place(
                    Buffer(kernel.scratch, kernel.writes[0].value, None, kernel.writes[0].op), start
                )
        return places

    def _add_body(self, body: Kernels) -> None:
        """What a body returns is written into the results of the op around it."""
        places = self.add(body)
        for buffer in body.outputs:
            if buffer in places:
                self.places.pop(places[buffer], None)

    def _place(self, buffer: Buffer, start: int) -> _Place:
        place = _Place([(start, buffer)], start, self.now)
        if buffer.size:
            self.places[place] = None
        return place


def _by_depth(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return the kernels such that each runs as soon as those that it reads have run."""
    depths: dict[Kernel, int] = {}
    written: dict[Buffer, int] = {}
    for kernel in kernels:
        depths[kernel] = depth = 1 + max((written.get(b, 0) for b in kernel.reads), default=0)
        written.update(dict.fromkeys(kernel.writes, depth))
    return sorted(kernels, key=depths.__getitem__)
