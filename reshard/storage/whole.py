"""The whole value of a tensor's storage, on the host."""

from __future__ import annotations

import jax
from jax import Array

from reshard.devices.arrays import is_traced
from reshard.devices.meshes import jax_mesh, one_device_per_host
from reshard.functions.registry import current_registry
from reshard.layout.changes import with_placement
from reshard.layout.dist_attr import replicated
from reshard.layout.spec import TensorSpec
from reshard.runtime.prepared import prepare_one
from reshard.storage.host import HostArray, value_of
from reshard.utils import compat
from reshard.utils.caches import cached


def whole_value(storage: Array, spec: TensorSpec) -> HostArray:
    """Return the value, with Partial reduced. All hosts must call it, unless each holds it all."""
    if is_traced(storage):
        raise TypeError(
            "A traced DistTensor has no value yet. Use to_jax() under jit or grad, or run "
            "jax.numpy code on it through reshard.spmd."
        )
    if len(hosts_with_the_value(spec)) == jax.process_count():
        return value_of(storage, spec)
    layout = with_placement(spec.dist_attr, spec.geometry.partial_axes)
    if jax.process_count() > 1:
        layout = replicated(one_device_per_host())
    with compat.eval_context():
        prepared = prepare_one(spec, layout, None, current_registry())
        return value_of(prepared.run([storage])[0], prepared.routes[0].result)


def logged_value(storage: Array, spec: TensorSpec) -> HostArray:
    """As `whole_value`, but if each host of the mesh has the value, any of them may ask alone."""
    if is_traced(storage) or not (holders := hosts_with_the_value(spec)):
        return whole_value(storage, spec)
    if jax.process_index() not in holders:
        raise ValueError(
            f"This host has no device in the tensor's mesh. Read it on one of the hosts "
            f"{sorted(holders)[:8]}, or call numpy() on every host."
        )
    return value_of(storage, spec)


@cached(1024)
def hosts_with_the_value(spec: TensorSpec) -> frozenset[int]:
    """Return the hosts of the mesh if each has every block, with no terms to reduce, or none."""
    hosts = [device.process_index for device in jax_mesh(spec.process_mesh).devices.flat]
    numbers = spec.geometry.block_numbers.tolist()
    is_whole = len({*zip(hosts, numbers, strict=True)}) == len({*numbers}) * len({*hosts})
    return frozenset(hosts if is_whole and not spec.geometry.partial_axes else ())
