"""Rules for ops that read or write at computed indices: gathers, scatters and dynamic slices."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.reductions import ANY, SUM
from reshard.ir.graph import Op, Value
from reshard.layout.spec import TensorSpec
from reshard.rules.factors import Factor
from reshard.rules.indices import clamped, global_indices, held_before, held_or_zero, local_places
from reshard.rules.rule import EVERY_TYPE, Rule, Strategy, einsum

_CLIP, _DROP = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP
_SUMMING = ("scatter-add", "scatter-sub")
SCATTERS = ("scatter", "scatter-mul", "scatter-min", "scatter-max", *_SUMMING)
_NO_PROMISES = {"indices_are_sorted": False, "unique_indices": False}


class _Lookup(NamedTuple):
    """A gather or a scatter: a table, indices into it, and the rows that are read or written."""

    table: list[Hashable | None]
    indices: list[Hashable | None]
    rows: list[Hashable | None]
    indexed: tuple[int, ...]
    """The dim of the table that each component of an index addresses."""
    window: list[int]
    """The extent of one row in each dim of the table."""


def _lookup(op: Op) -> _Lookup:
    numbers, (table, indices, *updates) = op.params["dimension_numbers"], op.inputs
    # The fields of gather's and of scatter's dimension numbers correspond, in this order.
    row_dims, collapsed, indexed, table_batch, index_batch = numbers
    rows = updates[0] if updates else op.outputs[0]
    kept = [dim for dim in range(table.ndim) if dim not in (*collapsed, *table_batch)]
    in_rows = dict(zip(kept, row_dims, strict=True))
    window = [rows.shape[in_rows[dim]] if dim in in_rows else 1 for dim in range(table.ndim)]

    of_table: list[Hashable | None] = [None] * table.ndim
    of_rows: list[Hashable | None] = [None] * rows.ndim
    of_indices: list[Hashable | None] = [*range(indices.ndim - 1), None]
    for number, dim in enumerate(dim for dim in range(rows.ndim) if dim not in row_dims):
        of_rows[dim] = number
    for dim, number in zip(table_batch, index_batch, strict=True):
        of_table[dim] = number
    for dim in range(table.ndim):
        # A window that spans its dim can only start at 0, on a block too.
        if dim in in_rows and window[dim] == table.shape[dim]:
            of_table[dim] = of_rows[in_rows[dim]] = ("window", dim)
        elif dim in indexed:
            of_table[dim] = ("indexed", dim)
    return _Lookup(of_table, of_indices, of_rows, tuple(indexed), window)


def _local_indices(
    lookup: _Lookup, table: TensorSpec, indices: Array, clip: bool
) -> tuple[Array, Array]:
    """Return indices into this device's block, and whether it is the one that holds each row.

    A row that is out of bounds belongs to the holder of the nearest, and without `clip` it stays
    out of bounds there.
    """
    columns, is_held = [], jnp.ones(indices.shape[:-1], bool)
    for dim, column in zip(lookup.indexed, jnp.unstack(indices, axis=-1), strict=True):
        place = nearest = jnp.clip(column, 0, table.shape[dim] - lookup.window[dim])
        if dim in _crossed(lookup, table):
            place, inside = local_places(table, dim, nearest)
            is_held &= inside
        columns.append(place if clip else jnp.where(column == nearest, place, table.shape[dim]))
    return jnp.stack(columns, -1), is_held


def _crossed(lookup: _Lookup, table: TensorSpec) -> list[int]:
    """Return the cut dims in which an index chooses among the devices."""
    cut = (dim for dim in lookup.indexed if table.geometry.chains[dim])
    return [dim for dim in cut if lookup.table[dim] == ("indexed", dim)]


def _by_single_rows(op: Op, table: TensorSpec, indices: Array, clip: bool) -> tuple[Op, Array]:
    """Return an equal lookup and its indices, in which no window lies across devices.

    Such a window becomes a dim of the indices. Without `clip`, it is out of bounds as a whole.
    """
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    lookup = _lookup(op)
    for dim in (dim for dim in _crossed(lookup, table) if lookup.window[dim] > 1):
        numbers, width = op.params["dimension_numbers"], lookup.window[dim]
        row_dims, collapsed, indexed, table_batch, index_batch = numbers
        number = sum(other not in (*collapsed, *table_batch) for other in range(dim))
        new_dim = row_dims[number] - number
        columns = [
            *jnp.unstack(jnp.repeat(jnp.expand_dims(indices, new_dim), width, new_dim), axis=-1)
        ]
        start = columns[indexed.index(dim)]
        nearest = jnp.clip(start, 0, table.shape[dim] - width)
        rows = nearest + lax.broadcasted_iota(start.dtype, start.shape, new_dim)
        columns[indexed.index(dim)] = jnp.where(clip | (start == nearest), rows, table.shape[dim])
        indices = jnp.stack(columns, -1)
        numbers = type(numbers)(
            (*row_dims[:number], *row_dims[number + 1 :]),
            tuple(sorted([*collapsed, dim])),
            indexed,
            table_batch,
            tuple(other + (other >= new_dim) for other in index_batch),
        )
        inputs = op.inputs[0], Value(indices.shape, indices.dtype), *op.inputs[2:]
        op = attrs.evolve(op, params=op.params | {"dimension_numbers": numbers}, inputs=inputs)
    return op, indices


def _reading(op: Op, factors: tuple[Factor, ...], local: Any, linear: Any) -> Rule:
    """Where an indexed dim is cut, a device reads the rows that it holds, and zeros for others."""
    reduce = ANY if op.inputs[0].dtype == np.bool_ else SUM
    return Rule(factors, reduce, linear=linear, passes=EVERY_TYPE, local=local)


def _gather(op: Op) -> Rule:
    lookup, fill = _lookup(op), op.params["fill_value"]
    counts_once = op.params["mode"] != _DROP or fill == 0 or fill != fill
    factors = einsum(lookup.table, lookup.indices, lookup.rows)
    return _reading(op, factors, _gather_block, ((0,),) if counts_once else ())


def _gather_block(op: Op, at: Strategy, table: Array, indices: Array) -> Sequence[Array]:
    spec, clip = at.operands[0], op.params["mode"] != _DROP
    if not _crossed(_lookup(op), spec):
        sizes = tuple(map(min, op.params["slice_sizes"], table.shape))
        return op.bind(table, indices, slice_sizes=sizes, **_NO_PROMISES)
    op, indices = _by_single_rows(op, spec, indices, clip)
    lookup = _lookup(op)
    indices, is_held = _local_indices(lookup, spec, indices, clip)
    sizes = tuple(map(min, lookup.window, table.shape))
    (rows,) = op.bind(table, indices, slice_sizes=sizes, **_NO_PROMISES)
    is_held = jnp.expand_dims(is_held, op.params["dimension_numbers"].offset_dims)
    return [held_or_zero(is_held, rows)]


def _scatter(op: Op) -> Rule:
    """Only a scatter that adds may cut its updates. Others depend on their order or the table."""
    lookup = _lookup(op)
    if op.name in _SUMMING:
        factors = einsum(lookup.table, lookup.indices, lookup.rows, lookup.table)
        return Rule(factors, SUM, (2,), addends=(0,), linear=((0, 2),), local=_scatter_block)
    indices, rows = (
        [label if label in lookup.table else None for label in labels]
        for labels in (lookup.indices, lookup.rows)
    )
    return Rule(einsum(lookup.table, indices, rows, lookup.table), local=_scatter_block)


def _scatter_block(
    op: Op, at: Strategy, table: Array, indices: Array, rows: Array
) -> Sequence[Array]:
    spec, clip = at.operands[0], op.params["mode"] == _CLIP
    if not _crossed(_lookup(op), spec):
        return op.bind(table, indices, rows, **_NO_PROMISES)
    op, indices = _by_single_rows(op, spec, indices, clip)
    indices, is_held = _local_indices(_lookup(op), spec, indices, clip)
    indices = jnp.where(is_held[..., None], indices, max(spec.shape))
    return op.bind(table, indices, rows, mode=_DROP, **_NO_PROMISES)


def _window_labels(whole: Sequence[int], window: Sequence[int]) -> tuple[range, list[int | None]]:
    """Along a dim that is taken whole, every start is clamped to 0, on a block too."""
    return range(len(whole)), [dim if n == whole[dim] else None for dim, n in enumerate(window)]


def _dynamic_slice(op: Op) -> Rule:
    whole, window = _window_labels(op.inputs[0].shape, op.outputs[0].shape)
    return _reading(op, einsum(whole, *[()] * len(whole), window), _slice_block, ((0,),))


def _dynamic_update(op: Op) -> Rule:
    whole, window = _window_labels(op.inputs[0].shape, op.inputs[1].shape)
    factors = einsum(whole, window, *[()] * len(whole), whole)
    return Rule(factors, linear=((0, 1),), passes=EVERY_TYPE, local=_update_block)


def _cut_window_dims(spec: TensorSpec, window: Sequence[int]) -> list[int]:
    """Return the cut dims along which the window moves."""
    return [d for d, n in enumerate(window) if n < spec.shape[d] and spec.geometry.chains[d]]


def _around(
    block: Array, spec: TensorSpec, window: Sequence[int], starts: Sequence[Array]
) -> tuple[Array, list[Array], list[Array]]:
    """Return a part of the block with all that it holds of a window, and where both start."""
    starts = [clamped(start, n - w) for start, n, w in zip(starts, spec.shape, window, strict=True)]
    sizes, places = [*map(min, window, block.shape)], [*starts]
    for dim in _cut_window_dims(spec, window):
        places[dim] = clamped(held_before(spec, dim, starts[dim]), block.shape[dim] - sizes[dim])
    return lax.dynamic_slice(block, places, sizes, allow_negative_indices=False), places, starts


def _along(dim: int, mask: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(mask, like.shape, [dim])


def _slice_block(op: Op, at: Strategy, block: Array, *given: Array) -> Sequence[Array]:
    spec, window = at.operands[0], op.outputs[0].shape
    if not (dims := _cut_window_dims(spec, window)):
        return op.bind(block, *given, slice_sizes=at.results[0].block_shape)
    part, places, starts = _around(block, spec, window, given)
    for dim in dims:
        found, is_held = local_places(spec, dim, starts[dim] + jnp.arange(window[dim]))
        part = jnp.take(part, found - places[dim], dim, mode="clip")
        part = held_or_zero(_along(dim, is_held, part), part)
    return [part]


def _update_block(op: Op, at: Strategy, block: Array, new: Array, *given: Array) -> Sequence[Array]:
    spec, window = at.operands[0], op.inputs[1].shape
    if not (dims := _cut_window_dims(spec, window)):
        return op.bind(block, new, *given)
    part, places, starts = _around(block, spec, window, given)
    is_written = jnp.ones(part.shape, bool)
    for dim in dims:
        rows = global_indices(spec, dim, places[dim] + jnp.arange(part.shape[dim])) - starts[dim]
        new = jnp.take(new, rows, dim, mode="clip")
        is_written &= _along(dim, (rows >= 0) & (rows < window[dim]), part)
    return op.bind(block, lax.select(is_written, new, part), *places)


RULES: dict[str, Callable[[Op], Rule]] = {
    **dict.fromkeys(SCATTERS, _scatter),
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
}
