"""From pairs of layouts to their routes, which are cached."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax

from reshard.functions.base import ReshardFunction
from reshard.functions.edges import edge_of
from reshard.functions.registry import Registry, current_registry
from reshard.functions.step import Move
from reshard.layout.spec import TensorSpec
from reshard.options import Options
from reshard.planner.memory import ScratchLimitError, with_modest_scratch, within_limit
from reshard.planner.route import Route
from reshard.planner.search import Search

Ends: TypeAlias = tuple[tuple[TensorSpec, TensorSpec], ...]
"""The source and the target of each of some tensors."""


class Context(NamedTuple):
    """What a route depends on besides its move. Whatever caches routes has this in its key."""

    registry: Registry
    is_distributed: bool


def context() -> Context:
    return Context(current_registry(), jax.distributed.is_initialized())


@functools.lru_cache(maxsize=2048)
def route_of(move: Move, now: Context) -> Route:
    """Return the cheapest route that keeps within the memory limit."""
    source, target, limit = move.source, move.target, move.options.max_scratch_bytes
    edges = () if 0 in source.shape else Search(move, now.registry.functions).run()
    if edges is None:
        raise ValueError(f"No route leads from {source.dist_attr!r} to {target.dist_attr!r}.")
    best = Route(source, target, edges, move.options)
    if limit is not None and best.scratch_bytes > limit:
        return within_limit(best, limit, now.registry.functions)
    return with_modest_scratch(best)


def routes_of(names: Sequence[str], ends: Ends, options: Options, now: Context) -> list[Route]:
    """Route every tensor. A refusal names the least scratch that would do for all of them."""
    routes, refusals = {}, []
    for pair, name in dict(zip(ends, names, strict=True)).items():
        try:
            routes[pair] = route_of(Move(*pair, options), now)
        except ScratchLimitError as error:
            refusals.append((error.least, name))
    if refusals:
        least, name = max(refusals)
        raise ScratchLimitError(repr(name), options.max_scratch_bytes or 0, least)
    return [routes[pair] for pair in ends]


def route_by(function: ReshardFunction, move: Move) -> Route:
    """Return the route that runs one function and nothing else."""
    edges = () if 0 in move.source.shape else (edge_of(function, move),)
    route, limit = (
        Route(move.source, move.target, edges, move.options),
        move.options.max_scratch_bytes,
    )
    if limit is not None and route.scratch_bytes > limit:
        raise ScratchLimitError(route, limit, route.scratch_bytes)
    return route
