"""A large move seen as many equal small ones.

One dim is cut along the borders of both layouts, and chunk `k` takes the k-th slice of every
cell. So each chunk spreads over the processes as the whole tensor does, and all chunks have one
geometry. The last slice of a cell steps back to stay inside it, repeating a few indices.
"""

from __future__ import annotations

import functools
import itertools

import attrs
import numpy as np

from reshard.layout.cuts import Cells, Cut, Ints, cells, joined
from reshard.layout.spec import Chain, TensorSpec


@attrs.frozen(cache_hash=True)
class Chunking:
    """The move from `source` to `target`, as `count` chunks along `dim`."""

    source: TensorSpec
    target: TensorSpec
    dim: int
    count: int

    @property
    def cells(self) -> Cells:
        return cells(self.source._cuts[self.dim], self.target._cuts[self.dim])

    @functools.cached_property
    def widths(self) -> Ints:
        """How much of each cell one chunk takes."""
        return -(-self.cells.length // self.count)

    def chunk_of(self, spec: TensorSpec) -> TensorSpec:
        """Return the spec of one chunk in the layout of `spec`."""
        shape = list(spec.shape)
        shape[self.dim] = int(self.widths.sum())
        chunk = object.__new__(ChunkSpec)
        object.__setattr__(chunk, "chunking", self)
        chunk._fill(tuple(shape), spec.dtype, spec.dist_attr)
        return chunk


@attrs.frozen(init=False)
class ChunkSpec(TensorSpec):
    """A chunk, whose borders along the chunked dim are those of the whole tensor."""

    chunking: Chunking = attrs.field(init=False, repr=False)

    __hash__ = TensorSpec.__hash__

    def _cut(self, dim: int, chain: Chain) -> Cut:
        if dim == self.chunking.dim and chain:
            for side, whole in enumerate((self.chunking.source, self.chunking.target)):
                on_mesh = whole.process_mesh == self.process_mesh
                if on_mesh and whole._chains[dim][: len(chain)] == chain:
                    return _inherited_cut(self.chunking, side, len(chain))
        return TensorSpec._cut(self, dim, chain)

    def _blank(self) -> TensorSpec:
        blank = object.__new__(ChunkSpec)
        object.__setattr__(blank, "chunking", self.chunking)
        return blank


@functools.lru_cache(maxsize=512)
def _inherited_cut(chunking: Chunking, side: int, depth: int) -> Cut:
    """Return a chunk's pieces under the first `depth` cuts of the source (0) or target (1)."""
    whole = (chunking.source, chunking.target)[side]
    axes = whole._dim_axes[chunking.dim]
    owners = (chunking.cells.source, chunking.cells.target)[side] // whole._count(axes[depth:])
    borders = [0, *np.cumsum(chunking.widths).tolist()]
    pieces: list[list[range]] = [[] for _ in range(whole._count(axes[:depth]))]
    for owner, span in zip(owners.tolist(), itertools.pairwise(borders), strict=True):
        pieces[owner].append(range(*span))
    return Cut(borders[-1], tuple(map(joined, pieces)))


def chunk_counts(source: TensorSpec, target: TensorSpec) -> list[int]:
    """Return, for each dim, how many chunks leave one index of an average cell in each."""
    found = map(cells, source._cuts, target._cuts)
    return [-(-int(c.length.sum()) // len(c.length)) for c in found]
