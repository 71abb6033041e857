"""Reading a region of a stored tensor, whose indices may have gaps, as a few boxes."""

from __future__ import annotations

import itertools
import math
import mmap
from typing import Any

import numpy as np

from reshard.checkpoint.format.elements import cast, check_cast
from reshard.checkpoint.format.source import Source
from reshard.checkpoint.format.stored import WINDOW_BYTES
from reshard.checkpoint.lazy.regions import (
    Indices,
    Region,
    as_array,
    numpy_index,
    shape_of,
    shifted,
)
from reshard.storage.host import HostArray

_FEW_READS = 16


def read_region(tensor: Source, region: Region, dtype: Any) -> HostArray:
    """Return a region with rising indices as `dtype`, which may have 32 bits in place of 64."""

    def narrowed(value: HostArray) -> HostArray:
        return check_cast(tensor.name, value, cast(value, dtype))

    if all(isinstance(indices, range) for indices in region):
        return narrowed(tensor.read(tuple(map(_span, region))))
    result = np.empty(shape_of(region), dtype)
    for places in itertools.product(*_batches(tensor, region)):
        batch = [indices[place] for indices, place in zip(region, places, strict=True)]
        box = tensor.read(tuple(map(_span, batch)))
        result[places] = narrowed(box[numpy_index(shifted(x, -int(x[0])) for x in batch)])
    return result


def _span(indices: Indices) -> slice:
    return slice(int(indices[0]), int(indices[-1]) + 1)


def _batches(tensor: Source, region: Region) -> list[list[slice]]:
    """Cut the indices of each dim into batches, so that one box is read for each combination.

    A batch is a run of neighbours. Where that would take many reads, it also spans gaps of under a
    page, which the system would read anyway, and stays within one window of the file.
    """
    steps = [np.diff(indices) for indices in map(as_array, region)]
    ends = [step > 1 for step in steps]
    if math.prod(int(is_end.sum()) + 1 for is_end in ends) > _FEW_READS:
        for dim, (indices, step) in enumerate(zip(region, steps, strict=True)):
            stride = math.prod(tensor.shape[dim + 1 :]) * tensor.dtype.itemsize
            windows = as_array(indices) // max(1, WINDOW_BYTES // stride)
            ends[dim] = ((step - 1) * stride >= mmap.PAGESIZE) | (np.diff(windows) > 0)
    borders = ([0, *(np.flatnonzero(is_end) + 1).tolist(), len(is_end) + 1] for is_end in ends)
    return [[*itertools.starmap(slice, itertools.pairwise(row))] for row in borders]
