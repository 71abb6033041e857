"""Rules for ops that read or write at computed indices."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.reductions import ANY, SUM
from reshard.layout.spec import TensorSpec
from reshard.propagation.graph import Op
from reshard.propagation.rule import (
    EVERY_TYPE,
    Rule,
    Strategy,
    aligned,
    einsum,
    with_block_shape,
)
from reshard.propagation.rules.places import local_places

_CLIP, _DROP = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP
_SLICE_SIZES = with_block_shape("slice_sizes")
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
        if dim in indexed:
            of_table[dim] = ("indexed", dim) if window[dim] == 1 else None
        elif dim in in_rows and window[dim] == table.shape[dim]:
            of_table[dim] = of_rows[in_rows[dim]] = ("window", dim)
    return _Lookup(of_table, of_indices, of_rows, tuple(indexed), window)


def _local_indices(
    lookup: _Lookup, table: TensorSpec, indices: Array, clip: bool
) -> tuple[Array, Array]:
    """Return indices into this device's block, and whether it is the one that holds each row.

    A row that is out of bounds belongs to the holder of the nearest, and without `clip` it stays
    out of bounds there.
    """
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    columns, is_held = [], jnp.ones(indices.shape[:-1], bool)
    for dim, column in zip(lookup.indexed, jnp.unstack(indices, axis=-1), strict=True):
        place = nearest = jnp.clip(column, 0, table.shape[dim] - lookup.window[dim])
        if table.geometry.dim_axes[dim]:
            place, inside = local_places(table, dim, nearest)
            is_held &= inside
        columns.append(place if clip else jnp.where(column == nearest, place, table.shape[dim]))
    return jnp.stack(columns, -1), is_held


def _is_indexed_cut(lookup: _Lookup, table: TensorSpec) -> bool:
    return any(table.geometry.dim_axes[dim] for dim in lookup.indexed)


def _gather(op: Op) -> Rule:
    """Where an indexed dim is cut, each device reads the rows that it holds and zeros else."""
    lookup, fill = _lookup(op), op.params["fill_value"]
    counts_once = op.params["mode"] != _DROP or fill == 0 or fill != fill
    return Rule(
        einsum(lookup.table, lookup.indices, lookup.rows),
        ANY if op.inputs[0].dtype == np.bool_ else SUM,
        linear=((0,),) if counts_once else (),
        passes=EVERY_TYPE,
        local=_gather_block,
    )


def _gather_block(op: Op, at: Strategy, table: Array, indices: Array) -> Sequence[Array]:
    lookup, spec = _lookup(op), at.operands[0]
    sizes = tuple(map(min, op.params["slice_sizes"], table.shape))
    if not _is_indexed_cut(lookup, spec):
        return op.bind(table, indices, slice_sizes=sizes, **_NO_PROMISES)
    indices, is_held = _local_indices(lookup, spec, indices, op.params["mode"] != _DROP)
    (rows,) = op.bind(table, indices, slice_sizes=sizes, **_NO_PROMISES)
    is_held = jnp.expand_dims(is_held, op.params["dimension_numbers"].offset_dims)
    return [jnp.where(is_held, rows, jnp.zeros((), rows.dtype))]


def _scatter(op: Op) -> Rule:
    """Only a sum can be shared out by rows: the others depend on the order, or on the table."""
    lookup = _lookup(op)
    if op.name == "scatter-add":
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
    lookup, spec = _lookup(op), at.operands[0]
    if not _is_indexed_cut(lookup, spec):
        return op.bind(table, indices, rows, **_NO_PROMISES)
    indices, is_held = _local_indices(lookup, spec, indices, op.params["mode"] == _CLIP)
    indices = jnp.where(is_held[..., None], indices, max(spec.shape))
    return op.bind(table, indices, rows, mode=_DROP, **_NO_PROMISES)


def _dynamic(op: Op) -> Rule:
    """Along a dim that is taken whole, every start is clamped to 0, on a block too."""
    is_update = op.name == "dynamic_update_slice"
    shapes = op.inputs[0].shape, (op.inputs[1] if is_update else op.outputs[0]).shape
    factors = aligned(op, [dim for dim, (a, b) in enumerate(zip(*shapes, strict=True)) if a != b])
    if is_update:
        return Rule(factors, linear=((0, 1),), passes=EVERY_TYPE)
    return Rule(factors, linear=((0,),), passes=EVERY_TYPE, local=_SLICE_SIZES)


RULES: dict[str, Callable[[Op], Rule]] = {
    **dict.fromkeys(["dynamic_slice", "dynamic_update_slice"], _dynamic),
    **dict.fromkeys(
        ["scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max"], _scatter
    ),
    "gather": _gather,
}
