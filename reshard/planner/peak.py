"""The scratch that a route is likely to take, which is less than the most that it may."""

from __future__ import annotations

from reshard.functions import ExchangeReshardFunction, SToSReshardFunction
from reshard.functions.edges import Edge
from reshard.planner.route import Route

# Both shares are fitted to XLA's own figures, which benchmarks/memory.py compares with these.
_MESSAGES_ALIVE = 0.75
_BUFFERS_APART = 0.85


def likely_scratch(route: Route) -> int:
    """Return the temporaries of one program, in which XLA fuses slices and shares buffers."""
    if route.chunking or route.source.process_mesh != route.target.process_mesh:
        return route.scratch_bytes
    edges = route.edges
    needs, held = [0.0], 0
    for step, following in zip(edges, [*edges[1:], None], strict=False):
        own = step.cost.scratch
        after = step.target.block_bytes if following else 0
        if following and (
            (_only_slices(step) and following.cost.scratch) or (own and _only_slices(following))
        ):
            after = 0
        # The target's buffer is free until the last step, for one block at a time.
        fits = after <= edges[-1].target.block_bytes and following is not edges[-1]
        if fits and (held or not needs[-1]):
            after = 0
        in_messages = isinstance(step.function, ExchangeReshardFunction | SToSReshardFunction)
        needs.append(held + after + own * (_MESSAGES_ALIVE if in_messages else 1))
        held = after
    return round(max(needs) * _BUFFERS_APART)


def _only_slices(step: Edge) -> bool:
    return not step.cost.rounds and step.target.block_bytes < step.source.block_bytes
