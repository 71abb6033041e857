"""Per-device code that splits a padded block into the blocks of a finer layout, and joins them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group
from reshard.layout.cuts import Cut, cells
from reshard.layout.spec import TensorSpec

Axes: TypeAlias = tuple[tuple[int, ...], ...]
"""For each dim, the mesh axes by which the finer layout cuts it further."""
Copy: TypeAlias = tuple[int, int, int]
"""Where a run of indices is read, where it is written, and its length."""
Variant = TypeVar("Variant", bound=Hashable)


def split(block: Array, coarse: TensorSpec, axes: Axes, fine: Sequence[Cut]) -> Array:
    """Return the finer blocks inside `block`, one row each, in the order of `axes`."""
    block = spread(block, coarse, axes, fine)
    counts = [coarse.geometry.count(group) for group in axes]
    rows = [n // count for n, count in zip(block.shape, counts, strict=True)]
    pairs = block.reshape([n for pair in zip(counts, rows, strict=True) for n in pair])
    order = [*range(0, pairs.ndim, 2), *range(1, pairs.ndim, 2)]
    return pairs.transpose(order).reshape(math.prod(counts), *rows)


def join(rows: Array, coarse: TensorSpec, axes: Axes, fine: Sequence[Cut]) -> Array:
    """Return the block that `split` would turn into `rows`."""
    counts, shape = [coarse.geometry.count(group) for group in axes], rows.shape[1:]
    order = [n for dim in range(len(shape)) for n in (dim, dim + len(shape))]
    merged = [count * n for count, n in zip(counts, shape, strict=True)]
    return pack(rows.reshape(*counts, *shape).transpose(order).reshape(merged), coarse, axes, fine)


def spread(block: Array, coarse: TensorSpec, axes: Axes, fine: Sequence[Cut]) -> Array:
    """Return `block` with each dim laid out as its finer pieces, each padded, end to end."""
    for dim, group in enumerate(axes):
        if group:
            length = fine[dim].block * coarse.geometry.count(group)
            block = _rearranged(
                block, coarse, dim, _copies(coarse.geometry.cuts[dim], fine[dim]), length
            )
    return block


def pack(block: Array, coarse: TensorSpec, axes: Axes, fine: Sequence[Cut]) -> Array:
    """Undo `spread`."""
    for dim, group in enumerate(axes):
        if group:
            forward = _copies(coarse.geometry.cuts[dim], fine[dim])
            back = [tuple((b, a, n) for a, b, n in copies) for copies in forward]
            block = _rearranged(block, coarse, dim, back, coarse.geometry.cuts[dim].block)
    return block


def copies_to_rearrange(coarse: TensorSpec, axes: Axes, fine: Sequence[Cut]) -> int:
    """Return how many passes over the data `spread` or `pack` takes."""
    return sum(
        bool(_copies(coarse.geometry.cuts[dim], fine[dim]))
        or coarse.geometry.cuts[dim].block != fine[dim].block * coarse.geometry.count(group)
        for dim, group in enumerate(axes)
        if group
    )


def rows_are_contiguous(coarse: TensorSpec, axes: Axes, row_shape: Sequence[int]) -> bool:
    """Whether the finer blocks lie one after the other in memory, so that none is copied."""
    last = max(
        (dim for dim, group in enumerate(axes) if coarse.geometry.count(group) > 1), default=0
    )
    return math.prod(row_shape[:last]) == 1


@functools.lru_cache(maxsize=2048)
def _copies(coarse: Cut, fine: Cut) -> list[tuple[Copy, ...]]:
    """Return what each coarse piece copies to spread out, or nothing if no index moves."""
    found, count = cells(coarse, fine), len(fine.pieces) // len(coarse.pieces)
    written = found.target % count * fine.block + found.target_offset
    if (written == found.source_offset).all():
        return []
    copies: list[list[Copy]] = [[] for _ in coarse.pieces]
    rows = np.column_stack([found.source, found.source_offset, written, found.length])
    for piece, read, write, length in rows.tolist():
        copies[piece].append((read, write, length))
    return list(map(tuple, copies))


def _rearranged(
    x: Array, coarse: TensorSpec, dim: int, variants: Sequence[tuple[Copy, ...]], length: int
) -> Array:
    def build(copies: tuple[Copy, ...], x: Array) -> Array:
        parts, end = [], 0
        ordered = sorted(copies, key=lambda copy: copy[1])
        for (read, write, n), following in zip(ordered, [*ordered[1:], None], strict=False):
            stop = following[1] if following else length
            gaps = [(write - end, stop - write - n, 0) if d == dim else (0, 0, 0) for d in dims]
            parts.append(lax.pad(lax.slice_in_dim(x, read, read + n, axis=dim), zero, gaps))
            end = stop
        return jnp.concatenate(parts, dim) if parts else jnp.zeros(shape, x.dtype)

    dims, zero = range(x.ndim), np.zeros((), x.dtype)
    shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
    if not variants:
        return resized(x, shape)
    return by_rank(Group(coarse.process_mesh, coarse.geometry.dim_axes[dim]), variants, build, x)


def resized(x: Array, shape: Sequence[int]) -> Array:
    """Return `x` cut short or padded with zeros at the end of each dim."""
    if x.shape == tuple(shape):
        return x
    x = lax.slice(x, [0] * x.ndim, list(map(min, shape, x.shape)))
    ends = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return lax.pad(x, np.zeros((), x.dtype), ends)


def by_rank(
    group: Group, variants: Sequence[Variant], build: Callable[..., Array], *operands: Any
) -> Array:
    """Return `build(variants[rank], *operands)`, with one branch for each distinct variant."""
    numbers = {variant: n for n, variant in enumerate(dict.fromkeys(variants))}
    branches = [functools.partial(build, variant) for variant in numbers]
    if len(branches) == 1:
        return branches[0](*operands)
    return lax.switch(group.look_up([numbers[v] for v in variants]), branches, *operands)


def with_padding(block: Array, spec: TensorSpec, value: Any = 0) -> Array:
    """Return this device's block with `value` in all of its padding."""
    for dim, cut in enumerate(spec.geometry.cuts):
        if cut.is_padded:
            size = Group(spec.process_mesh, spec.geometry.dim_axes[dim]).look_up(cut.sizes)
            inside = lax.broadcasted_iota(size.dtype, block.shape, dim) < size
            block = jnp.where(inside, block, jnp.asarray(value, block.dtype))
    return block
