"""The combiner: which tensors run as one program, and which of their steps share a collective."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from reshard.functions.edges import Edge
from reshard.functions.registry import is_built_in
from reshard.functions.step import links_in
from reshard.hardware.machine import chip_of, copy_rate
from reshard.hardware.options import Options
from reshard.planner.route import SHARING_BYTES, Route
from reshard.utils.buckets import Usage, bucketed
from reshard.utils.caches import cached

DEPARTURE, CROSSING, ARRIVAL = range(3)
"""The legs of a move: on the source's mesh, between meshes, and on the target's."""
_MOST_ALIKE = 50
_LEAST_STACKED = 4
_MAPPED = frozenset({"local", "all_gather", "all_to_all", "ppermute", "psum", "psum_scatter"})


class Stage(NamedTuple):
    """Edges that run as one, each with the number of its tensor in the wave."""

    leg: int
    members: tuple[tuple[int, Edge], ...]


@attrs.frozen(cache_hash=True)
class Wave:
    """Routes between the same two meshes that run together. Equal waves share compiled code."""

    routes: tuple[Route, ...]

    @property
    def scratch_bytes(self) -> int:
        if len(self.routes) == 1:
            return self.routes[0].scratch_bytes
        return sum(map(shared_scratch, self.routes))

    @functools.cached_property
    def is_stacked(self) -> bool:
        """Whether its tensors run as one stack, which on an accelerator saves a kernel for each."""
        return (
            len(self.routes) >= _LEAST_STACKED
            and len({*self.routes}) == 1
            and _stacks(self.routes[0])
        )

    @property
    def seconds(self) -> float:
        """Its modelled time. Tensors that share a step wait for it only once."""
        total = sum(route.seconds for route in self.routes)
        if self.is_stacked:
            launches = 2 * chip_of(self.routes[0].options.machine).launch_seconds
            return total - (len(self.routes) - 1) * self.routes[0].cost.waiting + launches
        return total - sum(e.cost.waiting for stage in self.stages for _, e in stage.members[1:])

    @functools.cached_property
    def stages(self) -> tuple[Stage, ...]:
        stages = []
        for leg in (DEPARTURE, CROSSING, ARRIVAL):
            queues = [
                collections.deque(edge for edge in route.edges if _leg(route, edge) == leg)
                for route in self.routes
            ]
            while any(queues):
                for number, queue in enumerate(queues):
                    while queue and (len(queues) == 1 or _key(queue[0]) is None):
                        stages.append(Stage(leg, ((number, queue.popleft()),)))
                if any(queues):
                    # The longest route goes first, so that its later steps can join the others.
                    key = _key(max(queues, key=_shared_edges)[0])
                    ready = [(n, q) for n, q in enumerate(queues) if q and _key(q[0]) == key]
                    stages.append(Stage(leg, tuple((n, q.popleft()) for n, q in ready)))
        return tuple(stages)

    def stages_of(self, leg: int) -> list[Stage]:
        return [stage for stage in self.stages if stage.leg == leg]

    def communicates_in(self, leg: int) -> bool:
        return any(edge.cost.rounds for stage in self.stages_of(leg) for _, edge in stage.members)


NumberedWaves: TypeAlias = Sequence[tuple[list[int], Wave]]
"""Waves, each with the numbers of its tensors."""


def form_waves(
    routes: Sequence[Route],
    options: Options,
    apart: Container[int] = (),
    in_one_program: bool = False,
) -> Iterator[tuple[list[int], Wave]]:
    """Yield waves that keep to the options' limits, each with the numbers of its routes.

    Args:
        apart: The numbers of routes that each get a wave of their own.
        in_one_program: Whether all waves are traced into one program, as under `spmd`.
    """
    limits = bucket_limits(options)
    for family in itertools.chain.from_iterable(
        _stacks_apart(family, routes) for family in _families(routes, apart)
    ):
        groups = ((numbers, _usage(routes[numbers[0]])) for numbers in family)
        for members in bucketed(groups, limits):
            size = len(members) if in_one_program else _quick_to_compile(members, routes)
            for start in range(0, len(members), size):
                numbers = members[start : start + size]
                yield numbers, Wave(tuple(routes[number] for number in numbers))


@cached(2048)
def _stacks(route: Route) -> bool:
    """Whether equal tensors on this route launch more kernels than it takes to stack them."""
    machine, edges = route.options.machine, route.edges
    if (
        not machine.backend.launches_kernels
        or route.source.process_mesh != route.target.process_mesh
    ):
        return False
    # The ends of a bucket are cut and joined in one kernel, but slices at a device's own place
    # are not. JAX cannot map every collective, nor need a user's code bear it.
    has_slices = any(not e.cost.rounds or e.collective_name == "ppermute" for e in edges)
    can_be_mapped = all(is_built_in(e.function) and e.collective_name in _MAPPED for e in edges)
    is_small = route.data_bytes / copy_rate(machine) < chip_of(machine).launch_seconds
    return has_slices and can_be_mapped and is_small


def _stacks_apart(family: list[list[int]], routes: Sequence[Route]) -> list[list[list[int]]]:
    """Take the groups out of a family that save more time as a stack than in its collectives."""

    def gains(numbers: list[int]) -> bool:
        route = routes[numbers[0]]
        saved = len(numbers) * chip_of(route.options.machine).launch_seconds
        return saved > route.cost.waiting and _stacks(route)

    rest = [numbers for numbers in family if not gains(numbers)]
    return [[numbers] for numbers in family if gains(numbers)] + [rest] * bool(rest)


def _quick_to_compile(members: list[int], routes: Sequence[Route]) -> int:
    """Return how many tensors of a bucket to put into one program, which is then called often.

    Between simulated devices, compiling a tensor's slices takes as long as twenty rounds do. Sums
    stay together, as XLA's own do.
    """
    route, count = routes[members[0]], len(members)
    backend, is_alike = route.options.machine.backend, all(routes[n] is route for n in members)
    if count <= 2 * _MOST_ALIKE or not is_alike or route.source.geometry.partial_axes:
        return count
    if not backend.compiles_each_slice or any(links_in(e.move).spans_hosts for e in route.edges):
        return count
    # A size that leaves no rest needs one program, and any other needs two.
    return min(range(_MOST_ALIKE, _MOST_ALIKE // 2 - 1, -1), key=lambda size: count % size > 0)


def bucket_limits(options: Options) -> dict[str, float]:
    scratch = math.inf if options.max_scratch_bytes is None else options.max_scratch_bytes
    return {"count": options.combine_count, "bytes": options.combine_bytes, "scratch": scratch}


def shared_collectives(route: Route) -> frozenset[Hashable]:
    """Return a key for each collective of a route that other routes may share."""
    return frozenset(_loads(route)) - {"local"}


def _usage(route: Route) -> Usage:
    usage: dict[tuple[str, Hashable], int] = {("scratch", None): shared_scratch(route)}
    for key, size in _loads(route).items():
        usage |= {("count", key): 1, ("bytes", key): size}
    return usage


def _families(routes: Sequence[Route], apart: Container[int]) -> list[list[list[int]]]:
    """Group the routes that could share a collective, directly or through others.

    In a family, equal routes form a group, so that the waves of a model's layers come out equal.
    """
    alike: dict[Route, list[int]] = collections.defaultdict(list)
    alone: list[list[list[int]]] = []
    for number, route in enumerate(routes):
        if number in apart:
            alone.append([[number]])
        else:
            alike[route].append(number)
    families: list[tuple[set[Hashable], list[list[int]]]] = []
    for route, numbers in alike.items():
        meshes = route.source.process_mesh, route.target.process_mesh
        keys: set[Hashable] = {(meshes, key) for key in _loads(route)}
        if not keys:
            alone += [[[number]] for number in numbers]
            continue
        related = [family for family in families if family[0] & keys]
        families = [family for family in families if not family[0] & keys]
        earlier = [group for _, groups in related for group in groups]
        families.append((keys.union(*(other for other, _ in related)), earlier + [numbers]))
    return [members for _, members in families] + alone


@cached(2048)
def _loads(route: Route) -> dict[Hashable, int]:
    """Return the result bytes that a route adds to each kind of bucket."""
    if (
        route.source == route.target
        or 0 in route.source.shape
        or route.chunking
        or not route.options.combine_count
    ):
        return {}
    if not route.cost.rounds:
        # Small local steps share a program too, which saves a dispatch for each.
        size = route.target.block_bytes
        return {"local": size} if size <= route.options.combine_bytes else {}
    loads: collections.Counter[Hashable] = collections.Counter()
    for edge in route.edges:
        if (key := _key(edge)) is not None:
            loads[key] += edge.target.block_bytes
    return dict(loads)


@cached(4096)
def _key(edge: Edge) -> Hashable | None:
    """Return what edges must agree on to share a collective, or None if this one cannot."""
    call, is_small = (
        edge.step.collective,
        edge.target.block_bytes <= edge.move.options.combine_bytes,
    )
    if not (call and call.collective.can_be_shared and edge.cost.rounds and is_small):
        return None
    return call.collective, edge.source.dtype, edge.step.as_bits


def _shared_edges(queue: Sequence[Edge]) -> int:
    return sum(_key(edge) is not None for edge in queue)


def shared_scratch(route: Route) -> int:
    """Return a route's scratch in a wave, where payloads and results are copied into buckets."""
    edges = [edge for edge in route.edges if edge.cost.rounds]
    copies = (e.source.block_bytes + e.target.block_bytes + e.cost.received for e in edges)
    return route.scratch_bytes + max(copies, default=0) + SHARING_BYTES * len(edges)


def _leg(route: Route, edge: Edge) -> int:
    if edge.source.process_mesh != edge.target.process_mesh:
        return CROSSING
    return DEPARTURE if edge.source.process_mesh == route.source.process_mesh else ARRIVAL
