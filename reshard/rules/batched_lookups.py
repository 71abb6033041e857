"""Lookups such as `logits[arange(n), labels]`, rewritten so that row i plainly reads row i.

An index that only counts becomes a batch dim of the gather or the scatter. The rows of the table
and of the labels can then be cut alike, and nothing moves.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from reshard.ir.dead_code import live_steps
from reshard.ir.graph import Graph, Op, Value
from reshard.rules import indexing, registry


def with_batched_picks(graph: Graph) -> Graph:
    """Return the graph with each such lookup rewritten, and without what only it needed."""
    producers = {value: op for op in graph.ops for value in op.outputs}
    ops = [new for op in graph.ops for new in _batched(op, producers)]
    if ops == [*graph.ops]:
        return graph
    return attrs.evolve(graph, ops=tuple(live_steps(ops, graph.outputs)))


def _batched(op: Op, producers: Mapping[Value, Op]) -> Iterator[Op]:
    joining = producers.get(op.inputs[1]) if op.name in ("gather", *indexing.SCATTERS) else None
    if not joining or not _joins_columns(joining) or registry.registered_for(op):
        yield op
        return
    (table, indices, *updates), numbers = op.inputs, op.params["dimension_numbers"]
    row_dims, collapsed, indexed, table_batch, index_batch = map(tuple, numbers)
    columns = dict(zip(indexed, joining.inputs, strict=True))
    for dim in (dim for dim in indexed if dim in collapsed):
        along = _counted_dim(columns[dim], producers)
        if along is None or along in (*index_batch, indices.ndim - 1):
            continue
        if indices.shape[along] == table.shape[dim] and len(columns) > 1:
            del columns[dim]
            table_batch, index_batch = (*table_batch, dim), (*index_batch, along)
    if len(columns) == len(indexed):
        yield op
        return
    rest = Value((*indices.shape[:-1], len(columns)), indices.dtype)
    yield attrs.evolve(joining, inputs=(*columns.values(),), outputs=(rest,))
    collapsed = tuple(dim for dim in collapsed if dim not in table_batch)
    table_batch, index_batch = zip(*sorted(zip(table_batch, index_batch, strict=True)), strict=True)
    numbers = type(numbers)(row_dims, collapsed, (*columns,), table_batch, index_batch)
    params = op.params | {"dimension_numbers": numbers}
    yield attrs.evolve(op, params=params, inputs=(table, rest, *updates))


def _joins_columns(op: Op) -> bool:
    return op.name == "concatenate" and (
        op.params["dimension"] == op.outputs[0].ndim - 1
        and all(value.shape[-1] == 1 for value in op.inputs)
    )


def _counted_dim(value: Value, producers: Mapping[Value, Op]) -> int | None:
    """Return the dim along which a value is 0, 1, 2 and so on, if it is known to be just that."""
    if value.dtype.kind not in "iu" or max(value.shape, default=0) > np.iinfo(value.dtype).max:
        return None
    if isinstance(value.constant, np.ndarray):
        counts = enumerate(np.indices(value.shape, sparse=True))
        return next((d for d, n in counts if n.size > 1 and (value.constant == n).all()), None)
    if (op := producers.get(value)) is None:
        return None
    if op.name == "iota":
        return op.params["dimension"]
    if op.name == "convert_element_type":
        return _counted_dim(op.inputs[0], producers)
    if op.name == "select_n" and _keeps_a_count(op, producers):
        return _counted_dim(op.inputs[1], producers)
    if op.name == "broadcast_in_dim" and (dim := _counted_dim(op.inputs[0], producers)) is not None:
        new = op.params["broadcast_dimensions"][dim]
        return new if value.shape[new] == op.inputs[0].shape[dim] else None
    return None


def _keeps_a_count(select: Op, producers: Mapping[Value, Op]) -> bool:
    """Indexing adds the length to an index that is negative, which a count never is."""
    which, first, *_ = select.inputs
    if (test := producers.get(which)) and test.name == "lt" and test.inputs[0] is first:
        which = test.inputs[1]
    return isinstance(which.constant, np.ndarray) and not which.constant.any()
