"""What a function says beyond its values is kept in the program, or else reported."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import reshard as rs
from tests.partitioner.compiled import collectives_of
from tests.rules.cases import LINE, spec
from tests.support import assert_every_block_matches, attr, counting

X, W = counting(6, 4) / 24, counting(4, 4) / 16
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
OFFLOAD = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")


def tensor(value, text):
    return rs.DistTensor(value, attr(LINE, text))


def loss(w, x):
    return jnp.tanh(x @ w).sum()


@pytest.mark.parametrize(
    "transform", [lambda f: rs.spmd(f, "S0"), lambda f: rs.local_map(f, "S0")], ids=["spmd", "map"]
)
def test_named_scopes_and_metadata_reach_the_program(transform):
    def turn(_, x):
        with jax.named_scope("turn"):
            return jnp.cos(x)

    def f(x):
        with jax.named_scope("block"), set_xla_metadata(colour="teal"):
            return lax.fori_loop(0, 2, turn, jax.jit(jax.named_call(lax.sin, name="inner"))(x))

    text = jax.jit(transform(f)).lower(tensor(X, "S0")).compile().as_text()
    assert "block/jit(sin)/inner/sin" in text
    assert "block/while/body" in text
    assert "turn/cos" in text
    assert 'colour="teal"' in text


def test_a_setting_inside_the_function_holds():
    def f(x):
        with jax.threefry_partitionable(False):
            return x + jax.random.uniform(jax.random.key(0), x.shape)

    assert_every_block_matches(rs.spmd(f)(tensor(X, "S0")), np.asarray(jax.jit(f)(X)), rtol=1e-6)


def offloads(f, *arguments):
    """On CPU, JAX leaves the transfers out."""
    return (
        "pinned_host" in jax.jit(f).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    )


def offloading_loss(w, x):
    layer = jax.checkpoint(lambda h, _: (jnp.sin(h @ w), None), policy=OFFLOAD)
    return layer(lax.scan(layer, x, length=2)[0], None)[0].sum()


@pytest.mark.parametrize(("of_w", "of_x"), [("R", "S0"), ("S0", "S1"), ("S1", "P")])
def test_remat_still_offloads(of_w, of_x):
    gradient, w, x = rs.spmd(jax.grad(offloading_loss), of_w), tensor(W, of_w), tensor(X, of_x)
    assert offloads(gradient, w, x)
    assert gradient.explain(w, x).replicated == ()
    assert_every_block_matches(
        gradient(w, x), np.asarray(jax.jit(jax.grad(offloading_loss))(W, X)), rtol=1e-4
    )


def test_an_offloaded_value_may_be_moved_and_local_map_offloads_too():
    def f(x):
        return jax.device_put(rs.constrain(jax.device_put(x, HOST), "S1"), DEVICE) + 1

    x = tensor(X, "S0")
    assert_every_block_matches(rs.spmd(f)(x), X + 1)
    mapped = rs.local_map(lambda x: jax.device_put(jax.device_put(x, HOST), DEVICE), "S0")
    assert offloads(mapped, x)
    assert_every_block_matches(mapped(x), X)


def test_an_offloaded_result_is_reported():
    x = tensor(X, "S0")
    for transform in rs.spmd, rs.local_map:
        with pytest.warns(UserWarning, match="offloads result 0.*in device memory"):
            assert_every_block_matches(transform(lambda x: jax.device_put(x, HOST), "S0")(x), X)


def test_lower_keeps_the_layouts_of_specs_and_jit_says_that_it_cannot():
    gradient, specs = rs.spmd(jax.grad(loss), "R"), (spec((4, 4), "R"), spec((6, 4), "S0"))
    assert [kind for kind, *_ in collectives_of(gradient.lower(*specs))] == ["all-reduce"]
    with pytest.warns(UserWarning, match=r"drops its layout.*spmd\(f\).lower"):
        jax.jit(rs.spmd(loss)).lower(*specs)


def test_settings_of_an_inner_function_that_cannot_apply_are_reported():
    inner, x = rs.spmd(jnp.abs, strict=True), tensor(X, "S0")
    assert_every_block_matches(rs.spmd(inner, strict=True)(x), X)
    assert_every_block_matches(rs.spmd(rs.spmd(jnp.abs), strict=True)(x), X)
    for ignored in inner, rs.spmd(jnp.abs, options=rs.Options(combine_count=0)):
        with pytest.warns(UserWarning, match="strict and options of the outermost"):
            assert_every_block_matches(rs.spmd(ignored)(x), X)


def test_donation_holds_without_a_mesh():
    x = jnp.ones(3)
    assert rs.spmd(lambda x: x + 1, donate_argnums=0)(x).tolist() == [2] * 3
    assert x.is_deleted()
