"""Lower bounds on the bytes that a move must send, for each device and for each host."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from reshard.layout.cuts import Cut, Ints, ranks_within, shared_lengths
from reshard.layout.dtypes import is_inexact
from reshard.layout.mesh import ProcessMesh, positions, ranks_along, union_mesh
from reshard.layout.placements import ReduceType
from reshard.layout.spec import TensorSpec
from reshard.utils.caches import cached

_MOST_PAIRS = 1 << 22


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
        _held_elements(source, target),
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
    """Return how many elements must be sent if the target is Partial.

    An element has to reach just one of the devices that hold the terms of its block.
    """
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


def _held_elements(source: TensorSpec, target: TensorSpec) -> Ints:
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
        held *= _held_indices(*meshes, *sides)
    return held


@cached(2048)
def _held_indices(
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
            lacking = target.geometry.volumes - (0 if pending else _held_elements(source, target))
            sizes = lacking * source.dtype.itemsize * count
            needs.update(dict(zip(ids, sizes.tolist(), strict=True)))
    return max([total // max(len(processes), 1), *needs.values()])


def link_bound(source: TensorSpec, target: TensorSpec, hosts: Ints) -> Ints:
    """Return two rows with a column for each host: what it must receive, and what it must send.

    `hosts` numbers the host of each position in the union of both meshes. A host must receive
    what its devices need and none of them has. It must send what only it has and another needs.
    Where that is not worked out, as for a Partial target, the bound is 0.

    >>> from reshard.layout.dist_attr import ProcessMesh, TensorDistAttr
    >>> one, all_three = (TensorDistAttr(ProcessMesh(range(n)), "R") for n in (1, 3))
    >>> specs = (TensorSpec((8,), "int8", layout) for layout in (one, all_three))
    >>> link_bound(*specs, np.arange(3)).tolist()
    [[0, 8, 8], [8, 0, 0]]
    """
    count, old, new = int(hosts.max()) + 1, source.geometry, target.geometry
    if 0 in source.shape or new.terms > 1:
        return np.zeros((2, count), np.int64)
    union = union_mesh(source.process_mesh, target.process_mesh)
    old_hosts = hosts[: source.process_mesh.size]
    new_hosts = hosts[source_positions(union, target.process_mesh)]
    holders, is_only_holder = _one_replica_per_host(old.block_numbers, old_hosts)
    receivers, is_only_receiver = _one_replica_per_host(new.block_numbers, new_hosts)
    needed = np.bincount(new_hosts[receivers], new.volumes[receivers], count)
    if old.terms > 1:
        return _from_partial(source, old_hosts, needed) * source.dtype.itemsize

    # Each receiver is paired with every holder on its own host.
    first, beyond = (np.searchsorted(old_hosts[holders], new_hosts[receivers] + n) for n in (0, 1))
    if (beyond - first).sum() > _MOST_PAIRS:
        return np.zeros((2, count), np.int64)
    receiver = np.repeat(np.arange(len(receivers)), beyond - first)
    holder = first[receiver] + ranks_within(receiver)
    shared = np.ones(len(receiver), np.int64)
    for dim, cuts in enumerate(zip(old.cuts, new.cuts, strict=True)):
        pieces = (
            old.piece_numbers(dim)[holders[holder]],
            new.piece_numbers(dim)[receivers[receiver]],
        )
        shared *= shared_lengths(*cuts, *pieces)
    host = new_hosts[receivers[receiver]]
    only_here = np.bincount(old_hosts[holders], old.volumes[holders] * is_only_holder, count)
    stays = np.bincount(host, shared * is_only_holder[holder] * is_only_receiver[receiver], count)
    elements = [needed - np.bincount(host, shared, count), only_here - stays]
    return np.array(elements, np.int64) * source.dtype.itemsize


def _one_replica_per_host(blocks: Ints, hosts: Ints) -> tuple[Ints, Ints]:
    """Pick one replica of each block on each host.

    Return their positions, sorted by host, and for each a 1 if no other host has that block.
    """
    positions = np.unique(hosts * len(blocks) + blocks, return_index=True)[1]
    return positions, (np.bincount(blocks[positions])[blocks[positions]] == 1).astype(np.int64)


def _from_partial(source: TensorSpec, hosts: Ints, needed: np.ndarray) -> Ints:
    """An element with terms on g hosts, needed on c hosts, crosses a link g + c - 2 times or more.

    With replicas, the terms count as being on as few hosts as the largest share of them allows.
    """
    geometry, elements = source.geometry, math.prod(source.shape)
    holders, _ = _one_replica_per_host(geometry.block_numbers, hosts)
    pieces = len(hosts) // geometry.count(geometry.replicated_axes) // geometry.terms
    together = np.bincount(hosts[holders] * pieces + geometry.block_numbers[holders] % pieces)
    spread = math.ceil(geometry.terms / together.max())
    if spread == 1:  # A host with any source data may have all that it needs.
        received = needed * ~np.isin(np.arange(len(needed)), hosts)
    else:
        mean = (elements * (spread - 2) + needed.sum()) // len(needed)
        received = needed if needed.max() >= mean else np.full(len(needed), mean)
    return np.array([received, 0 * received], np.int64)
