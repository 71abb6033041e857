"""Any layout to any other, on one mesh or two: each device is sent just what it lacks."""

from __future__ import annotations

import math
from collections.abc import Iterator

import attrs

from reshard.functions.assembly import Assembly
from reshard.functions.base import Described, ReshardFunction, change_of, specs_of
from reshard.functions.delivery import cheapest_delivery
from reshard.functions.step import Move, Step, links_in
from reshard.functions.suggestions import finer_layouts, idle_axes, pending_axes
from reshard.hardware.machine import wants_fewest_bytes
from reshard.layout.changes import with_placement
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.messages import count_parts
from reshard.layout.spec import TensorSpec, with_layout

MAX_MESSAGES = 1 << 21
MAX_SENDERS = 32


@attrs.frozen(eq=False)
class ExchangeStep(Step):
    """A step whose two ends can also run apart, each on its own mesh."""

    assembly: Assembly = attrs.field(kw_only=True)


class ExchangeReshardFunction(ReshardFunction):
    """Cuts the tensor along both layouts' borders and sends the parts in `ppermute` rounds.

    Partial terms travel separately, so both layouts need the same terms.
    """

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        source, target = specs_of(tensor, dist_attr)
        same_terms = _terms(source) == _terms(target) and change_of(source, dist_attr).keeps_terms
        return same_terms and count_parts(source, target)[1] <= MAX_MESSAGES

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
        arrival = with_layout(spec, with_placement(goal, fresh))
        copies = [axis for axis in idle_axes(arrival) if axis not in fresh]
        yield arrival.dist_attr
        for axes in (fresh, fresh + copies, *([[a] for a in copies] if elsewhere else ())):
            yield from finer_layouts(arrival, spec, axes)
        # Or an all-to-all along the last axis, which is the likeliest to stay inside a host. Each
        # device of that host then hears from only a share of the senders.
        last = goal.process_mesh.ndim - 1
        if elsewhere and any(axes[-1:] == (last,) for axes in arrival.geometry.dim_axes):
            lifted = with_layout(spec, with_placement(arrival.dist_attr, [last]))
            yield from finer_layouts(lifted, spec, [last])

    def least_rounds(self, move: Move) -> float:
        senders, machine = count_parts(move.source, move.target)[0], move.options.machine
        on_one_mesh = move.source.process_mesh == move.target.process_mesh
        if senders > MAX_SENDERS and on_one_mesh and not wants_fewest_bytes(machine):
            return math.inf  # Rounds are unrolled, so leave such a move to the collectives.
        return min(senders - 1, 1) if machine.ragged_all_to_all else senders - 1

    def step(self, move: Move) -> Step:
        delivery = cheapest_delivery(move.source, move.target, links_in(move))
        assembly = Assembly(move.source, move.target, delivery)
        copied, scratch = assembly.memory_work()
        code = assembly.pack, assembly.unpack
        return ExchangeStep(delivery.call, *code, copied, scratch, as_bits=True, assembly=assembly)


def _terms(spec: TensorSpec) -> tuple[object, int]:
    return spec.geometry.reduce_type, spec.geometry.terms
