"""`Problem`: choices, what each of their candidates costs, and what each pair costs together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]


class PairCosts(NamedTuple):
    """A number for each pair of candidates of two choices, with a row for each of the first."""

    first: int
    second: int
    entries: Floats


class Sum(NamedTuple):
    """A number that depends on the picks: the sum of one entry of each vector and each table."""

    vectors: Mapping[int, Floats]
    tables: Sequence[PairCosts]

    def at(self, picks: Sequence[int]) -> float:
        own = sum(vector[picks[choice]] for choice, vector in self.vectors.items())
        return float(own + sum(t.entries[picks[t.first], picks[t.second]] for t in self.tables))

    def plus(self, other: Sum, weight: float) -> Sum:
        vectors = dict(self.vectors)
        for choice, vector in other.vectors.items():
            vectors[choice] = vectors.get(choice, 0) + weight * vector
        more = (table._replace(entries=weight * table.entries) for table in other.tables)
        return Sum(vectors, [*self.tables, *more])


class Limit(NamedTuple):
    """The bytes that are held at one moment, and how many may be."""

    held: Sum
    most: float


class Problem(NamedTuple):
    """Pick one candidate for each choice, such that the cost is least and the limits are kept.

    The choices are numbered from 0, and each has a vector in `cost`.
    """

    cost: Sum
    limits: Sequence[Limit] = ()

    @property
    def sizes(self) -> list[int]:
        """How many candidates each choice has."""
        return [len(self.cost.vectors[choice]) for choice in range(len(self.cost.vectors))]


class Answer(NamedTuple):
    """The number of one candidate for each choice, and a cost that no picks beat."""

    picks: Sequence[int]
    bound: float = 0
