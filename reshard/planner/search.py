"""A* over layouts, with the registry's functions as the only edges."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from reshard.functions import RToSReshardFunction, SToSReshardFunction
from reshard.functions.base import ReshardFunction
from reshard.functions.cost import FullCost, Score, in_full
from reshard.functions.registry import BUILT_IN
from reshard.functions.staged import Move, as_stock
from reshard.layout.bound import lower_bound
from reshard.layout.dist_attr import as_dist_attr
from reshard.layout.mesh import union_mesh
from reshard.layout.messages import count_messages
from reshard.layout.spec import TensorSpec, with_layout
from reshard.options import Options

MAX_EXPANSIONS = 200
"""After this many layouts the search heads for the goal, and may miss the cheapest route."""


class Edge(NamedTuple):
    function: ReshardFunction
    source: TensorSpec
    target: TensorSpec
    cost: FullCost


def edge(
    function: ReshardFunction, source: TensorSpec, target: TensorSpec, options: Options
) -> Edge:
    cost = in_full(function.cost(source, target.dist_attr, options), source, target)
    return Edge(function, source, target, cost)


def scratch_of(step: Edge, first: bool, last: bool) -> int:
    """Return what a device holds during a step, beyond its part of the source and the target."""
    before, after = step.source.block_bytes, step.target.block_bytes
    if step.source.geometry.chunking:
        first = last = False
    held = [before * (not first) + after * (not last)]
    # Between meshes, a device that is outside one of them holds a dummy block in its place.
    union = union_mesh(step.source.process_mesh, step.target.process_mesh).size
    if union > step.source.process_mesh.size:
        held.append(before + after * (not last))
    if union > step.target.process_mesh.size:
        held.append(before * (not first) + after)
    # XLA may pad, or cut padding off, in a pass of its own.
    ragged = any(cut.is_padded for cut in (*step.source.geometry.cuts, *step.target.geometry.cuts))
    padding = max(before, after) if ragged and step.cost.scratch_bytes else 0
    return step.cost.scratch_bytes + max(held) + padding


class _Path(NamedTuple):
    score: Score
    edges: tuple[Edge, ...]


_NOTHING: Score = (0, 0, 0, 0)


def _plus(a: Score, b: Score) -> Score:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


class Search:
    """One search for the cheapest route that keeps within `limit` bytes of scratch."""

    def __init__(
        self,
        source: TensorSpec,
        goal: TensorSpec,
        options: Options,
        functions: Sequence[ReshardFunction],
        limit: float = math.inf,
    ) -> None:
        self.source, self.goal, self.options = source, goal, options
        self.functions, self.limit = functions, limit
        self.least_refused = math.inf
        """The smallest scratch of any step that the limit ruled out."""
        self._estimates: dict[TensorSpec, Score] = {goal: _NOTHING}
        # The bound only holds for honest costs, which nothing enforces in a user's function.
        self._trusts_bound = all(function in BUILT_IN for function in functions)
        self._uncut_axes = _all_reduced_axes(source, goal, options)

    def run(self) -> tuple[Edge, ...] | None:
        settled: set[TensorSpec] = set()
        queue: list[tuple[tuple[float, ...], int, _Path, bool]] = []
        ticket = itertools.count()

        def push(path: _Path, is_estimate: bool, number: int) -> None:
            left = self._estimate(path.edges[-1].target)
            total = _plus(path.score, left)
            # Sums of equal times differ in their last bits, which must not decide a tie.
            key: tuple[float, ...] = (round(total[0], 12), *total[1:], len(path.edges), left[0])
            if len(settled) > MAX_EXPANSIONS:
                key = (path.edges[-1].target != self.goal, self._distance(path), *key)
            heapq.heappush(queue, (key, number, path, is_estimate))

        path, at = _Path(_NOTHING, ()), self.source
        while at != self.goal:
            settled.add(at)
            if len(settled) == MAX_EXPANSIONS + 1:
                waiting, queue[:] = queue[:], []
                for _, number, old, is_estimate in waiting:
                    push(old, is_estimate, number)
            for step, is_estimate in self._edges(at, settled):
                if is_estimate or self._fits(step):
                    push(self._extended(path, step), is_estimate, next(ticket))
            while at in settled:
                if not queue:
                    return None
                _, number, path, is_estimate = heapq.heappop(queue)
                *before, last = path.edges
                if not is_estimate:
                    at = last.target
                elif last.target not in settled:
                    step = edge(last.function, last.source, last.target, self.options)
                    if self._fits(step):
                        push(self._scored((*before, step)), False, number)
        return self._merged(path.edges)

    def _edges(self, at: TensorSpec, settled: set[TensorSpec]) -> Iterator[tuple[Edge, bool]]:
        meshes = at.process_mesh, self.goal.process_mesh
        for function in self.functions:
            suggested = function.candidates(at, self.goal.dist_attr)
            for layout in dict.fromkeys(as_dist_attr(one, at.process_mesh) for one in suggested):
                if layout.process_mesh not in meshes:
                    continue
                try:
                    target = with_layout(at, layout)
                except ValueError:  # A suggested cut may not fit the lengths that it meets.
                    continue
                if target in settled or any(layout.is_shard(a) for a in self._uncut_axes):
                    continue
                if not self._offers(function, at, target):
                    continue
                stock = as_stock(function)
                quick = stock._estimate(Move(at, target, self.options)) if stock else None
                if quick is None:
                    yield edge(function, at, target, self.options), False
                else:
                    yield Edge(function, at, target, quick), True

    def _offers(self, function: ReshardFunction, at: TensorSpec, target: TensorSpec) -> bool:
        if not function.is_suitable(at, target.dist_attr):
            return False
        stock = as_stock(function)
        return not stock or stock._is_practical(Move(at, target, self.options))

    def _extended(self, path: _Path, step: Edge) -> _Path:
        cost, last = step.cost, path.edges[-1] if path.edges else None
        ends_in_swap = step.target == self.goal and isinstance(step.function, SToSReshardFunction)
        if last and ends_in_swap and isinstance(last.function, RToSReshardFunction):
            # XLA cuts the rows of an all-to-all straight from a block that was to be sliced first.
            copied = max(cost.copied_bytes - last.cost.copied_bytes, 0)
            cost = attrs.evolve(cost, copied_bytes=copied)
        return _Path(_plus(path.score, cost.score(self.options.topology)), (*path.edges, step))

    def _scored(self, edges: Sequence[Edge]) -> _Path:
        path = _Path(_NOTHING, ())
        for step in edges:
            path = self._extended(path, step)
        return path

    def _fits(self, step: Edge) -> bool:
        if self.limit == math.inf:
            return True
        scratch = scratch_of(step, step.source == self.source, step.target == self.goal)
        if scratch > self.limit:
            self.least_refused = min(self.least_refused, scratch)
        return scratch <= self.limit

    def _estimate(self, at: TensorSpec) -> Score:
        """Return a score that no route from `at` to the goal can beat."""
        if at not in self._estimates:
            bound = lower_bound(at, self.goal)
            unwritten = max(self.goal.block_bytes - bound.busiest, 0)
            least = FullCost(
                bool(bound.busiest),
                bound.busiest,
                copied_bytes=unwritten,
                total_bytes=bound.total,
                crowd=count_messages(at, self.goal)[0],
            )
            self._estimates[at] = (
                least.score(self.options.topology) if self._trusts_bound else _NOTHING
            )
        return self._estimates[at]

    def _distance(self, path: _Path) -> float:
        at = path.edges[-1].target
        return (
            lower_bound(at, self.goal).total
            + len(at.geometry.partial_axes) * self.source.block_bytes
        )

    def _merged(self, edges: tuple[Edge, ...]) -> tuple[Edge, ...]:
        """Return the route with each run of one function made one step, where that is no worse."""
        route = list(edges[:1])
        for step in edges[1:]:
            last = route[-1]
            if step.function is last.function and self._offers(
                step.function, last.source, step.target
            ):
                both = edge(step.function, last.source, step.target, self.options)
                no_dearer = self._scored([both]).score <= self._scored([last, step]).score
                if no_dearer and self._fits(both):
                    route[-1] = both
                    continue
            route.append(step)
        return tuple(route)


def _all_reduced_axes(source: TensorSpec, goal: TensorSpec, options: Options) -> tuple[int, ...]:
    """Return the axes whose all-reduce the options dictate, which no route may scatter instead."""
    if options.all_reduce == "auto" or source.process_mesh != goal.process_mesh:
        return ()
    axes = tuple(
        axis for axis in source.geometry.partial_axes if not goal.placements[axis].is_partial()
    )
    return axes if all(goal.placements[axis].is_replicated() for axis in axes) else ()
