"""Regions of a tensor, and how the part of a transform's value in one follows from other parts.

A region gives some indices for each dim, and holds every combination of them, as `np.ix_` does.
A device's block is one region, even where its layout is fused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from reshard.ir.graph import Value
from reshard.storage.host import HostArray

Indices: TypeAlias = range | HostArray
Region: TypeAlias = tuple[Indices, ...]


def whole(shape: Sequence[int]) -> Region:
    return tuple(map(range, shape))


def shape_of(region: Iterable[Indices]) -> tuple[int, ...]:
    return tuple(map(len, region))


def as_array(indices: Indices) -> HostArray:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    return indices.astype(np.int64, copy=False)


def compact(indices: Indices) -> Indices:
    """Return indices as a range if they count up by one, and otherwise as an array.

    >>> compact(np.array([2, 3, 4])), compact(range(0, 6, 2))
    (range(2, 5), array([0, 2, 4]))
    """
    if isinstance(indices, range) and indices.step == 1:
        return indices
    array = as_array(indices)
    if not array.size:
        return range(0)
    return range(int(array[0]), int(array[-1]) + 1) if (np.diff(array) == 1).all() else array


def shifted(indices: Indices, start: int, stride: int = 1) -> Indices:
    """Return `start + stride * index` for each index."""
    if isinstance(indices, range):
        first, stop = start + stride * indices.start, start + stride * indices.stop
        return range(first, stop, stride * indices.step)
    return start + stride * indices


def is_rising(indices: Indices) -> bool:
    return indices.step > 0 if isinstance(indices, range) else bool((np.diff(indices) > 0).all())


def distinct(indices: Indices) -> tuple[Indices, Indices]:
    """Return the different indices in rising order, and where among those each given one is.

    >>> distinct(np.array([7, 2, 7]))
    (array([2, 7]), array([1, 0, 1]))
    """
    if is_rising(indices):
        return indices, range(len(indices))
    array = as_array(indices)
    lowest = int(array.min())
    is_present = np.zeros(int(array.max()) - lowest + 1, bool)
    is_present[array - lowest] = True
    return np.flatnonzero(is_present) + lowest, np.cumsum(is_present)[array - lowest] - 1


def numpy_index(region: Iterable[Indices]) -> tuple[Any, ...]:
    """Return the index that takes a region from an array. Where it can, it takes a view."""
    dims = [*map(compact, region)]
    if sum(not isinstance(indices, range) for indices in dims) > 1:
        return np.ix_(*map(as_array, dims))
    return (*(slice(x.start, x.stop) if isinstance(x, range) else x for x in dims), ...)


def replaced(region: Region, dim: int, *indices: Indices) -> Region:
    """Return a region with other indices for one dim, or without that dim if none are given."""
    return (*region[:dim], *indices, *region[dim + 1 :])


def _compact_region(region: Iterable[Indices]) -> Region:
    return tuple(map(compact, region))


def _comparable(region: Region) -> tuple[range | bytes, ...]:
    return tuple(x if isinstance(x, range) else x.tobytes() for x in region)


@attrs.frozen(cache_hash=True)
class Part:
    """The elements of a value that lie in a region. Indices may be in any order, and repeat."""

    value: Value
    region: Region = attrs.field(converter=_compact_region, eq=_comparable)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.region)


class Recipe(NamedTuple):
    """How to make a part: `make` takes an array for each of the parts that it `needs`."""

    needs: Sequence[Part]
    make: Callable[..., Any]
    is_costly: bool = False
    """Whether it computes, and does not just pick elements."""


def same_as(part: Part) -> Recipe:
    return Recipe([part], lambda array: array)


def picked_from(wider: Part, places: Iterable[Indices]) -> Recipe:
    """Return the recipe that takes the elements at `places` within a wider part."""
    index = numpy_index(places)
    return Recipe([wider], lambda array: array[index])
