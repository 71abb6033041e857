"""The order of a graph's ops and moves, in which small moves combine and little is held."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence

from reshard.hardware.machine import copy_rate, wants_fewest_bytes
from reshard.hardware.options import Options
from reshard.layout.spec import TensorSpec
from reshard.partitioner.problem.cost_model import only_narrows
from reshard.partitioner.schedule.steps import Compute, ScheduledMove, ScheduleStep, communicates
from reshard.planner.plan import plan_move
from reshard.planner.waves import shared_collectives
from reshard.utils.caches import cached


def ordered(
    computes: Sequence[Compute], moves: Sequence[ScheduledMove], options: Options
) -> Iterator[ScheduleStep]:
    """Yield ops, and moves that run together.

    A collective waits for companions until nothing else can run. But sums that wait hold their
    terms, so they run as soon as there are enough to fill a collective.
    """
    nodes: list[Compute | ScheduledMove] = [*computes, *moves]
    writers = {copy: n for n, node in enumerate(nodes) for copy in node.writes}
    waits = [{writers[copy] for copy in node.reads if copy in writers} for node in nodes]
    followers = collections.defaultdict(list)
    for number, before in enumerate(waits):
        for other in before:
            followers[other].append(number)
    ready: list[tuple[int, int]] = []
    held: dict[int, ScheduledMove] = {}
    sums: dict[int, ScheduledMove] = {}
    room = options.combine_bytes

    def release(number: int) -> None:
        nonlocal room
        node = nodes[number]
        if isinstance(node, Compute):
            heapq.heappush(ready, (number, number))
        elif only_narrows(node.source, node.target) or not communicates(node.plan(options)):
            heapq.heappush(ready, (node.need, number))
        elif not node.source.geometry.partial_axes:
            held[number] = node
        else:
            held[number] = sums[number] = node
            is_alone = not _shareable(node.source, node.target, options)
            room -= options.combine_bytes if is_alone else node.source.block_bytes

    for number in (n for n, before in enumerate(waits) if not before):
        release(number)
    while ready or held:
        if ready and (room > 0 or not sums):
            done = [heapq.heappop(ready)[1]]
            node = nodes[done[0]]
            yield node if isinstance(node, Compute) else [node]
        else:
            if ready:
                first = max(sums, key=lambda number: sums[number].source.block_bytes)
            else:
                first = _most_urgent(held, sums, options)
            done = _with_companions(first, held, options)
            yield [held.pop(number) for number in done]
            sums = {number: move for number, move in sums.items() if number in held}
            room = options.combine_bytes - sum(move.source.block_bytes for move in sums.values())
        for number in done:
            for follower in followers[number]:
                waits[follower].remove(number)
                if not waits[follower]:
                    release(follower)


def _most_urgent(held: Mapping[int, ScheduledMove], sums: Container[int], options: Options) -> int:
    """Return the move that is needed first. A sum lets small moves pass, to gain companions."""
    first, *others = sorted(held, key=lambda number: held[number].need)
    small = (
        n for n in others if n not in sums and _shareable(held[n].source, held[n].target, options)
    )
    return next(small, first) if first in sums else first


def _with_companions(first: int, held: Mapping[int, ScheduledMove], options: Options) -> list[int]:
    """Return a move, and those that fit into its collective."""
    found, room = [first], options.combine_bytes - held[first].target.block_bytes
    if shared := _shareable(held[first].source, held[first].target, options):
        for number, move in sorted(held.items(), key=lambda item: item[1].need):
            is_fit = number != first and move.target.block_bytes <= room
            if is_fit and _shareable(move.source, move.target, options) & shared:
                found.append(number)
                room -= move.target.block_bytes
    return found


@cached(4096)
def _shareable(source: TensorSpec, target: TensorSpec, options: Options) -> frozenset[Hashable]:
    """Return the collectives of a move that others may share."""
    if not _can_share(source, target, options):
        return frozenset()
    return shared_collectives(plan_move(source, target, options).route)


def _can_share(source: TensorSpec, target: TensorSpec, options: Options) -> bool:
    """Whether a move is worth packing into one collective with others."""
    machine, old, new = options.machine, source.geometry, target.geometry
    if not options.combine_count or target.block_bytes > options.combine_bytes:
        return False
    # A large gather or scatter goes alone: packing it row by row costs more than a round.
    is_all_reduce = bool(old.partial_axes) and old.chains == new.chains
    copying = (source.block_bytes + target.block_bytes) / copy_rate(machine)
    return is_all_reduce or wants_fewest_bytes(machine) or copying <= machine.topology.latency
