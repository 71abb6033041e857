"""The bytes that any program must move to get from one layout to another."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from reshard.layout.cuts import Cut, Ints, shared_lengths
from reshard.layout.dtypes import is_inexact
from reshard.layout.mesh import ProcessMesh, positions, ranks_along, union_mesh
from reshard.layout.placements import ReduceType
from reshard.layout.spec import TensorSpec
from reshard.utils.caches import cached


class Bound(NamedTuple):
    busiest: int
    """Bytes that some device must receive."""
    total: int
    """Bytes that all devices together must receive."""


@cached(8192)
def lower_bound(source: TensorSpec, target: TensorSpec) -> Bound:
    """Return the bound, which is exact for pure moves and may be out of reach from Partial.

    A pure move needs what each device lacks of its new block. With g terms and c final copies,
    an element crosses a link g + c - 2 times, and once more if no device that ends with it
    starts with a term of it.
    """
    elements, itemsize = math.prod(source.shape), source.dtype.itemsize
    if not elements:
        return Bound(0, 0)
    terms, need, held = (
        source.geometry.terms,
        target.geometry.volumes,
        _overlaps(source, target),
    )
    devices = union_mesh(source.process_mesh, target.process_mesh).size
    if target.geometry.terms > 1:
        total = _crossings_to_partial(source, target, held) * itemsize
        return Bound(total // devices, total)
    if terms == 1:
        lacking = need - held
        return Bound(int(lacking.max()) * itemsize, int(lacking.sum()) * itemsize)
    copies = target.geometry.count(target.geometry.replicated_axes)
    staying = _distinct_sum(held, target.geometry.block_numbers, _source_pieces(source, target))
    total = (elements * (terms + copies - 1) - staying) * itemsize
    return Bound(max(total // devices, int(need.max()) * itemsize), total)


def _crossings_to_partial(source: TensorSpec, target: TensorSpec, held: Ints) -> int:
    """The devices that hold the terms of one block need to hear of each element only once."""
    needed = int(target.geometry.volumes.sum()) // target.geometry.terms
    dropped = [
        axis for axis in source.geometry.partial_axes if axis not in target.geometry.partial_axes
    ]
    if source.process_mesh != target.process_mesh or source.geometry.count(dropped) == 1:
        others = tuple(
            a for a in range(target.process_mesh.ndim) if a not in target.geometry.partial_axes
        )
        groups = ranks_along(target.process_mesh.shape, others)
        needed -= _distinct_sum(held, groups, _source_pieces(source, target))
    types = {source.geometry.reduce_type, target.geometry.reduce_type}
    scales = types == {ReduceType.SUM, ReduceType.AVG} and is_inexact(source.dtype)
    if len(types) == 1 or scales:
        return needed
    return max(needed, math.prod(source.shape) * (source.geometry.terms - 1))


def _distinct_sum(values: Ints, groups: Ints, pieces: Ints) -> int:
    """Add up `values`, counting only once those of one group that come from one source piece."""
    keys = zip(groups.tolist(), pieces.tolist(), strict=True)
    return sum(dict(zip(keys, values.tolist(), strict=True)).values())


@cached(256)
def source_positions(source: ProcessMesh, target: ProcessMesh) -> Ints:
    """Return where each process of `target` stands in `source`, or -1."""
    known = positions(source)
    return np.array([known.get(process, -1) for process in target.process_ids], np.int64)


def _source_pieces(source: TensorSpec, target: TensorSpec) -> Ints:
    at = source_positions(source.process_mesh, target.process_mesh)
    pieces = ranks_along(source.process_mesh.shape, sum(source.geometry.dim_axes, ()))
    return np.where(at < 0, -1, pieces[at])


def _overlaps(source: TensorSpec, target: TensorSpec) -> Ints:
    """Return how many elements of its new block each target position starts with."""
    meshes = source.process_mesh, target.process_mesh
    held = (source_positions(*meshes) >= 0).astype(np.int64)
    for sides in zip(
        source.geometry.cuts,
        target.geometry.cuts,
        source.geometry.dim_axes,
        target.geometry.dim_axes,
        strict=True,
    ):
        held *= _dim_overlaps(*meshes, *sides)
    return held


@cached(2048)
def _dim_overlaps(
    source_mesh: ProcessMesh,
    target_mesh: ProcessMesh,
    source: Cut,
    target: Cut,
    source_axes: tuple[int, ...],
    target_axes: tuple[int, ...],
) -> Ints:
    had = ranks_along(source_mesh.shape, source_axes)[source_positions(source_mesh, target_mesh)]
    return shared_lengths(source, target, had, ranks_along(target_mesh.shape, target_axes))


def joint_lower_bound(moves: Mapping[tuple[TensorSpec, TensorSpec], int]) -> int:
    """Return the bound for moves that are each made some number of times.

    The busiest device of one move need not be that of another, so bounds do not simply add.
    """
    needs: Counter[int] = Counter()
    total, processes = 0, set[int]()
    for (source, target), count in moves.items():
        bound, ids = lower_bound(source, target), target.process_mesh.process_ids
        total += bound.total * count
        processes.update(source.process_mesh.process_ids, ids)
        if bound.total and not target.geometry.partial_axes:
            pending = source.geometry.terms > 1
            lacking = target.geometry.volumes - (0 if pending else _overlaps(source, target))
            sizes = lacking * source.dtype.itemsize * count
            needs.update(dict(zip(ids, sizes.tolist(), strict=True)))
    return max([total // max(len(processes), 1), *needs.values()])
