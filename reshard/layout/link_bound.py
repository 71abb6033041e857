"""The bytes that any program must bring into each host, and out of it."""

from __future__ import annotations

import math

import numpy as np

from reshard.layout.bound import source_positions
from reshard.layout.cuts import Ints, ranks_within, shared_lengths
from reshard.layout.mesh import union_mesh
from reshard.layout.spec import TensorSpec

_MOST_PAIRS = 1 << 22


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
    holders, is_only_holder = _one_replica_a_host(old.block_numbers, old_hosts)
    needers, is_only_needer = _one_replica_a_host(new.block_numbers, new_hosts)
    needed = np.bincount(new_hosts[needers], new.volumes[needers], count)
    if old.terms > 1:
        return _from_partial(source, old_hosts, needed) * source.dtype.itemsize

    # Each needer is paired with every holder on its own host.
    first, beyond = (np.searchsorted(old_hosts[holders], new_hosts[needers] + n) for n in (0, 1))
    if (beyond - first).sum() > _MOST_PAIRS:
        return np.zeros((2, count), np.int64)
    needer = np.repeat(np.arange(len(needers)), beyond - first)
    holder = first[needer] + ranks_within(needer)
    shared = np.ones(len(needer), np.int64)
    for dim, cuts in enumerate(zip(old.cuts, new.cuts, strict=True)):
        pieces = old.piece_numbers(dim)[holders[holder]], new.piece_numbers(dim)[needers[needer]]
        shared *= shared_lengths(*cuts, *pieces)
    host = new_hosts[needers[needer]]
    only_here = np.bincount(old_hosts[holders], old.volumes[holders] * is_only_holder, count)
    stays = np.bincount(host, shared * is_only_holder[holder] * is_only_needer[needer], count)
    elements = [needed - np.bincount(host, shared, count), only_here - stays]
    return np.array(elements, np.int64) * source.dtype.itemsize


def _one_replica_a_host(blocks: Ints, hosts: Ints) -> tuple[Ints, Ints]:
    """Return a position for each block on each host, by host, and 1 where no other host has it."""
    positions = np.unique(hosts * len(blocks) + blocks, return_index=True)[1]
    return positions, (np.bincount(blocks[positions])[blocks[positions]] == 1).astype(np.int64)


def _from_partial(source: TensorSpec, hosts: Ints, needed: np.ndarray) -> Ints:
    """An element with terms on g hosts, needed on c hosts, crosses a link g + c - 2 times or more.

    With replicas, the terms count as being on as few hosts as the largest share of them allows.
    """
    geometry, elements = source.geometry, math.prod(source.shape)
    holders, _ = _one_replica_a_host(geometry.block_numbers, hosts)
    pieces = len(hosts) // geometry.count(geometry.replicated_axes) // geometry.terms
    together = np.bincount(hosts[holders] * pieces + geometry.block_numbers[holders] % pieces)
    spread = math.ceil(geometry.terms / together.max())
    if spread == 1:  # A host with any source data may have all that it needs.
        received = needed * ~np.isin(np.arange(len(needed)), hosts)
    else:
        mean = (elements * (spread - 2) + needed.sum()) // len(needed)
        received = needed if needed.max() >= mean else np.full(len(needed), mean)
    return np.array([received, 0 * received], np.int64)
