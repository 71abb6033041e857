"""Per-device code that keeps XLA from merging two equal computations, or running one early."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from jax import Array, lax

from reshard.collectives.barriers import block_after, drops_barriers
from reshard.hardware.backends import Backend
from reshard.ir.offloading import fetched, is_offloaded
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import Compute


def after(block: Array, anchor: Array, backend: Backend) -> Array:
    """Return `block`, such that XLA can use it only once `anchor` has been computed."""
    if is_offloaded(block):
        return lax.optimization_barrier((block, anchor))[0]
    return block_after(fetched(anchor) if drops_barriers(backend) else anchor, block, backend)


class Barriers:
    """Runs the barriers of one schedule, so that a remat recomputes even where XLA drops them."""

    def __init__(self, schedule: Schedule) -> None:
        self._backend = schedule.options.machine.backend
        computes = schedule.computes if drops_barriers(self._backend) else ()
        self._ages = {v: age for age, c in enumerate(computes) for v in c.op.outputs}
        self._reads = collections.Counter(value for c in computes for value in c.op.reads)

    def run(self, step: Compute, blocks: Sequence[Array]) -> list[Array]:
        pairs = [*zip(step.op.inputs, blocks, strict=True)]
        floats = [(v, x) for v, x in pairs if v in self._ages and v.size and v.is_inexact]
        if floats:
            newest, anchor = max(floats, key=lambda pair: self._ages[pair[0]])
            blocks = [
                after(x, anchor, self._backend)
                if self._reads[v] > 1 and v is not newest and v.is_inexact
                else x
                for v, x in pairs
            ]
        return step.op.bind(*blocks)
