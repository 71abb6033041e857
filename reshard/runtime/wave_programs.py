"""The programs of a wave, and the actions that run them: whole, or chunk by chunk."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence

import jax
from jax import Array
from jax.sharding import Sharding

from reshard.devices.arrays import empty_storage, with_sharding
from reshard.devices.meshes import local_devices, storage_sharding
from reshard.devices.programs import launcher, outside_set_mesh, per_device
from reshard.functions.registry import is_built_in
from reshard.functions.step import links_in
from reshard.planner.route import Route
from reshard.planner.waves import NumberedWaves, Wave
from reshard.runtime.actions import (
    ActionList,
    Buffers,
    Constant,
    Finish,
    Receive,
    Send,
    View,
    Wait,
)
from reshard.runtime.chunks import put_chunk, take_chunk, zeros
from reshard.runtime.legs import as_shards, legs_of
from reshard.runtime.packing import can_pack_apart, packing_legs
from reshard.runtime.per_device import for_each_chunk, run_edges, run_wave
from reshard.runtime.program import ArrayFunction, Computation, Program, fused

LEAST_PACKED_BYTES = 1 << 20
"""For less than this on a device, packing apart saves less time than its further programs take."""


class OneProgram:
    """A wave that stays on one list of devices. Its program can also be a part of a trace."""

    def __init__(self, wave: Wave, shardings: Sequence[Sharding]) -> None:
        route, pairs = wave.routes[0], [*zip(wave.routes, shardings, strict=True)]
        mesh = route.source.process_mesh

        def without_elements(*_: Array) -> list[Array]:
            return [with_sharding(empty_storage(one.target), sharding) for one, sharding in pairs]

        call: ArrayFunction = without_elements
        if 0 not in route.source.shape and local_devices(mesh):
            call = launcher(jax.jit(_in_one_program(wave), out_shardings=tuple(shardings)), mesh)
        self.program = Program("move", mesh, call, len(shardings))

    def add_to(self, actions: ActionList, sources: Iterable[int]) -> Buffers:
        return actions.run(self.program, sources)


class LegPrograms:
    """Waves that run as a program on the source's mesh, one that sends, and one on the target's.

    Args:
        shardings: Those of the targets' storage.
        before: Makes the sources. It is compiled into the first program.
        after: Takes the targets, and then further arguments. It is compiled into the last program.
        packs_apart: Whether to use the legs of `packing`, which several waves must.
        is_limited: Whether memory is limited, so that a send must end before the next one starts.
    """

    def __init__(
        self,
        waves: NumberedWaves,
        shardings: Sequence[Sharding],
        before: Computation | None = None,
        after: Computation | None = None,
        *,
        packs_apart: bool = False,
        is_limited: bool = False,
    ) -> None:
        routes = {n: route for ns, wave in waves for n, route in zip(ns, wave.routes, strict=True)}
        self._views = [
            View(routes[n].result.geometry.storage_shape, shardings[n]) for n in sorted(routes)
        ]
        route, wave = routes[0], waves[0][1]
        self._receivers, self._has_after = route.target.process_mesh, after is not None
        self._is_local = not crosses_devices(route)
        if self._is_local:
            self._send, depart, unpack, arrive = (
                OneProgram(wave, shardings).program,
                None,
                None,
                None,
            )
        else:
            depart, send, unpack, arrive = packing_legs(waves) if packs_apart else legs_of(wave)
            self._send = send.compiled()
        self._arrives = arrive is not None
        parts = (
            fused(before, depart),
            unpack,
            fused(arrive, after, len(routes) if unpack else self._send.result_count),
        )
        self._first, self._unpack, self._last = (part and part.compiled() for part in parts)
        # A host that only sends has no result to wait for, and could run far ahead of the links.
        self._waits = not self._is_local and (is_limited or not local_devices(self._receivers))

    def add_to(self, actions: ActionList, sources: Iterable[int]) -> Buffers:
        return self.receive(actions, self.send(actions, sources))

    def send(self, actions: ActionList, inputs: Iterable[int]) -> Buffers:
        inputs = actions.run(self._first, inputs) if self._first else inputs
        if self._is_local:
            return actions.run(self._send, inputs)
        sent = actions.add(Send(self._send), inputs, self._send.result_count)
        if self._waits:
            actions.add(Wait(), sent)
        return sent

    def receive(self, actions: ActionList, buffers: Buffers, further: Buffers = ()) -> Buffers:
        """Return the targets, or what `after` makes of them and of its `further` arguments."""
        if self._unpack or self._arrives:
            buffers = actions.add(Receive(self._receivers), buffers, len(buffers))
        if self._unpack:
            buffers = actions.run(self._unpack, buffers)
        if not self._arrives and not self._is_local:
            buffers = self._as_storage(actions, buffers)
        if not self._last:
            return buffers
        results = actions.run(self._last, (*buffers, *further))
        return results if self._has_after else self._as_storage(actions, results)

    def _as_storage(self, actions: ActionList, buffers: Buffers) -> Buffers:
        pairs = zip(self._views, buffers, strict=True)
        return tuple(actions.add(view, [buffer], 1)[0] for view, buffer in pairs)


class ChunkPrograms:
    """A route that runs chunk by chunk, as a loop of actions.

    Args:
        take: Makes a chunk, of its number and the loop's inputs.
        put: Writes a chunk into the result, as `put_chunk` does.
    """

    def __init__(self, route: Route, take: Computation, put: Computation, is_limited: bool) -> None:
        self._route, self._is_limited, chunk = route, is_limited, route.of_one_chunk
        waves, shardings = [([0], Wave((chunk,)))], [storage_sharding(chunk.target)]
        self._legs = LegPrograms(
            waves,
            shardings,
            take,
            put,
            packs_apart=not is_limited and _is_worth_packing_apart(waves),
            is_limited=is_limited,
        )

    def add_to(self, actions: ActionList, inputs: Buffers, result: int, size: int = 0) -> Buffers:
        """Return `result` with all chunks written into it, and report `size` bytes on the way."""
        route, results = self._route, (result,)
        for number in range(route.chunks):
            at_source = actions.add(Constant(number, route.source.process_mesh), results=1)
            sent = self._legs.send(actions, (*at_source, *inputs))
            # Without a limit, this chunk leaves while the last one is still being put in place.
            actions.add(Wait(), results)
            at_target = actions.add(Constant(number, route.target.process_mesh), results=1)
            (result,) = self._legs.receive(actions, sent, (*at_target, *results))
            results = (result,)
            if self._is_limited:
                actions.add(Wait(), results)
            actions.add(Finish((), size // route.chunks))
        return results


class _ChunkedMove:
    """A wave in chunks between two lists of devices."""

    def __init__(self, route: Route, sharding: Sharding, is_limited: bool) -> None:
        own = storage_sharding(route.target)
        self._loop = ChunkPrograms(route, take_chunk(route), put_chunk(route, own), is_limited)
        self._zeros, self._size = zeros([route.target], [own]).compiled(), route.target.block_bytes
        self._view = View(route.result.geometry.storage_shape, sharding)

    def add_to(self, actions: ActionList, sources: Iterable[int]) -> Buffers:
        (blank,) = actions.run(self._zeros, ())
        return actions.add(
            self._view, self._loop.add_to(actions, (*sources,), blank, self._size), 1
        )


WavePrograms = OneProgram | LegPrograms | _ChunkedMove

_in_use: weakref.WeakValueDictionary[object, WavePrograms] = weakref.WeakValueDictionary()
"""Prepared moves own their programs. This only lets equal waves find the same ones."""


def programs_of(wave: Wave, shardings: tuple[Sharding, ...]) -> WavePrograms:
    """Return the programs whose results have `shardings`, which say the same as their layouts."""
    if (programs := _in_use.get((wave, shardings))) is None:
        route, waves = wave.routes[0], [([*range(len(shardings))], wave)]
        is_limited = route.options.max_scratch_bytes is not None
        if not crosses_devices(route):
            programs = OneProgram(wave, shardings)
        elif route.chunking:
            programs = _ChunkedMove(route, shardings[0], is_limited)
        else:
            apart = not is_limited and _is_worth_packing_apart(waves)
            programs = LegPrograms(waves, shardings, packs_apart=apart, is_limited=is_limited)
        _trace_foreign_steps(wave)
        _in_use[wave, shardings] = programs
    return programs


def crosses_devices(route: Route) -> bool:
    """Whether it has elements to move from one list of devices to another."""
    old, new = route.source.process_mesh, route.target.process_mesh
    return 0 not in route.source.shape and old.process_ids != new.process_ids


def _is_worth_packing_apart(waves: NumberedWaves) -> bool:
    size = sum(route.target.block_bytes for _, wave in waves for route in wave.routes)
    return size >= LEAST_PACKED_BYTES and can_pack_apart(waves)


def _in_one_program(wave: Wave) -> ArrayFunction:
    sources, targets = zip(*((route.source, route.target) for route in wave.routes), strict=True)
    route, mesh = wave.routes[0], sources[0].process_mesh

    def reshard(*shards: Array) -> tuple[Array, ...]:
        return (*as_shards(run_wave(wave, shards), targets),)

    if mesh == targets[0].process_mesh:
        return per_device(reshard, mesh, sources, targets)
    if not route.chunking:
        depart, send, _, arrive = legs_of(wave, skips_idle=False)
        whole = fused(fused(depart, send), arrive)
        assert whole
        return lambda *storages: (*whole.function(*storages),)
    shardings = [storage_sharding(route.target)]
    take, move = take_chunk(route).function, _in_one_program(Wave((route.of_one_chunk,)))
    put, blank = put_chunk(route, shardings[0]).function, zeros(targets, shardings).function

    def in_chunks(source: Array) -> tuple[Array]:
        def move_chunk(number: Array, result: Array) -> Array:
            return put(*move(*take(number, source)), number, result)[0]

        result = jax.lax.with_sharding_constraint(blank()[0], shardings[0])
        return (for_each_chunk(route, move_chunk, result),)

    return in_chunks


@outside_set_mesh
def _trace_foreign_steps(wave: Wave) -> None:
    """Raise whatever the steps of users' functions would raise when the wave is compiled."""
    for edge in {edge for route in wave.routes for edge in route.edges}:
        if not is_built_in(edge.function):
            run = functools.partial(run_edges, [edge])
            block = jax.ShapeDtypeStruct(edge.source.block_shape, edge.source.dtype)
            jax.eval_shape(per_device(run, links_in(edge.move).mesh, jax.P(), jax.P()), [block])
