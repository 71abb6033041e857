"""Which boxes of the trainer's blocks make up a part of a server's block."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.layout.cuts import Cut, cells
from reshard.layout.spec import TensorSpec

MAX_BOXES = 1 << 21


class Box(NamedTuple):
    """What a part takes from one of the trainer's blocks.

    Attributes:
        block: The number of the trainer's block, as in `Geometry.block_numbers`.
        read: Where the box starts in that block.
        write: Where it starts in the server's part.
    """

    block: int
    read: tuple[int, ...]
    write: tuple[int, ...]
    shape: tuple[int, ...]


class Part(NamedTuple):
    """A box of one of the server's blocks: for each dim, its piece and a range within that."""

    pieces: tuple[int, ...]
    ranges: tuple[range, ...]


def boxes_of(source: TensorSpec, target: TensorSpec, part: Part) -> Iterator[Box]:
    """Yield the boxes that fill a part. None of them has any padding in it.

    >>> from reshard.layout.dist_attr import ProcessMesh, TensorDistAttr
    >>> layouts = (TensorDistAttr(ProcessMesh(range(n)), "S0") for n in (3, 2))
    >>> specs = (TensorSpec((6,), "int8", layout) for layout in layouts)
    >>> [(box.block, box.read, box.shape) for box in boxes_of(*specs, Part((1,), (range(3),)))]
    [(1, (1,), (1,)), (2, (0,), (2,))]
    """
    if 0 in source.shape:
        return
    cuts = source.geometry.cuts
    per_dim = [*map(_runs, cuts, target.geometry.cuts, part.pieces, part.ranges)]
    if (count := math.prod(map(len, per_dim))) > MAX_BOXES:
        raise ValueError(
            f"From {source.dist_attr} to {target.dist_attr}, a device would need {count:,} boxes, "
            f"which is past the limit of {MAX_BOXES:,}. Use fewer sections."
        )
    for runs in itertools.product(*per_dim):
        block = 0
        for cut, run in zip(cuts, runs, strict=True):
            block = block * cut.count + run[0]
        yield Box(block, *(tuple(run[column] for run in runs) for column in (1, 2, 3)))


def _runs(source: Cut, target: Cut, piece: int, wanted: range) -> Sequence[Sequence[int]]:
    """Return a row for each run of indices: the source's piece, read, write and length."""
    found = cells(source, target)
    first = np.maximum(found.target_offset, wanted.start)
    length = np.minimum(found.target_offset + found.length, wanted.stop) - first
    read = found.source_offset + first - found.target_offset
    rows = np.column_stack([found.source, read, first - wanted.start, length])
    return rows[(found.target == piece) & (length > 0)].tolist()


def smaller_boxes(box: Box, most: int) -> Iterator[Box]:
    """Yield a box as boxes of at most so many elements, cut along its first dims.

    >>> [box.shape for box in smaller_boxes(Box(0, (0, 0), (0, 0), (5, 3)), 7)]
    [(2, 3), (2, 3), (1, 3)]
    """
    if (size := math.prod(box.shape)) <= most:
        yield box
        return
    dim = next(dim for dim, length in enumerate(box.shape) if length > 1)
    length = box.shape[dim]
    step = max(most // (size // length), 1)
    for start in range(0, length, step):
        read, write, shape = [*box.read], [*box.write], [*box.shape]
        read[dim] += start
        write[dim] += start
        shape[dim] = min(step, length - start)
        yield from smaller_boxes(Box(box.block, (*read,), (*write,), (*shape,)), most)
