"""Arguments that are not DistTensors: how they lie, and how they get onto a program's mesh."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from reshard.devices.arrays import in_memory, is_traced
from reshard.devices.compile_only import check_can_run
from reshard.devices.meshes import mesh_that_is_set, storage_sharding
from reshard.ir.arguments import Plain
from reshard.layout.spec import TensorSpec
from reshard.storage.host import narrowed_dtype
from reshard.storage.native import as_storage
from reshard.utils import compat


def plain_argument(x: Any) -> Plain:
    if isinstance(x, np.ndarray | np.generic) and x.dtype.itemsize >= 8:
        narrowed_dtype(np.asarray(x))  # It refuses what JAX would wrap around.
    aval = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    sharding, is_hidden = None, False
    if not is_traced(x) or (x := compat.value_under(x)) is not None:
        sharding = getattr(x, "sharding", None)
    elif aval.sharding.mesh.explicit_axes:
        sharding, mesh = aval.sharding, mesh_that_is_set()
        if not mesh.empty and mesh.abstract_mesh == aval.sharding.mesh:
            sharding = NamedSharding(mesh, aval.sharding.spec)
    else:
        is_hidden = True
    is_spread = sharding and sharding.num_devices > 1
    return Plain(aval.shape, aval.dtype, aval.weak_type, sharding if is_spread else None, is_hidden)


def as_it_lies(x: Any, spec: TensorSpec) -> Any:
    """Return a plain argument, which lies as `spec` says, as storage in device memory."""
    if is_traced(x):
        return placed(x, storage_sharding(spec))
    return in_memory(as_storage(x, spec), None)


def placed(x: Any, sharding: NamedSharding) -> Any:
    """Return a plain argument such that a program which wants it in `sharding` accepts it."""
    if not isinstance(x, Array):
        return x
    traced = is_traced(x)
    if not traced and x.sharding == sharding:
        return x
    if not traced or compat.value_under(x) is not None:
        check_can_run()
    # Across hosts, `device_put` gathers an uncommitted array to compare it, and `jit` does not.
    if not sharding.is_fully_addressable and not jax.typeof(x).sharding.mesh.explicit_axes:
        value = compat.value_under(x) if traced else x
        if not getattr(value, "committed", False):
            return x
    return jax.device_put(x, sharding)
