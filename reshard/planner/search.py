"""A* over layouts, with the registry's functions as the only edges."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reshard.collectives.cost import FullCost, Score, plus
from reshard.functions.base import ReshardFunction
from reshard.functions.edges import Edge, edge_of
from reshard.functions.exchange import ExchangeReshardFunction
from reshard.functions.step import Move
from reshard.layout.bound import lower_bound
from reshard.layout.dist_attr import as_dist_attr
from reshard.layout.spec import TensorSpec, with_layout
from reshard.planner.limit import least_cost, least_exchange_cost
from reshard.planner.route import scratch_of

MAX_EXPANSIONS = 200
"""After this many layouts the search turns greedy, and may miss the cheapest route."""


class _PartialRoute(NamedTuple):
    """Some edges from the source, and the layout that they reach."""

    score: Score
    edges: tuple[Edge, ...]
    end: TensorSpec
    pending: ReshardFunction | None = None
    """A function whose edge to `end` is not worked out yet. The score has its lower bound."""


class RouteSearch:
    """One search for the cheapest route that keeps within `limit` bytes of scratch.

    From `S0,R` to `R,S1`, it first queues a gather to `R,R`, a slice to `S0,S1` and an exchange
    straight to the goal. It always expands the path with the lowest score plus heuristic. The
    heuristic, `least_cost`, never overestimates, so the first path to the goal is the cheapest.
    """

    def __init__(
        self, move: Move, functions: Sequence[ReshardFunction], limit: float = math.inf
    ) -> None:
        self.source, self.goal, self.options = move.source, move.target, move.options
        self.functions, self.limit = functions, limit
        self.least_refused = math.inf
        """The smallest scratch of any path that the limit ruled out."""
        self._start = _PartialRoute(self._score(FullCost()), (), self.source)
        self._heuristics = {self.goal: self._start.score}
        self._expanded: set[TensorSpec] = set()
        self._queue: list[tuple[tuple[float, ...], int, _PartialRoute]] = []
        self._serials = itertools.count()
        self._uncut_axes = _all_reduced_axes(move)

    def run(self, most_seconds: float = math.inf) -> tuple[Edge, ...] | None:
        """Return the route's edges. It gives up any path that must take over `most_seconds`."""
        path: _PartialRoute | None = self._start
        while path and path.end != self.goal:
            self._expand(path)
            path = self._most_promising(most_seconds)
        return self._merged(path.edges) if path else None

    def _expand(self, path: _PartialRoute) -> None:
        """Queue every path that is one edge longer."""
        self._expanded.add(path.end)
        if len(self._expanded) == MAX_EXPANSIONS + 1:
            self._queue = sorted((self._rank(old), serial, old) for _, serial, old in self._queue)
        for function, move in self._moves_from(path.end):
            rounds = function.least_rounds(move)
            if rounds is None:
                self._queue_edge(path.edges, edge_of(function, move), next(self._serials))
            else:
                score = plus(path.score, self._score(_least_cost_of(function, move, rounds)))
                self._push(
                    _PartialRoute(score, path.edges, move.target, function), next(self._serials)
                )

    def _most_promising(self, most_seconds: float) -> _PartialRoute | None:
        """Return the best path to a new layout. A pending edge is worked out once it leads."""
        while self._queue:
            _, serial, path = heapq.heappop(self._queue)
            if path.end in self._expanded:
                continue
            if most_seconds < math.inf and self._least_seconds(path) > most_seconds:
                continue
            if not path.pending:
                return path
            self._queue_edge(path.edges, edge_of(path.pending, self._pending_move(path)), serial)
        return None

    def _pending_move(self, path: _PartialRoute) -> Move:
        return Move(path.edges[-1].target if path.edges else self.source, path.end, self.options)

    def _least_seconds(self, path: _PartialRoute) -> float:
        """Local steps do not count, since they may be fused into others."""
        costs = [edge.cost for edge in path.edges]
        if path.pending:
            move = self._pending_move(path)
            costs.append(_least_cost_of(path.pending, move, path.pending.least_rounds(move) or 0))
        if path.end != self.goal:
            costs.append(least_cost(Move(path.end, self.goal, self.options)))
        return sum(cost.seconds(self.options.machine) for cost in costs if cost.rounds)

    def _moves_from(self, at: TensorSpec) -> Iterator[tuple[ReshardFunction, Move]]:
        meshes = at.process_mesh, self.goal.process_mesh
        for function in self.functions:
            suggested = function.candidates(at, self.goal.dist_attr)
            for layout in dict.fromkeys(as_dist_attr(one, at.process_mesh) for one in suggested):
                if layout.process_mesh not in meshes or any(map(layout.is_shard, self._uncut_axes)):
                    continue
                try:
                    target = with_layout(at, layout)
                except ValueError:  # A suggested cut may not fit the lengths that it meets.
                    continue
                if target not in self._expanded and function.is_suitable(at, target.dist_attr):
                    yield function, Move(at, target, self.options)

    def _queue_edge(self, before: tuple[Edge, ...], edge: Edge, serial: int) -> None:
        if self._fits((*before, edge)):
            self._push(
                _PartialRoute(self._total(*before, edge), (*before, edge), edge.target), serial
            )

    def _push(self, path: _PartialRoute, serial: int) -> None:
        heapq.heappush(self._queue, (self._rank(path), serial, path))

    def _rank(self, path: _PartialRoute) -> tuple[float, ...]:
        """Return a path's priority. Ties go to fewer edges, and then to the lower heuristic."""
        if path.end not in self._heuristics:
            self._heuristics[path.end] = self._score(
                least_cost(Move(path.end, self.goal, self.options))
            )
        heuristic = self._heuristics[path.end]
        first, *others = plus(path.score, heuristic)
        # Sums of equal times differ in their last bits, which must not decide a tie.
        rank = round(first, 12), *others, len(path.edges) + bool(path.pending), heuristic[0]
        if len(self._expanded) <= MAX_EXPANSIONS:
            return rank
        unreduced = len(path.end.geometry.partial_axes) * self.source.block_bytes
        distance = lower_bound(path.end, self.goal).total + unreduced
        return math.isinf(first), path.end != self.goal, distance, *rank

    def _score(self, cost: FullCost) -> Score:
        return cost.score(self.options.machine)

    def _total(self, *edges: Edge) -> Score:
        return tuple(map(sum, zip(*(self._score(edge.cost) for edge in edges), strict=True)))

    def _fits(self, edges: Sequence[Edge]) -> bool:
        if self.limit == math.inf:
            return True
        scratch = scratch_of(edges, edges[-1].target == self.goal)
        if scratch > self.limit:
            self.least_refused = min(self.least_refused, scratch)
        return scratch <= self.limit

    def _merged(self, edges: tuple[Edge, ...]) -> tuple[Edge, ...]:
        """Return the route with each run of one function made one edge, where that is no worse."""
        route = list(edges[:1])
        for number, edge in enumerate(edges[1:], 1):
            both = self._as_one(route[-1], edge)
            if (
                both
                and self._total(both) <= self._total(route[-1], edge)
                and self._fits([*route[:-1], both, *edges[number + 1 :]])
            ):
                route[-1] = both
            else:
                route.append(edge)
        return tuple(route)

    def _as_one(self, first: Edge, second: Edge) -> Edge | None:
        function, move = first.function, Move(first.source, second.target, self.options)
        if function is second.function and function.is_suitable(move.source, move.target.dist_attr):
            is_last_resort = function.least_rounds(move) == math.inf
            return None if is_last_resort else edge_of(function, move)
        return None


def _least_cost_of(function: ReshardFunction, move: Move, rounds: float) -> FullCost:
    is_exchange = type(function) is ExchangeReshardFunction
    return (least_exchange_cost if is_exchange else least_cost)(move, rounds)


def _all_reduced_axes(move: Move) -> tuple[int, ...]:
    """Return the axes whose all-reduce the options dictate, which no route may scatter instead."""
    source, goal = move.source, move.target
    if move.options.all_reduce == "auto" or source.process_mesh != goal.process_mesh:
        return ()
    axes = tuple(a for a in source.geometry.partial_axes if not goal.placements[a].is_partial())
    return axes if all(goal.placements[axis].is_replicated() for axis in axes) else ()
