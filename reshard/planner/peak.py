"""The scratch that a route is likely to take, which is less than the most that it may.

It follows XLA. A collective reads buffers and writes new ones. All the local code between two
collectives is fused into one pass. Each buffer lives from the pass or the call that writes it to
the last one that reads it, and the target's own memory may hold one buffer at a time until then.

So a gather along dim 1 has two buffers, the gathered rows and the target that they are sorted
into, and its scratch is one target. Along dim 0 the rows are the target, and there is none.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import ml_dtypes

from reshard.collectives.moves import AllGather, AllToAll
from reshard.collectives.reducers import AllReduce, ReduceScatter
from reshard.collectives.reductions import SUM
from reshard.collectives.transports import Permutes
from reshard.collectives.wire import is_converted
from reshard.functions.edges import Edge
from reshard.functions.step import keep_received, send_block
from reshard.planner.liveness import LiveRange, not_placed_in, peak_of_ranges
from reshard.planner.route import Route


@attrs.define
class _RouteBuffers:
    """The buffers of a route, listed edge by edge."""

    buffers: list[LiveRange] = attrs.Factory(list)
    latest: list[LiveRange] = attrs.Factory(list)
    """Those that hold the tensor. At first there are none, since the source is no scratch."""
    has_local_code: bool = False
    """Whether some local code has yet to run on them."""
    time: int = 0

    def write(self, size: int, count: int = 1, reading: Sequence[LiveRange] | None = None) -> None:
        """Add a pass or a call that reads the latest buffers, or others, and writes new ones."""
        self.time += 1
        for buffers in self.latest if reading is None else reading:
            buffers.last = self.time
        self.latest = [LiveRange(size, self.time, self.time) for _ in range(count)]
        self.has_local_code = False
        self.buffers += self.latest

    def add(self, edge: Edge) -> None:
        step, call = edge.step, edge.step.collective
        if not call or not edge.cost.rounds:
            if self.has_local_code and step.scratch_bytes:  # Rearranged runs are not fused twice.
                self.write(edge.source.block_bytes)
            self.has_local_code = True
        elif type(call.collective) is Permutes:
            self._add_rounds(edge, call.collective, [n * call.itemsize for n in call.elements])
        else:
            sent, received, count, scratch = _sizes(edge)
            converts = _is_converted(edge) or (scratch == 0 < call.work.scratch)
            copies = step.copied_bytes > 0
            if (
                self.has_local_code
                or converts
                or count > 1
                or (copies and step.pack is not send_block)
            ):
                self.write(sent, count)
            self.write(received, count)
            self.buffers.append(LiveRange(scratch, self.time, self.time))
            self.has_local_code = (
                converts or count > 1 or (copies and step.unpack is not keep_received)
            )

    def _add_rounds(self, edge: Edge, permutes: Permutes, sizes: list[int]) -> None:
        """Each round cuts out a message and receives one. Then all are written into the block."""
        block, received = self.latest, []
        is_bits, has_local_code = _is_converted(edge), self.has_local_code
        for size, pairs in zip(sizes, permutes.message_groups, strict=True):
            self.latest = block
            if has_local_code or is_bits or size != edge.source.block_bytes:
                self.write(size, pairs.round_count)
            self.write(size, pairs.round_count)
            received += self.latest
        if edge.step.copied_bytes >= edge.target.block_bytes:
            self.write(edge.target.block_bytes, reading=[*block, *received])
            # A block that is written in place is copied to change its shape or its type. Only a
            # single plain write is fused with a change of type.
            geometry = edge.target.geometry
            is_single = edge.cost.rounds == 1 and not (
                geometry.is_padded or edge.source.geometry.is_padded
            )
            self.has_local_code = not is_single if is_bits else bool(geometry.partial_axes)
        else:
            self.has_local_code = is_bits


def likely_scratch(route: Route) -> int:
    if route.source.process_mesh != route.target.process_mesh or not route.edges:
        return route.scratch_bytes
    program = _RouteBuffers(has_local_code=bool(route.chunking))
    for edge in route.edges:
        program.add(edge)
    if program.has_local_code or route.chunking:
        program.write(route.target.block_bytes)
    (target,), buffers = program.latest, program.buffers
    buffers.remove(target)
    idle = [] if route.chunking else [LiveRange(target.size, 0, target.first - 1)]
    return min(peak_of_ranges(not_placed_in(buffers, idle))[0], route.scratch_bytes)


def _is_converted(edge: Edge) -> bool:
    return is_converted(edge.source.dtype, edge.step.as_bits, edge.move.options.machine.backend)


def _sizes(edge: Edge) -> tuple[int, int, int, int]:
    """Return the bytes that a call reads and writes, in how many buffers, and its own scratch."""
    call, backend = edge.step.collective, edge.move.options.machine.backend
    assert call
    collective, (elements, *_) = call.collective, call.elements
    size, row = collective.group.size, elements * call.itemsize
    if isinstance(collective, AllGather):
        return row, size * row, 1, 0
    if isinstance(collective, AllToAll):
        return (row, row, size, 0) if backend.splits_all_to_all else (size * row, size * row, 1, 0)
    if isinstance(collective, AllReduce | ReduceScatter) and collective.reduction.operator is SUM:
        is_widened = (
            backend.widens_bfloat16 and collective.reduction.wire_dtype == ml_dtypes.bfloat16
        )
        row = elements * (4 if is_widened else collective.reduction.wire_itemsize)
        return collective.rows * row, row, 1, 0
    return edge.source.block_bytes, edge.target.block_bytes, 1, call.work.scratch
