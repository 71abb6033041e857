"""Recipes for the ops that only rearrange elements. They need just the elements that they show.

Each takes a region of a result that is not empty, with rising indices.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.checkpoint.lazy.regions import (
    Part,
    Recipe,
    Region,
    as_array,
    numpy_index,
    replaced,
    same_as,
    shape_of,
    shifted,
)
from reshard.checkpoint.lazy.reshape import reshape_recipe
from reshard.ir.graph import BARRIER, TRANSFER, Op, Value
from reshard.ir.markers import pin_p
from reshard.ir.slices import SLICES, slice_ranges
from reshard.storage.host import HostArray


class Origin(NamedTuple):
    """The op that makes a value, and which of its results the value is."""

    op: Op
    number: int
    borders: Sequence[int]
    """For a concatenation, where each piece starts, and then where the last ends."""


def origins_in(op: Op) -> Iterator[tuple[Value, Origin]]:
    lengths = []
    if op.name == "concatenate":
        lengths = [piece.shape[op.params["dimension"]] for piece in op.inputs]
    borders = [0, *itertools.accumulate(lengths)]
    return ((value, Origin(op, number, borders)) for number, value in enumerate(op.outputs))


def rearranging_recipe(origin: Origin, region: Region) -> Recipe | None:
    """Return the recipe for a region of a result, or None if the op does more than rearrange."""
    op = origin.op
    if op.name not in _RECIPES or op.outputs[origin.number].is_opaque:
        return None
    return _RECIPES[op.name](origin, region)


def _identity(origin: Origin, region: Region) -> Recipe:
    return same_as(Part(origin.op.inputs[origin.number], region))


def _slice(origin: Origin, region: Region) -> Recipe:
    op, dim = origin.op, origin.op.params["axis"] if origin.op.name == "unstack" else None
    region = region if dim is None else (*region[:dim], range(1), *region[dim:])
    pairs = zip(region, slice_ranges(op, origin.number), strict=True)
    part = Part(op.inputs[0], (shifted(indices, kept.start, kept.step) for indices, kept in pairs))
    return same_as(part) if dim is None else Recipe([part], lambda array: array.squeeze(dim))


def _reverse(origin: Origin, region: Region) -> Recipe:
    (operand,) = origin.op.inputs
    for dim in origin.op.params["dimensions"]:
        region = replaced(region, dim, shifted(region[dim], operand.shape[dim] - 1, -1))
    return same_as(Part(operand, region))


def _tile(origin: Origin, region: Region) -> Recipe | None:
    (operand,) = origin.op.inputs
    if operand.ndim != len(region):
        return None
    pairs = zip(region, operand.shape, strict=True)
    return same_as(Part(operand, (x if x[-1] < n else as_array(x) % n for x, n in pairs)))


def _squeeze(origin: Origin, region: Region) -> Recipe:
    (operand,), dims, kept = origin.op.inputs, origin.op.params["dimensions"], iter(region)
    part = Part(operand, [range(1) if dim in dims else next(kept) for dim in range(operand.ndim)])
    return Recipe([part], lambda array: array.squeeze(tuple(dims)))


def _transpose(origin: Origin, region: Region) -> Recipe:
    order = origin.op.params["permutation"]
    part = Part(origin.op.inputs[0], (region[order.index(dim)] for dim in range(len(order))))
    return Recipe([part], lambda array: array.transpose(order))


def _stack(origin: Origin, region: Region) -> Recipe:
    dim = origin.op.params["axis"]
    parts = [Part(origin.op.inputs[number], replaced(region, dim)) for number in region[dim]]
    return Recipe(parts, lambda *arrays: np.stack(arrays, dim))


def _concatenate(origin: Origin, region: Region) -> Recipe:
    op, borders, dim = origin.op, origin.borders, origin.op.params["dimension"]
    parts, left = [], region[dim]
    while len(left):
        number = bisect.bisect_right(borders, left[0]) - 1
        count = bisect.bisect_left(left, borders[number + 1])
        inside, left = shifted(left[:count], -borders[number]), left[count:]
        parts.append(Part(op.inputs[number], replaced(region, dim, inside)))
    if len(parts) == 1:
        return same_as(parts[0])
    return Recipe(parts, lambda *arrays: np.concatenate(arrays, dim))


def _pad(origin: Origin, region: Region) -> Recipe:
    (operand, filler), config = origin.op.inputs, origin.op.params["padding_config"]
    needed, places = [], []
    for indices, length, (low, _, between) in zip(region, operand.shape, config, strict=True):
        sources, offsets = np.divmod(as_array(indices) - low, between + 1)
        is_element = (offsets == 0) & (sources >= 0) & (sources < length)
        needed.append(sources[is_element])
        places.append(np.flatnonzero(is_element))
    index = numpy_index(places)

    def padded(array: HostArray, fill: HostArray) -> HostArray:
        result = np.full(shape_of(region), fill)
        result[index] = array
        return result

    return Recipe([Part(operand, needed), Part(filler, ())], padded)


def _broadcast(origin: Origin, region: Region) -> Recipe | None:
    (operand,), dims = origin.op.inputs, origin.op.params["broadcast_dimensions"]
    pairs = zip(dims, operand.shape, strict=True)
    part = Part(operand, (range(1) if length == 1 else region[dim] for dim, length in pairs))
    new_dims = tuple(dim for dim in range(len(region)) if dim not in dims)

    def spread(array: HostArray) -> HostArray:
        in_order = array.transpose(np.argsort(dims).tolist())
        return np.broadcast_to(np.expand_dims(in_order, new_dims), shape_of(region))

    return Recipe([part], spread)


_RECIPES: dict[str, Callable[[Origin, Region], Recipe | None]] = {
    **dict.fromkeys([pin_p.name, BARRIER, TRANSFER, "copy", "name", "stop_gradient"], _identity),
    **dict.fromkeys(SLICES, _slice),
    "rev": _reverse,
    "tile": _tile,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "stack": _stack,
    "concatenate": _concatenate,
    "pad": _pad,
    "broadcast_in_dim": _broadcast,
    "reshape": lambda origin, region: reshape_recipe(origin.op, region),
}
