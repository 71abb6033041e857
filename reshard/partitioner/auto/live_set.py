"""What a schedule holds at its peak, as a sum over the choices. Other picks would hold the same."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.ir.graph import Value
from reshard.partitioner.memory.peak import Peak
from reshard.partitioner.problem.choices import Choices, Endpoint, Layouts
from reshard.partitioner.problem.nodes import Node
from reshard.partitioner.problem.problem import Floats, Limit, PairCosts, Sum
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import AFTER
from reshard.utils.caches import cached


class _LiveCopies(NamedTuple):
    """So many copies of a value: as it is made, as its readers share it, or as one reads it."""

    value: Value
    copies: float
    is_shared: bool = False
    reader: tuple[Node, int] | None = None


class LiveSet:
    """One moment of a schedule. `rest` is what it holds that no choice accounts for."""

    def __init__(
        self, schedule: Schedule, peak: Peak, choices: Choices, picks: Sequence[int]
    ) -> None:
        origins = dict(_origins(schedule))
        readers = collections.defaultdict(list)
        for node in choices.reads:
            for number, read in enumerate(node.reads):
                readers[read].append((node, number))
        self._holdings: list[_LiveCopies] = []
        self._rest = peak.size
        for buffer in peak.held:
            value = origins.get(buffer.value, buffer.value) if buffer.value else None
            if value is None or value not in choices.homes or not buffer.size:
                continue
            ways = [_LiveCopies(value, 0), _LiveCopies(value, 0, is_shared=True)]
            ways += [_LiveCopies(value, 0, reader=reader) for reader in readers[value]]
            specs = [_end(way, choices).at(picks) for way in ways]
            # The scratch of a move grows with the larger of its ends.
            spec = buffer.spec or max(specs, key=lambda spec: spec.block_bytes)
            if spec in specs:
                count = buffer.size / spec.block_bytes
                self._holdings.append(ways[specs.index(spec)]._replace(copies=count))
                self._rest -= buffer.size

    def limit(self, choices: Choices, budget: int) -> Limit:
        at_home = {one.value for one in self._holdings if not one.is_shared and not one.reader}
        vectors: dict[int, Floats] = {}
        tables = []
        for one in self._holdings:
            home, end = choices.homes[one.value], _end(one, choices)
            if one.value in at_home and end.choice != home.choice:
                # A copy in the very layout that is held anyway takes no memory.
                entries = _sizes_if_other(home.layouts, end.layouts, one.copies)
                tables.append(PairCosts(home.choice, end.choice, entries))
            else:
                vectors[end.choice] = vectors.get(end.choice, 0) + one.copies * _sizes(end.layouts)
        return Limit(Sum(vectors, tables), budget - self._rest)


def _end(holding: _LiveCopies, choices: Choices) -> Endpoint:
    if holding.reader:
        return choices.reads[holding.reader[0]][holding.reader[1]]
    home = choices.homes[holding.value]
    return choices.shared.get(holding.value, home) if holding.is_shared else home


@cached(1024)
def _sizes(layouts: Layouts) -> Floats:
    return np.array([spec.block_bytes for spec in layouts.specs], float)


@cached(256)
def _sizes_if_other(homes: Layouts, copies: Layouts, count: float) -> Floats:
    is_other = [[home != copy for copy in copies.specs] for home in homes.specs]
    return count * _sizes(copies) * np.array(is_other)


def _origins(schedule: Schedule) -> Iterator[tuple[Value, Value]]:
    """Yield each value that stands for another, which is gathered again, with that other."""
    for compute in schedule.computes:
        if compute.op.name == AFTER:
            yield compute.op.outputs[0], compute.op.inputs[0]
        for body in compute.bodies:
            yield from _origins(body)
