"""Losses at sizes that suit GPUs, to hold `peak_bytes` against the GPU compiler's count.

No constant or rule of the memory model comes from them. If one ever does, replace that model.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import reshard as rs

MESH = rs.ProcessMesh(np.arange(16).reshape(2, 8), ["dp", "tp"])
narrow = functools.partial(jax.tree.map, lambda x: x.astype(jnp.bfloat16))


def _spec(layout, *shape, dtype="float32"):
    return rs.TensorSpec(shape, dtype, rs.TensorDistAttr(MESH, layout))


def _attention(x, memory, w, size=64):
    q, k, v = (
        (y @ w[n]).reshape(*y.shape[:2], -1, size)
        for n, y in zip("qkv", (x, memory, memory), strict=True)
    )
    return jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ w["o"]


def _mlp(x, w):
    return jax.nn.gelu(x @ w["up"]) @ w["down"]


def _normalized(x):
    return jax.nn.standardize(x.astype("float32")).astype(x.dtype)


def _entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels).mean()


def _block(width, inward, outward, *lead):
    square = {name: _spec(inward, *lead, width, width) for name in "qkv"}
    return square | {
        "o": _spec(outward, *lead, width, width),
        "up": _spec(inward, *lead, width, 4 * width),
        "down": _spec(outward, *lead, 4 * width, width),
    }


def physics_informed(params, points):
    """The loss is the error in a differential equation, so it has derivatives of the network."""

    def field(x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x)

    value, slope = jax.jvp(field, (points,), (jnp.ones_like(points),))
    return jnp.square(slope + value * (1 - value)).mean()


def shifted_windows(params, x):
    """As in Swin, tokens attend inside windows, which shift from layer to layer."""
    for w in narrow(params):
        h = _normalized(x).reshape(-1, 256, x.shape[-1])
        x = jnp.roll(x + _attention(h, h, w).reshape(x.shape), 128, 1)
        x += _mlp(_normalized(x), w)
    return _entropy(x.mean(1), jnp.arange(len(x)))


def latent_attention(params, tokens):
    """As in DeepSeek, keys and values come from one narrow latent."""

    @jax.checkpoint
    def layer(x, w):
        h, w = _normalized(x), narrow(w)
        x += _attention(h, _normalized(h @ w["latent"]), w, 128)
        return x + _mlp(_normalized(x), w), None

    x = lax.scan(layer, narrow(params["words"])[tokens[:, :-1]], params["layers"])[0]
    return _entropy(_normalized(x) @ narrow(params["head"]), tokens[:, 1:])


def state_space(params, x):
    """As in Mamba, a gated linear recurrence runs as a parallel scan along the sequence."""

    def combined(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    @jax.checkpoint
    def layer(x, w):
        w = narrow(w)
        decay, given = jnp.split((_normalized(x) @ w["up"]).astype("float32"), 2, -1)
        states = lax.associative_scan(combined, (jax.nn.sigmoid(decay), given), axis=1)[1]
        return x + narrow(states) @ w["down"], None

    return jnp.square(lax.scan(layer, x, params)[0].astype("float32")).mean()


def triangles(params, pairs):
    """As in AlphaFold, each pair of residues is updated from all triangles that it is in."""

    @jax.checkpoint
    def layer(z, w):
        h, w = _normalized(z), narrow(w)
        mixed = jnp.einsum("bikc,bjkc->bijc", h @ w["q"], h @ w["k"])
        z += jax.nn.sigmoid(h @ w["v"]) * (_normalized(mixed) @ w["o"])
        return z + _mlp(_normalized(z), w), None

    return jnp.square(lax.scan(layer, pairs, params)[0].astype("float32")).mean()


def radiance_field(params, points):
    """As in NeRF, a float32 perceptron colours the points of each ray, which are then blended."""
    x = jnp.sin(points[..., None] * 2.0 ** jnp.arange(16)).reshape(*points.shape[:2], -1)
    for w in params:
        x = jax.nn.relu(x @ w)
    density, colours = x[..., :1], jax.nn.sigmoid(x[..., 1:])
    shares = jnp.exp(density - density.cumsum(1)) * (1 - jnp.exp(-density))
    return jnp.square((shares * colours).sum(1) - 0.5).mean()


def quantizer(params, x):
    """A VQ-VAE: each code is replaced by the nearest in a book."""
    w = narrow(params)
    codes = _mlp(x, w["encoder"])
    nearest = w["book"][(2 * codes @ w["book"].T - jnp.square(w["book"]).sum(1)).argmax(1)]
    made = _mlp(codes + lax.stop_gradient(nearest - codes), w["decoder"])
    return sum(jnp.square(error.astype("float32")).mean() for error in (made - x, nearest - codes))


def flow(params, x):
    """As in RealNVP, each half of the features scales and shifts the other in turn."""
    (first, second), volume = jnp.split(x, 2, -1), 0
    for w in narrow(params):
        scale, shift = jnp.split(_mlp(narrow(first), w).astype("float32"), 2, -1)
        first, second, volume = second * jnp.exp(scale) + shift, first, volume + scale.sum(1)
    return ((jnp.square(first) + jnp.square(second)).sum(1) / 2 - volume).mean()


def cases():
    """Yield a name, a loss, its weights and its batch."""
    bf16 = functools.partial(_spec, dtype="bfloat16")

    def perceptron(inward, outward, before, hidden, after):
        return {"up": _spec(inward, before, hidden), "down": _spec(outward, hidden, after)}

    weights = [_spec("R,S1", *shape) for shape in [(4, 1024), *[(1024, 1024)] * 5, (1024, 8)]]
    points = _spec("S0,S0", 1 << 21, 4)
    yield "Physics-informed network, sharded in each host", physics_informed, weights, points
    weights = [_block(768, "R,R", "R,R")] * 4
    yield "Shifted windows, data", shifted_windows, weights, bf16("S0,S0", 256, 4096, 768)
    layers = _block(4096, "S1,S2", "S2,S1", 16) | dict.fromkeys("kv", _spec("S1,S2", 16, 512, 4096))
    weights = {
        "words": _spec("S1,S0", 102400, 4096),
        "layers": layers | {"latent": _spec("S1,R", 16, 4096, 512)},
        "head": _spec("S0,S1", 4096, 102400),
    }
    tokens = _spec("S0,R", 16, 2049, dtype="int32")
    yield "Latent attention, FSDP x tensor", latent_attention, weights, tokens
    weights = {"up": _spec("S1,S1", 24, 2048, 8192), "down": _spec("S1,S1", 24, 4096, 2048)}
    yield "State space, fully sharded", state_space, weights, bf16("S0,S0", 128, 4096, 2048)
    weights, pairs = _block(128, "R,R", "R,R", 24), bf16("S0,S0", 32, 768, 768, 128)
    yield "Triangle updates, data", triangles, weights, pairs
    weights = [_spec("R,R", *shape) for shape in [(48, 256), *[(256, 256)] * 6, (256, 4)]]
    yield "Radiance field, data", radiance_field, weights, _spec("S0,S0", 65536, 192, 3)
    weights = {
        "encoder": perceptron("R,S1", "R,S0", 3072, 32768, 256),
        "book": _spec("R,S0", 65536, 256),
        "decoder": perceptron("R,S1", "R,S0", 256, 32768, 3072),
    }
    yield "Vector quantizer, tensor", quantizer, weights, bf16("S0,R", 1 << 18, 3072)
    weights = [perceptron("S0,S0", "S0,S0", 2048, 8192, 4096)] * 6
    yield "Normalizing flow, fully sharded", flow, weights, _spec("S0,S0", 1 << 18, 4096)
