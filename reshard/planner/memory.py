"""Routes that take less scratch than the cheapest one: leaner ones, and ones in chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from reshard.devices.simulation import MAX_SIMULATED_DEVICES
from reshard.functions.base import ReshardFunction
from reshard.functions.edges import edge_of
from reshard.functions.step import Move
from reshard.hardware.machine import wants_fewest_bytes
from reshard.layout.chunks import Chunking, chunk_counts
from reshard.layout.mesh import union_mesh
from reshard.layout.spec import with_layout
from reshard.planner.peak import likely_scratch
from reshard.planner.route import Route, cheapest_route, loop_scratch
from reshard.planner.search import RouteSearch
from reshard.utils.units import format_bytes, quoted

MAX_CHUNKS = 4096
_DUMMY_LIMITS = 16 << 20, 1 << 30
"""Between meshes: the scratch to aim for if that is nearly free, and the most to allow."""
_SLACK = 0.03
"""The share of extra time that counts as nearly free."""
_WORTH_HALF_THE_MEMORY = 0.1
_SMALL_SCRATCH = 16 << 20

T = TypeVar("T")


class ScratchLimitError(ValueError):
    def __init__(self, what: object, limit: int, least: int) -> None:
        super().__init__(
            f"Cannot move {what} within max_scratch_bytes={limit}. "
            f"The least that would do is {least} bytes ({format_bytes(least)})."
        )
        self.what, self.least = what, least


def refuse_any(refusals: Sequence[tuple[int, str]], limit: int | None) -> None:
    """Raise for the tensor that needs the most scratch. Each is given as (least limit, name)."""
    if refusals:
        least, name = max(refusals)
        raise ScratchLimitError(quoted(name), limit or 0, least)


def with_least_checked(attempt: Callable[[int | None], T], limit: int | None) -> T:
    """Return `attempt(limit)`. If that is refused, the error names a limit that would succeed.

    Each part of a call names its own least limit. Another limit may lead to other routes, so
    only a trial shows that the largest of those will do for all.
    """
    try:
        return attempt(limit)
    except ScratchLimitError as error:
        what, least = error.what, error.least
    while True:
        try:
            attempt(least)
        except ScratchLimitError as error:
            what, least = error.what, max(error.least, least + 1)
        else:
            raise ScratchLimitError(what, limit or 0, least)


def within_limit(best: Route, limit: int, functions: Sequence[ReshardFunction]) -> Route:
    """Return the cheapest route that keeps within `limit`, which `best` does not.

    First come a leaner route for the whole tensor, and `best` in chunks. If neither will do, a
    leaner route in the finest chunks is the last try.
    """
    lean, _ = _searched(best, None, limit, functions)
    if found := cheapest_route([lean, *_in_fewest_chunks(best, limit)]):
        return found
    finest = [Chunking(best.source, best.target, dim, counts[-1]) for dim, counts in _counts(best)]
    if found := cheapest_route(
        _searched(best, chunking, limit, functions)[0] for chunking in finest
    ):
        return found
    raise ScratchLimitError(best, limit, _least_scratch(best, finest, limit, functions))


def in_ever_more_chunks(best: Route, size: int, limit: int) -> Iterator[Iterator[Route]]:
    """Yield, for each dim, `best` in more and more chunks.

    The first count is the least that cuts `size` bytes into pieces within `limit`.
    """
    for dim, counts in _counts(best):
        fewest = min(math.ceil(size / max(limit, 1)), counts[-1])
        chunkings = [Chunking(best.source, best.target, dim, n) for n in counts if n >= fewest]
        yield filter(None, (_in_chunks(best, chunking) for chunking in chunkings))


def with_modest_scratch(best: Route, functions: Sequence[ReshardFunction]) -> Route:
    """Return a leaner route or one in chunks, though no limit asks for it, if that is better."""
    machine, meshes = best.options.machine, (best.source.process_mesh, best.target.process_mesh)
    slow, is_timed = machine.backend.slow_scratch_bytes, not wants_fewest_bytes(machine)

    def chunked(limit: int) -> Iterator[Route]:
        allowed = best.received_bytes * (1.01 if is_timed else 1)
        found = _in_fewest_chunks(best, limit) if best.scratch_bytes > limit else ()
        return (route for route in found if route.received_bytes <= allowed)

    devices = union_mesh(*meshes).size
    has_same_devices = devices == min(mesh.size for mesh in meshes)
    if is_timed and not slow and has_same_devices:
        return _leaner(best, functions)
    in_one_memory = devices <= MAX_SIMULATED_DEVICES and not best.cost.total_inter_host
    if is_timed and in_one_memory and slow and likely_scratch(best) > slow:
        return next(chunked(machine.backend.chunk_scratch_bytes), best)
    if has_same_devices:
        return best
    # A device outside one of the meshes holds dummy blocks, which need only be a chunk's.
    limit, most = _DUMMY_LIMITS
    while is_timed and limit < most:
        # Each further chunk waits for all rounds again, which may rule it out before it is planned.
        if (best.scratch_bytes / limit - 1) * best.cost.waiting <= _SLACK * best.seconds:
            quick = (r for r in chunked(limit) if r.seconds <= (1 + _SLACK) * best.seconds)
            if found := next(quick, None):
                return found
        limit *= 4
    return next(chunked(most), best)


def _leaner(quickest: Route, functions: Sequence[ReshardFunction]) -> Route:
    """Halve a large scratch for as long as that costs only a few percent of the time."""
    best, limit = quickest, quickest.options.max_scratch_bytes
    most_seconds = (1 + _WORTH_HALF_THE_MEMORY) * quickest.seconds
    while (scratch := likely_scratch(best)) > max(best.data_bytes, _SMALL_SCRATCH):
        half = min((scratch + best.data_bytes) // 2, math.inf if limit is None else limit)
        lean, _ = _searched(best, None, half, functions, most_seconds)
        if not lean or lean.seconds > most_seconds:
            break
        best = lean
    return best


def _searched(
    best: Route,
    chunking: Chunking | None,
    limit: float,
    functions: Sequence[ReshardFunction],
    most_seconds: float = math.inf,
) -> tuple[Route | None, float]:
    """Return the cheapest route within `limit`, and the next limit that would allow a new step."""
    source, target, extra = best.source, best.target, loop_scratch(chunking)
    if chunking:
        source, target = chunking.chunk_of(source), chunking.chunk_of(target)
    search = RouteSearch(Move(source, target, best.options), functions, limit - extra)
    edges = search.run(most_seconds)
    route = Route(best.source, best.target, edges, best.options) if edges else None
    return route, search.least_refused + extra


def _least_scratch(
    best: Route, finest: Sequence[Chunking], limit: int, functions: Sequence[ReshardFunction]
) -> int:
    """Raise the limit, one refused step at a time, until each way of chunking finds a route."""
    known = [best, *(_in_chunks(best, chunking) for chunking in finest)]
    least = min(route.scratch_bytes for route in known if route)
    for chunking in (*finest, None):
        trial: float = limit
        while trial < least:
            route, following = _searched(best, chunking, trial, functions)
            least, trial = int(trial) if route else least, following
    return least


def _counts(best: Route) -> Iterator[tuple[int, list[int]]]:
    """Yield each dim that can be chunked with the chunk counts to try, in rising order."""
    for dim, most in enumerate(chunk_counts(best.source, best.target)):
        most = min(most, MAX_CHUNKS)
        if most > 1:
            yield dim, [*(2**n for n in range(1, (most - 1).bit_length())), most]


def _in_fewest_chunks(best: Route, limit: int) -> Iterator[Route]:
    """Yield, for each dim, `best` in the fewest chunks that keep within `limit`."""
    for routes in in_ever_more_chunks(best, best.scratch_bytes, limit):
        if fitting := next((route for route in routes if route.scratch_bytes <= limit), None):
            yield fitting


def _in_chunks(best: Route, chunking: Chunking) -> Route | None:
    """Return the same functions and layouts for one chunk, if they all suit it."""
    edges, at = [], chunking.chunk_of(best.source)
    for edge in best.edges:
        try:
            after = with_layout(at, edge.target.dist_attr)
        except ValueError:  # Sections and units on the way may not fit a chunk's length.
            return None
        if not edge.function.is_suitable(at, after.dist_attr):
            return None
        edges.append(edge_of(edge.function, Move(at, after, best.options)))
        at = after
    return Route(best.source, best.target, tuple(edges), best.options)
