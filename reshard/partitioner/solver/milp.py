"""The optimal solver: a problem as a mixed-integer program, for scipy's HiGHS.

Each candidate is a variable that is 0 or 1. The tables of two choices become a transport plan,
whose rows and columns add up to the variables of their candidates. Without a limit that binds, the
linear relaxation is nearly always whole already. With one, the relaxation says how much each
variable would add to the cost at least. So the integer program is first solved without those that
add much, and with more of them only while they could still improve on its answer. This is
reduced-cost fixing.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from reshard.partitioner.problem.problem import Answer, Floats, Problem, Sum
from reshard.partitioner.solver import mini_bucket

_GAP = 5e-3
"""An answer this close to the optimum will do, unless the program has few variables."""
_FEW_VARIABLES = 2000
_SCALE = 1e3
"""The size that the cost and the limits are scaled to, which suits the solver's tolerances."""
_PRICE_OF_EXCESS = 100
"""A limit that cannot be kept is exceeded. Each percent beyond it costs as much as all else."""
_FIRST_MARGIN = 5e-4
"""At first, a variable that adds more than this share to the cost is left out."""
_TOLERANCE = 1e-6


def solve(problem: Problem, seconds: float = math.inf) -> Answer:
    """Return the best picks that are found in so many seconds."""
    # It takes a second to import, which only `auto_parallel` should pay.
    from scipy import optimize, sparse  # type: ignore[import-untyped]

    deadline, start = time.monotonic() + seconds, mini_bucket.solve(problem)
    sums = [problem.cost, *(limit.held for limit in problem.limits)]
    scales = np.array([_SCALE / max(one.at(start.picks), 1) for one in sums])
    program = _Milp(problem.sizes, sums)
    weights = np.concatenate(program.weights, axis=1) * scales[:, None]
    # The last variable is the excess over the limits.
    cost = np.append(np.minimum(weights[0], _SCALE * _PRICE_OF_EXCESS**2), _PRICE_OF_EXCESS)
    held = np.column_stack([weights[1:], -scales[1:] / scales[1:2]])
    most = np.array([limit.most for limit in problem.limits]) * scales[1:]
    totals, is_pick = program.totals, np.arange(len(cost)) < program.firsts[-1]
    equations = sparse.csc_array(program.matrix(), shape=(len(totals), len(cost)))

    # HiGHS's presolve can loop for ever, whatever the time limit, on variables that have no upper
    # bound. So it is off, and since the heuristics run it regardless, the variables get bounds.
    highest = np.append(np.ones(len(cost) - 1), np.inf)

    def settings(**more: float) -> dict[str, float]:
        return {"time_limit": max(deadline - time.monotonic(), 0.0), "presolve": False, **more}

    relaxed = optimize.linprog(
        cost, held, most, equations, totals, method="highs-ds", options=settings()
    )
    if not relaxed.success:
        return start
    added, bound = relaxed.lower.marginals, relaxed.fun
    is_whole = np.allclose(relaxed.x[is_pick], relaxed.x[is_pick].round(), atol=_TOLERANCE)
    best, least = (relaxed.x, bound) if is_whole else (None, math.inf)
    gap = _GAP if len(cost) > _FEW_VARIABLES else 0
    added[-1], margin = 0, _FIRST_MARGIN * bound + _TOLERANCE
    while least * (1 - gap) > bound + _TOLERANCE and time.monotonic() < deadline:
        kept = added <= margin
        found = optimize.milp(
            cost[kept],
            constraints=[(equations[:, kept], totals, totals), (held[:, kept], -np.inf, most)],
            integrality=is_pick[kept],
            bounds=(0, highest[kept]),
            options=settings(mip_rel_gap=gap / 2),
        )
        if found.x is not None:
            beyond = relaxed.fun + added[~kept].min(initial=math.inf)
            bound = max(bound, min(found.mip_dual_bound, beyond))
            if found.fun < least:
                best, least = np.zeros(len(cost)), found.fun
                best[kept] = found.x
        if kept.all():
            break
        enough = least * (1 - gap) - relaxed.fun
        margin = max(min(4 * margin, enough), added[~kept].min())
    if best is None:
        return start
    picks = [int(best[first:end].argmax()) for first, end in itertools.pairwise(program.firsts)]
    return Answer(picks, max(bound, 0) / scales[0])


class _Milp:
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
