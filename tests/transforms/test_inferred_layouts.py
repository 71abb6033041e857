"""Under `spmd`, `local_map` takes each argument as it lies, as it does outside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.rules.cases import LINE, sample, spec
from tests.support import attr, mesh_of

GRID = mesh_of(2, 4, names=["a", "b"])


def blocks_seen(f, *tensors):
    """Return the shapes of the blocks that per-device code gets for what `f` returns."""

    def ones_like_blocks(*blocks):
        return [jnp.ones(x.shape) for x in blocks]

    mapped = rs.local_map(ones_like_blocks, "R")
    return [x.shape for x in rs.spmd(lambda *xs: mapped(*f(*xs)))(*tensors)]


def test_blocks_are_those_that_the_same_ops_give_outside():
    def f(x, w, fused):
        return x + 1, x.T, x @ w, x.T @ x, x.sum(0), fused * 2, x.max()

    layouts = {(8, 8): "S0,S1", (8, 5): "R,S0", (3, 24): "R,S1(split=3)"}
    tensors = [sample(shape, attr(GRID, layout))[0] for shape, layout in layouts.items()]
    outside = rs.local_map(lambda *blocks: [jnp.ones(x.shape) for x in blocks], "R")(*f(*tensors))
    assert blocks_seen(f, *tensors) == [x.shape for x in outside]


def test_a_sum_arrives_reduced_unless_it_was_passed_as_terms():
    (x, whole), (terms, total) = sample((8, 8), attr(LINE, "S1")), sample((8, 8), attr(LINE, "P"))
    squared, added = rs.local_map(jnp.square, "R"), rs.local_map(lambda t: lax.psum(t, "x"), "R")
    found = rs.spmd(lambda x, terms: (squared(x @ x.T), added(-terms)))(x, terms)
    np.testing.assert_allclose(found[0].numpy(), np.square(whole @ whole.T))
    np.testing.assert_allclose(found[1].numpy(), -total)


def test_what_is_made_of_plain_arrays_arrives_whole():
    x, _ = sample((8,), attr(LINE, "S0"))
    seen = blocks_seen(lambda x, y: (x * y, y + 1, jnp.arange(12)), x, np.ones(8))
    assert seen == [(2,), (8,), (12,)]


matmul = rs.local_map(lambda x, w: lax.psum(x @ w, "x"), "R")
gathered = rs.local_map(lambda x: lax.all_gather(x, "x", axis=1, tiled=True), "R")


def scanned(block, x, ups, downs):
    return lax.scan(lambda x, ws: (jax.checkpoint(block)(x, *ws), None), x, (ups, downs))[0]


def unrolled(block, x, ups, downs):
    for up, down in zip(ups, downs, strict=True):
        x = block(x, up, down)
    return x


def jitted(block, *args):
    return unrolled(jax.jit(block), *args)


def mapped(block, x, ups, downs):
    return jax.vmap(block, (None, 0, 0))(x, ups, downs)


@pytest.mark.parametrize("model", [scanned, unrolled, jitted, mapped])
def test_layouts_are_inferred_inside_transformations(model):
    """The first guess for `gathered` is wrong, and gives a result that the next matmul refuses."""

    def gradients(*parts):
        def block(x, up, down):
            hidden = jnp.tanh(x @ up / 50)
            return parts[0](hidden, w=down / 50) + parts[1](hidden) @ down / 50

        return jax.value_and_grad(lambda *args: jnp.sin(model(block, *args)).sum(), (0, 1, 2))

    layouts = {(4, 8): "R", (2, 8, 12): "S2", (2, 12, 8): "S1"}
    tensors, wholes = zip(*(sample(s, attr(LINE, at)) for s, at in layouts.items()), strict=True)
    found = rs.spmd(gradients(matmul, gathered))(*tensors)
    expected = jax.jit(gradients(lambda x, w: x @ w, lambda x: x))(*wholes)
    for a, b in zip([found[0], *found[1]], [expected[0], *expected[1]], strict=True):
        np.testing.assert_allclose(a.numpy(), b, atol=1e-4)


def test_a_call_of_the_whole_function_can_be_differentiated_and_is_strict():
    x, whole = sample((4, 8), attr(LINE, "S1"))
    f = rs.spmd(lambda x: rs.local_map(jnp.sin, "S1")(x * 2).sum(), strict=True)
    np.testing.assert_allclose(jax.grad(f)(x).numpy(), 2 * np.cos(2 * whole), atol=1e-5)


def test_a_cached_trace_does_not_keep_the_layouts_of_another_call():
    inner = jax.jit(rs.local_map(lambda x: jnp.ones(x.shape), "R"))
    f = rs.spmd(lambda x: inner(x + 1))
    shapes = [f(sample((8, 8), attr(LINE, layout))[0]).shape for layout in ("S0", "S1", "S0")]
    assert shapes == [(2, 8), (8, 2), (2, 8)]
    with pytest.raises(ValueError, match=r"S0 in one call and S1 in another.*in_attrs"):
        rs.spmd(lambda x: inner(x + 1).sum() + inner(x.T).sum()).explain(spec((8, 8), "S0"))


def test_equal_layers_share_what_was_inferred():
    traces = []

    def model(x):
        traces.append(x)
        for _ in range(12):
            x = rs.constrain(x + gathered(x * 2), "S1")
        return x

    rs.spmd(lambda x: model(x.T)).explain(spec((8, 4), "S0"))
    assert len(traces) <= 3


@pytest.mark.parametrize("inside", [lambda f: f, jax.checkpoint], ids=["outside", "in a remat"])
def test_an_error_of_the_function_itself_is_raised_as_it_is(inside):
    def f(x):
        gathered(x + 1)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        rs.spmd(inside(f)).explain(spec((4, 8), "S1"))
