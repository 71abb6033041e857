"""Storage from the blocks of single processes, and those blocks again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.wire import from_bits, to_bits
from reshard.devices.arrays import is_traced, storage_from_shards
from reshard.devices.meshes import everywhere, local_devices, storage_sharding
from reshard.devices.programs import outside_set_mesh, run_jitted
from reshard.functions.blocks import resized
from reshard.layout.dist_attr import TensorDistAttr, resolved
from reshard.layout.mesh import position_of, ranks_along
from reshard.layout.spec import TensorSpec
from reshard.storage.gradients import as_terms_of_value, as_value_of_terms
from reshard.storage.host import blank_blocks, check_width, local_shards, narrowed_dtype
from reshard.storage.replicas import check_replicas


@outside_set_mesh
def storage_from_blocks(
    blocks: Mapping[int, Any], dist_attr: TensorDistAttr, shape: Sequence[int] | None
) -> tuple[Array, TensorSpec]:
    """Check blocks by process id against a layout, and return them as storage with its spec."""
    if not isinstance(blocks, Mapping) or not isinstance(dist_attr, TensorDistAttr):
        raise TypeError("from_local takes a dict from process id to block, and a TensorDistAttr.")
    mesh = dist_attr.process_mesh
    arrays = {mesh.process_ids[position_of(mesh, p)]: _as_array(b) for p, b in blocks.items()}
    traced = any(map(is_traced, arrays.values()))
    needed = mesh.process_ids if traced or shape is None else local_devices(mesh)
    if (missing := [process for process in needed if process not in arrays]) or not arrays:
        raise ValueError(
            f"from_local lacks the blocks of processes {missing or list(mesh.process_ids)}. Give "
            "one for every process of the mesh, or shape= and those of this host's devices."
        )
    first = next(iter(arrays.values()))
    spec = TensorSpec(
        shape_of_blocks(arrays, dist_attr) if shape is None else shape, first.dtype, dist_attr
    )
    check_width(spec.dtype)
    for process, block in arrays.items():
        expected = spec.local_shape(process)
        if (block.shape, block.dtype) != (expected, first.dtype):
            raise ValueError(
                f"The block of process {process} is {block.dtype} of shape {block.shape}, but "
                f"layout {spec.dist_attr} of a tensor of shape {spec.shape} gives it {spec.dtype} "
                f"of shape {expected}. Cuts are ceil-sized unless Shard(sizes=...) names them."
            )
    check_replicas(arrays, spec)
    if traced:
        ordered = [arrays[process] for process in mesh.process_ids]
        return as_value_of_terms(_traced_storage(spec, *ordered), spec), spec
    return storage_from_shards(spec, lambda p: _shard(arrays[p], spec, p)), spec


@outside_set_mesh
def block_of(storage: Array, spec: TensorSpec, process: int) -> Array:
    """Return one process's block without padding."""
    shape = spec.local_shape(process)
    if is_traced(storage):
        return as_terms_of_value(storage, spec)[_place_of(spec, process)].reshape(shape)
    if (shard := local_shards(storage, spec).get(process)) is None:
        raise ValueError(
            f"The block of process {process} lies on another host. This one holds those of "
            f"{list(local_devices(spec.process_mesh))}; use numpy() for the whole value."
        )
    if shard.shape == shape:
        return shard
    return run_jitted(_reshaped, shard, spec.block_shape, shape, shape)


def _reshaped(
    x: Array, old: tuple[int, ...], new: tuple[int, ...], final: tuple[int, ...]
) -> Array:
    return from_bits(resized(to_bits(x).reshape(old), new).reshape(final), x.dtype)


def _as_array(block: Any) -> Any:
    if isinstance(block, Array):
        return block
    array = np.asarray(block)
    # Python's numbers have no width of their own to keep.
    return array if hasattr(block, "dtype") else array.astype(narrowed_dtype(array))


def _shard(block: Any, spec: TensorSpec, process: int) -> Any:
    if isinstance(block, Array):
        return run_jitted(
            _reshaped, block, block.shape, spec.block_shape, spec.geometry.shard_shape
        )
    shard = blank_blocks(spec, [process], is_adopted=True)[process]
    shard[tuple(map(slice, block.shape))] = block
    return shard.reshape(spec.geometry.shard_shape)


def shape_of_blocks(blocks: Mapping[int, Any], dist_attr: TensorDistAttr) -> list[int]:
    mesh, ranks = dist_attr.process_mesh, {block.ndim for block in blocks.values()}
    if len(ranks) > 1:
        raise ValueError(f"The blocks have {sorted(ranks)} dims. Give them all the same number.")
    (ndim,) = ranks
    placements, shape = resolved(dist_attr, ndim).placements, []
    for dim in range(ndim):
        axes = tuple(axis for axis, placement in enumerate(placements) if placement.is_shard(dim))
        lengths = [blocks[process].shape[dim] for process in mesh.process_ids]
        pieces = zip(ranks_along(mesh.shape, axes)[::-1].tolist(), lengths[::-1], strict=True)
        shape.append(sum(dict(pieces).values()))
    return shape


def _place_of(spec: TensorSpec, process: int) -> tuple[slice, ...]:
    """Return where a process's block, without padding, lies in the storage."""
    position = position_of(spec.process_mesh, process)
    coordinates = list(map(int, np.unravel_index(position, spec.process_mesh.shape)))
    place = [slice(coordinates[axis], coordinates[axis] + 1) for axis in spec.geometry.partial_axes]
    for dim, length in enumerate(spec.local_shape(process)):
        start = int(spec.geometry.piece_numbers(dim)[position]) * spec.block_shape[dim]
        place.append(slice(start, start + length))
    return tuple(place)


def _traced_storage(spec: TensorSpec, *blocks: Array) -> Array:
    """Return traced blocks as storage. Of replicas, the first stands for all."""
    sharding = everywhere(spec.process_mesh)
    firsts = np.unique(spec.geometry.block_numbers, return_index=True)[1]
    padded = [resized(jax.device_put(blocks[i], sharding), spec.block_shape) for i in firsts]
    terms = spec.geometry.storage_shape[: len(spec.geometry.partial_axes)]
    grid = jnp.stack(padded).reshape(
        *terms, *(len(c.pieces) for c in spec.geometry.cuts), *spec.block_shape
    )
    lead, ndim = len(terms), spec.ndim
    order = [*range(lead), *(lead + n for dim in range(ndim) for n in (dim, dim + ndim))]
    storage = grid.transpose(order).reshape(spec.geometry.storage_shape)
    return lax.with_sharding_constraint(storage, storage_sharding(spec))
