"""Storage from JAX's own arrays, and the checks on an array that JAX hands back."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, Sharding

from reshard.collectives.wire import from_bits, to_bits
from reshard.devices.arrays import (
    empty_storage,
    host_memory_of,
    in_memory,
    is_key,
    is_traced,
    unreduced_axes,
    with_sharding,
)
from reshard.devices.meshes import partition_spec, process_id, storage_sharding, typed_mesh
from reshard.devices.programs import outside_set_mesh, per_device, run_jitted
from reshard.functions.blocks import resized
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.jax_types import placements_by_axis
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Replicated, Shard
from reshard.layout.spec import TensorSpec
from reshard.utils import compat
from reshard.utils.caches import cached


def restored(leaf: Any, spec: TensorSpec) -> Array:
    """Return the storage of `spec`, back on its devices if JAX has moved it.

    An offloaded array stays offloaded, unless it is traced.
    """
    if is_traced(leaf):
        is_offloaded = jax.typeof(leaf).memory_space is jax.memory.Space.Host
        return jax.device_put(leaf, jax.memory.Space.Device) if is_offloaded else leaf
    sharding, own = storage_sharding(spec), getattr(leaf, "sharding", None)
    if own == sharding:
        return leaf
    if own is not None and (host_memory := host_memory_of(own)):
        sharding = sharding.with_memory_kind(host_memory)
    with jax.ensure_compile_time_eval():
        return jax.device_put(leaf, sharding) if leaf.size else empty_storage(spec)


def layout_of(sharding: Sharding, ndim: int) -> TensorDistAttr:
    """Return a sharding as a layout on its own devices. Those of an abstract mesh count from 0."""
    if isinstance(sharding, NamedSharding) and sharding.mesh.axis_names:
        return TensorDistAttr(sharding.mesh, dict(placements_by_axis(sharding.spec)))
    if sharding.is_fully_replicated:
        return TensorDistAttr(ProcessMesh(sorted(map(process_id, sharding.device_set))), "R")
    # Every cut divides a length that is the number of devices.
    boxes = sharding.devices_indices_map((sharding.num_devices,) * ndim)
    starts = {process_id(d): [part.start or 0 for part in box] for d, box in boxes.items()}
    ids = sorted(starts, key=lambda process: (starts[process], process))
    counts = [len(set(column)) for column in zip(*starts.values(), strict=True)]
    mesh = ProcessMesh(np.reshape(ids, (*counts, len(ids) // math.prod(counts))))
    return TensorDistAttr(mesh, [*map(Shard, range(ndim)), Replicated()])


@cached(4096)
def sharding_of(
    spec: TensorSpec, explicit_axes: tuple[str, ...], host_memory: str | None
) -> NamedSharding:
    """Return the sharding of a tensor's storage, as the user's JAX code would have it."""
    mesh = typed_mesh(spec.process_mesh, explicit_axes)
    return NamedSharding(mesh, partition_spec(spec), memory_kind=host_memory)


def is_storage(sharding: Sharding, dtype: Any) -> bool:
    """Whether our programs can take and return such an array as it is."""
    is_named = isinstance(sharding, NamedSharding) and bool(sharding.mesh.axis_names)
    return is_named and not (sharding.spec.unreduced or sharding.spec.reduced or is_key(dtype))  # type: ignore[attr-defined]


@outside_set_mesh
def as_storage(x: Array, spec: TensorSpec) -> Array:
    """Return an array that lies as `spec` says as storage. Only an unreduced one is copied."""
    host_memory, sharding = host_memory_of(x.sharding), storage_sharding(spec)
    with compat.eval_context():
        if is_key(x.dtype):
            x = jax.random.key_data(x)
        elif unreduced_axes(x.sharding):
            x = in_memory(x, None)
            x = _term_reshaper(x.sharding, spec, to_storage=True)(x)
    return with_sharding(x, sharding.with_memory_kind(host_memory) if host_memory else sharding)


@outside_set_mesh
def as_array(storage: Array, spec: TensorSpec, sharding: Sharding, dtype: Any) -> Array:
    """Return storage as an array with `sharding`, which says the same as `spec`."""
    if is_key(dtype):
        storage = jax.random.wrap_key_data(storage, dtype=dtype)
    elif unreduced_axes(sharding):
        terms = storage if is_traced(storage) else in_memory(storage, None)
        storage = _term_reshaper(sharding, spec, to_storage=False)(terms)
        return storage if is_traced(storage) else in_memory(storage, host_memory_of(sharding))
    return (
        constrained(storage, sharding) if is_traced(storage) else with_sharding(storage, sharding)
    )


@cached(256)
def _term_reshaper(unreduced: Any, spec: TensorSpec, to_storage: bool) -> Any:
    """Return the program that gives terms a leading dim for each Partial axis, or takes it away."""
    splits = [unreduced.spec, partition_spec(spec)]
    old, new = splits if to_storage else splits[::-1]
    shape = spec.geometry.shard_shape if to_storage else spec.block_shape
    mapped = per_device(lambda x: x.reshape(shape), unreduced.mesh, old, new)
    return jax.jit(
        lambda x: mapped(jax.device_put(x, NamedSharding(unreduced.mesh, old))),
        out_shardings=NamedSharding(unreduced.mesh, new),
    )


def constrained(x: Array, sharding: Sharding) -> Array:
    """Return a traced array with a sharding. If it lies otherwise, XLA moves it."""
    if not isinstance(sharding, NamedSharding):
        return jax.device_put(x, sharding)
    if isinstance(sharding.mesh, jax.sharding.Mesh):
        x = jax.device_put(x, sharding)
    # Under jit, device_put takes no notice of the spec on Auto axes.
    pin = jax.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
    is_mixed = sharding.mesh.explicit_axes and sharding.mesh.auto_axes
    return x if is_mixed or host_memory_of(sharding) else pin(x, sharding)


@outside_set_mesh
def storage_from_array(value: Array, spec: TensorSpec) -> Array:
    """Return the storage of a JAX value in a layout without Partial. It can be differentiated."""
    sharding = storage_sharding(spec)
    if not value.size:
        return empty_storage(spec)
    if not spec.geometry.is_plain:
        if is_traced(value):
            value = _in_storage_order(value, spec)
        else:
            value = run_jitted(_bits_in_storage_order, value, spec)
    storage = copied_to(value, sharding)
    return lax.with_sharding_constraint(storage, sharding) if is_traced(storage) else storage


@outside_set_mesh
def copied_to(x: Array, sharding: Sharding) -> Array:
    """Return `jax.device_put(x, sharding)`, in memory of its own."""
    # One of several replicas would share the memory of `x`, even where JAX is told not to.
    may_share = not is_traced(x) and sharding.is_fully_replicated
    return jax.device_put(run_jitted(jnp.copy, x) if may_share else x, sharding, may_alias=False)


def _in_storage_order(value: Array, spec: TensorSpec) -> Array:
    for dim, cut in enumerate(spec.geometry.cuts):
        if not cut.is_plain:
            shape, blocks = (*value.shape[:dim], cut.block, *value.shape[dim + 1 :]), []
            for piece in cut.pieces:
                runs = [
                    lax.slice_in_dim(value, r.start, r.stop, axis=dim) for r in piece or [range(0)]
                ]
                blocks.append(resized(jnp.concatenate(runs, dim), shape))
            value = jnp.concatenate(blocks, dim)
    return value


def _bits_in_storage_order(value: Array, spec: TensorSpec) -> Array:
    return from_bits(_in_storage_order(to_bits(value), spec), value.dtype)
