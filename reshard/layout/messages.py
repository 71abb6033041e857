"""Who sends which part of a tensor to whom, so that each process gets just what it lacks."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard.layout.bound import source_positions
from reshard.layout.cuts import Cut, Ints, meetings
from reshard.layout.mesh import union_mesh
from reshard.layout.spec import TensorSpec


class Messages(NamedTuple):
    """One row for each source block that a target process needs a part of.

    Processes are flat positions in the union of both meshes. A part that a process already
    holds has it as both sender and receiver.
    """

    sender: Ints
    receiver: Ints
    meeting: Ints
    """For each dim, a row of `cuts.meetings`."""
    shape: Ints


@functools.lru_cache(maxsize=2048)
def _most_partners(source: Cut, target: Cut) -> tuple[int, int]:
    met = meetings(source, target)
    return int(np.bincount(met.target).max()), len(met.length)


def count_messages(source: TensorSpec, target: TensorSpec) -> tuple[int, int]:
    """Return the most parts that one process needs, and the parts needed in all."""
    if 0 in source.shape:
        return 0, 0
    counts = list(map(_most_partners, source.geometry.cuts, target.geometry.cuts))
    copies = target.geometry.count(target.geometry.replicated_axes + target.geometry.partial_axes)
    return math.prod(most for most, _ in counts), copies * math.prod(n for _, n in counts)


def list_messages(source: TensorSpec, target: TensorSpec, hosts: Ints) -> Messages:
    """List the parts, given the host of each union position. Partial terms keep their number."""
    position = np.arange(target.process_mesh.size)
    block = target.geometry.term_numbers
    meeting = np.empty((len(position), 0), np.int64)
    shape = meeting
    for dim, (old, new) in enumerate(zip(source.geometry.cuts, target.geometry.cuts, strict=True)):
        met = meetings(old, new)
        piece = target.geometry.piece_numbers(dim)[position]
        first = np.searchsorted(met.target, piece)
        count = np.searchsorted(met.target, piece, "right") - first
        parent = np.repeat(np.arange(len(position)), count)
        row = first[parent] + _ranks_within(parent)
        position, block = position[parent], block[parent] * len(old.pieces) + met.source[row]
        meeting = np.column_stack([meeting[parent], row])
        shape = np.column_stack([shape[parent], met.length[row]])

    union = union_mesh(source.process_mesh, target.process_mesh)
    receiver = source_positions(union, target.process_mesh)[position]
    holds = source.geometry.block_numbers
    remote = np.append(holds, -1)[np.minimum(receiver, len(holds))] != block
    sender = receiver.copy()
    keeps = np.isin(np.arange(len(holds)), receiver[~remote])
    sender[remote] = _choose_senders(
        holds, keeps, hosts, block[remote], receiver[remote], shape[remote].prod(axis=1)
    )
    return Messages(sender, receiver, meeting, shape)


def _choose_senders(
    holds: Ints, keeps: NDArray[np.bool_], hosts: Ints, block: Ints, receiver: Ints, size: Ints
) -> Ints:
    """Deal each block's messages out among its replicas, on the receiver's host if it has one.

    Replicas that keep no part for themselves have the least to do, and are dealt to first.
    """
    span = int(hosts.max()) + 1
    holder_keys = holds * span + hosts[: len(holds)]
    holders = np.lexsort((keeps, holder_keys))
    holder_keys = holder_keys[holders]
    borders = np.searchsorted(holder_keys, np.arange(holds.max() + 2) * span)
    if len(borders) > len(holds):  # Each block has one holder.
        return holders[block]
    first, last, far = borders[block], borders[block + 1], np.zeros(len(block), bool)
    if span > 1:
        wanted = block * span + hosts[receiver]
        near, beyond = (np.searchsorted(holder_keys, wanted + step) for step in (0, 1))
        far = near == beyond
        first, last = np.where(far, first, near), np.where(far, last, beyond)
    pool = first * 2 + far
    order = np.lexsort((-size, pool))
    turn = np.empty_like(order)
    turn[order] = _ranks_within(pool[order])
    chosen = first + turn % (last - first)
    return np.where(far, np.lexsort((keeps, holds))[chosen], holders[chosen])


def _ranks_within(groups: Ints) -> Ints:
    """Number the members of each run of equal values in a sorted array from 0."""
    places = np.arange(len(groups))
    return places - np.maximum.accumulate(places * (np.diff(groups, prepend=-1) != 0))
