"""One tensor dim cut into pieces, and where the pieces of two such cuts overlap.

A piece is one process's share of a cut dim. It is one run of indices, or several if the dim has
fused sections.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from reshard.layout.placements import Shard
from reshard.utils.caches import cached
from reshard.utils.units import counted

Ints: TypeAlias = NDArray[np.int64]
Piece: TypeAlias = tuple[range, ...]
"""Its runs of indices, in rising order."""

MAX_SECTIONS, MAX_RUNS = 4096, 1 << 21


@attrs.frozen(eq=False)
class Cut:
    """A dim's indices shared out among pieces, which are numbered in shard order.

    Cuts are compared by identity; `uncut` and `subdivided` hand out the same one again.
    """

    length: int
    count: int
    runs: Ints
    """Rows of (start, piece, offset in the piece) for every run of indices, by rising start."""
    sizes: Ints
    """How many indices each piece has."""

    @functools.cached_property
    def pieces(self) -> tuple[Piece, ...]:
        pieces: list[list[range]] = [[] for _ in range(self.count)]
        borders = [*self.runs[:, 0].tolist(), self.length]
        for number, span in zip(self.runs[:, 1].tolist(), itertools.pairwise(borders), strict=True):
            pieces[number].append(range(*span))
        return tuple(map(tuple, pieces))

    @functools.cached_property
    def block(self) -> int:
        """The one length to which every piece is padded."""
        return int(self.sizes.max())

    @property
    def is_padded(self) -> bool:
        return self.block * self.count != self.length

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether the pieces, laid end to end, are the dim itself."""
        start, piece, offset = self.runs.T
        return not self.is_padded and bool((start == piece * self.block + offset).all())


def cut_at(starts: Ints, owners: Ints, length: int, count: int) -> Cut:
    """Return the cut in which the indices from each of the rising `starts` on have that owner."""
    is_new = np.diff(owners, prepend=-1) != 0
    starts, owners = starts[is_new], owners[is_new]
    lengths, sizes = np.diff(starts, append=length), np.zeros(count, np.int64)
    np.add.at(sizes, owners, lengths)
    return Cut(
        length, count, np.column_stack([starts, owners, _offsets(owners, starts, lengths)]), sizes
    )


@cached(1024)
def uncut(length: int) -> Cut:
    first = np.zeros(min(length, 1), np.int64)
    return cut_at(first, first, length, 1)


@cached(2048)
def subdivided(cut: Cut, shard: Shard, parts: int) -> Cut:
    """Cut each piece of `cut` into `parts`, as `shard` says.

    >>> subdivided(uncut(5), Shard(0), 4).sizes.tolist()
    [2, 2, 1, 0]
    >>> subdivided(uncut(18), Shard(0, unit=8), 2).sizes.tolist()
    [16, 2]
    >>> subdivided(uncut(6), Shard(0, split_factor=2, sizes=(2, 1)), 2).pieces
    ((range(0, 2), range(3, 5)), (range(2, 3), range(5, 6)))
    """
    if (sections := max(shard.split_factor, len(shard.sections or ()))) > MAX_SECTIONS:
        raise ValueError(f"{shard!s:.60} is past the limit of {MAX_SECTIONS} sections.")
    if min(sections * parts * cut.count, cut.length) > MAX_RUNS:
        raise ValueError(
            f"{shard!s:.60} cuts {sections} sections for {parts * cut.count} processes, which is "
            f"past the limit of {MAX_RUNS:,} runs of indices in a dim. Use fewer sections."
        )
    _check_whole_units(cut, shard)
    # A place is where an index stands if the old pieces are laid end to end.
    bases, new_places, new_owners = cut.sizes.cumsum() - cut.sizes, [], []
    for length in set(cut.sizes.tolist()):
        pieces, (offsets, numbers) = (
            np.flatnonzero(cut.sizes == length),
            _spans(shard, length, parts),
        )
        new_places.append((bases[pieces, None] + offsets).ravel())
        new_owners.append((pieces[:, None] * parts + numbers).ravel())
    new = np.array([np.concatenate(new_places), np.concatenate(new_owners)])
    old = np.array([bases[cut.runs[:, 1]] + cut.runs[:, 2], cut.runs[:, 0]])
    places = _merged(old[0], new[0])
    (run_place, run_start), (_, owners) = _last_before(old, places), _last_before(new, places)
    starts = run_start + places - run_place
    order = np.argsort(starts, kind="stable")
    return cut_at(starts[order], owners[order], cut.length, cut.count * parts)


def _check_whole_units(cut: Cut, shard: Shard) -> None:
    """Refuse a short block in any piece of `cut` but the one that holds the end of the dim."""
    if shard.unit == 1 or not cut.length:
        return
    for length in set(np.delete(cut.sizes, cut.runs[-1, 1]).tolist()):
        if short := [n for n in section_lengths(shard, length) if n % shard.unit]:
            raise ValueError(
                f"{shard} keeps units of {shard.unit} whole, but an earlier mesh axis leaves it a "
                f"length of {short[0]} in the middle of the dim. Give that axis the same unit."
            )


def _merged(first: Ints, second: Ints) -> Ints:
    both = np.sort(np.append(first, second), kind="stable")
    return both[np.diff(both, prepend=-1) != 0]


def _last_before(table: Ints, places: Ints) -> Ints:
    """Return, for each place, the column of `table` whose first entry is the last one up to it."""
    order = np.argsort(table[0], kind="stable")
    return table[:, order[np.searchsorted(table[0, order], places, "right") - 1]]


def section_lengths(shard: Shard, length: int) -> tuple[int, ...]:
    """Return the sections that `shard` sees in a dim of this length."""
    if shard.sections and sum(shard.sections) != length:
        raise ValueError(
            f"The sections of {shard} add up to {sum(shard.sections)}, but it cuts a length "
            f"of {length}. Make them add up to that."
        )
    if length % shard.split_factor:
        raise ValueError(
            f"{shard} needs {shard.split_factor} equal sections, but it cuts a length of "
            f"{length}. Name unequal ones with sections=(...)."
        )
    return shard.sections or (length // shard.split_factor,) * shard.split_factor


def _spans(shard: Shard, length: int, parts: int) -> tuple[Ints, Ints]:
    """Return where each span starts within a piece of this length, and which part takes it."""
    sections = np.array(section_lengths(shard, length), np.int64)
    firsts = sections.cumsum() - sections
    if shard.sizes:
        if len(shard.sizes) != parts or sum(shard.sizes) != int(sections[0]):
            what = "a length" if len(sections) == 1 else f"{len(sections)} sections"
            raise ValueError(
                f"{shard} cuts {what} of {sections[0]} for "
                f"{counted(parts, 'process', 'processes')}. "
                f"Give {counted(parts, 'size')}, which must add up to {sections[0]}."
            )
        sizes = np.array(shard.sizes, np.int64)
        inside, takers = (sizes.cumsum() - sizes)[sizes > 0], np.flatnonzero(sizes)
        return (firsts[:, None] + inside).ravel(), np.tile(takers, len(sections))
    unit = min(shard.unit, max(length, 1))
    steps = -(-sections // (unit * parts)) * unit
    section = np.repeat(np.arange(len(sections)), -(-sections // steps.clip(1)))
    part = ranks_within(section)
    return firsts[section] + part * steps[section], part


def joined(runs: Iterable[range]) -> Piece:
    """Return rising ranges with the empty ones dropped and adjacent ones merged."""
    piece: list[range] = []
    for run in filter(None, runs):
        if piece and piece[-1].stop == run.start:
            piece[-1] = range(piece[-1].start, run.stop)
        else:
            piece.append(run)
    return tuple(piece)


class Cells(NamedTuple):
    """A dim cut along the borders of two cuts: each cell lies in one piece of each."""

    length: Ints
    source: Ints
    source_offset: Ints
    target: Ints
    target_offset: Ints


@cached(2048)
def cells(source: Cut, target: Cut) -> Cells:
    starts = _merged(source.runs[:, 0], target.runs[:, 0])

    def locate(cut: Cut) -> tuple[Ints, Ints]:
        start, piece, offset = cut.runs[np.searchsorted(cut.runs[:, 0], starts, "right") - 1].T
        return piece, offset + starts - start

    return Cells(np.append(starts[1:], source.length) - starts, *locate(source), *locate(target))


class Overlaps(NamedTuple):
    """The pairs of pieces that share indices, sorted by target piece and then source piece."""

    source: Ints
    target: Ints
    length: Ints
    source_offset: Ints
    """Where those indices start in the source piece, once it is grouped."""
    target_offset: Ints
    of_cell: Ints


@cached(2048)
def overlaps(source: Cut, target: Cut) -> Overlaps:
    found, parts = cells(source, target), source.count
    keys = found.target * parts + found.source
    pairs, first_cell, of_cell = np.unique(keys, return_index=True, return_inverse=True)
    length = np.zeros(len(pairs), np.int64)
    np.add.at(length, of_cell, found.length)
    ends = pairs % parts, pairs // parts
    offsets = [_offsets(pieces, first_cell, length) for pieces in ends]
    return Overlaps(*ends, length, offsets[0], offsets[1], of_cell)


class Copies(NamedTuple):
    """How each piece is rearranged: a row for each run of indices that is copied."""

    piece: Ints
    read: Ints
    write: Ints
    length: Ints

    @property
    def moves_any(self) -> bool:
        return bool((self.read != self.write).any())

    def undone(self) -> Copies:
        return self._replace(read=self.write, write=self.read)


@cached(2048)
def grouping(source: Cut, target: Cut) -> tuple[Copies, Copies]:
    """Return how the pieces of each cut put side by side what they share with one other piece.

    With two sections, the source piece [q0 q1 k0 k1] is grouped as [q0 k0 q1 k1], so that its
    target pieces [q0 k0] and [q1 k1] each take one slice. Plain cuts are grouped as they are.
    """
    found, shared = cells(source, target), overlaps(source, target)
    inside = _offsets(shared.of_cell, np.arange(len(found.length)), found.length)
    old, new = (
        shared.source_offset[shared.of_cell] + inside,
        shared.target_offset[shared.of_cell] + inside,
    )
    return (
        Copies(found.source, found.source_offset, old, found.length),
        Copies(found.target, found.target_offset, new, found.length),
    )


def _offsets(groups: Ints, order: Ints, lengths: Ints) -> Ints:
    """Return where each length starts if those of a group are laid end to end, by `order`."""
    rows = np.lexsort((order, groups))
    starts = lengths[rows].cumsum() - lengths[rows]
    offsets = np.empty_like(starts)
    offsets[rows] = starts - starts[np.arange(len(rows)) - ranks_within(groups[rows])]
    return offsets


def ranks_within(groups: Ints) -> Ints:
    """Number the members of each run of equal values from 0.

    >>> ranks_within(np.array([4, 4, 4, 7, 9, 9])).tolist()
    [0, 1, 2, 0, 0, 1]
    """
    places = np.arange(len(groups))
    return places - np.maximum.accumulate(places * (np.diff(groups, prepend=-1) != 0))


def shared_lengths(source: Cut, target: Cut, source_piece: Ints, target_piece: Ints) -> Ints:
    """Return how many indices each given pair of pieces has in common."""
    shared, parts = overlaps(source, target), source.count
    known, asked = shared.target * parts + shared.source, target_piece * parts + source_piece
    at = np.minimum(np.searchsorted(known, asked), len(known) - 1)
    return shared.length[at] * (known[at] == asked)
