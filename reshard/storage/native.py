"""Storage from JAX's own arrays, and the checks on an array that JAX hands back."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from reshard.arrays import empty_storage
from reshard.collectives.wire import from_bits, to_bits
from reshard.devices import outside_set_mesh, storage_sharding
from reshard.functions.blocks import resized
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Partial, Placement, Replicated, Shard
from reshard.layout.spec import TensorSpec


def is_traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def restored(leaf: Any, spec: TensorSpec) -> Array:
    """Return a pytree leaf as the storage of `spec`, back on its devices if JAX moved it."""
    if leaf.shape != spec.geometry.storage_shape:
        raise ValueError(
            f"A DistTensor of shape {spec.shape} in layout {spec.dist_attr} needs storage of "
            f"shape {spec.geometry.storage_shape}, but holds {leaf.shape}. jax.tree.map sees "
            "storage, not values: use reshard.spmd for anything that is not elementwise."
        )
    if is_traced(leaf) or getattr(leaf, "sharding", None) == storage_sharding(spec):
        return leaf
    with jax.ensure_compile_time_eval():
        return jax.device_put(leaf, storage_sharding(spec)) if leaf.size else empty_storage(spec)


def spread_layout_of(x: Array | jax.ShapeDtypeStruct) -> TensorDistAttr | None:
    """Return the layout of `x` if it lies on several devices."""
    spread = x.sharding is not None and x.sharding.num_devices > 1
    return layout_of(x) if spread else None


def layout_of(x: Array | jax.ShapeDtypeStruct) -> TensorDistAttr | None:
    """Return the layout whose storage is `x` as it lies, if there is one."""
    sharding, numbers = x.sharding, process_numbers()
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.axis_names:
        if not sharding.is_fully_replicated:
            return None
        ids = sorted(numbers[device] for device in sharding.device_set)
        return TensorDistAttr(ProcessMesh(ids), "R")
    if sharding.spec.unreduced:
        return None
    return TensorDistAttr(mesh_of(sharding.mesh), placements_in(sharding))


def placements_in(sharding: NamedSharding) -> list[Placement]:
    """Return the placement on each axis of a sharding's mesh."""
    names, unreduced = sharding.mesh.axis_names, sharding.spec.unreduced
    placements: list[Placement] = [Partial() if n in unreduced else Replicated() for n in names]
    for dim, axes in enumerate(sharding.spec.partitions):
        for order, axis in enumerate(axes if isinstance(axes, tuple) else [axes]):
            if axis in names:
                placements[names.index(axis)] = Shard(dim, shard_order=order)
    return placements


def mesh_of(mesh: Mesh | AbstractMesh) -> ProcessMesh:
    """Return a JAX mesh as a `ProcessMesh`. The processes of an abstract one count from 0."""
    if isinstance(mesh, AbstractMesh):
        ids = np.arange(mesh.size).reshape(mesh.axis_sizes).tolist()
    else:
        ids = np.vectorize(process_numbers().__getitem__)(mesh.devices)
    return ProcessMesh(ids, list(map(str, mesh.axis_names)))


@functools.cache
def process_numbers() -> dict[Any, int]:
    return {device: number for number, device in enumerate(jax.devices())}


@outside_set_mesh
def storage_from_array(value: Array, spec: TensorSpec) -> Array:
    """Return the storage of a JAX value in a layout without Partial. It can be differentiated."""
    sharding = storage_sharding(spec)
    if not value.size:
        return empty_storage(spec)
    if not spec.geometry.is_plain:
        value = (_in_storage_order if is_traced(value) else _bits_in_storage_order)(value, spec)
    # A weak type would let later arithmetic change the dtype.
    value = lax.convert_element_type(value, spec.dtype)
    storage = jax.device_put(value, sharding, may_alias=False)
    return lax.with_sharding_constraint(storage, sharding) if is_traced(storage) else storage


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


@functools.partial(jax.jit, static_argnums=1)
def _bits_in_storage_order(value: Array, spec: TensorSpec) -> Array:
    return from_bits(_in_storage_order(to_bits(value), spec), value.dtype)
