"""JAX arrays put together from the blocks that lie on single devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reshard.devices import local_devices, outside_set_mesh, storage_sharding
from reshard.layout.dtypes import DType
from reshard.layout.spec import TensorSpec


def storage_from_shards(spec: TensorSpec, shard_of: Callable[[int], Any]) -> Array:
    """Return storage whose part on each local device is `shard_of(process id)`, which it keeps."""
    with jax.ensure_compile_time_eval():
        devices = local_devices(spec.process_mesh)
        shards = jax.device_put(list(map(shard_of, devices)), list(devices.values()))
        return jax.make_array_from_single_device_arrays(
            spec.geometry.storage_shape, storage_sharding(spec), shards, dtype=spec.dtype
        )


def empty_storage(spec: TensorSpec) -> Array:
    """Return the storage of a tensor that has no elements, or none in this Python process."""
    return storage_from_shards(spec, lambda _: np.zeros(spec.geometry.shard_shape, spec.dtype))


def memory_of(x: Any) -> int:
    """Return a number that is the same for two arrays around the same buffers."""
    is_plain = isinstance(x, Array) and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
    if not is_plain or not x.size or x.is_deleted() or not x.sharding.addressable_devices:
        return id(x)
    return x.addressable_data(0).unsafe_buffer_pointer()


def absent(shape: tuple[int, ...], dtype: DType, sharding: NamedSharding) -> Array:
    """Return an array that lies wholly on the devices of other Python processes."""
    return jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=dtype)


@outside_set_mesh
def regrouped(x: Array, shape: tuple[int, ...] | None, sharding: NamedSharding) -> Array:
    """Return the shards of `x` as an array on other devices, without copying any.

    Devices that `x` lacks get a dummy. Without `shape`, the array has the shape of one shard.
    """
    if isinstance(x, jax.core.Tracer):
        raise ValueError(
            "A move between different device lists runs as several programs, so it cannot be "
            "traced by jax.jit, vmap or scan. Call reshard outside the jitted function."
        )
    shard_shape = x.sharding.shard_shape(x.shape)
    devices = [d for d in sharding.mesh.devices.flat if d.process_index == jax.process_index()]
    shards = {shard.device: shard.data for shard in x.addressable_shards}
    if missing := tuple(device for device in devices if device not in shards):
        # ensure_compile_time_eval would bake the zeros into the program as a constant.
        with jax.core.eval_context():
            dummies = _zeros(shard_shape, x.dtype, missing)()
        shards |= {shard.device: shard.data for shard in dummies.addressable_shards}
    return jax.make_array_from_single_device_arrays(
        shard_shape if shape is None else shape,
        sharding,
        [shards[d] for d in devices],
        dtype=x.dtype,
    )


@functools.lru_cache(maxsize=256)
def _zeros(shape: tuple[int, ...], dtype: DType, devices: tuple[Any, ...]) -> Callable[[], Array]:
    sharding = NamedSharding(Mesh(np.array(devices), "dummies"), PartitionSpec())
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding)
