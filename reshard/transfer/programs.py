"""A batch's programs: one that makes what is sent, the moves, and one that makes the results."""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Sharding

from reshard.collectives.wire import from_bits, to_bits
from reshard.devices.arrays import absent, with_sharding
from reshard.devices.meshes import jax_mesh, local_devices, partition_spec, storage_sharding
from reshard.devices.programs import launcher, outside_set_mesh
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.codegen import as_shard
from reshard.partitioner.schedule.lowering import run_schedule
from reshard.planner.route import Route
from reshard.planner.waves import ARRIVAL, DEPARTURE
from reshard.runtime.prepared import Handover, PreparedMove
from reshard.runtime.shipment import Assembled, Parcels, Shipment, can_ship
from reshard.runtime.windows import ChunkWindow
from reshard.transfer.batches import BatchPlan
from reshard.transfer.job_plan import Input, JobPlan, is_direct
from reshard.transfer.sides import Side

Reads = Sequence[Sequence[Array]]
"""For each job, the storage of each of its reads."""
Starts = Callable[[ProcessMesh], Array]
"""Gives the places of all picks of a batch as one array on a mesh, job after job."""
_HANDOVER = Handover(waits_for_sends=True, shares_memory=True)


class BatchPrograms(abc.ABC):
    """Runs any batch of one shape, whose results have `shardings`."""

    def __init__(self, shape: BatchPlan, shardings: Sequence[Sharding]) -> None:
        self.kinds, self.shardings = shape.kinds, shardings
        counts = [sum(len(one.picked_dims) for one in kind.inputs) for kind in self.kinds]
        self._first_starts = [0, *itertools.accumulate(counts)]
        self._mesh = self.kinds[0].split.arrival.mesh
        self._made = [[*kind.split.arrival.results] for kind in self.kinds]
        self._blank = _blank(self._mesh, self._made, [[one] for one in shardings])

    @abc.abstractmethod
    def send(self, reads: Reads, starts: Starts) -> Any:
        """Start to make and to move what crosses, and return what `arrive` needs of it."""

    @abc.abstractmethod
    def arrive(
        self, reads: Reads, received: Any, starts: Starts, out: Sequence[Array | None]
    ) -> list[Array]:
        """Return the results. Each takes over the memory of its entry in `out`, if it has one."""

    def _traced(self, sides: dict[int, Side]) -> Callable[[Reads, Array], list[list[Array]]]:
        """Return the sides of some jobs as one function of what they read, and of the starts."""
        functions = {side: _mapped(side, self.kinds[job].inputs) for job, side in sides.items()}

        def apply(given: Reads, starts: Array) -> list[list[Array]]:
            return [
                functions[side](
                    arrays, starts[self._first_starts[job] : self._first_starts[job + 1]]
                )
                for (job, side), arrays in zip(sides.items(), given, strict=True)
            ]

        return apply

    def _arrival_program(
        self, unpack: Callable[[Any], Sequence[Array]], communicates: bool
    ) -> Callable[[Reads, Any, Starts, Sequence[Array | None]], list[Array]]:
        sides = [kind.split.arrival for kind in self.kinds]
        apply = self._traced(dict(enumerate(sides)))
        at_hand = [[n for n in k.split.arrival.reads if n < len(k.inputs)] for k in self.kinds]

        def arrive(own: Reads, received: Any, starts: Array, out: Any) -> list[list[Array]]:
            rest = iter(unpack(received))
            pairs = zip(own, self.kinds, strict=True)
            return apply([[*x, *itertools.islice(rest, len(k.routes))] for x, k in pairs], starts)

        types = _types(self._made, [[one] for one in self.shardings])
        communicates = communicates or any(side.communicates for side in sides)
        program = _compiled(arrive, self._mesh, types, donated="out", communicates=communicates)

        def run(reads: Reads, received: Any, starts: Starts, out: Any) -> list[Array]:
            own = [[x[n] for n in numbers] for x, numbers in zip(reads, at_hand, strict=True)]
            if any(x is None for x in out):
                pairs = zip(out, self._blank(), strict=True)
                out = [zeros if x is None else x for x, (zeros,) in pairs]
            return [result for (result,) in program(own, received, starts(self._mesh), [*out])]

        return run


class MovingPrograms(BatchPrograms):
    """A program on each mesh of the sources, a move like any other, and one for the results."""

    def __init__(self, shape: BatchPlan, shardings: Sequence[Sharding]) -> None:
        super().__init__(shape, shardings)
        self._move = PreparedMove(shape.routes, shape.move_options, _HANDOVER)
        self._departures = functools.cache(self._departure_program)
        self._arrival = self._arrival_program(list, communicates=False)
        self._may_skip_arrival = False

    def send(self, reads: Reads, starts: Starts) -> list[Array]:
        sent: list[list[Array]] = [[] for _ in self.kinds]
        for turn, first in enumerate(self.kinds[0].split.departures):
            given = _given([kind.split.departures[turn] for kind in self.kinds], reads)
            jobs, program = self._departures(turn)
            for job, made in zip(
                jobs,
                program([given[job] for job in jobs], starts(first.mesh)) if jobs else (),
                strict=True,
            ):
                given[job] = made
            for arrays, more in zip(sent, given, strict=True):
                arrays += more
        return self._move.run([x for arrays in sent for x in arrays])

    def arrive(
        self, reads: Reads, received: Any, starts: Starts, out: Sequence[Array | None]
    ) -> list[Array]:
        if self._may_skip_arrival and all(x is None for x in out):
            return [with_sharding(x, one) for x, one in zip(received, self.shardings, strict=True)]
        # The first call always comes here, so that a later one with `out` compiles nothing.
        self._may_skip_arrival = all(map(_arrives_whole, self.kinds))
        return self._arrival(reads, received, starts, out)

    def _departure_program(self, turn: int) -> tuple[list[int], Any]:
        pairs = enumerate((kind.split.departures[turn], kind.inputs) for kind in self.kinds)
        sides = {job: side for job, (side, inputs) in pairs if not is_direct(side, inputs)}
        if not sides:
            return [], None
        mesh, communicates = (
            next(iter(sides.values())).mesh,
            any(s.communicates for s in sides.values()),
        )
        types = _types([side.results for side in sides.values()])
        return [*sides], _compiled(self._traced(sides), mesh, types, communicates=communicates)


class ShippingPrograms(BatchPrograms):
    """Between separate devices, the senders' program also packs what it makes."""

    def __init__(self, shape: BatchPlan, shardings: Sequence[Sharding]) -> None:
        super().__init__(shape, shardings)
        self._shipment = shipment = Shipment(shape.waves)
        self._sides = [kind.split.departures[0] for kind in self.kinds]
        apply = self._traced(dict(enumerate(self._sides)))

        def depart(given: Reads, starts: Array) -> Parcels:
            return shipment.pack([x for made in apply(given, starts) for x in made])

        talks = DEPARTURE in shipment.talking_legs or any(side.communicates for side in self._sides)
        self._departure = _compiled(
            depart, self._sides[0].mesh, shipment.packed_types(), communicates=talks
        )
        self._arrival = self._arrival_program(shipment.finish, ARRIVAL in shipment.talking_legs)

    def send(self, reads: Reads, starts: Starts) -> Assembled:
        given = _given(self._sides, reads)
        return self._shipment.send(self._departure(given, starts(self._sides[0].mesh)))

    def arrive(
        self, reads: Reads, received: Any, starts: Starts, out: Sequence[Array | None]
    ) -> list[Array]:
        return self._arrival(reads, received, starts, out)


def programs_of(
    shape: BatchPlan, shardings: tuple[Sharding, ...]
) -> BatchPrograms | StreamPrograms:
    first = shape.kinds[0]
    if first.is_streamed:
        return StreamPrograms(first, shardings[0])
    # A memory limit is kept by running a batch's waves one after the other.
    is_free = shape.options.max_scratch_bytes is None and len(first.split.departures) == 1
    ships = is_free and can_ship([wave for _, wave in shape.waves])
    return (ShippingPrograms if ships else MovingPrograms)(shape, shardings)


def _given(sides: Sequence[Side], reads: Reads) -> list[list[Array]]:
    return [[arrays[n] for n in side.reads] for side, arrays in zip(sides, reads, strict=True)]


def _arrives_whole(kind: JobPlan) -> bool:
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

    def __init__(self, kind: JobPlan, sharding: Sharding) -> None:
        (route,), (departure,) = kind.routes, kind.split.departures
        assert route.chunking
        self.kind, self.route, self.chunking = kind, route, route.chunking
        self.leaving, self.coming = map(route.chunking.chunk_of, (route.source, route.target))
        self.result = TensorSpec(route.target.shape, kind.target.dtype, route.target.dist_attr)
        once = Route(self.leaving, self.coming, route.edges, route.options)
        self.move = PreparedMove([once], route.options, _HANDOVER)
        old, new = self.meshes = departure.mesh, self.result.process_mesh

        self.prepare: Callable[..., Any] = lambda arrays, _: [arrays]
        if not kind.chunkwise:
            whole = _mapped(departure, kind.inputs)
            self.prepare = _compiled(
                lambda arrays, starts: [whole([arrays[n] for n in departure.reads], starts)],
                old,
                _types([departure.results]),
                communicates=departure.communicates,
            )
        communicates = bool(kind.chunkwise and kind.chunkwise.side.communicates)
        self.take = _compiled(self._take, old, _types([[self.leaving]]), communicates=communicates)
        self.put = _compiled(self._put, new, _types([[self.result]], [[sharding]]), donated="out")
        self.blank = _blank(new, [[self.result]], [[sharding]])

    def _take(self, arrays: Sequence[Array], starts: Array, number: Array) -> list[list[Array]]:
        window, chunkwise = ChunkWindow(self.chunking, is_source=True), self.kind.chunkwise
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
                ChunkWindow(self.chunking, is_source=False)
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

    return _compiled(zeros, mesh, _types(specs, shardings))


def _types(
    specs: Sequence[Sequence[TensorSpec]], shardings: list[list[Any]] | None = None
) -> list[list[jax.ShapeDtypeStruct]]:
    shardings = shardings or [[*map(storage_sharding, row)] for row in specs]
    return [
        [
            jax.ShapeDtypeStruct(spec.geometry.storage_shape, spec.dtype, sharding=sharding)
            for spec, sharding in zip(*row, strict=True)
        ]
        for row in zip(specs, shardings, strict=True)
    ]


def _compiled(
    function: Callable[..., Any],
    mesh: ProcessMesh,
    types: Sequence[Sequence[jax.ShapeDtypeStruct]],
    *,
    donated: str | tuple[()] = (),
    communicates: bool = False,
) -> Callable[..., Any]:
    """Return a program. In a Python process with no device on its mesh, it makes no shards."""
    if not local_devices(mesh):
        return lambda *_: [[absent(x.shape, x.dtype, x.sharding) for x in row] for row in types]
    program = jax.jit(
        function,
        out_shardings=[[x.sharding for x in row] for row in types],
        donate_argnames=donated,
        keep_unused=True,
        # Otherwise XLA may skip a rounding that the transform asks for.
        compiler_options={"xla_allow_excess_precision": False},
    )
    return launcher(program, mesh) if communicates else outside_set_mesh(program)
