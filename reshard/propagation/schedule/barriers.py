"""Per-device code that keeps XLA from merging two equal computations, or running one early."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from reshard import compat
from reshard.platforms import expected_platform
from reshard.propagation.offloading import fetched, is_offloaded
from reshard.propagation.schedule.schedule import Schedule
from reshard.propagation.schedule.steps import Compute


def _are_dropped() -> bool:
    return compat.CPU_DROPS_BARRIERS and expected_platform() == "cpu"


def after(block: Array, anchor: Array) -> Array:
    """Return `block`, such that XLA can use it only once `anchor` has been computed."""
    if not _are_dropped() or is_offloaded(block):
        return lax.optimization_barrier((block, anchor))[0]
    # No element is both NaN and 0, but XLA does not know that.
    first = fetched(anchor).ravel()[0]
    is_never = (first != first) & (first == jnp.zeros_like(first))
    return lax.select(is_never, jnp.zeros_like(block), block)


class Barriers:
    """Runs the barriers of one schedule, so that a remat recomputes even where XLA drops them."""

    def __init__(self, schedule: Schedule) -> None:
        computes = schedule.computes if _are_dropped() else ()
        self._ages = {v: age for age, c in enumerate(computes) for v in c.op.outputs}
        self._reads = collections.Counter(value for c in computes for value in c.op.reads)

    def run(self, step: Compute, blocks: Sequence[Array]) -> list[Array]:
        pairs = [*zip(step.op.inputs, blocks, strict=True)]
        floats = [(v, x) for v, x in pairs if v in self._ages and v.size and v.is_inexact]
        if floats:
            newest, anchor = max(floats, key=lambda pair: self._ages[pair[0]])
            blocks = [
                after(x, anchor) if self._reads[v] > 1 and v is not newest and v.is_inexact else x
                for v, x in pairs
            ]
        return step.op.bind(*blocks)
