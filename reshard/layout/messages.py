"""Who sends which part of a tensor to whom, so that each process gets just what it lacks.

Processes are given as positions in the union of both meshes. Where sections interleave, both blocks
are taken to be grouped as `cuts.grouping` says, so that every part is one box.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard.layout.bound import source_positions
from reshard.layout.cuts import Cut, Ints, overlaps, ranks_within
from reshard.layout.mesh import union_mesh
from reshard.layout.spec import TensorSpec
from reshard.utils.caches import cached


class Parts(NamedTuple):
    """One row for each box that a process needs of one source block."""

    block: Ints
    """The number of that block, as in `Geometry.block_numbers`."""
    receiver: Ints
    read: Ints
    """Where the box starts in the source block, with a column for each dim."""
    write: Ints
    """Where it starts in the receiver's new block."""
    shape: Ints

    def rows(self, which: NDArray[np.bool_] | Ints) -> Parts:
        if which.dtype == np.bool_ and which.all():
            return self
        numbers = np.flatnonzero(which) if which.dtype == np.bool_ else which
        return Parts(*(column.take(numbers, axis=0) for column in self))


@cached(2048)
def _most_partners(source: Cut, target: Cut) -> tuple[int, int]:
    shared = overlaps(source, target)
    return int(np.bincount(shared.target).max()), len(shared.length)


def count_parts(source: TensorSpec, target: TensorSpec) -> tuple[int, int]:
    """Return the most parts that one process needs, and the parts needed in all."""
    if 0 in source.shape:
        return 0, 0
    counts = list(map(_most_partners, source.geometry.cuts, target.geometry.cuts))
    copies = target.geometry.count(target.geometry.replicated_axes + target.geometry.partial_axes)
    return math.prod(most for most, _ in counts), copies * math.prod(n for _, n in counts)


def needed_parts(source: TensorSpec, target: TensorSpec) -> Parts:
    """List the parts, receiver by receiver. Partial terms keep their number.

    >>> from reshard.layout.dist_attr import ProcessMesh, TensorDistAttr
    >>> layouts = (TensorDistAttr(ProcessMesh(range(n)), "S0") for n in (3, 2))
    >>> parts = needed_parts(*(TensorSpec((6,), "int8", layout) for layout in layouts))
    >>> parts.receiver.tolist(), parts.block.tolist(), parts.shape.ravel().tolist()
    ([0, 0, 1, 1], [0, 1, 1, 2], [2, 1, 1, 2])
    """
    position, block = np.arange(target.process_mesh.size), target.geometry.term_numbers
    overlap_rows: list[Ints] = []
    all_overlaps = [*map(overlaps, source.geometry.cuts, target.geometry.cuts)]
    # Dim by dim, each row becomes one row for every source piece that its own piece meets.
    for dim, (old, shared) in enumerate(zip(source.geometry.cuts, all_overlaps, strict=True)):
        piece = target.geometry.piece_numbers(dim)
        first, beyond = (np.searchsorted(shared.target, piece + step)[position] for step in (0, 1))
        counts = beyond - first
        row = np.repeat(beyond - counts.cumsum(), counts) + np.arange(counts.sum())
        position, block = position.repeat(counts), block.repeat(counts) * old.count
        block += shared.source[row]
        overlap_rows = [*(earlier.repeat(counts) for earlier in overlap_rows), row]
    boxes = np.empty((3, len(position), source.ndim), np.int64)
    for dim, (shared, row) in enumerate(zip(all_overlaps, overlap_rows, strict=True)):
        for box, side in zip(
            boxes, (shared.source_offset, shared.target_offset, shared.length), strict=True
        ):
            box[:, dim] = side[row]
    union = union_mesh(source.process_mesh, target.process_mesh)
    receiver = source_positions(union, target.process_mesh)[position]
    return Parts(block, receiver, *boxes)


def is_held(parts: Parts, holds: Ints, places: Ints) -> NDArray[np.bool_]:
    """Return which parts are already in the same place as their receiver.

    `places` has a place for every position, such as its host. `holds` has the block of each source
    position.
    """
    span = len(holds)
    held = np.unique(places[:span] * span + holds)
    wanted = places[parts.receiver] * span + parts.block
    return held.take(np.searchsorted(held, wanted), mode="clip") == wanted


def by_shape(parts: Parts) -> Iterator[tuple[Ints, Ints]]:
    """Yield each shape with the numbers of the parts that have it, the largest first."""
    keys = np.zeros(len(parts.shape), np.int64)
    for lengths in parts.shape.T[::-1]:
        keys = keys * lengths.max() + lengths - 1
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    for numbers in sorted(groups, key=lambda numbers: -parts.shape[numbers[0]].prod()):
        yield parts.shape[numbers[0]], numbers


def choose_senders(parts: Parts, holds: Ints, pools: Ints, preference: Ints) -> Ints:
    """Return a sender for each part: one that holds its block, and is in its receiver's pool.

    Parts are assigned round-robin, largest first, to the holders in rising order of
    `preference`. Here 0 and 1 hold the block that 2, 3 and 4 need:

    >>> zeros = np.zeros(5, int)
    >>> parts = Parts(zeros[:3], np.array([2, 3, 4]), *np.ones((3, 3, 1), int))
    >>> choose_senders(parts, holds=zeros[:2], pools=zeros, preference=np.array([1, 0])).tolist()
    [1, 0, 1]
    """
    # The holders of a block in one pool, and the parts that they serve, share a key.
    holder_keys = pools[: len(holds)] * len(holds) + holds
    part_keys = pools[parts.receiver] * len(holds) + parts.block
    holders = np.lexsort((preference, holder_keys))
    first, beyond = (np.searchsorted(holder_keys[holders], part_keys + step) for step in (0, 1))
    if (beyond - first == 1).all():
        return holders[first]
    largest_first = np.lexsort((-parts.shape.prod(axis=1), part_keys))
    turn = np.empty_like(largest_first)
    turn[largest_first] = ranks_within(part_keys[largest_first])
    return holders[first + turn % (beyond - first)]
