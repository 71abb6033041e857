"""The boundary: what an array leaf may be, and what may stand as its target."""

from __future__ import annotations

from typing import Any

import attrs
import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from reshard.devices.arrays import is_key, is_single_device, is_traced
from reshard.devices.meshes import mesh_that_is_set
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr
from reshard.layout.placements import Placement
from reshard.layout.spec import TensorSpec
from reshard.storage.locations import (
    Location,
    location_for_keys,
    location_of_layout,
    location_of_sharding,
)
from reshard.tensor.dist_tensor import DistTensor, location_of
from reshard.utils.caches import cached

ARRAYS = (DistTensor, jax.Array, np.ndarray, np.generic, TensorSpec)
"""The leaves that have a layout or can be given one."""
NUMBERS = (bool, int, float, complex)


@attrs.frozen(cache_hash=True)
class Leaf:
    """All about an array leaf but its data.

    Attributes:
        location: Where it lies. Data on the host, an array that JAX has not committed to its
            device, and a traced array have none.
        is_jax_array: Whether it is one, or stands for one.
        is_weak: Whether its type is weak, as that of a Python number is.
    """

    shape: tuple[int, ...]
    dtype: Any
    location: Location | None = None
    is_jax_array: bool = False
    is_weak: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def host_memory(self) -> str | None:
        return self.location.host_memory if self.location else None


_leaf = cached(8192)(Leaf)


def described(x: Any) -> Leaf:
    """Describe one of `ARRAYS` or `NUMBERS`, or a `jax.ShapeDtypeStruct`."""
    if isinstance(x, DistTensor):
        return _leaf(x.shape, x.dtype, location_of(x), False, x.weak_type)
    if isinstance(x, jax.Array):
        is_bound = not is_traced(x) and x.committed
        return _array_leaf(
            x.shape, x.dtype, x.sharding if is_bound else None, getattr(x, "weak_type", False)
        )
    if isinstance(x, TensorSpec):
        return _leaf(x.shape, x.dtype, location_of_layout(x.dist_attr))
    dtype = jax.dtypes.canonicalize_dtype(
        x.dtype if hasattr(x, "dtype") else type(x), allow_extended_dtype=True
    )
    if isinstance(x, jax.ShapeDtypeStruct):
        return _array_leaf(x.shape, dtype, x.sharding, x.weak_type)
    return _leaf(np.shape(x), dtype)


@cached(8192)
def _array_leaf(
    shape: tuple[int, ...], dtype: Any, sharding: Sharding | None, is_weak: bool = False
) -> Leaf:
    location = None
    # An array on one device of another backend is as good as data on the host.
    if sharding and not (
        is_single_device(sharding) and sharding.device_set.isdisjoint(jax.devices())
    ):
        location = location_of_sharding(sharding, len(shape))
    return Leaf(shape, dtype, location, True, is_weak)


def is_target(x: Any) -> bool:
    """Whether this is one target, although JAX would take it for a tree of several or none."""
    listed = isinstance(x, list | tuple) and bool(x) and all(isinstance(p, Placement) for p in x)
    return x is None or listed or isinstance(x, DistTensor)


def location_for(target: Any, leaf: Leaf) -> Location | None:
    """Return where `target` asks a leaf to lie, or None if it is to stay as it is."""
    location = _location_for(target, leaf)
    return location_for_keys(location, leaf.ndim) if location and is_key(leaf.dtype) else location


def _location_for(target: Any, leaf: Leaf) -> Location | None:
    host_memory = leaf.host_memory
    if isinstance(target, TensorDistAttr):
        return location_of_layout(target, host_memory)
    if isinstance(target, Sharding):
        return location_of_sharding(target, leaf.ndim)
    if isinstance(target, DistTensor | TensorSpec | jax.Array | jax.ShapeDtypeStruct):
        return described(target).location or _location_for(None, leaf)
    if isinstance(target, jax.Device):
        return location_of_sharding(make_single_device_sharding(target), leaf.ndim)
    if target is None and leaf.is_jax_array:
        return None
    is_tensor = leaf.location is not None and leaf.location.sharding is None
    if isinstance(target, PartitionSpec) and not is_tensor and (mesh := mesh_for_specs(leaf)):
        return location_of_sharding(NamedSharding(mesh, target, memory_kind=host_memory), leaf.ndim)
    if target is None or leaf.location is None or is_single_device(leaf.location.sharding):
        raise TypeError(
            f"Its target is {target!r}, which names no mesh. Give it a NamedSharding, or a "
            "TensorDistAttr(mesh, placements)."
        )
    return location_of_layout(as_dist_attr(target, leaf.location.layout.process_mesh), host_memory)


def mesh_for_specs(*leaves: Leaf) -> Any:
    """Return the JAX mesh whose axes a bare `PartitionSpec` names, if there is one.

    That is the mesh of `jax.set_mesh`, or else that of the first sharded array.
    """
    if not (abstract := jax.sharding.get_abstract_mesh()).empty:
        return abstract if (concrete := mesh_that_is_set()).empty else concrete
    shardings = (leaf.location.sharding for leaf in leaves if leaf.location)
    return next((s.mesh for s in shardings if isinstance(s, NamedSharding)), None)


def about(name: str, function: Any, *arguments: Any) -> Any:
    """Call `function`, and name the leaf in what it raises about bad input."""
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Leaf {name!r}: {error}" if name else str(error)) from None
