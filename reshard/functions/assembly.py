"""Per-device code that cuts an exchange's messages from a block, and builds the new block.

All devices run the same code: one slice and one write for each round. Where a device reads and
writes stands in tables, which have a row for each position of the mesh.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group, whole_mesh
from reshard.functions.blocks import rearranged
from reshard.functions.delivery import Delivery
from reshard.layout.bound import source_positions
from reshard.layout.cuts import Copies, Ints, grouping
from reshard.layout.mesh import ProcessMesh, union_mesh
from reshard.layout.messages import Parts
from reshard.layout.spec import TensorSpec


class _Boxes(NamedTuple):
    """A table of what to take from a message, and where to put it."""

    read: Ints
    write: Ints
    shape: Ints
    arrives: Ints
    """One column, with 0 for a device that gets nothing in this round."""


@attrs.frozen(eq=False)
class Assembly:
    """Both ends of every message of one exchange.

    Attributes:
        site: The mesh that the code runs on, if that is not the union of both. Where the two
            share no device, packing needs only the source's and unpacking only the target's.
    """

    source: TensorSpec
    target: TensorSpec
    delivery: Delivery
    site: ProcessMesh | None = None

    @property
    def message_shapes(self) -> list[tuple[int, ...]]:
        return [shape for shape, *_ in self._rounds()]

    def pack(self, block: Array) -> list[Array]:
        """Return what this device sends in each round."""
        block = self._regrouped(block, side=0)
        return [
            self._window(block, shape, parts, senders)
            for shape, parts, senders, _ in self._rounds()
        ]

    def unpack(self, received: Sequence[Array], block: Array | None) -> Array:
        """Return this device's new block. The old one is needed only if some of it is kept."""
        arrivals = []
        for message, (shape, parts, _, origins) in zip(received, self._rounds(), strict=True):
            boxes = self._boxes(shape, parts)
            if origins is None:
                arrivals.append((message, boxes))
                continue
            for row, origin in zip(message, origins, strict=True):
                arrivals.append((row, _Boxes(*(column[origin] for column in boxes))))
        if len((kept := self.delivery.kept).receiver):
            assert block is not None
            shape = tuple(kept.shape.max(axis=0).tolist())
            own = self._window(self._regrouped(block, side=0), shape, kept, kept.receiver)
            arrivals.append((own, self._boxes(shape, kept)))

        if not arrivals:
            assert block is not None
            return jnp.zeros(self.target.block_shape, block.dtype)
        result = self._started(*arrivals[0])
        for message, boxes in arrivals[1:]:
            result = self._written(result, message, boxes)
        return self._regrouped(result, side=1)

    def memory_work(self) -> tuple[int, int]:
        """Return the bytes that `pack` and `unpack` write, and those that they hold meanwhile."""
        source, target, groups = self.source, self.target, self.delivery.message_groups
        sizes = [messages.buffer_size * source.dtype.itemsize for messages in groups]
        sliced = sum(n for n, g in zip(sizes, groups, strict=True) if g.shape != source.block_shape)
        ends = enumerate((source, target))
        regrouped = sum(len(self._regroupings(side)) * spec.block_bytes for side, spec in ends)
        is_whole = sizes == [target.block_bytes] and not len(self.delivery.kept.receiver)
        if is_whole and (
            groups[0].pairs.round_count == 1 or source.process_mesh != target.process_mesh
        ):
            return sliced + regrouped, sliced + regrouped
        # XLA copies a block that is written in place and then reshaped.
        again = bool(target.geometry.partial_axes or target.geometry.chunking)
        held = sliced + sum(sizes) + regrouped + again * target.block_bytes
        return sliced + target.block_bytes + regrouped, held

    @functools.cached_property
    def mask_bytes(self) -> int:
        """What the masks take under which `unpack` writes padded messages."""

        def of(shapes: Ints) -> int:
            shape = shapes.max(axis=0, initial=0)
            return int(shape.prod()) * int((shapes != shape).any(axis=0).sum())

        return of(self.delivery.kept.shape) + sum(
            of(parts.shape) * pairs.round_count * (teams.size if teams else 1)
            for _, parts, pairs, teams in self.delivery.message_groups
        )

    @property
    def _everyone(self) -> Group:
        return whole_mesh(union_mesh(self.source.process_mesh, self.target.process_mesh))

    def _rounds(self) -> Iterator[tuple[tuple[int, ...], Parts, Ints, Ints | None]]:
        """Yield each round's shape, parts and senders, and its teams' origins if it is relayed."""
        for shape, parts, pairs, teams in self.delivery.message_groups:
            for rows in pairs.rounds:
                yield shape, parts.rows(rows), pairs.senders[rows], teams.origins if teams else None

    def _window_starts(self, shape: Sequence[int], parts: Parts) -> Ints:
        """Return where a slice of a round's shape starts that holds a part, and fits the block."""
        return np.minimum(parts.read, _room(self.source.block_shape, shape))

    def _window(self, block: Array, shape: Sequence[int], parts: Parts, senders: Ints) -> Array:
        table = self._table(senders, self._window_starts(shape, parts))
        return lax.dynamic_slice(block, self._own_row(table), shape, allow_negative_indices=False)

    def _boxes(self, shape: Sequence[int], parts: Parts) -> _Boxes:
        columns = parts.read - self._window_starts(shape, parts), parts.write, parts.shape
        tables = [self._table(parts.receiver, column) for column in columns]
        arrives = np.bincount(parts.receiver, minlength=self._everyone.size)[:, None]
        return _Boxes._make([*tables, arrives])

    def _table(self, positions: Ints, rows: Ints) -> Ints:
        """Return a table with `rows` at `positions`. The other positions repeat the first row."""
        table = np.tile(rows[0], (self._everyone.size, 1))
        table[positions] = rows
        return table

    def _started(self, message: Array, boxes: _Boxes) -> Array:
        """Return a new block that holds the first message. The rest of it may hold anything."""
        block_shape = self.target.block_shape
        if (
            boxes.read.any()
            or (boxes.write % message.shape).any()
            or any(np.mod(block_shape, message.shape))
        ):
            return self._written(jnp.zeros(block_shape, message.dtype), message, boxes)
        # Repeated until it fills the block, the message lands in its place without a second pass.
        for dim, length in enumerate(block_shape):
            message = lax.concatenate([message] * (length // message.shape[dim]), dim)
        return message

    def _written(self, result: Array, message: Array, boxes: _Boxes) -> Array:
        """Return the new block with a box of `message` written into it, in place.

        A write has the shape of the message. So a box near the end of the block is written from
        further back, with the message shifted to match and the old elements kept around it.
        """
        block_shape = self.target.block_shape
        start = np.minimum(boxes.write, _room(block_shape, message.shape))
        first = boxes.write - start
        message = self._shifted(message, first - boxes.read)
        at = self._own_row(start)
        old = lax.dynamic_slice(result, at, message.shape, allow_negative_indices=False)
        if not boxes.arrives[source_positions(self._everyone.mesh, self.target.process_mesh)].all():
            message = lax.select(self._own_row(boxes.arrives)[0] == 1, message, old)
        for dim in np.flatnonzero((boxes.shape != message.shape).any(axis=0)).tolist():
            low, length = self._own_row(np.column_stack([first[:, dim], boxes.shape[:, dim]]))
            index = lax.broadcasted_iota(low.dtype, message.shape, dim)
            inside = lax.bitwise_and(lax.ge(index, low), lax.lt(index, low + length))
            message = lax.select(inside, message, old)
        return lax.dynamic_update_slice(result, message, at, allow_negative_indices=False)

    def _shifted(self, x: Array, distances: Ints) -> Array:
        """Return `x` with its elements moved up each dim by this device's row of `distances`."""
        if not distances.any():
            return x
        before, after = distances.max(axis=0).clip(0), (-distances).max(axis=0).clip(0)
        widths = [(int(low), int(high), 0) for low, high in zip(before, after, strict=True)]
        padded = lax.pad(x, np.zeros((), x.dtype), widths)
        start = self._own_row(before - distances)
        return lax.dynamic_slice(padded, start, x.shape, allow_negative_indices=False)

    def _look_up(self, table: Ints) -> Array:
        if self.site is None:
            return self._everyone.look_up(table)
        return whole_mesh(self.site).look_up(
            table[source_positions(self._everyone.mesh, self.site)]
        )

    def _own_row(self, table: Ints) -> list[Any]:
        """Return this device's row. A column that is the same for all is a constant."""
        mine = self._look_up(table)
        return [
            mine[number] if np.ptp(column) else mine.dtype.type(column[0])
            for number, column in enumerate(table.T)
        ]

    def _regroupings(self, side: int) -> list[tuple[int, Copies]]:
        """Return the dims in which the source's (0) or the target's (1) sections interleave."""
        found = map(grouping, self.source.geometry.cuts, self.target.geometry.cuts)
        return [(dim, both[side]) for dim, both in enumerate(found) if both[side].moves_any]

    def _regrouped(self, block: Array, side: int) -> Array:
        """Group a source block (0) as `cuts.grouping` says, or undo that in a target block (1)."""
        spec = (self.source, self.target)[side]
        positions = source_positions(spec.process_mesh, self._everyone.mesh)
        for dim, copies in self._regroupings(side):
            piece = functools.partial(self._look_up, spec.geometry.piece_numbers(dim)[positions])
            copies = copies.undone() if side else copies
            block = rearranged(block, dim, block.shape[dim], copies, piece)
        return block


def _room(block_shape: Sequence[int], shape: Sequence[int]) -> Ints:
    """Return the last start at which a slice of `shape` fits into a block."""
    return np.array(block_shape, np.int64) - np.array(shape, np.int64)
