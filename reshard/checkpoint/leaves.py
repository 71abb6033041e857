"""The leaves of a tree that a checkpoint keeps, under their dotted names."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from reshard.arrays import as_numbers, is_key
from reshard.flat_tree import FlatTree


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float) and not isinstance(leaf, np.generic)


def is_jax_array(leaf: Any) -> bool:
    """Whether this is a JAX array, or stands for one."""
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def committed_sharding(leaf: Any) -> jax.sharding.Sharding | None:
    """Return where a JAX array is bound to lie, or None if it follows its operands anywhere."""
    return leaf.sharding if is_jax_array(leaf) and getattr(leaf, "committed", True) else None


def shared_sharding(leaf: Any) -> jax.sharding.Sharding | None:
    """Return the sharding of a JAX array that lies on several hosts, or else None."""
    sharding = committed_sharding(leaf)
    return sharding if sharding and _spans_hosts(sharding) else None


@functools.lru_cache(maxsize=256)
def _spans_hosts(sharding: Any) -> bool:
    return len({device.process_index for device in sharding.device_set}) > 1


def flattened(tree: Any) -> FlatTree:
    """Return a tree flattened with numbers counted as arrays."""
    return FlatTree(tree, int, float, jax.ShapeDtypeStruct)


def as_stored(leaf: Any) -> Any:
    """Return a leaf as what is stored for it, or as a stand-in of that shape and dtype."""
    if is_number(leaf):
        wide = np.asarray(leaf)
        if wide.dtype.kind not in "if":
            return wide
        # 32 bits open without jax_enable_x64, so they are used wherever they are exact.
        with np.errstate(over="ignore"):
            narrow = wide.astype(f"{wide.dtype.kind}4")
        return narrow if narrow == wide else wide
    if not is_key(leaf.dtype):
        return leaf
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    return as_numbers(leaf.shape, leaf.dtype) if is_abstract else jax.random.key_data(leaf)
