"""Top-k, and reads and writes at computed indices of a cut dim."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.rules.cases import LINE, MESH, assert_all_match, sample
from tests.rules.offers import assert_offers_match, integers, traffic
from tests.support import attr


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_top_k_takes_the_first_of_equals(dtype):
    x = integers(4, 19, high=1)
    if dtype != "int8":
        x[0], x[1], x[2, 5::6], x[2, 0] = -np.inf, -np.nan, np.nan, -0.0
    each = 5 if dtype == "float32" else 1
    assert_offers_match(lambda x: lax.top_k(x, 3), [x.astype(dtype)], "top_k", each)


def test_top_k_moves_only_candidates():
    found = traffic(lambda x: lax.top_k(x, 4, axis=0), [((1001, 2), "S0")], "R")
    assert found == ({"all-gather"}, 2 * 3 * 4 * 2 * 4)


@pytest.mark.parametrize(
    ("starts", "window"), [(np.int32([2, 3]), (6, 1)), (np.uint8([200, 1]), (2, 5))]
)
def test_dynamic_slices_and_updates_match_one_device(starts, window):
    def f(x, new, starts):
        return lax.dynamic_slice(x, starts, window), lax.dynamic_update_slice(x, new, starts)

    arguments = integers(11, 5), integers(*window, seed=1) + 20, starts
    assert_offers_match(f, arguments, "dynamic_slice dynamic_update_slice")


@pytest.mark.parametrize("read", [lambda x, at: x[at], lambda x, at: x[at[0]]])
def test_the_terms_of_a_lookup_add_up_to_its_very_bits(read):
    value, at = np.float32([[-0.0, 0.0, 1]] * 7), np.int32([5, 0])
    found = rs.spmd(read, "P")(rs.DistTensor(value, attr(LINE, "S0")), at)
    total = functools.reduce(np.add, (np.asarray(found.local(n)) for n in LINE.process_ids))
    assert total.tobytes() == read(value, at).tobytes()


def read_and_write(cache, new, at):
    return lax.dynamic_slice_in_dim(cache, at, 3), lax.dynamic_update_slice_in_dim(
        cache, new, at, 0
    )


def test_they_match_one_device_under_vmap():
    arguments = integers(4, 10, 2), integers(4, 4, 2) + 20, np.int32([0, 3, 9, -4])
    assert_offers_match(jax.vmap(read_and_write), arguments, "gather scatter")


def test_a_window_that_is_partly_out_of_bounds_is_dropped_whole():
    def f(x, rows, at):
        read = lax.GatherDimensionNumbers((0, 2), (), (1, 0))
        written = lax.ScatterDimensionNumbers((0, 2), (), (1, 0))
        return (
            lax.gather(x, at, read, (3, 2), mode="fill", fill_value=50),
            lax.scatter_sub(x, at, rows, written, mode="drop"),
        )

    at = np.int8([[0, 0], [3, 2], [4, 1], [1, 5], [-1, 2], [2, 4]])
    assert_offers_match(f, [integers(7, 5), integers(3, 6, 2), at], "gather scatter-sub", each=1)


def test_a_cache_stays_where_it_is():
    one = ((64, 8), "S0"), ((3, 8), "R"), ((), "R", "int32")
    assert traffic(read_and_write, one, ("P", "S0")) == (set(), 0)
    for cache, new, read in ("S1", "R", "P"), ("S2", "S2", "S2"):
        rows = ((2, 64, 8), cache), ((2, 3, 8), new), ((2,), "R", "int32")
        assert traffic(jax.vmap(read_and_write), rows, (read, cache)) == (set(), 0)


def picked(x, labels):
    rows, columns = jnp.arange(len(x))[:, None], np.arange(x.shape[1])
    y, pull = jax.vjp(lambda x: x[rows, columns, labels], x)
    return y, *pull(y), x.at[rows, columns, labels].set(0)


def test_picks_by_labels_match_one_device():
    functions = [
        lambda x, labels: picked(x, labels.astype(int) % 7),
        # None of these counts through all of its dim, once.
        lambda x, labels: x[jnp.arange(4), labels[:4, 0].astype(int) % 4],
        lambda x, labels: x[jnp.arange(5)[::-1], labels[:, 0].astype(int) % 4],
        lambda x, labels: x[0, :, :4][jnp.arange(4), jnp.arange(4)],
    ]
    layouts = [(attr(MESH, x), attr(MESH, y)) for x, y in [("S0,S2", "S0,R"), ("S1,S0", "R,S0")]]
    samples = [[sample((5, 4, 7), x), sample((5, 4), y)] for x, y in layouts]
    cases = [(n, f, samples[0]) for n, f in enumerate(functions)]
    assert_all_match([*cases, ("other cuts", functions[0], samples[1])])


@pytest.mark.parametrize(
    ("x", "labels", "out"), [("S0", "S0", "S0"), ("S1", "S1", "S1"), ("S2", "R", None)]
)
def test_picks_by_labels_move_at_most_what_is_picked(x, labels, out):
    arguments = ((10, 8, 64), x), ((10, 8), labels, "int32")
    assert traffic(picked, arguments, (out or "R", x, x))[1] <= (0 if out else 1.5 * 80 * 4)
