"""JAX's meshes, specs and shardings, known by their attributes so that layouts need no JAX."""

from __future__ import annotations

from typing import Any

from reshard.layout.placements import Partial, Placement, Shard


def is_jax_mesh(x: object) -> bool:
    return hasattr(x, "axis_names") and hasattr(x, "axis_types")


def is_partition_spec(x: object) -> bool:
    return hasattr(x, "partitions") and hasattr(x, "unreduced")


def is_named_sharding(x: object) -> bool:
    return hasattr(x, "memory_kind") and is_partition_spec(getattr(x, "spec", None))


def placements_by_axis(spec: Any) -> list[tuple[str, Placement]]:
    """Return each mesh axis that a `PartitionSpec` cuts by or leaves unreduced."""
    # Before JAX 0.12, whatever is unreduced is a sum.
    kind = getattr(getattr(spec, "unreduced_kind", None), "name", "sum")
    found: list[tuple[str, Placement]] = [(str(axis), Partial(kind)) for axis in spec.unreduced]
    for dim, axes in enumerate(spec.partitions):
        if axes is not None and axes is not spec.UNCONSTRAINED:
            names = axes if isinstance(axes, tuple) else [axes]
            found += [(str(name), Shard(dim, shard_order=n)) for n, name in enumerate(names)]
    return found
