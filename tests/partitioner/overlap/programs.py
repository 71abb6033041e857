"""Models whose collectives can be hidden, and a machine on which that pays even for tiny ones."""

import functools

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import reshard as rs
from tests.support import assert_every_block_matches, attr, mesh_of

MESH = mesh_of(2, 4, names=["dp", "tp"])
BATCH, LENGTH, WIDTH, HIDDEN, HEADS, WORDS = 8, 12, 32, 64, 4, 40


def slow_gpus(flops=2e9, **changes):
    links = rs.Topology(latency=1e-8, bandwidth=1e8, devices_per_host=None)
    figures = {"flops": flops, "memory_bandwidth": 1e10, "topology": links, **changes}
    return rs.Options(machine=rs.Machine(backend="gpu", chip="cpu", **figures))


def without_overlap(options):
    backend = attrs.evolve(options.machine.backend, overlaps=False)
    return attrs.evolve(options, machine=attrs.evolve(options.machine, backend=backend))


def layer(x, w, pin=lambda x: x):
    def norm(x):
        return (x * lax.rsqrt(jnp.square(x.astype("f4")).mean(-1, keepdims=True) + 1e-3)).astype(
            x.dtype
        )

    def turned(x):
        first, second = jnp.split(x, 2, -1)
        angle = jnp.arange(LENGTH)[:, None, None].astype(x.dtype)
        return jnp.concatenate([first * jnp.cos(angle), second * jnp.sin(angle)], -1)

    h = norm(x) * w["scale"].astype(x.dtype)
    q, k, v = ((h @ w[n].astype(x.dtype)).reshape(*x.shape[:2], HEADS, -1) for n in "qkv")
    mixed = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True)
    x = pin(x + mixed.reshape(x.shape) @ w["o"].astype(x.dtype))
    hidden = jax.nn.silu(norm(x) @ w["up"].astype(x.dtype))
    return pin(x + hidden @ w["down"].astype(x.dtype))


def loss(params, tokens, scan=True, remat=True, reverse=False, dtype="f4", rows=None):
    block = functools.partial(layer, pin=lambda x: rs.constrain(x, rows) if rows else x)
    block = jax.checkpoint(block) if remat else block
    x = params["embed"].astype(dtype)[tokens]
    if scan:
        x = lax.scan(lambda x, w: (block(x, w), None), x, params["layers"], reverse=reverse)[0]
    else:
        x = functools.reduce(block, params["layers"], x)
    logits = (x @ params["embed"].astype(dtype).T).astype("f4")
    return jax.nn.logsumexp(logits, -1).mean()


SHAPES = {
    **dict.fromkeys("qkvo", (WIDTH, WIDTH)),
    "up": (WIDTH, HIDDEN),
    "down": (HIDDEN, WIDTH),
    "scale": (WIDTH,),
}
STYLES = {
    "fully sharded": ({"*.scale": "R,R", "*": "S-1,S-1"}, "S0,S0"),
    "unevenly sharded": ({"*.scale": "R,R", "*": "S-1(unit=3),S-2"}, "S0,S0"),
    "data": ({"*": "R,R"}, "S0,S0"),
    "tensor": ({"*.scale": "R,R", "*.o": "R,S-2", "*.down": "R,S-2", "*": "R,S-1"}, "S0,R"),
    "both": ({"*.scale": "R,R", "*.o": "S-1,S-2", "*.down": "S-1,S-2", "*": "S-2,S-1"}, "S0,R"),
}


def arguments(style, layers=3, scan=True):
    """Return the weights and the tokens as arrays, and as tensors."""
    rng, (rules, rows) = np.random.default_rng(0), STYLES[style]

    def weights(*lead):
        return {n: rng.normal(0, 0.2, (*lead, *shape)).astype("f4") for n, shape in SHAPES.items()}

    params = {
        "embed": rng.normal(size=(WORDS, WIDTH)).astype("f4"),
        "layers": weights(layers) if scan else [weights() for _ in range(layers)],
    }
    tokens = rng.integers(WORDS, size=(BATCH, LENGTH), dtype="i4")
    placed = rs.reshard(params, rs.Rules(MESH, rules)), rs.DistTensor(tokens, attr(MESH, rows))
    return (params, tokens), placed


def gradient(**settings):
    return jax.value_and_grad(functools.partial(loss, **settings))


def assert_matches(got, want, rtol=2e-4):
    tensors = jax.tree.leaves(got, lambda x: isinstance(x, rs.DistTensor))
    for tensor, whole in zip(tensors, jax.tree.leaves(want), strict=True):
        assert_every_block_matches(tensor, np.asarray(whole), rtol)


def stack(x, weights, reverse=False):
    def layer(x, w):
        return jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]), None

    return jnp.square(lax.scan(jax.checkpoint(layer), x, weights, reverse=reverse)[0]).sum()


def stacked(layers, width=18):
    rng = np.random.default_rng(layers)
    whole = rng.normal(size=(512, width)), [*rng.normal(0, 0.2, (2, layers, width, width))]
    whole = jax.tree.map(np.float32, whole)
    return whole, rs.reshard(whole, (attr(MESH, "S0,S0"), attr(MESH, "S1,S2")))
