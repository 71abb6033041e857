"""Random numbers are made block by block, and are those of one device to the bit."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.extend.random import threefry_2x32

import reshard as rs
from reshard.rules.randomness import flat_indices
from tests.rules.cases import LINE, MESH, sample, spec
from tests.rules.offers import assert_offers_match, traffic
from tests.support import assert_every_block_matches, attr


@pytest.mark.parametrize("width", [8, 16, 32, 64])
def test_bits_of_every_width_match_one_device(width):
    with jax.enable_x64(width == 64):
        key = random.key(3)
        assert_offers_match(
            lambda k: random.bits(k, (5, 7), f"uint{width}"),
            [key],
            "random_bits",
            each=5 if width == 32 else 1,
        )


@pytest.mark.skipif(
    "num_streams" not in inspect.signature(random.bits).parameters, reason="needs a later JAX"
)
@pytest.mark.parametrize("count", [2, 4])
def test_several_streams_match_one_device(count):
    def draw(key):
        return random.bits(key, (5,), num_streams=count)

    assert_offers_match(draw, [random.key(3)], "random_bits", each=1)


def test_a_batch_of_keys_is_cut_with_its_bits():
    draw = jax.vmap(jax.vmap(lambda key: random.bits(key, (5,))))
    assert_offers_match(draw, [random.split(random.key(1), (4, 2))], "random_bits", each=1)


def test_samplers_match_one_device_and_no_op_on_keys_is_reported():
    def f(x, seed):
        a, b = random.split(random.fold_in(random.clone(random.key(seed)), 2))
        b = random.wrap_key_data(random.key_data(b))
        numbers = random.normal(a, x.shape), random.randint(b, x.shape, 0, 99)
        return *numbers, x * random.bernoulli(random.PRNGKey(seed), 0.5, x.shape)

    tensor, whole = sample((5, 4), attr(MESH, "S1,S0"))
    step = rs.spmd(f, "S1,S0", strict=True)
    assert not step.explain(tensor, 7).replicated
    for found, expected in zip(step(tensor, 7), jax.jit(f)(whole, 7), strict=True):
        assert_every_block_matches(found, np.asarray(expected), rtol=1e-6)


def test_the_hash_itself_is_elementwise():
    arguments = np.uint32([1, 2]), np.arange(14, dtype="uint32")
    assert_offers_match(threefry_2x32, arguments, "threefry2x32", each=1)


def test_flat_indices_carry_into_the_high_word():
    shape, picks = (70_000, 3, 2**31 - 5), ([0, 1, 69_999], [2, 1], [0, 9, 2**31 - 6])
    high, low = jax.jit(lambda: flat_indices([*map(jnp.array, picks)], shape))()
    expected = np.ravel_multi_index(np.ix_(*picks), shape)
    np.testing.assert_array_equal(np.int64(high) << 32 | np.int64(low), expected)


def dropped(x, impl="threefry2x32"):
    return x * random.bernoulli(random.key(0, impl=impl), 0.5, x.shape)


def in_the_old_way(x):
    with jax.threefry_partitionable(False):
        return dropped(x)


@pytest.mark.parametrize("f", [lambda x: dropped(x, "rbg"), in_the_old_way])
def test_other_generators_stay_whole_and_are_reported(f):
    (tensor, whole), step = sample((5, 4), attr(LINE, "S0")), rs.spmd(f)
    assert [name for name, _ in step.explain(tensor).replicated] == ["random_bits"]
    assert_every_block_matches(step(tensor), np.asarray(jax.jit(f)(whole)))


def test_a_function_follows_the_setting_of_each_call():
    (tensor, whole), step = sample((5, 4), attr(LINE, "S0")), rs.spmd(dropped)
    for setting in True, False:
        with jax.threefry_partitionable(setting):
            assert_every_block_matches(step(tensor), np.asarray(jax.jit(dropped)(whole)))


def test_dropout_moves_nothing_and_holds_no_whole_array():
    assert traffic(dropped, [((64, 1024), "S0")], "S0") == (set(), 0)
    text = rs.spmd(dropped, "S0").lower(spec((64, 1024), "S0")).compile().as_text()
    assert "[16,1024]" in text and "[64,1024]" not in text
