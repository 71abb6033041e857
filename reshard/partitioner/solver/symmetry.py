"""Choices that look alike, as those of a model's layers do, are made once for all."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

from reshard.partitioner.problem.problem import Answer, Floats, Limit, PairCosts, Problem, Sum

_REACH = 3
"""Two choices are alike if all is the same within so many tables of them."""


class Symmetry:
    """The classes of alike choices in a cost, found by colour refinement (Weisfeiler-Leman)."""

    def __init__(self, cost: Sum) -> None:
        classes = _numbered([cost.vectors[choice].tobytes() for choice in range(len(cost.vectors))])
        for _ in range(_REACH):
            around: list[set[Hashable]] = [{own} for own in classes]
            # Equal tables are one object.
            for first, second, entries in cost.tables:
                around[first].add((id(entries), 0, classes[second]))
                around[second].add((id(entries), 1, classes[first]))
            classes = _numbered([*map(frozenset, around)])
        self._classes = classes

    def tied(self, problem: Problem) -> Problem:
        """Return the problem with one choice for each class."""
        limits = [Limit(self._tied(held), most) for held, most in problem.limits]
        return Problem(self._tied(problem.cost), limits)

    def untied(self, answer: Answer) -> Answer:
        return answer._replace(picks=[answer.picks[number] for number in self._classes])

    def _tied(self, given: Sum) -> Sum:
        classes, vectors = self._classes, dict[int, Floats]()
        for choice, vector in given.vectors.items():
            vectors[classes[choice]] = vectors.get(classes[choice], 0) + vector
        by_id = {id(table.entries): table.entries for table in given.tables}
        counts = collections.Counter((classes[a], classes[b], id(x)) for a, b, x in given.tables)
        tables = []
        for (first, second, key), count in counts.items():
            if first == second:
                vectors[first] = vectors.get(first, 0) + count * by_id[key].diagonal()
            else:
                tables.append(PairCosts(first, second, count * by_id[key]))
        return Sum(vectors, tables)


def _numbered(keys: Sequence[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
