"""The whole value of a tensor's storage, on the host."""

from __future__ import annotations

import jax
from jax import Array

from reshard import compat
from reshard.devices import one_device_per_host
from reshard.functions.registry import current_registry
from reshard.layout.changes import with_placement
from reshard.layout.dist_attr import replicated
from reshard.layout.spec import TensorSpec
from reshard.runtime.prepared import prepare_one
from reshard.storage.host import HostArray, has_every_block, value_of
from reshard.storage.native import is_traced


def whole_value(storage: Array, spec: TensorSpec) -> HostArray:
    """Return the value, with Partial reduced. All hosts must call it, unless each holds it all."""
    if is_traced(storage):
        raise TypeError(
            "A traced DistTensor has no value yet. Use to_jax() under jit or grad, or run "
            "jax.numpy code on it through reshard.spmd."
        )
    if has_every_block(spec):
        return value_of(storage, spec)
    layout = with_placement(spec.dist_attr, spec.geometry.partial_axes)
    if jax.process_count() > 1:
        layout = replicated(one_device_per_host())
    with compat.eval_context():
        prepared = prepare_one(spec, layout, None, current_registry())
        return value_of(prepared.run([storage])[0], prepared.routes[0].result)
