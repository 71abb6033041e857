"""`Location`: where a tensor lies, and as which kind of object the caller has it."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np
from jax.sharding import NamedSharding, Sharding

from reshard.devices.arrays import as_numbers, host_memory_of, is_key
from reshard.devices.meshes import storage_sharding
from reshard.layout.dist_attr import TensorDistAttr, as_layout, on_explicit_axes, resolved
from reshard.layout.spec import TensorSpec
from reshard.storage import native
from reshard.utils.caches import cached
from reshard.utils.units import counted


@attrs.frozen(cache_hash=True)
class Location:
    """A layout, with all that JAX keeps beside it.

    Attributes:
        explicit_axes: Those of the layout's mesh. They stand here too, so that they count when
            places are compared.
        host_memory: The kind of memory that the tensor is offloaded to, if it is.
        sharding: If the tensor is a `jax.Array` and not a `DistTensor`, its very sharding.
    """

    layout: TensorDistAttr
    explicit_axes: tuple[str, ...] = ()
    host_memory: str | None = None
    sharding: Sharding | None = None


def location_of_layout(layout: TensorDistAttr, host_memory: str | None = None) -> Location:
    return _place_of_layout(layout, layout.process_mesh.explicit_axes, host_memory)


@cached(4096)
def _place_of_layout(
    layout: TensorDistAttr, explicit_axes: tuple[str, ...], host_memory: str | None
) -> Location:
    return Location(on_explicit_axes(layout, explicit_axes), explicit_axes, host_memory)


@cached(4096)
def location_of_sharding(sharding: Sharding, ndim: int) -> Location:
    is_named = isinstance(sharding, NamedSharding) and sharding.mesh.axis_names
    if is_named and len(spec := sharding.spec.partitions) > ndim:  # type: ignore[attr-defined]
        raise ValueError(
            f"Its sharding has an entry for {counted(len(spec), 'dim')}, {spec}, but it has "
            f"{ndim}. Give it a shorter PartitionSpec."
        )
    layout = as_layout(sharding) if is_named else native.layout_of(sharding, ndim)
    return Location(layout, layout.process_mesh.explicit_axes, host_memory_of(sharding), sharding)


def location_for_keys(location: Location, ndim: int) -> Location:
    """Return a location as that of a JAX array, since random keys are never a `DistTensor`."""
    if location.sharding is not None:
        return location
    spec = TensorSpec((location.layout.process_mesh.size,) * ndim, np.uint32, location.layout)
    if not spec.geometry.is_plain:
        raise ValueError(
            f"Random keys cannot lie as {location.layout}. Use R, or even, plain cuts."
        )
    return location_of_sharding(
        native.sharding_of(spec, location.explicit_axes, location.host_memory), ndim
    )


@cached(8192)
def spec_at(shape: tuple[int, ...], dtype: Any, location: Location) -> TensorSpec:
    """Return the spec of a tensor at a location. For random keys, it is that of their integers."""
    layout = resolved(location.layout, len(shape))
    if is_key(dtype):
        data = as_numbers(shape, dtype)
        shape, dtype = data.shape, data.dtype
    spec = TensorSpec(shape, dtype, layout)
    for dim, cut in enumerate(spec.geometry.cuts if location.sharding is not None else ()):
        if cut.is_padded:
            raise ValueError(
                f"A jax.Array cannot have its dim {dim}, of length {shape[dim]}, cut into "
                f"{cut.count} pieces. Pad it, or give it a TensorDistAttr(mesh, placements), since "
                "a DistTensor may be uneven."
            )
    return spec


@cached(8192)
def sharding_at(spec: TensorSpec, dtype: Any, location: Location) -> Sharding:
    """Return the sharding in which a program should make the storage for a location."""
    if location.sharding is not None and native.is_storage(location.sharding, dtype):
        return location.sharding
    sharding = storage_sharding(spec)
    return sharding.with_memory_kind(location.host_memory) if location.host_memory else sharding
