"""Grouped matmuls, cut by column, by contraction, by expert and by row."""

import jax
import numpy as np
import pytest
from jax import lax

from tests.rules.offers import assert_offers_match, integers, traffic

NAME = "ragged_dot_general"
# One group is empty, and the last row is in none.
SIZES = np.int32([3, 0, 1, 4, 2])


def test_a_grouped_matmul_and_its_gradients_match_one_device():
    def f(x, w, sizes):
        y, pull = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
        return y, pull(integers(11, 5, seed=1))

    assert_offers_match(f, [integers(11, 4), integers(5, 4, 5), SIZES], NAME, each=1)


@pytest.mark.parametrize(
    ("left", "right", "sizes", "summed", "ragged", "group"),
    [
        ((2, 7, 1), (4, 2, 1, 1), [[1, 4, 0, 2], [3, 1, 1, 1]], ([2], [2]), 1, [0]),
        ((2, 1, 7), (7, 2, 1), [[1, 4, 0, 2], [3, 1, 1, 1]], ([2], [0]), 2, []),
        ((5, 1, 2), (2, 5, 1), [2, 3], ([2], [0]), 0, []),
    ],
    ids=["rows", "contraction", "batch"],
)
def test_every_mode_with_a_batch_matches_one_device(left, right, sizes, summed, ragged, group):
    numbers = lax.RaggedDotDimensionNumbers((summed, ([0], [1])), [ragged], group)
    arguments = integers(*left), integers(*right, seed=1), np.int32(sizes)
    assert_offers_match(
        lambda *xs: lax.ragged_dot_general(*xs, numbers), arguments, NAME, each=1, pairs=0
    )


@pytest.mark.parametrize(
    ("x", "w", "out"), [("R", "S2", "S1"), ("S1", "S1", "P"), ("R", "S0", "P"), ("S0", "R", "S0")]
)
def test_each_cut_moves_nothing(x, w, out):
    arguments = ((30, 16), x), ((6, 16, 10), w), ((6,), "R", "int32")
    assert traffic(lax.ragged_dot, arguments, out) == (set(), 0)


def test_each_device_makes_the_gradient_of_its_own_experts():
    gradient = jax.grad(lambda w, x, sizes, dy: (lax.ragged_dot(x, w, sizes) * dy).sum())
    arguments = ((6, 16, 10), "S0"), ((30, 16), "R"), ((6,), "R", "int32"), ((30, 10), "R")
    assert traffic(gradient, arguments, "S0") == (set(), 0)
