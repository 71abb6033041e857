"""From nodes and their candidates to the choices of a problem, and back."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from reshard.ir.graph import Value
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.cost_model import CostModel
from reshard.partitioner.problem.node_classes import AllowedMoves, Candidates
from reshard.partitioner.problem.nodes import Node
from reshard.partitioner.problem.problem import Floats, PairCosts, Sum
from reshard.rules.rule import Strategy


@attrs.frozen(eq=False)
class Layouts:
    """The layout of a value under each candidate of a choice. They are interned."""

    specs: tuple[TensorSpec, ...]

    @functools.cached_property
    def distinct(self) -> tuple[list[TensorSpec], list[int]]:
        """Its different specs, and which of them each candidate has."""
        numbers = {spec: number for number, spec in enumerate(dict.fromkeys(self.specs))}
        return [*numbers], [numbers[spec] for spec in self.specs]


class Endpoint(NamedTuple):
    """Where a move starts or ends."""

    choice: int
    layouts: Layouts
    asked: AllowedMoves = AllowedMoves.ANYTHING

    def at(self, picks: Sequence[int]) -> TensorSpec:
        return self.layouts.specs[picks[self.choice]]


class Choices:
    """A choice for each node that leads, and one for each value that several others read.

    The latter is the layout of a copy that the readers share, and from which each takes its own.

    Args:
        leaders: For each node that has no choice of its own, the node whose pick it shares.
        repeats: How often the moves of each value count.
        check: Is called now and then, and may raise to give up.

    Attributes:
        produced, shared, reads: The layouts of each value as its producer makes it, of its shared
            copy, and of each node's operands.
    """

    def __init__(
        self,
        candidates: Mapping[Node, Candidates],
        leaders: Mapping[Node, Node],
        repeats: Mapping[Value, float],
        cost_model: CostModel,
        strict: bool = False,
        check: Callable[[], object] = lambda: None,
    ) -> None:
        self._check = check
        self._candidates, self._cost_model, self._strict = candidates, cost_model, strict
        self._same, self._table = functools.cache(Layouts), functools.cache(self._prices_between)
        self._copies = functools.cache(self._shared_copies)
        numbers = {n: c for c, n in enumerate(n for n in candidates if n not in leaders)}
        self._numbers = {node: numbers[leaders.get(node, node)] for node in candidates}
        self._vectors: dict[int, Floats] = {}
        self._tables: list[PairCosts] = []
        self._tables_of: dict[Value, slice] = {}
        self.produced: dict[Value, Endpoint] = {}
        self.shared: dict[Value, Endpoint] = {}
        self.reads: dict[Node, list[Endpoint]] = {}

        readers: dict[Value, dict[Endpoint, None]] = collections.defaultdict(dict)
        described = functools.cache(self._described)
        for node, found in candidates.items():
            choice, (own, columns) = self._numbers[node], described(found)
            self._vectors[choice] = self._vectors[choice] + own if choice in self._vectors else own
            self.reads[node] = [
                Endpoint(choice, *pair) for pair in zip(columns, found.asked, strict=False)
            ]
            for value, end in zip(node.reads, self.reads[node], strict=True):
                readers[value][end] = None
            for value, layouts in zip(node.writes, columns[len(node.reads) :], strict=True):
                self.produced[value] = Endpoint(choice, layouts)
        for value in self.produced:
            first = len(self._tables)
            self._add_moves(value, [*readers.get(value, ())], repeats[value])
            self._tables_of[value] = slice(first, len(self._tables))
        self.cost = Sum(self._vectors, self._tables)

    def chosen(self, picks: Sequence[int]) -> dict[Node, Strategy]:
        pairs = self._candidates.items()
        return {node: found.strategies[picks[self._numbers[node]]] for node, found in pairs}

    def price_of_moves(self, value: Value, picks: Sequence[int]) -> float:
        return Sum({}, self._tables[self._tables_of[value]]).at(picks)

    def _described(self, found: Candidates) -> tuple[Floats, list[Layouts]]:
        self._check()
        own = np.array([found.node_class.cost(at, self._strict) for at in found.strategies], float)
        columns = zip(*((*at.operands, *at.results) for at in found.strategies), strict=True)
        return own, [*map(self._same, columns)]

    def _add_moves(self, value: Value, ends: list[Endpoint], times: float) -> None:
        produced = source = self.produced[value]
        others = [end for end in ends if end.choice != produced.choice]
        if others[1:]:
            wanted = dict.fromkeys((end.layouts, end.asked) for end in others)
            layouts, entries = self._copies(produced.layouts, (*wanted,), times)
            source = self.shared[value] = Endpoint(len(self._vectors), layouts)
            self._vectors[source.choice] = np.zeros(len(layouts.specs))
            self._tables.append(PairCosts(produced.choice, source.choice, entries))
        for end in ends:
            if end.choice != produced.choice:
                entries = self._table(source.layouts, end.layouts, end.asked, times, False)
                self._tables.append(PairCosts(source.choice, end.choice, entries))
            elif end.layouts is not produced.layouts:
                own = self._table(produced.layouts, end.layouts, end.asked, times, True)
                self._vectors[end.choice] = self._vectors[end.choice] + own

    def _prices_between(
        self,
        sources: Layouts,
        targets: Layouts,
        asked: AllowedMoves,
        times: float,
        is_one_choice: bool,
    ) -> Floats:
        self._check()
        price = functools.partial(asked.price, self._cost_model)
        if is_one_choice:
            return np.array([*map(price, sources.specs, targets.specs)], float) * times
        (olds, rows), (news, columns) = sources.distinct, targets.distinct
        entries = np.array([[price(old, new) for new in news] for old in olds], float)
        return entries[rows][:, columns] * times

    def _shared_copies(
        self, produced: Layouts, readers: tuple[tuple[Layouts, AllowedMoves], ...], times: float
    ) -> tuple[Layouts, Floats]:
        """Return the layouts that a shared copy may have, and the prices of making it."""
        wanted = (spec for layouts, _ in readers for spec in layouts.specs)
        copies = self._same((*dict.fromkeys([*produced.specs, *wanted]),))
        if all(asked is AllowedMoves.ANYTHING for _, asked in readers):
            return copies, self._table(produced, copies, AllowedMoves.ANYTHING, times, False)
        found = self._table(produced, copies, AllowedMoves.NOTHING, times, False)
        for layouts, asked in readers:
            # A copy that one reader asks for serves the others too.
            is_asked = [[spec] == layouts.distinct[0] for spec in copies.specs]
            cheaper = np.minimum(found, self._table(produced, copies, asked, times, False))
            found = np.where(is_asked, cheaper, found)
        return copies, found
