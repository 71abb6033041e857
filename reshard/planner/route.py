"""`Route`: the edges that lead from a source to a target, and the memory that they may take."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from reshard.collectives.cost import FullCost, total_cost
from reshard.functions.blocks import index_bytes
from reshard.functions.edges import Edge
from reshard.functions.exchange import ExchangeStep
from reshard.functions.step import keep_received, links_in, send_block
from reshard.hardware.options import Options
from reshard.layout.chunks import Chunking
from reshard.layout.dtypes import is_inexact
from reshard.layout.mesh import describe_mesh, union_mesh
from reshard.layout.spec import TensorSpec

_ALIGNMENT = 64
"""XLA starts every buffer at a multiple of so many bytes, even that of a scalar."""
_STEP_BUFFERS, _ROUND_BUFFERS, _ROW_BUFFERS = 4, 4, 3
"""The small buffers of a step, of each of its rounds, and of each row that it scatters."""
SHARING_BYTES = 4 * _ALIGNMENT
"""The offsets by which a tensor is packed into a bucket and taken out again."""
_LOOP_BYTES = 8 * _ALIGNMENT
"""Counters and tuple tables of a loop."""


@attrs.frozen(eq=False)
class Route:
    """The edges move either the whole tensor or, again and again, one chunk of it."""

    source: TensorSpec
    target: TensorSpec
    edges: tuple[Edge, ...]
    options: Options
    asked: TensorSpec | None = None
    """The target as it was asked for, if `target` is the same storage on a mesh with more axes."""

    @property
    def result(self) -> TensorSpec:
        return self.asked or self.target

    @property
    def chunking(self) -> Chunking | None:
        """How it is cut into chunks. A route whose source is itself a chunk runs once."""
        is_whole = self.edges and not self.source.geometry.chunking
        return self.edges[0].source.geometry.chunking if is_whole else None

    @property
    def chunks(self) -> int:
        return self.chunking.count if self.chunking else 1

    @functools.cached_property
    def of_one_chunk(self) -> Route:
        assert self.chunking
        return Route(self.edges[0].source, self.edges[-1].target, self.edges, self.options)

    @functools.cached_property
    def keeps_what_it_sends(self) -> bool:
        """Whether a device may keep floats of which it also sends a copy to a replica.

        XLA may compute the source once for each of the two, and round them differently.
        """
        return is_inexact(self.source.dtype) and any(
            isinstance(edge.step, ExchangeStep)
            and edge.step.assembly.delivery.keeps_some
            and len(np.unique(edge.target.geometry.block_numbers)) < edge.target.process_mesh.size
            for edge in self.edges
        )

    @property
    def data_bytes(self) -> int:
        """What the source and the target take on a device."""
        return self.source.block_bytes + self.target.block_bytes * (self.source != self.target)

    @functools.cached_property
    def edge_costs(self) -> list[FullCost]:
        """An accelerator fuses a local step into the copy of a neighbour, so it counts once."""
        costs = [edge.cost for edge in self.edges]
        for number, edge in enumerate(
            self.edges if self.options.machine.backend.launches_kernels else ()
        ):
            others = (e for e in self.edges[max(number - 1, 0) : number + 2] if e.cost.rounds)
            if not edge.cost.rounds and any(e.step.copied_bytes for e in others):
                costs[number] = edge.cost._replace(copied=0, waiting=0)
        return costs

    @functools.cached_property
    def cost(self) -> FullCost:
        """The cost of all edges and chunks. Cutting chunks out and putting them in are copies."""
        once = total_cost([FullCost(), *self.edge_costs])
        cost = FullCost._make(figure * self.chunks for figure in once)
        return cost._replace(copied=cost.copied + self.data_bytes * bool(self.chunking))

    @property
    def seconds(self) -> float:
        return self.cost.seconds(self.options.machine)

    @functools.cached_property
    def received_bytes(self) -> int:
        return busiest_inbox([self])

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """The most that a device may need beyond the source and the target."""
        return scratch_of(self.edges, is_complete=True) + loop_scratch(self.chunking)

    def __str__(self) -> str:
        old, new = self.source, self.result
        start = f"{old.dist_attr}"
        if old.process_mesh != new.process_mesh:
            start += f" on {describe_mesh(old.process_mesh)}"
        chunks = f", in {self.chunks} chunks" if self.chunking else ""
        return (
            f"{old.dtype}{list(old.shape)}: {start} -> {new.dist_attr} "
            f"on {describe_mesh(new.process_mesh)}{chunks}"
        )


def cheapest_route(routes: Iterable[Route | None]) -> Route | None:
    return min(filter(None, routes), key=lambda r: r.cost.score(r.options.machine), default=None)


def scratch_of(edges: Sequence[Edge], is_complete: bool) -> int:
    """Return the scratch of a route's first edges, which are all of them if `is_complete`."""
    last = len(edges) - 1 if is_complete else None
    blocks = (_block_bytes(edge, n == 0, n == last) for n, edge in enumerate(edges))
    return max(blocks, default=0) + sum(map(_small_bytes, edges))


def _small_bytes(edge: Edge) -> int:
    """Return what XLA needs for indices, masks and tuple tables, and to align each buffer.

    None of them depends on the data. So it may work out those of all steps at the start, and they
    add up along a route.
    """
    step, call, is_chunk = edge.step, edge.step.collective, edge.source.geometry.chunking
    is_bare = (step.pack, step.unpack) == (send_block, keep_received) and edge.cost.rounds == 1
    if edge.source == edge.target or (is_bare and not edge.cost.scratch and not is_chunk):
        return 0
    rows = call.collective.rows if call else 0
    buffers = _STEP_BUFFERS + _ROUND_BUFFERS * edge.cost.rounds + _ROW_BUFFERS * rows
    # A message that is padded is written under a mask, which a loop over chunks makes only once.
    masks = step.assembly.mask_bytes if is_chunk and isinstance(step, ExchangeStep) else 0
    return _ALIGNMENT * buffers + index_bytes(edge.source, edge.target) + masks


def _block_bytes(edge: Edge, first: bool, last: bool) -> int:
    """Return what a device holds during a step, beyond its part of the source and the target."""
    source, target = edge.source, edge.target
    before, after = source.block_bytes, target.block_bytes
    if source.geometry.chunking:
        first = last = False
    held = [before * (not first) + after * (not last)]
    # Between meshes, a device that is outside one of them holds a dummy block in its place.
    union = union_mesh(source.process_mesh, target.process_mesh).size
    if union > source.process_mesh.size:
        held.append(before + after * (not last))
    if union > target.process_mesh.size:
        held.append(before * (not first) + after)
    # XLA may pad, or cut padding off, in a pass of its own.
    is_padded = source.geometry.is_padded or target.geometry.is_padded
    padding = max(before, after) if is_padded and edge.cost.scratch else 0
    return edge.cost.scratch + max(held) + padding


def loop_scratch(chunking: Chunking | None) -> int:
    """Return what the loop over chunks needs. Inside it, cells of each width have a loop too."""
    return _LOOP_BYTES * (1 + len(np.unique(chunking.widths))) if chunking else 0


def busiest_inbox(routes: Iterable[Route]) -> int:
    """Return the largest total that any one process receives over `routes`."""
    totals: collections.Counter[int] = collections.Counter()
    for route, count in collections.Counter(routes).items():
        for edge in route.edges:
            sizes = edge.inbox * count * route.chunks
            totals.update(
                dict(zip(links_in(edge.move).mesh.process_ids, sizes.tolist(), strict=True))
            )
    return max(totals.values(), default=0)
