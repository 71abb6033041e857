"""JAX arrays put together from the blocks that lie on single devices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reshard.devices import jax_mesh, local_devices, outside_set_mesh, storage_sharding
from reshard.layout.dtypes import DType
from reshard.layout.mesh import ProcessMesh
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
def stacked_on(mesh: ProcessMesh, arrays: Sequence[Array]) -> list[Array]:
    """Return each array's shards on the devices of `mesh` as one that is cut along dim 0.

    No shard is copied. Devices that an array lacks get a dummy, which equal arrays share.
    """
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise ValueError(
            "A move between different device lists runs as several programs, so it cannot be "
            "traced by jax.jit, vmap or scan. Call reshard outside the jitted function."
        )
    sharding, results = NamedSharding(jax_mesh(mesh), PartitionSpec(mesh.dim_names)), []
    dummies = functools.cache(lambda *kind: _zeros(*kind)())
    for x in arrays:
        first, *rest = shape = x.sharding.shard_shape(x.shape)
        missing = tuple(d for d in local_devices(mesh).values() if d not in x.sharding.device_set)
        # ensure_compile_time_eval would bake the zeros into the program as a constant.
        with jax.core.eval_context():
            others = [dummies(shape, x.dtype, missing)] if missing else []
        results.append(regrouped(x, (mesh.size * first, *rest), sharding, *others))
    return results


@outside_set_mesh
def regrouped(x: Array, shape: tuple[int, ...], sharding: NamedSharding, *others: Array) -> Array:
    """Return an array of those shards of `x` and `others` that lie on the sharding's devices."""
    wanted = sharding.addressable_devices
    shards = [
        s.data for array in (x, *others) for s in array.addressable_shards if s.device in wanted
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=x.dtype)


@functools.lru_cache(maxsize=256)
def _zeros(shape: tuple[int, ...], dtype: DType, devices: tuple[Any, ...]) -> Callable[[], Array]:
    sharding = NamedSharding(Mesh(np.array(devices), "dummies"), PartitionSpec())
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding)
