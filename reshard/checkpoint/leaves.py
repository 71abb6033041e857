"""The leaves of a tree that a checkpoint keeps, under their dotted names."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from reshard.checkpoint.stateless import check_stateless
from reshard.devices.arrays import as_numbers, is_key
from reshard.storage.host import HostArray
from reshard.tensor.flat_tree import FlatTree
from reshard.utils.caches import cached

_ENCODING = "utf-8", "surrogatepass"


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float) and not isinstance(leaf, np.generic)


def is_text(leaf: Any) -> bool:
    return isinstance(leaf, str | bytes)


def is_python_value(leaf: Any) -> bool:
    return is_number(leaf) or is_text(leaf)


def is_large_integer(leaf: Any) -> bool:
    """Whether this is an integer that no dtype holds. It is stored as text, in hexadecimal."""
    return isinstance(leaf, int) and not -(2**63) <= leaf < 2**64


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


@cached(256)
def _spans_hosts(sharding: Any) -> bool:
    return len({device.process_index for device in sharding.device_set}) > 1


def flattened(tree: Any) -> FlatTree:
    """Return a tree flattened with numbers and text counted as arrays.

    Any other leaf is not stored, and so is refused if it can hold state.
    """
    flat = FlatTree(tree, int, float, str, bytes, jax.ShapeDtypeStruct)
    kept = set(flat.numbers)
    for number, (name, leaf) in enumerate(zip(flat.outline.names, flat.leaves, strict=True)):
        if number not in kept:
            check_stateless(name, leaf, is_setting=number in flat.outline.settings)
    return flat


def as_stored(leaf: Any) -> Any:
    """Return a leaf as what is stored for it, or as a stand-in of that shape and dtype.

    >>> as_stored("abc"), as_stored(2**64).tobytes()
    (array([97, 98, 99], dtype=uint8), b'0x10000000000000000')
    """
    if is_large_integer(leaf):
        leaf = hex(leaf)
    if is_text(leaf):
        return np.frombuffer(leaf.encode(*_ENCODING) if isinstance(leaf, str) else leaf, np.uint8)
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


def can_be_read_as(leaf: Any, shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether a tensor has a form in which a Python value like `leaf` is stored."""
    return (len(shape), dtype) == (1, np.uint8) or (is_number(leaf) and not shape)


def as_python_value(name: str, array: HostArray, leaf: Any) -> Any:
    """Return what `as_stored` made of a number or of text, as the kind of thing that `leaf` is."""
    if not array.ndim:
        return array.item()
    if isinstance(leaf, bytes):
        return array.tobytes()
    try:
        text = array.tobytes().decode(*_ENCODING)
        if isinstance(leaf, str):
            return text
        if is_large_integer(number := int(text, 16)) and hex(number) == text:
            return number
    except ValueError:
        pass
    raise ValueError(
        f"{name!r} has the type {type(leaf).__name__} in `like`, but the checkpoint has the bytes "
        f"{array[:20].tobytes()!r} for it. Make that leaf match."
    )
