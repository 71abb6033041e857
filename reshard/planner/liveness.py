"""Buffers with their live ranges, and the most memory that they take at once.

The models of a route's memory and of a whole program's list their buffers, and leave the rest here.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

import attrs


@attrs.define(eq=False)
class LiveRange:
    """Memory that is in use from the step that writes it to the last that reads it."""

    size: int
    first: int
    last: int


Range = TypeVar("Range", bound=LiveRange)


def changes_of(ranges: Iterable[LiveRange]) -> collections.Counter[int]:
    """Return by how many bytes the live memory grows at each step."""
    changes = collections.Counter({0: 0})
    for found in ranges:
        changes[found.first] += found.size
        changes[found.last + 1] -= found.size
    return changes


def peak_of_ranges(ranges: Iterable[LiveRange]) -> tuple[int, int]:
    """Return the most bytes that are live at once, and the first step at which they are.

    >>> peak_of_ranges([LiveRange(4, 0, 1), LiveRange(2, 1, 3), LiveRange(3, 2, 3)])
    (6, 1)
    """
    changes = changes_of(ranges)
    steps = sorted(changes)
    totals = itertools.accumulate(changes[step] for step in steps)
    return max(zip(totals, steps, strict=True), key=lambda pair: pair[0])


def not_placed_in(ranges: Iterable[Range], idle: Iterable[LiveRange]) -> Iterator[Range]:
    """Yield the ranges for which no idle memory has room, such as a result's before it is written.

    As in XLA, the largest are placed first, and one piece of memory holds one at a time.
    """
    gaps = sorted(((gap.size, gap.first, gap.last) for gap in idle), reverse=True)
    for found in sorted(ranges, key=lambda found: -found.size):
        for number, (size, first, last) in enumerate(gaps):
            if size < found.size:
                yield found
                break
            if first <= found.first and found.last <= last:
                rest = (size, first, found.first - 1), (size, found.last + 1, last)
                gaps[number : number + 1] = [gap for gap in rest if gap[1] <= gap[2]]
                break
        else:
            yield found
