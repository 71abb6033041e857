"""A pending sum is reduced before anything that could spoil its terms."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.rules.cases import LINE, routes, spec
from tests.support import attr, collectives_in

# Each device holds one row. The sum is 0.5, and two of its terms overflow when they are scaled.
ROWS = np.float16([[3], [-2.5], [0], [0]])
SCALE = np.float16([32768])


def cut(value, text="S0"):
    return rs.DistTensor(value, attr(LINE, text))


def total(x):
    return x.T @ jnp.ones_like(x)


def scaled_in_a_later_turn(x, k):
    def turn(carry, _):
        return (total(x), carry[0] * k), None

    return lax.scan(turn, (jnp.zeros((1, 1), x.dtype),) * 2, length=2)[0][1]


SCALED = {
    "by a number": lambda x, k: total(x) * 32768,
    "by an argument": lambda x, k: k * total(x),
    "divided": lambda x, k: total(x) / 2**-14 * 2,
    "divided by an argument": lambda x, k: total(x) / (2 / k) * 2,
    "in a matmul": lambda x, k: total(x) @ k[None],
    "in a matmul with a constant": lambda x, k: SCALE[None] @ total(x),
    "in a convolution": lambda x, k: lax.conv(total(x)[None], k[None, None], [1], "SAME")[0],
    "after linear ops": lambda x, k: (-jnp.tile(total(x), (2, 2)).T[:1, 1:] + 1) * k,
    "after a scatter": lambda x, k: jnp.zeros((1, 1), x.dtype).at[np.zeros(4, int)].add(x) * k,
    "inside a branch": lambda x, k: lax.cond(k[0] > 0, lambda t: t * k, lambda t: t, total(x)),
    "after a branch": lambda x, k: lax.cond(k[0] > 0, total, lambda x: -total(x), x) * k,
    "after a loop": lambda x, k: lax.fori_loop(0, 1, lambda _, t: t + total(x), 0 * k[None]) * k,
    "as a loop's constant": lambda x, k: (lambda t: lax.map(lambda k: t[0] * k, k))(total(x)),
    "in a later turn": scaled_in_a_later_turn,
}


ON_THE_WAY_TO_THE_RESULT = [
    *("by a number", "by an argument", "divided", "divided by an argument"),
    *("after linear ops", "after a scatter"),
]


@pytest.mark.parametrize("name", SCALED)
def test_a_scaled_sum_does_not_overflow_in_its_terms(name):
    result = rs.spmd(SCALED[name], "R")(cut(ROWS), SCALE)
    assert result.numpy().tolist() == [[16384]]


@pytest.mark.parametrize("name", SCALED)
def test_strict_takes_that_sum_early_only_on_the_way_to_the_result(name):
    strict = rs.spmd(SCALED[name], "R", strict=True)
    if name in ON_THE_WAY_TO_THE_RESULT:
        assert strict(cut(ROWS), SCALE).numpy().tolist() == [[16384]]
    else:
        with pytest.raises(ValueError, match="not asked for"):
            strict(cut(ROWS), SCALE)


def test_nor_without_out_attrs_or_on_top_of_the_callers_terms():
    zero = cut(np.float16([[0]]), "P")
    result = rs.spmd(lambda x, zero: (zero + total(x)) * 32768)(cut(ROWS), zero)
    assert result.numpy().tolist() == [[16384]]


@pytest.mark.parametrize("strict", [False, True])
def test_nor_on_its_way_to_a_plain_array(strict):
    scaled = rs.spmd(lambda x: total(x)[0, 0] * 32768, strict=strict)
    assert jax.jit(scaled)(cut(ROWS)) == scaled(cut(ROWS).to_jax()) == 16384


@pytest.mark.parametrize(
    "f",
    [
        lambda rows, zero: rows / zero,
        lambda rows, zero: rows / 0,
        lambda rows, zero: rows / jnp.zeros(1),
        lambda rows, zero: rows * (1 / zero),
        lambda rows, zero: rows @ jnp.full((1, 1), np.inf),
    ],
)
def test_the_zeros_of_a_lookup_are_not_made_nan(f):
    look_up = rs.spmd(lambda table, zero: f(table[np.array([0, 7])], zero))
    assert look_up(cut(np.ones((8, 1))), np.float32([0])).numpy().tolist() == [[np.inf]] * 2


def test_nor_by_a_chain_of_operators():
    x, ones, table = cut(ROWS), cut(np.ones_like(ROWS)), cut(np.ones((8, 1)))
    for result in (x.T @ ones) * 32768, SCALE * ((x.T @ ones) * 1).T, (x.T @ ones) @ SCALE[None]:
        assert result.numpy().tolist() == [[16384]]
    assert (table[[0, 7]] / np.float32([0])).numpy().tolist() == [[np.inf]] * 2


def test_nor_by_a_primitive_with_a_registered_rule():
    with rs.register_spmd_rule("mul", "ij,ij->ij", linear=[0, 1]):
        result = rs.spmd(lambda x, k: total(x) * k)(cut(ROWS), SCALE[None])
    assert result.numpy().tolist() == [[16384]]


def test_nor_by_the_backward_pass():
    x, w = cut(np.ones((1, 4)), "S1"), cut(np.full((4, 1), np.inf))
    gradient = jax.grad(lambda x: (x @ w).reshard("R").to_jax().sum())(x)
    assert gradient.numpy().tolist() == [[np.inf] * 4]


@pytest.mark.parametrize(
    "f",
    [
        lambda t, mask: t * -0.5 / 3,
        lambda t, mask: t.mean(0, keepdims=True),
        lambda t, mask: t / jnp.sqrt(64) * (1 / jnp.sqrt(2.0)),
        lambda t, mask: t @ jnp.ones((6, 6)),
        lambda t, mask: t * mask,
    ],
)
def test_a_factor_of_at_most_one_leaves_the_sum_pending(f):
    explained = rs.spmd(lambda x, mask: f(x.T @ x, mask), "P").explain
    assert routes(explained(spec((8, 6), "S0"), np.ones(6, bool))) == []


def test_a_sum_of_integers_stays_pending():
    assert (
        not rs.spmd(lambda x: x.sum(0) * 99, "P").explain(spec((8, 6), "S0", dtype="int32")).moves
    )


def test_terms_that_the_caller_passed_or_asked_for_are_reduced_before_they_are_scaled_too():
    def looped(p, k):
        return lax.fori_loop(0, 1, lambda _, p: p * k, p)

    terms = rs.DistTensor.from_local(dict(enumerate(ROWS)), attr(LINE, "P"))
    for f, x in [
        (rs.spmd(lambda p, k: (p.sum(0, keepdims=True) + 0) * k), terms),
        (rs.spmd(looped), terms),
        (rs.spmd(lambda x, k: rs.constrain(x.sum(0), "P") * k), cut(ROWS)),
        (rs.spmd(lambda x, k: x.sum(0) * k, "P"), cut(ROWS)),
        (operator.mul, terms),
    ]:
        assert f(x, SCALE).numpy().tolist() == [16384]
    assert collectives_in(lambda p: p / 3, cut(np.ones(2), "P")) == []


def test_the_sum_is_reduced_where_it_is_smallest():
    spread = rs.spmd(lambda x, y: jnp.tile(x.sum(0), (64, 1)) * y)
    (move,) = spread.explain(spec((8, 6), "S0"), spec((64, 6), "R")).moves
    assert move.plan.source.shape[-1] == np.prod(move.plan.source.shape) == 6


def test_strict_still_refuses_a_scaled_sum_that_nobody_asked_to_reduce():
    with pytest.raises(ValueError, match="not asked for"):
        rs.spmd(lambda x, k: jnp.tanh(total(x) * k), "R", strict=True)(cut(ROWS), SCALE)
