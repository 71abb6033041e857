"""`Geometry`: which part of a tensor each position of a mesh holds. `TensorSpec.geometry` has one.

A block is what a device holds: its piece of every dim, padded to the size of the largest. A shard
is a block with a leading dim of length 1 for each Partial axis, which is how JAX stores it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import attrs
import numpy as np

from reshard.layout.cuts import Cut, Ints, subdivided, uncut
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh, ranks_along
from reshard.layout.placements import Partial, Placement, ReduceType, Shard, shard_on

if TYPE_CHECKING:
    from reshard.layout.chunks import Chunking

Chain: TypeAlias = tuple[tuple[int, Shard], ...]
"""The (mesh axis, cut) pairs on one dim, major first, with `shard_order` left at 0."""


@attrs.frozen(eq=False)
class Geometry:
    """What follows from a shape and a layout.

    >>> layout = TensorDistAttr(ProcessMesh([[0, 1], [2, 3]]), "P,S0")
    >>> geometry = geometry_of((5,), layout)
    >>> geometry.partial_axes, geometry.dim_axes, geometry.volumes.tolist()
    ((0,), ((1,),), [3, 2, 3, 2])
    """

    mesh: ProcessMesh
    placements: tuple[Placement, ...]
    chains: tuple[Chain, ...]
    cuts: tuple[Cut, ...]
    """The pieces of each dim."""
    chunking: Chunking | None
    """The chunked move, if this is the geometry of one of its chunks."""

    @functools.cached_property
    def partial_axes(self) -> tuple[int, ...]:
        return tuple(a for a, p in enumerate(self.placements) if isinstance(p, Partial))

    @functools.cached_property
    def reduce_type(self) -> ReduceType | None:
        return next((p.reduce_type for p in self.placements if isinstance(p, Partial)), None)

    @functools.cached_property
    def replicated_axes(self) -> tuple[int, ...]:
        return tuple(a for a, p in enumerate(self.placements) if p.is_replicated())

    @functools.cached_property
    def dim_axes(self) -> tuple[tuple[int, ...], ...]:
        """The mesh axes that cut each dim, major first."""
        return tuple(tuple(axis for axis, _ in chain) for chain in self.chains)

    @functools.cached_property
    def terms(self) -> int:
        """How many Partial terms make up the value. Without Partial, there is one."""
        return self.count(self.partial_axes)

    @functools.cached_property
    def storage_shape(self) -> tuple[int, ...]:
        """One leading dim for each Partial axis, then each dim as its padded blocks."""
        terms = [self.mesh.shape[axis] for axis in self.partial_axes]
        return (*terms, *(cut.block * cut.count for cut in self.cuts))

    @functools.cached_property
    def shard_shape(self) -> tuple[int, ...]:
        """One device's part of the storage."""
        return (1,) * len(self.partial_axes) + tuple(cut.block for cut in self.cuts)

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether the storage is the value itself."""
        return not self.partial_axes and all(cut.is_plain for cut in self.cuts)

    @property
    def is_padded(self) -> bool:
        return any(cut.is_padded for cut in self.cuts)

    def count(self, axes: Sequence[int]) -> int:
        """Return how many devices lie along these mesh axes."""
        return math.prod([self.mesh.shape[axis] for axis in axes])

    def piece_numbers(self, dim: int) -> Ints:
        """Return which piece of `dim` stands at each position."""
        return ranks_along(self.mesh.shape, self.dim_axes[dim])

    @property
    def term_numbers(self) -> Ints:
        """Which Partial term stands at each position."""
        return ranks_along(self.mesh.shape, self.partial_axes)

    @property
    def block_numbers(self) -> Ints:
        """A number for each position, the same exactly for replicas."""
        axes = (*self.partial_axes, *itertools.chain(*self.dim_axes))
        return ranks_along(self.mesh.shape, axes)

    @functools.cached_property
    def volumes(self) -> Ints:
        """How many elements stand at each position."""
        volumes = np.ones(self.mesh.size, np.int64)
        for dim, cut in enumerate(self.cuts):
            volumes *= cut.sizes[self.piece_numbers(dim)] if cut.is_padded else cut.block
        return volumes


def geometry_of(
    shape: Sequence[int], layout: TensorDistAttr, chunking: Chunking | None = None
) -> Geometry:
    """Return the geometry of a tensor, or of one chunk. The layout's dims must count from 0."""
    mesh, chains = layout.process_mesh, chains_in(layout, len(shape))

    def cut(dim: int, chain: Chain) -> Cut:
        if not chain:
            return uncut(shape[dim])
        if chunking and (inherited := chunking.inherited_cut(mesh, dim, chain)):
            return inherited
        axis, shard = chain[-1]
        return subdivided(cut(dim, chain[:-1]), shard, mesh.shape[axis])

    cuts = tuple(map(cut, range(len(shape)), chains))
    return Geometry(mesh, layout.placements, chains, cuts, chunking)


def chains_in(layout: TensorDistAttr, ndim: int) -> tuple[Chain, ...]:
    """Return the cuts that a layout makes in each dim."""
    shards = [(a, p) for a, p in enumerate(layout.placements) if isinstance(p, Shard)]
    chains: list[Chain] = [()] * ndim
    for axis, shard in sorted(shards, key=lambda item: item[1].shard_order):
        chains[shard.dim] += ((axis, shard_on(shard, shard.dim)),)
    return tuple(chains)
