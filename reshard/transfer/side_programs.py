"""The two sides of a batch's jobs as computations: what makes the values to send, and the results.

Each takes `starts` first: the places of all picks of the batch as one array, job after job.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Sharding

from reshard.collectives.wire import from_bits, to_bits
from reshard.devices.meshes import storage_sharding
from reshard.devices.programs import per_device
from reshard.partitioner.codegen import as_shard
from reshard.partitioner.schedule.lowering import run_schedule
from reshard.runtime.program import ArrayFunction, Computation
from reshard.runtime.windows import ChunkWindow
from reshard.transfer.job_plan import Input, JobPlan
from reshard.transfer.sides import Side


def departure(plans: Sequence[JobPlan], sides: Mapping[int, Side]) -> Computation:
    """Return `(starts, *reads) -> values`, for the sides of some jobs on one mesh."""
    shardings = [storage_sharding(spec) for side in sides.values() for spec in side.results]
    return _computation(plans, sides, shardings)


def arrival(plans: Sequence[JobPlan], shardings: Sequence[Sharding]) -> Computation:
    """Return `(*received, starts, *reads, *out) -> results`, which take the memory of `out`."""
    whole = _computation(plans, dict(enumerate(p.split.arrival for p in plans)), shardings)
    count = sum(len(plan.routes) for plan in plans)

    def function(*arrays: Array) -> Sequence[Array]:
        received, reads, ordered = iter(arrays[:count]), iter(arrays[count + 1 :]), list[Array]()
        for plan in plans:
            ordered += itertools.islice(reads, len(plan.arrival_reads))
            ordered += itertools.islice(received, len(plan.routes))
        return whole.function(arrays[count], *ordered)

    return whole._replace(function=function, donated=len(plans), overwrites=True)


def chunk_departure(plan: JobPlan) -> Computation:
    """Return `(number, starts, *reads) -> chunk`, for a job that is made chunk by chunk."""
    (route,), chunkwise, inputs = plan.routes, plan.chunkwise, plan.inputs
    assert chunkwise and route.chunking
    side, chunk = chunkwise.side, route.of_one_chunk.source
    window = ChunkWindow(route.chunking, is_source=True)

    def on_blocks(number: Array, starts: Array, *shards: Array) -> list[Array]:
        pairs = zip(
            _picked(inputs, range(len(inputs)), shards, starts), chunkwise.dims, strict=True
        )
        chunks = [x if dim is None else window.gathered(x, number, dim) for x, dim in pairs]
        read = [chunks[n] for n in side.reads]
        (made,) = run_schedule(side.schedule, read, {}, side.mesh, side.options)
        return [made.reshape(chunk.geometry.shard_shape)]

    specs = (jax.P(), jax.P(), *(one.part for one in inputs))
    function = per_device(on_blocks, chunk.process_mesh, specs, [chunk])
    return Computation(
        "take", chunk.process_mesh, function, [storage_sharding(chunk)], side.communicates
    )


def _computation(
    plans: Sequence[JobPlan], sides: Mapping[int, Side], shardings: Sequence[Sharding]
) -> Computation:
    counts = (sum(len(one.picked_dims) for one in plan.inputs) for plan in plans)
    firsts = [0, *itertools.accumulate(counts)]
    functions = {side: _on_storage(side, plans[job].inputs) for job, side in sides.items()}

    def function(starts: Array, *arrays: Array) -> list[Array]:
        rest, results = iter(arrays), list[Array]()
        for job, side in sides.items():
            reads = itertools.islice(rest, len(side.reads))
            results += functions[side](starts[firsts[job] : firsts[job + 1]], *reads)
        return results

    communicates = any(side.communicates for side in functions)
    return Computation("transform", next(iter(functions)).mesh, function, shardings, communicates)


def _on_storage(side: Side, inputs: Sequence[Input]) -> ArrayFunction:
    """Return a side as a function of its job's `starts`. Equal jobs share its trace."""
    pairs = zip(side.reads, side.inputs, strict=True)
    known = [*inputs, *(Input(spec) for number, spec in pairs if number >= len(inputs))]

    def on_blocks(starts: Array, *shards: Array) -> list[Array]:
        blocks = _picked(known, side.reads, shards, starts)
        made = run_schedule(side.schedule, blocks, {}, side.mesh, side.options)
        # A copy keeps JAX from handing back the very array that it was given.
        return [as_shard(jnp.copy(x), spec) for x, spec in zip(made, side.results, strict=True)]

    specs = (jax.P(), *(known[number].part for number in side.reads))
    return jax.jit(per_device(on_blocks, side.mesh, specs, [*side.results]))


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
