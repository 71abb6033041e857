"""The links inside a TPU slice: a grid whose axes wrap around only at their full length."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard.layout.cuts import Ints

_FULL_AXIS = 16
_LINKS = 4
"""A chip's bandwidth is that of all of its links, one to each neighbour."""


class LinkLoad(NamedTuple):
    """How many links the furthest message passes, and how many times longer its bytes take."""

    hops: int
    slowdown: float


class Torus(NamedTuple):
    """`places` has the row and the column of each mesh position in its slice."""

    shape: tuple[int, int]
    places: Ints

    def in_groups(self, members: Ints, is_all_to_all: bool) -> LinkLoad:
        """Return the load of a collective that runs in groups like this one, all at once."""
        hops, links, crossing = 0, 0.0, 0.0
        for length, places in zip(self.shape, self.places[members].T, strict=True):
            if (count := len(along := np.unique(places))) > 1:
                # Groups whose members are not neighbours share the links between them.
                span, stride = int(np.ptp(along)), int(np.diff(along).min())
                ways = 2 if length == _FULL_AXIS == span + stride else 1
                hops, links = hops + -(-span // ways), links + ways / stride
                # Half of the members of a line send half of their bytes over its middle link.
                crossing = max(crossing, count / 4 * stride / ways)
        if not links:
            return LinkLoad(0, 1)
        return LinkLoad(hops, _LINKS * max(1 / links, crossing * is_all_to_all))

    def between(self, senders: Ints, receivers: Ints, sizes: NDArray[Any]) -> LinkLoad:
        """Return the load of messages that go along their column first, and then along a row."""
        (start, end), hops, busiest = self.places[[senders, receivers]], 0, 0.0
        for axis, lines in enumerate((start[:, 1], end[:, 0])):
            length, steps = self.shape[axis], end[:, axis] - start[:, axis]
            if length == _FULL_AXIS:
                steps = (steps + length // 2) % length - length // 2
            # Links are counted twice around, so that a message that wraps is one range of them.
            loads = np.zeros((2, self.shape[1 - axis], 2 * length))
            first, way = (start[:, axis] + np.minimum(steps, 0)) % length, (steps < 0) * 1
            np.add.at(loads, (way, lines, first), sizes)
            np.add.at(loads, (way, lines, first + abs(steps)), -sizes)
            totals = loads.cumsum(axis=2).reshape(2, -1, 2, length).sum(axis=2)
            hops, busiest = hops + abs(steps), max(busiest, float(totals.max()))
        most = max(np.bincount(ends, sizes).max(initial=1) for ends in (senders, receivers))
        return LinkLoad(int(np.max(hops, initial=0)), max(_LINKS * busiest / most, 1))


def torus_of(seats: Ints) -> Torus:
    """Return the smallest slice with these chips, which are numbered row by row."""
    bits = int(seats.max()).bit_length()
    shape = 1 << bits // 2, 1 << (bits + 1) // 2
    return Torus(shape, np.column_stack(np.divmod(seats, shape[1])))


def torus_at(places: Ints) -> Torus:
    """Return the slice whose chips say where they are."""
    rows, columns = (places.max(axis=0) + 1).tolist()
    return Torus((rows, columns), places)
