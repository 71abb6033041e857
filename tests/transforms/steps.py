"""Small training steps, and random ones, for the tests of `auto_parallel` and `pipeline`."""

import functools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from reshard.tensor.dist_tensor import is_tensor

WIDTH = 16


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def filled(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 8, shapes)


def assert_matches(found, expected, atol=1e-5):
    for a, b in zip(jax.tree.leaves(found, is_tensor), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a), b, rtol=1e-4, atol=atol)


def least_memory(choose):
    """Return the budget that a refusal names."""
    with pytest.raises(ValueError, match=r"(?s)No layouts.*1 B per device.*held by.*line") as error:
        choose(memory_bytes=1)
    return int(re.search(r"memory_bytes=(\d+)", str(error.value))[1])


@jax.custom_vjp
def damped(x):
    """Its gradient is not the true one, so that a test sees whether it was used."""
    return jnp.sin(x)


damped.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda slope, g: (g * slope / 2,))


def _dropout(h, key):
    return jnp.where(jax.random.bernoulli(key, 0.8, h.shape), h / 0.8, 0)


def _recurrent(h, _):
    return lax.scan(lambda c, row: (c := jnp.tanh(c / 2 + row), c), 0 * h[:, 0], h.swapaxes(0, 1))[
        1
    ].swapaxes(0, 1)


MIXERS = [
    _dropout,
    _recurrent,
    lambda h, _: damped(h),
    lambda h, _: jax.nn.gelu(h),
    lambda h, _: jax.nn.relu(jax.nn.standardize(h)),
    lambda h, _: jax.nn.softmax(h @ h.swapaxes(1, 2)) @ h,
    lambda h, _: jax.checkpoint(jnp.tanh)(h),
    lambda h, _: h * (h >= lax.top_k(h, 20)[0][..., -1:]),
    lambda h, _: lax.cond(True & (h.shape[0] > 0) & jnp.isfinite(h[0, 0, 0]), jnp.tanh, jnp.sin, h),
]


def random_model(seed, layers, is_stacked, rows=16, length=8):
    """Return a loss of (params, key, tokens), and such arguments.

    Its head is tied to its embedding, which also skips all layers, and each layer adds to the loss.
    """
    rng = random.Random(seed)
    mixers = [MIXERS[seed % len(MIXERS)], *rng.sample(MIXERS, 2)]

    def layer(carry, inputs):
        (x, aux), (w, key) = carry, inputs
        h = functools.reduce(lambda h, mix: mix(h, key), mixers, x @ w["up"])
        return (x + h @ w["down"], aux + jnp.square(h).mean()), None

    def loss(params, key, tokens):
        first, keys = params["embed"][tokens], jax.random.split(key, layers)
        carry = first, jnp.float32(0)
        if is_stacked:
            carry, _ = lax.scan(layer, carry, (params["layers"], keys))
        for number in range(0 if is_stacked else layers):
            carry, _ = layer(carry, (params["layers"][number], keys[number]))
        logits = (carry[0] + first) @ params["embed"].T
        picked = jnp.take_along_axis(logits, jnp.roll(tokens, -1, 1)[..., None], -1)[..., 0]
        return (jax.nn.logsumexp(logits, -1) - picked).mean() + carry[1] / 10

    lead = (layers,) * is_stacked
    one = {"up": floats(*lead, WIDTH, 3 * WIDTH), "down": floats(*lead, 3 * WIDTH, WIDTH)}
    params = filled({"embed": floats(23, WIDTH), "layers": one if is_stacked else [one] * layers})
    tokens = np.random.default_rng(seed).integers(23, size=(rows, length), dtype="i4")
    return loss, (params, jax.random.key(seed), tokens)


def training(loss, wrap=lambda grad: grad):
    """Return a step of gradient descent that clips by the global norm."""

    def train(params, *rest):
        value, grads = wrap(jax.value_and_grad(loss))(params, *rest)
        norm = jnp.sqrt(sum(jnp.square(g).sum() for g in jax.tree.leaves(grads)))
        return jax.tree.map(lambda p, g: p - g / jnp.maximum(norm, 0.1), params, grads), value

    return train


def in_parts(loss, count=None):
    return training(loss, lambda grad: rs.microbatched(grad, count))
