"""The optimal solver: a problem as a mixed-integer program, for scipy's HiGHS.

Each candidate is a variable that is 0 or 1. The tables of two choices become a transport plan,
whose rows and columns add up to the variables of their candidates. Without a limit that binds, the
linear relaxation is nearly always whole already.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from reshard.propagation.problem.problem import Answer, Floats, Problem, Sum
from reshard.propagation.solver import quick

_GAP = 1e-3
_SCALE = 1e3
"""The size that the cost and the limits are scaled to, which suits the solver's tolerances."""
_PRICE_OF_EXCESS = 100
"""A limit that cannot be kept is exceeded. Each percent beyond it costs as much as all else."""


def solve(problem: Problem, seconds: float = math.inf, gap: float = _GAP) -> Answer:
    """Return the best picks that are found in so many seconds, within `gap` of the optimum."""
    # It takes a second to import, which only `auto_parallel` should pay.
    from scipy import optimize, sparse  # type: ignore[import-untyped]

    start = quick.solve(problem)
    sums = [problem.cost, *(limit.held for limit in problem.limits)]
    scales = np.array([_SCALE / max(one.at(start.picks), 1) for one in sums])
    program = _Program(problem.sizes, sums)
    cost, *held = np.concatenate(program.weights, axis=1) * scales[:, None]
    # The last variable is the excess over the limits.
    width, firsts = len(cost) + 1, program.firsts
    equations = sparse.coo_array(program.matrix(), shape=(len(program.totals), width))
    constraints = [optimize.LinearConstraint(equations, program.totals, program.totals)]
    for row, limit, scale in zip(held, problem.limits, scales[1:], strict=True):
        constraints.append(
            optimize.LinearConstraint(np.append(row, -scale / scales[1]), ub=limit.most * scale)
        )
    result = optimize.milp(
        np.append(np.minimum(cost, _SCALE * _PRICE_OF_EXCESS**2), _PRICE_OF_EXCESS),
        constraints=constraints,
        integrality=np.arange(width) < firsts[-1],
        options={"time_limit": max(seconds, 0.0), "mip_rel_gap": gap},
    )
    if result.x is None:
        return start
    picks = [int(result.x[first:end].argmax()) for first, end in itertools.pairwise(firsts)]
    return Answer(picks, max(result.mip_dual_bound, 0) / scales[0])


class _Program:
    """Variables, with the weight of each in every sum, and the equations between them."""

    def __init__(self, sizes: Sequence[int], sums: Sequence[Sum]) -> None:
        self.firsts = [0, *itertools.accumulate(sizes)]
        self._width = self.firsts[-1]
        self.weights = [np.zeros((len(sums), self._width))]
        self.totals = [1.0] * len(sizes)
        self._entries = [(np.repeat(range(len(sizes)), sizes), np.arange(self._width), 1.0)]
        for number, one in enumerate(sums):
            for choice, vector in one.vectors.items():
                self.weights[0][number, self._of(choice)] += vector
        for (first, second), entries in _by_pair(sizes, sums):
            self._add_plan(first, second, entries)

    def matrix(self) -> tuple[Floats, tuple[NDArray[np.int64], NDArray[np.int64]]]:
        rows, columns, values = zip(*self._entries, strict=True)
        filled = [np.full(len(row), value) for row, value in zip(rows, values, strict=True)]
        return np.concatenate(filled), (np.concatenate(rows), np.concatenate(columns))

    def _of(self, choice: int) -> NDArray[np.int64]:
        return np.arange(self.firsts[choice], self.firsts[choice + 1])

    def _add_plan(self, first: int, second: int, entries: Floats) -> None:
        """Candidates with equal entries, as those with the same layout have, share a row."""
        entries, rows = np.unique(entries, axis=1, return_inverse=True)
        entries, columns = np.unique(entries, axis=2, return_inverse=True)
        sides, shape = ((first, rows.ravel()), (second, columns.ravel())), entries.shape[1:]
        if 1 in shape:
            choice, places = sides[shape[0] == 1]
            self.weights[0][:, self._of(choice)] += entries.reshape(len(entries), -1)[:, places]
            return
        variables = self._width + np.arange(math.prod(shape))
        self.weights.append(entries.reshape(len(entries), -1))
        self._width += len(variables)
        for (choice, places), indices, length in zip(sides, np.indices(shape), shape, strict=True):
            self._entries.append((len(self.totals) + indices.ravel(), variables, 1.0))
            self._entries.append((len(self.totals) + places, self._of(choice), -1.0))
            self.totals += [0.0] * length


def _by_pair(sizes: Sequence[int], sums: Sequence[Sum]) -> Iterator[tuple[tuple[int, int], Floats]]:
    """Yield the tables of each pair of choices, added up, with a layer for each sum."""
    found: dict[tuple[int, int], Floats] = {}
    for number, one in enumerate(sums):
        for first, second, entries in one.tables:
            low, high = sorted((first, second))
            if (low, high) not in found:
                found[low, high] = np.zeros((len(sums), sizes[low], sizes[high]))
            found[low, high][number] += entries if first < second else entries.T
    return iter(found.items())
