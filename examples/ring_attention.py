"""Ring attention inside a transformer, whose gradients are checked against one device.

Sequences are cut over one axis of the mesh, and heads over the other. Attention is per-device code
under `jax.shard_map`: keys and values go round the ring, so no device holds a whole sequence.
`spmd` partitions the rest of the model around it.

    python examples/ring_attention.py [--tiny]
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import reshard as rs

LAYERS, HEADS = 2, 4


def ring_attention(q, k, v, axis="sp"):
    """Causal attention on blocks of shape (batch, positions, heads, head size)."""
    count, rank, length = lax.axis_size(axis), lax.axis_index(axis), q.shape[1]
    to_next = [(n, (n + 1) % count) for n in range(count)]

    def scores_of(k, owner):
        scores = jnp.einsum("bqhd,bkhd->bqhk", q, k) / q.shape[-1] ** 0.5
        queries, keys = (n * length + jnp.arange(length) for n in (rank, owner))
        return jnp.where(queries[:, None, None] >= keys, scores, -jnp.inf)

    def sums(scores, peak, v):
        shares = jnp.exp(scores - peak)
        return jnp.einsum("bqhk,bkhd->bqhd", shares, v), shares.sum(-1, keepdims=True)

    @jax.checkpoint
    def turn(carry, distance):
        k, v, peak, values, total = carry
        k, v = lax.ppermute((k, v), axis, to_next)
        scores = scores_of(k, (rank - distance) % count)
        higher = jnp.maximum(peak, lax.stop_gradient(scores).max(-1, keepdims=True))
        fading, (more_values, more) = jnp.exp(peak - higher), sums(scores, higher, v)
        return (k, v, higher, values * fading + more_values, total * fading + more), None

    # A device's own keys come first, so that every query has seen one and its peak is finite.
    scores = scores_of(k, rank)
    peak = lax.stop_gradient(scores).max(-1, keepdims=True)
    carry = k, v, peak, *sums(scores, peak, v)
    (*_, values, total), _ = lax.scan(turn, carry, jnp.arange(1, count))
    return values / total


def in_a_ring(q, k, v):
    blocks = jax.P(None, "sp", "tp")
    return jax.shard_map(ring_attention, in_specs=blocks, out_specs=blocks)(q, k, v)


def on_one_device(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def loss(params, x, attention):
    """The model learns to tell each vector of a sequence from those before it."""

    def layer(h, w):
        normal = jax.nn.standardize(h)
        q, k, v = ((normal @ w[name]).reshape(*h.shape[:2], HEADS, -1) for name in "qkv")
        h += attention(q, k, v).reshape(h.shape) @ w["o"]
        return h + jax.nn.gelu(jax.nn.standardize(h) @ w["up"]) @ w["down"], None

    inputs, targets = x
    return jnp.square(lax.scan(layer, inputs, params)[0] - targets).mean()


def main():
    rs.simulate_devices(8)
    length, width = (8, 8) if "--tiny" in sys.argv else (2048, 128)
    mesh, rng = rs.ProcessMesh(np.arange(8).reshape(4, 2), ["sp", "tp"]), np.random.default_rng(0)
    params = {
        name: rng.standard_normal((LAYERS, width, width), np.float32) / width**0.5
        for name in ("q", "k", "v", "o", "up", "down")
    }
    sequences = rng.standard_normal((2, length + 1, width), np.float32)
    x = sequences[:, :-1], sequences[:, 1:]
    rules = rs.Rules(mesh, {"o": "R,S1", "down": "R,S1", "*": "R,S2"})
    placed = rs.reshard(params, rules), rs.reshard(x, rs.TensorDistAttr(mesh, "S1,R"))

    gradients = rs.spmd(jax.grad(functools.partial(loss, attention=in_a_ring)), rs.like(0))
    print(gradients.explain(*placed))
    found = gradients(*placed)

    expected = jax.jit(jax.grad(functools.partial(loss, attention=on_one_device)))(params, x)
    for name, whole in expected.items():
        np.testing.assert_allclose(found[name].numpy(), whole, atol=1e-4 * np.abs(whole).max())
    print(f"{length} positions on a ring of 4. The gradients are those of one device.")


if __name__ == "__main__":
    main()
