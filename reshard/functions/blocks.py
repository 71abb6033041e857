"""Per-device code that splits a padded block into the blocks of a finer layout, and joins them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group, row_of
from reshard.layout.cuts import Copies, Cut, cells, ranks_within, uncut
from reshard.layout.spec import TensorSpec
from reshard.utils.caches import cached

_INDEX_BYTES = 8
"""For each place along a dim, `rearranged` works out two 32-bit numbers."""


@attrs.frozen
class Pieces:
    """A block of `coarse`, seen as the pieces into which `fine` cuts it.

    A block is spread if each of its dims is those pieces, padded, end to end. So the 5 rows
    [a b c d e] in 2 pieces are spread as [a b c d e _].
    """

    coarse: TensorSpec
    fine: TensorSpec
    axes: tuple[tuple[int, ...], ...]
    """For each dim, the mesh axes by which `fine` cuts it further."""

    @functools.cached_property
    def counts(self) -> list[int]:
        return list(map(self.coarse.geometry.count, self.axes))

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def passes(self) -> int:
        """How many passes over the data `spread` or `pack` takes."""
        return sum(
            copies.moves_any or length != self.coarse.block_shape[dim]
            for dim, copies, length in self._cut_dims
        )

    def bytes_to_stack(self, row: Sequence[int]) -> int:
        """Return what `split` or `join` writes. Rows that follow each other need no copy."""
        last = max((dim for dim, count in enumerate(self.counts) if count > 1), default=0)
        passes = self.passes + (math.prod(row[:last]) > 1)
        return passes * self.count * math.prod(row) * self.coarse.dtype.itemsize

    def own_start(self) -> list[Array]:
        """Return where this device's own piece starts in a spread block."""
        sides = zip(self.axes, self.fine.block_shape, strict=True)
        return [Group(self.coarse.process_mesh, axes).rank() * n for axes, n in sides]

    def split(self, block: Array) -> Array:
        """Return the pieces of `block`, one row each, in the order of `axes`."""
        block = self.spread(block)
        row = [n // count for n, count in zip(block.shape, self.counts, strict=True)]
        pairs = block.reshape([n for pair in zip(self.counts, row, strict=True) for n in pair])
        order = [*range(0, pairs.ndim, 2), *range(1, pairs.ndim, 2)]
        return pairs.transpose(order).reshape(self.count, *row)

    def join(self, rows: Array) -> Array:
        """Undo `split`."""
        row = rows.shape[1:]
        order = [n for dim in range(len(row)) for n in (dim, dim + len(row))]
        merged = [count * n for count, n in zip(self.counts, row, strict=True)]
        if math.prod(self.counts[1:]) > 1:
            rows = rows.reshape(*self.counts, *row).transpose(order)
        return self.pack(rows.reshape(merged))

    def spread(self, block: Array) -> Array:
        for dim, copies, length in self._cut_dims:
            block = rearranged(block, dim, length, copies, self._own_piece(dim))
        return block

    def pack(self, block: Array) -> Array:
        """Undo `spread`."""
        for dim, copies, _ in self._cut_dims:
            length = self.coarse.block_shape[dim]
            block = rearranged(block, dim, length, copies.undone(), self._own_piece(dim))
        return block

    def _own_piece(self, dim: int) -> Callable[[], Array]:
        return Group(self.coarse.process_mesh, self.coarse.geometry.dim_axes[dim]).rank

    @functools.cached_property
    def _cut_dims(self) -> list[tuple[int, Copies, int]]:
        """Each dim that is cut further, the copies that spread it, and its length then."""
        old, new = self.coarse.geometry.cuts, self.fine.geometry.cuts
        return [
            (dim, _spreading(old[dim], new[dim]), new[dim].block * count)
            for dim, count in enumerate(self.counts)
            if self.axes[dim]
        ]


@cached(2048)
def _spreading(coarse: Cut, fine: Cut) -> Copies:
    found, count = cells(coarse, fine), fine.count // coarse.count
    written = found.target % count * fine.block + found.target_offset
    return Copies(found.source, found.source_offset, written, found.length)


def rearranged(
    x: Array, dim: int, length: int, copies: Copies, piece: Callable[[], Array]
) -> Array:
    """Return `x` with one dim rebuilt at a new length, by the copies of this device's piece.

    What no copy writes is padding, and may hold anything.
    """
    if not copies.moves_any:
        return resized(x, (*x.shape[:dim], length, *x.shape[dim + 1 :]))
    # For each piece: where each run starts in the result, and how far away it is read.
    order = np.lexsort((copies.write, copies.piece))
    row, column = copies.piece[order], ranks_within(copies.piece[order])
    table = np.full((row.max() + 1, 2, column.max() + 1), length)
    table[row, 0, column] = copies.write[order]
    table[row, 1, column] = (copies.read - copies.write)[order]
    starts, distances = row_of(table, piece())
    places = lax.iota(starts.dtype, length)
    run = jnp.searchsorted(starts[1:], places, "right", method="scan_unrolled")
    return jnp.take(x, places + jnp.take(distances, run, mode="clip"), dim, mode="clip")


def index_bytes(source: TensorSpec, target: TensorSpec) -> int:
    """Return the most that the indices of `rearranged` take in a step between two layouts.

    They matter for a long and thin block. A dim whose pieces are only padded at the end needs none.
    """
    return sum(
        _INDEX_BYTES * max(old.block, new.block)
        for old, new in zip(source.geometry.cuts, target.geometry.cuts, strict=True)
        for cut in (old, new)
        if old is not new and not cut.is_plain and _spreading(uncut(cut.length), cut).moves_any
    )


def resized(x: Array, shape: Sequence[int]) -> Array:
    """Return `x` cut short or padded with zeros at the end of each dim."""
    if x.shape == tuple(shape):
        return x
    x = lax.slice(x, [0] * x.ndim, list(map(min, shape, x.shape)))
    ends = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return lax.pad(x, np.zeros((), x.dtype), ends)


def with_padding(block: Array, spec: TensorSpec, value: Any = 0) -> Array:
    """Return this device's block with `value` in all of its padding."""
    for dim, cut in enumerate(spec.geometry.cuts):
        if cut.is_padded:
            size = Group(spec.process_mesh, spec.geometry.dim_axes[dim]).look_up(cut.sizes)
            inside = lax.lt(lax.broadcasted_iota(size.dtype, block.shape, dim), size)
            block = lax.select(inside, block, lax.full_like(block, value, block.dtype))
    return block
