"""Per-device code that turns places in a block into indices of the whole tensor, and back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group, whole_mesh
from reshard.collectives.reductions import SUM, identity
from reshard.functions.blocks import resized
from reshard.layout.dtypes import is_inexact
from reshard.layout.spec import TensorSpec
from reshard.rules.rule import Strategy


def group_along(spec: TensorSpec, dim: int) -> Group:
    """Return the devices that share out a dim, ranked as its pieces are numbered."""
    return Group(spec.process_mesh, spec.geometry.dim_axes[dim])


def _runs(spec: TensorSpec, dim: int) -> tuple[Array, Array, Array]:
    """Return where this device's ranges start in the tensor and in the block, and their sizes."""
    pieces = spec.geometry.cuts[dim].pieces
    table = np.zeros((len(pieces), 3, max(map(len, pieces))), np.int64)
    for row, piece in zip(table, pieces, strict=True):
        for number, run in enumerate(piece):
            row[:, number] = run.start, row[2].sum(), len(run)
    starts, offsets, lengths = group_along(spec, dim).look_up(table)
    return starts, offsets, lengths


def translated(index: Array, old: Array, new: Array, lengths: Array) -> tuple[Array, Array]:
    """Return where indices go if ranges move from `old` starts to `new`, and if they are in one.

    The last dim of those three lists the ranges.
    """
    rank = max(index.ndim + 1, old.ndim)
    old, new, lengths = (lax.broadcast_to_rank(x, rank) for x in (old, new, lengths))
    along = lax.broadcast_to_rank(index[..., None], rank).astype(old.dtype) - old
    inside = (along >= 0) & (along < lengths)
    return jnp.where(inside, along + new, 0).sum(-1).astype(index.dtype), inside.any(-1)


def global_indices(spec: TensorSpec, dim: int, places: Array) -> Array:
    """Return the indices at these places of the block. Padding gets the largest integer."""
    starts, offsets, lengths = _runs(spec, dim)
    found, inside = translated(places, offsets, starts, lengths)
    return jnp.where(inside, found, np.array(np.iinfo(found.dtype).max, found.dtype))


def local_places(spec: TensorSpec, dim: int, indices: Array) -> tuple[Array, Array]:
    """Return the places of these indices in the block, and whether this device holds each."""
    return translated(indices, *_runs(spec, dim))


def held_indices(spec: TensorSpec, dim: int) -> Array:
    """Return the index at every place of the block."""
    places = jnp.arange(spec.block_shape[dim])
    return global_indices(spec, dim, places) if spec.geometry.chains[dim] else places


def held_before(spec: TensorSpec, dim: int, indices: Array) -> Array:
    """Return, for each of these indices, how many smaller ones this device holds."""
    starts, _, lengths = (jnp.expand_dims(x, range(indices.ndim)) for x in _runs(spec, dim))
    along = indices[..., None].astype(starts.dtype) - starts
    return jnp.clip(along, 0, lengths).sum(-1, dtype=indices.dtype)


def held_or_zero(is_held: Array, x: Array) -> Array:
    """Return this device's term of a lookup. Added to any float, even to -0.0, -0.0 keeps it."""
    zero = np.zeros((), x.dtype)
    return jnp.where(is_held, x, -zero if is_inexact(x.dtype) else zero)


def clamped(index: Array, most: int) -> Array:
    """Return an index of any integer type as one of the default type, from 0 to `most`."""
    return jnp.clip(index, 0, min(most, jnp.iinfo(index.dtype).max)).astype(int)


def window_offsets(spec: TensorSpec, dim: int, start: int) -> list[int]:
    """Return, for each piece of a dim, how many of its indices lie before `start`."""
    pieces = spec.geometry.cuts[dim].pieces
    return [sum(len(range(r.start, min(r.stop, start))) for r in piece) for piece in pieces]


def without_padding(
    function: Callable[..., Sequence[Array]], at: Strategy, blocks: Sequence[Array]
) -> Any:
    """Return `function(result shapes, *blocks)`, run on just the elements that a device holds.

    A device with an empty operand returns blocks that change no reduction.
    """
    mesh, count = at.results[0].process_mesh, len(blocks)

    def run(shapes: tuple[tuple[int, ...], ...], *blocks: Array) -> Any:
        if any(0 in shape for shape in shapes):
            fills = [identity(spec.geometry.reduce_type or SUM, spec.dtype) for spec in at.results]
            return [jnp.full(s.block_shape, x) for s, x in zip(at.results, fills, strict=True)]
        results = function(shapes[count:], *map(resized, blocks, shapes))
        return [resized(x, s.block_shape) for x, s in zip(results, at.results, strict=True)]

    specs = (*at.operands, *at.results)
    variants = [tuple(s.local_shape(process) for s in specs) for process in mesh.process_ids]
    return by_rank(whole_mesh(mesh), variants, run, *blocks)


def _lengthened(block: Array, dim: int, length: int) -> Array:
    return resized(block, (*block.shape[:dim], length, *block.shape[dim + 1 :]))


def take_window(block: Array, spec: TensorSpec, dim: int, start: int, length: int) -> Array:
    """Return `length` places of the block, from the first whose index is at least `start`."""
    offsets = window_offsets(spec, dim, start)
    block = _lengthened(block, dim, max(block.shape[dim], max(offsets) + length))
    if len(set(offsets)) == 1:
        return lax.slice_in_dim(block, offsets[0], offsets[0] + length, axis=dim)
    return lax.dynamic_slice_in_dim(block, group_along(spec, dim).look_up(offsets), length, dim)


def put_window(block: Array, part: Array, spec: TensorSpec, dim: int, start: int) -> Array:
    """Undo `take_window`. The padding of `part` is written too."""
    offsets, length = window_offsets(spec, dim, start), block.shape[dim]
    block = _lengthened(block, dim, max(length, max(offsets) + part.shape[dim]))
    block = lax.dynamic_update_slice_in_dim(
        block, part, group_along(spec, dim).look_up(offsets), dim
    )
    return _lengthened(block, dim, length)


def by_rank(
    group: Group, variants: Sequence[Hashable], build: Callable[..., Any], *operands: Any
) -> Any:
    """Return `build(variants[rank], *operands)`, with one branch for each distinct variant."""
    numbers = {variant: n for n, variant in enumerate(dict.fromkeys(variants))}
    branches = [functools.partial(build, variant) for variant in numbers]
    if len(branches) == 1:
        return branches[0](*operands)
    return lax.switch(group.look_up([numbers[v] for v in variants]), branches, *operands)
