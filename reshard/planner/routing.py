"""From pairs of layouts to their routes, which are cached."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import jax

from reshard.functions.adapter import adapted
from reshard.functions.base import ReshardFunction
from reshard.functions.edges import edge_of
from reshard.functions.registry import Registry, current_registry
from reshard.functions.step import Move, links_in
from reshard.hardware.options import Options
from reshard.layout.changes import with_axis_split, without_trivial_axes
from reshard.layout.spec import TensorSpec
from reshard.planner.memory import (
    ScratchLimitError,
    refuse_any,
    with_least_checked,
    with_modest_scratch,
    within_limit,
)
from reshard.planner.route import Route, cheapest_route
from reshard.planner.search import RouteSearch
from reshard.utils.caches import cached

SpecPairs: TypeAlias = tuple[tuple[TensorSpec, TensorSpec], ...]
"""The source and the target of each of some tensors."""


class PlanContext(NamedTuple):
    """What a route depends on besides its move. Whatever caches routes has this in its key."""

    registry: Registry
    is_distributed: bool


def context() -> PlanContext:
    return PlanContext(current_registry(), jax.distributed.is_initialized())


@cached(2048)
def route_of(move: Move, now: PlanContext) -> Route:
    """Return the cheapest route that keeps within the memory limit."""
    if 0 in move.source.shape:
        return Route(move.source, move.target, (), move.options)
    routes, refusals = [], []
    for target in _equivalent_targets(move):
        try:
            routes.append(_searched(attrs.evolve(move, target=target), now.registry))
        except ScratchLimitError as error:
            refusals.append(error)
    if best := cheapest_route(routes):
        return best if best.target == move.target else attrs.evolve(best, asked=move.target)
    if refusals:
        raise min(refusals, key=lambda error: error.least)
    raise ValueError(f"No route leads from {move.source.dist_attr!r} to {move.target.dist_attr!r}.")


def _searched(move: Move, registry: Registry) -> Route | None:
    # Axes of size 1 would only multiply the layouts to search. A user's function may look at them.
    ends = move.source, move.target
    source, target = ends if registry.entries else map(without_trivial_axes, ends)
    if (edges := RouteSearch(Move(source, target, move.options), registry.functions).run()) is None:
        return None
    route, limit = Route(source, target, edges, move.options), move.options.max_scratch_bytes
    if limit is not None and route.scratch_bytes > limit:
        route = within_limit(route, limit, registry.functions)
    else:
        route = with_modest_scratch(route, registry.functions)
    return attrs.evolve(route, source=move.source, target=move.target)


def _equivalent_targets(move: Move) -> Iterator[TensorSpec]:
    """Yield the target. On other devices, also yield it with an axis that stays inside a host."""
    yield move.target
    links, old, new = links_in(move), move.source.process_mesh, move.target.process_mesh
    is_worth_it = links.spans_hosts and old.process_ids != new.process_ids
    if is_worth_it and (
        split := with_axis_split(move.target, new.ndim - 1, links.devices_per_host)
    ):
        yield split


def routes_of(
    names: Sequence[str], ends: SpecPairs, options: Options, now: PlanContext
) -> list[Route]:
    """Route every tensor. A refusal names the least scratch that would do for all of them."""
    named = dict(zip(ends, names, strict=True))

    def routed(limit: int | None) -> dict[tuple[TensorSpec, TensorSpec], Route]:
        routes, refusals, limited = {}, [], attrs.evolve(options, max_scratch_bytes=limit)
        for pair, name in named.items():
            try:
                routes[pair] = route_of(Move(*pair, limited), now)
            except ScratchLimitError as error:
                refusals.append((error.least, name))
        refuse_any(refusals, limit)
        return routes

    routes = with_least_checked(routed, options.max_scratch_bytes)
    return [routes[pair] for pair in ends]


def route_by(function: ReshardFunction, move: Move) -> Route:
    """Return the route that runs one function and nothing else."""
    edges = () if 0 in move.source.shape else (edge_of(adapted(function), move),)
    route, limit = (
        Route(move.source, move.target, edges, move.options),
        move.options.max_scratch_bytes,
    )
    if limit is not None and route.scratch_bytes > limit:
        raise ScratchLimitError(route, limit, route.scratch_bytes)
    return route
