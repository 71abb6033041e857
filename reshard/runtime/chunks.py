"""The computations that take one chunk out of a tensor's storage, and put one into a result's."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Sharding

from reshard.devices.meshes import storage_sharding
from reshard.devices.programs import per_device
from reshard.layout.spec import TensorSpec
from reshard.planner.route import Route
from reshard.runtime.program import Computation
from reshard.runtime.windows import ChunkWindow


def take_chunk(route: Route) -> Computation:
    """Return `(number, source) -> chunk`."""
    assert route.chunking
    window, source, chunk = (
        ChunkWindow(route.chunking, True),
        route.source,
        route.of_one_chunk.source,
    )

    def take(number: Array, shard: Array) -> list[Array]:
        block = window.take(shard.reshape(source.block_shape), number)
        return [block.reshape(chunk.geometry.shard_shape)]

    function = per_device(take, source.process_mesh, (jax.P(), source), [chunk])
    return Computation("take", source.process_mesh, function, [storage_sharding(chunk)])


def put_chunk(
    route: Route, sharding: Sharding, convert: Callable[[Array], Array] = lambda chunk: chunk
) -> Computation:
    """Return `(chunk, number, result) -> result`, which casts the chunk's block by `convert`."""
    assert route.chunking
    window, target, chunk = (
        ChunkWindow(route.chunking, False),
        route.target,
        route.of_one_chunk.target,
    )

    def put(shard: Array, number: Array, result: Array) -> list[Array]:
        return [window.put(result, convert(shard.reshape(chunk.block_shape)), number)]

    function = per_device(put, target.process_mesh, (chunk, jax.P(), target), [target])
    return Computation("put", target.process_mesh, function, [sharding], donated=1)


def zeros(specs: Sequence[TensorSpec], shardings: Sequence[Sharding]) -> Computation:
    """Return the computation that makes new storage for some results."""

    def function() -> list[Array]:
        return [jnp.zeros(spec.geometry.storage_shape, spec.dtype) for spec in specs]

    return Computation("zeros", specs[0].process_mesh, function, shardings)
