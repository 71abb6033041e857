"""A large move seen as many equal small ones.

One dim is cut along the borders of both layouts, and chunk `k` takes the k-th slice of every
cell. So each chunk spreads over the processes as the whole tensor does, and all chunks have one
geometry. The last slice of a cell steps back to stay inside it, repeating a few indices.
"""

from __future__ import annotations

import functools

import attrs

from reshard.layout.cuts import Cells, Cut, Ints, cells, cut_at
from reshard.layout.geometry import Chain
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec, chunk_spec
from reshard.utils.caches import cached


@attrs.frozen(cache_hash=True)
class Chunking:
    """The move from `source` to `target`, as `count` chunks along `dim`."""

    source: TensorSpec
    target: TensorSpec
    dim: int
    count: int

    @property
    def cells(self) -> Cells:
        return cells(self.source.geometry.cuts[self.dim], self.target.geometry.cuts[self.dim])

    @functools.cached_property
    def widths(self) -> Ints:
        """How much of each cell one chunk takes."""
        return -(-self.cells.length // self.count)

    def chunk_of(self, spec: TensorSpec) -> TensorSpec:
        """Return the spec of one chunk in the layout of `spec`."""
        shape = list(spec.shape)
        shape[self.dim] = int(self.widths.sum())
        return chunk_spec(tuple(shape), spec.dtype, spec.dist_attr, self)

    def inherited_cut(self, mesh: ProcessMesh, dim: int, chain: Chain) -> Cut | None:
        """Return a chunk's pieces where the source or the target starts with these cuts."""
        for side, whole in enumerate((self.source, self.target)):
            starts_so = whole.geometry.chains[dim][: len(chain)] == chain
            if dim == self.dim and whole.process_mesh == mesh and starts_so:
                return _inherited_cut(self, side, len(chain))
        return None


@cached(512)
def _inherited_cut(chunking: Chunking, side: int, depth: int) -> Cut:
    """Return a chunk's pieces under the first `depth` cuts of the source (0) or target (1)."""
    whole = (chunking.source, chunking.target)[side]
    axes = whole.geometry.dim_axes[chunking.dim]
    owners = (chunking.cells.source, chunking.cells.target)[side] // whole.geometry.count(
        axes[depth:]
    )
    ends, count = chunking.widths.cumsum(), whole.geometry.count(axes[:depth])
    return cut_at(ends - chunking.widths, owners, int(ends[-1]), count)


def chunk_counts(source: TensorSpec, target: TensorSpec) -> list[int]:
    """Return, for each dim, how many chunks leave one index of an average cell in each."""
    found = map(cells, source.geometry.cuts, target.geometry.cuts)
    return [-(-int(c.length.sum()) // len(c.length)) for c in found]
