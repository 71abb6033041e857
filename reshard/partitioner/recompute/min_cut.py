"""Which ops of one segment to recompute, for each price of memory: a parametric minimum cut.

The forward pass is the source of a network, and the backward pass its sink. To cut the edge before
an op is to recompute it, and to cut the one before a value is to keep that. A recomputed op needs
its operands, so those edges cannot be cut.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from reshard.utils.caches import cached

_UNCUT = 1 << 30
"""The capacities are 32-bit integers."""
_LEAST_STEP = 0.002
"""Two cuts are told apart if they differ by this share of all bytes."""
_TIE_BREAK = 1e-3


class Network(NamedTuple):
    """Ops and values by their numbers.

    Attributes:
        op_seconds: The time to recompute each op, or None if it cannot be.
        producers: The op that makes each value, or None.
        sizes, value_seconds: The bytes that each value takes if it is kept, and the time.
    """

    op_seconds: tuple[float | None, ...]
    operands: tuple[tuple[int, ...], ...]
    producers: tuple[int | None, ...]
    sizes: tuple[int, ...]
    value_seconds: tuple[float, ...]
    needed: tuple[int, ...]


class Cut(NamedTuple):
    """The ops that are recomputed and the values that are kept, with their bytes and their time."""

    ops: tuple[int, ...]
    kept: tuple[int, ...]
    size: float
    seconds: float


@cached(256)
def best_cuts(network: Network) -> list[Cut]:
    """Return the cut that recomputes nothing, and then ever leaner ones, each the quickest such."""
    # Matmuls often cost the same for each byte. Then the largest results go first, one at a time.
    sizes = np.array(network.sizes, float)
    ranks = np.lexsort((np.arange(len(sizes)), sizes)).argsort()
    sizes *= 1 + 10 * _TIE_BREAK * ranks / len(sizes)

    def between(rich: Cut, lean: Cut) -> list[Cut]:
        if rich.size - lean.size <= _LEAST_STEP * first.size or lean.seconds <= rich.seconds:
            return []
        price = (lean.seconds - rich.seconds) / (rich.size - lean.size)
        cut = _cheapest(network, sizes, price)
        if not lean.size < cut.size < rich.size:
            return []
        return [*between(rich, cut), cut, *between(cut, lean)]

    first = _cut_of(network, sizes, set())
    seconds = sum(filter(None, network.op_seconds)) + sum(network.value_seconds)
    quickest = _cheapest(network, sizes, 0)
    leanest = _cheapest(network, sizes, seconds / max(_LEAST_STEP * first.size, 1))
    cuts = [first]
    for cut in [quickest, *between(quickest, leanest), leanest]:
        cuts += [cut] * (cut.size < cuts[-1].size * (1 - _LEAST_STEP))
    return cuts


def _cheapest(network: Network, sizes: np.ndarray, price: float) -> Cut:
    """Return the best cut, if a byte is worth so many seconds."""
    # It takes a second to import, which only `auto_parallel` should pay.
    from scipy.sparse import csgraph, csr_array  # type: ignore[import-untyped]

    count = len(network.op_seconds)
    source, sink = count + len(sizes), count + len(sizes) + 1
    costs = np.array(network.value_seconds) + price * sizes
    scale = _UNCUT / 2 / max(costs.sum() + sum(filter(None, network.op_seconds)), 1e-30)
    edges = {(count + value, sink): _UNCUT for value in network.needed}
    for op, seconds in enumerate(network.op_seconds):
        edges[source, op] = _UNCUT if seconds is None else int(seconds * scale) + 1
        edges |= {(count + value, op): _UNCUT for value in network.operands[op]}
    for value, producer in enumerate(network.producers):
        edges[source if producer is None else producer, count + value] = int(costs[value] * scale)
    ends = np.array([*edges], np.int32).T
    capacities = csr_array((np.array([*edges.values()], np.int32), (*ends,)), (sink + 1,) * 2)
    left = (capacities - csgraph.maximum_flow(capacities, source, sink).flow) > 0
    backward = csgraph.breadth_first_order(left.T, sink, return_predecessors=False)
    return _cut_of(network, sizes, {*backward[backward < count].tolist()})


def _cut_of(network: Network, sizes: np.ndarray, ops: set[int]) -> Cut:
    read = {*network.needed, *(value for op in ops for value in network.operands[op])}
    kept = sorted(value for value in read if network.producers[value] not in ops)
    seconds = sum(network.op_seconds[op] or 0 for op in ops)
    seconds += sum(network.value_seconds[value] for value in kept)
    return Cut((*sorted(ops),), (*kept,), float(sizes[kept].sum()), seconds)
