"""A partition as one function under `jax.jit`, from storage to storage."""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from reshard.devices import compat
from reshard.devices.meshes import storage_sharding
from reshard.devices.programs import per_device
from reshard.functions.blocks import with_padding
from reshard.ir.offloading import fetched
from reshard.layout.spec import TensorSpec
from reshard.partitioner.partition import Partition
from reshard.partitioner.schedule.lowering import run_schedule


def jitted(partition: Partition, weak_results: Sequence[bool]) -> jax.stages.Wrapped:
    schedule, refinement = partition.schedule, partition.refinement
    mesh = refinement.mesh if refinement else partition.mesh

    def inside(spec: TensorSpec) -> PartitionSpec:
        found = storage_sharding(spec).spec
        return refinement.partition_spec(found) if refinement else found

    def spmd(*shards: Array) -> list[Array]:
        blocks = [
            x.reshape(s.block_shape) for x, s in zip(shards, partition.arguments, strict=True)
        ]
        results = map(fetched, run_schedule(schedule, blocks, {}, mesh, schedule.options))
        made = [
            x if value.is_opaque else as_shard(x, own).reshape(spec.geometry.shard_shape)
            for x, (value, own), spec in zip(
                results, schedule.outputs, partition.results, strict=True
            )
        ]
        pairs = zip(made, weak_results, strict=True)
        return [compat.weakly_typed(x) if is_weak else x for x, is_weak in pairs]

    mapped = per_device(
        spmd, mesh, tuple(map(inside, partition.arguments)), [*map(inside, partition.results)]
    )
    made = [*map(storage_sharding, partition.results)]
    return jax.jit(mapped, out_shardings=made, donate_argnums=partition.donated)


def as_shard(block: Array, spec: TensorSpec) -> Array:
    """Return a block as one device's part of the storage, with zeros in its padding."""
    strong = lax.convert_element_type(block, spec.dtype)
    return with_padding(strong, spec).reshape(spec.geometry.shard_shape)
