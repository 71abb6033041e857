"""Recipes for the ops that JAX runs. They need whole the dims that their spmd rule cannot cut."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from reshard.checkpoint.regions import (
    Indices,
    Part,
    Recipe,
    Region,
    as_array,
    distinct,
    picked_from,
    same_as,
    shape_of,
    shifted,
    whole,
)
from reshard.devices import outside_set_mesh
from reshard.jitting import run_jitted
from reshard.layout.dtypes import DType
from reshard.propagation.factors import Same, Slot
from reshard.propagation.graph import Op
from reshard.propagation.rules import batched, convolutions, indexing, windows
from reshard.propagation.rules.arithmetic import EXTREMES
from reshard.propagation.rules.registry import registered_for, rule_for
from reshard.storage.host import HostArray

_UPDATES = {"dynamic_update_slice": 1} | dict.fromkeys(indexing.SCATTERS, 2)
"""The ops that write to a table, each with the number of the operand that holds what is written."""
_ALIKE_ON_BLOCKS = {"gather", "top_k", *batched.RULES, *convolutions.RULES, *windows.RULES}
"""The ops whose per-device code is only there for padding, and for other factors than `Same`."""


def computing_recipe(
    op: Op, number: int, region: Region, read: Callable[[Part], HostArray]
) -> Recipe:
    """Return the recipe for a region of an op's result. `read` gives indices that it looks up."""
    result = op.outputs[number]
    if op.name == "dynamic_slice" and not result.is_opaque:
        return _dynamic_slice(op, region, read)
    regions = _regions(op, len(op.inputs) + number, region)
    made = regions[len(op.inputs) + number]
    if shape_of(made) != shape_of(region):
        # As a part of its own, the wider result is computed once for all who pick from it.
        pairs = zip(region, made, strict=True)
        places = (range(len(x)) if len(x) == len(wide) else x for x, wide in pairs)
        return picked_from(Part(result, made), places)
    needs = [*map(Part, op.inputs, regions)]
    if op.name == "gather" and not result.is_opaque and op.inputs[1].size:
        return _gather(op, needs[0], read(needs[1]))

    def make(*arrays: Any) -> Any:
        array = _run(op, number, arrays)
        if array.shape != shape_of(region):
            raise ValueError(
                f"On blocks of shapes {[x.shape for x in arrays]}, {op.name} at {op.source} does "
                f"not give {shape_of(region)}, as its rule promises. Mark each dim whose length "
                "is one of its parameters as whole, with _."
            )
        return array

    return Recipe(needs, make, is_costly=True)


@outside_set_mesh
def cast(array: HostArray, dtype: DType) -> HostArray:
    """Return floats in another dtype, rounded by JAX."""
    if array.dtype == dtype:
        return array
    with jax.default_device(_host_device()), jax.transfer_guard("allow"):
        return np.asarray(run_jitted(lax.convert_element_type, array, dtype))


def _regions(op: Op, tensor: int, region: Region) -> list[Region]:
    """Return the region of each operand and result, given the wanted one of result `tensor`."""
    regions = [[*whole(value.shape)] for value in (*op.inputs, *op.outputs)]
    for slots in _dims_that_run_together(op):
        if (wanted := dict(slots).get(tensor)) is not None:
            for other, dim in slots:
                regions[other][dim] = region[wanted]
    return [*map(tuple, regions)]


def _dims_that_run_together(op: Op) -> list[Sequence[Slot]]:
    """Return the factors along which the bare primitive turns any blocks into a block."""
    rule, count = rule_for(op), len(op.inputs) + len(op.outputs)
    factors = [factor.slots for factor in rule.factors if isinstance(factor, Same)]
    if rule.local is None or op.name in _ALIKE_ON_BLOCKS or registered_for(op):
        return [*factors]
    if op.name in EXTREMES:
        # Their rule counts one more tensor, which spmd adds to the op.
        return [[slot for slot in slots if slot[0] < count] for slots in factors]
    if op.name in _UPDATES:
        return [slots for slots in factors if _UPDATES[op.name] in dict(slots)]
    return []


def _dynamic_slice(op: Op, region: Region, read: Callable[[Part], HostArray]) -> Recipe:
    operand, *starts = op.inputs
    room = np.subtract(operand.shape, op.outputs[0].shape).tolist()
    clamped = (min(max(int(read(Part(s, ()))), 0), n) for s, n in zip(starts, room, strict=True))
    return same_as(Part(operand, map(shifted, region, clamped)))


def _gather(op: Op, table: Part, indices: HostArray) -> Recipe:
    """Read only the rows that are looked up, and number the indices by those."""
    sizes, needed = op.params["slice_sizes"], [*table.region]
    columns = indices.astype(np.int64).reshape(-1, indices.shape[-1])
    for column, dim in enumerate(op.params["dimension_numbers"].start_index_map):
        if sizes[dim] == 1 and table.value.shape[dim]:
            needed[dim], columns[:, column] = _rows(columns[:, column], table.value.shape[dim])
    # Indices of a narrow type could not point past the last row.
    local = columns.reshape(indices.shape).astype(
        indices.dtype if indices.itemsize >= 4 else np.int32
    )

    def make(array: HostArray) -> HostArray:
        return _run(op, 0, [array, local], slice_sizes=tuple(map(min, sizes, array.shape)))

    return Recipe([Part(table.value, needed)], make, is_costly=True)


def _rows(indices: HostArray, length: int) -> tuple[Indices, HostArray]:
    """Return the rows that indices name, and indices into those. What is out of bounds stays so.

    >>> _rows(np.array([5, 2, 9, -1]), 8)
    (array([0, 2, 5, 7]), array([ 2,  1,  4, -1]))
    """
    rows, places = distinct(indices.clip(0, length - 1))
    return rows, as_array(places) + (indices >= length) - (indices < 0)


@outside_set_mesh
def _run(op: Op, number: int, arrays: Sequence[Any], **changed: Any) -> Any:
    device = _host_device()
    with op.as_traced(), jax.default_device(device):
        result = op.bind(*jax.device_put([*arrays], device), **changed)[number]
    return result if op.outputs[number].is_opaque else jax.device_get(result)


@functools.cache
def _host_device() -> Any:
    """Return this host's CPU, so that no accelerator's memory is taken, if JAX may use it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]
