"""A sharded optimizer takes the steps of the plain one, with its state beside the parameters."""

import functools

import jax
import numpy as np
import optax
import pytest

import reshard as rs
from tests.shardings import EXPLICIT, named
from tests.support import FEWEST_BYTES, attr, mesh_of, with_nan_padding

GRID = mesh_of(2, 2, names=["dp", "tp"])
RULES = rs.Rules(GRID, {"square": "S0,S1(split=3)", "uneven": "R,S0", "*": "R"})
OPTIMIZERS = {
    "clipped adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "lamb": optax.inject_hyperparams(optax.lamb)(learning_rate=0.1),
    "sm3": optax.masked(optax.sm3(0.1), {"square": True, "uneven": True, "gain": False}),
    "accumulated": optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2),
}


def values(seed):
    rng, shapes = np.random.default_rng(seed), {"square": (12, 12), "uneven": (5, 4), "gain": ()}
    return {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}


def assert_close(got, want):
    leaves = jax.tree.leaves(got, lambda x: isinstance(x, rs.DistTensor))
    for a, b in zip(leaves, jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(np.asarray(a), b, rtol=1e-4, atol=1e-5)


def trained(tx, params, place, update=None):
    state = tx.init(params)
    for seed in (1, 2):
        updates, state = (update or tx.update)(place(values(seed)), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


@functools.cache
def on_one_device(name):
    return jax.jit(lambda params: trained(OPTIMIZERS[name], params, lambda g: g))(values(0))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_takes_the_steps_of_one_device(name):
    tx, params = OPTIMIZERS[name], rs.reshard(values(0), RULES)
    params["uneven"] = with_nan_padding(params["uneven"])
    got = trained(rs.shard_optimizer(tx), params, lambda g: rs.reshard(g, attr(GRID, "P,R")))
    assert_close(got, on_one_device(name))


def test_it_works_under_jit_and_inside_spmd():
    tx, want = rs.shard_optimizer(OPTIMIZERS["clipped adamw"]), on_one_device("clipped adamw")
    for update in (jax.jit(tx.update), rs.spmd(tx.update, (rs.like(2), rs.like(1)))):
        assert_close(
            trained(tx, rs.reshard(values(0), RULES), lambda g: rs.reshard(g, RULES), update), want
        )


def test_factored_moments_keep_the_cuts_of_their_dims():
    state = rs.shard_optimizer(OPTIMIZERS["adafactor"]).init(rs.reshard(values(0), RULES))[0]
    assert str(state.v_row["square"].dist_attr) == "S0,R"
    assert str(state.v_col["square"].dist_attr) == "R,S0(split=3)"
    assert (str(state.v_row["uneven"].dist_attr), str(state.v_col["uneven"].dist_attr)) == (
        "R,R",
        "R,S0",
    )


@pytest.mark.parametrize("layout", ["P,P", "R,R"])
def test_without_parameters_the_updates_lie_where_they_did(layout):
    tx, params = rs.shard_optimizer(optax.sgd(1.0)), rs.reshard(values(0), RULES)
    updates, _ = tx.update(rs.reshard(values(1), attr(GRID, layout)), tx.init(params))
    want = jax.tree.map(np.subtract, values(0), values(1))
    assert_close(optax.apply_updates(params, updates), want)


def test_the_state_of_jax_arrays_is_jax_arrays():
    sharding = named(None, "tp", kind=EXPLICIT)
    tx, params = (
        rs.shard_optimizer(optax.adam(0.1)),
        [jax.device_put(values(0)["square"], sharding)],
    )
    updates, state = tx.update(params, tx.init(params), params)
    assert updates[0].sharding == state[0].mu[0].sharding == sharding and state[0].count == 1
    with jax.set_mesh(sharding.mesh):
        assert jax.jit(tx.update)(params, tx.init(params), params)[1][0].count == 1
    with pytest.raises(TypeError, match="takes an optax transformation"):
        rs.shard_optimizer(optax.adam)


@pytest.mark.parametrize(
    "clip",
    [optax.clip_by_global_norm(1.0), optax.clip_by_block_rms(0.5), optax.adaptive_grad_clip(0.1)],
    ids=["global norm", "block rms", "adaptive"],
)
def test_a_clipped_update_of_sharded_state_scatters_the_gradients(clip):
    """This is ZeRO-1: only the state is cut, so nothing before the clipping names a cut."""
    tx, mesh = optax.chain(clip, optax.sgd(0.1, momentum=0.9)), mesh_of(4)
    params, grads = np.random.default_rng(0).normal(size=(2, 64, 64)).astype("f4")

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    plain = params, tx.init(params), grads
    placed = [rs.reshard(x, attr(mesh, at)) for x, at in zip(plain, ["R", "S0", "P"], strict=True)]
    sharded = rs.spmd(step, (rs.like(0), rs.like(1)), options=FEWEST_BYTES)
    assert sharded.explain(*placed).received_bytes <= 1.02 * 2 * params.nbytes * 3 / 4
    assert_close(sharded(*placed), jax.jit(step)(*plain))
