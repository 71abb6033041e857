"""A batch's programs: one that makes what is sent, the moves, and one that makes the results."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Sharding

from reshard.arrays import absent, with_sharding
from reshard.collectives.wire import from_bits, to_bits
from reshard.devices import (
    jax_mesh,
    launcher,
    local_devices,
    outside_set_mesh,
    partition_spec,
    storage_sharding,
)
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.planner.route import Route
from reshard.propagation.compiling import as_shard
from reshard.propagation.schedule.lowering import run_schedule
from reshard.runtime.prepared import Handover, PreparedMove
from reshard.runtime.windows import Window
from reshard.transfer.batches import Shape
from reshard.transfer.kinds import Input, Kind, is_direct
from reshard.transfer.sides import Side

Reads = Sequence[Sequence[Array]]
"""For each job, the storage of each of its reads."""


class BatchPrograms:
    """Runs any batch of one shape, whose results have `shardings`.

    `starts(mesh)` gives the places of all its picks as one array on that mesh, job after job.
    """

    def __init__(self, shape: Shape, shardings: Sequence[Sharding]) -> None:
        self.kinds, self.shardings = shape.kinds, shardings
        self.move = PreparedMove(shape.routes, shape.move_options, Handover(waits_for_sends=True))
        counts = [sum(len(one.picked_dims) for one in kind.inputs) for kind in self.kinds]
        self._first_starts = [0, *itertools.accumulate(counts)]
        self._departures = functools.cache(self._departure_program)
        sides = [kind.split.arrival for kind in self.kinds]
        self._mesh, specs = sides[0].mesh, [side.results for side in sides]
        self._arrival = self._program(dict(enumerate(sides)), [[one] for one in shardings])
        self._blank = _blank(self._mesh, specs, [[one] for one in shardings])
        self._may_skip_arrival = False

    def depart(self, reads: Reads, starts: Callable[[ProcessMesh], Any]) -> list[Array]:
        """Start to make what is sent, in the order of the shape's routes."""
        sent: list[list[Array]] = [[] for _ in self.kinds]
        for turn, first in enumerate(self.kinds[0].split.departures):
            sides = [kind.split.departures[turn] for kind in self.kinds]
            given = [
                [arrays[n] for n in side.reads] for arrays, side in zip(reads, sides, strict=True)
            ]
            jobs, program = self._departures(turn)
            for job, made in zip(
                jobs,
                program([given[job] for job in jobs], starts(first.mesh)) if jobs else (),
                strict=True,
            ):
                given[job] = made
            for arrays, more in zip(sent, given, strict=True):
                arrays += more
        return [x for arrays in sent for x in arrays]

    def arrive(
        self,
        reads: Reads,
        received: Sequence[Array],
        starts: Callable[[ProcessMesh], Any],
        out: Sequence[Array | None],
    ) -> list[Array]:
        """Return the results. Each takes over the memory of its entry in `out`, if it has one."""
        rest, given = iter(received), []
        for kind, arrays in zip(self.kinds, reads, strict=True):
            known = [*arrays, *itertools.islice(rest, len(kind.routes))]
            given.append([known[n] for n in kind.split.arrival.reads])
        is_new = all(x is None for x in out)
        if is_new and self._may_skip_arrival:
            return [with_sharding(x, one) for x, one in zip(received, self.shardings, strict=True)]
        if any(x is None for x in out):
            out = [
                zeros if x is None else x for x, (zeros,) in zip(out, self._blank(), strict=True)
            ]
        # The first call always comes here, so that a later one with `out` compiles nothing.
        self._may_skip_arrival = all(map(_arrives_whole, self.kinds))
        return [result for (result,) in self._arrival(given, starts(self._mesh), [*out])]

    def _departure_program(self, turn: int) -> tuple[list[int], Any]:
        sides = [kind.split.departures[turn] for kind in self.kinds]
        jobs = [n for n, side in enumerate(sides) if not is_direct(side, self.kinds[n].inputs)]
        shardings = [[*map(storage_sharding, sides[job].results)] for job in jobs]
        return jobs, self._program({job: sides[job] for job in jobs}, shardings)

    def _program(self, sides: dict[int, Side], shardings: list[list[Any]]) -> Any:
        if not sides:
            return None
        functions = {side: _mapped(side, self.kinds[job].inputs) for job, side in sides.items()}

        def transform(given: Reads, starts: Array, out: Any = None) -> list[list[Array]]:
            return [
                functions[side](
                    arrays, starts[self._first_starts[job] : self._first_starts[job + 1]]
                )
                for (job, side), arrays in zip(sides.items(), given, strict=True)
            ]

        mesh, communicates = (
            next(iter(sides.values())).mesh,
            any(s.communicates for s in sides.values()),
        )
        specs = [side.results for side in sides.values()]
        return _compiled(
            transform, mesh, specs, shardings, donated="out", communicates=communicates
        )


def _arrives_whole(kind: Kind) -> bool:
    """Whether what is received is the result, in memory of its own."""
    is_moved = len(kind.routes) == 1 and kind.routes[0].source != kind.routes[0].target
    return is_moved and kind.split.arrival.is_idle


class StreamPrograms:
    """Runs a job chunk by chunk.

    Attributes:
        prepare: Returns what the chunks are taken from: the job's reads, or else what its
            departure makes of them, if that cannot work on chunks.
        take: Returns one chunk of what is sent.
        put: Writes a chunk that was received into the result.
    """

    def __init__(self, kind: Kind, sharding: Sharding) -> None:
        (route,), (departure,) = kind.routes, kind.split.departures
        assert route.chunking
        self.kind, self.route, self.chunking = kind, route, route.chunking
        self.leaving, self.coming = map(route.chunking.chunk_of, (route.source, route.target))
        self.result = TensorSpec(route.target.shape, kind.target.dtype, route.target.dist_attr)
        once = Route(self.leaving, self.coming, route.edges, route.options)
        self.move = PreparedMove([once], route.options)
        old, new = self.meshes = departure.mesh, self.result.process_mesh

        self.prepare: Callable[..., Any] = lambda arrays, _: [arrays]
        if not kind.chunkwise:
            whole = _mapped(departure, kind.inputs)
            self.prepare = _compiled(
                lambda arrays, starts: [whole([arrays[n] for n in departure.reads], starts)],
                old,
                [departure.results],
                communicates=departure.communicates,
            )
        communicates = bool(kind.chunkwise and kind.chunkwise.side.communicates)
        self.take = _compiled(self._take, old, [[self.leaving]], communicates=communicates)
        self.put = _compiled(self._put, new, [[self.result]], [[sharding]], donated="out")
        self.blank = _blank(new, [[self.result]], [[sharding]])

    def _take(self, arrays: Sequence[Array], starts: Array, number: Array) -> list[list[Array]]:
        window, chunkwise = Window(self.chunking, is_source=True), self.kind.chunkwise
        inputs = self.kind.inputs if chunkwise else [Input(self.route.source)]
        dims = chunkwise.dims if chunkwise else [self.chunking.dim]

        def on_blocks(starts: Array, number: Array, *shards: Array) -> Array:
            blocks = _picked(inputs, range(len(inputs)), shards, starts)
            pairs = zip(blocks, dims, strict=True)
            chunks = [x if dim is None else window.gathered(x, number, dim) for x, dim in pairs]
            if chunkwise:
                side = chunkwise.side
                read = [chunks[n] for n in side.reads]
                chunks = run_schedule(side.schedule, read, {}, side.mesh, side.options)
            return chunks[0].reshape(self.leaving.geometry.shard_shape)

        specs = [None, None, *(one.part for one in inputs)]
        return [[_per_device(on_blocks, specs, self.leaving)(starts, number, *arrays)]]

    def _put(self, out: Array, chunk: Array, number: Array) -> list[list[Array]]:
        def on_blocks(shard: Array, chunk: Array, number: Array) -> Array:
            chunk = chunk.reshape(self.coming.block_shape)
            for cast in self.kind.split.arrival.schedule.computes:
                (chunk,) = cast.op.bind(chunk)
            block = shard.reshape(self.result.block_shape)
            return (
                Window(self.chunking, is_source=False)
                .put(block, chunk, number)
                .reshape(shard.shape)
            )

        return [
            [
                _per_device(on_blocks, [self.result, self.coming, None], self.result)(
                    out, chunk, number
                )
            ]
        ]


def _mapped(side: Side, inputs: Sequence[Input]) -> Callable[[Sequence[Array], Array], list[Array]]:
    """Return a side as a function of the storages that it reads, and of its job's `starts`."""
    pairs = zip(side.reads, side.inputs, strict=True)
    known = [*inputs, *(Input(spec) for number, spec in pairs if number >= len(inputs))]

    def on_blocks(starts: Array, *shards: Array) -> list[Array]:
        blocks = _picked(known, side.reads, shards, starts)
        made = run_schedule(side.schedule, blocks, {}, side.mesh, side.options)
        # A copy keeps JAX from handing back the very array that it was given.
        return [as_shard(jnp.copy(x), spec) for x, spec in zip(made, side.results, strict=True)]

    mapped = _per_device(on_blocks, [None, *(known[n].part for n in side.reads)], [*side.results])
    return jax.jit(lambda arrays, starts: mapped(starts, *arrays))


def _picked(
    inputs: Sequence[Input], numbers: Sequence[int], shards: Sequence[Array], starts: Array
) -> list[Array]:
    """Return what is picked of the shards of some inputs, as blocks."""
    firsts, blocks = [0, *itertools.accumulate(len(one.picked_dims) for one in inputs)], []
    for number, shard in zip(numbers, shards, strict=True):
        bits = to_bits(shard.reshape(inputs[number].part.block_shape))
        for at, dim in enumerate(inputs[number].picked_dims, firsts[number]):
            bits = lax.dynamic_slice_in_dim(bits, starts[at], 1, dim, allow_negative_indices=False)
        blocks.append(from_bits(bits, shard.dtype))
    return blocks


def _per_device(
    function: Callable[..., Any], inputs: Sequence[TensorSpec | None], results: Any
) -> Callable[..., Any]:
    """Return `function` on storages. An input without a spec is whole on every device."""
    return jax.shard_map(
        function,
        mesh=jax_mesh(jax.tree.leaves(results)[0].process_mesh),
        in_specs=tuple(partition_spec(spec) if spec else jax.P() for spec in inputs),
        out_specs=jax.tree.map(partition_spec, results),
        check_vma=False,
    )


def _blank(
    mesh: ProcessMesh, specs: Sequence[Sequence[TensorSpec]], shardings: list[list[Any]]
) -> Callable[[], Any]:
    """Return the program that makes new memory for results."""

    def zeros() -> list[list[Array]]:
        return [[jnp.zeros(s.geometry.storage_shape, s.dtype) for s in row] for row in specs]

    return _compiled(zeros, mesh, specs, shardings)


def _compiled(
    function: Callable[..., Any],
    mesh: ProcessMesh,
    specs: Sequence[Sequence[TensorSpec]],
    shardings: list[list[Any]] | None = None,
    *,
    donated: str | tuple[()] = (),
    communicates: bool = False,
) -> Callable[..., Any]:
    """Return a program. In a Python process with no device on its mesh, it makes no shards."""
    shardings = shardings or [[*map(storage_sharding, row)] for row in specs]
    if not local_devices(mesh):
        return lambda *_: [
            [
                absent(spec.geometry.storage_shape, spec.dtype, s)
                for spec, s in zip(*row, strict=True)
            ]
            for row in zip(specs, shardings, strict=True)
        ]
    program = jax.jit(
        function,
        out_shardings=shardings,
        donate_argnames=donated,
        keep_unused=True,
        # Otherwise XLA may skip a rounding that the transform asks for.
        compiler_options={"xla_allow_excess_precision": False},
    )
    return launcher(program, mesh) if communicates else outside_set_mesh(program)
