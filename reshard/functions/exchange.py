"""Any layout to any other, on one mesh or two: each device is sent just what it lacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np
from jax import Array

from reshard.collectives.base import Collective
from reshard.collectives.group import whole_mesh
from reshard.collectives.moves import Permutes
from reshard.drawing.model import Pairs
from reshard.functions.assembly import Assembly, is_tiled
from reshard.functions.base import Described, specs_of
from reshard.functions.cost import FullCost
from reshard.functions.routing import Routing, route
from reshard.functions.staged import Move, StagedFunction, Work
from reshard.functions.suggestions import finer_layouts, pending_axes
from reshard.layout.bound import lower_bound
from reshard.layout.changes import Change, change_between, with_placement
from reshard.layout.cuts import Cut, Ints, cells
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.messages import count_messages
from reshard.layout.spec import TensorSpec, with_layout

MAX_MESSAGES = 1 << 21
MAX_SENDERS = 32


class ExchangeReshardFunction(StagedFunction):
    """Cuts the tensor along both layouts' borders and sends the cells in `ppermute` rounds.

    Partial terms travel separately, so both layouts need the same terms.
    """

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        source, target = specs_of(tensor, dist_attr)
        if source.process_mesh == target.process_mesh:
            same_terms = self._makes(change_between(source, target), source)
        else:
            same_terms = _terms(source) == _terms(target)
        return same_terms and count_messages(source, target)[1] <= MAX_MESSAGES

    def _makes(self, change: Change, source: TensorSpec) -> bool:
        return change.keeps_terms

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterator[TensorDistAttr]:
        yield goal
        elsewhere = goal.process_mesh != spec.process_mesh
        if elsewhere and _terms(spec) == _terms(with_layout(spec, goal)):
            fresh = []
        elif pending_axes(spec, goal):
            return
        else:
            fresh = [
                a for a in goal.partial_status if elsewhere or a not in spec.geometry.partial_axes
            ]
        # The last step can be a local change to Partial, and the one before it a gather: both
        # leave the exchange less to carry.
        landing = with_layout(spec, with_placement(goal, fresh))
        copies = [axis for axis in landing.geometry.replicated_axes if axis not in fresh]
        yield landing.dist_attr
        for axes in (fresh, fresh + copies, *([[a] for a in copies] if elsewhere else ())):
            yield from finer_layouts(landing, spec, axes)

    def _collective(self, move: Move) -> Collective | None:
        routing = _routing(move)
        return Permutes(whole_mesh(routing.mesh), routing.pairs) if routing.batches else None

    def _pack(self, block: Array, move: Move) -> list[Array]:
        assembly = _assembly(move.source, move.target, _routing(move))
        return [assembly.outgoing(block, batch) for batch in assembly.routing.rounds]

    def _unpack(self, received: list[Array], block: Array, move: Move) -> Array:
        return _assembly(move.source, move.target, _routing(move)).assembled(block, received)

    def _work(self, move: Move) -> Work:
        source, target, routing = move.source, move.target, _routing(move)
        sizes = [
            (b.rounds * math.prod(b.shape) * source.dtype.itemsize, b) for b in routing.batches
        ]
        incoming = sum(size for size, _ in sizes)
        sliced = sum(size for size, batch in sizes if batch.shape != source.block_shape)
        if routing.lands_whole:
            return Work(sliced, sliced)
        # Parts that meet along several dims are joined one dim at a time.
        joins = sum(map(_is_stitched, source.geometry.cuts, target.geometry.cuts))
        nested = target.block_bytes * max(
            joins - 1 + any(c.is_padded for c in target.geometry.cuts), 0
        )
        # XLA copies a block that is written in place and then reshaped, or that a branch hands on.
        if is_tiled(source, target, routing):
            again = bool(target.geometry.partial_axes) or bool(target.geometry.chunking)
        else:
            again = source.block_shape == target.block_shape and any(
                cut.is_padded for cut in target.geometry.cuts
            )
        held = sliced + incoming + nested + again * target.block_bytes
        return Work(sliced + target.block_bytes, held)

    def _cost(self, move: Move) -> FullCost:
        routing, work = _routing(move), self._work(move)
        senders, receivers = routing.messages.sender, routing.messages.receiver
        return FullCost(
            sum(batch.rounds for batch in routing.batches),
            int(routing.per_process(receivers, routing.sizes).max()),
            work.scratch,
            sent_bytes=int(routing.per_process(senders, routing.sizes).max()),
            host_bytes=int(routing.per_process(receivers, routing.sizes * routing.far).max()),
            copied_bytes=work.copied,
            total_bytes=int(routing.sizes.sum()),
            crowd=routing.mesh.size,
        )

    def _is_practical(self, move: Move) -> bool:
        # Every round is written out in the program, and on one mesh collectives lead there too.
        optional = move.source.process_mesh == move.target.process_mesh
        senders = count_messages(move.source, move.target)[0]
        return senders <= MAX_SENDERS or not (optional and move.options.topology.latency)

    def _estimate(self, move: Move) -> FullCost:
        bound, parts = (
            lower_bound(move.source, move.target),
            count_messages(move.source, move.target)[0],
        )
        rounds = max(parts - 1, bool(bound.busiest))
        copied = move.target.block_bytes if parts > 1 else 0
        crowd = move.source.process_mesh.size
        return FullCost(
            rounds, bound.busiest, copied_bytes=copied, total_bytes=bound.total, crowd=crowd
        )

    def _describe(self, move: Move) -> tuple[str, tuple[str, ...]]:
        routing = _routing(move)
        return "ppermute" if routing.batches else "local", routing.mesh.dim_names

    def _inbox(self, move: Move, received: int) -> tuple[Ints, int]:
        routing = _routing(move)
        inbox = routing.per_process(routing.messages.receiver, routing.sizes)
        return inbox, int((routing.sizes * routing.far).sum())

    def _traffic(self, move: Move, received: int) -> Pairs:
        routing = _routing(move)
        messages, remote = routing.messages, routing.remote
        ids = routing.mesh.mesh.ravel()
        return Pairs(ids[messages.sender[remote]], ids[messages.receiver[remote]], routing.sizes)


_assembly = functools.lru_cache(maxsize=8)(Assembly)


def _routing(move: Move) -> Routing:
    return route(move.source, move.target, move.options.topology)


def _terms(spec: TensorSpec) -> tuple[object, int]:
    return spec.geometry.reduce_type, spec.geometry.terms


def _is_stitched(source: Cut, target: Cut) -> bool:
    return bool(np.any(cells(source, target).target_offset))
