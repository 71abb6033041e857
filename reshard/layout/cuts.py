"""One tensor dim cut into pieces, and where the pieces of two such cuts meet."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from reshard.layout.placements import Shard

Ints: TypeAlias = NDArray[np.int64]
Piece: TypeAlias = tuple[range, ...]
"""The indices that one process holds of one dim, in rising order."""

MAX_SECTIONS = 4096


@attrs.frozen(eq=False)
class Cut:
    """A dim's indices shared out among pieces, which are numbered in shard order.

    Cuts are compared by identity; `uncut` and `subdivided` hand out the same one again.
    """

    length: int
    pieces: tuple[Piece, ...]

    @functools.cached_property
    def sizes(self) -> Ints:
        return np.array([sum(map(len, piece)) for piece in self.pieces], np.int64)

    @functools.cached_property
    def block(self) -> int:
        """The one length to which every piece is padded."""
        return int(self.sizes.max())

    @property
    def is_padded(self) -> bool:
        return self.block * len(self.pieces) != self.length

    @functools.cached_property
    def runs(self) -> Ints:
        """Rows of (start, piece, offset in the piece) for every range, by rising start."""
        rows = []
        for number, piece in enumerate(self.pieces):
            offset = 0
            for run in piece:
                rows.append((run.start, number, offset))
                offset += len(run)
        return np.array(sorted(rows), np.int64).reshape(-1, 3)

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether the pieces, laid end to end, are the dim itself."""
        start, piece, offset = self.runs.T
        return not self.is_padded and bool((start == piece * self.block + offset).all())


@functools.lru_cache(maxsize=1024)
def uncut(length: int) -> Cut:
    return Cut(length, ((range(length),) if length else (),))


@functools.lru_cache(maxsize=2048)
def subdivided(cut: Cut, shard: Shard, parts: int) -> Cut:
    """Cut each piece of `cut` into `parts`, as `shard` says.

    >>> subdivided(uncut(5), Shard(0), 4).sizes.tolist()
    [2, 2, 1, 0]
    """
    pieces: list[Piece] = []
    for piece, length in zip(cut.pieces, cut.sizes.tolist(), strict=True):
        pieces += [_select(piece, spans) for spans in _spans(shard, length, parts)]
    return Cut(cut.length, tuple(pieces))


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
    if max(shard.split_factor, len(shard.sections or ())) > MAX_SECTIONS:
        raise ValueError(f"{shard!s:.60} is past the limit of {MAX_SECTIONS} sections.")
    return shard.sections or (length // shard.split_factor,) * shard.split_factor


@functools.lru_cache(maxsize=1024)
def _spans(shard: Shard, length: int, parts: int) -> list[list[tuple[int, int]]]:
    """Return each part's (start, stop) spans within a piece of this length."""
    if shard.sizes:
        if len(shard.sizes) != parts or sum(shard.sizes) != length:
            raise ValueError(
                f"{shard} cuts a length of {length} for {parts} processes. "
                f"Give {parts} sizes that add up to {length}."
            )
        return [[span] for span in itertools.pairwise([0, *itertools.accumulate(shard.sizes)])]
    spans: list[list[tuple[int, int]]] = [[] for _ in range(parts)]
    start = 0
    for section in section_lengths(shard, length):
        if section % shard.unit:
            raise ValueError(
                f"{shard} keeps units of {shard.unit} whole, but it cuts a length of {section}. "
                "Use a unit that divides it."
            )
        step, end = -(-section // (shard.unit * parts)) * shard.unit, start + section
        for part in range(parts):
            spans[part].append((start + part * step, min(start + (part + 1) * step, end)))
        start = end
    return spans


def _select(piece: Piece, spans: list[tuple[int, int]]) -> Piece:
    """Return the indices that stand at `spans` within `piece`."""
    found = []
    for start, stop in spans:
        for run in piece:
            found.append(run[max(start, 0) : max(stop, 0)])
            start, stop = start - len(run), stop - len(run)
    return joined(found)


def joined(runs: Iterable[range]) -> Piece:
    """Return rising ranges without the empty ones, and with neighbours made one."""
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


@functools.lru_cache(maxsize=2048)
def cells(source: Cut, target: Cut) -> Cells:
    starts = np.array(sorted({*source.runs[:, 0].tolist(), *target.runs[:, 0].tolist()}), np.int64)

    def locate(cut: Cut) -> tuple[Ints, Ints]:
        start, piece, offset = cut.runs[np.searchsorted(cut.runs[:, 0], starts, "right") - 1].T
        return piece, offset + starts - start

    return Cells(np.append(starts[1:], source.length) - starts, *locate(source), *locate(target))


class Meetings(NamedTuple):
    """The pairs of pieces that share indices, sorted by target piece and then source piece."""

    source: Ints
    target: Ints
    length: Ints
    source_offset: Ints
    """Where those indices start in the source piece, once it is grouped."""
    target_offset: Ints
    of_cell: Ints


@functools.lru_cache(maxsize=2048)
def meetings(source: Cut, target: Cut) -> Meetings:
    found, parts = cells(source, target), len(source.pieces)
    keys = found.target * parts + found.source
    pairs, first_cell, of_cell = np.unique(keys, return_index=True, return_inverse=True)
    length = np.zeros(len(pairs), np.int64)
    np.add.at(length, of_cell, found.length)
    ends = pairs % parts, pairs // parts
    offsets = [_offsets(pieces, first_cell, length) for pieces in ends]
    return Meetings(*ends, length, offsets[0], offsets[1], of_cell)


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


@functools.lru_cache(maxsize=2048)
def grouping(source: Cut, target: Cut) -> tuple[Copies, Copies]:
    """Return how the pieces of each cut put side by side what they share with one other piece.

    With two sections, the source piece [q0 q1 k0 k1] is grouped as [q0 k0 q1 k1], so that its
    target pieces [q0 k0] and [q1 k1] each take one slice. Plain cuts are grouped as they are.
    """
    found, met = cells(source, target), meetings(source, target)
    inside = _offsets(met.of_cell, np.arange(len(found.length)), found.length)
    old, new = met.source_offset[met.of_cell] + inside, met.target_offset[met.of_cell] + inside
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
    met, parts = meetings(source, target), len(source.pieces)
    known, asked = met.target * parts + met.source, target_piece * parts + source_piece
    at = np.minimum(np.searchsorted(known, asked), len(known) - 1)
    return met.length[at] * (known[at] == asked)
