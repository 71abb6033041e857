"""From two layouts to a cached plan that keeps within the memory limit."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from reshard.devices import MAX_SIMULATED_DEVICES
from reshard.functions import registry
from reshard.functions.base import ReshardFunction
from reshard.functions.staged import as_stock
from reshard.layout.chunks import Chunking, chunk_counts
from reshard.layout.dist_attr import Placements, TensorDistAttr, as_dist_attr
from reshard.layout.mesh import union_mesh
from reshard.layout.spec import TensorSpec, with_layout
from reshard.options import Options, options_or_default
from reshard.planner.plan import TensorPlan, plan_of
from reshard.planner.search import Search, edge
from reshard.planner.windows import window_scratch
from reshard.units import format_bytes

MAX_CHUNKS = 4096
_HOST_SCRATCH = 24 << 20
"""On CPU, larger temporaries are mapped afresh on every call, which costs more than the move."""
_HOST_CHUNK_SCRATCH = 6 << 20
_CROSSING_SCRATCH = 1 << 30
"""The most that dummy blocks may take in a move between meshes, when no limit is set."""


class ScratchLimitError(ValueError):
    def __init__(self, what: str, limit: int, least: int) -> None:
        super().__init__(
            f"Cannot move {what} within max_scratch_bytes={limit}. "
            f"The least that would do is {least} bytes ({format_bytes(least)})."
        )
        self.least = least


def plan(
    shape: Sequence[int],
    dtype: Any,
    src: TensorDistAttr,
    dst: TensorDistAttr | Placements,
    *,
    options: Options | None = None,
) -> TensorPlan:
    """Return the plan that `DistTensor.reshard` would run. It needs no devices."""
    source = TensorSpec(shape, dtype, src)
    target = with_layout(source, as_dist_attr(dst, source.process_mesh))
    return plan_move(source, target, options_or_default(options))


def context() -> object:
    """Return what a plan depends on besides its arguments, for the keys of caches."""
    return registry.registrations(), jax.distributed.is_initialized()


def plan_move(source: TensorSpec, target: TensorSpec, options: Options) -> TensorPlan:
    return _plan_move(source, target, options, context())


@functools.lru_cache(maxsize=2048)
def _plan_move(source: TensorSpec, target: TensorSpec, options: Options, _: object) -> TensorPlan:
    if 0 in source.shape:
        return plan_of(source, target, (), options)
    functions = registry.all_functions()
    edges = Search(source, target, options, functions).run()
    if edges is None:
        raise ValueError(f"No route leads from {source.dist_attr!r} to {target.dist_attr!r}.")
    best, limit = plan_of(source, target, edges, options), options.max_scratch_bytes
    if limit is not None and best.scratch_bytes > limit:
        return _within(best, limit, functions)
    return _eased(best)


registry.on_change(_plan_move.cache_clear)


def plan_step(
    function: ReshardFunction, source: TensorSpec, target: TensorSpec, options: Options
) -> TensorPlan:
    """Return the plan that runs one function and nothing else."""
    edges = [] if 0 in source.shape else [edge(function, source, target, options)]
    found, limit = plan_of(source, target, edges, options), options.max_scratch_bytes
    if limit is not None and found.scratch_bytes > limit:
        raise ScratchLimitError(found._title(), limit, found.scratch_bytes)
    return found


def _eased(best: TensorPlan) -> TensorPlan:
    """Return `best` in chunks where that is faster or safer, and moves next to nothing more."""
    topology, meshes = best._options.topology, (best.source.process_mesh, best.target.process_mesh)
    devices = union_mesh(*meshes).size
    simulated = topology._is_shared_memory and devices <= MAX_SIMULATED_DEVICES
    in_one_memory = simulated and not best.cross_host_bytes
    if topology.latency and in_one_memory and best.scratch_bytes > _HOST_SCRATCH:
        limit = _HOST_CHUNK_SCRATCH
    elif devices > min(mesh.size for mesh in meshes):
        limit = _CROSSING_SCRATCH
    else:
        return best
    if best.scratch_bytes <= limit:
        return best
    allowed = best.received_bytes * (1.01 if topology.latency else 1)
    return next((p for p in _in_chunks(best, limit) if p.received_bytes <= allowed), best)


def _within(best: TensorPlan, limit: int, functions: Sequence[ReshardFunction]) -> TensorPlan:
    """Return the cheapest of a leaner route and `best` in chunks, or else do both."""
    source, target, options = best.source, best.target, best._options
    stock = [function for function in functions if as_stock(function)]

    def search(chunking: Chunking | None, limit: float) -> tuple[TensorPlan | None, float]:
        if chunking:
            extra, ends = window_scratch(chunking), map(chunking.chunk_of, (source, target))
            attempt = Search(next(ends), next(ends), options, stock, limit - extra)
        else:
            extra, attempt = 0, Search(source, target, options, functions, limit)
        edges = attempt.run()
        return plan_of(
            source, target, edges, options
        ) if edges else None, attempt.least_refused + extra

    lean = search(None, limit)[0]
    if found := [*filter(None, [lean]), *_in_chunks(best, limit)]:
        return min(found, key=lambda option: option._score)
    finest = [Chunking(source, target, dim, counts[-1]) for dim, counts in _counts(best)]
    if found := list(filter(None, (search(chunking, limit)[0] for chunking in finest))):
        return min(found, key=lambda option: option._score)

    chunked = filter(None, (_chunked(best, chunking) for chunking in finest))
    least = min(option.scratch_bytes for option in (best, *chunked))
    for chunking in (*finest, None):
        trial: float = limit
        while trial < least:
            option, trial = search(chunking, trial)
            least = min(least, option.scratch_bytes) if option else least
    raise ScratchLimitError(best._title(), limit, least)


def _counts(best: TensorPlan) -> Iterator[tuple[int, list[int]]]:
    """Yield each dim that can be chunked with the chunk counts to try, in rising order."""
    for dim, most in enumerate(chunk_counts(best.source, best.target)):
        most = min(most, MAX_CHUNKS)
        if most > 1:
            yield dim, [*(2**n for n in range(1, (most - 1).bit_length())), most]


def _in_chunks(best: TensorPlan, limit: int) -> Iterator[TensorPlan]:
    """Yield, for each dim, the route of `best` in the fewest chunks that keep within `limit`."""
    for dim, counts in _counts(best):
        fewest = min(math.ceil(best.scratch_bytes / max(limit, 1)), counts[-1])
        for count in (count for count in counts if count >= fewest):
            option = _chunked(best, Chunking(best.source, best.target, dim, count))
            if option and option.scratch_bytes <= limit:
                yield option
                break


def _chunked(best: TensorPlan, chunking: Chunking) -> TensorPlan | None:
    """Return the route of `best` for one chunk, if its steps can be trusted with one."""
    if not all(step._stock for step in best.steps):
        return None
    edges, at = [], chunking.chunk_of(best.source)
    for step in best.steps:
        try:
            after = with_layout(at, step.target)
        except ValueError:  # Sections and units on the way may not fit a chunk's length.
            return None
        edges.append(edge(step.function, at, after, best._options))
        at = after
    return plan_of(best.source, best.target, edges, best._options)
