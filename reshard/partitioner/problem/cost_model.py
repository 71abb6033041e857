"""What a move costs, by a closed form. Only the moves that are chosen are ever planned."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from reshard.collectives.cost import FullCost
from reshard.collectives.group import Group
from reshard.collectives.traffic import InGroups, Pattern
from reshard.functions.step import Move
from reshard.hardware.links import Links, links_of
from reshard.hardware.machine import Machine, copy_rate, wants_fewest_bytes
from reshard.hardware.options import Options
from reshard.layout.changes import change_between
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.planner.memory import ScratchLimitError
from reshard.planner.routing import context, route_of
from reshard.rules.rule import OpCollective
from reshard.utils.caches import cached

PER_SECOND = 10**12
"""Prices are whole numbers, so that equal sums are equal in any order and on every host."""
_LAST_RESORT = 100 * PER_SECOND
_WORK_AT_LATENCY_0 = 1 / 64
"""Where the fewest bytes win, computing counts this little."""


@cached(8192)
def only_narrows(source: TensorSpec, target: TensorSpec) -> bool:
    """Whether each device gets its new block by keeping a part, or nothing, of its old one."""
    change = change_between(source, target)
    return not change.joined_axes and not change.reduced


@cached(1 << 16)
def calls_between(source: TensorSpec, target: TensorSpec) -> tuple[OpCollective, ...]:
    """Return the textbook collectives of a move, which cost about what its plan will."""
    return tuple(call for call in _calls(source, target) if call.received_bytes)


def _calls(source: TensorSpec, target: TensorSpec) -> Iterator[OpCollective]:
    change, old, new = change_between(source, target), source.geometry, target.geometry
    # Two spellings may cut a dim into the same pieces.
    joined = [
        axis
        for dim, axes in enumerate(change.joined)
        if old.dim_axes[dim] != new.dim_axes[dim] or old.cuts[dim].pieces != new.cuts[dim].pieces
        for axis in axes
    ]
    sliced = [axis for axis in change.split_axes if axis in old.replicated_axes]
    size = source.block_bytes / old.count(sliced)

    def received(name: str, axes: list[int], share: float) -> OpCollective:
        return OpCollective(name, tuple(axes), math.ceil(size * share * (1 - 1 / old.count(axes))))

    scattered = [axis for axis in change.reduced if axis in change.split_axes]
    yield received("psum_scatter", scattered, 1)
    size /= old.count(scattered)
    yield received("psum", [axis for axis in change.reduced if axis not in scattered], 2)
    # A device that is to hold a term pads its own block, and needs no other.
    joined = [axis for axis in joined if axis not in change.deferred]
    gathered = [axis for axis in joined if axis not in change.split_axes]
    yield received("all_to_all", [axis for axis in joined if axis not in gathered], 1)
    yield received("all_gather", gathered, old.count(gathered))


def _copied_bytes(source: TensorSpec, target: TensorSpec) -> float:
    """Return what a device copies for a move, apart from what its collectives write."""
    change = change_between(source, target)
    if change.deferred:
        return target.block_bytes
    if not calls_between(source, target):
        # A slice fuses with its reader. It costs only so much that none is made in vain.
        return target.block_bytes / 256
    # A collective takes and gives rows, so a cut in any later dim has the block rearranged.
    packed = source.block_bytes if any(change.split[1:]) else 0
    return packed + (target.block_bytes if any(change.joined[1:]) else 0)


def seconds_of(call: OpCollective, mesh: ProcessMesh, machine: Machine) -> float:
    """Return the time of a collective each time that it runs."""
    cost = _cost_of(call.collective, call.axes, call.received_bytes, links_of(mesh, machine))
    return cost.waiting + cost.sending


_PATTERNS = {"all_to_all": Pattern.DIRECT, "ppermute": Pattern.SHIFT}


@cached(1 << 14)
def _cost_of(collective: str, axes: tuple[int, ...], received: int, links: Links) -> FullCost:
    group, pattern = _group(links.mesh, axes), _PATTERNS.get(collective, Pattern.ROUTED)
    if group.size == 1:
        return FullCost()
    return InGroups(group, received, pattern, is_all_reduce=collective == "psum").cost(links)


_group = cached(256)(Group)


def last_resort(price: float) -> float:
    """Return the price of a move that is to be made only if there is no other way."""
    return _LAST_RESORT + 1000 * price


class CostModel:
    """The prices of moves, collectives and work on one machine."""

    def __init__(self, options: Options) -> None:
        self.options, self._machine = options, options.machine
        self._of_move = functools.cache(self._price_of_move)

    def __call__(self, source: TensorSpec, target: TensorSpec) -> float:
        return 0 if source is target else self._of_move(source, target)

    def of_call(self, call: OpCollective, mesh: ProcessMesh) -> float:
        machine = self._machine
        cost = _cost_of(call.collective, call.axes, call.received_bytes, links_of(mesh, machine))
        counted = cost.received / machine.topology.bandwidth + cost.sending_inter_host
        sending = counted if wants_fewest_bytes(machine) else cost.sending
        return round((cost.waiting + sending) * call.repeats * PER_SECOND)

    def of_work(self, seconds: float) -> float:
        weight = _WORK_AT_LATENCY_0 if wants_fewest_bytes(self._machine) else 1
        return round(seconds * weight * PER_SECOND)

    def _price_of_move(self, source: TensorSpec, target: TensorSpec) -> float:
        if source == target:
            return 0
        calls = calls_between(source, target)
        price = sum(self.of_call(call, source.process_mesh) for call in calls)
        price += 1 + self.of_work(_copied_bytes(source, target) / copy_rate(self._machine))
        return price if self._is_within_limit(source, target) else last_resort(last_resort(price))

    def _is_within_limit(self, source: TensorSpec, target: TensorSpec) -> bool:
        """Only the planner knows whether a move can keep to `max_scratch_bytes`."""
        limit = self.options.max_scratch_bytes
        if limit is None or only_narrows(source, target):
            return True
        try:
            if limit < 4 * (source.block_bytes + target.block_bytes):
                route_of(Move(source, target, self.options), context())
        except ScratchLimitError:
            return False
        return True
