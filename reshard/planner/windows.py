"""Per-device code that takes chunk `k` out of a source block, and puts it into a target block."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group
from reshard.layout.chunks import Chunking
from reshard.layout.cuts import Ints


class Window:
    """Where the cells of one end of a chunked move lie, in its block and in its chunk's block."""

    def __init__(self, chunking: Chunking, is_source: bool) -> None:
        whole, found = (chunking.source if is_source else chunking.target), chunking.cells
        self.dim = chunking.dim
        self.group = Group(whole.process_mesh, whole._dim_axes[self.dim])
        self.chunk_shape = chunking.chunk_of(whole).block_shape
        self.lengths, self.widths = found.length, chunking.widths
        self.owners = found.source if is_source else found.target
        self.offsets = found.source_offset if is_source else found.target_offset
        self.is_regular = not np.ptp(self.lengths) and not whole._cuts[self.dim].is_padded

    def take(self, block: Array, k: Array) -> Array:
        if self.is_regular:
            cells = self._by_cell(block, self.lengths[0])
            width = int(self.widths[0])
            chunk = lax.dynamic_slice_in_dim(cells, self._start(k), width, self.dim + 1)
            return chunk.reshape(self.chunk_shape)
        return self._copy_cells(jnp.zeros(self.chunk_shape, block.dtype), block, k, taking=True)

    def put(self, block: Array, chunk: Array, k: Array) -> Array:
        if self.is_regular:
            cells, new = self._by_cell(block, self.lengths[0]), self._by_cell(chunk, self.widths[0])
            cells = lax.dynamic_update_slice_in_dim(cells, new, self._start(k), self.dim + 1)
            return cells.reshape(block.shape)
        return self._copy_cells(block, chunk, k, taking=False)

    def _start(self, k: Array) -> Array:
        return jnp.minimum(k * int(self.widths[0]), int(self.lengths[0] - self.widths[0]))

    def _by_cell(self, x: Array, length: int) -> Array:
        return x.reshape(*x.shape[: self.dim], -1, length, *x.shape[self.dim + 1 :])

    def _table(self) -> Ints:
        """Return (offset in the block, offset in the chunk, width, length) by piece and cell."""
        table = np.zeros((self.group.size, np.bincount(self.owners).max(), 4), np.int64)
        used = np.zeros((self.group.size, 2), np.int64)
        for owner, offset, width, length in zip(
            self.owners, self.offsets, self.widths, self.lengths, strict=True
        ):
            slot, filled = used[owner]
            table[owner, slot] = offset, filled, width, length
            used[owner] += 1, width
        return table

    def _copy_cells(self, into: Array, source: Array, k: Array, taking: bool) -> Array:
        mine, dim, widest = self.group.look_up(self._table()), self.dim, int(self.widths.max())

        def copy(slot: Array, into: Array) -> Array:
            offset, in_chunk, width, length = mine[slot]
            in_block = offset + jnp.minimum(k * width, length - width)
            read, write = (in_block, in_chunk) if taking else (in_chunk, in_block)
            # A slice has one fixed width, so near the end it starts early and is shifted.
            read_at = jnp.minimum(read, source.shape[dim] - widest)
            write_at = jnp.minimum(write, into.shape[dim] - widest)
            new = lax.dynamic_slice_in_dim(source, read_at, widest, dim)
            new = jnp.roll(new, (write - write_at) - (read - read_at), dim)
            index = lax.broadcasted_iota(write.dtype, new.shape, dim) - (write - write_at)
            old = lax.dynamic_slice_in_dim(into, write_at, widest, dim)
            new = jnp.where((index >= 0) & (index < width), new, old)
            return lax.dynamic_update_slice_in_dim(into, new, write_at, dim)

        return lax.fori_loop(0, len(mine), copy, into)


def window_scratch(chunking: Chunking) -> int:
    """Return the memory that taking and putting a chunk needs, beyond the chunk itself."""
    ends = ((chunking.source, True), (chunking.target, False))
    return LOOP_BYTES + max(
        0 if Window(chunking, is_source).is_regular else 3 * chunking.chunk_of(end).block_bytes
        for end, is_source in ends
    )


LOOP_BYTES = 1024
"""Counters and tuple tables of the loops, each of which XLA aligns to 64 bytes."""
