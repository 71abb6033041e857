"""Flax and Equinox models in a pipeline, with dropout."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import reshard as rs
from tests.support import attr, mesh_of
from tests.transforms.steps import assert_matches, filled, floats

MESH = mesh_of(2, 2, names=["pp", "dp"])
X = filled(floats(8, 6))


def by_layer(tree):
    """Put the later layers on the second stage, and all else on the first."""

    def layout(path, _):
        names = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        return attr(
            MESH[int("layers" in names and int(names[names.index("layers") + 1]) >= 2)], "R"
        )

    return jax.tree.map_with_path(layout, tree)


def test_an_nnx_model_and_its_optimizer_are_updated_in_place():
    nnx = pytest.importorskip("flax.nnx", exc_type=Exception)

    def made():
        rngs = nnx.Rngs(0)
        layers = [
            x for _ in range(2) for x in (nnx.Linear(6, 6, rngs=rngs), nnx.Dropout(0.3, rngs=rngs))
        ]
        model = nnx.Sequential(*layers, nnx.BatchNorm(6, rngs=rngs))
        return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    def train(model, optimizer, x):
        value, grads = rs.microbatched(nnx.value_and_grad(lambda m, x: jnp.sin(m(x)).mean()), 2)(
            model, x
        )
        optimizer.update(model, grads)
        return value

    ours, theirs, step = made(), made(), rs.pipeline(train, MESH, donate_argnums=(0, 1))
    ours = rs.reshard(ours, by_layer(ours))
    for _ in range(2):
        assert_matches(step(*ours, X), nnx.jit(train)(*theirs, X))
    numbers = nnx.Not(nnx.RngKey)
    assert_matches(nnx.state(ours, numbers), jax.tree.map(np.asarray, nnx.state(theirs, numbers)))


def test_an_equinox_model_returns_its_key_too():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(6, 6, 10, 3, key=jax.random.key(0))

    def loss(model, key, x):
        return jnp.sin(eqx.nn.Dropout(0.3)(jax.vmap(model)(x), key=key)).mean()

    def train(model, key, x):
        key, used = jax.random.split(key)
        grads = rs.microbatched(eqx.filter_grad(loss), 4)(model, used, x)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -g, grads)), key

    step = rs.pipeline(train, MESH, (rs.like(0), None), schedule="zero-bubble")
    ours, theirs = (
        (rs.reshard(model, by_layer(model)), jax.random.key(1)),
        (model, jax.random.key(1)),
    )
    for _ in range(2):
        ours, theirs = step(*ours, X), eqx.filter_jit(train)(*theirs, X)
    assert_matches(*([(one.weight, one.bias) for one in m.layers] for m in (ours[0], theirs[0])))
    np.testing.assert_array_equal(*(jax.random.key_data(one[1]) for one in (ours, theirs)))


def test_a_scanned_linen_model_is_cut_among_the_stages():
    nn = pytest.importorskip("flax.linen", exc_type=Exception)

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dropout(0.2, deterministic=False)(
                nn.gelu(nn.Dense(6)(nn.LayerNorm()(x)))
            ), None

    rngs = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    model = nn.scan(
        nn.remat(Block), {"params": 0}, split_rngs=dict.fromkeys(rngs, True), length=3
    )()
    grad = rs.microbatched(
        jax.grad(lambda p, x: jnp.sin(model.apply(p, x, None, rngs=rngs)[0]).mean()), 2
    )
    params = model.init(rngs, X, None)
    assert_matches(
        rs.pipeline(grad, MESH)(rs.reshard(params, attr(MESH, "S0,S1")), X), grad(params, X)
    )
