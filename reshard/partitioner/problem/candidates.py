"""The few strategies of each node that are worth choosing among.

The user's layouts are carried forwards through the nodes, what the readers want is carried
backwards, and both forwards once more. At each visit a node keeps its best strategies.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence

from reshard.hardware.machine import can_overlap
from reshard.ir.graph import Value
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.cost_model import CostModel
from reshard.partitioner.problem.dims import AlignedDims
from reshard.partitioner.problem.exposure import before_matmuls
from reshard.partitioner.problem.node_classes import AllowedMoves, Candidates, node_classes
from reshard.partitioner.problem.nodes import Loop, Node, Nodes, Role, flattened
from reshard.partitioner.problem.partial_guard import NO_AXES, PartialGuard
from reshard.partitioner.problem.ranking import Neighbours, Offer, Priced, Ranker, Ranking

_SMALL_STACK = 1 << 14
"""A stack of no more elements may move as a whole."""
_MOST_TURNS = 3
"""How often a loop's body is visited for the layouts of its carries to settle."""


def candidates_of(
    nodes: Nodes, guard: PartialGuard, cost_model: CostModel, strict: bool
) -> tuple[dict[Node, Candidates], dict[Value, TensorSpec]]:
    """Return the candidates of every node, and the natural layout of every value."""
    search = _Propagation(nodes, guard, cost_model, strict)
    _sweep(nodes.items, search.forwards, 1)
    search.kept.clear()
    _sweep(nodes.items, search.backwards, -1)
    _sweep(nodes.items, search.forwards, 1)
    candidates = {node: search.kept[node] for node in flattened(nodes.items)}
    return candidates, {value: offer.natural for value, offer in search.offers.items()}


def _sweep(items: Sequence[Node | Loop], visit: Callable[[Node], bool], step: int) -> None:
    for item in items[::step]:
        if isinstance(item, Node):
            visit(item)
            continue
        for node in item.carries:
            visit(node)
        for _ in range(_MOST_TURNS):
            _sweep(item.body, visit, step)
            if True not in [*map(visit, item.carries)]:
                break


class _Propagation:
    """Each visit of a node returns whether it has changed anything for the node's neighbours."""

    def __init__(
        self, nodes: Nodes, guard: PartialGuard, cost_model: CostModel, strict: bool
    ) -> None:
        self._guard, self._strict = guard, strict
        self._ranker, self._repeats = Ranker(cost_model, strict), nodes.repeats
        self._classes = node_classes(nodes, cost_model)
        # To move a large stack is to copy it. Its rows move inside the loop instead.
        stacks = [n.reads[0] for n in self._classes if n.role is Role.ROWS]
        stacks += [n.writes[0] for n in self._classes if n.role is Role.STACK]
        self._stacks = {v for v in stacks if v.size > _SMALL_STACK and not strict}
        dims = AlignedDims(self._classes)
        # A matmul gains so much from a good cut that it tries those from far away too.
        matmuls = (node for node, node_class in self._classes.items() if node_class.is_matmul)
        self._seeds = {node: (*dims.seeds(node),) for node in matmuls}
        can_scatter = can_overlap(cost_model.options.machine) and not strict
        self._scattered = before_matmuls(nodes) if can_scatter else set()
        self.offers: dict[Value, Offer] = {}
        self._wants: dict[Value, dict[tuple[Node, int], Priced]] = collections.defaultdict(dict)
        self._same = functools.cache(Candidates)
        self._joined = functools.cache(self._join)
        self.kept: dict[Node, Candidates] = {}

    def forwards(self, node: Node) -> bool:
        context, ranking = self._visit(node)
        old = [self.offers.get(value) for value in node.writes]
        for value, offer, wanted in zip(node.writes, ranking.offers, context.wants, strict=True):
            if wanted and len(self._wants[value]) > 1:
                offer = self._ranker.shared(offer, wanted, self._repeats[value])
            self.offers[value] = offer
        return old != [self.offers[value] for value in node.writes]

    def backwards(self, node: Node) -> bool:
        has_changed = False
        for number, wanted in enumerate(self._visit(node)[1].wants):
            readers = self._wants[node.reads[number]]
            has_changed |= readers.get((node, number)) is not wanted
            readers[node, number] = wanted
        return has_changed

    def _visit(self, node: Node) -> tuple[Neighbours, Ranking]:
        is_held = node.role in (Role.STACK, Role.CARRY)
        context = Neighbours(
            self._classes[node],
            tuple(map(self.offers.get, node.reads)),
            tuple(map(self._wanted, node.writes)),
            tuple([self._asked(node, value) for value in node.reads]),
            self._guard.needed_axes(node.writes[0]) if is_held else NO_AXES,
            self._seeds.get(node, ()),
            not self._scattered.isdisjoint(node.writes),
        )
        ranking = self._ranker.ranking(context)
        self.kept[node] = self._joined(context, self.kept.get(node))
        return context, ranking

    def _wanted(self, value: Value) -> Priced | None:
        found = None
        for wanted in self._wants.get(value, {}).values():
            found = self._ranker.merged(found, wanted, self._repeats[value]) if found else wanted
        return found

    def _asked(self, node: Node, value: Value) -> AllowedMoves:
        if value in self._stacks:
            return AllowedMoves.NOTHING
        if not self._strict or node.role is Role.PIN:
            return AllowedMoves.ANYTHING
        return (
            AllowedMoves.SUMS
            if node.op and self._guard.pin_after(node.op, value)
            else AllowedMoves.NOTHING
        )

    def _join(self, context: Neighbours, earlier: Candidates | None) -> Candidates:
        """Return the best strategies now, with the earlier ones."""
        best, others = self._ranker.ranking(context).best, earlier.strategies if earlier else ()
        return self._same(context.node_class, (*dict.fromkeys([*best, *others]),), context.asked)
