"""A partition as one function under `jax.jit`, from storage to storage."""

from __future__ import annotations

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from reshard.devices import jax_mesh, storage_sharding
from reshard.functions.blocks import with_padding
from reshard.layout.spec import TensorSpec
from reshard.propagation.offloading import fetched
from reshard.propagation.partition import Partition
from reshard.propagation.schedule.lowering import run_schedule


def jitted(partition: Partition) -> jax.stages.Wrapped:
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
        return [
            x if value.is_opaque else as_shard(x, made).reshape(spec.geometry.shard_shape)
            for x, (value, made), spec in zip(
                results, schedule.outputs, partition.results, strict=True
            )
        ]

    per_device = jax.shard_map(
        spmd,
        mesh=jax_mesh(mesh),
        in_specs=tuple(map(inside, partition.arguments)),
        out_specs=[*map(inside, partition.results)],
        check_vma=False,
    )
    made = [*map(storage_sharding, partition.results)]
    return jax.jit(per_device, out_shardings=made, donate_argnums=partition.donated)


def as_shard(block: Array, spec: TensorSpec) -> Array:
    """Return a block as one device's part of the storage, with zeros in its padding."""
    # A weak type would let later arithmetic change the dtype.
    strong = lax.convert_element_type(block, spec.dtype)
    return with_padding(strong, spec).reshape(spec.geometry.shard_shape)
