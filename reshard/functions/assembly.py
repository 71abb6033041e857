"""Per-device code that cuts an exchange's messages from a block, and builds the new block."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import whole_mesh
from reshard.functions.blocks import by_rank, resized
from reshard.functions.routing import Batch, Routing
from reshard.layout.cuts import Cut, cells, meetings
from reshard.layout.spec import TensorSpec

_BRANCH_BYTES, _BRANCH_DEVICES = 4 << 20, 16


class _Run(NamedTuple):
    """A stretch of one dim that a message carries."""

    source: int
    target: int
    length: int


class _Part(NamedTuple):
    """A box of the new block, and where in which array (0 is the old block) it comes from."""

    target: tuple[int, ...]
    array: int
    start: tuple[int, ...]
    shape: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def _runs_by_meeting(source: Cut, target: Cut) -> list[list[_Run]]:
    found, met = cells(source, target), meetings(source, target)
    runs: list[list[_Run]] = [[] for _ in met.length]
    rows = np.column_stack([met.of_cell, found.source_offset, found.target_offset, found.length])
    for meeting, *run in rows.tolist():
        runs[meeting].append(_Run(*run))
    return runs


def is_tiled(source: TensorSpec, target: TensorSpec, routing: Routing) -> bool:
    """Whether new blocks are grids of equal parts, and are best built without branches.

    A branch for each device copies less, but takes long to compile.
    """
    if len(routing.batches) != 1 or any(cut.is_padded for cut in target.geometry.cuts):
        return False
    # Branches that join the last dim take by far the longest.
    joins_last = routing.batches[0].shape[-1:] != target.block_shape[-1:]
    worth_branches = _BRANCH_BYTES if joins_last else _BRANCH_BYTES // 4
    if target.block_bytes >= worth_branches and routing.mesh.size <= _BRANCH_DEVICES:
        return False
    pairs = zip(source.geometry.cuts, target.geometry.cuts, strict=True)
    boxes = all(len(cells(*pair).length) == len(meetings(*pair).length) for pair in pairs)
    return boxes and bool((routing.messages.shape == routing.batches[0].shape).all())


class Assembly:
    """Both ends of every message of one exchange."""

    def __init__(self, source: TensorSpec, target: TensorSpec, routing: Routing) -> None:
        self.source, self.target, self.routing = source, target, routing
        self.group = whole_mesh(routing.mesh)
        tables = list(map(_runs_by_meeting, source.geometry.cuts, target.geometry.cuts))
        self.runs = [
            [table[meeting] for table, meeting in zip(tables, row, strict=True)]
            for row in routing.messages.meeting.tolist()
        ]

    def outgoing(self, block: Array, batch: Batch) -> Array:
        """Return what this device sends in a round."""
        senders = self.routing.messages.sender[batch.members].tolist()
        if self._is_boxes(batch):
            windows = [self._window(message, batch) for message in batch.members.tolist()]
            start = self._own_start(dict(zip(senders, windows, strict=True)))
            return lax.dynamic_slice(block, start, batch.shape, allow_negative_indices=False)

        def build(dims: tuple[tuple[tuple[int, int], ...], ...], x: Array) -> Array:
            for dim, spans in enumerate(dims):
                x = jnp.concatenate([lax.slice_in_dim(x, *span, axis=dim) for span in spans], dim)
            return resized(x, batch.shape)

        spans = {
            sender: tuple(
                tuple((run.source, run.source + run.length) for run in runs)
                for runs in self.runs[message]
            )
            for sender, message in zip(senders, batch.members.tolist(), strict=True)
        }
        variants = [spans.get(rank, spans[senders[0]]) for rank in range(self.group.size)]
        return by_rank(self.group, variants, build, block)

    def assembled(self, block: Array, received: Sequence[Array]) -> Array:
        """Return this device's new block."""
        if self.routing.lands_whole:
            return received[0]
        messages = self.routing.messages
        parts: list[list[_Part]] = [[] for _ in range(self.group.size)]
        for message in np.flatnonzero(messages.sender == messages.receiver).tolist():
            reads = [[run.source for run in runs] for runs in self.runs[message]]
            parts[messages.receiver[message]] += self._parts(message, 0, reads)
        for array, batch in enumerate(self.routing.rounds, start=1):
            boxes = self._is_boxes(batch)
            for message in batch.members.tolist():
                dims = self.runs[message]
                if boxes:
                    window = self._window(message, batch)
                    reads = [[runs[0].source - at] for runs, at in zip(dims, window, strict=True)]
                else:
                    reads = [[0, *itertools.accumulate(r.length for r in runs)] for runs in dims]
                parts[messages.receiver[message]] += self._parts(message, array, reads)

        if is_tiled(self.source, self.target, self.routing):
            return self._tiled(parts, block, received)

        build: Callable[..., Array] = self._build
        kept = [
            (rank, part) for rank, found in enumerate(parts) for part in found if not part.array
        ]
        if len(kept) == len(dict(kept)) and len({part.shape for _, part in kept}) == 1:
            # Told where their own part starts, devices that differ in nothing else share a branch.
            start = self._own_start({rank: part.start for rank, part in kept})
            build = functools.partial(self._build_around, start, kept[0][1].shape)
            corner = (0,) * block.ndim
            parts = [[p if p.array else p._replace(start=corner) for p in found] for found in parts]
        variants = [tuple(sorted(found)) for found in parts]
        # A device outside the target mesh may build anything, so it takes a branch that exists.
        members = set(self.target.process_mesh.process_ids)
        wanted = [process in members for process in self.routing.mesh.process_ids]
        spare = variants[wanted.index(True)]
        variants = [v if needed else spare for v, needed in zip(variants, wanted, strict=True)]
        return by_rank(self.group, variants, build, block, *received)

    def _tiled(self, parts: list[list[_Part]], block: Array, received: Sequence[Array]) -> Array:
        """Return the new block with each part written in place, which takes no branches."""
        by_array: list[dict[int, _Part]] = [{} for _ in range(len(received) + 1)]
        for rank, found in enumerate(parts):
            for part in found:
                by_array[part.array][rank] = part
        result, shape = received[0], received[0].shape
        steps = list(zip(received[1:], by_array[2:], strict=True))
        if kept := by_array[0]:
            start = self._own_start({rank: part.start for rank, part in kept.items()})
            own = lax.dynamic_slice(block, start, shape, allow_negative_indices=False)
            steps.append((own, kept))
        # The first part fills every place, and so its own.
        for dim, length in enumerate(self.target.block_shape):
            result = jnp.concatenate([result] * (length // shape[dim]), dim)
        for new, places in steps:
            start = self._own_start({rank: part.target for rank, part in places.items()})
            if len(places) < self.target.process_mesh.size:
                receives = self.group.look_up([rank in places for rank in range(self.group.size)])
                old = lax.dynamic_slice(result, start, shape, allow_negative_indices=False)
                new = jnp.where(receives == 1, new, old)
            result = lax.dynamic_update_slice(result, new, start, allow_negative_indices=False)
        return result

    def _own_start(self, starts: Mapping[int, Sequence[int]]) -> list[Any]:
        """Return this device's index, given those of some ranks. The rest get any of them."""
        spare = next(iter(starts.values()))
        table = np.array([starts.get(rank, spare) for rank in range(self.group.size)], np.int64)
        mine = self.group.look_up(table)
        return [
            mine[dim] if np.ptp(column) else mine.dtype.type(column[0])
            for dim, column in enumerate(table.T)
        ]

    def _is_boxes(self, batch: Batch) -> bool:
        return all(len(runs) == 1 for m in batch.members.tolist() for runs in self.runs[m])

    def _window(self, message: int, batch: Batch) -> list[int]:
        """Return where a slice of the round's shape starts that holds the message's box."""
        sides = zip(self.runs[message], self.source.block_shape, batch.shape, strict=True)
        return [min(runs[0].source, whole - length) for runs, whole, length in sides]

    def _parts(self, message: int, array: int, reads: list[list[int]]) -> list[_Part]:
        dims = map(zip, self.runs[message], reads)
        return [
            _Part(
                tuple(run.target for run, _ in box),
                array,
                tuple(read for _, read in box),
                tuple(run.length for run, _ in box),
            )
            for box in itertools.product(*dims)
        ]

    def _build_around(
        self, start: list[Any], shape: Sequence[int], parts: tuple[_Part, ...], *arrays: Array
    ) -> Array:
        own = lax.dynamic_slice(arrays[0], start, shape, allow_negative_indices=False)
        return self._build(parts, own, *arrays[1:])

    def _build(self, parts: tuple[_Part, ...], *arrays: Array) -> Array:
        def stitched(parts: list[_Part], dim: int) -> Array:
            if dim == self.target.ndim:
                (part,) = parts
                stop = [at + n for at, n in zip(part.start, part.shape, strict=True)]
                return lax.slice(arrays[part.array], part.start, stop)
            rows = itertools.groupby(parts, lambda part: part.target[dim])
            return lax.concatenate([stitched(list(row), dim + 1) for _, row in rows], dim)

        if not parts:
            return jnp.zeros(self.target.block_shape, arrays[0].dtype)
        return resized(stitched(list(parts), 0), self.target.block_shape)
