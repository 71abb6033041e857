"""The recipe for a region of a reshaped value.

The dims of a reshape fall into groups that hold the same elements: from (6, 4) to (2, 3, 4), the
groups are 6 with (2, 3), and 4 with 4. Within a group, an element has one flat index on both sides.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reshard.checkpoint.lazy.regions import (
    Indices,
    Part,
    Recipe,
    Region,
    as_array,
    distinct,
    numpy_index,
    replaced,
    shape_of,
    whole,
)
from reshard.ir.graph import Op
from reshard.rules import shapes
from reshard.storage.host import HostArray


class _Cover(NamedTuple):
    """A region of one group's dims in the operand, which holds all of the wanted elements.

    When it is flattened into rows of `width` elements, the wanted ones are those in `rows`.
    """

    region: Region
    rows: Indices
    width: int = 1


def reshape_recipe(op: Op, region: Region) -> Recipe | None:
    if op.params["dimensions"] is not None:
        return None
    (operand,), (result,) = op.inputs, op.outputs
    needed, flat_shape, places = [*whole(operand.shape)], list[int](), list[Indices]()
    for group in shapes.RULES["reshape"](op).factors:
        old_dims, new_dims = ([dim for side, dim in group.slots if side == n] for n in (0, 1))
        old, new = [operand.shape[d] for d in old_dims], [result.shape[d] for d in new_dims]
        wanted = tuple(region[dim] for dim in new_dims)
        if len(wanted) == 1 and (halves := _halves(old, wanted[0])):
            parts = [Part(result, replaced(region, new_dims[0], half)) for half in halves]
            return Recipe(parts, functools.partial(_joined, new_dims[0]))
        cover = _cover(old, new, wanted)
        for dim, indices in zip(old_dims, cover.region, strict=True):
            needed[dim] = indices
        flat_shape += [math.prod(shape_of(cover.region)) // cover.width, cover.width]
        places += [cover.rows, range(cover.width)]
    index = numpy_index(places)
    return Recipe(
        [Part(operand, needed)], lambda x: x.reshape(flat_shape)[index].reshape(shape_of(region))
    )


def _joined(dim: int, *arrays: HostArray) -> HostArray:
    return np.concatenate(arrays, dim)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _halves(shape: Sequence[int], flat: Indices) -> tuple[range, ...]:
    """Cut a range of flat indices at the end of a row, unless it is a region as it is.

    >>> _halves((3, 4), range(3, 9)), _halves((3, 4), range(4, 12))
    ((range(3, 4), range(4, 9)), ())
    """
    if not isinstance(flat, range):
        return ()
    for stride in _strides(shape):
        first, last = flat[0] // stride, flat[-1] // stride
        if first != last and (flat.start % stride or flat.stop % stride):
            border = (first + 1 if flat.start % stride else last) * stride
            return range(flat.start, border), range(border, flat.stop)
    return ()


def _cover(old: Sequence[int], new: Sequence[int], wanted: Region) -> _Cover:
    count = math.prod(shape_of(wanted))
    if len(old) == len(new) == 1:
        return _Cover(wanted, range(count))
    first, last = (int(np.ravel_multi_index([x[end] for x in wanted], new)) for end in (0, -1))
    if last - first + 1 == count:
        return _cover_of_range(old, range(first, last + 1))
    return _cover_of_scattered(old, new, wanted)


def _cover_of_range(shape: Sequence[int], flat: range) -> _Cover:
    """Return the smallest box around some flat indices.

    >>> _cover_of_range((3, 4), range(5, 10))
    _Cover(region=(range(1, 3), range(0, 4)), rows=range(1, 6), width=1)
    """
    region: list[Indices] = []
    for dim, stride in enumerate(_strides(shape)):
        first, last = flat[0] // stride, flat[-1] // stride
        region.append(range(first, last + 1))
        flat = range(flat.start - first * stride, flat.stop - first * stride)
        if first != last:
            return _Cover((*region, *whole(shape[dim + 1 :])), flat)
    return _Cover(tuple(region), flat)


def _cover_of_scattered(old: Sequence[int], new: Sequence[int], wanted: Region) -> _Cover:
    # Runs of `width` elements stay together on both sides, so one index serves for each run.
    last = as_array(wanted[-1])
    gaps = np.flatnonzero(np.diff(last) > 1)
    borders = np.concatenate([last[:1], last[gaps] + 1, last[gaps + 1], last[-1:] + 1])
    width = math.gcd(old[-1], new[-1], int(np.gcd.reduce(borders)))
    runs = np.ix_(*map(as_array, wanted[:-1]), last[::width] // width)
    flat = np.ravel_multi_index(runs, (*new[:-1], new[-1] // width)).ravel()

    coordinates = np.unravel_index(flat, (*old[:-1], old[-1] // width))
    region, places = zip(*map(distinct, coordinates), strict=True)
    rows = np.ravel_multi_index([*map(as_array, places)], shape_of(region))
    elements = (as_array(region[-1])[:, None] * width + np.arange(width)).ravel()
    return _Cover((*region[:-1], elements), np.asarray(rows), width)
