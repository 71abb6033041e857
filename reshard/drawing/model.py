"""What pictures are drawn from: plain descriptions of meshes, layouts, tensors and plans."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]


class Grid(NamedTuple):
    """A mesh: the process ids as an array, and a name for each of its axes."""

    ids: Ints
    names: tuple[str, ...]
    title: str


class Layout(NamedTuple):
    grid: Grid
    placements: tuple[str, ...]
    meanings: tuple[str, ...]
    """What each mesh axis does, in words."""
    piece_numbers: Mapping[int, Ints]
    """For each dim that is cut, the number of the piece at each position."""
    terms: Ints
    """The number of the Partial term at each position."""
    operator: str | None


class Dim(NamedTuple):
    length: int
    pieces: Sequence[Sequence[range]]
    """The index ranges of each piece."""
    runs: Ints
    """A row of (start, piece) for each of those ranges, by rising start."""
    borders: Ints
    """Where one fused section ends and the next begins."""


class Numbers(NamedTuple):
    whole: NDArray[Any]
    blocks: Mapping[int, NDArray[Any]]
    """By process id, without padding."""


class DrawnTensor(NamedTuple):
    layout: Layout
    dtype: str
    dims: tuple[Dim, ...]
    block_bytes: int
    numbers: Numbers | None = None


class Look(NamedTuple):
    """What sets a block apart. Blocks with the same indices have the same `number`."""

    number: int
    copied: bool = False
    partial: bool = False
    short: bool = False
    empty: bool = False


class Tile(NamedTuple):
    """What is written on a block of a tensor, or on a device of a mesh."""

    look: Look
    lines: Sequence[str] = ()
    numbers: Sequence[str] = ()
    owners: Sequence[str] = ()
    """Process ids, which stand above the rest in bold."""


class GroupTraffic(NamedTuple):
    """In each row of `members`, every process receives `received` bytes from all the others."""

    members: Ints
    received: int

    @property
    def share(self) -> float:
        """What it receives from each of them, if the bytes are spread evenly."""
        return self.received / (self.members.shape[1] - 1)


class PairTraffic(NamedTuple):
    """Messages between processes. A pair may come more than once."""

    senders: Ints
    receivers: Ints
    sizes: Ints


class DrawnStep(NamedTuple):
    function: str
    action: str
    """Its collective, and where that runs."""
    rounds: int
    received: int
    sources: Ints
    targets: Ints
    """The process ids that may send, and those of the mesh after the step, in rising order."""
    traffic: GroupTraffic | PairTraffic | None
    """None where the function does not tell."""


class Totals(NamedTuple):
    """A plan's bytes and seconds, as `Plan` defines them."""

    received: int
    bound: int
    cross_host: int
    likely_scratch: int
    """The part of `peak` that is neither the source nor the target."""
    most_scratch: int
    peak: int
    seconds: float
    limit_seconds: float
