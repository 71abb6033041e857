"""The strategies of one node, ranked by what is known of its neighbours.

This is min-sum message passing with a narrow beam. A producer sends an `Offer`, and a reader sends
the layouts that it wants. Both are short lists of layouts with prices. Equal lists are one object,
so equal nodes are ranked only once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.cost_model import CostModel, only_narrows
from reshard.partitioner.problem.node_classes import AllowedMoves, NodeClass
from reshard.partitioner.problem.nodes import Role
from reshard.partitioner.problem.partial_guard import AxisSet
from reshard.partitioner.problem.work import is_reduction
from reshard.rules.factors import Seed, axes_of, chains_of
from reshard.rules.rule import Strategy
from reshard.rules.strategies import Pending, settled, strategies

_WIDTH = 4
"""How many layouts of a value, and how many strategies of a node, are kept at a time."""
_SLACK = 1.5
"""Blocks that differ by less than this factor are cut as finely, and only padded otherwise."""
_SMALL = 16 << 10
"""A block of no more bytes may be held in any layout, for however long."""
_LEAST_SCATTERED = 4 << 20
"""For a smaller sum, a second collective costs more than it saves of the work between the two."""
_LONG_LIVED = (Role.BARRIER, Role.CARRY, Role.ROWS, Role.STACK)


@attrs.frozen(eq=False)
class Priced:
    """Some layouts of a value, each with how much more it costs than the first."""

    layouts: tuple[tuple[TensorSpec, float], ...]


class Offer(NamedTuple):
    """The layouts in which a value is cheap to make.

    Attributes:
        natural: The one that it has if every op keeps its operands' cuts, whatever that costs.
        shared: That of a copy which its readers are likely to have made in any case.
    """

    natural: TensorSpec
    priced: Priced
    shared: TensorSpec | None = None


class Neighbours(NamedTuple):
    """What is known around a node. A neighbour that has not been visited, or a constant, is None.

    Attributes:
        needed: The axes along which the sum of the first result is needed in the end.
        seeds: Cuts to try besides those of the offers and the wants.
        scatters: Whether to try a Partial operand scattered by rows, as sequence parallelism does.
    """

    node_class: NodeClass
    offers: tuple[Offer | None, ...]
    wants: tuple[Priced | None, ...]
    asked: tuple[AllowedMoves, ...]
    needed: AxisSet
    seeds: tuple[Seed, ...]
    scatters: bool = False


class Ranking(NamedTuple):
    """A node's best strategies, and what it offers to its readers and wants of its operands."""

    best: tuple[Strategy, ...]
    offers: tuple[Offer, ...]
    wants: tuple[Priced, ...]


Rows: TypeAlias = Iterable[tuple[TensorSpec, float]]


class Ranker:
    def __init__(self, cost_model: CostModel, strict: bool) -> None:
        self._cost_model, self._strict = cost_model, strict
        self._same = functools.cache(Priced)
        self.ranking = functools.cache(self._ranking)
        self.merged = functools.cache(self._merged)
        self.shared = functools.cache(self._shared)
        self._arrival = functools.cache(self._price_of_arrival)
        self._departure = functools.cache(self._price_of_departure)

    def _ranking(self, context: Neighbours) -> Ranking:
        node_class, offers, wants = context.node_class, context.offers, context.wants
        natural = self._natural(context)
        made = [[spec for spec, _ in offer.priced.layouts] if offer else [] for offer in offers]
        wanted = [[spec for spec, _ in want.layouts] if want else [] for want in wants]
        seeds = (*context.seeds, *(_scattered(made) if context.scatters else ()))
        found = [*dict.fromkeys([*self._strategies(context, made, wanted, seeds), natural])]
        if not self._strict:
            found = [*_as_finely_cut(context, found, natural)] or found

        def before(at: Strategy) -> list[float]:
            rows = zip(offers, at.operands, node_class.repeats, context.asked, strict=True)
            return [self._arrival(o.priced, *rest) if o else 0 for o, *rest in rows]

        def after(at: Strategy) -> float:
            pairs = zip(wants, at.results, strict=True)
            return sum(self._departure(want, spec, node_class.node.repeats) for want, spec in pairs)

        parts = [(at, before(at), node_class.cost(at, self._strict), after(at)) for at in found]
        rows = sorted(
            ((sum(early) + own + late, at, early, late) for at, early, own, late in parts),
            key=lambda row: row[0],
        )
        best = [at for _, at, _, _ in rows[:_WIDTH]]
        # One without Partial operands is always kept, so that a sum can be reduced here.
        plain = (at for _, at, _, _ in rows if not any(map(_is_partial, at.operands)))
        best += [natural] * (natural in found) + [next(plain, best[0])]
        return Ranking(
            (*dict.fromkeys(best),),
            tuple(
                Offer(spec, self._priced((at.results[n], t - late) for t, at, _, late in rows))
                for n, spec in enumerate(natural.results)
            ),
            tuple(
                self._priced((at.operands[n], t - early[n]) for t, at, early, _ in rows)
                for n in range(len(offers))
            ),
        )

    def _natural(self, context: Neighbours) -> Strategy:
        """Return the most finely cut strategy, of those that fit the operands if any do."""
        node_class, naturals = context.node_class, [o and o.natural for o in context.offers]
        made = [[spec] if spec else [] for spec in naturals]
        found = self._strategies(context, made, [[]] * len(context.wants))

        def pairs(at: Strategy) -> list[tuple[TensorSpec, TensorSpec]]:
            return [(a, b) for a, b in zip(naturals, at.operands, strict=True) if a]

        def rank(at: Strategy) -> tuple[float, ...]:
            return (
                0 if node_class.is_matmul else _largest_block(at),
                sum(spec.block_bytes for spec in at.results),
                sum(self._cost_model(*pair) for pair in pairs(at)),
            )

        found = [at for at in found if all(only_narrows(*pair) for pair in pairs(at))] or found
        most = _SLACK * min(map(node_class.flops, found))
        found = [at for at in found if node_class.flops(at) <= most]
        return min(found, key=rank) if found[1:] else found[0]

    def _strategies(
        self,
        context: Neighbours,
        made: Sequence[Sequence[TensorSpec]],
        wanted: Sequence[Sequence[TensorSpec]],
        more: Sequence[Seed] = (),
    ) -> Sequence[Strategy]:
        """Return the strategies that some layouts of the operands and results suggest."""
        node, blank = context.node_class.node, context.node_class.blank
        if node.constraint:
            known = itertools.chain(made[0] or blank.operands, *wanted)
            specs = dict.fromkeys(
                node.constraint(s) for spec in known for s in (spec, settled(spec))
            )
            return [Strategy((spec,), (spec,) * len(node.writes)) for spec in specs]
        seeds: dict[Seed, None] = {}
        pending: dict[Pending, None] = {}
        for number, layouts in enumerate([*made, *wanted]):
            for spec in layouts:
                if any(chains := chains_of(spec)):
                    seeds[number, chains] = None
                if number < len(made) and (reduce_type := spec.geometry.reduce_type):
                    pending[Pending(number, spec.geometry.partial_axes, reduce_type)] = None
        found = strategies(node.rule, blank, (*seeds, *more), (*pending,))
        if self._strict or not pending or node.rule.addends or node.rule.only:
            return found
        # A small pending sum is not worth turning a large operand into terms.
        sizes, sums = [value.size for value in node.reads], {p.operand for p in pending}

        def is_worth_it(at: Strategy) -> bool:
            terms = [n for n, spec in enumerate(at.operands) if _is_partial(spec)]
            return not terms or max(terms, key=lambda n: (sizes[n], n in sums)) in sums

        return [*filter(is_worth_it, found)]

    def _priced(self, rows: Rows) -> Priced:
        """Return the first few layouts of some rows, each at its least price."""
        least: dict[TensorSpec, float] = {}
        for spec, price in rows:
            if spec in least or len(least) < _WIDTH:
                least[spec] = min(price, least.get(spec, math.inf))
        floor = min(least.values())
        # Rounded, the prices soon repeat from layer to layer.
        return self._same(tuple((spec, float(f"{p - floor:.1e}")) for spec, p in least.items()))

    def _price_of_arrival(
        self, offered: Priced, spec: TensorSpec, repeats: int, asked: AllowedMoves
    ) -> float:
        price = functools.partial(asked.price, self._cost_model)
        return min(x + repeats * price(produced, spec) for produced, x in offered.layouts)

    def _price_of_departure(self, wanted: Priced | None, spec: TensorSpec, repeats: int) -> float:
        if wanted is None:
            # Nothing is known of the readers, but a sum is likely to be needed at last.
            return repeats * self._cost_model(spec, settled(spec)) / 2
        return min(x + repeats * self._cost_model(spec, end) for end, x in wanted.layouts)

    def _merged(self, first: Priced, second: Priced, repeats: int) -> Priced:
        """Return what two readers want of a copy that they share."""
        specs = dict.fromkeys(spec for spec, _ in (*first.layouts, *second.layouts))
        rows = [(s, sum(self._departure(w, s, repeats) for w in (first, second))) for s in specs]
        return self._priced(sorted(rows, key=lambda row: row[1]))

    def _shared(self, offer: Offer, wanted: Priced, repeats: int) -> Offer:
        """Return an offer with the copy that its readers are likely to share.

        A sum that one reader wants scattered is offered so to all. Otherwise a reader that knows of
        no cut, such as the norm that clips a gradient, would have it all-reduced.
        """

        def price(row: tuple[TensorSpec, float]) -> float:
            return row[1] + self._arrival(offer.priced, row[0], repeats, AllowedMoves.ANYTHING)

        copy = min(wanted.layouts, key=price)[0]
        terms = offer.priced.layouts[0][0].geometry.partial_axes
        scattered = (
            spec
            for spec, _ in wanted.layouts
            if not _is_partial(spec) and any(spec.placements[axis].is_shard() for axis in terms)
        )
        copies = ((spec, 0) for spec in dict.fromkeys([copy, *itertools.islice(scattered, 1)]))
        return Offer(offer.natural, self._same((*offer.priced.layouts, *copies)), copy)


def _scattered(made: Sequence[Sequence[TensorSpec]]) -> Iterator[Seed]:
    """Yield the cuts of each large Partial, with its axes on the first dim that they divide."""
    for number, layouts in enumerate(made):
        for spec in (s for s in layouts if _is_partial(s) and s.block_bytes >= _LEAST_SCATTERED):
            axes, chains = spec.geometry.partial_axes, chains_of(spec)
            dims = (
                d for d, n in enumerate(spec.block_shape[:-1]) if n % spec.geometry.count(axes) == 0
            )
            for dim in itertools.islice(dims, 1):
                finer = (*chains[dim], *((axis, Shard(0)) for axis in axes))
                yield number, (*chains[:dim], finer, *chains[dim + 1 :])


def _is_partial(spec: TensorSpec) -> bool:
    return bool(spec.geometry.partial_axes)


def _largest_block(at: Strategy) -> int:
    return max((spec.block_bytes for spec in (*at.operands, *at.results)), default=0)


def _as_finely_cut(
    context: Neighbours, found: Sequence[Strategy], natural: Strategy
) -> Iterator[Strategy]:
    """Leave out what would save communication by undoing the user's cuts.

    A matmul or a reduction stays shared among as many devices. What a loop or a remat holds stays
    as small, and so it is gathered or reduced inside, a layer at a time. And no result is made
    Partial just so that its sum falls to the caller.
    """
    node_class, node = context.node_class, context.node_class.node
    if node_class.is_matmul:
        most = _SLACK * node_class.flops(natural)
        yield from (at for at in found if node_class.flops(at) <= most)
    elif node.op and is_reduction(node.op):
        copy = context.offers[0] and context.offers[0].shared
        most = _SLACK * _largest_block(natural)
        yield from (at for at in found if at.operands[0] == copy or _largest_block(at) <= most)
    elif node.constraint and not node.writes:
        axes = {*natural.operands[0].geometry.partial_axes}
        yield from (at for at in found if axes.issuperset(at.operands[0].geometry.partial_axes))
    elif (role := node.role) in _LONG_LIVED:
        wanted = context.wants[0].layouts if context.wants[0] else ()
        cut_later = axes_of([chain for spec, _ in wanted for chain in spec.geometry.chains])
        reduced = context.needed if role is Role.STACK else context.needed & cut_later
        for at in found:
            size, terms = _largest_block(at), at.results[0].geometry.partial_axes
            is_lean = size <= _SLACK * _largest_block(natural)
            is_made_here = role in (Role.STACK, Role.CARRY)
            if size <= _SMALL or (is_lean and not (is_made_here and reduced & {*terms})):
                yield at
    else:
        yield from found
