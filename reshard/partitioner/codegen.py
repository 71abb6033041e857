"""A partition as one function under `jax.jit`, from storage to storage, and its launch.

Where there are several hosts, they compare the program and its plain arguments before each launch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from reshard.devices.arrays import is_traced
from reshard.devices.hosts.agreement import agreement_on
from reshard.devices.hosts.facts import Fact, value_facts
from reshard.devices.meshes import storage_sharding
from reshard.devices.programs import launcher, per_device
from reshard.functions.blocks import with_padding
from reshard.ir.offloading import fetched
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.partition import Partition
from reshard.partitioner.schedule.lowering import run_schedule
from reshard.utils import compat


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


def checked_launcher(
    build: Callable[[], Callable[..., Any]],
    mesh: ProcessMesh,
    facts: Callable[[], Iterable[Fact]],
    plain: Mapping[int, str],
) -> Callable[..., Any]:
    """Return the program that `build` makes. If that refuses, hosts first compare their facts.

    Args:
        plain: The names of the arguments that are not tensors, by their numbers.
    """
    agreement = agreement_on([mesh], facts)
    try:
        launch = launcher(build(), mesh)
    except (TypeError, ValueError):
        if agreement:
            agreement.check()
        raise
    if agreement is None:
        return launch

    def checked(*arrays: Any) -> Any:
        if any(map(is_traced, arrays)):
            agreement.check_once()
            return launch(*arrays)
        values = value_facts((f"argument {name}", arrays[n]) for n, name in plain.items())
        with agreement.in_step(values):
            return launch(*arrays)

    return checked
