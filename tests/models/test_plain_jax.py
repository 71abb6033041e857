"""Training steps in plain JAX, which run on every version of it, stay partitioned."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import reshard as rs
from tests.models.common import MESH, assert_same_values
from tests.support import attr

RULES = rs.Rules(MESH, {"embedding": "S1,S0", "up": "S1,S2", "down": "S2,S1", "*": "R"})
SHAPES = {"embedding": (11, 8), "up": (2, 8, 12), "down": (2, 12, 8)}
TOKENS = np.random.default_rng(0).integers(11, size=(4, 5), dtype="int32")


def transformer(params, tokens):
    policy = jax.checkpoint_policies.save_only_these_names("hidden")

    @functools.partial(jax.checkpoint, policy=policy)
    def layer(x, weights):
        heads = jax.nn.standardize(x).reshape(*x.shape[:2], 2, 4)
        x += jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)
        hidden = checkpoint_name(jax.nn.relu(x @ weights[0]), "hidden")
        return x + jnp.einsum("bth,hd->btd", jax.nn.silu(hidden), weights[1]), None

    return lax.scan(layer, params["embedding"][tokens], (params["up"], params["down"]))[0]


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))


def recurrent(params, tokens):
    def turn(state, x):
        gate = jax.nn.softplus((x + state) @ params["up"][0])
        return (clipped_gradient(jnp.tanh(gate @ params["down"][0])),) * 2

    def run(xs):
        return lax.scan(turn, jnp.zeros_like(xs[0]), xs)[1]

    buckets = jnp.searchsorted(jnp.arange(0, 11, 2), tokens)
    return jax.checkpoint(run)(params["embedding"][buckets.T]).swapaxes(0, 1)


@pytest.mark.parametrize("model", [transformer, recurrent])
def test_a_step_equals_that_of_one_device(model):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01, eps=1e-3))

    def loss(params, tokens):
        logits = model(params, tokens[:, :-1]) @ params["embedding"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(params, tokens):
        gradients = jax.grad(loss)(params, tokens)
        updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    rng = np.random.default_rng(0)
    params = {name: rng.standard_normal(shape, "f4") / 3 for name, shape in SHAPES.items()}
    placed = rs.reshard(params, RULES), rs.DistTensor(TOKENS, attr(MESH, "S0,R"))
    assert_same_values(rs.spmd(step, rs.like(0))(*placed), jax.jit(step)(params, TOKENS))
