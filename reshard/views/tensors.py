"""A stored tensor as the data of its picture, with the numbers if they are few and at hand."""

from __future__ import annotations

import jax
import numpy as np

from reshard.devices.meshes import local_devices
from reshard.drawing.model import DrawnTensor, Numbers
from reshard.drawing.numbers import is_small
from reshard.storage import native
from reshard.tensor.dist_tensor import DistTensor, spec_of
from reshard.views.layouts import drawn_spec

_MOST_TO_REDUCE = 32
"""The value of a Partial tensor takes a program, which compiles slowly for more processes."""


def drawn_tensor(tensor: DistTensor) -> DrawnTensor | None:
    """Describe a tensor, unless `jax.tree.map` has put something other than an array in it."""
    try:
        spec = spec_of(tensor)
    except (AttributeError, TypeError, ValueError):
        return None
    slow = spec.geometry.partial_axes and spec.process_mesh.size > _MOST_TO_REDUCE
    wanted = is_small(spec.shape) and not slow
    # With several hosts a value takes a collective, which would hang if only one of them prints.
    if not wanted or not _is_readable(tensor) or jax.process_count() > 1:
        return drawn_spec(spec)
    shards = {shard.device: shard.data for shard in tensor.storage.addressable_shards}
    blocks = {}
    for process, device in local_devices(spec.process_mesh).items():
        padded = np.asarray(shards[device]).reshape(spec.block_shape)
        blocks[process] = np.asarray(padded[tuple(map(slice, spec.local_shape(process)))])
    return drawn_spec(spec)._replace(numbers=Numbers(tensor.numpy(), blocks))


def _is_readable(tensor: DistTensor) -> bool:
    (leaf,), _ = tensor.tree_flatten()
    concrete = isinstance(leaf, jax.Array) and not native.is_traced(leaf)
    return concrete and not leaf.is_deleted() and leaf.shape == tensor.shape
