"""Losses at sizes that suit GPUs, to hold `peak_bytes` against the GPU compiler's count.

Rules of the memory model come from those in `FITTED`. If one ever comes from another, add it there.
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


def neural_ode(params, x):
    """A perceptron gives the slope, and a scan of midpoint steps integrates it."""
    w = narrow(params)

    def slope(x):
        return jax.nn.softplus(narrow(x) @ w["up"]) @ w["down"]

    end = lax.scan(lambda x, _: (x + slope(x + slope(x) / 32) / 16, None), x, length=16)[0]
    return jnp.square(end - x[:, ::-1]).mean()


def point_cloud(params, points):
    """As in PointNet, each point is joined with the maximum over its cloud, and then labelled."""
    *layers, head = narrow(params)
    for w in layers:
        points = jax.nn.relu(_normalized(points @ w))
        pooled = jnp.broadcast_to(points.max(1, keepdims=True), points.shape)
        points = jnp.concatenate([points, pooled], -1)
    return _entropy(points @ head, jnp.zeros(points.shape[:2], "int32"))


def wavenet(params, sound):
    """Gated causal filters with growing dilation, whose outputs are summed by skips."""
    w, skips = narrow(params), 0
    x = w["levels"][sound[:, :-1]]
    for number, layer in enumerate(w["layers"]):
        past = jnp.pad(x, ((0, 0), (2**number, 0), (0, 0)))[:, : x.shape[1]]
        signal, gate = jnp.split(jnp.concatenate([past, x], -1) @ layer["up"], 2, -1)
        made = (jnp.tanh(signal) * jax.nn.sigmoid(gate)) @ layer["down"]
        x, skips = x + made, skips + made
    return _entropy(jax.nn.relu(skips) @ w["levels"].T, sound[:, 1:])


def transducer(params, batch):
    """As in RNN-T, a joint network scores all words for each pair of a frame and a token."""
    w, (frames, tokens) = narrow(params), batch
    joint = jnp.tanh(_mlp(frames, w["encoder"])[:, :, None] + w["words"][tokens[:, None, :-1]])
    return _entropy(joint @ w["head"], jnp.broadcast_to(tokens[:, None, 1:], joint.shape[:3]))


def capsules(params, x):
    """Each capsule votes for those of the next layer, and rounds of routing weigh the votes."""
    votes, agreement = jnp.einsum("bic,iocd->biod", x, params), jnp.zeros(params.shape[:2])
    for _ in range(3):
        total = (jax.nn.softmax(agreement)[..., None] * votes).sum(1)
        poses = total * lax.rsqrt(1 + jnp.square(total).sum(-1, keepdims=True))
        agreement += (votes * poses[:, None]).sum(-1)
    return _entropy(jnp.square(poses).sum(-1), jnp.arange(len(x)) % poses.shape[1])


FITTED = triangles, quantizer, flow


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
    weights = perceptron("R,S0", "R,S0", 1024, 4096, 1024)
    yield "Neural ODE, sharded in each host", neural_ode, weights, _spec("S0,S0", 1 << 18, 1024)
    weights = [_spec("R,R", *shape) for shape in [(8, 128), (256, 512), (1024, 1024), (2048, 64)]]
    yield "Point cloud, data", point_cloud, weights, bf16("S0,S0", 1024, 8192, 8)
    layers = [{"up": _spec("S0,S0", 1024, 1024), "down": _spec("S0,S0", 512, 512)}] * 8
    weights = {"levels": _spec("R,R", 256, 512), "layers": layers}
    yield "WaveNet, fully sharded", wavenet, weights, _spec("S0,S0", 256, 16385, dtype="int32")
    weights = {
        "encoder": perceptron("R,S1", "R,S0", 512, 4096, 1024),
        "words": _spec("R,S0", 8192, 1024),
        "head": _spec("R,S1", 1024, 8192),
    }
    batch = bf16("S0,R", 64, 512, 512), _spec("S0,R", 64, 65, dtype="int32")
    yield "Speech transducer, tensor", transducer, weights, batch
    weights = _spec("R,S0", 2048, 64, 16, 32)
    yield "Capsules, sharded in each host", capsules, weights, _spec("S0,S0", 2048, 2048, 16)
