"""The cuts that are tried for each dim: the plain ones, and those that suit its use."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from reshard.ir.graph import Value
from reshard.layout.geometry import Chain
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Shard
from reshard.partitioner.problem.dims import AlignedDims, ValueDim
from reshard.partitioner.problem.nodes import Node
from reshard.rules.factors import Factor, Regrouped, Same, Windows, chains_of

_MOST_PADDING = 1.5
_MOST_SECTIONS = 4
_MOST_SPECIAL = 2
"""How many cuts other than the plain one a dim may have for the same axes."""


class Cuts:
    """A dim that is later split in three may be cut with `split=3`, and heads with a `unit`."""

    def __init__(self, nodes: Sequence[Node], mesh: ProcessMesh) -> None:
        self._mesh, self._dims = mesh, AlignedDims(nodes, Same)
        axes = [axis for axis, length in enumerate(mesh.shape) if length > 1]
        subsets = (c for n in range(len(axes)) for c in itertools.combinations(axes, n + 1))
        self._plain = [tuple((axis, Shard(0)) for axis in subset) for subset in subsets]
        self._special: dict[ValueDim, dict[Chain, None]] = {}
        for node in nodes:
            for value, spec in node.given:
                for dim, chain in enumerate(chains_of(spec)):
                    if chain:
                        self._special.setdefault(self._dims.root((value, dim)), {})[chain] = None
        known: dict[object, list[tuple[Chain, ...]]] = {}
        # What a dim is made into comes later, so this goes backwards.
        for node in reversed(nodes):
            for factor in node.rule.factors:
                if isinstance(factor, Regrouped | Windows):
                    dims = [((*node.reads, *node.writes)[t], dim) for t, dim in factor.slots]
                    key = factor, tuple(self.of(*dim) for dim in dims)
                    if key not in known:
                        known[key] = [*self._spread(factor, dims)]
                    for chains in known[key]:
                        self._add(dims, chains)

    def of(self, value: Value, dim: int) -> tuple[Chain, ...]:
        length = value.shape[dim]
        plain = (chain for chain in self._plain if self._is_even_enough(length, chain))
        return (*dict.fromkeys([*plain, *self._special.get(self._dims.root((value, dim)), ())]),)

    def _is_even_enough(self, length: int, chain: Chain) -> bool:
        count = math.prod(self._mesh.shape[axis] for axis, _ in chain)
        return -(-length // count) * count <= _MOST_PADDING * length

    def _spread(self, factor: Factor, dims: Sequence[ValueDim]) -> Iterator[tuple[Chain, ...]]:
        """Yield the cuts of a factor's dims that keep one of them as it may be cut already."""
        for place, ((tensor, _), (value, dim)) in enumerate(zip(factor.slots, dims, strict=True)):
            for chain in self.of(value, dim):
                seed = tuple(chain if d == dim else () for d in range(value.ndim))
                found = factor.spread([(tensor, seed)], self._mesh.shape)
                yield from (chains for chains in found if chains[place] == chain)

    def _add(self, dims: Sequence[ValueDim], chains: Sequence[Chain]) -> None:
        for (value, dim), chain in zip(dims, chains, strict=True):
            shards, axes = [shard for _, shard in chain], [axis for axis, _ in chain]
            if not chain or chain in self._plain or any(shard.sizes for shard in shards):
                continue
            count = math.prod(self._mesh.shape[axis] for axis in axes)
            sections = max(max(s.split_factor, len(s.sections or ())) for s in shards)
            units = value.shape[dim] // (sections * shards[-1].unit)
            known = self._special.setdefault(self._dims.root((value, dim)), {})
            has_room = sum([a for a, _ in other] == axes for other in known) < _MOST_SPECIAL
            if has_room and sections <= _MOST_SECTIONS and count <= _MOST_PADDING * units:
                known[chain] = None
