"""`Problem`: choices, what each of their candidates costs, and what each pair costs together."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from reshard.layout.spec import TensorSpec
from reshard.propagation.graph import Value
from reshard.propagation.problem.candidates import Candidates
from reshard.propagation.problem.kinds import Asked
from reshard.propagation.problem.nodes import Node
from reshard.propagation.problem.prices import Prices

Floats: TypeAlias = NDArray[np.float64]


class Table(NamedTuple):
    """The price of the move between two choices, with a row for each candidate of the first."""

    first: int
    second: int
    prices: Floats


@attrs.frozen(eq=False)
class Problem:
    """Pick one candidate for each choice, such that the sum of costs and tables is least.

    The first choices are those of the nodes. Then there is one for each value with several readers:
    the layout of the copy that they share, and from which each takes its own.
    """

    costs: Sequence[Floats]
    tables: Sequence[Table]

    def total(self, picks: Sequence[int]) -> float:
        own = sum(costs[pick] for costs, pick in zip(self.costs, picks, strict=True))
        return float(own + sum(t.prices[picks[t.first], picks[t.second]] for t in self.tables))


Solver: TypeAlias = Callable[[Problem], Sequence[int]]


@attrs.frozen(eq=False)
class _Layouts:
    """The layout of a value under each candidate of a choice. Equal ones are one object."""

    specs: tuple[TensorSpec, ...]


class _End(NamedTuple):
    choice: int
    layouts: _Layouts
    asked: Asked = Asked.ANYTHING


def problem_of(
    candidates: Mapping[Node, Candidates],
    repeats: Mapping[Value, int],
    prices: Prices,
    strict: bool,
) -> Problem:
    """Return the problem whose first choices are the nodes of `candidates`, in their order."""
    same = functools.cache(_Layouts)

    @functools.cache
    def described(found: Candidates) -> tuple[Floats, list[_Layouts]]:
        own = np.array([found.kind.cost(at, strict) for at in found.strategies], float)
        columns = zip(*((*at.operands, *at.results) for at in found.strategies), strict=True)
        return own, [*map(same, columns)]

    @functools.cache
    def table(sources: _Layouts, targets: _Layouts, asked: Asked, times: int) -> Floats:
        rows = [[asked.price(prices, a, b) for b in targets.specs] for a in sources.specs]
        return np.array(rows, float) * times

    @functools.cache
    def shared(ends: tuple[tuple[_Layouts, Asked], ...], home: _Layouts, times: int) -> _Shared:
        copies = same((*dict.fromkeys([*home.specs, *(s for e, _ in ends for s in e.specs)]),))
        is_free = all(asked is Asked.ANYTHING for _, asked in ends)
        found = table(home, copies, Asked.ANYTHING if is_free else Asked.NOTHING, times)
        for layouts, asked in () if is_free else ends:
            # A copy that one reader asks for serves the others too.
            is_asked = [{spec} == {*layouts.specs} for spec in copies.specs]
            found = np.where(is_asked, np.minimum(found, table(home, copies, asked, times)), found)
        return _Shared(copies, found)

    costs: list[Floats] = []
    homes: dict[Value, _End] = {}
    readers: dict[Value, dict[_End, None]] = collections.defaultdict(dict)
    for choice, (node, found) in enumerate(candidates.items()):
        own, columns = described(found)
        costs.append(own)
        for value, layouts, asked in zip(node.reads, columns, found.asked, strict=False):
            readers[value][_End(choice, layouts, asked)] = None
        for value, layouts in zip(node.writes, columns[len(node.reads) :], strict=True):
            homes[value] = _End(choice, layouts)

    tables: list[Table] = []
    for value, home in homes.items():
        ends, times = readers.get(value, ()), repeats[value]
        if len(ends) > 1:
            kinds = dict.fromkeys((end.layouts, end.asked) for end in ends)
            copies, to_copies = shared((*kinds,), home.layouts, times)
            tables.append(Table(home.choice, len(costs), to_copies))
            home = _End(len(costs), copies)
            costs.append(np.zeros(len(copies.specs)))
        for end in ends:
            moves = table(home.layouts, end.layouts, end.asked, times)
            if end.choice == home.choice:
                costs[end.choice] = costs[end.choice] + moves.diagonal()
            else:
                tables.append(Table(home.choice, end.choice, moves))
    return Problem(costs, tables)


class _Shared(NamedTuple):
    """The layouts that a shared copy may have, and the prices of making it."""

    layouts: _Layouts
    prices: Floats
