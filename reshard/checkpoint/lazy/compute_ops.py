"""Recipes for the ops that JAX runs. They need whole the dims that their spmd rule cannot cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax import lax

from reshard.checkpoint.lazy.regions import (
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
from reshard.devices.programs import outside_set_mesh, run_jitted
from reshard.ir.graph import Op
from reshard.layout.dtypes import DType
from reshard.rules.registry import rule_for
from reshard.rules.slicing import resized, sliceable_dims
from reshard.storage.host import HostArray
from reshard.utils.caches import cached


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
        is_lone = len(op.outputs) == 1
        part = resized(op, attrs.evolve(result, shape=shape_of(region))) if is_lone else op
        array = _run(part, number, arrays)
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
    with jax.default_device(_host_device()):
        return np.asarray(run_jitted(lax.convert_element_type, array, dtype))


def _regions(op: Op, tensor: int, region: Region) -> list[Region]:
    """Return the region of each operand and result, given the wanted one of result `tensor`."""
    regions = [[*whole(value.shape)] for value in (*op.inputs, *op.outputs)]
    for slots in sliceable_dims(op, rule_for(op)):
        if (wanted := dict(slots).get(tensor)) is not None:
            for other, dim in slots:
                regions[other][dim] = region[wanted]
    return [*map(tuple, regions)]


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


@cached(1)
def _host_device() -> Any:
    """Return this host's CPU, so that no accelerator's memory is taken, if JAX may use it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]
