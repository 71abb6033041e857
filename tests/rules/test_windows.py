"""Pooling and convolutions over cut dims, and grouped convolutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from reshard.rules import registry
from tests.rules.offers import assert_offers_match, integers, offered, ops_with_values, traffic

CONV = "conv_general_dilated"


def with_gradients(f):
    def both(*xs):
        y, pull = jax.vjp(f, *xs)
        return y, pull(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 5)

    return both


def max_pool(x, window=(3, 2), strides=(2, 1), padding="SAME"):
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)


def test_max_pooling_and_its_derivatives_match_one_device():
    def f(x):
        return with_gradients(max_pool)(x), jax.jvp(max_pool, [x], [jnp.cumsum(x > 0, 0) + 1.0])[1]

    # Many ties, and windows in which nothing is greater than the padding.
    x = integers(11, 5, high=2)
    x[:3, :2] = -np.inf
    assert_offers_match(f, [x], "reduce_window_max select_and_scatter_add select_and_gather_add")


def test_windows_that_skip_elements_match_one_device():
    f = with_gradients(lambda x: max_pool(x, (2,), (3,), "VALID"))
    assert_offers_match(f, [integers(13)], "reduce_window_max select_and_scatter_add", each=4)


def test_dilated_sums_and_their_gradient_match_one_device():
    def f(x):
        return lax.reduce_window(x, 0.0, lax.add, (3,), (2,), [(4, 1)], (3,), (2,))

    assert_offers_match(with_gradients(f), [integers(10)], "reduce_window_sum pad", each=4)


def test_integers_and_general_reductions_match_one_device():
    def f(x):
        least = lax.reduce_window(x, np.int8(127), lax.min, (1, 4), (1, 1), "SAME")
        return least, lax.reduce_window(x, np.int8(3), lax.add, (2, 3), (1, 1), [(1, 0), (0, 0)])

    assert_offers_match(
        f, [integers(4, 8, dtype="int8")], "reduce_window_min reduce_window", each=1
    )


def test_strided_slices_and_cropping_pads_match_one_device():
    def f(x):
        return lax.slice(x, (1, 2), (11, 6), (3, 1)), lax.pad(x, 5.0, [(-3, 2, 1), (1, 2, 0)])

    assert_offers_match(f, [integers(12, 7)], "slice pad")


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "dilations"),
    [(3, 1, (1, 1), (1, 1)), (3, 2, (-1, 4), (1, 3)), (4, 2, (2, 0), (3, 1))],
)
def test_a_convolution_and_its_gradients_match_one_device(taps, stride, padding, dilations):
    def f(x, kernel):
        return lax.conv_general_dilated(x, kernel, [stride], [padding], *zip(dilations))

    assert_offers_match(with_gradients(f), [integers(1, 1, 14), integers(1, 1, taps)], CONV)


@pytest.mark.parametrize("tensor", range(3), ids=["image", "kernel", "cotangent"])
@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, (0, 0), 1), (1, (2, 2), 2)])
def test_an_infinity_meets_no_padding_of_a_cut(tensor, stride, padding, dilation):
    def f(x, kernel, dy):
        def convolve(*xs):
            return lax.conv_general_dilated(*xs, [stride], [padding], [dilation])

        y, pull = jax.vjp(convolve, x, kernel)
        return y, pull(dy)

    lengths = 13, 4, (12 * dilation + sum(padding) - 3) // stride + 1
    arguments = [abs(integers(1, 1, length)) + 1 for length in lengths]
    arguments[tensor][..., [0, -1]] = np.inf
    assert_offers_match(f, arguments, CONV, each=3, pairs=0)


def test_an_image_cut_both_ways_gets_its_corners():
    def f(x, kernel):
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, kernel, (1, 2), "SAME", dimension_numbers=numbers)

    arguments = integers(1, 7, 10, 1), integers(3, 3, 1, 1)
    assert_offers_match(with_gradients(f), arguments, CONV, each=0, pairs=2)


def test_a_grouped_convolution_and_its_gradients_match_one_device():
    def f(x, kernel):
        return lax.conv_general_dilated(x, kernel, [1], "VALID", feature_group_count=5)

    arguments = integers(4, 10, 1), integers(15, 2, 1)
    assert_offers_match(with_gradients(f), arguments, f"{CONV} reshape", each=2, pairs=0)


def convolved(x, kernel, **more):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", **more)


def test_only_halos_move():
    image, kernel, row = ((1, 2, 62, 8), "S2"), ((2, 2, 3, 3), "R"), 2 * 8 * 4
    assert traffic(convolved, [image, kernel], "S2") == ({"collective-permute"}, 2 * row)
    pooled = jax.grad(lambda x: (max_pool(x, (1, 1, 3, 3), (1, 1, 2, 2)) ** 2).sum())
    kinds, received = traffic(pooled, [((1, 2, 64, 8), "S2")], "S2")
    assert kinds == {"collective-permute"} and received <= 5 * row
    summed = jax.grad(lambda x: (lax.reduce_window(x, 0.0, lax.add, [2], [2], "VALID") ** 2).sum())
    kinds, received = traffic(summed, [((1024,), "S0")], "S0")
    assert kinds <= {"collective-permute"} and received <= 4 * 4
    of_kernel = jax.grad(lambda x, kernel: (convolved(x, kernel) ** 2).sum(), 1)
    kinds, received = traffic(of_kernel, [image, kernel], "R")
    assert kinds == {"collective-permute", "all-reduce"} and received <= 4 * row + 1.5 * 36 * 4


def test_windows_within_blocks_and_whole_groups_move_nothing():
    halved = jax.grad(lambda x: (max_pool(x, (2, 2), (2, 2)) ** 2).sum())
    assert traffic(halved, [((64, 8), "S0")], "S0") == (set(), 0)
    grouped = jax.grad(lambda *xs: (convolved(*xs, feature_group_count=8) ** 2).sum(), (0, 1))
    arguments = ((2, 16, 6, 6), "S1"), ((24, 2, 3, 3), "S0")
    assert traffic(grouped, arguments, ("S1", "S0")) == (set(), 0)


def test_a_rule_states_its_halo_exchanges_and_equals_that_of_an_equal_op():
    arguments = integers(1, 2, 12, 8), integers(2, 2, 3, 3)
    (op, _, _), (twin, _, _) = ops_with_values(
        lambda *xs: [convolved(*xs) for _ in "ab"], arguments, CONV
    )
    rule = registry.rule_for(op)
    assert {rule} == {registry.rule_for(twin)}
    (at,) = (
        s
        for group in offered(op)
        for s in group
        if str(s.operands[0].dist_attr) == "R,S2" == str(s.results[0].dist_attr)
    )
    assert [tuple(call) for call in rule.calls(op, at)] == [("ppermute", (1,), 2 * 8 * 4, 1)] * 2
    assert rule.scratch(op, at) == 2 * 6 * 8 * 4
