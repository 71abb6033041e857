"""`LiveSet`: what a schedule holds at its peak, as a limit on the choices that led to it."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.ir.graph import Value
from reshard.ir.markers import RECOMPUTED
from reshard.partitioner.memory.peak import Peak
from reshard.partitioner.problem.choices import Choices, Endpoint, Layouts
from reshard.partitioner.problem.nodes import Node
from reshard.partitioner.problem.problem import Floats, Limit, PairCosts, Sum
from reshard.partitioner.schedule.laid_graph import along
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import AFTER
from reshard.utils.caches import cached


class _LiveCopies(NamedTuple):
    """A number of copies of a value, in its producer's layout, the shared one, or a reader's."""

    value: Value
    copies: float
    is_shared: bool = False
    reader: tuple[Node, int] | None = None


class LiveSet:
    """The buffers that are live at a schedule's peak, with their sizes as a sum over the choices.

    It assumes that the same values are live at that point under any other choice of layouts.
    The bytes that depend on no choice are a constant.

    Args:
        droppable: The residuals that depend on what is recomputed, and not on the layouts.

    Attributes:
        dropped_bytes: What those take.
    """

    def __init__(
        self,
        schedule: Schedule,
        peak: Peak,
        choices: Choices,
        picks: Sequence[int],
        droppable: Collection[Value],
    ) -> None:
        origins = dict(_origins(schedule))
        readers = collections.defaultdict(list)
        for node in choices.reads:
            for number, read in enumerate(node.reads):
                readers[read].append((node, number))
        self._copies: list[_LiveCopies] = []
        self._rest, self.dropped_bytes = peak.size, 0
        for buffer in peak.held:
            value = origins.get(buffer.value, buffer.value) if buffer.value else None
            is_clone = buffer.op is not None and buffer.op.scope.endswith(RECOMPUTED)
            if value in droppable and not is_clone:
                self.dropped_bytes += buffer.size
                self._rest -= buffer.size
                continue
            value = schedule.origins.get(value, value) if value else None
            if value is None or value not in choices.produced or not buffer.size:
                continue
            ways = [_LiveCopies(value, 0), _LiveCopies(value, 0, is_shared=True)]
            ways += [_LiveCopies(value, 0, reader=reader) for reader in readers[value]]
            specs = [_end(way, choices).at(picks) for way in ways]
            # The scratch of a move grows with the larger of its ends.
            spec = buffer.spec or max(specs, key=lambda spec: spec.block_bytes)
            spec = spec if spec.ndim == value.ndim else along(value, spec)  # A stack of it.
            if spec in specs:
                count = buffer.size / spec.block_bytes
                self._copies.append(ways[specs.index(spec)]._replace(copies=count))
                self._rest -= buffer.size

    def limit(self, choices: Choices, budget: int) -> Limit:
        as_produced = {one.value for one in self._copies if not one.is_shared and not one.reader}
        vectors: dict[int, Floats] = {}
        tables = []
        for one in self._copies:
            produced, end = choices.produced[one.value], _end(one, choices)
            if one.value in as_produced and end.choice != produced.choice:
                # A copy in the very layout that is held anyway takes no memory.
                entries = _sizes_if_other(produced.layouts, end.layouts, one.copies)
                tables.append(PairCosts(produced.choice, end.choice, entries))
            else:
                vectors[end.choice] = vectors.get(end.choice, 0) + one.copies * _sizes(end.layouts)
        return Limit(Sum(vectors, tables), budget - self._rest)


def _end(copies: _LiveCopies, choices: Choices) -> Endpoint:
    if copies.reader:
        return choices.reads[copies.reader[0]][copies.reader[1]]
    produced = choices.produced[copies.value]
    return choices.shared.get(copies.value, produced) if copies.is_shared else produced


@cached(1024)
def _sizes(layouts: Layouts) -> Floats:
    return np.array([spec.block_bytes for spec in layouts.specs], float)


@cached(256)
def _sizes_if_other(produced: Layouts, copies: Layouts, count: float) -> Floats:
    is_other = [[produced != copy for copy in copies.specs] for produced in produced.specs]
    return count * _sizes(copies) * np.array(is_other)


def _origins(schedule: Schedule) -> Iterator[tuple[Value, Value]]:
    """Yield each value that is gathered or computed again, with the one that it stands for."""
    yield from schedule.origins.items()
    for compute in schedule.computes:
        if compute.op.name == AFTER:
            yield compute.op.outputs[0], compute.op.inputs[0]
        for body in compute.bodies:
            yield from _origins(body)
