"""The candidates of `auto_parallel`: all strategies of a leading node, each with its followers'."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

from reshard.ir.graph import Value
from reshard.layout.geometry import Chain
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import ReduceType, Shard, shard_on
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.auto.followers import Followers, is_view
from reshard.partitioner.problem.cost_model import CostModel
from reshard.partitioner.problem.dims import AlignedDims, ValueDim
from reshard.partitioner.problem.node_classes import (
    AllowedMoves,
    Candidates,
    NodeClass,
    node_classes,
)
from reshard.partitioner.problem.nodes import Node, Nodes, Role
from reshard.rules.factors import Factor, Regrouped, Same, Windows, chains_of
from reshard.rules.rule import Strategy
from reshard.rules.strategies import Pending, laid, settled, strategies

_ByDim = tuple[tuple[tuple[Chain, ...], ...], ...]
"""For each dim of each of a node's tensors, the cuts that it may have."""

_MOST_PADDING = 1.5
_MOST_SECTIONS = 4
_MOST_SPECIAL = 2
"""How many cuts other than the plain one a dim may have for the same axes."""


class AllCandidates:
    """The candidates of each node of a graph, whose arguments need not have layouts.

    Args:
        returned: For each result that lies as an argument does, that argument.
        is_plain: Whether arguments must lie as a `NamedSharding` can say.
        check: Is called now and then, and may raise to give up.
    """

    def __init__(
        self,
        nodes: Nodes,
        returned: Mapping[Value, Value],
        cost_model: CostModel,
        is_plain: bool,
        check: Callable[[], object],
    ) -> None:
        self._is_plain, self.check = is_plain, check
        self._classes = node_classes(nodes, cost_model)
        self._cost_model, self._mesh = cost_model, nodes.mesh
        self.groups, cuts = (
            Followers([*self._classes], returned),
            _DimCuts([*self._classes], nodes.mesh, check),
        )
        self._returned = returned
        self._following = functools.cache(self._follow)
        self._agreeing = functools.cache(self._agree)
        every = functools.cache(self._every)
        self._choosing = {
            node: every(
                node_class,
                tuple(
                    tuple(cuts.of(value, dim) for dim in range(value.ndim))
                    for value in (*node.reads, *node.writes)
                ),
                self.groups.adds_terms(node),
            )
            for node, node_class in self._classes.items()
            if node not in self.groups.leads
        }

    def with_fixed(
        self, axes: Collection[int], chosen: Mapping[Node, Strategy]
    ) -> dict[Node, Candidates]:
        """Return the candidates that use some mesh axes as the chosen do, or else not at all."""
        found = {
            node: self._agreeing(candidates, (*axes,), chosen.get(node)) if axes else candidates
            for node, candidates in self._choosing.items()
        }
        for node, (own, leader, other) in self.groups.leads.items():
            is_returned = node.role is Role.PIN and node.writes[0] in self._returned
            found[node] = self._following(
                self._classes[node], own, found[leader], other, is_returned
            )
        return {node: found[node] for node in self._classes}

    def _every(self, node_class: NodeClass, cuts: _ByDim, adds_terms: bool) -> Candidates:
        self.check()
        node, blank = node_class.node, node_class.blank
        seeds = tuple(
            (tensor, tuple(chain if d == dim else () for d in range(len(dims))))
            for tensor, dims in enumerate(cuts)
            for dim, chains in enumerate(dims)
            for chain in chains
        )
        if node.constraint:
            made = (laid(blank.operands[0], chains) for n, chains in seeds if n == 0)
            specs = dict.fromkeys(map(node.constraint, (blank.operands[0], *made)))
            return _candidates(node_class, [Strategy((s,), (s,) * len(node.writes)) for s in specs])
        axes = tuple(axis for axis, length in enumerate(self._mesh.shape) if length > 1)
        pending = (Pending(0, axes, ReduceType.SUM),) if adds_terms else ()

        def is_tried(at: Strategy) -> bool:
            if self._is_plain and node.role is Role.ARGUMENT and not node.rule.only:
                return at.results[0].geometry.is_plain
            return all(
                not chain or chain in allowed
                for spec, dims in zip((*at.operands, *at.results), cuts, strict=True)
                for chain, allowed in zip(chains_of(spec), dims, strict=True)
            )

        found = strategies(node.rule, blank, seeds, pending)
        return _candidates(node_class, [*filter(is_tried, found)])

    def _agree(
        self, candidates: Candidates, axes: tuple[int, ...], chosen: Strategy | None
    ) -> Candidates:
        wanted = _use_of(axes, chosen or candidates.node_class.blank)
        found = [at for at in candidates.strategies if _use_of(axes, at) == wanted]
        return _candidates(candidates.node_class, found) if found else candidates

    def _follow(
        self, node_class: NodeClass, own: int, leader: Candidates, other: int, is_returned: bool
    ) -> Candidates:
        specs = [(*at.operands, *at.results)[other] for at in leader.strategies]
        if is_returned:
            specs = [with_layout(node_class.blank.operands[0], spec.dist_attr) for spec in specs]
            return _candidates(node_class, [Strategy((spec,), (spec,)) for spec in specs])
        best = {spec: self._nearest(node_class, own, spec) for spec in dict.fromkeys(specs)}
        return _candidates(node_class, [best[spec] for spec in specs])

    def _nearest(self, node_class: NodeClass, own: int, spec: TensorSpec) -> Strategy:
        """Return the cheapest strategy for a node, one of whose tensors is made or read so."""
        self.check()
        node, is_operand = node_class.node, own < len(node_class.node.reads)
        if node.constraint:
            return Strategy((end := node.constraint(settled(spec)),), (end,) * len(node.writes))
        terms, reduce_type = spec.geometry.partial_axes, spec.geometry.reduce_type
        passes = reduce_type and is_operand and is_view(node)
        pending = (Pending(own, terms, reduce_type),) if passes and reduce_type else ()

        def price(at: Strategy) -> float:
            ours = (*at.operands, *at.results)[own]
            move = self._cost_model(spec, ours) if is_operand else self._cost_model(ours, spec)
            return move * node.repeats + node_class.cost(at, False)

        found = strategies(node.rule, node_class.blank, ((own, chains_of(spec)),), pending)
        # Taking a tensor as it lies leaves any move to the nodes that can choose.
        return min(found, key=lambda at: ((*at.operands, *at.results)[own] != spec, price(at)))


def _candidates(node_class: NodeClass, found: Sequence[Strategy]) -> Candidates:
    return Candidates(node_class, (*found,), (AllowedMoves.ANYTHING,) * len(node_class.node.reads))


def _use_of(axes: Sequence[int], at: Strategy) -> Hashable:
    placements = (spec.placements[axis] for spec in (*at.operands, *at.results) for axis in axes)
    return tuple(shard_on(p, p.dim) if isinstance(p, Shard) else p for p in placements)


class _DimCuts:
    """A dim that is later split in three may be cut with `split=3`, and heads with a `unit`."""

    def __init__(
        self, nodes: Sequence[Node], mesh: ProcessMesh, check: Callable[[], object]
    ) -> None:
        self._mesh, self._dims = mesh, AlignedDims(nodes, Same)
        axes = [axis for axis, length in enumerate(mesh.shape) if length > 1]
        subsets = (c for n in range(len(axes)) for c in itertools.combinations(axes, n + 1))
        self._plain = [tuple((axis, Shard(0)) for axis in subset) for subset in subsets]
        self._special: dict[ValueDim, dict[Chain, None]] = {}
        for node in nodes:
            for value, spec in node.given:
                for dim, chain in enumerate(chains_of(spec)):
                    if chain:
                        self._special.setdefault(self._dims.root((value, dim)), {})[chain] = None
        known: dict[object, list[tuple[Chain, ...]]] = {}
        # What a dim is made into comes later, so this goes backwards.
        for node in reversed(nodes):
            for factor in node.rule.factors:
                if isinstance(factor, Regrouped | Windows):
                    dims = [((*node.reads, *node.writes)[t], dim) for t, dim in factor.slots]
                    key = factor, tuple(self.of(*dim) for dim in dims)
                    if key not in known:
                        check()
                        known[key] = [*self._spread(factor, dims)]
                    for chains in known[key]:
                        self._add(dims, chains)

    def of(self, value: Value, dim: int) -> tuple[Chain, ...]:
        length = value.shape[dim]
        plain = (chain for chain in self._plain if self._is_even_enough(length, chain))
        return (*dict.fromkeys([*plain, *self._special.get(self._dims.root((value, dim)), ())]),)

    def _is_even_enough(self, length: int, chain: Chain) -> bool:
        count = math.prod(self._mesh.shape[axis] for axis, _ in chain)
        return -(-length // count) * count <= _MOST_PADDING * length

    def _spread(self, factor: Factor, dims: Sequence[ValueDim]) -> Iterator[tuple[Chain, ...]]:
        """Yield the cuts of a factor's dims that keep one of them as it may be cut already."""
        for place, ((tensor, _), (value, dim)) in enumerate(zip(factor.slots, dims, strict=True)):
            for chain in self.of(value, dim):
                seed = tuple(chain if d == dim else () for d in range(value.ndim))
                found = factor.spread([(tensor, seed)], self._mesh.shape)
                yield from (chains for chains in found if chains[place] == chain)

    def _add(self, dims: Sequence[ValueDim], chains: Sequence[Chain]) -> None:
        for (value, dim), chain in zip(dims, chains, strict=True):
            shards, axes = [shard for _, shard in chain], [axis for axis, _ in chain]
            if not chain or chain in self._plain or any(shard.sizes for shard in shards):
                continue
            count = math.prod(self._mesh.shape[axis] for axis in axes)
            sections = max(max(s.split_factor, len(s.sections or ())) for s in shards)
            units = value.shape[dim] // (sections * shards[-1].unit)
            known = self._special.setdefault(self._dims.root((value, dim)), {})
            has_room = sum([a for a, _ in other] == axes for other in known) < _MOST_SPECIAL
            if has_room and sections <= _MOST_SECTIONS and count <= _MOST_PADDING * units:
                known[chain] = None
