"""A tensor whose blocks lie in files, read a window at a time into any other layout."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

from reshard.checkpoint.format.elements import (
    UNREADABLE_BITS,
    cast,
    check_cast,
    code_bits,
    file_bytes,
)
from reshard.checkpoint.format.headers import HeaderEntry
from reshard.checkpoint.format.source import Source
from reshard.collectives.reductions import ALL, ANY, AVG, MAX, MIN, PROD, SUM
from reshard.layout import dtypes
from reshard.layout.placements import ReduceType
from reshard.layout.spec import Box, TensorSpec, boxes
from reshard.storage.host import HostArray

WINDOW_BYTES = 8 << 20

_OPERATORS: dict[ReduceType, np.ufunc] = {
    SUM: np.add,
    PROD: np.multiply,
    MAX: np.maximum,
    MIN: np.minimum,
    ANY: np.logical_or,
    ALL: np.logical_and,
}


class _ReadWindow(NamedTuple):
    terms: list[list[HeaderEntry]]
    """The replicas of each Partial term; there is one term if nothing is Partial."""
    box: Box
    hits: list[tuple[int, Box, Box]]
    """The number of a wanted box, and the shared part as slices of that box and of the window."""


@attrs.frozen
class StoredTensor(Source):
    """The blocks of a tensor by process id, which are known to fit `spec`."""

    entries: Mapping[int, HeaderEntry]
    is_trusted: bool = True
    """Whether the writer recorded the layout. If it was only told to us, replicas are compared."""
    way_out: str = "Give it a rule that cuts it, or check that the files come from one save."
    """What to tell the user if replicas differ."""
    offsets: Mapping[int, tuple[int, ...]] | None = None
    """Where each entry starts in the value, if the entries are not the blocks of a layout."""

    @property
    def code(self) -> str:
        """The files' name for the type of its elements."""
        return next(iter(self.entries.values())).code

    @property
    def nbytes(self) -> int:
        """The size of the whole value in a file."""
        return math.prod(self.shape) * code_bits(self.code) // 8

    def check_readable(self) -> None:
        if self.code in UNREADABLE_BITS:
            raise ValueError(
                f"{self.name!r} is {self.code}, a valid type that reshard cannot read. Load the "
                "other tensors by using only them, in a dict of targets, like= or a transform, or "
                "have the tool that wrote it use a wider type."
            )

    def parts(self) -> Iterator[HostArray]:
        """Yield all of the value in non-empty parts, each of at most `WINDOW_BYTES`."""
        return map(self._value, self._windows([tuple(slice(0, n) for n in self.shape)]))

    def verified(self) -> StoredTensor:
        """Compare all replicas now, rather than as they are read."""
        if not self.is_trusted:
            for window in self._windows([tuple(slice(0, n) for n in self.shape)]):
                self._compare_replicas(window)
        return attrs.evolve(self, is_trusted=True)

    def read_into(self, requests: Sequence[tuple[Box, HostArray]]) -> None:
        for window in self._windows([box for box, _ in requests]):
            value = self._value(window)
            for number, there, here in window.hits:
                block = requests[number][1]
                block[there] = check_cast(self.name, value[here], cast(value[here], block.dtype))

    def _value(self, window: _ReadWindow) -> HostArray:
        if not self.is_trusted:
            self._compare_replicas(window)
        terms = [replicas[0].view(window.box) for replicas in window.terms]
        return reduced(terms, self.spec.geometry.reduce_type)

    def _windows(self, wanted: Sequence[Box]) -> Iterator[_ReadWindow]:
        """Yield the stretches of the files that hold some of the wanted boxes."""
        grid = len(wanted), self.spec.ndim
        starts = np.array([[s.start for s in box] for box in wanted], np.int64).reshape(grid)
        stops = np.array([[s.stop for s in box] for box in wanted], np.int64).reshape(grid)
        for held, terms in self._pieces():
            for whole, local in held:
                shift = [w.start - s.start for w, s in zip(whole, local, strict=True)]
                for box in _cut_to_windows(local, terms[0][0]):
                    first = np.array([s.start for s in box], np.int64) + shift
                    last = np.array([s.stop for s in box], np.int64) + shift
                    low, high = np.maximum(starts, first), np.minimum(stops, last)
                    hits = [
                        (n, _box(low[n], high[n], starts[n]), _box(low[n], high[n], first))
                        for n in np.flatnonzero((low < high).all(axis=1)).tolist()
                    ]
                    if hits:
                        yield _ReadWindow(terms, box, hits)

    def _pieces(self) -> Iterator[tuple[Iterable[tuple[Box, Box]], list[list[HeaderEntry]]]]:
        """Yield the boxes of each distinct part of the tensor, and where that part is stored."""
        if self.offsets is not None:
            for number, entry in self.entries.items():
                spans = zip(self.offsets[number], entry.shape, strict=True)
                whole = tuple(slice(start, start + length) for start, length in spans)
                if entry.nbytes:
                    yield [(whole, tuple(slice(0, n) for n in entry.shape))], [[entry]]
            return
        holders, pieces = dict[Any, int](), dict[int, Any]()
        terms = self.spec.geometry.term_numbers.tolist()
        for process, term in zip(self.spec.process_mesh.process_ids, terms, strict=True):
            holder = holders.setdefault(self.spec.ranges(process), process)
            piece = pieces.setdefault(holder, collections.defaultdict(list))
            piece[term].append(self.entries[process])
        for holder, piece in pieces.items():
            yield boxes(self.spec, holder), list(piece.values())

    def _compare_replicas(self, window: _ReadWindow) -> None:
        bits = f"u{self.dtype.itemsize}"
        for first, *others in window.terms:
            for other in others:
                ours, theirs = (entry.view(window.box).view(bits) for entry in (first, other))
                if not np.array_equal(ours, theirs):
                    raise ValueError(
                        f"The source layout {self.spec.dist_attr} makes {self.name!r} the same in "
                        f"{first.path} and {other.path}, but it differs. {self.way_out}"
                    )


class Checkpoint(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    """What the files say about themselves, apart from this package's own keys."""
    files: list[Path]
    is_per_rank: bool
    file_name: str
    """What its tool calls it as one file, such as `adapter_model.safetensors`."""


def whole_bytes(spec: TensorSpec) -> int:
    return file_bytes(spec.shape, spec.dtype)


def _box(low: HostArray, high: HostArray, origin: HostArray) -> Box:
    return tuple(map(slice, (low - origin).tolist(), (high - origin).tolist()))


def _cut_to_windows(box: Box, entry: HeaderEntry) -> Iterator[Box]:
    """Cut a box of a stored array into boxes that each span at most `WINDOW_BYTES` of its file."""
    spans = []
    for dim, span in enumerate(box):
        stride = math.prod(entry.shape[dim + 1 :]) * entry.dtype.itemsize
        step = max(1, WINDOW_BYTES // stride)
        spans.append(
            [slice(i, min(i + step, span.stop)) for i in range(span.start, span.stop, step)]
        )
    return itertools.product(*spans)


def reduced(terms: Sequence[HostArray], reduce_type: ReduceType | None) -> HostArray:
    """Reduce Partial terms on the host, as the devices would to within rounding."""
    dtype, count = terms[0].dtype, len(terms)
    if reduce_type is None or count == 1:
        return terms[0]
    with np.errstate(all="ignore"):
        if reduce_type is not AVG:
            wide = np.dtype(np.float32) if dtypes.is_narrow_float(dtype) else dtype
            value = functools.reduce(_OPERATORS[reduce_type], (t.astype(wide) for t in terms))
        elif dtypes.is_inexact(dtype):
            wide = np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
            value = functools.reduce(np.add, (t.astype(wide) / count for t in terms))
        else:
            total: Any = sum(t.astype(np.int64 if dtype.itemsize < 8 else object) for t in terms)
            value = abs(total) // count * (1 - 2 * (total < 0))
        return np.asarray(value).astype(dtype)
