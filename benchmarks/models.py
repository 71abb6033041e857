"""A Llama whose layers are scanned and rematted, and a training step for any loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import reshard as rs
from examples import llama

LLAMA_8B = llama.Config(
    layers=32, width=4096, hidden=14336, heads=32, kv_heads=8, vocabulary=128_256
)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, eps=1e-6))


def _as_it_is(x):
    return x


def llama_loss(params, tokens, config, *, scan=True, remat=True, hint=_as_it_is):
    """Return the loss of predicting each next token. `hint` sees the activations between blocks."""
    tokens, labels = tokens[:, :-1], tokens[:, 1:]
    half = config.head_size // 2
    positions = np.arange(tokens.shape[1])[:, None, None]
    angles = positions / config.rope_base ** (np.arange(half) / half)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def normalized(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.epsilon) * scale

    def heads(x, weight):
        return (x @ weight.T).reshape(*tokens.shape, -1, config.head_size)

    def rotated(x):
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def layer(x, weights):
        h = hint(normalized(x, weights["attention_norm"]))
        q, k, v = (heads(h, weights[name]) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = hint(x + mixed.reshape(x.shape) @ weights["o"].T)
        h = hint(normalized(x, weights["mlp_norm"]))
        hidden = jax.nn.silu(h @ weights["gate"].T) * (h @ weights["up"].T)
        return hint(x + hidden @ weights["down"].T), None

    layer = jax.checkpoint(layer) if remat else layer
    x = hint(params["embedding"][tokens])
    if scan:
        x, _ = jax.lax.scan(layer, x, params["layers"])
    else:
        for weights in params["layers"]:
            x, _ = layer(x, weights)
    logits = hint(normalized(x, params["final_norm"])) @ params["embedding"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def llama_shapes(config, scan=True):
    """Return the weights' shapes, with the layers stacked or as a list."""
    shapes = llama.training_shapes(config)
    stacked = {name: shapes.pop(name) for name in llama.NAMES_IN_CHECKPOINT}
    one = {name: shape[1:] for name, shape in stacked.items()}
    shapes["layers"] = stacked if scan else [one] * config.layers
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, np.float32),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )


def llama_rules(parallelism):
    """Return the rules for a mesh of two axes: "data", "tensor" or "fully-sharded"."""
    others = {"tokens": "S0,S0", "*.count": "R,R"}
    if parallelism == "data":
        return others | {"*": "R,R"}
    if parallelism == "fully-sharded":
        return others | dict.fromkeys(["*.o", "*.down"], "S-2,S-2") | {"*": "S-1,S-1"}
    by_input = dict.fromkeys(["*.o", "*.down"], "S-2,S-1")
    return others | {"tokens": "S0,R", **by_input, "*norm": "S-1,R", "*": "S-1,S-2"}


def training_step(loss):
    """Return a function from a state and tokens to the next state and the loss."""

    def step(state, tokens):
        value, grads = jax.value_and_grad(loss)(state["params"], tokens)
        updates, optimizer = OPTIMIZER.update(grads, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "optimizer": optimizer}, value

    return step


def state_shapes(params):
    return {"params": params, "optimizer": jax.eval_shape(OPTIMIZER.init, params)}


def llama_step(config, **settings):
    return training_step(functools.partial(llama_loss, config=config, **settings))


def random_state(shapes):
    """Return random weights of some shapes, and the optimizer's zeros, as NumPy arrays."""
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 16, shapes)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state_shapes(shapes)["optimizer"])
    return {"params": params, "optimizer": zeros}


def specs_of(tree, rules):
    """Return a `TensorSpec` for each leaf of a tree of shapes, which needs no devices."""

    def spec(path, x):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return rs.TensorSpec(x.shape, x.dtype, rules.match(name))

    return jax.tree.map_with_path(spec, tree)
