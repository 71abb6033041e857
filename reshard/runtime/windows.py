"""Per-device code that takes chunk `k` out of a source block, and puts it into a target block."""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group
from reshard.collectives.wire import from_bits, to_bits, travels_as_bits
from reshard.layout.chunks import Chunking


class ChunkWindow:
    """Where the cells of one end of a chunked move lie, in its block and in its chunk's block."""

    def __init__(self, chunking: Chunking, is_source: bool) -> None:
        whole, found = (chunking.source if is_source else chunking.target), chunking.cells
        self.dim = chunking.dim
        self.group = Group(whole.process_mesh, whole.geometry.dim_axes[self.dim])
        self.chunk_shape = chunking.chunk_of(whole).block_shape
        self.lengths, self.widths = found.length, chunking.widths
        self.owners = found.source if is_source else found.target
        self.offsets = found.source_offset if is_source else found.target_offset
        self.is_regular = not np.ptp(self.lengths) and not whole.geometry.cuts[self.dim].is_padded

    def take(self, block: Array, k: Array) -> Array:
        if self.is_regular:
            block, k = _in_this_pass(block, k)
            cells = _by_cell(block, self.dim, self.lengths[0])
            width = int(self.widths[0])
            chunk = _read(cells, self._start(k), width, self.dim + 1)
            return from_bits(chunk.reshape(self.chunk_shape), block.dtype)
        return self._copy_cells(jnp.zeros(self.chunk_shape, block.dtype), block, k, taking=True)

    def gathered(self, block: Array, k: Array, dim: int) -> Array:
        """As `take`, but from any block whose `dim` is cut as this one's is, and in one op."""
        if self.is_regular and self.lengths.size == self.group.size:
            bits = lax.dynamic_slice_in_dim(
                to_bits(block), self._start(k), int(self.widths[0]), dim
            )
            return from_bits(bits, block.dtype)
        # For each place of the chunk: where it is in the block at first, its step, and its last.
        table = np.zeros((self.group.size, 3, self.chunk_shape[self.dim]), np.int64)
        for width, cells in self._tables().items():
            for row, own in zip(table, cells, strict=True):
                for offset, in_chunk, length in own:
                    firsts = offset + np.arange(width)
                    row[:, in_chunk : in_chunk + width] = (
                        firsts,
                        [width] * width,
                        firsts + length - width,
                    )
        first, step, last = self.group.look_up(table)
        places = jnp.minimum(first + k * step, last)
        return from_bits(jnp.take(to_bits(block), places, dim, mode="clip"), block.dtype)

    def put(self, block: Array, chunk: Array, k: Array) -> Array:
        """The block may have leading dims of length 1, as the shard of a Partial does."""
        leading = block.ndim - len(self.chunk_shape)
        dim, chunk = self.dim + leading, chunk.reshape(block.shape[:leading] + self.chunk_shape)
        # With both a change of shape and of type around it, XLA would not write in place.
        if self.is_regular and not travels_as_bits(block.dtype):
            cells, new = _by_cell(block, dim, self.lengths[0]), _by_cell(chunk, dim, self.widths[0])
            return _write(cells, new, self._start(k), dim + 1).reshape(block.shape)
        return self._copy_cells(block, chunk, k, taking=False)

    def _start(self, k: Array) -> Array:
        return jnp.minimum(k * int(self.widths[0]), int(self.lengths[0] - self.widths[0]))

    def _tables(self) -> dict[int, list[list[tuple[int, int, int]]]]:
        """Return (offset in the block, offset in the chunk, length) by width, piece and cell."""
        tables: dict[int, list[list[tuple[int, int, int]]]] = {
            width: [[] for _ in range(self.group.size)] for width in self.widths.tolist()
        }
        filled = [0] * self.group.size
        cells = np.column_stack([self.owners, self.offsets, self.widths, self.lengths])
        for owner, offset, width, length in cells.tolist():
            tables[width][owner].append((offset, filled[owner], length))
            filled[owner] += width
        return tables

    def _copy_cells(self, into: Array, source: Array, k: Array, taking: bool) -> Array:
        dim = self.dim + into.ndim - len(self.chunk_shape)

        def copy(width: int, cells: Array, slot: Array, into: Array) -> Array:
            offset, in_chunk, length = cells[slot]
            in_block = offset + jnp.minimum(k * width, length - width)
            read, write = (in_block, in_chunk) if taking else (in_chunk, in_block)
            return _write(into, _read(source, read, width, dim), write, dim)

        # A slice has one fixed width, so each width has a loop of its own.
        for width, table in self._tables().items():
            counts = list(map(len, table))
            most = max(counts)
            cells = self.group.look_up([row + [(0, 0, 0)] * (most - len(row)) for row in table])
            count = most if min(counts) == most else self.group.look_up(counts)
            into = lax.fori_loop(0, count, functools.partial(copy, width, cells), into)
        return into


def _by_cell(x: Array, dim: int, length: int) -> Array:
    return x.reshape(*x.shape[:dim], -1, length, *x.shape[dim + 1 :])


def _in_this_pass(x: Array, counter: Array) -> tuple[Array, Array]:
    """Keep XLA from lifting a change of shape or type out of the loop, which copies all of `x`."""
    return lax.optimization_barrier((x, counter))


def _read(x: Array, start: Array, width: int, dim: int) -> Array:
    """Return the bits of a slice."""
    x, start = _in_this_pass(x, start)
    return lax.dynamic_slice_in_dim(to_bits(x), start, width, dim)


def _write(x: Array, bits: Array, start: Array, dim: int) -> Array:
    """Return `x` with a slice replaced. XLA does it in place, both changes of type included."""
    if travels_as_bits(x.dtype):
        # Otherwise two writes in a row lose the changes of type between them, and work on a copy.
        x, start = _in_this_pass(x, start)
    return from_bits(lax.dynamic_update_slice_in_dim(to_bits(x), bits, start, dim), x.dtype)
