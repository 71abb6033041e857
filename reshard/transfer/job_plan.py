"""`JobPlan`: how all jobs with one template and the same layouts run, whole or in chunks."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from reshard.functions.step import Move
from reshard.hardware.options import Options
from reshard.ir.graph import Graph
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec
from reshard.planner.memory import ScratchLimitError, in_ever_more_chunks
from reshard.planner.route import Route
from reshard.planner.routing import PlanContext, route_of, routes_of
from reshard.rules.slicing import with_length
from reshard.transfer.sides import Side, Split, Splitter


class Input(NamedTuple):
    """What a job reads, as far as it is the same for all jobs of one plan.

    Attributes:
        part: The spec of the storage on the devices that hold what is picked.
    """

    part: TensorSpec
    picked_dims: tuple[int, ...] = ()

    @property
    def spec(self) -> TensorSpec:
        shape = [1 if dim in self.picked_dims else n for dim, n in enumerate(self.part.shape)]
        return TensorSpec(shape, self.part.dtype, self.part.dist_attr)


class Chunkwise(NamedTuple):
    """A departure for one chunk, and the dim of each input from which that chunk is taken."""

    side: Side
    dims: Sequence[int | None]


@attrs.frozen(eq=False)
class JobPlan:
    """How a job runs.

    Attributes:
        routes: One for each crossing of the split.
        held_bytes: What a device holds while those run, beyond the sources and the result.
        is_streamed: Whether its one value is sent and put in place chunk by chunk.
        chunkwise: How it is made chunk by chunk too, if it is.
    """

    inputs: tuple[Input, ...]
    target: TensorSpec
    split: Split
    routes: tuple[Route, ...]
    held_bytes: int
    is_streamed: bool = False
    chunkwise: Chunkwise | None = None

    @property
    def arrival_reads(self) -> list[int]:
        """The inputs that lie on the target's mesh already, and are read there."""
        return [number for number in self.split.arrival.reads if number < len(self.inputs)]

    @property
    def scratch_bytes(self) -> int:
        return self.held_bytes + max((route.scratch_bytes for route in self.routes), default=0)


def plan_job(
    graph: Graph,
    inputs: tuple[Input, ...],
    target: TensorSpec,
    fetched: int,
    options: Options,
    now: PlanContext,
) -> JobPlan:
    """Return the way that sends the fewest bytes or, if that takes too much memory, a stream.

    Args:
        fetched: The bytes of offloaded arrays that must visit a device meanwhile.
    """
    splitter = Splitter(graph, [one.spec for one in inputs], target, options)
    split, limit = splitter.cheapest(), options.max_scratch_bytes
    needs = [(side.mesh, _departure_bytes(side, inputs)) for side in split.departures]
    received = sum(spec.block_bytes for _, spec in split.crossings)
    needs.append((target.process_mesh, received + _own_bytes(split.arrival, inputs)))
    held = fetched + busiest_device(needs)
    room = None if limit is None else max(limit - held, 0)
    try:
        names, for_moves = (
            [""] * len(split.crossings),
            attrs.evolve(options, max_scratch_bytes=room),
        )
        plan = JobPlan(
            inputs, target, split, (*routes_of(names, split.crossings, for_moves, now),), held
        )
        if limit is None or plan.scratch_bytes <= limit:
            return plan
        least = plan.scratch_bytes
    except ScratchLimitError as error:
        least = held + error.least
    assert limit is not None
    streams = [*_streams(splitter, graph, inputs, fetched, limit, now)]
    if fitting := [plan for plan in streams if plan.scratch_bytes <= limit]:
        return min(fitting, key=lambda plan: plan.routes[0].cost.score(options.machine))
    raise ScratchLimitError("a tensor", limit, min([least, *(k.scratch_bytes for k in streams)]))


def _streams(
    splitter: Splitter,
    graph: Graph,
    inputs: tuple[Input, ...],
    fetched: int,
    limit: int,
    now: PlanContext,
) -> Iterator[JobPlan]:
    """Yield, for each dim, the stream of the fewest chunks within `limit`, or else of the most."""
    if (split := splitter.sending_one()) is None:
        return
    (departure,), target = split.departures, splitter.target
    whole = route_of(Move(*split.crossings[0], splitter.options), now)
    if not whole.edges:
        return
    block_bytes = max(whole.source.block_bytes, whole.target.block_bytes)
    for routes in in_ever_more_chunks(whole, block_bytes, limit):
        plan = None
        for route in routes:
            assert route.chunking
            chunkwise = _chunkwise(graph, inputs, route, splitter)
            if chunkwise:
                making = chunkwise.side.scratch_bytes + sum(
                    s.block_bytes for s in chunkwise.side.inputs
                )
            else:
                making = _departure_bytes(departure, inputs)
            leaving, coming = (
                route.of_one_chunk.source.block_bytes,
                route.of_one_chunk.target.block_bytes,
            )
            cast = coming * target.dtype.itemsize // route.target.dtype.itemsize
            needs = [
                (departure.mesh, making + 2 * leaving),
                (target.process_mesh, coming + 2 * cast),
            ]
            plan = JobPlan(
                inputs, target, split, (route,), fetched + busiest_device(needs), True, chunkwise
            )
            if plan.scratch_bytes <= limit:
                break
        if plan:
            yield plan


def _chunkwise(
    graph: Graph, inputs: Sequence[Input], route: Route, whole: Splitter
) -> Chunkwise | None:
    """Return the departure of one chunk, if that needs only a chunk of each input.

    It is planned for a stand-in: a tensor whose blocks have the shape of a chunk's.
    """
    assert route.chunking
    dim, geometry = route.chunking.dim, route.source.geometry
    length = route.of_one_chunk.source.block_shape[dim] * geometry.cuts[dim].count
    if (found := with_length(graph, dim, length)) is None:
        return None
    (shorter, dims), specs = found, []
    for one, at in zip(inputs, dims, strict=True):
        own = one.spec.geometry
        if at is not None and (
            at in one.picked_dims
            or _long_axes(one.spec, at) != _long_axes(route.source, dim)
            or own.cuts[at].pieces != geometry.cuts[dim].pieces
        ):
            return None
        specs.append(one.spec if at is None else _stand_in(one.spec, at, length))
    split = Splitter(
        shorter, specs, _stand_in(whole.target, dim, length), whole.options
    ).sending_one()
    if split is None or split.crossings[0][0] != _stand_in(route.source, dim, length):
        return None
    return Chunkwise(split.departures[0], dims)


def _long_axes(spec: TensorSpec, dim: int) -> list[int]:
    return [axis for axis in spec.geometry.dim_axes[dim] if spec.process_mesh.shape[axis] > 1]


def _stand_in(spec: TensorSpec, dim: int, length: int) -> TensorSpec:
    placements = [
        Shard(dim, shard_order=p.shard_order) if isinstance(p, Shard) and p.dim == dim else p
        for p in spec.placements
    ]
    shape = (*spec.shape[:dim], length, *spec.shape[dim + 1 :])
    return TensorSpec(shape, spec.dtype, TensorDistAttr(spec.process_mesh, placements))


def is_direct(side: Side, inputs: Sequence[Input]) -> bool:
    """Whether a departure sends sources just as they are, and so needs no program."""
    return side.is_idle and not any(inputs[number].picked_dims for number in side.reads)


def _departure_bytes(side: Side, inputs: Sequence[Input]) -> int:
    if is_direct(side, inputs):
        return 0
    return _own_bytes(side, inputs) + sum(spec.block_bytes for spec in side.results)


def _own_bytes(side: Side, inputs: Sequence[Input]) -> int:
    """Return what a side needs besides its results: what it picks, and what it makes on the way."""
    read = [inputs[number] for number in side.reads if number < len(inputs)]
    picked = sum(one.spec.block_bytes for one in read if one.picked_dims)
    return side.scratch_bytes + (0 if side.is_idle else picked)


def busiest_device(needs: Iterable[tuple[ProcessMesh, int]]) -> int:
    """Return the most that one device needs, given what all devices of some meshes do."""
    totals: collections.Counter[int] = collections.Counter()
    for mesh, size in needs:
        totals.update(dict.fromkeys(mesh.process_ids, size))
    return max(totals.values(), default=0)
