"""The quick solver: mini-bucket elimination, after Dechter and Rish.

Each choice in turn is replaced by a table of the least cost for each setting of its neighbours.
That is exact, and takes linear time on a chain of layers. Where a table would grow too large, the
choice is eliminated from several smaller groups of tables, and the result may miss the optimum.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from reshard.partitioner.problem.problem import Answer, Floats, Problem

Scope: TypeAlias = tuple[int, ...]
"""The choices that the dims of a table stand for, in rising order."""

_MOST_ENTRIES = 1 << 15
_MANY_TABLES = 24
"""A choice with more tables, such as that of a mask which all layers read, waits for its turn."""


def solve(problem: Problem) -> Answer:
    """Return cheap picks. It takes no notice of limits."""
    tables = _Tables(problem)
    queue = [(tables.weight(choice), choice) for choice in tables.scopes]
    weights = {choice: weight for weight, choice in queue}
    heapq.heapify(queue)
    taken: list[tuple[int, dict[Scope, Floats]]] = []
    while queue:
        weight, choice = heapq.heappop(queue)
        if weights.get(choice) != weight:
            continue
        del weights[choice]
        taken.append((choice, own := tables.take_out(choice)))
        for other in {other for scope in own for other in scope} - {choice}:
            if (weight := tables.weight(other)) != weights[other]:
                weights[other] = weight
                heapq.heappush(queue, (weight, other))

    picks = [0] * len(problem.cost.vectors)
    for choice, own in reversed(taken):
        rows = (
            table[tuple([slice(None) if other == choice else picks[other] for other in scope])]
            for scope, table in own.items()
        )
        picks[choice] = int(np.argmin(sum(rows)))
    return Answer(picks)


class _Tables:
    """What is left of a problem. Choices with a single candidate are in none of its tables."""

    def __init__(self, problem: Problem) -> None:
        self._sizes = sizes = problem.sizes
        self._tables: dict[Scope, Floats] = {}
        self.scopes: dict[int, dict[Scope, None]] = {c: {} for c, n in enumerate(sizes) if n > 1}
        for choice in self.scopes:
            self._add((choice,), problem.cost.vectors[choice])
        for first, second, entries in problem.cost.tables:
            scope = tuple([choice for choice in sorted((first, second)) if sizes[choice] > 1])
            self._add(scope, (entries if first < second else entries.T).squeeze())

    def weight(self, choice: int) -> float:
        """Return how many entries the table would have that taking a choice out leaves."""
        scopes = self.scopes[choice]
        if len(scopes) > _MANY_TABLES:
            return math.inf
        return self._entries({other for scope in scopes for other in scope} - {choice})

    def take_out(self, choice: int) -> dict[Scope, Floats]:
        """Return the tables of a choice, and leave their least sum over its candidates."""
        own = {scope: self._tables.pop(scope) for scope in self.scopes.pop(choice)}
        for scope in own:
            for other in scope:
                if other != choice:
                    del self.scopes[other][scope]
        sums = [self._summed(choice, {s: own[s] for s in group}) for group in self._groups(own)]
        if len(sums) > 1:
            # Moment matching: with equal shares of each candidate's cost, groups tend to agree.
            least = [table.reshape(len(table), -1).min(1) for _, table in sums]
            share = np.round(np.mean(least, axis=0))
            pairs = zip(sums, least, strict=True)
            sums = [(scope, (table.T + (share - own)).T) for (scope, table), own in pairs]
        for scope, table in sums:
            self._add(scope, table.min(0))
        return own

    def _groups(self, scopes: Iterable[Scope]) -> list[list[Scope]]:
        groups: list[tuple[set[int], list[Scope]]] = []
        for scope in sorted(scopes, key=len, reverse=True):
            for choices, members in groups:
                wider = choices.union(scope)
                if len(wider) == len(choices) or self._entries(wider) <= _MOST_ENTRIES:
                    choices.update(scope)
                    members.append(scope)
                    break
            else:
                groups.append(({*scope}, [scope]))
        return [members for _, members in groups]

    def _summed(self, choice: int, tables: dict[Scope, Floats]) -> tuple[Scope, Floats]:
        """Return the sum of some tables with `choice` as its first dim, and the other dims."""
        order = sorted({other for scope in tables for other in scope})
        shapes = ([self._sizes[c] if c in scope else 1 for c in order] for scope in tables)
        first, *others = map(np.reshape, tables.values(), shapes)
        total, place = sum(others, first), order.index(choice)
        del order[place]
        return (*order,), total.transpose(place, *range(place), *range(place + 1, total.ndim))

    def _entries(self, choices: Iterable[int]) -> int:
        return math.prod([self._sizes[choice] for choice in choices])

    def _add(self, scope: Sequence[int], table: Floats) -> None:
        if scope := tuple(scope):
            known = self._tables.get(scope)
            self._tables[scope] = table if known is None else known + table
            for choice in scope:
                self.scopes[choice][scope] = None
