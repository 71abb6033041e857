import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.rules.cases import LINE, sample, spec, weighted_sum
from tests.support import assert_every_block_matches, attr, collectives_in, mesh_of

GRID = mesh_of(2, 4, names=["a", "b"])
HALVES = [[0, 1], [3, 2]]


def test_it_sees_blocks_with_zeros_as_padding_and_the_names_of_the_axes():
    (x, left), (w, right) = sample((5, 7), attr(GRID, "S0,S1")), sample((7, 3), attr(GRID, "R,S0"))

    def f(x, w, *, scale):
        terms = x @ w * scale
        return terms, lax.psum(terms, "b"), lax.all_gather(w, "b", tiled=True)[:7]

    results = rs.local_map(f, ("S0,P", "S0,R", "R,R"))(x, w, scale=2)
    for result, whole in zip(results, [2 * left @ right] * 2 + [right], strict=True):
        assert_every_block_matches(result, whole)


def test_the_length_of_a_cut_dim_is_even_or_named_or_refused():
    ranks = rs.local_map(lambda: lax.axis_index("x")[None], attr(LINE, "S0"))()
    assert ranks.numpy().tolist() == [0, 1, 2, 3]
    (ten, whole), (twelve, _) = (sample((n,), attr(LINE, "S0")) for n in (10, 12))
    assert_every_block_matches(rs.local_map(lambda x, _: x, spec((10,), "S0"))(ten, twelve), whole)
    with pytest.raises(ValueError, match=r"any of \[10, 12\].*TensorSpec"):
        rs.local_map(lambda x, _: x, "S0")(ten, twelve)
    with pytest.raises(ValueError, match="padded blocks"):
        rs.local_map(lambda x: x, spec((20,), "S0"))(ten)


@pytest.mark.parametrize(
    "text", ["S0(unit=4)", "S0(split=3,unit=4)", "S0(split=3,sizes=(3,3,2,2))"]
)
def test_blocks_may_be_short_or_of_given_sizes(text):
    x, whole = sample((30, 2), attr(LINE, text))
    mapped = rs.local_map(lambda x: (2 * x, x.sum(0)), (text, "P"))
    for result, expected in zip(mapped(x), [2 * whole, whole.sum(0)], strict=True):
        assert_every_block_matches(result, expected)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x,
        lambda x: lax.psum(x, "x") + lax.axis_index("x"),
        lambda x: lax.psum(x, "x", axis_index_groups=HALVES),
        lambda x: lax.scan(lambda c, _: ((c[1], x), None), (x * 0, x), length=1)[0][0],
        lambda x: lax.cond(x[0] > 0, lambda: jnp.ones(2), lambda: jnp.zeros(2)),
        lambda x: lax.while_loop(lambda n: n < x[0], lambda n: n + 1, 0.0),
    ],
)
def test_blocks_that_may_differ_cannot_be_called_replicated(f):
    with pytest.raises(ValueError, match=r"may differ along \['x'\]"):
        rs.local_map(f, "R")(sample((8,), attr(LINE, "S0"))[0])


def test_code_that_was_written_for_shard_map_runs():
    def f(x):
        start = lax.pcast(jnp.zeros(4), "x", to="varying")
        total = lax.scan(lambda c, row: (c + jax.checkpoint(jnp.abs)(row), None), start, x)[0]
        return lax.pmean(total, "x") * lax.axis_size("x")

    tensor, whole = sample((5, 4), attr(LINE, "S0"))
    assert_every_block_matches(rs.local_map(f, "R")(tensor), np.abs(whole).sum(0))


def test_the_check_on_replicas_can_be_turned_off():
    def ring_sum(x):
        return sum(lax.ppermute(x, "x", [(i, (i + n) % 4) for i in range(4)]) for n in range(4))

    tensor, whole = sample((3,), attr(LINE, "P"))
    assert_every_block_matches(rs.local_map(ring_sum, "R", check_replicas=False)(tensor), whole)


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


@pytest.mark.parametrize(
    ("text", "body", "out", "whole_function"),
    [
        ("S0", lambda x, y: x * y, "S0", lambda x, y: x * y),
        ("S0", lambda x, y: (x * x).sum(0) * y, "P", lambda x, y: (x * x).sum(0) * y),
        ("S0", lambda x, y: lax.psum(x.sum(0), "x") * y, "R", lambda x, y: x.sum(0) * y),
        ("S1", lambda x, y: x.max(1) * y[0], "P(max)", lambda x, y: x.max(1) * y[0]),
        ("P", lambda x, y: doubled_gradient(x) * y, "P", lambda x, y: doubled_gradient(x) * y),
        ("P", lambda x, y: lax.psum(x, "x") ** 2 * y, "R", lambda x, y: x**2 * y),
        ("P(avg)", lambda x, y: lax.pmean(x, "x") * y, "R", lambda x, y: x * y),
        ("R", lambda x, y: x * y, "R", lambda x, y: x * y),
        (
            "P",
            lambda x, y: lax.dynamic_slice_in_dim(lax.psum(x * y, "x"), lax.axis_index("x"), 1, 1),
            "S1",
            lambda x, y: x * y,
        ),
    ],
)
def test_gradients_are_those_of_one_device(text, body, out, whole_function):
    (tensor, whole), row = sample((5, 4), attr(LINE, text)), np.float32([1, 2, 3, 4])
    f, total = rs.local_map(body, out), rs.spmd(weighted_sum)
    found = jax.jit(jax.grad(lambda x, y: total(f(x, y)) + total(x), (0, 1)))(tensor, row)
    expected = jax.jit(
        jax.grad(lambda x, y: weighted_sum(whole_function(x, y)) + weighted_sum(x), (0, 1))
    )(whole, row)
    assert_every_block_matches(found[0], np.asarray(expected[0]), rtol=1e-5)
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-5)


def index(name="b"):
    return lax.axis_index(name)


def sliced(x, start, size=2, dim=0, axes="b", groups=None):
    return lax.dynamic_slice_in_dim(lax.psum(x, axes, axis_index_groups=groups), start, size, dim)


def in_a_loop(x):
    start = index() * 2
    return lax.map(lambda y: sliced(y, start), jnp.stack([x, -x]))


def used_twice(x):
    total = lax.psum(x, "b")
    return lax.dynamic_slice_in_dim(total, 2 * index(), 2) + total[:2]


def reshape_used_twice(x):
    total = lax.psum(x, "b").reshape(4, -1)
    return total[index()] + total[0]


SCATTERED = {
    "arithmetic": lambda x: sliced(x, index() * 2),
    "a table": lambda x: sliced(x, jnp.array([0, 2, 4, 6])[index()]),
    "a clamped start": lambda x: sliced(x, jnp.take(np.array([0, 2, 4, 99]), index())),
    "a remainder": lambda x: sliced(x, index(("a", "b")) % 4 * 2),
    "two axes": lambda x: sliced(x, index(("b", "a")), 1, axes=("b", "a")),
    "a sub-group": lambda x: sliced(x, jnp.array([0, 4, 4, 0])[index()], 4, groups=HALVES),
    "a length left over": lambda x: sliced(x, index() * 2, dim=1),
    "a reshape": lambda x: lax.psum(x, "b").reshape(2, 4, 9)[:, index()],
    "a nested jit": lambda x: jax.jit(sliced)(x, index() * 2),
    "a loop": in_a_loop,
}
LEFT_ALONE = {
    "reversed": lambda x: sliced(x, 6 - index() * 2),
    "a wrong table": lambda x: sliced(x, jnp.array([0, 4, 2, 6])[index()]),
    "another axis": lambda x: sliced(x, index("a") * 2),
    "swapped axes": lambda x: sliced(x, index(("a", "b")), 1, axes=("b", "a")),
    "the wrong order in a sub-group": lambda x: sliced(x, index() % 2 * 4, 4, groups=HALVES),
    "overlapping": lambda x: sliced(x, index() * 2, 3),
    "from the data": lambda x: sliced(x, index() * 2 + (x[0, 0] > 0)),
    "two dims": lambda x: lax.dynamic_slice(lax.psum(x, "b"), (index() * 2, 1), (2, 3)),
    "a second use": used_twice,
    "a second use of the reshape": reshape_used_twice,
}


@pytest.mark.parametrize("name", SCATTERED | LEFT_ALONE)
def test_an_all_reduce_becomes_a_reduce_scatter_exactly_when_each_takes_its_own_slice(name):
    body = (SCATTERED | LEFT_ALONE)[name]
    tensor, _ = sample((64, 9), attr(GRID, "S0,S0"))
    f, storage = rs.local_map(body, "S0,S0"), tensor.to_jax()
    assert collectives_in(f, tensor) == ["reduce_scatter" if name in SCATTERED else "all_reduce"]
    mesh, rows = storage.sharding.mesh, storage.sharding.spec
    as_written = jax.shard_map(
        body, mesh=mesh, in_specs=rows, out_specs=jax.P(rows[0]), check_vma=False
    )
    np.testing.assert_array_equal(f(tensor), jax.jit(as_written)(storage))


def test_a_gradient_taken_inside_is_that_of_the_sum_of_all_devices_losses():
    tensor, whole = sample((5,), attr(LINE, "S0"))
    own = rs.local_map(jax.grad(lambda x: (x * x).sum()), "S0")
    summed = rs.local_map(jax.grad(lambda x: lax.psum((x * x).sum(), "x")), "S0")
    assert_every_block_matches(own(tensor), 2 * whole)
    assert_every_block_matches(summed(tensor), LINE.size * 2 * whole)


@pytest.mark.parametrize("use", [lambda x, w: w, lambda x, w: x * w.sum()])
def test_a_tensor_that_is_closed_over_is_refused(use):
    tensor, _ = sample((8,), attr(LINE, "S0"))
    with pytest.raises(ValueError, match="Pass the tensor as an argument"):
        rs.local_map(lambda x: use(x, tensor), "S0")(tensor)
