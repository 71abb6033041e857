"""JAX arrays put together from the blocks that lie on single devices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from reshard.devices.compile_only import check_can_run
from reshard.devices.meshes import jax_mesh, local_devices, storage_sharding
from reshard.devices.programs import outside_set_mesh
from reshard.layout.dtypes import DType
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.utils import compat
from reshard.utils.caches import cached


def storage_from_shards(spec: TensorSpec, shard_of: Callable[[int], Any]) -> Array:
    """Return storage whose part on each local device is `shard_of(process id)`, which it keeps."""
    check_can_run()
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
    is_plain = isinstance(x, Array) and not is_key(x.dtype) and not unreduced_axes(x.sharding)
    if not is_plain or not x.size or x.is_deleted() or not x.sharding.addressable_devices:
        return id(x)
    return x.addressable_data(0).unsafe_buffer_pointer()


def is_key(dtype: Any) -> bool:
    """Whether this is the dtype of random keys, which travel and are stored as their integers."""
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def as_numbers(shape: tuple[int, ...], dtype: Any, is_weak: bool = False) -> jax.ShapeDtypeStruct:
    """Return the type of an array or, for random keys, that of their integers."""
    array = jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)
    return jax.eval_shape(jax.random.key_data, array) if is_key(dtype) else array


def unreduced_axes(sharding: Sharding) -> frozenset[str]:
    return sharding.spec.unreduced if isinstance(sharding, NamedSharding) else frozenset()


def is_single_device(sharding: Sharding | None) -> bool:
    """Whether a sharding names one device, and no mesh."""
    is_bare = sharding is not None and not isinstance(sharding, NamedSharding)
    return is_bare and sharding.num_devices == 1  # type: ignore[union-attr]


def has_devices(sharding: Sharding) -> bool:
    return not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


def host_memory_of(sharding: Sharding) -> str | None:
    """Return the kind of memory that an array is offloaded to, or None for its devices' own."""
    return None if sharding.memory_kind == "device" else sharding.memory_kind


@outside_set_mesh
def in_memory(x: Array, host_memory: str | None) -> Array:
    """Return an array offloaded to that kind of memory, or for None in its devices' own."""
    if host_memory_of(x.sharding) == host_memory:
        return x
    sharding = x.sharding.with_memory_kind(host_memory or "device")
    if not sharding.addressable_devices:
        return absent(x.shape, x.dtype, sharding)
    with compat.eval_context():
        return jax.device_put(x, sharding)


def with_sharding(x: Array, sharding: Sharding) -> Array:
    """Return `x` under a sharding that gives each device the same shard as its own does.

    Only a change of memory kind makes a copy.
    """
    if x.sharding == sharding:
        return x
    return typed_as(x, regrouped(in_memory(x, host_memory_of(sharding)), x.shape, sharding))


def is_weak(x: Any) -> bool:
    """Whether an array's type is weak, or this is a Python number, whose type always is."""
    return getattr(x, "weak_type", False) or type(x) in (int, float, complex)


def typed_as(source: Any, result: Array) -> Array:
    """Return what a move has made of `source`, weakly typed if that is."""
    return compat.weakly_typed(result) if is_weak(source) and not result.weak_type else result


@outside_set_mesh
def copy_of(x: Array) -> Array:
    """Return an array with the same sharding, in memory of its own."""
    with compat.eval_context():
        shards = jax.device_put([s.data for s in x.addressable_shards], may_alias=False)
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards, dtype=x.dtype)


def absent(shape: tuple[int, ...], dtype: DType, sharding: Sharding) -> Array:
    """Return an array that lies wholly on the devices of other Python processes."""
    return jax.make_array_from_single_device_arrays(shape, sharding, [], dtype=dtype)


@outside_set_mesh
def stacked_on(mesh: ProcessMesh, arrays: Sequence[Array]) -> list[Array]:
    """Return each array's shards on the devices of `mesh` as one that is cut along dim 0.

    No shard is copied. Devices that an array lacks get a dummy, which equal arrays share.
    """
    sharding, results = NamedSharding(jax_mesh(mesh), PartitionSpec(mesh.dim_names)), []
    dummies = functools.cache(lambda *kind: _zeros(*kind)())
    for x in arrays:
        first, *rest = shape = x.sharding.shard_shape(x.shape)
        missing = tuple(d for d in local_devices(mesh).values() if d not in x.sharding.device_set)
        # ensure_compile_time_eval would bake the zeros into the program as a constant.
        with compat.eval_context():
            others = [dummies(shape, x.dtype, missing)] if missing else []
        results.append(regrouped(x, (mesh.size * first, *rest), sharding, *others))
    return results


@outside_set_mesh
def regrouped(x: Array, shape: tuple[int, ...], sharding: Sharding, *others: Array) -> Array:
    """Return an array of those shards of `x` and `others` that lie on the sharding's devices."""
    wanted = sharding.addressable_devices
    shards = [
        s.data for array in (x, *others) for s in array.addressable_shards if s.device in wanted
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=x.dtype)


@cached(256)
def _zeros(shape: tuple[int, ...], dtype: DType, devices: tuple[Any, ...]) -> Callable[[], Array]:
    sharding = NamedSharding(Mesh(np.array(devices), "dummies"), PartitionSpec())
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding)


def is_traced(x: object) -> bool:
    return isinstance(x, compat.Tracer)
