"""The programs of one batch of a transfer, and the actions that run them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array
from jax.sharding import Sharding

from reshard.devices.meshes import storage_sharding
from reshard.layout.mesh import ProcessMesh
from reshard.runtime.actions import (
    ActionList,
    Allocate,
    Buffers,
    Constant,
    View,
    Wait,
)
from reshard.runtime.chunks import put_chunk, take_chunk, zeros
from reshard.runtime.packing import can_pack_apart
from reshard.runtime.wave_programs import ChunkPrograms, LegPrograms, programs_of
from reshard.transfer.batches import BatchPlan
from reshard.transfer.job_plan import JobPlan, is_direct
from reshard.transfer.side_programs import arrival, chunk_departure, departure
from reshard.transfer.sides import Side


class Operands(NamedTuple):
    """The buffers that each job of a batch reads, and where its picks lie in them."""

    actions: ActionList
    reads: Sequence[Sequence[int]]
    starts: tuple[int, ...]

    def starts_on(self, mesh: ProcessMesh) -> Buffers:
        return self.actions.add(Constant(self.starts, mesh), results=1)

    def of(self, sides: dict[int, Side]) -> list[int]:
        """Return the arguments of a `departure`."""
        starts = self.starts_on(next(iter(sides.values())).mesh)
        return [*starts, *(self.reads[job][n] for job, side in sides.items() for n in side.reads)]


class BatchPrograms:
    """The programs that all batches of one plan share, if their results have `shardings`.

    Between separate devices, both sides of the jobs are compiled into the programs that pack and
    unpack. Otherwise each side is a program of its own, with a move like any other between them.
    """

    def __init__(self, batch: BatchPlan, shardings: Sequence[Sharding]) -> None:
        self._batch, plans = batch, batch.plans
        self._zeros = zeros([plan.split.arrival.results[0] for plan in plans], shardings).compiled()
        self._departures = [
            dict(enumerate(turn)) for turn in zip(*(p.split.departures for p in plans), strict=True)
        ]
        self._is_limited = batch.options.max_scratch_bytes is not None
        self._legs: LegPrograms | None = None
        self._stream: ChunkPrograms | None = None
        if plans[0].is_streamed:
            self._stream = _stream(plans[0], shardings[0])
        elif not self._is_limited and len(self._departures) == 1 and can_pack_apart(batch.waves):
            ends = departure(plans, self._departures[0]), arrival(plans, shardings)
            received = [storage_sharding(route.result) for route in batch.routes]
            self._legs = LegPrograms(batch.waves, received, *ends, packs_apart=True)
            return
        self._making = [
            {job: side for job, side in sides.items() if not is_direct(side, plans[job].inputs)}
            for sides in self._departures
        ]
        """For each mesh of the sources, the jobs that do not send their sources as they are."""
        self._makers = [departure(plans, s).compiled() if s else None for s in self._making]
        self._arrival = arrival(plans, shardings).compiled()
        self._moves = [
            (numbers, programs_of(wave, tuple(storage_sharding(r.result) for r in wave.routes)))
            for numbers, wave in ([] if self._stream else batch.waves)
            if wave.routes[0].source != wave.routes[0].target
        ]
        self._views = [
            View(p.target.geometry.storage_shape, s) for p, s in zip(plans, shardings, strict=True)
        ]

    def add_to(self, given: Operands, out: Sequence[int], writes_in_place: bool) -> Buffers:
        actions, plans = given.actions, self._batch.plans
        if self._stream:
            (result,) = actions.add(Allocate(self._zeros), out, 1)
            if not plans[0].chunkwise:
                return self._stream.add_to(actions, (*self._values_to_send(given),), result)
            inputs = (*given.starts_on(self._departures[0][0].mesh), *given.reads[0])
            return self._stream.add_to(actions, inputs, result)
        if self._legs:
            sent = self._legs.send(actions, given.of(self._departures[0]))
            return self._legs.receive(actions, sent, self._arrival_operands(given, out))
        values = self._values_to_send(given)
        for numbers, programs in self._moves:
            moved = programs.add_to(actions, [values[number] for number in numbers])
            if self._is_limited:
                actions.add(Wait(), moved)
            for number, buffer in zip(numbers, moved, strict=True):
                values[number] = buffer
        if not writes_in_place and all(map(_arrives_whole, plans)):
            return tuple(
                actions.add(v, [x], 1)[0] for v, x in zip(self._views, values, strict=True)
            )
        return actions.run(self._arrival, (*values, *self._arrival_operands(given, out)))

    def _values_to_send(self, given: Operands) -> list[int]:
        """Return the source of each route of the batch."""
        values: list[list[int]] = [[] for _ in given.reads]
        for sides, making, program in zip(
            self._departures, self._making, self._makers, strict=True
        ):
            made = iter(given.actions.run(program, given.of(making)) if program else ())
            for job, side in sides.items():
                if job in making:
                    values[job] += itertools.islice(made, len(side.results))
                else:
                    values[job] += [given.reads[job][number] for number in side.reads]
        return [buffer for buffers in values for buffer in buffers]

    def _arrival_operands(self, given: Operands, out: Sequence[int]) -> Buffers:
        pairs = zip(self._batch.plans, given.reads, strict=True)
        reads = [buffers[number] for plan, buffers in pairs for number in plan.arrival_reads]
        memory = given.actions.add(Allocate(self._zeros), out, len(out))
        return (*given.starts_on(self._zeros.mesh), *reads, *memory)


def _stream(plan: JobPlan, sharding: Sharding) -> ChunkPrograms:
    """If the departure cannot work on chunks, they are taken from what it has made whole."""

    def widened(chunk: Array) -> Array:
        for cast in plan.split.arrival.schedule.computes:
            (chunk,) = cast.op.bind(chunk)
        return chunk

    (route,) = plan.routes
    take = chunk_departure(plan) if plan.chunkwise else take_chunk(route)
    return ChunkPrograms(route, take, put_chunk(route, sharding, widened), is_limited=True)


def _arrives_whole(plan: JobPlan) -> bool:
    """Whether what is received is the result, in memory of its own."""
    is_moved = len(plan.routes) == 1 and plan.routes[0].source != plan.routes[0].target
    return is_moved and plan.split.arrival.is_idle
