"""The shapes and the layouts of a Llama, and a training step for any loss."""

import functools

import jax
import numpy as np
import optax

import reshard as rs
from examples import llama

LLAMA_8B = llama.Config(
    layers=32, width=4096, hidden=14336, heads=32, kv_heads=8, vocabulary=128_256
)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, eps=1e-6))


def llama_shapes(config, scan=True):
    """Return the weights' shapes, with the layers stacked or as a list."""
    shapes = llama.training_shapes(config)
    params = llama.with_layers({n: jax.ShapeDtypeStruct(s, np.float32) for n, s in shapes.items()})
    one = {n: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for n, x in params["layers"].items()}
    return params if scan else params | {"layers": [one] * config.layers}


def llama_rules(parallelism):
    """Return the rules for a mesh of two axes: "data", "tensor" or "fully-sharded"."""
    others = {"tokens": "S0,S0", "*.count": "R,R"}
    if parallelism == "data":
        return others | {"*": "R,R"}
    if parallelism == "fully-sharded":
        return others | dict.fromkeys(["*.o", "*.down"], "S-2,S-2") | {"*": "S-1,S-1"}
    by_input = dict.fromkeys(["*.o", "*.down"], "S-2,S-1")
    return others | {"tokens": "S0,R", **by_input, "*norm": "S-1,R", "*": "S-1,S-2"}


def training_step(loss, around_gradient=lambda f: f):
    """Return a function from a state and tokens to the next state and the loss."""

    def step(state, tokens):
        value, grads = around_gradient(jax.value_and_grad(loss))(state["params"], tokens)
        updates, optimizer = OPTIMIZER.update(grads, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "optimizer": optimizer}, value

    return step


def state_shapes(params):
    return {"params": params, "optimizer": jax.eval_shape(OPTIMIZER.init, params)}


def llama_step(config, **settings):
    return training_step(functools.partial(llama.loss, config=config, **settings))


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
