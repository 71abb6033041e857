"""Rules for random keys, which are replicated, and for the bits that are drawn from them.

With `jax_threefry_partitionable`, an element's bits are a hash of the key and of its flat index.
So a device can make just its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from reshard.ir.graph import Op
from reshard.rules.indices import held_indices
from reshard.rules.rule import Rule, Strategy, einsum
from reshard.utils import compat

_WORD = 1 << 32
_HASH_FLOPS = 120
"""Threefry's 20 rounds, each of an addition, a rotation and an exclusive or, and its key's sums."""
_ON_KEYS = "random_clone random_fold_in random_seed random_split random_unwrap random_wrap"


def is_drawn_whole(op: Op) -> bool:
    """Whether an op draws bits that depend on more than their own index."""
    if op.name != "random_bits":
        return False
    with op.as_traced():
        is_partitionable = compat.is_threefry_partitionable()
    return not is_partitionable or op.inputs[0].dtype != jax.random.key_dtype("threefry2x32")


def _bits(op: Op) -> Rule:
    dims = [dim if length < _WORD // 2 else None for dim, length in enumerate(op.outputs[0].shape)]
    factors = einsum([], *[dims] * len(op.outputs))
    return Rule(factors, local=_bits_block, flops=_flops, scratch=_scratch)


def _flops(op: Op, at: Strategy) -> int:
    return _HASH_FLOPS * math.prod(at.results[0].block_shape)


def _scratch(op: Op, at: Strategy) -> int:
    """The hash works on two words for each element."""
    return 8 * math.prod(at.results[0].block_shape)


def _bits_block(op: Op, at: Strategy, keys: Array) -> Sequence[Array]:
    spec, batch = at.results[0], keys.ndim
    if not any(spec.geometry.chains):
        return op.bind(keys)
    data = jax.random.key_data(keys)
    for dim in range(batch):
        if spec.geometry.chains[dim]:
            data = jnp.take(data, held_indices(spec, dim), dim, mode="clip")
    indices = [held_indices(spec, dim) for dim in range(batch, spec.ndim)]
    counter = flat_indices(indices, spec.shape[batch:])

    def hashed(key: Array, counter: Sequence[Array]) -> list[Array]:
        return threefry2x32_p.bind(key[0], key[1], *counter)

    def drawn(key: Array) -> list[Array]:
        count = len(op.outputs) * (2 if spec.dtype.itemsize == 8 else 1)
        if count == 1:
            words = [lax.bitwise_xor(*hashed(key, counter))]
        elif count == 2:
            words = hashed(key, counter)
        else:
            subkeys = jnp.stack(hashed(key, flat_indices([jnp.arange(count // 2)], [count])), 1)
            words = [word for subkey in subkeys for word in hashed(subkey, counter)]
        words = [word.astype(spec.dtype) for word in words]
        if count == len(op.outputs):
            return words
        return [high << 32 | low for high, low in zip(words[::2], words[1::2], strict=True)]

    for _ in range(batch):
        drawn = jax.vmap(drawn)
    return drawn(data)


def flat_indices(indices: Sequence[Array], shape: Sequence[int]) -> tuple[Array, Array]:
    """Return the high and the low word of the flat index of each combination of `indices`."""
    block = [len(along) for along in indices]
    high = low = jnp.zeros(block, np.uint32)
    for dim, along in enumerate(indices):
        spread = functools.partial(lax.broadcast_in_dim, shape=block, broadcast_dimensions=[dim])
        upper, lower = map(np.uint32, divmod(math.prod(shape[dim + 1 :]), _WORD))
        along = along.astype(np.uint32)
        low += (step := spread(along * lower))
        if math.prod(shape) > _WORD:
            carry = (low < step).astype(np.uint32)
            high += spread(along * upper + _high_word(along, lower)) + carry
    return high, low


def _high_word(x: Array, y: np.uint32) -> Array:
    """Return the high word of a product. With `lax.mulhi`, JAX 0.10 cannot compile for a mesh."""
    (x1, x0), (y1, y0) = (x >> 16, x & 0xFFFF), map(np.uint32, divmod(int(y), 1 << 16))
    middle = x1 * y0 + (x0 * y0 >> 16)
    return x1 * y1 + (middle >> 16) + (x0 * y1 + (middle & 0xFFFF) >> 16)


RULES: dict[str, Callable[[Op], Rule]] = {
    **dict.fromkeys(_ON_KEYS.split(), lambda op: Rule()),
    "random_bits": _bits,
}
