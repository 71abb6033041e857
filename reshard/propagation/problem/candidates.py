"""The few strategies of each node that are worth choosing among.

The user's layouts are carried forwards through the nodes, what the readers want is carried
backwards, and both forwards once more. At each visit a node keeps its best strategies.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from reshard.layout.spec import TensorSpec
from reshard.propagation.graph import Value
from reshard.propagation.problem.dims import Dims
from reshard.propagation.problem.kinds import Asked, Candidates, kinds_of
from reshard.propagation.problem.nodes import Loop, Node, Nodes, Role, flattened
from reshard.propagation.problem.pending import NO_AXES, Axes, Guard, unasked_after
from reshard.propagation.problem.prices import Prices
from reshard.propagation.problem.ranking import Context, Offer, Priced, Ranker, Ranking

_SMALL_STACK = 1 << 14
"""A stack of no more elements may move as a whole."""
_MOST_TURNS = 3
"""How often a loop's body is visited for the layouts of its carries to settle."""


class _Change(NamedTuple):
    """What a visit has changed for the neighbours of a node."""

    layouts: bool
    sums: bool = False


def candidates_of(
    nodes: Nodes, guard: Guard, unasked: dict[Value, Axes], prices: Prices, strict: bool
) -> tuple[dict[Node, Candidates], dict[Value, TensorSpec]]:
    """Return the candidates of every node, and the natural layout of every value.

    Args:
        unasked: The unasked sums among the arguments.
    """
    search = _Search(nodes, guard, dict(unasked), prices, strict)
    _sweep(nodes.items, search.forwards, 1)
    search.kept.clear()
    _sweep(nodes.items, search.backwards, -1)
    _sweep(nodes.items, search.forwards, 1)
    candidates = {node: search.kept[node] for node in flattened(nodes.items)}
    return candidates, {value: offer.natural for value, offer in search.offers.items()}


def _sweep(items: Sequence[Node | Loop], visit: Callable[[Node], _Change], step: int) -> None:
    for item in items[::step]:
        if isinstance(item, Node):
            visit(item)
            continue
        for node in item.carries:
            visit(node)
        turns, is_settled = 0, False
        while not is_settled:
            _sweep(item.body, visit, step)
            turns, changes = turns + 1, [*map(visit, item.carries)]
            is_settled = not any(c.sums or (c.layouts and turns < _MOST_TURNS) for c in changes)


class _Search:
    def __init__(
        self, nodes: Nodes, guard: Guard, unasked: dict[Value, Axes], prices: Prices, strict: bool
    ) -> None:
        self._guard, self._unasked, self._strict = guard, unasked, strict
        self._ranker, self._repeats = Ranker(prices, strict), nodes.repeats
        self._kinds = kinds_of(nodes, prices)
        # To move a large stack is to copy it. Its rows move inside the loop instead.
        stacks = [n.reads[0] for n in self._kinds if n.role is Role.ROWS]
        stacks += [n.writes[0] for n in self._kinds if n.role is Role.STACK]
        self._stacks = {v for v in stacks if v.size > _SMALL_STACK and not strict}
        dims = Dims(self._kinds)
        # A product gains so much from a good cut that it tries those from far away too.
        self._seeds = {n: (*dims.seeds(n),) for n, kind in self._kinds.items() if kind.is_product}
        self.offers: dict[Value, Offer] = {}
        self._wants: dict[Value, dict[tuple[Node, int], Priced]] = collections.defaultdict(dict)
        self._same = functools.cache(Candidates)
        self._joined = functools.cache(self._join)
        self._unasked_after = functools.cache(self._unasked_after_any)
        self.kept: dict[Node, Candidates] = {}

    def forwards(self, node: Node) -> _Change:
        context, ranking = self._visit(node)
        old = [self.offers.get(value) for value in node.writes]
        for value, offer, wanted in zip(node.writes, ranking.offers, context.wants, strict=True):
            if wanted and len(self._wants[value]) > 1:
                offer = self._ranker.shared(offer, wanted, self._repeats[value])
            self.offers[value] = offer
        before = tuple([self._unasked.get(value, NO_AXES) for value in node.reads])
        has_grown = False
        for value, axes in zip(
            node.writes, self._unasked_after(self.kept[node], before), strict=True
        ):
            if not axes <= (known := self._unasked.get(value, NO_AXES)):
                self._unasked[value], has_grown = known | axes, True
        return _Change(old != [self.offers[value] for value in node.writes], has_grown)

    def backwards(self, node: Node) -> _Change:
        has_changed = False
        for number, wanted in enumerate(self._visit(node)[1].wants):
            readers = self._wants[node.reads[number]]
            has_changed |= readers.get((node, number)) is not wanted
            readers[node, number] = wanted
        return _Change(has_changed)

    def _visit(self, node: Node) -> tuple[Context, Ranking]:
        blocked = tuple([self._blocked(node, number) for number in range(len(node.reads))])
        is_held = node.role in (Role.STACK, Role.CARRY)
        context = Context(
            self._kinds[node],
            tuple(map(self.offers.get, node.reads)),
            tuple(map(self._wanted, node.writes)),
            tuple([self._asked(node, *pair) for pair in zip(node.reads, blocked, strict=True)]),
            blocked,
            self._guard.needed_axes(node.writes[0]) if is_held else NO_AXES,
            self._seeds.get(node, ()),
        )
        ranking = self._ranker.ranking(context)
        self.kept[node] = self._joined(context, self.kept.get(node))
        return context, ranking

    def _wanted(self, value: Value) -> Priced | None:
        found = None
        for wanted in self._wants.get(value, {}).values():
            found = self._ranker.merged(found, wanted, self._repeats[value]) if found else wanted
        return found

    def _blocked(self, node: Node, operand: int) -> Axes:
        unasked = self._unasked.get(node.reads[operand])
        return (
            self._guard.blocked_axes(node.op, operand, unasked) if unasked and node.op else NO_AXES
        )

    def _asked(self, node: Node, value: Value, blocked: Axes) -> Asked:
        if value in self._stacks:
            return Asked.NOTHING
        if not self._strict or node.role is Role.PIN:
            return Asked.ANYTHING
        is_early = blocked and node.op and self._guard.pin_after(node.op)
        return Asked.SUMS if is_early else Asked.NOTHING

    def _join(self, context: Context, earlier: Candidates | None) -> Candidates:
        """Return the best strategies now, with the earlier ones that scale no unsafe sum."""
        safe = (
            at
            for at in (earlier.strategies if earlier else ())
            if not any(
                axes.intersection(spec.geometry.partial_axes)
                for spec, axes in zip(at.operands, context.blocked, strict=True)
            )
        )
        found = dict.fromkeys([*self._ranker.ranking(context).best, *safe])
        return self._same(context.kind, (*found,), context.asked)

    @staticmethod
    def _unasked_after_any(candidates: Candidates, before: tuple[Axes, ...]) -> list[Axes]:
        found = (unasked_after(candidates.kind.node, at, before) for at in candidates.strategies)
        return [NO_AXES.union(*axes) for axes in zip(*found, strict=True)]
